// Saving what the page shows as one HTML file, with no script and nothing to load.

// A copy has neither a canvas's pixels nor what was typed, so each is replaced by something that keeps them.
async function frozen(original) {
  const copy = original.cloneNode(true), pairs = selector => [...original.querySelectorAll(selector)].map((node, at) => [node, copy.querySelectorAll(selector)[at]]);
  for (const [canvas, own] of pairs("canvas")) own.replaceWith(el("img", {src: canvas.toDataURL(), alt: ""}));
  for (const [box, own] of pairs("textarea")) own.textContent = box.value;
  for (const [input, own] of pairs("input:not([type=file])")) own.setAttribute("value", input.value);
  for (const [option, own] of pairs("option")) own.toggleAttribute("selected", option.selected);
  for (const node of copy.querySelectorAll("textarea, input, select")) node.disabled = true;
  for (const node of copy.querySelectorAll("a")) node.removeAttribute("href");
  for (const node of copy.querySelectorAll("nav, .actions, .drop, .hint button, :is(.controls, .firing, .slider, .turn) > button")) node.remove();
  for (const node of copy.querySelectorAll(".atom")) node.style.backgroundImage = "var(--atoms)";
  return copy;
}

async function saveView() {
  const {atoms} = await load("summary"), rules = [...document.styleSheets].flatMap(sheet => [...sheet.cssRules].map(rule => rule.cssText));
  if (atoms) rules.push(`:root { --atoms: url(${await asDataUrl(await (await fetch(atoms.file)).blob())}); }`);
  const charset = el("meta", "");
  charset.setAttribute("charset", "utf-8");
  const head = el("head", "", charset, el("meta", {name: "viewport", content: "width=device-width, initial-scale=1"}), el("title", "", document.title), el("style", "", rules.join("\n")));
  const body = el("body", "", await Promise.all(["header", "main"].map(tag => frozen(document.querySelector(tag)))));
  const file = new Blob(["<!doctype html>\n", el("html", {lang: "en"}, head, body).outerHTML], {type: "text/html"});
  const place = location.hash.match(/^#([\w-]+)/)?.[1] || "features";
  el("a", {href: URL.createObjectURL(file), download: `${API.split("/")[2]}-${place}.html`}).click();
}
