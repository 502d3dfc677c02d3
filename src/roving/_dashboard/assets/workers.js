// A run's workers by host, and resizing its pool.

import { link } from "./address.js";
import { call } from "./api.js";
import { fill, h, keyed, redraw } from "./dom.js";
import { count, percent, plural } from "./format.js";
import { empty, mayChange, prose, stateBadge, table } from "./parts.js";
import { keepFresh } from "./refreshing.js";

const SECONDS_BETWEEN_ASKS = 2;

/** A group's replicas are named for their jobs. They have no tasks, and no pool to resize. */
const areReplicas = (workers) => workers.length > 0 && workers.every((worker) => worker.name === worker.job);
const counted = (workers) => plural(workers.length, areReplicas(workers) ? "replica" : "worker");

export function workersTab({ signal, ask, path, run }) {
  const [summary, hosts, nothing] = [h("p.summary"), h("div.hosts"), h("div")];
  const size = h("input", { type: "number", min: 0, id: "size", "aria-describedby": "scaled" });
  const outcome = h("p", { id: "scaled", role: "status" });
  const scale = h("form.scale", { onsubmit, novalidate: true }, outcome, h("label.inline", "Pool size", size), h("button", "Scale"));
  const toolbar = h("div.toolbar", { hidden: true }, summary, scale);

  async function onsubmit(event) {
    event.preventDefault();
    const say = (words, isError = false) => {
      outcome.className = isError ? "error" : "muted";
      size.ariaInvalid = String(isError);
      fill(outcome, prose(words));
    };
    const workers = size.valueAsNumber;
    if (!Number.isSafeInteger(workers)) return say("Give a whole number.", true);
    try {
      await call(`${path}/scale`, { body: { workers }, onWait: say });
      say(`Asked for ${plural(workers, "worker")}.`);
      refresh();
    } catch (error) {
      say(error.message, true);
    }
  }

  const refresh = keepFresh(signal, async () => {
    const { workers, pool, note } = await ask(`${path}/workers`);
    const byHost = [...Map.groupBy(workers, (worker) => worker.host)].sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
    keyed(hosts, byHost, ([host]) => host, () => h("section.card.flush.host")).forEach((card, index) => {
      redraw(card, byHost[index], ([host, workers]) => hostCard(run, host, workers));
    });
    const pending = workers.filter((worker) => worker.state === "pending").length;
    const places = byHost.filter(([host]) => host).length;
    fill(summary, h("b", `${count(workers.length - pending)} of ${counted(workers)} running`), places > 0 && ` on ${plural(places, "host")}`, h("span.muted", aboutPool(pool)));
    // A pool that is paused or idle has no workers, and can still be scaled.
    toolbar.hidden = !workers.length && (Boolean(note) || run.state !== "running");
    scale.hidden = areReplicas(workers);
    size.placeholder = workers.length;
    redraw(nothing, [workers.length, note, run.state, run.missing_folder], () => !workers.length && whyNone(run, note));
    return Math.max(run.pause, SECONDS_BETWEEN_ASKS);
  });
  return h("div.panel", toolbar, hosts, nothing);
}

function aboutPool(pool) {
  if (pool?.paused) return " · The pool is paused, and its tasks wait.";
  const isElastic = pool?.min_workers < pool?.max_workers;
  return isElastic && ` · The pool has between ${count(pool.min_workers)} and ${count(pool.max_workers)}, as needed.`;
}

function whyNone(run, note) {
  if (note) return empty("Its driver reports no workers", prose(note));
  if (run.state === "running") return empty("It has no workers just now");
  if (run.state === "pending") return empty("No workers yet", "It is waiting to start.");
  if (mayChange(run)) return empty("Its workers are unknown", "Its driver cannot be asked just now.");
  if (run.never_started) return empty("No workers", "It never started.");
  if (run.missing_folder) return empty("No workers", "The run has ended.");
  return empty("No workers", "The run has ended. Whatever its workers printed is in ", h("a", { href: link(["run", run.key, "logs"]) }, "its logs"), ".");
}

function hostCard(run, host, workers) {
  const shares = workers.map((worker) => worker.busy_share).filter((share) => share != null);
  const mean = shares.reduce((sum, share) => sum + share, 0) / shares.length;
  const facts = [counted(workers), shares.length && `${percent(mean)} busy`].filter(Boolean);
  const hasTasks = !areReplicas(workers);
  const heads = hasTasks ? ["Worker", "State", "Busy share", ">Tasks done", "Log"] : ["Replica", "State", "Log"];
  return [
    h("header", h("h2", host || "Not placed yet"), h("span.muted", facts.join(" · "))),
    table(heads, workers.map((worker) => workerRow(run, worker, hasTasks))),
  ];
}

function workerRow(run, { name, job, state, reason, busy_share: share, tasks_done: tasks }, hasTasks) {
  // A worker with no job of its own prints to the driver's output.
  const href = link(["run", run.key, "logs"], { file: job && `logs/job-${job}.log` });
  return h(
    "tr",
    h("td", name),
    h("td", stateBadge(state), reason && h("span.aside.whole", reason)),
    hasTasks && h("td", share == null ? "–" : h("span.share", h("span.meter", h("i", { style: { width: `${share * 100}%` } })), percent(share))),
    hasTasks && h("td.number", tasks == null ? "–" : count(tasks)),
    h("td", h("a", { href, "data-focus": name }, job || "output")),
  );
}
