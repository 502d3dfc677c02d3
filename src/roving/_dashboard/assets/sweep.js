// One sweep: its ranked table, the curves of its best settings, and each parameter against the result.

import { link, remember } from "./address.js";
import { call } from "./api.js";
import { Bands } from "./bands.js";
import { h, icon, keyed, redraw } from "./dom.js";
import { ago, count, moment, number, percent, plural, valueText } from "./format.js";
import { empty, mayChange, Notices, prose, searchBox, stateBadge } from "./parts.js";
import { asker, keepFresh } from "./refreshing.js";
import { Scatter } from "./scatter.js";
import { Selection } from "./selection.js";
import { ColumnMenu, countsInWords, RunTable, stateColumn, valueColumn } from "./table.js";

const FIRST_ROWS = 10;
const NOTHING = "-";

const describe = (parameters, but = []) =>
  Object.entries(parameters)
    .filter(([key]) => !but.includes(key))
    .map(([key, value]) => `${key}=${value}`)
    .join(" ");

export function sweepPage({ signal, steps, query }) {
  const path = `sweeps/${encodeURIComponent(steps[0])}`;
  // Where `metric`, `lowest` or `over` is empty, the sweep's own holds.
  const view = { text: "", sort: "rank", metric: "", lowest: "", over: "", columns: "", scale: "", ...Object.fromEntries(query) };
  const columns = () => view.columns.split("\n").filter(Boolean);
  let sweep = null;

  const notices = new Notices();
  const ask = asker({ signal, notices });
  const heading = h("div.titles");
  const fetcher = h("button", { hidden: true, onclick: fetchResults }, icon("download"), "Fetch results");
  const winner = h("div.winner");
  const [search] = searchBox("Filter by name or parameter", { value: view.text, oninput: (event) => choose({ text: event.target.value }) });
  const metrics = h("select", { onchange: () => rank({ metric: metrics.value }) });
  const lowest = h("input", { type: "checkbox", onchange: () => rank({ lowest: String(lowest.checked) }) });
  const overs = h("select", { onchange: () => rank({ over: overs.value, sort: "rank" }) });
  const logarithmic = h("input", { type: "checkbox", checked: view.scale === "log", onchange: () => choose({ scale: logarithmic.checked ? "log" : "" }) });
  const menu = new ColumnMenu((ids) => rank({ columns: ids.join("\n") }));
  const toolbar = h(
    "div.toolbar",
    { hidden: true },
    search,
    h("label.inline", "Rank by", metrics),
    h("label.inline", lowest, "Lowest first"),
    h("label.inline", "Mean over", overs),
    h("label.inline", logarithmic, "Log scale"),
    menu.element,
  );
  const table = new RunTable((sort) => choose({ sort }), FIRST_ROWS);
  table.element.classList.add("ranked");
  const selection = new Selection({ table, notices, onchange: drawTable, owner: steps[0] });
  const bands = new Bands({ signal, path, ask: asker({ signal, notices, topic: "bands" }), onchange: draw });
  const [scatters, grid] = [new Map(), h("div.charts.scatters")];

  function choose(changes) {
    Object.assign(view, changes);
    remember(changes);
    table.toFirstPage();
    draw();
  }

  function rank(changes) {
    Object.assign(view, changes);
    remember(changes);
    refresh();
  }

  async function fetchResults() {
    fetcher.disabled = true;
    const onWait = (words) => notices.set("fetch", words, "info");
    const failure = await call(`${path}/fetch`, { body: {}, onWait }).then(() => "", (error) => `Its results could not be fetched. ${error.message}`);
    notices.set("fetch", failure, "error");
    fetcher.disabled = false;
    refresh();
  }

  /** Whole `key=value` words must match whole, or `seed=1` would find `seed=10`. */
  function matches(row) {
    const own = `${row.name} ${describe(row.parameters)} ${row.state} `.toLowerCase();
    const isThere = (word) => own.includes(sweep.pairs.has(word) ? ` ${word} ` : word);
    return view.text.toLowerCase().split(/\s+/).every(isThere);
  }

  function draw() {
    if (!sweep) return;
    drawHeading();
    drawControls();
    const runs = sweep.inOrder.filter(matches);
    const isLog = view.scale === "log";
    bands.show({ runs, over: sweep.seeds, metric: sweep.curve ?? sweep.metrics[0]?.[0], isLog, isLive: mayChange(sweep) || sweep.share_read < 1 });
    drawTable();
    const isVaried = (key) => new Set(runs.map((run) => run.parameters[key])).size > 1;
    const varied = sweep.parameters.filter(isVaried);
    const others = varied.filter((key) => !sweep.seeds.includes(key));
    const wanted = !runs.some((run) => run.value != null) ? [] : others.length ? others : varied;
    const open = (run) => (location.hash = link(["run", run.keys[0]]));
    for (const key of wanted) if (!scatters.has(key)) scatters.set(key, new Scatter(key, signal, open));
    keyed(grid, wanted, String, (key) => scatters.get(key).element);
    for (const key of wanted) scatters.get(key).show({ runs, bands: bands.shown, label: sweep.label, isLog });
  }

  function drawHeading() {
    const { name, state, target, created, command, counts, result, ranking, controller } = sweep;
    redraw(heading, [name, state, target, command, counts, controller, ago(created)], () => [
      h("div.title", h("h1", name), stateBadge(state)),
      h(
        "p.facts",
        h("span", countsInWords(counts) || "no runs"),
        target && h("span", target),
        controller && h("span", h("a", { href: link(["run", controller, "logs"]) }, "its controller")),
        h("span", { title: moment(created) }, `started ${ago(created)}`),
        h("span.code", { title: command }, command),
      ),
    ]);
    redraw(winner, [result, state, sweep.is_fetchable], () =>
      result && [
        h("span.tag.best", mayChange(sweep) || sweep.is_fetchable ? "Best so far" : "Best"),
        h("span.code", result.detail),
        h("span", h("span.muted", `${result.label} `), h("b", result.text), result.error && h("span.muted", ` ± ${result.error}`)),
      ],
    );
    const isRead = sweep.share_read === 1;
    const isUnranked = isRead && sweep.metrics.length > 0 && !new Map(sweep.metrics).has(ranking.metric);
    const why = ranking.metric ? `No run has a value of ${ranking.metric}.` : "This sweep was given no `--metric`.";
    notices.set("unranked", isUnranked && `${why} Choose a metric to rank by.`, "info");
    notices.set("reading", !isRead && `Reading its runs: ${percent(sweep.share_read)} so far. The order may yet change.`, "info");
    notices.set("reason", sweep.reason);
    fetcher.hidden = !sweep.is_fetchable;
    document.title = `${name} · Roving`;
  }

  function drawControls() {
    const { metric, over } = sweep.ranking;
    const options = (pairs) => [...new Map(pairs)].map(([value, title]) => h("option", { value }, title));
    redraw(metrics, [[metric ?? "", sweep.label], ...sweep.metrics], options);
    redraw(overs, [[NOTHING, "nothing"], ...[...sweep.parameters, over.join()].filter(Boolean).map((key) => [key, key])], options);
    [metrics.value, overs.value, lowest.checked] = [metric ?? "", over.join() || NOTHING, sweep.ranking.lowest];
    menu.show({ Metrics: sweep.metrics.filter(([key]) => key !== metric) }, columns());
    menu.element.hidden = sweep.isGrouped;
    toolbar.hidden = false;
  }

  function drawTable() {
    const { isGrouped, ranking } = sweep;
    const shown = sweep.parameters.filter((key) => !(isGrouped && ranking.over.includes(key)));
    const labels = new Map(sweep.metrics);
    const byRank = (a, b) => a.place - b.place;
    const others = isGrouped ? [] : columns().filter((key) => key !== ranking.metric);
    const rows = (isGrouped ? sweep.groups : sweep.runs).filter(matches);
    table.show({
      rows,
      columns: [
        selection.column,
        { id: "rank", kind: "rank", title: "#", order: byRank, cell: (row) => row.value != null && count(row.rank) },
        bands.column,
        isGrouped ? null : { id: "name", kind: "name", title: "Run", cell: nameCell },
        { id: "result", kind: "result", title: isGrouped ? `${sweep.label}, mean ± std` : sweep.label, order: byRank, isDescending: !ranking.lowest, cell: resultCell },
        ...shown.map((key) => valueColumn(`parameter:${key}`, key, (row) => row.parameters[key])),
        ...others.map((key) => valueColumn(`metric:${key}`, labels.get(key) ?? key, (row) => row.values[key])),
        isGrouped ? { id: "runs", kind: "seeds", title: `Runs, by ${ranking.over.join(" and ")}`, cell: (group) => membersCell(group, ranking.over) } : null,
        stateColumn,
      ].filter(Boolean),
      sort: view.sort,
      total: plural(rows.length, isGrouped ? "group" : "run"),
      whyEmpty: () => (sweep.runs.length ? empty("No run matches") : empty("It has no runs", prose("`roving sweep` adds them as it starts."))),
    });
    selection.draw();
  }

  const refresh = keepFresh(signal, async () => {
    const over = view.over === NOTHING ? [""] : view.over.split(",").filter(Boolean);
    const reply = await ask(path, { metric: view.metric, lowest: view.lowest, over, columns: columns(), known: sweep?.version });
    if (reply.runs) {
      sweep = arranged(reply);
      draw();
    }
    return sweep.share_read < 1 ? 0.05 : mayChange(sweep) ? 2 : 5;
  });
  const top = h("div.heading", heading, h("div.buttons", fetcher, selection.element));
  return { element: h("div.page", top, notices.element, winner, toolbar, table.element, bands.element, grid) };
}

