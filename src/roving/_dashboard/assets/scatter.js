// One parameter's card in a sweep: a dot for each run, at its value and its result.

import { DIGIT_WIDTH, plainAxes, RIGHT_PADDING, scaled } from "./chart.js";
import { fill, h } from "./dom.js";
import { plural, ticks, valueText } from "./format.js";
import { asNumber, byText } from "./table.js";
import { colourOf } from "./theme.js";

const MOST_CATEGORIES = 10;
const LOG_FROM_RATIO = 30;
const REACH = 16;

export class Scatter {
  #parameter;
  #area;
  #title = h("h2");
  #caption = h("figcaption");
  #tip = h("div.tip", { hidden: true, role: "status" });
  #plot = null;
  #content = null;
  #dots = [];
  #pointed = null;

  /** `onopen` is called with the run whose dot was clicked. */
  constructor(parameter, signal, onopen) {
    this.#parameter = parameter;
    const open = () => this.#pointed && onopen(this.#pointed.run);
    const onkeydown = (event) => (event.key === "Enter" ? open() : this.#onKey(event));
    const attributes = { tabindex: 0, role: "group", "aria-label": `Result against ${parameter}`, onkeydown, onclick: open, onblur: () => this.#point(null) };
    this.#area = h("div.plot", attributes, this.#tip);
    this.element = h("figure.card.chart.scatter", h("header", this.#title), this.#area, this.#caption);
    const size = new ResizeObserver(() => this.#draw());
    size.observe(this.#area);
    document.addEventListener("themechange", () => this.#draw(), { signal });
    signal.addEventListener("abort", () => {
      size.disconnect();
      this.#plot?.destroy();
    });
  }

  /** `runs` are ranked. Each has `parameters`, a `value`, a `state` and a `band`. Those of `bands` have their curve's colour. */
  show(content) {
    this.#content = content;
    fill(this.#title, h("span.muted", `${content.label} against `), this.#parameter);
    this.#draw();
  }

  #draw() {
    if (!this.#content || !this.#area.clientWidth) return;
    const { runs, isLog } = this.#content;
    const drawn = runs.filter((run) => run.value != null && scaled(run.value, isLog) != null && this.#parameter in run.parameters);
    const scale = scaleFor(drawn.map((run) => run.parameters[this.#parameter]));
    this.#dots = drawn.map((run) => ({ run, x: scale.place(run.parameters[this.#parameter], run.name), y: scaled(run.value, isLog) }));
    const means = (scale.categories ?? []).map((category, x) => {
      const values = drawn.filter((run) => run.state === "finished" && run.parameters[this.#parameter] === category).map((run) => run.value);
      return { x, y: values.length > 1 ? scaled(values.reduce((sum, value) => sum + value) / values.length, isLog) : null };
    }).filter((mean) => mean.y != null);
    const caveats = [
      means.length > 0 && "Bars are means",
      scale.isLog && "Log scale",
      drawn.some((run) => run.state !== "finished") && "Rings have not finished",
      drawn.length < runs.length && `${plural(runs.length - drawn.length, "run")} not drawn, with no result${isLog ? " above 0" : ""}`,
    ];
    fill(this.#caption, caveats.filter(Boolean).join(" · "));

    this.#plot?.destroy();
    this.#plot = null;
    if (!drawn.length) return;
    const ys = this.#dots.map((dot) => dot.y);
    const [across, up] = plainAxes(isLog);
    const options = {
      width: this.#area.clientWidth,
      height: this.#area.clientHeight,
      padding: [8, RIGHT_PADDING, 0, 0],
      legend: { show: false },
      scales: { x: { time: false }, y: { range: (_, min, max) => uPlot.rangeNum(min, max, 0.1, false) } },
      axes: [{ ...across, ...scale.axis }, up],
      // uPlot draws only the axes, for which it is given the corners.
      series: [{}, { paths: () => null, points: { show: false } }],
      cursor: { x: false, y: false, drag: { x: false }, points: { show: false } },
      hooks: { draw: [(plot) => this.#paint(plot, means)], setCursor: [(plot) => this.#point(this.#nearest(plot))] },
    };
    this.#plot = new uPlot(options, [scale.range, [Math.min(...ys), Math.max(...ys)]], this.#area);
  }

  #paint(plot, means) {
    const { ctx } = plot;
    const isCrowded = this.#dots.length > 200;
    const colours = new Map(this.#content.bands.map((band, index) => [band, colourOf(`--series-${index}`)]));
    const usual = colourOf("--muted");
    const at = ({ x, y }) => [plot.valToPos(x, "x", true), plot.valToPos(y, "y", true)];
    ctx.save();
    ctx.lineWidth = 1.25 * devicePixelRatio;
    for (const dot of this.#dots.toReversed()) {
      const { band, state } = dot.run;
      ctx.globalAlpha = colours.has(band) ? 0.9 : isCrowded ? 0.3 : 0.55;
      ctx.fillStyle = ctx.strokeStyle = colours.get(band) ?? usual;
      ctx.beginPath();
      ctx.arc(...at(dot), (isCrowded && !colours.has(band) ? 2.2 : 3.5) * devicePixelRatio, 0, 2 * Math.PI);
      if (state === "finished") ctx.fill();
      else ctx.stroke();
    }
    [ctx.globalAlpha, ctx.fillStyle] = [1, colourOf("--text")];
    for (const { x, y } of means) {
      const [[left, top], [right]] = [at({ x: x - 0.28, y }), at({ x: x + 0.28, y })];
      ctx.fillRect(left, top - 0.75 * devicePixelRatio, right - left, 1.5 * devicePixelRatio);
    }
    ctx.restore();
  }

  #nearest(plot) {
    const { left, top } = plot.cursor;
    let [nearest, least] = [null, left < 0 ? 0 : REACH];
    for (const dot of this.#dots) {
      const distance = Math.hypot(plot.valToPos(dot.x, "x") - left, plot.valToPos(dot.y, "y") - top);
      if (distance < least) [nearest, least] = [dot, distance];
    }
    return nearest;
  }

  #point(dot) {
    this.#pointed = dot;
    this.#tip.hidden = !dot;
    this.#area.classList.toggle("pointing", Boolean(dot));
    if (!dot) return;
    const { name, parameters, value } = dot.run;
    const line = ([key, text]) => h("div", h("span", key), h("b", text));
    fill(this.#tip, h("div.muted", name), [[this.#content.label, valueText(value)], ...Object.entries(parameters).slice(0, 6)].map(line));
    this.#tip.dataset.side = this.#plot.valToPos(dot.x, "x") > this.#plot.over.clientWidth / 2 ? "left" : "right";
  }

  /** The keys go through the runs from the best to the worst. */
  #onKey(event) {
    const from = this.#dots.indexOf(this.#pointed);
    const to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: Infinity }[event.key];
    if (to === undefined || !this.#plot) return;
    event.preventDefault();
    this.#point(this.#dots[Math.max(0, Math.min(this.#dots.length - 1, to))]);
  }
}

/** A few values, or words, each get a column. Many numbers get a line, or a log scale if they span decades. */
function scaleFor(texts) {
  const distinct = [...new Set(texts)].sort((a, b) => asNumber(a) - asNumber(b) || byText(a, b));
  const numbers = distinct.map(asNumber);
  if (distinct.length <= MOST_CATEGORIES || !numbers.every(Number.isFinite)) {
    const places = new Map(distinct.map((text, index) => [text, index]));
    const stride = Math.ceil(distinct.length / MOST_CATEGORIES);
    const splits = () => [...distinct.keys()].filter((index) => index % stride === 0);
    const values = (plot, shown) => {
      const room = Math.max(3, Math.floor((0.85 * plot.width) / shown.length / DIGIT_WIDTH) + 1);
      return shown.map((index) => (distinct[index].length > room ? `${distinct[index].slice(0, room - 1)}…` : distinct[index]));
    };
    const place = (text, name) => places.get(text) + (texts.length > distinct.length ? 0.44 * jitter(name) : 0);
    return { categories: distinct, place, range: [-0.5, distinct.length - 0.5], axis: { splits, values } };
  }
  const isLog = numbers[0] > 0 && numbers.at(-1) / numbers[0] > LOG_FROM_RATIO && numbers[numbers.length >> 1] < numbers.at(-1) / 4;
  const place = (text) => scaled(asNumber(text), isLog);
  const [min, max] = [place(distinct[0]), place(distinct.at(-1))];
  const axis = isLog ? { incrs: [1, 2, 5, 10, 50], space: 44, values: (_, xs) => ticks(xs.map((x) => 10 ** x)) } : { values: (_, xs) => ticks(xs) };
  return { isLog, place, range: [min - 0.04 * (max - min), max + 0.04 * (max - min)], axis };
}

/** From -0.5 to 0.5, and always the same for a run, so that its dot stays where it is. */
function jitter(name) {
  const hash = [...name].reduce((sum, letter) => Math.imul(sum ^ letter.codePointAt(0), 0x9e3779b1) >>> 0, 0);
  return hash / 2 ** 32 - 0.5;
}
