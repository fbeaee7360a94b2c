// Steering with sliders, and the plain and the steered text side by side.

const SLIDER_RANGE = 2;

// In the URL, `steer` has `number:amount` for each feature, and `strength` multiplies them all.
function steeringCard(summary, view) {
  const pairs = (view.get("steer") || "").split(",").map(pair => pair.split(":").map(Number));
  const amounts = new Map(pairs.filter(([number, amount]) => number in summary.columns.density && Number.isFinite(amount)));
  const sliders = el("div", ""), choosing = resultArea(), texts = resultArea();
  const concept = el("input", {ariaLabel: "Concept", placeholder: "A concept, such as the sea", required: true, value: view.get("concept") ?? ""});
  let given, strength = +(view.get("strength") ?? 1), seed = parseInt(view.get("seed")) || 0;

  function slider(name, value, limit, changed) {
    const shown = el("output", "number", short(value));
    const input = el("input", {type: "range", ariaLabel: name, min: -limit, max: limit, step: "any"});
    Object.assign(input, {value, oninput: () => shown.value = short(+input.value), onchange() { changed(+(+input.value).toPrecision(3)); generate(); }});
    return [input, shown];
  }

  function drawSliders() {
    const rows = [...amounts].map(([number, amount]) => {
      const limit = SLIDER_RANGE * (Math.abs(amount) || summary.columns.max[number] || 1);
      const remove = Object.assign(button("×", () => { amounts.delete(number); changedFeatures(); }), {ariaLabel: `Remove #${number}`});
      return el("div", "slider", el("span", "clipped", featureLink(number), " ", lazyLabel(summary, number)), slider(`Amount of #${number}`, amount, limit, value => amounts.set(number, value)), remove);
    });
    const clear = Object.assign(button("×", () => { amounts.clear(); changedFeatures(); }), {ariaLabel: "Remove all"});
    const all = el("div", "slider", el("b", "", "Strength of all"), slider("Strength of all", strength, SLIDER_RANGE, value => strength = value), clear);
    const rest = rows.length > 3 ? [el("details", "", el("summary", "", `${rows.length - 3} more features`), rows.slice(3))] : [];
    sliders.replaceChildren(...rows.length ? [all, ...rows.slice(0, 3), ...rest] : [el("p", "note", "Type a concept, or press Steer beside a feature.")]);
  }

  function changedFeatures() {
    if (!amounts.size) strength = 1;
    choosing.clear();
    drawSliders();
    generate();
  }

  // The server chooses the amounts: for one more feature, or for a concept, whose features replace the others.
  const add = wanted => choosing.run(async (show, signal) => {
    show(el("p", "note", "Finding the strongest steering that leaves the text fluent…"));
    const answer = await ask("steer", {wanted}, signal);
    if (typeof wanted === "string") {
      amounts.clear();
      strength = 1;
      view.set({concept: wanted});
    }
    for (const [number, amount] of answer.amounts) amounts.set(number, +amount.toPrecision(3));
    show(answer.check && el("p", "note", answer.check));
    drawSliders();
    generate();
  });

  function generate() {
    view.set({steer: [...amounts].map(pair => pair.join(":")).join(",") || null, strength: strength === 1 ? null : strength, seed});
    if (!given) return texts.clear();
    texts.run(async (show, signal) => {
      const side = title => el("div", "", el("h3", "", title), el("p", "text", el("span", "prompt", given.text?.slice(-200))));
      const sides = {plain: side("Plain"), steered: amounts.size > 0 && side("Steered")};
      const steering = Object.fromEntries([...amounts].map(([number, amount]) => [number, strength * amount]));
      const response = await request("generate", {...given, steering, seed}, signal);
      show(el("div", "pair generated", Object.values(sides)));
      for await (const line of linesOf(response)) {
        const {error, ...pieces} = JSON.parse(line);
        if (error) throw new Error(error);
        for (const [name, piece] of Object.entries(pieces)) sides[name].lastChild.append(piece);
      }
    });
  }

  function show(input, isFirst) {
    given = input?.picture ? null : input;
    const wanted = parseInt(view.get("add"));
    view.set({add: null});
    if (wanted in summary.columns.density) return add(wanted);
    if (isFirst && view.get("seed") !== null) return generate();
    view.set({seed: null});
    texts.clear();
  }

  drawSliders();
  const writing = el("div", "controls", button("Generate", generate), button("Another sample", () => { seed++; generate(); }));
  const node = card("", form(() => add(concept.value), el("h2", "", "Steer"), concept, el("button", "", "Find features")), choosing.node, sliders, writing, texts.node);
  return {node, show, add};
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
