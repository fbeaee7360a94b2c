// A feature's own page.

async function featurePage(summary, id) {
  const feature = await loadFeature(summary, id);
  const groups = await Promise.all(feature.groups.map(group => Promise.all(group.map(each => loadExample(summary, each)))));
  const titles = ["Strongest examples", ...summary.ranges.map(([low, high]) => `Samples from ${100 * low}–${100 * high}% of the largest`)];
  const examples = groups.map((group, at) => group.length > 0 && card(titles[at], exampleList(group, feature.max)));
  const neighbour = (label, other) => summary.features[other] && featureLink(other, label);
  const navigation = el("div", "controls", el("h2", "", `Feature #${id}`), neighbour("‹ Previous", id - 1), neighbour("Next ›", id + 1), el("a", {href: "#"}, "All"));
  const facts = el("p", "", `Fires on ${whole(feature.count)} of ${whole(summary.rows)} rows (${percent(feature.count / summary.rows)}).`);
  const histogram = feature.count > 0 && barChart("Rows by activation", feature.histogram, ["0", short(feature.max / 2), short(feature.max)]);
  const nearest = feature.nearest.map(([other, cosine]) => el("div", "line",
    el("span", "", featureLink(other), " ", summary.atoms && atom(summary, other), summary.features[other][2].slice(0, 2).map(chip)), el("span", "note", cosine.toFixed(2))));
  const side = el("div", "",
    card("", navigation, summary.atoms && el("div", "", atom(summary, id, "large")), feature.words.map(chip), facts, histogram),
    feature.promotes && card("Effect on the next token", el("div", "pair", tokenList("promotes", feature), tokenList("suppresses", feature))),
    card("Nearest by decoder cosine", nearest));
  return el("div", "columns", side, el("div", "", feature.count ? examples : card("", "This feature never fires on the report's rows.")));
}

function tokenList(kind, feature) {
  const lines = feature[kind].map(([token, logit]) => el("div", "line", chip(token), el("span", "note", logit.toFixed(2))));
  return el("div", kind, el("h3", "", kind === "promotes" ? "Promotes" : "Suppresses"), lines);
}
