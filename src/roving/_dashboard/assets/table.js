// A table of runs that can be sorted and shown a page at a time, and the choice of its columns.

import { h, icon, keyed, redraw } from "./dom.js";
import { count, valueText } from "./format.js";
import { explanation, stateBadge } from "./parts.js";

const ROWS_A_PAGE = 100;
export const STATES = ["running", "pending", "waiting", "checking", "unknown", "failed", "stopped", "cancelled", "not started", "pruned", "replaced", "finished", "ended"];
export const byText = new Intl.Collator(undefined, { numeric: true }).compare;

/**
 * A row needs an `id`. A column has an `id`, a `kind` for its cells' class, a `title` and `cell(row)`.
 * With `order(a, b)` it can be sorted by, and `isDescending` says that this puts the highest first.
 */
export class RunTable {
  #head = h("tr");
  #body = h("tbody");
  #foot = h("div.list-foot");
  #firstPage;
  #limit;
  #content;
  #onsort;
  element = h("div.card.flush", { hidden: true }, h("div.scroller", h("table.runs", h("thead", this.#head), this.#body)), this.#foot);
  /** Every row, in the order in which they are shown. */
  rows = [];

  constructor(onsort, firstPage = ROWS_A_PAGE) {
    [this.#onsort, this.#firstPage] = [onsort, firstPage];
    this.toFirstPage();
  }

  /**
   * `sort` is a column's id, after a minus to reverse it. A column's `mark(row)` is what else its cell
   * depends on. `total` says in words how many rows there are, for the foot.
   */
  show(content) {
    this.#content = content;
    const { rows, columns, sort = "", total, whyEmpty } = content;
    const by = columns.find((column) => column.id === sort.replace(/^-/, ""));
    const sign = sort.startsWith("-") ? -1 : 1;
    const lacks = (row) => Boolean(by.lacks?.(row));
    this.rows = by?.order ? rows.toSorted((a, b) => lacks(a) - lacks(b) || sign * by.order(a, b)) : rows;
    const shape = columns.map((column) => [column.id, column.title]);
    const page = this.rows.slice(0, this.#limit);
    redraw(this.#head, [shape, sort, columns.map((column) => column.headMark?.())], () => columns.map((column) => this.#heading(column, sort)));
    keyed(this.#body, page, (row) => row.id, () => h("tr.run")).forEach((element, index) => {
      const row = page[index];
      const cell = (column) => h(`td.${column.kind}-cell`, { "data-title": column.title }, column.cell(row));
      redraw(element, [row, shape, columns.map((column) => column.mark?.(row))], () => columns.map(cell));
    });
    const nothing = !rows.length && whyEmpty?.();
    redraw(this.#foot, [page.length, total, nothing?.textContent], () => nothing || (total && this.#footer(page.length, total)));
    this.element.hidden = false;
  }

  toFirstPage() {
    this.#limit = this.#firstPage;
  }

  #heading(column, sort) {
    const isReversed = { [column.id]: false, [`-${column.id}`]: true }[sort];
    const direction = typeof isReversed === "boolean" && (isReversed === Boolean(column.isDescending) ? "ascending" : "descending");
    const onclick = () => this.#onsort(sort === column.id ? `-${column.id}` : column.id);
    const title = column.order && this.#onsort ? h("button.sort", { onclick, "data-focus": column.id }, column.title) : column.title;
    return h(`th.${column.kind}-cell`, { scope: "col", "aria-sort": direction }, column.head?.() ?? title);
  }

  #footer(shown, all) {
    const onclick = () => {
      this.#limit += 2 * Math.min(this.#limit, ROWS_A_PAGE);
      this.show(this.#content);
    };
    const hasMore = shown < this.rows.length;
    return h("p", hasMore ? `${count(shown)} of ${all}` : all, hasMore && h("button", { onclick, "data-focus": "more" }, "Show more"));
  }
}

export const stateColumn = {
  id: "state",
  kind: "state",
  title: "State",
  order: (a, b) => STATES.indexOf(a.state) - STATES.indexOf(b.state),
  cell(row) {
    const why = explanation(row) || (Object.keys(row.counts ?? {}).length > 1 && countsInWords(row.counts));
    return [stateBadge(row.state), why && h("span.aside", { title: why }, why)];
  },
};

export const countsInWords = (counts) =>
  STATES.filter((state) => counts[state])
    .map((state) => `${count(counts[state])} ${state}`)
    .join(", ");

export const asNumber = (value) => (typeof value === "number" ? value : /^\s*$/.test(value) ? NaN : Number(String(value)));

/** A column of settings, parameters or metrics. Text that is a number is sorted as one. */
export function valueColumn(id, title, valueOf) {
  const order = (a, b) => asNumber(valueOf(a)) - asNumber(valueOf(b)) || byText(valueText(valueOf(a)), valueText(valueOf(b)));
  const cell = (row) => valueOf(row) !== undefined && h("span", { title: valueText(valueOf(row), true) }, valueText(valueOf(row)));
  return { id, kind: "value", title, order, cell, lacks: (row) => valueOf(row) === undefined };
}

/** A button that opens a list of checkboxes. `sections` maps each heading to its `[id, title]` pairs. */
export class ColumnMenu {
  #list = h("div.choices");
  #find = h("input", { type: "search", placeholder: "Find a column", "aria-label": "Find a column", oninput: () => this.#draw() });
  #menu = h("div.menu", { popover: true, role: "group", "aria-label": "Columns", ontoggle: () => this.#onToggle() }, this.#find, this.#list);
  #button = h("button", icon("columns"), "Columns");
  #sections = {};
  #chosen = [];
  #onchange;
  element = h("div.columns", this.#button, this.#menu);

  constructor(onchange) {
    this.#onchange = onchange;
    this.#button.popoverTargetElement = this.#menu;
    this.#menu.addEventListener("beforetoggle", () => {
      const { bottom, left } = this.#button.getBoundingClientRect();
      this.#menu.style.setProperty("--top", `${bottom + 6}px`);
      this.#menu.style.setProperty("--left", `${left}px`);
    });
  }

  show(sections, chosen) {
    [this.#sections, this.#chosen] = [sections, chosen];
    this.#draw();
  }

  #onToggle() {
    this.#find.value = "";
    this.#draw();
  }

  #draw() {
    const text = this.#find.value.toLowerCase();
    const found = Object.entries(this.#sections)
      .map(([heading, choices]) => [heading, choices.filter(([, title]) => title.toLowerCase().includes(text))])
      .filter(([, choices]) => choices.length);
    const choice = ([id, title]) => {
      const onchange = (event) => this.#onchange(event.target.checked ? [...this.#chosen, id] : this.#chosen.filter((each) => each !== id));
      return h("label.inline", h("input", { type: "checkbox", checked: this.#chosen.includes(id), "data-focus": id, onchange }), h("span", title));
    };
    redraw(this.#list, [found, this.#chosen], () =>
      found.length ? found.map(([heading, choices]) => [h("h2", heading), choices.map(choice)]) : h("p.muted", "No column matches."),
    );
  }
}
