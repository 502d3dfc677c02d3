// One metric's card: the chart, its values under the cursor, and what the chart leaves out.

import { fill, h } from "./dom.js";
import { count, number, plural, ticks } from "./format.js";
import { iconButton } from "./parts.js";
import { colourOf } from "./theme.js";

const FEW_POINTS = 25;
export const [RIGHT_PADDING, DIGIT_WIDTH] = [14, 6.5];

export class Chart {
  #area;
  #latest = h("span.latest");
  #caveats = h("figcaption");
  #tip = h("div.tip", { hidden: true, role: "status" });
  #plot = null;
  #content = null;
  #shape = "";
  #isStale = false;
  #isInView = false;
  #isZoomed = false;

  /** `key` is the metric's name in the file, if it is shown under another. */
  constructor(metric, signal, key = metric) {
    const onkeydown = (event) => this.#onKey(event);
    const onblur = () => this.#plot?.setCursor({ left: -10, top: -10 });
    this.#area = h("div.plot", { tabindex: 0, role: "group", "aria-label": `Chart of ${metric}`, onkeydown, onblur }, this.#tip);
    const widen = iconButton("expand", `Enlarge or shrink ${metric}`, () => this.element.classList.toggle("wide"));
    this.element = h("figure.card.chart", h("header", h("h2", { title: key }, metric), this.#latest, widen), this.#area, this.#caveats);

    // A run may have a hundred metrics, and only those in view are worth a canvas.
    const view = new IntersectionObserver((changes) => {
      this.#isInView = changes.at(-1).isIntersecting;
      this.#draw();
    }, { rootMargin: "300px" });
    const size = new ResizeObserver(() => this.#area.clientWidth && this.#plot?.setSize(this.#size()));
    view.observe(this.element);
    size.observe(this.#area);
    document.addEventListener("themechange", () => this.#content && this.show(this.#content), { signal });
    signal.addEventListener("abort", () => {
      view.disconnect();
      size.disconnect();
      this.#plot?.destroy();
    });
  }

  /** A series with `low` and `high` has a band between them. */
  show(content) {
    this.#content = content;
    this.#isStale = true;
    const { series, isComparison } = content;
    fill(this.#latest, !isComparison && series.length > 0 && number(series[0].latest));
    fill(this.#caveats, caveatsOf(content).join(" · "));
    this.#draw();
  }

  #size() {
    return { width: this.#area.clientWidth, height: this.#area.clientHeight };
  }

  #draw() {
    if (!this.#isInView || !this.#isStale) return;
    this.#isStale = false;
    const { series, axis, isLog } = this.#content;
    const data = aligned(series, isLog);
    const shape = JSON.stringify([series.map((each) => each.colour), axis, isLog, document.documentElement.dataset.theme]);
    if (shape === this.#shape) {
      this.#plot.setData(data, !this.#isZoomed);
      if (this.#isZoomed) this.#plot.redraw();
    } else {
      this.#plot?.destroy();
      [this.#shape, this.#isZoomed] = [shape, false];
      this.#plot = new uPlot(this.#options(), data, this.#area);
    }
  }

  #options() {
    const { series, isLog } = this.#content;
    const [across, up] = plainAxes(isLog);
    const noteZoom = (plot) => {
      const [xs, { min, max }] = [plot.data[0], plot.scales.x];
      this.#isZoomed = min > xs[0] || max < xs.at(-1);
    };
    return {
      ...this.#size(),
      padding: [8, RIGHT_PADDING, 0, 0],
      legend: { show: false },
      scales: {
        x: { time: false, range: (_, min, max) => (min === max ? [min - 1, max + 1] : [min, max]) },
        y: { range: (_, min, max) => this.#rangeWithBands(min, max) },
      },
      axes: [{ ...across, values: labelsThatFit }, up],
      series: [
        {},
        ...series.map(({ colour }, index) => {
          const stroke = colourOf(colour);
          const show = () => this.#content.series[index]?.x.length <= (this.#content.series[index]?.low ? 1 : FEW_POINTS);
          return { stroke, width: 1.5, spanGaps: true, points: { show, size: 5, fill: stroke } };
        }),
      ],
      cursor: { y: false, dataIdx: nearestWithValue, points: { size: 7 } },
      hooks: { drawAxes: [(plot) => this.#drawBands(plot)], setCursor: [(plot) => this.#showTip(plot)], setScale: [noteZoom] },
    };
  }

  #rangeWithBands(min, max) {
    const { series, isLog } = this.#content;
    const edges = series.flatMap(({ low = [], high = [] }) => [...low, ...high].map((y) => scaled(y, isLog) ?? min));
    return min == null ? [null, null] : uPlot.rangeNum(Math.min(min, ...edges), Math.max(max, ...edges), 0.1, true);
  }

  #drawBands(plot) {
    const { ctx, bbox, scales } = plot;
    const { series, isLog } = this.#content;
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
    ctx.clip();
    ctx.globalAlpha = 0.14;
    for (const { x, low, high, colour } of series.filter((each) => each.low)) {
      const edge = (ys) => ys.map((y, at) => [plot.valToPos(x[at], "x", true), plot.valToPos(scaled(y, isLog) ?? scales.y.min, "y", true)]);
      ctx.beginPath();
      for (const corner of [...edge(low), ...edge(high).reverse()]) ctx.lineTo(...corner);
      ctx.fillStyle = colourOf(colour);
      ctx.fill();
    }
    ctx.restore();
  }

  #showTip(plot) {
    const { left, idx } = plot.cursor;
    this.#tip.hidden = idx == null || left < 0;
    if (this.#tip.hidden) return;
    const { series, axis, isComparison, isLog } = this.#content;
    const rows = series.map((each, index) => {
      const at = nearestWithValue(plot, index + 1, idx);
      const label = isComparison ? each.run : each.label;
      const swatch = h("i", { style: { background: `var(${each.colour})` } });
      const own = each.low ? each.x.indexOf(plot.data[0][at]) : -1;
      const range = own >= 0 && h("em.muted", `${number(each.low[own])} to ${number(each.high[own])}`);
      return at != null && h("div", swatch, h("span", label), h("b", number(unscaled(plot.data[index + 1][at], isLog))), range);
    });
    fill(this.#tip, h("div.muted", `${axis} ${number(plot.data[0][idx])}`), rows);
    this.#tip.dataset.side = left > plot.over.clientWidth / 2 ? "left" : "right";
  }

  #onKey(event) {
    const plot = this.#plot;
    const xs = plot?.data[0] ?? [];
    const stride = Math.ceil(xs.length / (event.shiftKey ? 10 : 100));
    const from = plot?.cursor.idx ?? xs.length;
    const to = { ArrowLeft: from - stride, ArrowRight: from + stride, Home: 0, End: xs.length }[event.key];
    if (to === undefined || !xs.length) return;
    event.preventDefault();
    if (this.#isZoomed) plot.setData(plot.data);
    plot.setCursor({ left: Math.max(0, plot.valToPos(xs[Math.max(0, Math.min(xs.length - 1, to))], "x")), top: 10 });
  }
}

/** The look of the horizontal and the vertical axis. */
export function plainAxes(isLog) {
  const font = `11px ${getComputedStyle(document.body).fontFamily}`;
  const axis = { stroke: colourOf("--muted"), font, ticks: { show: false } };
  const widest = (_, labels) => 14 + DIGIT_WIDTH * Math.max(3, ...(labels ?? []).map((label) => label?.length ?? 0));
  return [
    { ...axis, size: 26, space: 80, grid: { show: false } },
    { ...axis, values: (_, ys) => ticks(ys.map((y) => unscaled(y, isLog))), size: widest, space: 32, grid: { stroke: colourOf("--rule"), width: 1 } },
  ];
}

// uPlot's own log scale never finishes making its ticks for values under about 1e-22.
export const scaled = (y, isLog) => (!isLog ? y : y > 0 ? Math.log10(y) : null);
const unscaled = (y, isLog) => (isLog ? Number((10 ** y).toPrecision(12)) : y);

/** A label that the edge cut short would read as another number. */
function labelsThatFit(plot, xs) {
  const { min, max } = plot.scales.x;
  const room = (x) => RIGHT_PADDING + (0.8 * plot.width * (max - x)) / (max - min);
  return ticks(xs).map((label, index) => ((DIGIT_WIDTH * label.length) / 2 > room(xs[index]) ? null : label));
}

/** uPlot wants one x for all series. An x that a run has twice stays twice, or a spike could go. */
function aligned(series, isLog) {
  const data = [[], ...series.map(() => [])];
  const next = series.map(() => 0);
  for (;;) {
    const x = Math.min(...series.map((each, index) => each.x[next[index]] ?? Infinity));
    if (x === Infinity) return data;
    data[0].push(x);
    series.forEach((each, index) => {
      const y = each.x[next[index]] === x ? each.y[next[index]++] : null;
      data[index + 1].push(scaled(y, isLog));
    });
  }
}

/** A series has no value before its first point or after its last. */
function nearestWithValue(plot, series, index) {
  const [xs, ys] = [plot.data[0], plot.data[series]];
  if (series === 0 || ys[index] != null) return index;
  let [before, after] = [index, index];
  while (before >= 0 && ys[before] == null) before--;
  while (after < ys.length && ys[after] == null) after++;
  if (before < 0 || after === ys.length) return null;
  return xs[index] - xs[before] <= xs[after] - xs[index] ? before : after;
}

function caveatsOf({ series, axis, isLog, note }) {
  const total = (of) => series.reduce((sum, each) => sum + of(each), 0);
  const [gaps, logged] = [total((each) => each.gaps), total((each) => each.count)];
  const isPartial = series.some((each) => each.isPartial);
  const isDownsampled = series.some((each) => each.is_downsampled);
  return [
    note,
    isPartial && "Partly a sample",
    isDownsampled && !isPartial && `Thinned from ${count(logged)} points, highs and lows kept`,
    gaps && `${plural(gaps, "line")} with no value (None, NaN or infinite)`,
    series.some((each) => each.doubles_back) && `${axis} repeats or goes back, so several starts or writers may be mixed. Try against line`,
    series.some((each) => each.lacks_axis) && `Lines without ${axis} not drawn`,
    isLog && series.some((each) => each.y.some((y) => y <= 0)) && "Values of 0 or less not drawn",
  ].filter(Boolean);
}
