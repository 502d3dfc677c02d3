// Searching a log from its end, a step at a time, and saying how much has been searched.

import { fill, h, redraw } from "./dom.js";
import { bytes, plural } from "./format.js";
import { marked } from "./log-view.js";
import { unlessReported } from "./refreshing.js";

const MATCHES_A_GO = 200;

export class LogSearch {
  #status = h("p", { role: "status" });
  #action = h("span");
  #matches = h("ol");
  #search = null;
  #ask;
  #goTo;

  constructor(ask, goTo) {
    [this.#ask, this.#goTo] = [ask, goTo];
    this.element = h("section.card.flush.matches", { hidden: true, "aria-label": "Matches" }, h("header", this.#status, this.#action), this.#matches);
  }

  start(text) {
    this.#search = text ? { text, before: null, size: 0, found: 0 } : null;
    this.element.hidden = !text;
    fill(this.#matches);
    if (text) this.#goOn(this.#search);
  }

  async #goOn(search) {
    const enough = search.found + MATCHES_A_GO;
    Object.assign(search, { isGoing: true, isPaused: false });
    try {
      while (!search.isPaused && search.before !== 0 && search.found < enough) {
        this.#show(search);
        const step = await this.#ask({ text: search.text, before: search.before });
        if (search !== this.#search) return;
        Object.assign(search, { before: step.start, size: search.size || step.size, found: search.found + step.matches.length });
        this.#matches.append(...step.matches.map((match) => this.#item(match, search.text)));
      }
    } catch (error) {
      unlessReported(error);
    }
    search.isGoing = false;
    if (search === this.#search) this.#show(search);
  }

  #item([offset, line], text) {
    const onclick = (event) => {
      this.#matches.querySelector("[aria-current]")?.removeAttribute("aria-current");
      event.currentTarget.ariaCurrent = "true";
      this.#goTo(offset);
    };
    return h("li", h("button", { onclick }, marked(line, text)));
  }

  #show(search) {
    const { before, size, found, isGoing } = search;
    const lines = h("b", plural(found, "matching line"));
    const part = ` in the last ${bytes(size - before)} of ${bytes(size)}. ${isGoing ? "Searching…" : "The rest has not been searched."}`;
    if (before == null) fill(this.#status, isGoing ? "Searching…" : "Nothing has been searched.");
    else fill(this.#status, lines, before ? part : ` in all ${bytes(size)}${found > 1 ? ", newest first" : ""}.`);
    redraw(this.#action, [isGoing, before === 0], () => before !== 0 && h("button", { onclick: () => this.#toggle(), "data-focus": "action" }, isGoing ? "Pause" : "Search on"));
  }

  #toggle() {
    if (this.#search.isGoing) this.#search.isPaused = true;
    else this.#goOn(this.#search);
  }
}
