// One reading over the last minute.

import { h, setText } from "./dom.js";

const SPAN_MS = 60_000;
const GAP_MS = 5000;
const HEIGHT = 100;

function svg(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

export class Chart {
  #samples = [];
  #title = h("span.muted");
  #reading = h("span.reading");
  #area = svg("path", { class: "area" });
  #line = svg("path", { class: "line" });

  constructor(kind) {
    const viewBox = `${-SPAN_MS} 0 ${SPAN_MS} ${HEIGHT}`;
    const plot = svg("svg", { viewBox, preserveAspectRatio: "none", "aria-hidden": true });
    plot.append(this.#area, this.#line);
    this.node = h(`figure.chart.${kind}`, h("figcaption", this.#title, this.#reading), plot);
  }

  /** The scale reaches `top`, or the highest value in view. A `value` of null is a reading that is missing. */
  add({ title, text, value, top }) {
    const now = Date.now();
    if (title !== this.#title.textContent) this.#samples = [];
    setText(this.#title, title);
    setText(this.#reading, text);
    this.#samples = this.#samples.filter(({ time }) => time > now - SPAN_MS - GAP_MS);
    if (value !== null) this.#samples.push({ time: now, value });

    const highest = Math.max(top, ...this.#samples.map((each) => each.value));
    const point = ({ time, value }) => `${time - now},${(HEIGHT * (0.98 - (0.94 * value) / highest)).toFixed(1)}`;
    const runs = unbroken(this.#samples);
    const lines = runs.map((run) => `M${run.map(point).join("L")}`);
    const areas = runs.map((run, index) => `${lines[index]}V${HEIGHT}H${run[0].time - now}Z`);
    this.#line.setAttribute("d", lines.join(""));
    this.#area.setAttribute("d", areas.join(""));
  }
}

/** No line is drawn across a time when the tab was hidden or the service away. */
function unbroken(samples) {
  const runs = [];
  samples.forEach((sample, index) => {
    if (index === 0 || sample.time - samples[index - 1].time > GAP_MS) runs.push([]);
    runs.at(-1).push(sample);
  });
  return runs;
}
