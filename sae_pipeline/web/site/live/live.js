// What the server adds to a report. The report's own scripts call `live` where it is defined.
// A view's whole state is in its URL, and every question carries what its answer depends on.

const API = `/api/${location.pathname.split("/")[2]}`;

// Resolves to the server's response, or fails with a sentence for the person.
async function request(question, values, signal) {
  const body = JSON.stringify({stamp: STAMP, ...values});
  const response = await fetch(`${API}/${question}`, {method: "POST", body, signal}).catch(error => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer. Start `sae-pipeline serve` again.");
  });
  if (response.ok) return response;
  const {error} = await response.json().catch(() => ({error: "The server failed. Its terminal says why."}));
  if (response.status === 409) askForReload(error);
  throw new Error(error);
}

const ask = async (question, values, signal) => (await request(question, values, signal)).json();
const problem = error => el("p", {className: "problem", role: "alert"}, error.message.replaceAll("`", ""));
const button = (text, onclick) => el("button", {type: "button", onclick}, text);
const form = (submit, ...children) => el("form", {className: "controls", onsubmit(event) { event.preventDefault(); submit(); }}, children);

// Whatever a view has asked for is cancelled when the person leaves it.
let onThisView = new AbortController();
addEventListener("hashchange", () => { onThisView.abort(); onThisView = new AbortController(); });

// A place for the result of some work. Newer work cancels the older, so a late answer never replaces a newer one.
function resultArea() {
  const node = el("div", "result");
  let running;

  async function run(work) {
    running?.abort();
    running = new AbortController();
    const signal = AbortSignal.any([running.signal, onThisView.signal]);
    const show = (...children) => signal.aborted || node.replaceChildren(...children.flat().filter(Boolean));
    node.ariaBusy = "true";
    await work(show, signal).catch(error => show(problem(error)));
    if (!signal.aborted) node.ariaBusy = null;
  }

  return {node, run, clear: () => run(async show => show())};
}

let savedNames = {}, writtenLabels = {}, namesAsked, searches = 0, lastView = sessionStorage.getItem(API) || "";

const takeNames = answer => ({names: savedNames, written: writtenLabels} = answer);

// The state of the live page, as the URL's query.
function viewOf(query) {
  const values = new URLSearchParams(query), {signal} = onThisView;
  return {
    get: key => values.get(key),
    set(changes) {
      if (signal.aborted) return;
      for (const [key, value] of Object.entries(changes)) value === null ? values.delete(key) : values.set(key, value);
      lastView = String(values);
      if (location.hash.startsWith("#live")) history.replaceState(history.state, "", `#live?${lastView}`);
      sessionStorage.setItem(API, values.has("picture") ? "" : lastView);
    },
  };
}

// The address of this tab's last live view, with some changes.
function liveAddress(changes = {}) {
  return `#live?${new URLSearchParams({...Object.fromEntries(new URLSearchParams(lastView)), ...changes})}`;
}

async function livePage(summary, query) {
  const page = el("div", "live"), content = resultArea(), view = viewOf(query);
  page.dataset.title = "Try it";
  page.append(content.node);
  content.run(async show => {
    show(card("", "Loading the model…"));
    const can = await ask("abilities");
    if (!can.text && !can.picture) {
      return show(card("No model to try", "A crosscoder, a cross-layer transcoder or an SAE on imported activations cannot run on your input here. You can still ", el("a", {href: "#"}, "search and name its features"), ". Transcoders trace prompts on ", el("a", {href: "/"}, "the first page"), "."));
    }
    const steering = can.generate && steeringCard(summary, view), attribution = can.attribute && attributionCard(view);
    const firings = firingsCards(summary, view, steering && steering.add);
    const input = inputCard(can, view, (given, isFirst) => [firings, attribution, steering].forEach(part => part && part.show(given, isFirst)));
    show(el("div", "beside", el("div", "", input, firings.shaded, steering && steering.node, attribution && attribution.node), firings.listed));
  });
  return page;
}

function featureActions(feature, number) {
  const label = el("input", {ariaLabel: "Your name for it", placeholder: "Your name for it", required: true, maxLength: 200, value: writtenLabels[number] ?? ""});
  const outcome = resultArea();
  const save = () => outcome.run(async () => {
    takeNames(await ask("name", {feature: number, label: label.value}));
    await route();
  });
  const link = (text, changes) => el("a", {href: liveAddress({feature: number, ...changes})}, text);
  const saved = number in savedNames && el("p", {className: "note", role: "status"}, "Your name is saved in the labels file.");
  const links = el("p", "controls", link("Try it on your input"), feature.steers !== null && link("Steer with it", {add: number}));
  return el("div", "actions", form(save, label, el("button", "", "Save")), saved, outcome.node, links);
}

globalThis.live = {
  page: livePage,
  featureActions,
  ready: () => namesAsked ||= ask("names").then(takeNames, error => askForReload(error.message)),
  withName: (feature, number) => number in savedNames ? {...feature, label: savedNames[number], by: "person", reliable: null, score: null} : feature,

  async matchOrder(numbers, query) {
    // The table shows only its latest search, so one that more typing has replaced is not sent.
    const mine = ++searches;
    await new Promise(resolve => setTimeout(resolve, TYPING_PAUSE));
    if (mine !== searches) return [];
    const {order} = await ask("search", {query}).catch(error => (askForReload(error.message), {order: []}));
    const places = numbers.map(() => MISSED);
    order.forEach((number, place) => places[number] = place / order.length);
    return places;
  },
};

addEventListener("DOMContentLoaded", () => {
  const tryIt = el("a", {href: "#live", onclick() { this.href = liveAddress(); }}, "Try it");
  const features = el("a", {href: "#", onclick() { this.href = lastTable; }}, "Features");
  const copy = button("Copy link", async () => {
    await navigator.clipboard.writeText(location.href);
    copy.textContent = "Copied";
    setTimeout(() => copy.textContent = "Copy link", 1500);
  });
  document.querySelector("header").append(el("nav", "", tryIt, features, el("a", {href: "/"}, "Reports"), copy, button("Save as HTML", saveView)));
});
