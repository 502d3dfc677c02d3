// One run: how it stands, its tabs, and stopping it.

import { current, link, remember } from "./address.js";
import { call } from "./api.js";
import { curvesPanel } from "./curves.js";
import { detailsTab } from "./details.js";
import { fill, h, icon, redraw } from "./dom.js";
import { eventsTab } from "./events.js";
import { drawFigures, figuresCard } from "./figures.js";
import { filesTab } from "./files.js";
import { ago, moment } from "./format.js";
import { logsTab } from "./logs.js";
import { dialog, empty, explanation, isLive, mayChange, Notices, prose, stateBadge } from "./parts.js";
import { asker, keepFresh } from "./refreshing.js";
import { warningsOf } from "./submit.js";
import { workersTab } from "./workers.js";

const TABS = new Map([
  ["curves", curvesTab],
  ["workers", workersTab],
  ["events", eventsTab],
  ["logs", logsTab],
  ["files", filesTab],
  ["details", detailsTab],
]);

/** The tabs that show the chosen training, if the run is a script that has started any. */
const OF_A_TRAINING = ["curves", "files", "details"];

function curvesTab({ signal, query, run, notices, subject }) {
  return curvesPanel({ signal, query, runs: [Object.create(run, { key: { value: subject } })], notices });
}

/** How many seconds a tab should leave between questions. Each one to a cluster is an `exec`. */
const pauseFor = (run) => (!mayChange(run) ? 5 : run.is_local ? 1 : 3);

/** Why it failed is in its logs, and so is all there is to see of a run with no metrics. */
const firstTab = (run) => (run.has_job && (run.state === "failed" || (run.is_local && !run.result)) ? "logs" : "curves");

