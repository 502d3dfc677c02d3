// Shortcuts. Everything they do can also be reached with Tab.

import { h } from "./dom.js";
import { dialog } from "./parts.js";
import { switchTheme } from "./theme.js";

const HELP = [
  [["/"], "Search this page"],
  [["Esc"], "Clear the search, and leave it"],
  [["j", "k"], "Next and previous run"],
  [["Enter"], "Open the run"],
  [["x"], "Select it"],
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
  rows[Math.max(0, rows.indexOf(focusedRow()) + by)]?.querySelector("a").focus();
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
  const tab = document.querySelectorAll(".tabs a")[event.key - 1];
  const arrow = focusedRow() && { ArrowDown: ACTIONS.j, ArrowUp: ACTIONS.k }[event.key];
  const action = tab ? () => tab.click() : (ACTIONS[event.key] ?? arrow);
  if (!action) return;
  event.preventDefault();
  action();
});
