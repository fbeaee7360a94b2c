// A circuit's page: its scores, its controls, the drawing and the panel beside it.

const MANY_ERRORS = 1 / 3, UNFAITHFUL = 0.5;

function linked(circuit) {
  const {nodes} = circuit;
  nodes.forEach((node, place) => Object.assign(node, {place, outputs: []}));
  for (const target of nodes) {
    target.inputs = circuit.inputs[target.place].map(([source, weight, share]) => ({source: nodes[source], target, weight, share}));
    for (const edge of target.inputs) edge.source.outputs.push(edge);
  }
  const bearing = ({target, share}) => share * (target.kind === "logit" ? target.activation / circuit.metrics.probability : target.influence);
  const strongestFirst = (a, b) => bearing(b) - bearing(a);
  for (const node of nodes) node.outputs.sort(strongestFirst);
  return Object.assign(circuit, {
    byId: new Map(nodes.map(node => [node.id, node])),
    latestFirst: nodes.toSorted((a, b) => b.layer - a.layer),
    strongestEdges: nodes.flatMap(node => node.inputs).sort(strongestFirst),
  });
}

function scoreCards({nodes, metrics}) {
  const {replacement, completeness, faithfulness, ablations, prompts, active_features: active, traced_features: traced} = metrics;
  const tile = (title, value, note) => el("div", "card", el("h3", "", title), el("b", "", value), el("p", "note", note));
  const warnings = [
    !nodes.some(node => node.kind === "feature") && (prompts.length ? "No feature is shared by most of these prompts. Trace each one alone, or try prompts that are more alike." : "No feature bears on this prediction. It comes from the tokens, or from what the transcoders miss."),
    1 - replacement > MANY_ERRORS && `Errors carry ${Math.round(100 * (1 - replacement))}% of this graph. That much of the prediction comes from what the transcoders miss, so the boxes tell only part of the story. Transcoders with more latents, or trained on more text like this, miss less.`,
    faithfulness !== null && faithfulness < UNFAITHFUL && `The real model follows this graph only loosely, with a faithfulness of ${faithfulness.toFixed(2)}. Test a box in the real model before you rely on it.`,
  ];
  const mean = prompts.length ? " It is the mean of the prompts." : "";
  const tiles = el("div", "tiles",
    tile("Replacement", replacement.toFixed(2), `The share of the influence that starts at the tokens, and not at the transcoders' errors.${mean}`),
    tile("Completeness", completeness.toFixed(2), `The share of the nodes' input that is not from errors.${traced < active ? ` Of ${whole(active)} active features, ${whole(traced)} were traced.` : ""}`),
    tile("Faithfulness", faithfulness?.toFixed(2) ?? "–", faithfulness === null ? "There are too few features to check." : `How well the graph ranks the effects of removing its top ${ablations.length} features from the real model. 1 is perfect.`));
  const rows = prompts.map(each => [each.prompt, chip(each.token), percent(each.probability), percent(each.without_shared), each.replacement.toFixed(2), each.faithfulness?.toFixed(2) ?? "–"]);
  const byPrompt = rows.length > 0 && card("Each prompt, in the real model", table(["Prompt", "Token", "Probability", "Without the shared features", "Replacement", "Faithfulness"], rows, [2, 3, 4, 5]));
  return {above: warnings.filter(Boolean).map(text => el("p", "card warning", text)), below: [tiles, byPrompt]};
}

// A press leaves a field, and so changes the state. Its click would be lost if the page were redrawn under it.
let pressEnded = null;
addEventListener("pointerdown", ({target}) => {
  if (!document.activeElement.matches("#details input") || target.matches("select, input")) return;
  pressEnded = new Promise(resolve => {
    for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => setTimeout(resolve), {once: true});
  });
}, {capture: true});

function showCircuit(circuit) {
  const state = circuitState(circuit, update);
  const viewButton = (view, text) => el("button", {id: view, onclick: () => state.change({view})}, text);
  const views = [viewButton("overview", "Overview"), viewButton("nodes", "Every node")];
  const most = Math.max(...circuit.nodes.filter(node => node.kind === "feature" || node.kind === "error").map(node => node.cumulative), 0.02);
  const slider = el("input", {id: "keep", type: "range", min: 0.01, max: Math.ceil(100 * most) / 100, step: 0.01, oninput: () => state.change({keep: +slider.value})});
  const kept = el("span", "note"), pruning = el("label", "", "Keep", slider, kept);
  const container = el("div", {id: "drawing", tabIndex: 0, role: "application", ariaLabel: "The graph"});
  const said = el("p", {className: "note", role: "status"});
  const keys = el("p", "note", "In the drawing, the arrow keys move, P pins a node to the overview, + and − zoom, and Enter goes to the panel.");
  const panel = el("section", {id: "details", className: "card", tabIndex: -1});
  const scores = scoreCards(circuit);
  const stage = el("div", "stage", card("", el("div", "controls", views, pruning), container, said, keys), el("div", "", globalThis.liveCircuit?.prediction(circuit, state), panel));
  document.querySelector("main").replaceChildren(el("div", "", scores.above, stage, scores.below));
  const drawing = globalThis.drawing = circuitDrawing(container, circuit, state), details = circuitDetails(circuit, state);
  let boxes, arrows, turn = 0;

  function redraw(fits) {
    boxes = boxesOf(circuit, state);
    arrows = arrowsOf(circuit, boxes);
    const isOverview = state.view === "overview";
    for (const button of views) button.ariaPressed = String((button.id === "overview") === isOverview);
    pruning.hidden = isOverview;
    if (isOverview) return drawing.show(overviewElements(circuit, boxes, arrows.drawn), fits);
    const nodes = circuit.nodes.filter(node => node.cumulative <= state.keep || node.kind === "embedding" || node.kind === "logit" || state.pinned.includes(node.id));
    slider.value = state.keep;
    kept.textContent = `${percent(+slider.value)} of the influence: ${whole(nodes.length)} nodes`;
    drawing.show(everyNodeElements(circuit, state, nodes), fits);
  }

  async function update(changed) {
    if (pressEnded) await pressEnded;
    const movesNodes = state.view === "overview" ? ["view", "groups", "pinned"] : ["view", "keep"];
    if (changed.some(key => key !== "selected" && key !== "scales")) redraw(changed.some(key => movesNodes.includes(key)));
    if (changed.includes("scales")) globalThis.liveCircuit?.predict();
    const chosen = circuit.byId.get(state.selected) || boxes.find(box => box.id === state.selected), mine = ++turn;
    drawing.mark(chosen);
    said.textContent = chosen ? `Selected: ${chosen.members ? chosen.name : state.nameOf(chosen)}` : "";
    const content = await details(chosen, boxes, arrows.all);
    if (mine !== turn) return;
    // The keyboard keeps its place while the panel is replaced.
    const focused = panel.contains(document.activeElement) && document.activeElement;
    panel.replaceChildren(el("div", "", content.flat()));
    if (focused) (document.getElementById(focused.id) || panel).focus({preventScroll: true});
  }

  update(["view", "scales"]);
}

load("circuit").then(circuit => showCircuit(linked(circuit)));
