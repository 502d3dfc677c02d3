// The figures under a run's name: its result, and which of its trainings is shown.

import { fill, h, redraw } from "./dom.js";

/** `onChoose` gets the number of a training, or 0 for the script's own metrics. */
export function drawFigures(element, { result, figures, training, trainings, has_own_metrics }, onChoose) {
  const [numbers, detail, choice] = element.children;
  fill(detail, result?.detail);
  redraw(numbers, [result, figures], () => [
    result && figure(result.label, [result.text, result.error && h("span.muted", ` ± ${result.error}`)]),
    figures.map(([label, text]) => figure(label, text)),
  ]);
  const names = trainings.map(({ name }, index) => [index + 1, name]);
  if (has_own_metrics) names.push([0, "The script's own metrics"]);
  redraw(choice, [names, training], () => {
    if (names.length < 2) return names.length > 0 && h("p.muted", "From its training ", h("b", names[0][1]));
    const options = names.map(([value, name]) => h("option", { value, selected: value === training }, name));
    const onchange = (event) => onChoose(event.target.value);
    return h("label.inline", "Training", h("select", { onchange, "data-focus": "training" }, options));
  });
  element.hidden = !numbers.childElementCount && !names.length;
}

export const figuresCard = () => h("section.card.figures", { hidden: true, "aria-label": "Summary" }, h("dl"), h("p.hint"), h("div"));

function figure(label, value) {
  return h("div", h("dt", label), h("dd.value", value));
}
