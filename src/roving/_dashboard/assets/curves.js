// A chart for each metric, of one run or of several.

import { remember } from "./address.js";
import { Chart } from "./chart.js";
import { AXES, MOST_KEYS } from "./constants.js"; // The server writes it.
import { fill, h, keyed, redraw } from "./dom.js";
import { percent, plural } from "./format.js";
import { empty, mayChange, nothingOf, prose, searchBox } from "./parts.js";
import { asker, keepFresh } from "./refreshing.js";

export const MOST_COMPARED = 10;
const COUNTERS = [...AXES, "episodes", "workers"];

/** Fire `runschange` at the result when a run's `isHidden` has changed. */
export function curvesPanel({ signal, query, runs, notices }) {
  const view = { axis: "", metrics: "", scale: "", ...Object.fromEntries(query) };
  if (!AXES.includes(view.axis)) view.axis = "";
  const replies = new Map();
  const charts = new Map();
  let axis = view.axis;

  const choose = (changes) => {
    Object.assign(view, changes);
    remember(changes);
    draw();
  };
  const [search] = searchBox("Filter metrics", { value: view.metrics, oninput: (event) => choose({ metrics: event.target.value }) });
  const axes = h("select", { onchange: () => choose({ axis: axes.value }) });
  const logarithmic = h("input", { type: "checkbox", checked: view.scale === "log", onchange: () => choose({ scale: logarithmic.checked ? "log" : "" }) });
  const toolbar = h(
    "div.toolbar",
    { hidden: true },
    search,
    h("label.inline", "Against", axes),
    h("label.inline", logarithmic, "Log scale"),
    h("span.hint", "Drag to zoom, double-click to reset"),
  );
  const [grid, nothing] = [h("div.charts"), h("div")];
  const panel = h("div.panel", { onrunschange: () => draw() }, toolbar, grid, nothing);

  function settleAxis() {
    const logged = [...replies.values()].filter((reply) => reply.curves.length);
    const offered = AXES.filter((name) => name === view.axis || logged.some((reply) => reply.axes.includes(name)));
    const shared = offered.find((name) => logged.every((reply) => reply.axes.includes(name)));
    const before = axis;
    axis = view.axis || shared || "";
    redraw(axes, offered, () => offered.map((name) => h("option", name)));
    axes.value = axis;
    if (axis !== before && logged.some((reply) => reply.axis !== axis)) refreshers.forEach((refresh) => refresh());
  }

  function draw() {
    settleAxis();
    const [metrics, keys] = [new Map(), new Map()];
    runs.forEach((run, index) => {
      const reply = replies.get(run);
      for (const curve of reply?.curves ?? []) {
        if (curve.metric === axis) continue;
        if (!metrics.has(curve.label)) metrics.set(curve.label, []);
        keys.set(curve.label, curve.metric);
        if (run.isHidden || reply.axis !== axis) continue;
        metrics.get(curve.label).push({ ...curve, run: run.name, colour: `--series-${index}`, isPartial: reply.share_read < 1 });
      }
    });
    const words = view.metrics.toLowerCase().split(/\s+/).filter(Boolean);
    // Counters are of less interest than what they count.
    const wanted = [...metrics.keys()]
      .filter((metric) => !words.length || words.some((word) => `${metric} ${keys.get(metric)}`.toLowerCase().includes(word)))
      .sort((a, b) => COUNTERS.includes(a) - COUNTERS.includes(b));
    for (const metric of wanted) if (!charts.has(metric)) charts.set(metric, new Chart(metric, signal, keys.get(metric)));
    keyed(grid, wanted, String, (metric) => charts.get(metric).element);
    for (const metric of wanted) {
      charts.get(metric).show({ series: metrics.get(metric), axis, isLog: view.scale === "log", isComparison: runs.length > 1 });
    }
    toolbar.hidden = !metrics.size;
    fill(nothing, !wanted.length && replies.size === runs.length && whyNothing(metrics.size));
  }

  function whyNothing(hasMetrics) {
    if (hasMetrics) return empty("No metric matches");
    const advice = prose("To chart a script's own numbers, call `roving.log(loss=0.3, steps=10)`.");
    if (runs.length === 1) return nothingOf("metrics", runs[0], replies.get(runs[0]).note, advice);
    return empty(runs.some(mayChange) ? "No metrics yet" : "No metrics", advice);
  }

  const refreshers = runs.map((run) => {
    const about = runs.length > 1 ? `${run.name}: ` : "";
    const ask = asker({ signal, notices, topic: `call ${run.key}`, about });
    return keepFresh(signal, async () => {
      const known = replies.get(run);
      const reply = await ask(`runs/${encodeURIComponent(run.key)}/curves`, { axis, known: known?.version });
      replies.set(run, { ...reply, curves: reply.curves ?? known.curves });
      const caveats = caveatsOf(reply).join(" ");
      notices.set(`caveats ${run.key}`, caveats && about + caveats, "info");
      if (reply.curves || !known.curves.length) draw(); // Why there are none may have changed.
      return reply.share_read < 1 ? 0.05 : run.pause;
    });
  });
  return panel;
}

function caveatsOf(reply) {
  return [
    reply.note,
    reply.share_read < 1 && `Reading its metrics: ${percent(reply.share_read)} so far. The rest is drawn from a sample of lines, which may miss spikes.`,
    reply.damaged_lines && `${plural(reply.damaged_lines, "line")} of metrics.jsonl could not be read.`,
    reply.has_more_keys && `It logs more than ${MOST_KEYS} keys, and only the first ${MOST_KEYS} are shown.`,
  ].filter(Boolean);
}
