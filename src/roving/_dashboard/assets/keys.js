// Shortcuts. Everything they do can also be reached with Tab.

import { h } from "./dom.js";
import { dialog } from "./parts.js";
import { switchTheme } from "./theme.js";

const HELP = [
  [["/"], "Search this page"],
  [["Esc"], "Clear the search, or else the selection"],
  [["j", "k"], "Next and previous run"],
  [["Enter"], "Open the run"],
  [["x"], "Select it"],
  [["a"], "Select the first runs"],
  [["c"], "Compare the selected runs"],
  [["1", "…", "6"], "A run's tabs"],
  [["←", "→"], "Read the points of a chart"],
  [["r"], "All runs"],
  [["n"], "New run"],
  [["t"], "Light or dark"],
  [["?"], "This list"],
];

export function showKeys() {
  const rows = HELP.map(([keys, meaning]) => [h("dt", keys.map((key) => (key === "…" ? key : h("kbd", key)))), h("dd", meaning)]);
  dialog("Keyboard", h("dl.keys", rows), [h("button", "Close")]);
}

const focusedRow = () => document.activeElement.closest("tr.run");

function move(by) {
  const rows = [...document.querySelectorAll("tr.run")];
  const row = rows[Math.max(0, rows.indexOf(focusedRow()) + by)];
  (row?.querySelector("a") ?? row?.querySelector("input"))?.focus(); // A sweep's group has no link.
}

/** The browser empties a search box on Escape, but tells no one if the box has lost the focus. */
function leave(field) {
  if (field.type === "search" && field.value) {
    field.value = "";
    field.dispatchEvent(new Event("input", { bubbles: true }));
  }
  field.blur();
}

const ACTIONS = {
  "/": () => document.querySelector("input[type=search]")?.focus(),
  j: () => move(1),
  k: () => move(-1),
  x: () => focusedRow()?.querySelector("input").click(),
  a: () => document.querySelector("input.all")?.click(),
  c: () => document.querySelector("button.compare")?.click(),
  r: () => (location.hash = "#/"),
  n: () => (location.hash = "#/new"),
  t: switchTheme,
  "?": showKeys,
};

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog")) return;
  if (event.target.matches("input:not([type=checkbox], [type=range]), textarea, select")) {
    if (event.key === "Escape") leave(event.target);
    return;
  }
  // If a menu is open, Escape is to close that.
  if (event.key === "Escape" && !document.querySelector(":popover-open, details[open]")) document.querySelector("button.clear")?.click();
  const tab = document.querySelectorAll(".tabs a")[event.key - 1];
  const arrow = focusedRow() && { ArrowDown: ACTIONS.j, ArrowUp: ACTIONS.k }[event.key];
  const action = tab ? () => tab.click() : (ACTIONS[event.key] ?? arrow);
  if (!action) return;
  event.preventDefault();
  action();
});
