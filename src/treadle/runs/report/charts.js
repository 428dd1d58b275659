// Elements and line charts. Children that are not nodes become text, so nothing from a run is ever parsed as markup.
"use strict";

const COLOURS = ["#2a6fbb", "#e07b1a", "#2e9e6b", "#9a5bc4", "#d1495b", "#1aa3b8", "#8c7a3d", "#7a8594"];
const colour = (index) => COLOURS[index % COLOURS.length];

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const swatch = (index) => html("span", { class: "swatch", style: `background:${colour(index)}` });

function number(value) {
  if (typeof value !== "number") return "\u2013";
  if (value !== 0 && Math.abs(value) < 1e-3) return value.toExponential(1);
  return Math.abs(value) >= 1000 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(3)));
}

const extent = (values) => values.reduce(([a, b], it) => [Math.min(a, it), Math.max(b, it)], [Infinity, -Infinity]);

// Round values that cover a range.
function ticks(low, high, smallest = 0) {
  const rough = Math.max((high - low || Math.abs(high) || 1) / 4, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / step), last = Math.max(Math.ceil(high / step), first + 1);
  return Array.from({ length: last - first + 1 }, (_, at) => (first + at) * step);
}

// Each series is {label, points: [[step, value], ...]}. Pointing at the chart shows the values there.
function chart(title, series, restarts) {
  const points = series.flatMap((it) => it.points);
  if (!points.length) return null;
  const [left, right, top, bottom] = [48, 368, 8, 132];
  const lastStep = Math.max(extent(points.map((it) => it[0]))[1], 1), ys = ticks(...extent(points.map((it) => it[1])));
  const x = (step) => left + ((right - left) * step) / lastStep;
  const y = (value) => bottom - ((bottom - top) * (value - ys[0])) / (ys.at(-1) - ys[0]);
  const picture = svg(
    "svg",
    { viewBox: "0 0 380 150", role: "img", "aria-label": `${title}, by step` },
    ys.map((value) => [
      svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 5, y: y(value) + 3, "text-anchor": "end" }, number(value)),
    ]),
    ticks(0, lastStep, 1).filter((step) => step <= lastStep)
      .map((step) => svg("text", { x: x(step), y: 146, "text-anchor": "middle" }, step)),
    restarts.map((step) => svg("line", { class: "restart", x1: x(step), x2: x(step), y1: top, y2: bottom })),
    series.map(({ points }, index) => [
      svg("polyline", {
        points: points.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join(" "),
        fill: "none", stroke: colour(index), "stroke-width": 1.6,
      }),
      points.length < 12 && points.map((it) => svg("circle", { cx: x(it[0]), cy: y(it[1]), r: 2.5, fill: colour(index) })),
    ]),
  );
  const legend = html("div", { class: "legend" });
  const describe = (step) => legend.replaceChildren(...series.flatMap(({ label, points }, index) => {
    const [at, value] = points.findLast((it) => it[0] <= step) ?? points[0] ?? [];
    return points.length ? html("span", {}, swatch(index), `${label} ${number(value)} at step ${at}`) : [];
  }));
  picture.onpointermove = (event) => {
    const box = picture.getBoundingClientRect();
    describe(Math.round(((((event.clientX - box.left) * 380) / box.width - left) * lastStep) / (right - left)));
  };
  (picture.onpointerleave = () => describe(Infinity))();
  return html("div", { class: "card chart" }, html("h3", {}, title), picture, legend);
}
