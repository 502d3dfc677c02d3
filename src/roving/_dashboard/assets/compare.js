// Several runs side by side: their results, the settings in which they differ, and their curves.

import { link } from "./address.js";
import { curvesPanel, MOST_COMPARED } from "./curves.js";
import { fill, h } from "./dom.js";
import { plural, valueText } from "./format.js";
import { empty, mayChange, Notices } from "./parts.js";
import { asker, keepFresh } from "./refreshing.js";
import { byResult, resultBlock } from "./result.js";
import { selectOnly } from "./selection.js";
import { RunTable, stateColumn, valueColumn } from "./table.js";

export function comparePage({ signal, query }) {
  const keys = [...new Set((query.get("runs") ?? "").split(",").filter(Boolean))];
  document.title = "Compare · Roving";
  if (!keys.length) return { element: empty("Nothing to compare", h("a", { href: "#/" }, "Select some runs"), " first.") };

  const runs = keys.slice(0, MOST_COMPARED).map((key, series) => ({ key, id: key, series, name: key, pause: 2 }));
  const notices = new Notices();
  notices.set("many", keys.length > runs.length && `Only the first ${MOST_COMPARED} of ${keys.length} runs are shown.`);
  const table = new RunTable();
  table.element.classList.add("compared");
  const verdict = h("p.facts.whole");
  const change = h("a.button", { href: "#/", onclick: () => selectOnly(runs) }, "Add or remove runs");
  const heading = h("div.heading", h("div.titles", h("h1", `Compare ${plural(runs.length, "run")}`), verdict), change);
  const page = h("div.page", heading, table.element, notices.element);
  const ask = asker({ signal, notices });
  let panel = null;

  function shown(run) {
    const onchange = (event) => {
      run.isHidden = !event.target.checked;
      panel.dispatchEvent(new Event("runschange"));
    };
    const box = { type: "checkbox", checked: !run.isHidden, "aria-label": `Show ${run.name}`, "data-focus": "show", onchange };
    return h("label", { style: { "--series": `var(--series-${run.series})` } }, h("input", box));
  }

  function draw() {
    const rows = runs.toSorted(byResult);
    const known = rows.filter((run) => Object.keys(run.settings ?? {}).length);
    const differing = differingSettings(known.map((run) => run.settings));
    const best = winner(rows);
    const name = (run) => h("div.named", h("a", { href: link(["run", run.key]), "data-focus": "open" }, run.name), run === best && h("span.tag.best", "Best"));
    const columns = [
      { id: "shown", kind: "pick", head: () => h("span.unseen", "Show"), cell: shown },
      { id: "name", kind: "name", title: "Run", cell: name, mark: (run) => run === best },
      { id: "result", kind: "result", title: "Result", cell: (run) => resultBlock(run.result) },
      stateColumn,
      ...differing.map((key) => settingColumn(key, known)),
    ];
    table.show({ rows, columns });
    const words = differing.length ? `They differ in ${plural(differing.length, "setting")}.` : "No setting that they have recorded differs.";
    fill(verdict, known.length > 1 && words);
    if (known.length > 1 && known.length < runs.length) verdict.append(` Those of ${plural(runs.length - known.length, "run")} are not known.`);
  }

  keepFresh(signal, async () => {
    const found = new Map(Object.entries(await ask("overviews", { runs: runs.map((run) => run.key) })));
    for (const run of runs) {
      Object.assign(run, found.get(run.key) ?? { state: "missing", result: undefined, settings: undefined });
      run.pause = mayChange(run) ? 2 : 10;
    }
    draw();
    panel ??= page.appendChild(curvesPanel({ signal, query, runs, notices }));
    return 3;
  });
  return { element: page };
}

/** The value that most runs share is faint, so that the odd ones stand out. */
function settingColumn(key, runs) {
  const column = valueColumn(`setting:${key}`, key, (run) => run.settings?.[key]);
  const textOf = (run) => JSON.stringify(run.settings?.[key]);
  const isUsual = (run) => 2 * runs.filter((other) => textOf(other) === textOf(run)).length > runs.length;
  return { ...column, mark: isUsual, cell: (run) => h(isUsual(run) ? "span.muted" : "span", column.cell(run) || "–") };
}

/** A setting that only some algorithms have is no difference: the algorithm is. */
function differingSettings(all) {
  const valuesOf = (key, among) => new Set(among.map((settings) => (key in settings ? valueText(settings[key], true) : null)));
  const isOneKind = valuesOf("algorithm", all).size === 1;
  const keys = [...new Set(all.flatMap(Object.keys))];
  const counted = (key) => (isOneKind || key === "algorithm" ? all : all.filter((settings) => key in settings));
  return keys.filter((key) => valuesOf(key, counted(key)).size > 1);
}

/** The first of the ranked runs, if it beats other trainings, and all are of one task. */
function winner([first, ...others]) {
  const rivals = others.filter((run) => run.result?.is_final);
  const isAlike = (run) => run.result.label === first.result.label && run.settings?.environment === first.settings?.environment;
  return rivals.length > 0 && rivals.every(isAlike) && rivals[0].result.value !== first.result.value ? first : null;
}
