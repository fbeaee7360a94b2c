// The panel on the selected node or group.

const LISTED_EDGES = 8;
const signed = value => `${value < 0 ? "−" : "+"}${short(Math.abs(value))}`;

function circuitDetails(circuit, state) {
  const at = position => ["at ", chip(circuit.tokens[position].trim() || circuit.tokens[position])];
  const link = (id, name) => el("button", {className: "node", title: name, onclick: () => state.change({selected: id})}, name);
  const line = (id, name, position, figure, isAgainst) => el("div", "line", link(id, name), el("span", `note number ${isAgainst ? "against" : ""}`, at(position), figure));
  const section = (title, lines) => lines.length > 0 && [el("h3", "", title), lines];
  const nodeLine = (node, figure, isAgainst) => line(node.id, state.nameOf(node), node.position, figure, isAgainst);
  const edgeLines = (edges, end) => edges.slice(0, LISTED_EDGES).map(edge => nodeLine(edge[end], signed(edge.weight), edge.weight < 0));
  const arrowLines = (arrows, end) => arrows.slice(0, LISTED_EDGES).map(({share, [end]: box}) => line(box.id, box.name, box.position, `${signed(Math.round(100 * share))}%`, share < 0));
  const nameField = (value, rename) => el("input", {id: "name", type: "text", value, ariaLabel: "Name", onchange: ({target}) => rename(target.value.trim())});

  async function examples(node, title) {
    if (node.kind !== "feature") return null;
    const feature = (await load(`nodes-${Math.floor(node.place / circuit.featuresPerFile)}`))[node.place % circuit.featuresPerFile];
    if (!feature) return el("p", "note", "The transcoders' features are not built, so there are no examples.");
    const rows = feature.examples.map(([code, before, token, after]) => el("div", "example", el("span", "weak", short(code)), el("span", {className: "text", dir: "auto"}, visible(before), el("mark", "", visible(token)), visible(after))));
    return el("div", "", section(title, rows),
      el("p", "note", `It is #${feature.number} in its report, and fires on ${percent(feature.density)} of all tokens.`, feature.reliable === false && " Its label is unreliable, so go by the examples."),
      feature.promotes.length > 0 && el("div", "promotes", section("Promotes", feature.promotes.map(chip))));
  }

  function facts(node) {
    if (node.kind === "logit") return `A next token, with a probability of ${percent(node.activation)}.`;
    const influence = `Its influence on the prediction is ${percent(node.influence)}.`;
    if (node.kind === "embedding") return `A token of the prompt. ${influence}`;
    if (node.kind === "error") return [`What the transcoders miss of layer ${node.layer}'s MLP `, ...at(node.position), el("br", ""), influence];
    const {ablations, prompts} = circuit.metrics;
    const ablation = ablations.find(each => each.layer === node.layer && each.position === node.position && each.feature === node.index);
    return [`Layer ${node.layer}, `, ...at(node.position), `with a code of ${short(node.activation)}. ${influence}`,
      prompts.length > 0 && ` It is in the graphs of ${node.prompts} of the ${prompts.length} prompts.`,
      ablation && ` Removing it moves the logit by ${signed(ablation.measured)} in the real model, and by ${signed(ablation.predicted)} in the graph.`];
  }

  async function ofNode(node) {
    const rename = name => state.change({names: Object.fromEntries(Object.entries({...state.names, [node.id]: name}).filter(([, each]) => each))});
    const group = state.groups.findIndex(([, ...ids]) => ids.includes(node.id));
    const options = [["none", "In no group"], ...state.groups.map(([name], place) => [String(place), `In ${name}`]), ["new", "In a new group"]];
    const groups = el("select", {id: "group", ariaLabel: "Group", onchange: () => state.regroup(node, groups.value)}, options.map(([value, text]) => el("option", {value}, text)));
    groups.value = group < 0 ? "none" : String(group);
    const pin = el("button", {id: "pin", ariaPressed: String(state.pinned.includes(node.id)), onclick: () => state.togglePin(node.id)}, "Pin");
    return [nameField(state.nameOf(node), rename), el("p", "note", facts(node)), el("div", "controls", pin, groups), globalThis.liveCircuit?.actions([node], state),
      await examples(node, "Fires most on"), section("Inputs", edgeLines(node.inputs, "source")), section("Outputs", edgeLines(node.outputs, "target"))];
  }

  async function ofGroup(box, arrows) {
    const place = +box.id.replace("group-", "");
    const rename = name => state.change({groups: state.groups.with(place, [name || box.name, ...state.groups[place].slice(1)])});
    const ungroup = el("button", {id: "ungroup", onclick: () => state.change({groups: state.groups.toSpliced(place, 1), selected: box.members[0].id})}, "Ungroup");
    const outputs = arrows.filter(arrow => arrow.source === box).sort((a, b) => Math.abs(b.share) - Math.abs(a.share));
    const about = [`A group of ${box.members.length} `, ...at(box.position), `whose influences add up to ${percent(box.influence)}.`];
    return [nameField(box.name, rename), el("p", "note", about), el("div", "controls", ungroup), globalThis.liveCircuit?.actions(box.members, state),
      await examples(box.members[0], "Its first member fires most on"),
      section("Members, with their influence", box.members.map(node => nodeLine(node, percent(node.influence)))),
      section("Inputs, as shares of its own", arrowLines(arrows.filter(arrow => arrow.target === box), "source")), section("Outputs, as shares of their input", arrowLines(outputs, "target"))];
  }

  const ofNothing = boxes => [el("h2", "", "How to read this"),
    el("p", "", "Read upwards, from the prompt's tokens to the prediction. A blue box is a group of features: patterns that the model has detected at the token below it. A blue arrow excites, and an orange one inhibits."),
    el("p", "", "Click a box to see what its features fire on."),
    section("Boxes, with their influence", boxes.filter(box => box.kind !== "logit").map(box => line(box.id, box.name, box.position, percent(box.influence))))];

  return (chosen, boxes, arrows) => !chosen ? ofNothing(boxes) : chosen.members ? ofGroup(chosen, arrows) : ofNode(chosen);
}
