// The first page: metrics, curves, and the table of features.

let overview;

async function overviewPage(summary, query) {
  if (!overview) {
    const features = featureTable(summary);
    const warnings = [...summary.doubts, ...summary.metrics.warnings, summary.advice].filter(Boolean).map(text => el("p", "card warning", text.replaceAll("`", "")));
    const node = el("div", "", warnings, unplaced(summary), summary.diff && await diffCards(summary), metricTiles(summary), changesLine(summary), curves(summary), sourceTable(summary.metrics), layerTable(summary.metrics), otherData(summary), atomSheet(summary), features.node);
    overview = {node, features};
  }
  await overview.features.show(query);
  return overview.node;
}

function metricTiles(summary) {
  const m = summary.metrics, latents = summary.columns.density.length;
  const share = filter => el("a", {href: `#?filter=${filter}`, className: "to-table"}, percent(countOf(summary, filter) / latents));
  const tile = (title, value, ...notes) => el("div", "card", el("h3", "", title), el("b", "", value), notes.filter(Boolean).map(note => el("p", "note", note)));
  const error = (value, unit = "") => value !== null && `± ${+value.toPrecision(1)}${unit} standard error`;
  return el("div", "tiles",
    tile(summary.isForeign ? "FVU" : m.split === "val" ? "Held-out FVU" : "Training FVU", m.fvu.toFixed(3), error(m.fvu_se), m.linear_fvu === undefined ? `PCA at this L0: ${m.pca_fvu.toFixed(3)}` : `Best linear map: ${m.linear_fvu.toFixed(3)}`),
    m.outlier_fraction > 0 && tile("Without outliers", m.fvu_typical.toFixed(3), `FVU without ${percent(m.outlier_fraction)} of the rows`),
    m.ce_recovered !== null && tile("CE recovered", percent(m.ce_recovered), error(m.ce_recovered_se && 100 * m.ce_recovered_se, "%"), `${m.ce_clean.toFixed(2)} → ${m.ce_spliced.toFixed(2)} nats · KL ${m.kl.toFixed(2)}`),
    m.ce_recovered === null && m.ce_clean !== null && tile("Cross-entropy", `${m.ce_clean.toFixed(2)} → ${m.ce_spliced.toFixed(2)}`, `KL ${m.kl.toFixed(2)}`, "Ablation does not raise it"),
    m.output_change !== null && tile("Output change", percent(m.output_change), `Mean ablation: ${percent(m.output_change_ablated)}`),
    tile("L0", m.l0.toFixed(1), `over ${whole(m.rows)} rows`),
    tile("Cosine", m.cosine.toFixed(3), `Shrinkage: ${m.shrinkage.toFixed(3)}`, m.cknna !== null && `CKNNA: ${m.cknna.toFixed(3)}`),
    tile("Dead latents", share("dead"), `Never fired on ${whole(summary.rows + summary.rareRows)} rows`, ["Very dense: ", share("dense")]),
    tile("Near-duplicates", percent(m.duplicate_fraction), `Decoder overlap: ${short(m.decoder_overlap)}`),
    m.probe && tile("Sparse probe", percent(m.probe.accuracy), `On raw rows: ${percent(m.probe.raw_accuracy)}`));
}

function curves({history, curves: titles, columns}) {
  const steps = history.map(point => point.step);
  const lines = (history.length ? ["fvu", "l0", "dead_fraction"] : []).map(key => lineChart(key === "dead_fraction" ? titles[key] : `Training ${titles[key]}`, steps, history.map(point => point[key])));
  const counts = Array(24).fill(0);
  for (const each of columns.density) if (each) counts[Math.min(Math.max(Math.floor(4 * Math.log10(each) + 24), 0), 23)]++;
  const density = barChart("Latents by share of rows", counts, ["10⁻⁶", "10⁻⁴", "10⁻²", "1"]);
  return card("", el("div", "charts", lines, density));
}

function metricTable(title, byName) {
  const baseline = "linear_fvu" in byName[0][1] ? {linear_fvu: "Linear map FVU"} : {pca_fvu: "PCA FVU"};
  const columns = {fvu: "FVU", fvu_typical: "Without outliers", ...baseline, l0: "L0", dead_fraction: "Unused on these rows", ce_recovered: "CE recovered", rows: "Rows"};
  const rows = byName.map(([name, own]) => [name, ...Object.keys(columns).map(key => own[key] == null ? "–" : (key === "rows" ? whole : short)(own[key]))]);
  return table([title, ...Object.values(columns)], rows, [1, 2, 3, 4, 5, 6, 7]);
}

function sourceTable({sources}) {
  return Object.keys(sources).length > 1 && card("By source", metricTable("Source", Object.entries(sources)));
}

function layerTable({layers}) {
  const rows = layers?.map((own, at) => [String(at), ...[own.fvu, own.linear_fvu, own.l0, own.dead_fraction].map(short)]);
  return rows && card("By layer", table(["Layer", "FVU", "Linear map FVU", "L0", "Unused on these rows"], rows, [1, 2, 3, 4]));
}

function otherData(summary) {
  const {metrics} = summary, others = Object.entries(metrics.eval_data || {}), own = Object.keys(metrics.sources).join(" + ");
  const shifts = others.map(([name, {shifted}]) => {
    const rows = shifted.map(({feature, usual, here}) => [featureLink(feature), lazyLabel(summary, feature), percent(usual), percent(here)]);
    return el("details", {open: others.length === 1}, el("summary", "", `Features whose density differs most on ${name}`),
      rows.length ? table(["Feature", "Label", own, name], rows, [2, 3]) : "None differs by more than chance.");
  });
  return others.length > 0 && card("On other data", metricTable("Data", [[own, metrics], ...others]), shifts);
}

function atomSheet(summary) {
  if (!summary.atoms) return null;
  const {density} = summary.columns, numbers = [...density.keys()].sort((a, b) => density[b] - density[a]).slice(0, 125);
  return card("The most used atoms", el("div", "atoms", numbers.map(number => Object.assign(featureLink(number, atom(summary, number)), {ariaLabel: `#${number}`}))));
}