/** Gives the server's runs and groups what the table and the charts need of them. */
function arranged(sweep) {
  const { metric, over } = sweep.ranking;
  const parameters = [...new Set(sweep.runs.flatMap((run) => Object.keys(run.parameters)))];
  const seeds = over.length ? over : parameters.filter((key) => key === "seed");
  const runs = numbered(sweep.runs.map((run) => ({ ...run, id: run.name, band: describe(run.parameters, seeds) })));
  const named = new Map(runs.map((run) => [run.name, run]));
  const groups = sweep.groups.map((group) => {
    const members = group.runs.map((name) => named.get(name));
    const { band } = members[0];
    return { ...group, id: `group ${band}`, name: band || "all runs", band, value: group.mean, members, keys: members.flatMap((run) => run.keys) };
  });
  const isGrouped = groups.length > 0 && Boolean(metric);
  const pairs = new Set(runs.flatMap((run) => describe(run.parameters).toLowerCase().split(" ")));
  const label = new Map(sweep.metrics).get(metric) ?? metric ?? "No metric";
  return { ...sweep, parameters, seeds, runs, groups: numbered(groups), isGrouped, pairs, label, inOrder: isGrouped ? groups.flatMap((group) => group.members) : runs };
}

/** Gives each row its `place` in the order, and its `rank`, which equal results share. */
function numbered(rows) {
  let rank = 0;
  return rows.map((row, place) => {
    const before = rows[place - 1];
    if (before?.value !== row.value || before.state !== row.state) rank = place + 1;
    return { ...row, place, rank };
  });
}

function linkTo(run, text) {
  const title = `${run.name}: ${run.value == null ? run.state : valueText(run.value)}`;
  return run.keys.length ? h("a", { href: link(["run", run.keys[0]]), title, "data-focus": `open ${run.name}` }, text) : h("span.muted", { title }, text);
}

function nameCell(run) {
  return [h("div.named", linkTo(run, run.name)), run.parent && h("span.aside", `Copy of ${run.parent[0]} at ${count(run.parent[1])} steps`)];
}

function resultCell({ value, std, state, members }) {
  const isFinal = members || state === "finished";
  return value != null && h("span.result", { "data-final": Boolean(isFinal) }, h("span", h("b", valueText(value)), std != null && h("span.muted.spread", ` ± ${number(std)}`)));
}

const MOST_MEMBERS = 12;

function membersCell({ members, results }, over) {
  const text = (run) => over.map((key) => run.parameters[key]).join();
  const counted = results === members.length ? plural(results, "run") : `${count(results)} of ${plural(members.length, "run")}`;
  return h("div.members", h("span.muted", counted), members.slice(0, MOST_MEMBERS).map((run) => linkTo(run, text(run))), members.length > MOST_MEMBERS && "…");
}
