// Small SVG charts.

const CHART = {width: 280, height: 112, left: 44, right: 270, top: 8, bottom: 92};

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function chart(title, top, labels, marks, levelAt = share => top * share) {
  const {width, height, left, right, bottom} = CHART;
  const levels = [0, 0.5, 1].flatMap(share => [
    svg("line", {x1: left, x2: right, y1: chartY(share), y2: chartY(share), stroke: "var(--line)"}),
    svg("text", {x: left - 5, y: chartY(share) + 4, "text-anchor": "end"}, short(levelAt(share))),
  ]);
  const ticks = labels.map((label, at) => svg("text", {
    x: chartX(at / (labels.length - 1)), y: bottom + 15, "text-anchor": at === 0 ? "start" : at === labels.length - 1 ? "end" : "middle",
  }, label));
  return el("div", "", el("h3", "", title), svg("svg", {class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title}, ...levels, ...ticks, ...marks));
}

const chartX = share => CHART.left + share * (CHART.right - CHART.left);
const chartY = share => CHART.bottom - share * (CHART.bottom - CHART.top);

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * [1, 2, 4, 6, 8, 10].find(step => step * unit >= value * 0.999);
}

function lineChart(title, steps, values) {
  const top = roundedUp(Math.max(...values)), last = steps.at(-1);
  const points = values.map((value, at) => `${chartX(steps[at] / last)},${chartY(value / top)}`).join(" ");
  return chart(title, top, ["0", `step ${whole(last)}`], [svg("polyline", {points, fill: "none", stroke: "var(--blue)", "stroke-width": 1.6})]);
}

function bars(counts, heightOf) {
  const width = (CHART.right - CHART.left) / counts.length - 1;
  return counts.map((count, at) => {
    const y = count ? Math.min(chartY(heightOf(count)), CHART.bottom - 1) : CHART.bottom;
    return svg("rect", {x: chartX(at / counts.length), y, width, height: CHART.bottom - y, fill: "var(--orange)"}, svg("title", {}, whole(count)));
  });
}

function barChart(title, counts, labels) {
  const top = roundedUp(Math.max(...counts, 2));
  return chart(title, top, labels, bars(counts, count => count / top));
}

// A few features beside thousands can be seen only on this scale.
function logBarChart(title, counts, labels) {
  const decades = 2 * Math.ceil(Math.log10(Math.max(...counts, 2)) / 2);
  return chart(`${title} (log scale)`, 0, labels, bars(counts, count => Math.log10(count + 1) / decades), share => share && 10 ** (share * decades));
}
