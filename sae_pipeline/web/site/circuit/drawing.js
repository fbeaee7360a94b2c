// Drawing the overview, or every node, with Cytoscape.js.

const MOST_EDGES_DRAWN = 500, DIRECTIONS = {ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1]};

function drawingStyle() {
  const colour = name => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
  const font = getComputedStyle(document.body).fontFamily;
  return Object.entries({
    "node": {"color": colour("ink"), "font-family": font, "font-size": 14, "text-valign": "center", "background-color": colour("soft")},
    ".caption": {"label": "data(text)", "background-opacity": 0, "color": colour("soft"), "events": "no"},
    ".box": {"label": "data(text)", "shape": "round-rectangle", "width": "data(width)", "height": "data(height)", "text-wrap": "wrap", "text-max-width": 132, "background-color": colour("cool"), "border-width": 1, "border-color": colour("blue")},
    // An arrow that only passes a box shows through it.
    ".box.feature": {"background-opacity": 0.7},
    ".box.embedding, .box.error": {"background-color": colour("fill"), "border-color": colour("soft")},
    ".box.logit": {"background-color": colour("warm"), "border-color": colour("orange")},
    ".dot": {"width": "data(size)", "height": "data(size)", "background-color": colour("blue")},
    ".dot.embedding": {"shape": "rectangle", "background-color": colour("soft")},
    ".dot.error": {"shape": "diamond", "background-color": colour("soft")},
    ".dot.logit": {"shape": "rectangle", "background-color": colour("orange"), "label": "data(text)", "text-rotation": -1.1, "text-valign": "top", "text-halign": "right", "font-size": 11},
    ".dot.pinned": {"border-width": 2, "border-color": colour("ink")},
    ".dot.feature.chosen, .dot.error.chosen": {"label": "data(text)", "text-valign": "top", "text-background-color": colour("card"), "text-background-opacity": 0.9, "z-index": 2},
    "node.chosen, node.member": {"border-width": 3, "border-color": colour("orange")},
    "node.scaled": {"border-style": "dashed", "background-opacity": 0.3},
    "edge": {"width": "data(width)", "line-color": colour("blue"), "curve-style": "haystack", "haystack-radius": 0, "opacity": 0.16, "events": "no"},
    "edge.arrow": {"curve-style": "unbundled-bezier", "control-point-distances": "data(bend)", "target-arrow-shape": "triangle", "target-arrow-color": colour("blue"), "opacity": 0.6},
    "edge.against": {"line-color": colour("orange"), "target-arrow-color": colour("orange"), "target-arrow-shape": "tee"},
    "edge.lit": {"opacity": 0.9},
    ".hidden": {"display": "none"},
  }).map(([selector, style]) => ({selector, style}));
}

const clipped = (text, most) => text.length > most ? `${text.slice(0, most - 1)}…` : text;
const captionElement = ({text, x}, y) => ({data: {text}, position: {x, y}, classes: "caption"});

function overviewElements(circuit, boxes, arrows) {
  const levels = levelsOfBoxes(boxes), items = new Map(boxes.map(box => [box, {position: box.position, level: levels.get(box)}]));
  const {places, captions} = placeByToken([...items.values()], circuit.tokens, {slot: 156, rowHeight: 560 / Math.max(...levels.values(), 4)});
  const nodes = boxes.map(box => {
    const isToken = box.kind === "embedding" || box.kind === "logit", count = box.members.length;
    const below = box.kind === "logit" ? percent(box.members[0].activation) : count > 1 && `${count} features`;
    const name = clipped(box.name, 56), text = [name, below].filter(Boolean).join("\n"), lines = Math.ceil(name.length / 15) + !!below;
    const size = {width: isToken ? Math.min(9 * name.length + 44, 142) : 142, height: Math.max(16 + 15 * lines, 40)};
    return {data: {id: box.id, text, ...size}, position: places.get(items.get(box)), classes: `box ${box.kind}`};
  });
  const edges = arrows.map(({source, target, share}) => {
    // An arrow that passes other boxes of its column goes round them.
    const passed = Math.abs(levels.get(target) - levels.get(source)) - 1;
    const aside = places.get(items.get(target)).x - places.get(items.get(source)).x;
    const bend = source.position === target.position && passed > 0 && Math.abs(aside) < 100 ? 160 + 30 * passed : 0;
    return {data: {source: source.id, target: target.id, width: 1 + 9 * Math.min(Math.abs(share), 0.6), bend}, classes: `arrow ${share < 0 ? "against" : ""}`};
  });
  return [...nodes, ...captions.filter(each => !each.isTaken).map(each => captionElement(each, 0)), ...edges];
}

const edgeElement = (edge, classes = "") => ({
  data: {source: edge.source.id, target: edge.target.id, width: 0.6 + 10 * Math.min(edge.share, 0.4)},
  classes: `${classes} ${edge.weight < 0 ? "against" : ""}`,
});

