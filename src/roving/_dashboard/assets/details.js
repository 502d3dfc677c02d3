// What a run is: its command and folder, and what its run.json holds.

import { h, redraw } from "./dom.js";
import { moment } from "./format.js";
import { keepFresh } from "./refreshing.js";

const SECONDS_BETWEEN_ASKS = 5;

export function detailsTab({ signal, ask, notices, path, run, training }) {
  const cards = h("div.details");
  const draw = (record, own = record) => {
    const overview = {
      command: run.whole_command,
      target: run.target,
      folder: run.never_started ? "" : run.folder || "Only in its job, since it has no volume",
      [run.state === "pending" || run.never_started ? "submitted" : "started"]: moment(run.created),
      "exit status": run.exit_status,
      training: training?.name,
      algorithm: record?.algorithm,
      environment: record?.environment,
      seed: record?.seed,
      attempt: own?.attempt,
      "code hash": own?.code_hash,
    };
    const sections = { Run: overview, Settings: record?.settings, Result: labelled(record?.result), Budget: record?.budget, Packages: record?.packages };
    redraw(cards, sections, () => Object.entries(sections).map(card));
  };
  draw(null);
  keepFresh(signal, async () => {
    const { record, note } = await ask(`${path}/record`);
    notices.set("note", note, "info");
    draw(training ? (await ask(`${training.path}/record`)).record : record, record);
    return SECONDS_BETWEEN_ASKS;
  });
  return cards;
}

/** In the metrics, these same keys are of training returns. */
function labelled(result) {
  return Object.fromEntries(Object.entries(result ?? {}).map(([key, value]) => [key.replace(/^return_/, "evaluation return, "), value]));
}

function card([title, values]) {
  const given = Object.entries(values ?? {}).filter(([, value]) => value != null && value !== "" && JSON.stringify(value) !== "{}");
  const pair = ([key, value]) => [h("dt", key), h("dd.code", typeof value === "string" ? value : JSON.stringify(value))];
  return given.length > 0 && h("section.card", h("h2", title), h("dl", given.map(pair)));
}
