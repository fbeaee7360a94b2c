// Asking the server to trace a prompt, and to scale a graph's features in the real model.

async function askServer(question, values) {
  const response = await fetch(`/api/${question}`, {method: "POST", body: JSON.stringify(values)}).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (!response?.ok) throw new Error(answer?.error || "The server gave no answer. Look at its terminal.");
  return answer;
}

async function traceFrom(form) {
  const button = form.querySelector("button"), status = form.querySelector("[role=status]");
  const {transcoders, prompt, target} = Object.fromEntries(new FormData(form));
  button.disabled = true;
  status.textContent = "Tracing…";
  try {
    location.href = (await askServer("trace", {transcoders, prompt, target})).url;
    status.textContent = "";
  } catch (error) {
    status.textContent = error.message;
  }
  button.disabled = false;
}

addEventListener("submit", event => {
  if (event.target.id !== "trace") return;
  event.preventDefault();
  traceFrom(event.target);
});

globalThis.liveCircuit = {
  // The card with the real model's next tokens, before and after the scaling.
  prediction(circuit, state) {
    const body = el("div", {role: "status"});
    const reset = el("button", {id: "reset", onclick: () => state.change({scales: {}})}, "Reset");
    let turn = 0;
    this.predict = async () => {
      const mine = ++turn;
      const scaled = Object.entries(state.scales).filter(([id]) => circuit.byId.get(id)?.kind === "feature");
      reset.hidden = !scaled.length;
      if (!scaled.length) return body.replaceChildren(el("p", "note", "Select a feature or a group, and remove or scale it."));
      const changes = scaled.map(([id, factor]) => {
        const {layer, position, index, activation} = circuit.byId.get(id);
        return [layer, position, index, factor * activation];
      });
      const shown = circuit.nodes.find(node => node.kind === "logit").index;
      const content = await askServer("intervene", {...circuit.transcoders, ids: circuit.tokenIds, changes, shown}).then(
        ({tokens}) => table(["Token", "Before", "After"], tokens.map(([token, before, after]) => [chip(token), percent(before), percent(after)]), [1, 2]),
        error => el("p", "against", error.message));
      if (mine === turn) body.replaceChildren(content);
    };
    return Object.assign(card("", el("div", "controls", el("h2", "", "In the real model"), reset, el("a", {href: "/"}, "Trace another")), body), {id: "prediction"});
  },

  actions(nodes, state) {
    const ids = nodes.filter(node => node.kind === "feature").map(node => node.id);
    const scale = factor => {
      const scales = {...state.scales, ...Object.fromEntries(ids.map(id => [id, factor]))};
      state.change({scales: Object.fromEntries(Object.entries(scales).filter(([, each]) => each !== 1))});
    };
    const now = state.scales[ids[0]] ?? 1;
    const field = el("input", {id: "scale", type: "number", step: 0.5, value: now, onchange: () => scale(field.value === "" ? 1 : +field.value)});
    const remove = el("button", {id: "ablate", ariaPressed: String(now === 0), onclick: () => scale(now === 0 ? 1 : 0)}, "Remove");
    return ids.length > 0 && el("div", "controls", remove, el("label", "", "Scale by", field));
  },
};
