// A run's logs: choosing one, reading it and searching it.

import { link, remember } from "./address.js";
import { fill, h, icon, redraw } from "./dom.js";
import { LogSearch } from "./log-search.js";
import { LogView } from "./log-view.js";
import { empty, mayChange, nothingOf, prose, searchBox } from "./parts.js";
import { asker, keepFresh } from "./refreshing.js";

const OUTPUT = /^logs\/output-(\d+)\.log$/;
const SECONDS_BETWEEN_LISTINGS = 5;

export function logsTab({ signal, ask, notices, path, query, run }) {
  let chosen = query.get("file");
  const onchange = () => {
    remember({ file: (chosen = choice.value) });
    refresh();
  };
  const choice = h("select", { "aria-label": "Log", onchange });
  const [box, text] = searchBox("Search the whole log", { value: query.get("search"), maxlength: 200, oninput: () => text.value || find() });
  const download = h("a.button.square", { download: true, "aria-label": "Download this log", title: "Download" }, icon("download"));
  const [controls, body] = [h("span.log-controls"), h("div.log-body")];
  const onsubmit = (event) => {
    event.preventDefault();
    find();
  };
  const toolbar = h("div.toolbar", { hidden: true }, choice, h("form.grow", { role: "search", onsubmit }, box), controls, download);
  let open = null;

  function find() {
    remember({ search: text.value });
    open?.view.mark(text.value);
    open?.search.start(text.value);
  }

  function close() {
    open?.lifetime.abort();
    open = null;
    for (const topic of ["log", "search"]) notices.set(topic, "");
  }

  function show(name) {
    close();
    const lifetime = new AbortController();
    const own = { signal: AbortSignal.any([signal, lifetime.signal]), notices };
    const askFor = (what) => (query) => asker({ ...own, topic: what })(`${path}/${what}`, { name, ...query });
    const view = new LogView(askFor("log"), own.signal, run, (size) => search.catchUp(size));
    const search = new LogSearch(askFor("search"), (offset) => view.goTo(offset));
    open = { name, lifetime, view, search };
    fill(controls, view.controls);
    fill(body, view.element, search.element);
    find();
  }

  const refresh = keepFresh(signal, async () => {
    const { files, note } = await ask(`${path}/files`, { below: "logs" });
    notices.set("note", note, "info");
    const latest = files.findLast((file) => OUTPUT.test(file.name)) ?? files[0];
    const file = files.find((each) => each.name === chosen) ?? latest;
    const isElsewhere = file && chosen && file.name !== chosen;
    const lack = `Nothing has been written to ${chosen}${mayChange(run) ? " yet" : ""}`;
    notices.set("chosen", isElsewhere && `${lack}, so this is ${file.name}.`, "info");
    toolbar.hidden = !file;
    if (!file) {
      close();
      fill(body, whyNone(run, note));
      return run.pause;
    }
    redraw(choice, files.map((each) => each.name), (names) => names.map((name) => h("option", { value: name }, label(name, names))));
    choice.value = file.name;
    download.href = file.url;
    if (open?.name !== file.name) show(file.name);
    return isElsewhere ? run.pause : SECONDS_BETWEEN_LISTINGS;
  });
  return h("div.panel", toolbar, body);
}

function label(name, names) {
  const start = name.match(OUTPUT);
  if (start) return names.filter((each) => OUTPUT.test(each)).length > 1 ? `Output of start ${Number(start[1])}` : "Output";
  return name.replace(/^logs\/job-(.*)\.log$/, "Job $1").replace(/^logs\//, "");
}

function whyNone(run, note) {
  if (run.script) {
    return empty("No logs of its own", "Its output is in the log of ", h("a", { href: link(["run", run.script.key, "logs"]) }, run.script.name), ".");
  }
  if (run.target) return nothingOf("logs", run, note);
  return empty("No logs", prose("A script that is started without `roving run` prints only to its terminal."));
}
