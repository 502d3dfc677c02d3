// The list of runs. A sweep is one row of it.

import { link, remember } from "./address.js";
import { h, redraw } from "./dom.js";
import { ago, count, moment, plural } from "./format.js";
import { empty, Notices, prose, searchBox } from "./parts.js";
import { asker, keepFresh } from "./refreshing.js";
import { byResult, resultBlock } from "./result.js";
import { forgetAllBut, Selection } from "./selection.js";
import { byText, ColumnMenu, RunTable, stateColumn, STATES, valueColumn } from "./table.js";

const CHOSEN = "roving-columns";

const FIXED = [
  {
    id: "name",
    kind: "name",
    title: "Run",
    order: (a, b) => byText(a.name, b.name),
    cell: (row) => [
      h(
        "div.named",
        h("a", { href: link([row.counts ? "sweep" : "run", row.key]), "data-focus": "open" }, row.name),
        row.counts && h("span.tag", `Sweep of ${plural(row.size, "run")}`),
      ),
      h("span.aside.code", { title: row.command }, row.command),
    ],
  },
  { id: "result", kind: "result", title: "Result", order: byResult, isDescending: true, lacks: (row) => !row.result, cell: (row) => resultBlock(row.result) },
];
const USUAL = [
  stateColumn,
  {
    id: "target",
    kind: "target",
    title: "Target",
    order: (a, b) => byText(a.target, b.target),
    cell: (row) => row.target || h("span.muted", { title: "A folder under ./runs that is not in the index" }, "folder"),
  },
  {
    id: "created",
    kind: "created",
    title: "Started",
    order: (a, b) => b.created - a.created,
    isDescending: true,
    mark: (row) => ago(row.created),
    cell: (row) => h("span", { title: moment(row.created) }, ago(row.created)),
  },
];

const isValue = (id) => id.includes(":");
const titleOf = (id) => id.slice(id.indexOf(":") + 1);

/** The address's choice of columns, or else the one that this browser last had. */
function columnsIn(query) {
  try {
    return JSON.parse(query.get("columns") ?? localStorage.getItem(CHOSEN)).map(String);
  } catch {
    return USUAL.map((column) => column.id);
  }
}

export function runsPage({ signal, query }) {
  const view = { text: "", state: "", target: "", sort: "created", ...Object.fromEntries(query) };
  let chosen = columnsIn(query);
  let [rows, offered] = [null, []];

  const notices = new Notices();
  const [search] = searchBox("Filter by name or command", { value: view.text, oninput: (event) => choose({ text: event.target.value }) });
  const states = h("div.chips", { role: "group", "aria-label": "State" });
  const targets = h("select", { "aria-label": "Target", onchange: () => choose({ target: targets.value }) });
  const table = new RunTable((sort) => choose({ sort }));
  const selection = new Selection({ table, notices, onchange: draw });
  const menu = new ColumnMenu((ids) => {
    chosen = ids;
    localStorage.setItem(CHOSEN, JSON.stringify(ids));
    remember({ columns: JSON.stringify(ids) });
    draw();
    refresh();
  });

  function choose(changes) {
    Object.assign(view, changes);
    remember(changes);
    table.toFirstPage();
    draw();
  }

  /** A sweep is in each state that one of its runs is in. */
  const isIn = (row, state) => !state || row.state === state || row.counts?.[state] > 0;

  function draw() {
    if (!rows) return;
    const words = view.text.toLowerCase().split(/\s+/);
    const hasWords = (text) => words.every((word) => text.includes(word));
    const found = rows.filter((row) => ["", row.target].includes(view.target) && hasWords(`${row.name} ${row.command}`.toLowerCase()));
    const values = chosen.filter(isValue).map((id) => valueColumn(id, titleOf(id), (row) => row.values?.[id]));
    const columns = [selection.column, ...FIXED, ...values, ...USUAL.filter((column) => chosen.includes(column.id))];
    const matching = found.filter((row) => isIn(row, view.state));
    const sweeps = matching.filter((row) => row.counts).length;
    const total = [matching.length > sweeps && plural(matching.length - sweeps, "run"), sweeps && plural(sweeps, "sweep")].filter(Boolean).join(" and ");
    table.show({ rows: matching, columns, sort: view.sort, total, whyEmpty });
    selection.draw();
    drawControls(found);
  }

  function drawControls(found) {
    const counts = STATES.map((state) => [state, found.filter((row) => isIn(row, state)).length]);
    const chips = [["", found.length], ...counts.filter(([state, runs]) => runs || state === view.state)];
    redraw(states, [chips, view.state], () =>
      chips.map(([state, runs]) =>
        h(
          "button",
          { "aria-pressed": String(state === view.state), "data-focus": state || "all", onclick: () => choose({ state }) },
          state || "all",
          h("span.count", count(runs)),
        ),
      ),
    );
    const names = [...new Set([view.target, ...rows.map((row) => row.target)])].filter(Boolean).sort();
    redraw(targets, names, () => [h("option", { value: "" }, "All targets"), names.map((name) => h("option", { value: name }, name))]);
    targets.value = view.target;
    const of = (kind) => [...new Set([...offered, ...chosen])].filter((id) => id.startsWith(kind)).sort(byText).map((id) => [id, titleOf(id)]);
    menu.show({ Run: USUAL.map(({ id, title }) => [id, title]), Settings: of("setting:"), "Latest metrics": of("metric:") }, chosen);
  }

  function whyEmpty() {
    if (rows.length) return empty("No run matches", "Try other words, or another state or target.");
    return empty("No runs yet", prose("Start one with `roving train` or `roving run`, or "), h("a", { href: "#/new" }, "submit one here"), ".");
  }

  const ask = asker({ signal, notices });
  const refresh = keepFresh(signal, async () => {
    const reply = await ask("runs", { columns: chosen.filter(isValue) });
    const runs = reply.runs.map((run) => ({ ...run, id: run.key, keys: [run.key] }));
    const sweeps = reply.sweeps.map((sweep) => ({ ...sweep, id: sweep.key, keys: sweep.best, pickedAs: `the best of ${sweep.name}` }));
    [rows, offered] = [[...runs, ...sweeps].sort((a, b) => b.created - a.created), reply.columns];
    forgetAllBut(new Set(rows.map((row) => row.id)));
    const troubles = Object.entries(reply.troubles).map(([target, why]) => `Runs on ${target} cannot be checked. ${why}`);
    notices.set("troubles", troubles.join("\n"));
    draw();
    return rows.some((row) => row.state === "checking" || row.share_read < 1) ? 0.5 : 2;
  });
  document.title = "Runs · Roving";
  const title = h("div.heading", h("h1", "Runs"), selection.element);
  return { element: h("div.page", title, notices.element, h("div.toolbar", search, targets, menu.element, states), table.element) };
}
