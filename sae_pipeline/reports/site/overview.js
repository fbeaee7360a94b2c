// The first page: metrics, curves, and the table of features. Only one page of the table is ever in the document.

const PAGE_ROWS = 25;
const FILTERS = {
  "Typical features": density => density >= 1e-4 && density <= 0.02,
  "All that fire": density => density > 0,
  "Very dense (over 10%)": density => density > 0.1,
  "Rare (under 0.01%)": density => density > 0 && density < 1e-4,
  "Never fire": density => density === 0,
  "All": () => true,
};
let overview;

function overviewPage(summary) {
  return overview ||= el("div", "", summary.metrics.warnings.map(text => el("p", "card warning", text.replaceAll("`", ""))), metricTiles(summary.metrics), curves(summary), sourceTable(summary.metrics), atomSheet(summary), featureTable(summary));
}

function metricTiles(m) {
  const tile = (title, value, ...notes) => el("div", "card", el("h3", "", title), el("b", "", value), notes.filter(Boolean).map(note => el("p", "note", note)));
  const error = (value, unit = "") => value !== null && `± ${+value.toPrecision(1)}${unit} standard error`;
  return el("div", "tiles",
    tile(m.split === "val" ? "Held-out FVU" : "Training FVU", m.fvu.toFixed(3), error(m.fvu_se), `PCA at this L0: ${m.pca_fvu.toFixed(3)}`),
    m.outlier_fraction > 0 && tile("Without outliers", m.fvu_typical.toFixed(3), `FVU on ${percent(1 - m.outlier_fraction)} of the rows`),
    m.ce_recovered !== null && tile("CE recovered", percent(m.ce_recovered), error(m.ce_recovered_se && 100 * m.ce_recovered_se, "%"), `${m.ce_clean.toFixed(2)} → ${m.ce_spliced.toFixed(2)} nats · KL ${m.kl.toFixed(2)}`),
    m.output_change !== null && tile("Output change", percent(m.output_change), `Mean ablation: ${percent(m.output_change_ablated)}`),
    tile("L0", m.l0.toFixed(1), `over ${whole(m.rows)} rows`),
    tile("Cosine", m.cosine.toFixed(3), `Shrinkage: ${m.shrinkage.toFixed(3)}`, m.cknna !== null && `CKNNA: ${m.cknna.toFixed(3)}`),
    tile("Dead latents", percent(m.dead_fraction), `Very dense: ${percent(m.dense_fraction)}`),
    tile("Near-duplicates", percent(m.duplicate_fraction), `Decoder overlap: ${short(m.decoder_overlap)}`),
    m.probe && tile("Sparse probe", percent(m.probe.accuracy), `On raw rows: ${percent(m.probe.raw_accuracy)}`));
}

function curves({history, curves: titles, metrics}) {
  const steps = history.map(point => point.step);
  const lines = ["fvu", "l0", "dead_fraction"].map(key => lineChart(`Training ${titles[key].replace("Dead", "dead")}`, steps, history.map(point => point[key])));
  const density = barChart("Latents by share of rows", metrics.density_histogram.counts.slice(4), ["10⁻⁶", "10⁻⁴", "10⁻²", "1"]);
  return card("", el("div", "charts", lines, density));
}

function sourceTable({sources}) {
  if (Object.keys(sources).length < 2) return null;
  const columns = {fvu: "FVU", fvu_typical: "Without outliers", pca_fvu: "PCA FVU", l0: "L0", dead_fraction: "Dead share", ce_recovered: "CE recovered"};
  const head = el("tr", "", el("th", "", "Source"), Object.values(columns).map(title => el("th", "number", title)));
  const rows = Object.entries(sources).map(([name, own]) =>
    el("tr", "", el("td", "", name), Object.keys(columns).map(key => el("td", "number", own[key] == null ? "–" : short(own[key])))));
  return card("By source", el("table", "", head, rows));
}

function atomSheet(summary) {
  if (!summary.atoms) return null;
  const ids = [...summary.features.keys()].sort((a, b) => summary.features[b][0] - summary.features[a][0]).slice(0, 125);
  return card("The most used atoms", el("div", "atoms", ids.map(id => featureLink(id, atom(summary, id)))));
}

function featureTable(summary) {
  const all = summary.features.map(([count, max, words], id) => ({id, density: count / summary.rows, max, words}));
  const state = {key: "max", sign: -1, page: 0}, hasText = summary.kinds.includes("text");
  const restart = () => { state.page = 0; draw(); };
  const search = el("input", {type: "search", placeholder: hasText ? "Search by token or #id" : "Search by label or #id", ariaLabel: "Search", oninput: restart});
  const filter = el("select", {ariaLabel: "Filter", onchange: restart}, Object.keys(FILTERS).map(name => el("option", "", name)));
  if (!all.some(feature => FILTERS[filter.value](feature.density))) filter.selectedIndex = 1;
  const turn = (label, by) => el("button", {onclick: () => { state.page += by; draw(); }}, label);
  const back = turn("Previous", -1), next = turn("Next", 1), count = el("span", "note"), head = el("thead", ""), body = el("tbody", "");

  function heading(title, key) {
    const onclick = () => { state.sign = state.key === key ? -state.sign : key === "id" ? 1 : -1; state.key = key; restart(); };
    return el("th", key === "id" ? "" : "number", el("button", {onclick}, title, state.key === key && (state.sign > 0 ? " ▲" : " ▼")));
  }

  function draw() {
    const query = search.value.trim().toLowerCase(), number = /^#\d+$/.test(query) ? +query.slice(1) : -1;
    const matches = (feature, test) => feature.id === number || feature.words.some(word => test(word.trim().toLowerCase()));
    // A search looks through every feature, and puts whole-token matches first.
    const found = all.filter(feature => query ? matches(feature, word => word.includes(query)) : FILTERS[filter.value](feature.density));
    const exact = new Set(query ? found.filter(feature => matches(feature, word => word === query)) : []);
    found.sort((a, b) => exact.has(b) - exact.has(a) || state.sign * (a[state.key] - b[state.key]) || a.id - b.id);
    const first = state.page * PAGE_ROWS, shown = found.slice(first, first + PAGE_ROWS);
    count.textContent = found.length ? `${whole(first + 1)}–${whole(first + shown.length)} of ${whole(found.length)}` : "No feature matches";
    back.disabled = !first;
    next.disabled = first + PAGE_ROWS >= found.length;
    filter.disabled = Boolean(query);
    head.replaceChildren(el("tr", "", heading("Feature", "id"), heading("Density", "density"), heading("Largest", "max"), el("th", "", hasText ? "Fires on" : "Labels"), el("th", "", "Strongest")));
    body.replaceChildren(...shown.map(feature => featureRow(summary, feature)));
  }

  draw();
  return card("", el("div", "controls", el("h2", "", "Features"), search, filter, count, back, next), el("table", "", head, body));
}

function featureRow(summary, {id, density, max, words}) {
  const glimpse = el("td", "");
  if (density) loadFeature(summary, id).then(async feature => {
    const examples = await Promise.all(feature.groups[0].slice(0, summary.kinds.includes("text") ? 1 : 6).map(each => loadExample(summary, each)));
    const [best] = examples;
    glimpse.append(best.tokens ? shadedText(best, max, 7, 3) : best.grid === undefined ? provenance(best) : featureLink(id, el("div", "strip", examples.map(heatMap))));
  });
  return el("tr", "", el("td", "", featureLink(id), " ", summary.atoms && atom(summary, id)),
    el("td", "number", percent(density)), el("td", "number", short(max)), el("td", "", words.slice(0, 5).map(chip)), glimpse);
}
