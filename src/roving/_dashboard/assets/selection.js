// The runs that are selected for a comparison. They outlive a page, so that a look at one run, or a
// visit to a sweep, does not undo a selection.

import { link } from "./address.js";
import { MOST_COMPARED } from "./curves.js";
import { h, icon, redraw } from "./dom.js";
import { count } from "./format.js";

/** Each run's key, and that of the row of the list that it belongs to: its sweep's, or its own. */
const selected = new Map();

export function selectOnly(runs) {
  selected.clear();
  for (const run of runs) selected.set(run.key, run.sweep?.key ?? run.key);
}

export function forgetAllBut(listed) {
  for (const [key, owner] of selected) if (!listed.has(owner)) selected.delete(key);
}

/** A table's checkboxes, and the buttons that act on them. A row stands for the runs in its `keys`. */
export class Selection {
  element = h("div.buttons");
  #last = null;

  constructor({ table, onchange, notices, owner }) {
    Object.assign(this, { table, onchange, notices, owner });
  }

  column = {
    id: "pick",
    kind: "pick",
    mark: (row) => this.#has(row),
    cell: (row) => {
      const label = `Select ${row.pickedAs ?? row.name}`;
      const onclick = (event) => this.#pick(row, event.target.checked, event.shiftKey);
      return h("label", h("input", { type: "checkbox", checked: this.#has(row), disabled: !row.keys.length, "aria-label": label, "data-focus": "pick", onclick }));
    },
    headMark: () => [this.#top().map((row) => [row.id, this.#has(row)]), this.table.rows.length],
    head: () => {
      const top = this.#top();
      const checked = top.length > 0 && top.every((row) => this.#has(row));
      const label = top.length < this.#selectable().length ? `Select the first ${top.length}` : "Select all";
      const onclick = () => this.#set(top, !checked);
      return h("label", { title: label }, h("input.all", { type: "checkbox", checked, disabled: !top.length, "aria-label": label, "data-focus": "all", onclick }));
    },
  };

  draw() {
    const { size } = selected;
    const isComparable = size > 0 && size <= MOST_COMPARED;
    const clear = () => {
      selected.clear();
      this.onchange();
    };
    const compare = () => (location.hash = link(["compare"], { runs: [...selected.keys()].join() }));
    redraw(this.element, size, () => [
      size > 0 && h("button.quiet.clear", { onclick: clear, "aria-label": "Clear the selection" }, "Clear"),
      h(`button.compare${isComparable ? ".primary" : ""}`, { onclick: compare, disabled: !isComparable }, icon("curves"), "Compare", size > 0 && h("span.count", count(size))),
    ]);
    this.notices.set("selection", size > MOST_COMPARED && `Up to ${MOST_COMPARED} runs can be compared at once.`, "info");
  }

  #has(row) {
    return row.keys.length > 0 && row.keys.every((key) => selected.has(key));
  }

  #selectable() {
    return this.table.rows.filter((row) => row.keys.length);
  }

  /** As many of the first rows as can be compared. */
  #top() {
    let runs = 0;
    return this.#selectable().filter((row) => (runs += row.keys.length) <= MOST_COMPARED);
  }

  #pick(row, isWanted, isRange) {
    const [from, to] = [this.#last, row.id].map((id) => this.table.rows.findIndex((each) => each.id === id));
    this.#last = row.id;
    this.#set(isRange && from >= 0 ? this.table.rows.slice(Math.min(from, to), Math.max(from, to) + 1) : [row], isWanted);
  }

  #set(rows, isWanted) {
    for (const row of rows) {
      for (const key of row.keys) isWanted ? selected.set(key, this.owner ?? row.id) : selected.delete(key);
    }
    this.onchange();
  }
}