// A layer is several rows high where it has many nodes at one position.
function everyNodeElements(circuit, state, nodes) {
  const cells = [...Map.groupBy(nodes, node => `${node.position} ${node.layer}`).values()];
  const rows = Math.min(Math.ceil(Math.max(...cells.map(cell => cell.length)) / 8), 4), items = new Map();
  for (const cell of cells) {
    cell.forEach((node, at) => items.set(node, {position: node.position, level: (node.layer + 1) * (rows + 2) + (node.kind === "logit" ? 0 : at % rows)}));
  }
  const rowHeight = Math.max(16, 480 / ((circuit.layers + 1) * (rows + 2)));
  const {places, captions} = placeByToken([...items.values()], circuit.tokens, {slot: 16, rowHeight});
  const largest = Math.max(...nodes.filter(node => node.kind === "feature").map(node => node.influence), 1e-9), shown = new Set(nodes);
  const dots = nodes.map(node => ({
    data: {id: node.id, text: clipped(state.nameOf(node), 40), size: node.kind === "logit" ? 12 : 6 + 9 * Math.sqrt(Math.min(node.influence / largest, 1))},
    position: places.get(items.get(node)),
    classes: `dot ${node.kind}`,
  }));
  const layers = [...Array(circuit.layers).keys()].map(layer => captionElement({text: `layer ${layer}`, x: -40}, -(layer + 1) * (rows + 2) * rowHeight));
  const edges = circuit.strongestEdges.filter(edge => shown.has(edge.source) && shown.has(edge.target)).slice(0, MOST_EDGES_DRAWN);
  return [...dots, ...layers, ...captions.map(each => captionElement(each, 26)), ...edges.map(edge => edgeElement(edge))];
}

function circuitDrawing(container, circuit, state) {
  const cy = cytoscape({container, style: drawingStyle(), minZoom: 0.05, maxZoom: 2, autoungrabify: true, autounselectify: true, boxSelectionEnabled: false, textureOnViewport: true});
  cy.on("tap", "node", ({target}) => { state.change({selected: target.id()}); container.focus({preventScroll: true}); });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => cy.style(drawingStyle()));

  function fit() {
    cy.fit(undefined, 16);
    if (cy.zoom() > 1.1) cy.zoom(1.1).center();
  }
  cy.on("resize", fit);

  function show(elements, fits) {
    cy.batch(() => { cy.elements().remove(); cy.add(elements); });
    if (fits) fit();
  }

  // `chosen` is the selected box or node.
  function mark(chosen) {
    cy.batch(() => {
      cy.remove("edge.own");
      cy.elements().removeClass("chosen member lit pinned scaled");
      for (const id of state.pinned) cy.getElementById(id).addClass("pinned");
      state.groups.forEach(([, ...ids], at) => ids.some(id => id in state.scales) && cy.getElementById(`group-${at}`).addClass("scaled"));
      for (const id of Object.keys(state.scales)) cy.getElementById(id).addClass("scaled");
      if (!chosen) return;
      cy.getElementById(chosen.id).addClass("chosen").connectedEdges().addClass("lit");
      if (state.view === "overview") return;
      const members = chosen.members || [chosen], isDrawn = node => cy.hasElementWithId(node.id);
      for (const node of members) cy.getElementById(node.id).addClass("member");
      const own = chosen.members ? [] : [...chosen.inputs.slice(0, 20), ...chosen.outputs.slice(0, 20)];
      cy.add(own.filter(edge => isDrawn(edge.source) && isDrawn(edge.target)).map(edge => edgeElement(edge, "own lit")));
    });
  }

  // The nearest in that direction, where a step aside counts three times.
  function neighbour([dx, dy]) {
    const nodes = cy.nodes().not(".caption"), from = cy.getElementById(state.selected).position();
    if (!from) return nodes.filter(".logit")[0] || nodes[0];
    const distance = node => {
      const {x, y} = node.position(), ahead = (x - from.x) * dx + (y - from.y) * dy;
      return ahead > 0 ? ahead + 3 * Math.abs((x - from.x) * dy + (y - from.y) * dx) : Infinity;
    };
    return nodes.min(distance).ele;
  }

  container.addEventListener("keydown", event => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key in DIRECTIONS) {
      const next = neighbour(DIRECTIONS[event.key]);
      if (next) state.change({selected: next.id()});
      if (next && cy.zoom() > 1.1) cy.center(next);
    } else if (event.key.toLowerCase() === "p" && circuit.byId.has(state.selected)) state.togglePin(state.selected);
    else if (event.key === "Enter") document.querySelector("#details input")?.focus();
    else if (event.key === "+" || event.key === "-") cy.zoom({level: cy.zoom() * (event.key === "+" ? 1.3 : 1 / 1.3), position: cy.getElementById(state.selected).position() || {x: 0, y: 0}});
    else return;
    event.preventDefault();
  });
  return {cy, show, mark};
}
