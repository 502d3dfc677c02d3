// The form that submits a run. The server judges it, and each error goes beside its field.

import { link } from "./address.js";
import { call, Lost } from "./api.js";
import { fill, h, redraw } from "./dom.js";
import { plural } from "./format.js";
import { Notices, prose } from "./parts.js";
import { asker, keepFresh } from "./refreshing.js";

const HAS_GONE = "is no longer a target. Choose another, or put it back in `roving.toml`.";

// These outlive the form: the next run is often much like the last, and an answer can take minutes.
const typed = {};
const outcome = new Notices();
let errors = {};
let isSending = false;
let openForm = null;
/** What Roving warned of as it submitted a run, by the run's key. */
export const warningsOf = new Map();

const tell = (text, level) => outcome.set("outcome", text, level);
addEventListener("hashchange", () => isSending || tell(""));

async function send(body) {
  [isSending, errors] = [true, {}];
  tell("Submitting…", "info");
  try {
    const onWait = (words) => tell(`${words} Building an image can take minutes.`, "info");
    const { key, name, warnings } = await call("runs", { body, onWait });
    warningsOf.set(key, warnings);
    if (key) tell(`${name} was submitted.`, "info");
    else tell(`${name} was submitted, but could not be put in the index. Check ROVING_HOME.`);
    if (key && openForm) location.hash = link(["run", key, "logs"]);
  } catch (error) {
    errors = error.fields ?? {};
    const reasons = Object.entries(errors).map(([field, reason]) => `\n${field}: ${reason}`);
    const advice = openForm && reasons.length ? ` See ${plural(reasons.length, "field")} above.` : reasons.join("");
    const doubt = error instanceof Lost ? " The run may have been submitted: look at the list before you try again." : "";
    tell(error.message + advice + doubt, "error");
  }
  isSending = false;
  openForm?.showErrors();
}

export function submitPage({ signal }) {
  const notices = new Notices();
  const fields = new Map();

  function field(name, label, hint, control = "input", attributes = {}) {
    const oninput = () => {
      typed[name] = input.value;
      delete errors[name];
      showError(name);
    };
    const own = { id: name, name, "aria-describedby": `${name}-error ${name}-hint`, autocomplete: "off", autocapitalize: "off", spellcheck: "false", oninput };
    const input = h(control, { ...own, ...attributes });
    input.value = typed[name] ?? "";
    const error = h("p.error", { id: `${name}-error` });
    fields.set(name, { input, error });
    return h("div.field", h("label", { for: name }, label), input, error, h("p.hint", { id: `${name}-hint` }, prose(hint)));
  }

  function showError(name) {
    const { input, error } = fields.get(name);
    input.ariaInvalid = errors[name] ? "true" : null;
    fill(error, prose(errors[name] ?? ""));
  }

  function showErrors() {
    for (const name of fields.keys()) showError(name);
    form.querySelector("[aria-invalid]")?.focus();
    button.ariaDisabled = isSending ? "true" : null;
  }

  function onsubmit(event) {
    event.preventDefault();
    if (isSending) return;
    typed.target = targets.value; // The next run goes there too, even if the default changes.
    send(Object.fromEntries([...fields].map(([name, { input }]) => [name, input.value])));
    showErrors();
  }

  const button = h("button.primary", "Submit run");
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.requestSubmit();
  const form = h(
    "form.card.submit",
    { onsubmit, onkeydown, novalidate: true },
    field("command", "Command", "It runs in the folder where the dashboard was started, as with `roving run`. No shell reads it.", "textarea.code", { rows: 2, autofocus: true, placeholder: "python train.py --seed 3" }),
    h(
      "div.row",
      field("target", "Target", "A backend, or a target of `roving.toml`.", "select"),
      field("name", "Name", "By default, made from the command. An ended run's name reuses its folder."),
    ),
    h(
      "fieldset",
      h("legend", "Resources", h("span.muted", "Empty ones are left to the target's settings.")),
      h(
        "div.row",
        field("cpu", "CPUs", "", "input", { inputmode: "decimal" }),
        field("gpu", "GPUs", "", "input", { inputmode: "numeric" }),
        field("memory", "Memory", "Such as `4G`; a bare number is MB."),
      ),
      h(
        "div.row",
        field("time", "Time limit", "Such as `90m`; a bare number is seconds."),
        field("replicas", "Replicas", "Copies that start together. Each gets these resources.", "input", { inputmode: "numeric" }),
      ),
    ),
    field("variables", "Variables", "A `KEY=VALUE` on each line, or `KEY` to pass on the dashboard's own. Not for secrets.", "textarea.code", { rows: 2 }),
    outcome.element,
    h("div.buttons", button),
  );

  openForm = { showErrors };
  showErrors();
  signal.addEventListener("abort", () => {
    openForm = null;
    document.querySelector("#submission").append(outcome.element);
  });

  const ask = asker({ signal, notices });
  const targets = fields.get("target").input;

  /** A target that has gone stays chosen, since its run must not start somewhere else unasked. */
  function offer(names, chosen) {
    const gone = names.includes(chosen) ? [] : [chosen];
    redraw(targets, [gone, names], () => [
      gone.map((name) => h("option", { value: name }, `${name} (gone)`)),
      names.map((name) => h("option", { value: name }, name)),
    ]);
    if (targets.value !== chosen) targets.value = chosen;
    if (gone.length) errors.target = `${chosen} ${HAS_GONE}`;
    else if (errors.target?.endsWith(HAS_GONE)) delete errors.target;
    showError("target");
  }

  if (typed.target) offer([typed.target], typed.target);
  keepFresh(signal, async () => {
    const offered = await ask("targets");
    offer(offered.targets, targets.value || offered.default);
    return 5;
  });
  document.title = "New run · Roving";
  return { element: h("div.page.narrow", h("div.heading", h("h1", "New run")), notices.element, form) };
}
