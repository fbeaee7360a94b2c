// The overview's boxes, which are the groups and the pinned nodes, and the arrows between them.

const WEAKEST_ARROW = 0.08, MOST_ARROWS_INTO_A_BOX = 2, MOST_ARROWS_INTO_A_LOGIT = 4;

function boxOf(id, name, members) {
  const influence = members.reduce((sum, node) => sum + node.influence, 0);
  const layer = members.reduce((sum, node) => sum + node.layer, 0) / members.length;
  return {id, name, members, influence, layer, position: members[0].position, kind: members[0].kind};
}

function boxesOf(circuit, state) {
  const groups = state.groups.map(([name, ...ids], at) => boxOf(`group-${at}`, name, ids.map(id => circuit.byId.get(id))));
  const grouped = new Set(groups.flatMap(box => box.members));
  const alone = state.pinned.map(id => circuit.byId.get(id)).filter(node => !grouped.has(node));
  return [...groups, ...alone.map(node => boxOf(node.id, state.nameOf(node), [node]))];
}

// The signed share of a box's input that comes from each other box: directly, or by way of nodes that have no box.
function inputsOfBox(circuit, boxes, target) {
  const owners = new Map(boxes.flatMap(box => box.members.map(node => [node, box])));
  const reached = new Map(target.members.map(node => [node, target.influence ? node.influence / target.influence : 1 / target.members.length]));
  const shares = new Map();
  for (const node of circuit.latestFirst) {
    const amount = reached.get(node), owner = owners.get(node);
    if (!amount) continue;
    if (owner && owner !== target) shares.set(owner, (shares.get(owner) || 0) + amount);
    else for (const edge of node.inputs) reached.set(edge.source, (reached.get(edge.source) || 0) + amount * edge.share * Math.sign(edge.weight));
  }
  return [...shares].map(([source, share]) => ({source, target, share})).sort((a, b) => Math.abs(b.share) - Math.abs(a.share));
}

// Each box keeps its strongest arrow in and out, so that none seems to stand alone.
function arrowsOf(circuit, boxes) {
  const all = boxes.map(box => inputsOfBox(circuit, boxes, box));
  const isDrawn = ({target, share}, rank) => target.kind === "logit" ? rank < MOST_ARROWS_INTO_A_LOGIT : !rank || (rank < MOST_ARROWS_INTO_A_BOX && Math.abs(share) >= WEAKEST_ARROW);
  const drawn = new Set(all.flatMap(own => own.filter(isDrawn)));
  const bearing = arrow => Math.abs(arrow.share) * (arrow.target.influence || 1);
  for (const box of boxes) {
    const [strongest] = all.flat().filter(arrow => arrow.source === box).sort((a, b) => bearing(b) - bearing(a));
    if (strongest) drawn.add(strongest);
  }
  return {all: all.flat(), drawn: [...drawn]};
}
