// The list of runs.

import { link, remember } from "./address.js";
import { MOST_COMPARED } from "./curves.js";
import { fill, h, icon, keyed, redraw } from "./dom.js";
import { ago, count, moment, number, plural } from "./format.js";
import { empty, explanation, Notices, prose, searchBox, stateBadge } from "./parts.js";
import { asker, keepFresh } from "./refreshing.js";

const ROWS_A_PAGE = 100;
const STATES = ["running", "pending", "checking", "unknown", "failed", "stopped", "finished", "ended"];
const byText = new Intl.Collator(undefined, { numeric: true }).compare;
const COLUMNS = {
  name: ["Run", (a, b) => byText(a.name, b.name)],
  state: ["State", (a, b) => STATES.indexOf(a.state) - STATES.indexOf(b.state)],
  target: ["Target", (a, b) => byText(a.target, b.target)],
  latest: ["Latest", (a, b) => byText(b.key_metric?.[0] ?? "", a.key_metric?.[0] ?? "") || valueOf(b) - valueOf(a)],
  created: ["Started", (a, b) => b.created - a.created],
};
const valueOf = (run) => run.key_metric?.[1] ?? -Number.MAX_VALUE;

// It outlives the page, so that a look at one run does not undo a selection.
const selected = new Set();

export function runsPage({ signal, query }) {
  const view = { text: "", state: "", target: "", sort: "created", ...Object.fromEntries(query) };
  let runs = null;
  let limit = ROWS_A_PAGE;

  const notices = new Notices();
  const [search] = searchBox("Filter by name or command", { value: view.text, oninput: (event) => choose({ text: event.target.value }) });
  const states = h("div.chips", { role: "group", "aria-label": "State" });
  const targets = h("select", { "aria-label": "Target", onchange: () => choose({ target: targets.value }) });
  const compare = h("button.compare", { onclick: () => (location.hash = link(["compare"], { runs: [...selected].join() })) });
  const [head, body, foot] = [h("tr"), h("tbody"), h("div.list-foot")];
  const list = h("div.card.flush", { hidden: true }, h("table.runs", h("thead", head), body), foot);

  function choose(changes) {
    Object.assign(view, changes);
    remember(changes);
    limit = ROWS_A_PAGE;
    draw();
  }

  function select(run, isWanted) {
    selected[isWanted ? "add" : "delete"](run.key);
    draw();
  }

  function draw() {
    if (!runs) return;
    const words = view.text.toLowerCase().split(/\s+/);
    const hasWords = (text) => words.every((word) => text.includes(word));
    const found = runs.filter(
      (run) => ["", run.target].includes(view.target) && hasWords(`${run.name} ${run.parameters} ${run.command}`.toLowerCase()),
    );
    const order = (COLUMNS[view.sort.replace("-", "")] ?? COLUMNS.created)[1];
    const sign = view.sort.startsWith("-") ? -1 : 1;
    const matching = found.filter((run) => ["", run.state].includes(view.state)).sort((a, b) => sign * order(a, b));
    drawControls(found);
    redraw(head, view.sort, () => [h("th.pick", h("span.unseen", "Select")), Object.keys(COLUMNS).map(heading)]);
    const page = matching.slice(0, limit);
    keyed(body, page, (run) => run.key, () => h("tr.run")).forEach((row, index) => {
      const run = page[index];
      redraw(row, [run, selected.has(run.key), ago(run.created)], () => cells(run, select));
    });
    redraw(foot, [page.length, matching.length, runs.length], () => footer(page.length, matching.length));
    list.hidden = false;
  }

  function drawControls(found) {
    const counts = STATES.map((state) => [state, found.filter((run) => run.state === state).length]);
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
    const names = [...new Set([view.target, ...runs.map((run) => run.target)])].filter(Boolean).sort();
    redraw(targets, names, () => [h("option", { value: "" }, "All targets"), names.map((name) => h("option", { value: name }, name))]);
    targets.value = view.target;
    fill(compare, icon("curves"), "Compare", selected.size > 0 && h("span.count", selected.size));
    compare.disabled = !selected.size || selected.size > MOST_COMPARED;
    compare.classList.toggle("primary", !compare.disabled);
    notices.set("selection", selected.size > MOST_COMPARED && `Up to ${MOST_COMPARED} runs can be compared at once.`, "info");
  }

  function heading(column) {
    const direction = { [column]: "ascending", [`-${column}`]: "descending" }[view.sort];
    const onclick = () => choose({ sort: view.sort === column ? `-${column}` : column });
    const isReversed = ["created", "latest"].includes(column);
    const shown = direction && (isReversed === (direction === "ascending") ? "descending" : "ascending");
    return h(`th.${column}-cell`, { scope: "col", "aria-sort": shown }, h("button.sort", { onclick, "data-focus": column }, COLUMNS[column][0]));
  }

  function footer(shown, matching) {
    if (!runs.length) {
      return empty("No runs yet", prose("Start one with `roving train` or `roving run`, or "), h("a", { href: "#/new" }, "submit one here"), ".");
    }
    if (!matching) return empty("No run matches", "Try other words, or another state or target.");
    const onclick = () => {
      limit += 2 * ROWS_A_PAGE;
      draw();
    };
    const words = shown < matching ? `${count(shown)} of ${plural(matching, "run")}` : plural(matching, "run");
    return h("p", words, shown < matching && h("button", { onclick, "data-focus": "more" }, "Show more"));
  }

  const ask = asker({ signal, notices });
  keepFresh(signal, async () => {
    const reply = await ask("runs");
    runs = reply.runs;
    const keys = new Set(runs.map((run) => run.key));
    for (const key of selected) if (!keys.has(key)) selected.delete(key);
    const troubles = Object.entries(reply.troubles).map(([target, why]) => `Runs on ${target} cannot be checked. ${why}`);
    notices.set("troubles", troubles.join("\n"));
    draw();
    return runs.some((run) => run.state === "checking") ? 0.5 : 2;
  });
  document.title = "Runs · Roving";
  const title = h("div.heading", h("h1", "Runs"), h("div.buttons", compare));
  return { element: h("div.page", title, notices.element, h("div.toolbar", search, targets, states), list) };
}

function cells(run, select) {
  const why = explanation(run);
  const onchange = (event) => select(run, event.target.checked);
  const box = { type: "checkbox", checked: selected.has(run.key), "aria-label": `Select ${run.name}`, "data-focus": "pick", onchange };
  return [
    h("td.pick", h("label", h("input", box))),
    h(
      "td.name-cell",
      h("a", { href: link(["run", run.key]), "data-focus": "open" }, run.name),
      h("span.aside.code", { title: run.command }, run.parameters || run.command),
    ),
    h("td.state-cell", stateBadge(run.state), why && h("span.aside", { title: why }, why)),
    h("td.target-cell", run.target || h("span.muted", { title: "A folder under ./runs that is not in the index" }, "folder")),
    h("td.latest-cell", run.key_metric && [number(run.key_metric[1]), h("span.aside", run.key_metric[0])]),
    h("td.created-cell", { title: moment(run.created) }, ago(run.created)),
  ];
}
