// Searching a log from its end, a step at a time, and then whatever is added to it.

import { fill, h, redraw } from "./dom.js";
import { bytes, plural } from "./format.js";
import { marked } from "./log-view.js";
import { unlessReported } from "./refreshing.js";

const MATCHES_A_GO = 200;
const MOST_NEW_MATCHES = 1000;

export class LogSearch {
  #status = h("p", { role: "status" });
  #action = h("span");
  /** The matches that came after the search began, a count of those left out, and the others. */
  #newer = h("ol");
  #gap = h("p.gap.muted");
  #older = h("ol");
  #matches = h("div.found-lines", this.#newer, this.#gap, this.#older);
  #search = null;
  #ask;
  #goTo;

  constructor(ask, goTo) {
    [this.#ask, this.#goTo] = [ask, goTo];
    this.element = h("section.card.flush.matches", { hidden: true, "aria-label": "Matches" }, h("header", this.#status, this.#action), this.#matches);
  }

  start(text) {
    this.#search = text ? { text, before: null, next: null, size: 0, found: 0, unlisted: 0 } : null;
    this.element.hidden = !text;
    for (const part of this.#matches.children) fill(part);
    if (text) this.#goOn(this.#search);
  }

  /** Searches what the log has gained, now that it has this size. */
  async catchUp(size) {
    const search = this.#search;
    if (search?.next == null || search.isCatchingUp || size === search.size) return;
    search.isCatchingUp = true;
    try {
      let step;
      do {
        step = await this.#ask({ text: search.text, after: search.next });
        if (search !== this.#search) return;
        if (step.size < search.size) return this.start(search.text); // It was written anew.
        this.#addNewer(search, step);
        this.#show(search);
      } while (step.end < step.size);
    } catch (error) {
      unlessReported(error);
    }
    search.isCatchingUp = false;
  }

  #addNewer(search, step) {
    // A line that was unfinished has now been searched again.
    const newest = this.#newer.firstChild ?? this.#older.firstChild;
    if (newest?.offset >= search.next) {
      newest.remove();
      search.found -= 1;
    }
    // The list is to have one gap at most.
    const room = step.count > step.matches.length ? step.matches.length : MOST_NEW_MATCHES;
    this.#newer.prepend(...step.matches.map((match) => this.#item(match, search.text)));
    const spare = [...this.#newer.children].slice(room);
    for (const item of spare) item.remove();
    search.unlisted += step.count - step.matches.length + spare.length;
    fill(this.#gap, search.unlisted > 0 && `${plural(search.unlisted, "more line")} here. Search again to list them.`);
    Object.assign(search, { next: step.next, size: step.end, found: search.found + step.count });
  }

  async #goOn(search) {
    const enough = search.found + MATCHES_A_GO;
    Object.assign(search, { isGoing: true, isPaused: false });
    try {
      while (!search.isPaused && search.before !== 0 && search.found < enough) {
        this.#show(search);
        const step = await this.#ask({ text: search.text, before: search.before });
        if (search !== this.#search) return;
        if (search.next == null) Object.assign(search, { next: step.next, size: step.size });
        Object.assign(search, { before: step.start, found: search.found + step.matches.length });
        this.#older.append(...step.matches.map((match) => this.#item(match, search.text)));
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
    return Object.assign(h("li", h("button", { onclick }, marked(line, text))), { offset });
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
