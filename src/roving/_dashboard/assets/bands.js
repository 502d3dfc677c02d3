// A sweep's curves: for a few of its settings, the mean and the range over their seeds.

import { Chart } from "./chart.js";
import { MOST_COMPARED } from "./curves.js";
import { fill, h, redraw } from "./dom.js";
import { plural } from "./format.js";
import { keepFresh } from "./refreshing.js";

const BEST_SHOWN = 5;

export class Bands {
  element = h("div.bands");
  #metrics = h("select", { "aria-label": "Curve", onchange: () => this.#choose() });
  #legend = h("ul.legend", { "aria-label": "Curves shown" });
  #content = null;
  #reply = null;
  #chart = null;
  #metric = "";
  /** The bands that the user has chosen. Until then, they are the best few. */
  #chosen = null;
  #asked = "";

  constructor({ signal, ask, path, onchange }) {
    Object.assign(this, { signal, onchange });
    this.refresh = keepFresh(signal, async () => {
      const query = this.#query();
      if (!query?.metric || !query.of.length) return 60;
      this.#reply = { ...(await ask(`${path}/bands`, query)), metric: query.metric };
      this.#draw();
      return this.#content.isLive ? 4 : 30;
    });
  }

  /** `runs` are ranked, and those with the same `band` differ only in the parameters of `over`. */
  show(content) {
    if (String(content.over) !== String(this.#content?.over)) this.#chosen = null;
    this.#content = content;
    const best = [...new Set(content.runs.filter((run) => run.keys.length).map((run) => run.band))];
    this.shown = this.#chosen ?? best.slice(0, BEST_SHOWN);
    const asked = JSON.stringify([this.#query(), content.isLive]);
    if (asked !== this.#asked) this.refresh();
    this.#asked = asked;
    this.#draw();
  }

  /** A table's column of buttons, which add a row's curve to the chart or take it away. */
  column = {
    id: "curve",
    kind: "curve",
    head: () => h("span.unseen", "Curve"),
    mark: (row) => this.shown.indexOf(row.band),
    cell: (row) => {
      const index = this.shown.indexOf(row.band);
      const label = `Curve of ${row.band || "all runs"}`;
      const style = index < 0 ? {} : { "--series": `var(--series-${index})` };
      const onclick = () => this.#toggle(row.band);
      return row.keys.length > 0 && h("button.swatch", { style, onclick, title: label, "aria-label": label, "aria-pressed": String(index >= 0), "data-focus": "curve" });
    },
  };

  #toggle(band) {
    this.#chosen = this.shown.includes(band) ? this.shown.filter((each) => each !== band) : [...this.shown.slice(0, MOST_COMPARED - 1), band];
    this.onchange();
  }

  #choose() {
    this.#metric = this.#metrics.value;
    this.onchange();
  }

  /** The server knows a band by any one of its runs. */
  #runOf(band) {
    return this.#content.runs.filter((run) => run.band === band).map((run) => run.name).sort()[0];
  }

  #query() {
    return this.#content && { metric: this.#metric || this.#content.metric, over: this.#content.over, of: this.shown.map((band) => this.#runOf(band)).filter(Boolean) };
  }

  #draw() {
    if (!this.#reply) return;
    const { metric, metrics, axis, bands } = this.#reply;
    const { over, isLog } = this.#content;
    const label = new Map(metrics).get(metric) ?? metric;
    const series = this.shown.flatMap((band, index) => {
      const found = bands[this.#runOf(band)];
      return found ? [{ ...found, run: band || "all runs", colour: `--series-${index}` }] : [];
    });
    if (this.#chart?.label !== label) {
      this.#chart?.lifetime.abort();
      const lifetime = new AbortController();
      const hadFocus = document.activeElement === this.#metrics;
      this.#chart = Object.assign(new Chart(label, AbortSignal.any([this.signal, lifetime.signal]), metric), { label, lifetime });
      this.#chart.element.querySelector("h2").after(this.#metrics);
      this.#chart.element.querySelector("figcaption").before(this.#legend);
      fill(this.element, this.#chart.element);
      if (hadFocus) this.#metrics.focus();
    }
    const offered = [...new Map([...metrics, [metric, label]])];
    redraw(this.#metrics, offered, () => offered.map(([value, title]) => h("option", { value }, title)));
    this.#metrics.value = this.#metric || metric;
    const entry = ({ run, colour, seeds }) => h("li", h("i", { style: { background: `var(${colour})` } }), h("span.code", run), seeds > 1 && h("span.muted", plural(seeds, "run")));
    fill(this.#legend, series.map(entry));
    const hasBands = series.some((each) => each.low);
    const words = hasBands ? `Mean and range over ${over.join(" and ")}, against ${axis}. Where some have finished, only those count.` : `Against ${axis}`;
    this.#chart.show({ series, axis, isLog, isComparison: true, note: series.length ? words : "None of the chosen runs has logged this" });
  }
}
