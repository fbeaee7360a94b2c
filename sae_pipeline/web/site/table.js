// The table of features. Only one page of it is ever in the document, and its state is in the URL.

const PAGE_ROWS = 25;

// The tiles and the histogram count with these too.
function filtersOf(summary) {
  const {columns: {density, labelled, status}, dense, statuses, versions} = summary;
  const filters = {
    typical: ["Typical features", at => density[at] >= 1e-4 && density[at] <= 0.02],
    alive: ["All that fire", at => density[at] > 0],
    dense: [`Very dense (over ${percent(dense)})`, at => density[at] > dense],
    rare: ["Rare (under 0.01%)", at => density[at] > 0 && density[at] < 1e-4],
    dead: ["Dead (never fire)", at => density[at] === 0],
    all: ["All", () => true],
    ...summary.diff && diffFilters(summary),
  };
  for (const [name, title] of [["person", "Labelled by a person"], ["reliable", "Reliable label"], ["unreliable", "Unreliable label"]]) {
    if (labelled.includes(LABELLED.indexOf(name))) filters[name] = [title, at => LABELLED[labelled[at]] === name];
  }
  statuses.forEach((name, code) => {
    if (versions.at(-1).changes?.[name]) filters[name] = [`Since the last version: ${name}`, at => status[at] === code];
  });
  return filters;
}

const countOf = (summary, filter) => summary.columns.density.reduce((sum, _, at) => sum + summary.filters[filter][1](at), 0);

function featureTable(summary) {
  const {columns, filters} = summary, numbers = [...columns.density.keys()];
  const defaults = {q: "", filter: countOf(summary, "typical") && !summary.isOfWholeItems ? "typical" : "alive", sort: "", page: "1"};
  const titles = {number: "Feature", label: columns.labelled.some(Boolean) ? "Label" : "Fires on", layer: "Layer", score: "Score", density: "Density", max: "Largest", steers: "Steers", reproduced: "Reproduced", relative_norm: "Relative norm", example: "Strongest"};
  const sortable = ["number", ...["layer", "score", "density", "max", "steers", "reproduced", "relative_norm"].filter(key => columns[key])];
  const keys = Object.keys(titles).filter(key => sortable.includes(key) || key === "label" || key === "example");
  let state = defaults, drawing = 0;
  // Until a column is chosen, a search lists its best matches first, and no heading claims the order.
  const shownSort = () => state.sort || (state.q.trim() ? "" : "-max");

  function change(changes) {
    state = {...state, page: "1", ...changes};
    const query = String(new URLSearchParams(Object.entries(state).filter(([key, value]) => value !== defaults[key])));
    remember({}, `#${query && "?"}${query}`);
    draw();
  }

  const search = el("input", {type: "search", placeholder: summary.wordFiles.length ? "Meaning, word, number or file" : "Label, word, number or file", ariaLabel: "Search", oninput: () => change({q: search.value})});
  const filter = el("select", {ariaLabel: "Filter", onchange: () => change({filter: filter.value})}, Object.entries(filters).map(([value, [title]]) => el("option", {value}, title)));
  // A button that is really disabled would lose the focus.
  const turn = (label, by) => el("button", {onclick() { if (this.ariaDisabled !== "true") change({page: String(+state.page + by)}); }}, label);
  const back = turn("Previous", -1), next = turn("Next", 1), count = el("span", {className: "note", role: "status"}), body = el("tbody", "");
  const hidden = el("button", {onclick: () => { change({filter: "all"}); filter.focus(); }});
  const headings = keys.map(key => {
    const onclick = () => change({sort: shownSort() === key || (shownSort() !== `-${key}` && key !== "number") ? `-${key}` : key});
    return el("th", columns[key] ? "number" : sortable.includes(key) ? "" : "plain", sortable.includes(key) ? el("button", {onclick}, titles[key]) : titles[key]);
  });

  async function draw() {
    const mine = ++drawing, query = state.q.trim();
    if (query) count.textContent = "Searching…";
    const ranks = await matchOrder(summary, query);
    if (mine !== drawing) return;
    const sort = state.sort || "-max", key = sort.replace("-", ""), sign = key === sort ? 1 : -1, values = columns[key] || numbers;
    const matching = numbers.filter(at => ranks[at] < MISSED), found = matching.filter(filters[state.filter][1]);
    const byRank = !state.sort;
    found.sort((a, b) => byRank * (ranks[a] - ranks[b]) || (values[a] === null) - (values[b] === null) || sign * (values[a] - values[b]) || a - b);
    state.page = String(Math.min(Math.max(parseInt(state.page) || 1, 1), Math.ceil(found.length / PAGE_ROWS) || 1));
    const first = (state.page - 1) * PAGE_ROWS, shown = found.slice(first, first + PAGE_ROWS);
    count.textContent = found.length ? `${whole(first + 1)}–${whole(first + shown.length)} of ${whole(found.length)}` : "No feature matches";
    hidden.hidden = !query || matching.length === found.length;
    hidden.textContent = `Show ${whole(matching.length - found.length)} that the filter hides`;
    filter.value = state.filter;
    back.ariaDisabled = String(!first);
    next.ariaDisabled = String(first + PAGE_ROWS >= found.length);
    headings.forEach((heading, at) => heading.ariaSort = keys[at] !== key || !shownSort() ? null : sign > 0 ? "ascending" : "descending");
    const rows = await Promise.all(shown.map(number => featureRow(summary, number, keys, titles)));
    if (mine === drawing) body.replaceChildren(...rows);
  }

  function show(query) {
    state = {...defaults, ...Object.fromEntries(new URLSearchParams(query))};
    if (!Object.hasOwn(filters, state.filter)) state.filter = defaults.filter;
    if (!sortable.includes(state.sort.replace("-", ""))) state.sort = defaults.sort;
    search.value = state.q;
    return draw();
  }

  const controls = el("div", "controls", el("h2", "", "Features"), search, filter, hidden, count, back, next);
  return {show, node: el("section", "card features", controls, el("table", "", el("thead", "", el("tr", "", headings)), body))};
}

async function featureRow(summary, number, keys, titles) {
  const feature = await loadFeature(summary, number);
  const examples = await Promise.all(feature.groups[0].slice(0, summary.kinds.includes("text") ? 1 : 5).map(each => loadExample(summary, each)));
  const [best] = examples, {score, density, max, reproduced} = feature;
  const cells = {
    number: [featureLink(number), " ", summary.atoms && atom(summary, number)],
    label: labelOf(feature),
    score: score?.toFixed(2) ?? "–",
    density: percent(density),
    max: short(max),
    steers: feature.steers?.toFixed(2) ?? "–",
    reproduced: reproduced === null ? "–" : percent(reproduced),
    relative_norm: summary.diff && relativeNorm(summary.diff, number),
    example: best && (best.tokens ? shadedText(best, max, 7, 3) : best.grid === undefined ? provenance(best) : el("div", "strip", examples.map(heatMap))),
  };
  return el("tr", "", keys.map(key => summary.columns[key] ? titled(el("td", "number", cells[key]), titles[key]) : el("td", `of-${key}`, cells[key])));
}
