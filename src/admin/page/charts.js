// The two charts, drawn as SVG at the size that they have on the page.

import { compact, count, duration, sum } from "./format.js";

const MARGIN = { top: 16, right: 12, bottom: 22, left: 40 };
const SERIES = ["forwarded", "no_identity", "duplicates"];

function add(parent, name, attributes, text = "") {
  const element = document.createElementNS(parent.namespaceURI, name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return parent.appendChild(element);
}

/** Clears the chart, draws its grid, and returns its scales. `x` takes 0 to 1. */
function frame(svg, highest) {
  svg.replaceChildren();
  const { width, height } = svg.getBoundingClientRect();
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  const rough = Math.max(highest, 4) / 4;
  const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
  const top = step * Math.ceil(Math.max(highest, 4) / step);
  const x = (share) => MARGIN.left + share * (width - MARGIN.left - MARGIN.right);
  const y = (value) => MARGIN.top + (1 - value / top) * (height - MARGIN.top - MARGIN.bottom);
  for (let value = 0; value <= top; value += step) {
    add(svg, "line", { x1: x(0), x2: x(1), y1: y(value), y2: y(value) });
    add(svg, "text", { x: x(0) - 6, y: y(value) + 4, "text-anchor": "end" }, compact(value));
  }
  const label = (share, text) => add(svg, "text", { x: x(share), y: height - 5, "text-anchor": "middle" }, text);
  return { x, y, label };
}

export function drawTraffic(svg, { intervals, interval_seconds: seconds, intervals_max: slots }) {
  const stacked = (counts, layers) => sum(SERIES.slice(0, layers).map((name) => counts[name])) / seconds;
  const { x, y, label } = frame(svg, Math.max(0, ...intervals.map((counts) => stacked(counts, SERIES.length))));
  // The chart widens minute by minute, so that a new proxy's traffic is not a sliver.
  const minutes = Math.max(1, Math.ceil((Math.min(intervals.length, slots) * seconds) / 60));
  const at = (age) => x(1 - (age * seconds) / (minutes * 60));
  const edge = (layers) =>
    intervals.flatMap((counts, age) => [age, age + 1].map((side) => `${at(side)},${y(stacked(counts, layers))}`));
  SERIES.forEach((name, below) => {
    add(svg, "polygon", { class: name, points: [...edge(below + 1), ...edge(below).reverse()].join(" ") });
  });
  const step = minutes > 2 ? 60 : 30;
  for (let ago = 0; ago <= minutes * 60; ago += step) label(1 - ago / (minutes * 60), ago ? `−${duration(ago)}` : "now");
}

/** `windowSeconds` is marked if it is given: no older duplicate can be seen. */
export function drawAges(svg, bounds, counts, windowSeconds) {
  const { x, y, label } = frame(svg, Math.max(0, ...counts));
  const slot = 1 / counts.length;
  const isNarrow = x(slot) - x(0) < 34;
  counts.forEach((n, index) => {
    const height = n === 0 ? 0 : Math.max(2, y(0) - y(n));
    const left = x(index * slot) + 2;
    const bar = add(svg, "rect", { class: "duplicates", x: left, y: y(0) - height, width: Math.max(1, x(slot) - x(0) - 4), height, rx: 2 });
    const range = index < bounds.length ? `up to ${duration(bounds[index])}` : "older";
    add(bar, "title", {}, `${count(n)} ${range}`);
    if (n > 0 && !isNarrow) add(svg, "text", { x: x((index + 0.5) * slot), y: y(0) - height - 4, "text-anchor": "middle" }, compact(n));
    if (index < bounds.length && !(isNarrow && index % 2)) label((index + 1) * slot, duration(bounds[index]));
  });
  if (windowSeconds !== undefined) {
    const index = bounds.findIndex((bound) => bound >= windowSeconds);
    const from = bounds[index - 1] ?? 0;
    const position = x(index < 0 ? 1 : (index + (windowSeconds - from) / (bounds[index] - from)) * slot);
    const isLeft = position > x(0.8);
    add(svg, "line", { class: "window", x1: position, x2: position, y1: 2, y2: y(0) });
    add(svg, "text", { x: position + (isLeft ? -5 : 5), y: 10, "text-anchor": isLeft ? "end" : "start" }, `window ${duration(windowSeconds)}`);
  }
}
