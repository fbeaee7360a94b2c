// A crosscoder's diff: which features belong to one source.

const DIFF_LISTED = 8;

const strongestSource = ({norms}, at) => norms.reduce((best, own, source) => own[at] > norms[best][at] ? source : best, 0);

// A feature's relative norm is that of the source in which it is strongest.
const largestNorms = diff => diff.verdicts.map((_, at) => diff.norms[strongestSource(diff, at)][at]);

function relativeNorm(diff, at) {
  const source = strongestSource(diff, at);
  return [diff.norms[source][at].toFixed(2), " ", el("span", "note", `in ${diff.sources[source]}`)];
}

// Each feature that fires is in exactly one of these.
function diffFilters({diff, columns: {density}}) {
  const is = verdict => at => diff.verdicts[at] === verdict && density[at] > 0;
  const bySource = (key, title, verdict) => diff.sources.map((name, source) => [`${key}-${source}`, [`${title} ${name}`, at => is(verdict)(at) && strongestSource(diff, at) === source]]);
  return {
    ...Object.fromEntries([...bySource("own", "Only in", "own"), ...bySource("leaning", "Stronger in", null)]),
    shared: ["Shared by all sources", is("shared")], artefact: ["Artefacts", is("artefact")], unchecked: ["Too rare to check", is("rare")],
  };
}

async function diffCards(summary) {
  const {sources, norms, limits, verdicts} = summary.diff, {density} = summary.columns, numbers = [...density.keys()].filter(at => density[at]);
  const link = (filter, text) => el("a", {href: `#?filter=${filter}`, className: "to-table"}, text);
  const tile = (filter, note) => el("div", "card", el("h3", "", summary.filters[filter][0]), el("b", "", link(filter, whole(countOf(summary, filter)))), el("p", "note", note));
  const tiles = el("div", "tiles", sources.map((_, source) => tile(`own-${source}`, "By its norms, and by latent scaling")),
    sources.map((_, source) => tile(`leaning-${source}`, "Neither its alone, nor equally shared")),
    tile("shared", `Relative norm from ${short(1 - limits.shared)} to ${limits.shared}`), tile("artefact", "In one source by its norms, but latent scaling finds it in another"),
    countOf(summary, "unchecked") > 0 && tile("unchecked", `In one source by its norms, on under ${limits.firings} rows`));
  const charts = sources.slice(sources.length === 2 ? 1 : 0).map(name => {
    const counts = Array(25).fill(0), own = norms[sources.indexOf(name)];
    for (const at of numbers) counts[Math.min(Math.floor(25 * own[at]), 24)]++;
    return logBarChart("Features by relative norm", counts, [`only ${sources.length === 2 ? sources[0] : "others"}`, "shared", `only ${name}`]);
  });
  const lists = await Promise.all(sources.map(async (name, source) => {
    const own = numbers.filter(summary.filters[`own-${source}`][1]).sort((a, b) => density[b] - density[a]);
    const leaning = numbers.filter(at => norms[source][at] > limits.shared && !verdicts[at] && density[at] * summary.rows >= limits.firings).sort((a, b) => norms[source][b] - norms[source][a]);
    const shown = (own.length ? own : leaning).slice(0, DIFF_LISTED), keys = ["number", "label", "relative_norm", "density", "example"];
    const titles = {number: "Feature", label: "Label", relative_norm: "Relative norm", density: "Density", example: "Strongest"};
    const rows = await Promise.all(shown.map(number => featureRow(summary, number, keys, titles)));
    const head = el("thead", "", el("tr", "", keys.map(key => el("th", summary.columns[key] ? "number" : "", titles[key]))));
    const none = !own.length && el("p", "", `No feature is only in ${name}.`, shown.length > 0 && " These lean towards it most, and are no finding by themselves.");
    return card(`Only in ${name}`, none, rows.length > 0 && el("table", "", head, el("tbody", "", rows)), own.length > DIFF_LISTED && el("p", "", link(`own-${source}`, `All ${whole(own.length)}`)));
  }));
  return el("div", "diff", tiles, card("", el("div", "charts", charts)), lists);
}

function diffFacts({diff}, feature, number) {
  const {sources, limits} = diff, {strongest_source: name, reconstruction_ratio: rebuilt, error_ratio: error} = feature;
  const verdict = {own: `Only in ${name}.`, shared: "Shared by all sources.", artefact: `An artefact: by its norms it is only in ${name}, but latent scaling finds it in another source.`,
    rare: `By its norms it is only in ${name}, but it fires too rarely to check.`}[diff.verdicts[number]] || `Strongest in ${name}.`;
  const norms = sources.map((source, at) => el("div", "line", el("span", "clipped", `Relative norm in ${source}`), el("span", "note", feature.relative_norms[at].toFixed(2))));
  const scaling = error !== null && el("p", "note", `Along its direction, another source has ${short(rebuilt)} times as much in its reconstruction, and ${short(error)} times in its error. One source's own has under ${limits.reconstruction} and ${limits.error}.`);
  return card("Which source has it", el("p", "", verdict), norms, scaling);
}
