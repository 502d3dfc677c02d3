// Several runs on the same charts.

import { link } from "./address.js";
import { curvesPanel, MOST_COMPARED } from "./curves.js";
import { h, redraw } from "./dom.js";
import { plural } from "./format.js";
import { empty, explanation, mayChange, Notices, stateBadge } from "./parts.js";
import { asker, keepFresh } from "./refreshing.js";

export function comparePage({ signal, query }) {
  const keys = [...new Set((query.get("runs") ?? "").split(",").filter(Boolean))];
  document.title = "Compare · Roving";
  if (!keys.length) return { element: empty("Nothing to compare", h("a", { href: "#/" }, "Select some runs"), " first.") };

  const runs = keys.slice(0, MOST_COMPARED).map((key) => ({ key, name: key, pause: 2 }));
  const notices = new Notices();
  notices.set("many", keys.length > runs.length && `Only the first ${MOST_COMPARED} of ${keys.length} runs are shown.`);
  const legend = h("ul.legend", { "aria-label": "Runs" });
  const page = h("div.page", h("div.heading", h("h1", `Compare ${plural(runs.length, "run")}`)), legend, notices.element);
  const ask = asker({ signal, notices });
  let panel = null;

  function entry(run, index) {
    const onchange = (event) => {
      run.isHidden = !event.target.checked;
      panel.dispatchEvent(new Event("runschange"));
    };
    return h(
      "li",
      { style: { "--series": `var(--series-${index})` }, title: explanation(run) || null },
      h("input", { type: "checkbox", checked: !run.isHidden, "aria-label": `Show ${run.name}`, "data-focus": run.key, onchange }),
      h("a", { href: link(["run", run.key]), "data-focus": `open ${run.key}` }, run.name),
      run.parameters && h("span.muted.code", run.parameters),
      stateBadge(run.state ?? "missing"),
    );
  }

  keepFresh(signal, async () => {
    const listed = new Map((await ask("runs")).runs.map((run) => [run.key, run]));
    for (const run of runs) {
      Object.assign(run, { state: null }, listed.get(run.key));
      run.pause = mayChange(run) ? 2 : 10;
    }
    redraw(legend, runs.map((run) => [run.name, run.state]), () => runs.map(entry));
    panel ??= page.appendChild(curvesPanel({ signal, query, runs, notices }));
    return 3;
  });
  return { element: page };
}
