// Building elements, and loading data. Strings become text nodes only, so users' text is never markup.

function el(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), typeof properties === "string" ? {className: properties} : properties);
  node.append(...children.flat().filter(child => child || child === 0));
  return node;
}

const card = (title, ...children) => el("section", "card", title && el("h2", "", title), ...children);
const visible = text => text.replaceAll("\n", "↵").replaceAll("\t", "⇥");
const chip = text => el("span", "chip", visible(text).replace(/^ +| +$/g, spaces => "·".repeat(spaces.length)));
const featureLink = (id, ...children) => el("a", {href: `#feature-${id}`}, ...(children.length ? children : [`#${id}`]));
const whole = value => value.toLocaleString("en");
const short = value => Math.abs(value) >= 1e4 ? value.toLocaleString("en", {notation: "compact"}) : String(+value.toPrecision(3));
const percent = share => `${+(100 * share).toPrecision(3)}%`;

const loads = new Map(), receivers = new Map();

function receive(name, value) {
  receivers.get(name)(value);
}

function load(name) {
  if (!loads.has(name)) {
    loads.set(name, new Promise((resolve, reject) => {
      receivers.set(name, resolve);
      const onerror = () => reject(new Error(`data/${name}.js is missing. Copy or unzip the report's whole folder.`));
      document.head.append(el("script", {src: `data/${name}.js`, onerror}));
    }));
  }
  return loads.get(name);
}

const loadFeature = async (summary, id) => (await load(`features-${Math.floor(id / summary.bucket)}`))[id % summary.bucket];
