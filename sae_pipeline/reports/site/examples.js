// One example of a feature: shaded tokens, a heat map over a picture, or a place in an imported file.

async function loadExample(summary, [id, peak, positions, shades]) {
  const item = (await load(`examples-${Math.floor(id / summary.examplesPerFile)}`))[id];
  return {...item, peak, shades: new Map(positions.map((position, at) => [position, shades[at]])), focus: positions[shades.indexOf(Math.max(...shades))]};
}

function shadedText(example, largest, before, after) {
  const {tokens, shades, focus} = example, pooled = focus < 0;
  const start = pooled ? 0 : Math.max(0, focus - before), end = Math.min(tokens.length, pooled ? before + after : focus + after + 1);
  const spans = [], turns = example.roles || [];
  const roleAt = at => (turns.findLast(([first]) => first <= at) || [0, turns.length ? "template" : ""])[1];
  let role = "";
  let shade = 0, peak = false;
  // A token with no text is the start of a character, which the next one finishes.
  for (let at = start; at < end || (at < tokens.length && !tokens[at - 1]); at++) {
    shade = Math.max(shade, shades.get(at) || 0);
    peak ||= at === focus;
    if (!tokens[at]) continue;
    if (role !== (role = roleAt(at)) && role !== "template") spans.push(el("span", `role ${role}`, role));
    const span = el("span", `${peak ? "peak" : ""} ${role === "template" ? role : ""}`.trim(), visible(tokens[at]));
    if (shade) {
      span.style.background = `rgba(255, 136, 40, ${0.1 + 0.75 * shade / 100})`;
      span.title = short(largest * shade / 100);
    }
    spans.push(span);
    shade = 0;
    peak = false;
  }
  return el("div", "text", start > 0 && "…", spans, end < tokens.length && "…");
}

function heatMap({image, grid, leading, shades}) {
  const picture = el("div", "picture", image && el("img", {src: image, alt: "", className: image.startsWith("data:image/png") ? "small" : ""}));
  if (!grid) return picture;
  const canvas = el("canvas", {width: grid, height: grid}), context = canvas.getContext("2d");
  for (let at = 0; at < grid * grid; at++) {
    const shade = (shades.get(at + leading) || 0) / 100;
    context.fillStyle = shade ? `rgba(0, 255, ${230 - 110 * shade}, ${0.15 + 0.5 * shade})` : "rgba(10, 14, 30, 0.25)";
    context.fillRect(at % grid, Math.floor(at / grid), 1, 1);
  }
  picture.append(canvas);
  return picture;
}

function provenance({path, item, split, timestep, tokens, grid, focus}) {
  const imported = !tokens && grid === undefined;
  const parts = [path, imported && `item ${item}, position ${focus}`, timestep !== null && `timestep ${timestep}`, split === "val" && "held out"];
  return el("p", "note", parts.filter(Boolean).join(" · ").split(/(?<=\/)/).flatMap(part => [part, el("wbr", "")]));
}

function exampleList(examples, largest) {
  const pictures = examples.filter(example => example.grid !== undefined);
  const lines = examples.filter(example => example.grid === undefined).map(example =>
    el("div", "example", el("b", "number", short(example.peak)), example.tokens && shadedText(example, largest, 18, 8), provenance(example)));
  const figures = pictures.map(example => el("div", "", heatMap(example), el("b", "", short(example.peak)), example.prompt && el("div", "text", example.prompt), provenance(example)));
  return el("div", "", lines, figures.length > 0 && el("div", "pictures", figures));
}

function atom({atoms: {columns}}, id, size = "") {
  const node = el("span", `atom ${size}`), step = 100 / Math.max(columns - 1, 1);
  node.style.backgroundSize = `${100 * columns}%`;
  node.style.backgroundPosition = `${step * (id % columns)}% ${step * Math.floor(id / columns)}%`;
  return node;
}
