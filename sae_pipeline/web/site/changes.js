// What changed since the version before.

const CHANGES = {
  kept: "The same feature, under the same number",
  moved: "The same feature, under another number",
  split: "A further part of an earlier feature",
  reborn: "One of the least useful latents, which started again for the new data, or one that turned to something else",
  born: "Like no earlier feature",
  lost: "Earlier features with no match now",
};
const LISTED = 10;

const counted = changes => Object.keys(CHANGES).filter(key => changes[key]).map(key => `${whole(changes[key])} ${key}`).join(", ");

function changesLine({versions}) {
  const {changes} = versions.at(-1);
  return changes && el("p", "card", `Since the version before: ${counted(changes)}. `, el("a", {href: "#changes"}, "What changed"));
}

function unplaced({people}) {
  const rows = people.entries.filter(entry => entry.reason).map(entry => [el("code", "", entry.key), entry.label, entry.note, entry.reason.replaceAll("`", "")]);
  return rows.length > 0 && el("section", "card warning", el("h2", "", `Labels in ${people.file} that have no feature`), table(["Entry", "Label", "Note", "Why"], rows));
}

async function changesPage(summary) {
  const {versions, statuses, shifted, lost, people, columns: {density, status}} = summary, {changes} = versions.at(-1);
  if (!changes) return card("What changed", "This is the SAE's first version.");
  const link = (key, text) => key === "lost" ? text : el("a", {href: `#?filter=${key}`, className: "to-table"}, text);
  const tiles = Object.entries(CHANGES).filter(([key]) => changes[key]).map(([key, meaning]) =>
    el("div", "card", el("h3", "capital", key), el("b", "", link(key, whole(changes[key]))), el("p", "note", meaning)));
  const lists = await Promise.all(statuses.slice(1).filter(key => changes[key]).map(async key => {
    const numbers = [...status.keys()].filter(at => statuses[status[at]] === key).sort((a, b) => density[b] - density[a]).slice(0, LISTED);
    const features = await Promise.all(numbers.map(number => loadFeature(summary, number))), hasPast = features[0].previous !== null;
    const rows = features.map((feature, at) => [featureLink(numbers[at]), labelOf(feature), percent(feature.density), ...hasPast ? [`#${feature.previous}`, feature.cosine.toFixed(2)] : []]);
    return card(`The densest that were ${key}`, table(["Feature", "Label", "Density", ...hasPast ? ["Was", "Cosine"] : []], rows, [2, 3, 4]), el("p", "", link(key, `All ${whole(changes[key])}`)));
  }));
  const shifts = shifted.map(({feature, before, now}) => [featureLink(feature), lazyLabel(summary, feature), percent(before), percent(now)]);
  const gone = numbers => table(["Was", "Label"], numbers.map(number => [`#${number}`, people.lost[number] || "–"]));
  const history = versions.map((version, at) => [summary.firstVersion + at, howMade(version), whole(version.steps), version.changes ? counted(version.changes) : "–"]).reverse();
  return el("div", "", el("h2", "title", "What changed since the version before"), summary.advice && el("p", "card warning", summary.advice.replaceAll("`", "")), el("div", "tiles", tiles), unplaced(summary),
    card("Density shifted most", shifts.length ? table(["Feature", "Label", "Before", "Now"], shifts, [2, 3]) : "No feature's density shifted by more than chance."), lists,
    lost.length > 0 && card("The densest that were lost", gone(lost.slice(0, LISTED)), lost.length > LISTED && el("details", "", el("summary", "", `${whole(lost.length - LISTED)} more`), gone(lost.slice(LISTED)))),
    card("Versions", table(["Version", "Made by", "Steps", "Features"], history, [2])));
}

function howMade({how, new_fraction, init_from, model_moved}) {
  if (model_moved) return "Continuing, after a model's weights changed";
  if (how === "imported") return "Importing a checkpoint";
  return how === "continued" ? `Continuing, with ${percent(new_fraction)} new rows` : `Training${init_from ? ` from ${init_from}` : ""}`;
}
