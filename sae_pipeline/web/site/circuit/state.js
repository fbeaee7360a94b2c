// What a person has chosen. It lives in the address, so that a view can be shared or opened again.

function circuitState(circuit, onChange) {
  // A group is its name, followed by its members' ids.
  const defaults = {view: "overview", keep: 0.8, selected: "", pinned: circuit.pinned, groups: circuit.groups, names: {}, scales: {}};
  const known = id => circuit.byId.has(id);
  const state = {};

  function read() {
    const given = new URLSearchParams(location.hash.slice(1));
    for (const [key, usual] of Object.entries(defaults)) {
      try {
        const value = typeof usual === "string" ? given.get(key) : JSON.parse(given.get(key));
        state[key] = value?.constructor === usual.constructor ? value : usual;
      } catch {
        state[key] = usual;
      }
    }
    // The address may be older than the graph.
    state.pinned = state.pinned.filter(known);
    state.groups = withMembers(state.groups.filter(Array.isArray).map(([name, ...ids]) => [String(name), ...ids.filter(known)]));
  }

  const withMembers = groups => groups.filter(group => group.length > 1);

  state.change = changes => {
    Object.assign(state, changes);
    const spelled = value => typeof value === "string" ? value : JSON.stringify(value);
    const changed = Object.keys(defaults).filter(key => spelled(state[key]) !== spelled(defaults[key]));
    history.replaceState(null, "", `#${new URLSearchParams(changed.map(key => [key, spelled(state[key])]))}`);
    onChange(Object.keys(changes));
  };

  state.togglePin = id => state.change({pinned: state.pinned.includes(id) ? state.pinned.filter(each => each !== id) : [...state.pinned, id]});

  // `to` is a group's place, "new" or "none".
  state.regroup = (node, to) => {
    const groups = state.groups.map(([name, ...ids], at) => [name, ...ids.filter(id => id !== node.id), ...(String(at) === to ? [node.id] : [])]);
    state.change({groups: withMembers(to === "new" ? [...groups, [state.nameOf(node), node.id]] : groups)});
  };

  state.nameOf = node => {
    if (state.names[node.id]) return String(state.names[node.id]);
    if (node.kind === "error") return `error of layer ${node.layer}`;
    if (node.kind === "feature") return node.label || `feature ${node.index} of layer ${node.layer}`;
    return visible(node.label).trim() || "·";
  };

  read();
  addEventListener("hashchange", () => { read(); onChange(Object.keys(defaults)); });
  return state;
}
