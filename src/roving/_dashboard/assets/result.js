// A run's result: how it is shown, and how runs are ranked by it.

import { h } from "./dom.js";

/** The number, with what it measures beneath. */
export function resultBlock(result) {
  return (
    result &&
    h(
      "span.result",
      { "data-final": result.is_final, title: result.detail },
      h("span", h("b", result.text), result.error && h("span.muted", ` ± ${result.error}`)),
      h("span.aside", result.label),
    )
  );
}

/** The best first. Results are ranked only against their like, and final ones come before others. */
export function byResult({ result: a }, { result: b }) {
  if (!a || !b) return !a - !b;
  if (a.label !== b.label) return !a.is_final - !b.is_final || a.label.localeCompare(b.label);
  if (a.value == null || b.value == null) return (a.value == null) - (b.value == null);
  return !a.lowest_first - !b.lowest_first || (a.lowest_first ? a.value - b.value : b.value - a.value);
}
