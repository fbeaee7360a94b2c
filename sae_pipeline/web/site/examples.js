// One example of a feature: shaded tokens, a heat map over a picture, or a place in an imported file.

async function loadExample({perFile}, [number, activation, focus, positions, shades]) {
  const context = (await load(`contexts-${Math.floor(number / perFile.contexts)}`))[number];
  return {...context, activation, focus, shades: new Map(positions.map((position, at) => [position, shades[at]]))};
}

const tokenShade = shade => `rgba(var(--shade), ${0.1 + 0.75 * shade / 100})`;

function shadedText(example, largest, before, after) {
  const {tokens, shades, focus} = example, pooled = focus < 0;
  const start = pooled ? 0 : Math.max(0, focus - before), end = Math.min(tokens.length, pooled ? before + after : focus + after + 1);
  const spans = [], turns = example.roles || [];
  const roleAt = at => (turns.findLast(turn => turn.start <= at) || {role: turns.length ? "template" : ""}).role;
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
      span.style.background = tokenShade(shade);
      span.title = short(largest * shade / 100);
    }
    spans.push(span);
    shade = 0;
    peak = false;
  }
  return el("div", "text", start > 0 && "…", spans, end < tokens.length && "…");
}

// Patches that do not fire are left as they are, and the others stay translucent inside an opaque outline.
const heat = (share, alpha) => `hsla(${55 - 55 * share}, 100%, 50%, ${alpha})`;

function heatMap({image, grid, leading, shades}) {
  const picture = el("div", "picture", image && el("img", {src: image, alt: "", className: image.startsWith("data:image/png") ? "small" : ""}));
  if (!grid) return picture;
  const side = Math.ceil(256 / grid), canvas = el("canvas", {width: grid * side, height: grid * side}), context = canvas.getContext("2d");
  const shadeAt = (x, y) => x >= 0 && y >= 0 && x < grid && y < grid && shades.get(leading + y * grid + x) || 0;
  for (let at = 0; at < grid * grid; at++) {
    const x = at % grid, y = Math.floor(at / grid), share = shadeAt(x, y) / 100, [left, top] = [x * side, y * side];
    if (!share) continue;
    context.fillStyle = heat(share, 0.08 + 0.3 * share);
    context.fillRect(left, top, side, side);
    context.fillStyle = heat(share, 1);
    if (!shadeAt(x - 1, y)) context.fillRect(left, top, 2, side);
    if (!shadeAt(x + 1, y)) context.fillRect(left + side - 2, top, 2, side);
    if (!shadeAt(x, y - 1)) context.fillRect(left, top, side, 2);
    if (!shadeAt(x, y + 1)) context.fillRect(left, top + side - 2, side, 2);
  }
  picture.append(canvas);
  return picture;
}

function legend(largest, hasMaps) {
  const colour = share => hasMaps ? heat(share, 1) : tokenShade(100 * share), scale = el("span", "scale");
  scale.style.background = `linear-gradient(to right, ${[0, 0.5, 1].map(colour)})`;
  const toggle = el("input", {type: "checkbox", checked: !document.body.classList.contains("bare"), onchange: () => document.body.classList.toggle("bare", !toggle.checked)});
  return el("div", "legend note", "Activation 0", scale, short(largest), hasMaps && el("label", "", toggle, " Show heat maps"));
}

function provenance({path, item, record, copies, split, timestep, tokens, grid, focus}) {
  const imported = !tokens && grid === undefined;
  const parts = [path, record !== undefined && `record ${record}`, copies && `and ${whole(copies)} more like it`, imported && `item ${item}, position ${focus}`, timestep !== undefined && `timestep ${timestep}`, split === "val" && "held out"];
  return el("p", "note", parts.filter(Boolean).join(" · ").split(/(?<=\/)/).flatMap(part => [part, el("wbr", "")]));
}

function exampleList(examples, largest) {
  const pictures = examples.filter(example => example.grid !== undefined);
  const lines = examples.filter(example => example.grid === undefined).map(example =>
    el("div", "example", el("b", "number", short(example.activation)), example.tokens && shadedText(example, largest, 18, 8), provenance(example)));
  const figures = pictures.map(example => el("div", "", heatMap(example), el("b", "", short(example.activation)), example.prompt && el("div", "text", example.prompt), provenance(example)));
  return el("div", "", lines, figures.length > 0 && el("div", "pictures", figures));
}

function atom({atoms: {columns, file}}, id, size = "") {
  const node = el("span", `atom ${size}`), step = 100 / Math.max(columns - 1, 1);
  node.style.backgroundImage = `url(${file})`;
  node.style.backgroundSize = `${100 * columns}%`;
  node.style.backgroundPosition = `${step * (id % columns)}% ${step * Math.floor(id / columns)}%`;
  return node;
}
