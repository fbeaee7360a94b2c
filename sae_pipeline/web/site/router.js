// Showing the page that the URL names. Each entry of the history keeps its scroll position and focus.

let lastTable = history.state?.lastTable ?? "#", wantsTable = false, isRouting = false, hasRouted = false, saving;

const REPORT_TITLE = document.title;

function remember(values, hash) {
  history.replaceState({...history.state, ...values}, "", hash);
  if (hash) lastTable = hash;
}

const rememberPlace = () => isRouting || remember({scroll: scrollY, focus: document.activeElement.closest("main a")?.getAttribute("href")});

function prepare(summary) {
  if (summary.diff) summary.columns.relative_norm = largestNorms(summary.diff);
  summary.filters = filtersOf(summary);
}

async function route() {
  isRouting = true;
  const hash = location.hash, summary = await load("summary"), number = /^#feature-(\d+)$/.exec(hash)?.[1];
  const isLive = Boolean(globalThis.live) && /^#live(\?|$)/.test(hash), isTable = !number && !isLive && hash !== "#changes";
  const main = document.querySelector("main"), focused = document.activeElement.id;
  if (!summary.filters) prepare(summary);
  await globalThis.live?.ready();
  let page;
  if (isTable) page = await overviewPage(summary, (lastTable = hash || "#").slice(2));
  else if (isLive) page = await live.page(summary, hash.slice("#live?".length));
  else if (!number) page = await changesPage(summary);
  else page = +number in summary.columns.density ? await featurePage(summary, +number) : card("No such feature", `This SAE has ${whole(summary.columns.density.length)} features, numbered from 0.`);
  if (hash !== location.hash) return;
  if (main.firstChild !== page) main.replaceChildren(page);
  document.title = page.dataset.title ? `${page.dataset.title} · ${REPORT_TITLE}` : REPORT_TITLE;
  remember({lastTable});
  const {scroll, focus} = history.state || {}, top = (wantsTable && main.querySelector(".features")) || main;
  scrollTo(0, scroll ?? (top === main ? 0 : top.offsetTop));
  const target = [...main.querySelectorAll("a")].find(link => focus ? link.getAttribute("href") === focus : focused && link.id === focused);
  if (hasRouted) (target || Object.assign(top, {tabIndex: -1})).focus({preventScroll: true});
  [isRouting, wantsTable, hasRouted] = [false, false, true];
}

// The store shows a report under a link, and keeps it under `.versions`. A copy elsewhere has no sweep beside it.
function sweepAddress() {
  if (SWEEP.isAround) return "../index.html";
  if (/\/\.versions\/reports\/\w+\/[^/]+\/[^/]*$/.test(location.pathname)) return `../../../../reports/${SWEEP.name}/index.html`;
  return new RegExp(`/reports/${SWEEP.name}__\\w+/[^/]*$`).test(location.pathname) && `../${SWEEP.name}/index.html`;
}

if (SWEEP && sweepAddress()) document.querySelector("header").prepend(el("a", {href: sweepAddress(), id: "sweep"}, `‹ All of ${SWEEP.name}`));
history.scrollRestoration = "manual";
// Browsers limit how often the history may be written.
addEventListener("scroll", () => { clearTimeout(saving); saving = setTimeout(rememberPlace, 100); });
addEventListener("beforeunload", rememberPlace);
addEventListener("click", event => { wantsTable = event.target.matches(".to-table"); rememberPlace(); });
addEventListener("hashchange", route);
route();
