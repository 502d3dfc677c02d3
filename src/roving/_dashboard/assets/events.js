// What has happened to a run, newest first.

import { h, redraw } from "./dom.js";
import { moment } from "./format.js";
import { mayChange, prose } from "./parts.js";
import { keepFresh } from "./refreshing.js";

export function eventsTab({ signal, ask, notices, path, run }) {
  const list = h("ol.card.events", { hidden: true });
  const item = ({ time, level, text }, index) =>
    h(
      "li",
      { "data-level": level },
      h("time", time != null ? moment(time) : index === 0 && mayChange(run) ? "Now" : "Time unknown"),
      h("span.level", level),
      h("p", prose(text)),
    );
  keepFresh(signal, async () => {
    const { events, note } = await ask(`${path}/events`);
    notices.set("note", note, "info");
    redraw(list, events, () => events.map(item));
    list.hidden = false;
    return run.pause;
  });
  return list;
}
