// Building elements, and loading data. Strings become text nodes only, so users' text is never markup.

const LABELLED = ["none", "unreliable", "reliable", "person"];
const STAMP = document.documentElement.dataset.stamp;

function el(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), typeof properties === "string" ? {className: properties} : properties);
  node.append(...children.flat(2).filter(child => child || child === 0));
  return node;
}

const card = (title, ...children) => el("section", "card", title && el("h2", "", title), ...children);
const visible = text => text.replaceAll("\n", "↵").replaceAll("\t", "⇥");
const chip = text => el("span", "chip", visible(text).replace(/^ +| +$/g, spaces => "·".repeat(spaces.length)));
const featureLink = (number, ...children) => el("a", {href: `#feature-${number}`}, ...(children.length ? children : [`#${number}`]));
const whole = value => value.toLocaleString("en");
const short = value => Math.abs(value) >= 1e4 ? value.toLocaleString("en", {notation: "compact"}) : String(+value.toPrecision(3));
const percent = share => `${+(100 * share).toPrecision(3)}%`;

// On a phone its rows become blocks, in which each cell shows its column's title.
function table(titles, rows, numbers = []) {
  const kind = at => numbers.includes(at) ? "number" : "";
  const cells = row => row.map((value, at) => titled(el("td", kind(at), value), titles[at]));
  return el("table", "", el("thead", "", el("tr", "", titles.map((title, at) => el("th", kind(at), title)))), el("tbody", "", rows.map(row => el("tr", "", cells(row)))));
}

function titled(cell, title) {
  cell.dataset.title = title;
  return cell;
}

function labelOf(feature) {
  if (!feature.label) return el("span", "", feature.tokens.slice(0, 5).map(chip));
  const isWeak = feature.reliable === false;
  return el("span", `label ${isWeak ? "weak" : ""}`, el("bdi", "", feature.label), isWeak && el("span", "badge", "unreliable"), feature.reliable === null && el("span", "badge own", "person"));
}

const loads = new Map(), receivers = new Map();

function receive(stamp, name, value) {
  receivers.get(name)(stamp, value);
}

// Data of another version is never shown, so what waits for it waits for good.
function askForReload(text) {
  const notice = document.querySelector("#notice");
  notice.replaceChildren(text, " ", el("button", {onclick: () => location.reload()}, "Reload"));
  notice.hidden = false;
}

function load(name) {
  if (!loads.has(name)) {
    loads.set(name, new Promise(resolve => {
      receivers.set(name, (stamp, value) => stamp === STAMP ? resolve(value) : askForReload("This report has been rebuilt since you opened it."));
      const onerror = () => askForReload(`data/${name}.js is missing. Either the report has been rebuilt, or only part of its folder was copied.`);
      document.head.append(el("script", {src: `data/${name}.js?${STAMP}`, onerror}));
    }));
  }
  return loads.get(name);
}

async function loadFeature({perFile}, number) {
  const feature = (await load(`features-${Math.floor(number / perFile.features)}`))[number % perFile.features];
  return globalThis.live ? live.withName(feature, number) : feature;
}

function lazyLabel(summary, number) {
  const node = el("span", "");
  loadFeature(summary, number).then(feature => node.append(labelOf(feature)));
  return node;
}
