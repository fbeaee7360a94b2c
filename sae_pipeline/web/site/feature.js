// A feature's own page.

async function featurePage(summary, number) {
  const feature = await loadFeature(summary, number);
  const groups = await Promise.all(feature.groups.map(group => Promise.all(group.map(each => loadExample(summary, each)))));
  const titles = ["Strongest examples", ...summary.ranges.map(([low, high]) => `Samples from ${100 * low}–${100 * high}% of the largest`)];
  const isShaded = groups[0].some(example => example.grid || example.tokens), hasMaps = groups[0].some(example => example.grid);
  const examples = groups.map((group, at) => group.length > 0 && card(titles[at], !at && isShaded && legend(feature.max, hasMaps), exampleList(group, feature.max)));
  const step = (id, text, other) => other in summary.columns.density && Object.assign(featureLink(other, text), {id});
  const navigation = el("div", "controls", el("h2", "", `Feature #${number}`), step("previous", "‹ Previous", number - 1), step("next", "Next ›", number + 1), el("a", {href: lastTable, className: "to-table"}, "All"));
  const facts = el("p", "", feature.layer != null && `It reads layer ${feature.layer}. `, `Fires on ${percent(feature.density)} of all rows.`,
    feature.steers !== null && ` Its output score, for how well it steers, is ${feature.steers.toFixed(2)}.`);
  const seeds = feature.reproduced !== null && el("p", "", `${percent(feature.reproduced)} of the other seeds reproduce it. The mean cosine to their nearest is ${feature.seed_cosine.toFixed(2)}.`);
  const histogram = feature.count > 0 && barChart(`Its ${whole(feature.count)} firings in the ${whole(feature.rows)} rows searched`, feature.histogram, ["0", short(feature.max / 2), short(feature.max)]);
  const nearest = feature.neighbours.map(([other, cosine]) => el("div", "line",
    el("span", "clipped", featureLink(other), " ", summary.atoms && atom(summary, other), lazyLabel(summary, other)), el("span", "note", cosine.toFixed(2))));
  const about = card("", navigation, naming(feature), summary.atoms && el("div", "", atom(summary, number, "large")), feature.tokens.map(chip), facts, globalThis.live?.featureActions(feature, number));
  const details = el("div", "details",
    summary.diff && diffFacts(summary, feature, number),
    (histogram || seeds || past(summary, feature)) && card("", past(summary, feature), seeds, histogram),
    !globalThis.live && card("Name it", el("p", "note", `Add this line to ${summary.people.file}, beside the project file, and build.`), el("code", "whole", `${number}@${feature.id}: your label`)),
    feature.promotes.length > 0 && card("Effect on the next token", el("div", "pair", tokenList("promotes", feature), tokenList("suppresses", feature))),
    card("Nearest by decoder cosine", nearest));
  const none = card("", "This feature is dead: it never fires on these rows.");
  // In this order, a phone shows the examples before the details.
  const page = el("div", "columns", about, el("div", "examples", feature.count ? examples : none), details);
  page.dataset.title = `#${number} ${feature.label || feature.tokens.slice(0, 3).join(" ")}`.trim();
  return page;
}

function naming(feature) {
  const {label, by, score, reliable, note, generated} = feature;
  const scored = score === null ? "Too few unseen examples to score it." : `AUROC ${score.toFixed(2)} on unseen examples and near misses${reliable ? "" : ", which is too low to rely on"}.`;
  const origin = reliable === null ? generated && ["Generated: ", el("bdi", "", generated)] : `${by === "embedded" ? "From its examples" : `By ${by}`}. ${scored}`;
  return el("div", "naming", label && [el("p", "name", labelOf(feature)), el("p", "note", origin)], note && el("p", "text", note));
}

function past({versions}, {status, previous, cosine}) {
  const text = {kept: "Kept since the last version", moved: `Was #${previous} in the last version`, split: `Split from the last version's #${previous}`}[status];
  return versions.at(-1).changes && el("p", "", text ? `${text}, at a cosine of ${cosine.toFixed(2)}.` : `${status === "born" ? "Born" : "Reborn"} in this version.`);
}

function tokenList(kind, feature) {
  const lines = feature[kind].map(([token, logit]) => el("div", "line", chip(token), el("span", "note", logit.toFixed(2))));
  return el("div", kind, el("h3", "", kind === "promotes" ? "Promotes" : "Suppresses"), lines);
}
