// Pieces that several pages have.

import { h, icon, redraw } from "./dom.js";
import { ago } from "./format.js";

export const isLive = (run) => ["pending", "running"].includes(run.state);
export const mayChange = (run) => isLive(run) || ["checking", "unknown"].includes(run.state);

export function stateBadge(state) {
  return h("span.state", { "data-state": state }, state);
}

/** All that qualifies a run's state. */
export function explanation(run) {
  const failure = run.state === "failed" && run.exit_status ? `It exited with status ${run.exit_status}.` : "";
  const seen = run.last_state ? `It was ${run.last_state} when last seen,` : "As of";
  return [run.reason || failure, run.missing_folder, run.as_of && `${seen} ${ago(run.as_of)}.`].filter(Boolean).join(" ");
}

/** Roving's messages put commands in backquotes. */
export function prose(text) {
  return text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}

export function empty(title, ...words) {
  return h("div.empty", h("h2", title), words.length > 0 && h("p", words));
}

/** Says why a run has none of these `things`. A `note` has said that its folder cannot be read. */
export function nothingOf(things, run, note, advice) {
  if (run.missing_folder) return empty(`No ${things}`, "Its folder, where they would be, is not there.");
  if (run.state === "pending") return empty(`No ${things} yet`, "It is waiting to start.");
  if (run.never_started) return empty(`No ${things}`, "It never started.");
  if (note) return empty(`No ${things} can be shown`);
  if (mayChange(run)) return empty(`No ${things} yet`, ...(advice || []));
  return empty(`No ${things}`, "It ended with none. ", ...(advice || []));
}

export function iconButton(name, label, onclick) {
  return h("button.quiet.square", { type: "button", "aria-label": label, title: label, onclick }, icon(name));
}

export function searchBox(label, attributes) {
  const input = h("input", { type: "search", placeholder: label, "aria-label": label, ...attributes });
  return [h("label.search", icon("search"), input, h("kbd", { "aria-hidden": "true" }, "/")), input];
}

export function table(heads, rows) {
  const cell = (head) => h(head.startsWith(">") ? "th.number" : "th", { scope: "col" }, head.replace(">", ""));
  return h("table", h("thead", h("tr", heads.map(cell))), h("tbody", rows));
}

/** Notices, each under a topic, so that one can be replaced or cleared without the others. */
export class Notices {
  element = h("div.notices", { role: "status" });
  #said = new Map();

  set(topic, text, level = "warning") {
    if (text) this.#said.set(topic, [level, text]);
    else this.#said.delete(topic);
    // Several calls may be waiting for one target, each with its own count of seconds.
    const distinct = new Map([...this.#said.values()].map(([level, text]) => [text.replace(/ \(\d+ s\)/, ""), [text, level]]));
    redraw(this.element, [...distinct.values()], (all) =>
      all.map(([text, level]) => h("p.notice", { "data-level": level }, prose(text))),
    );
  }
}

/** Resolves to the value of the button that was pressed, or to "" for Escape. */
export function dialog(title, body, buttons) {
  const element = h(
    "dialog",
    { "aria-label": title },
    h("h2", title),
    body,
    h("div.buttons", buttons),
  );
  for (const button of buttons) button.addEventListener("click", () => element.close(button.value));
  document.body.append(element);
  element.showModal();
  return new Promise((resolve) =>
    element.addEventListener("close", () => {
      element.remove();
      resolve(element.returnValue);
    }),
  );
}