export function runPage({ signal, steps, query }) {
  // The tabs hold this same object, and so see its changes.
  const run = { key: steps[0], pause: 1 };
  const path = `runs/${encodeURIComponent(run.key)}`;
  const notices = new Notices();
  notices.set("submitted", warningsOf.get(run.key)?.join("\n"));
  const [heading, tabs, panel] = [h("div.heading"), h("nav.tabs", { "aria-label": "This run" }), h("div.panel")];
  const figures = figuresCard();
  const body = h("div.page", heading, notices.element, figures, tabs, panel);
  const page = h("div", body);
  let wanted = [steps, query];
  let chosen = query.get("training");
  let [subject, training] = [run.key, null];
  let shownTab = null;
  let tabLifetime = null;
  let isBeingStopped = false;

  function turnTo(steps, query) {
    wanted = [steps, query];
    if (!run.name) return;
    const name = (shownTab = TABS.has(steps[1]) ? steps[1] : firstTab(run));
    history.replaceState(null, "", link(["run", run.key, name], { ...Object.fromEntries(query), training: chosen }));
    redraw(tabs, name, () =>
      [...TABS.keys()].map((tab) =>
        h("a", { href: link(["run", run.key, tab]), "aria-current": tab === name && "page", "data-focus": tab }, tab),
      ),
    );
    tabLifetime?.abort();
    tabLifetime = new AbortController();
    const tab = { signal: AbortSignal.any([signal, tabLifetime.signal]), notices: new Notices() };
    const content = TABS.get(name)({ ...tab, ask: asker(tab), path, query, run, subject, training });
    fill(panel, tab.notices.element, content);
  }

  const reopenTab = () => turnTo(current().steps, current().query);

  async function stop() {
    const words = h("p", "It is asked to save its work and end, and is killed after 45 s. Its run folder stays.");
    const buttons = [h("button", "Cancel"), h("button.danger", { value: "stop" }, "Stop run")];
    if (!(await dialog(`Stop ${run.name}?`, words, buttons))) return;
    isBeingStopped = true;
    notices.set("stop", "");
    draw();
    await call(`${path}/stop`, { body: {} }).catch((error) => notices.set("stop", `It may not have stopped. ${error.message}`, "error"));
    isBeingStopped = false;
    refresh();
  }

  function draw() {
    const isStopping = isBeingStopped && mayChange(run);
    const canStop = run.has_job && (isLive(run) || run.state === "unknown");
    redraw(heading, [run.name, run.state, run.exit_status, run.hours, run.host, isStopping, canStop, ago(run.created)], () => [
      h(
        "div.titles",
        h("div.title", h("h1", run.name), stateBadge(run.state)),
        h(
          "p.facts",
          run.sweep && h("span", "in ", h("a", { href: link(["sweep", run.sweep.key]), "data-focus": "sweep" }, run.sweep.name)),
          run.script && h("span", "a training of ", h("a", { href: link(["run", run.script.key]), "data-focus": "script" }, run.script.name)),
          run.target && h("span", run.target),
          run.host && h("span", run.host),
          h("span", { title: moment(run.created) }, `${run.target ? "submitted" : "started"} ${ago(run.created)}`),
          run.hours && h("span", run.hours),
          run.exit_status > 0 && h("span", `exit status ${run.exit_status}`),
          run.command && h("span.code", { title: run.command }, run.command),
        ),
      ),
      canStop && h("button", { onclick: stop, disabled: isStopping, "data-focus": "stop" }, icon("stop"), isStopping ? "Stopping…" : "Stop"),
    ]);
    const why = explanation(run);
    notices.set("state", why && (run.state === "pending" ? `Pending: ${why}` : why), run.state === "failed" ? "error" : "warning");
    notices.set("stopping", run.is_stopping && "It has been asked to stop.", "info");
    document.title = `${run.name} · Roving`;
  }

  /** A run that wastes its machines looks healthy in every tab but one. */
  async function showLatestWarning() {
    const isRunning = run.state === "running";
    const { events } = isRunning ? await askForEvents(`${path}/events`) : { events: [] };
    const latest = events.find((event) => event.level === "warning" && event.time >= run.created);
    notices.set("warning", latest && `${moment(latest.time)}: ${latest.text}`);
    return isRunning ? 5 * run.pause : 1;
  }

  async function showFigures() {
    const summary = await askQuietly(`${path}/summary`, { training: chosen });
    run.hours = summary.hours;
    draw();
    drawFigures(figures, summary, (number) => {
      remember({ training: (chosen = number) });
      refreshFigures();
    });
    const before = JSON.stringify([subject, training]);
    subject = summary.trainings.length ? `${run.key}~${summary.training}` : run.key;
    training = summary.training ? { ...summary.trainings[summary.training - 1], path: `runs/${encodeURIComponent(subject)}` } : null;
    if (JSON.stringify([subject, training]) !== before && OF_A_TRAINING.includes(shownTab)) reopenTab();
    return 2 * run.pause;
  }

  /** Returns the run as it stands, or null if the dashboard no longer finds it. */
  async function look() {
    try {
      return await ask(path);
    } catch (error) {
      if (error.status !== 404) throw error;
      tabLifetime?.abort();
      fill(page, empty(run.name ? `${run.name} is gone` : "There is no such run", prose(error.message), " ", h("a", { href: "#/" }, "See all runs")));
      return null;
    }
  }

  let refreshFigures = null;
  // Each tab says why the folder cannot be read.
  const askQuietly = asker({ signal, notices: new Notices() });
  const askForEvents = asker({ signal, notices, topic: "events" });
  const ask = asker({ signal, notices });
  const refresh = keepFresh(signal, async () => {
    const [before, now] = [{ ...run }, await look()];
    if (!now) return 2;
    // Until the stop has been answered, it is not known whether the run failed to save.
    if (!(isBeingStopped && now.state === "stopped")) Object.assign(run, now);
    run.pause = pauseFor(run);
    draw();
    const wasGone = !body.parentNode;
    if (wasGone) fill(page, body);
    if (!before.name) {
      turnTo(...wanted);
      keepFresh(signal, showLatestWarning);
      refreshFigures = keepFresh(signal, showFigures);
    } else if (wasGone || run.missing_folder !== before.missing_folder) {
      reopenTab();
    }
    if (before.name && (run.state !== before.state || run.missing_folder !== before.missing_folder)) refreshFigures();
    return mayChange(run) ? 1 : 5;
  });
  return { element: page, turnTo };
}
