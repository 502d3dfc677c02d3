// A run's videos, checkpoints and other files.

import { link } from "./address.js";
import { fill, h, icon, keyed, redraw } from "./dom.js";
import { bytes, count, moment } from "./format.js";
import { nothingOf, prose, table } from "./parts.js";
import { keepFresh } from "./refreshing.js";

const MOST_SHOWN = 12;
const SECONDS_BETWEEN_ASKS = 4;

export function filesTab({ signal, ask, notices, path, run, training }) {
  const [gallery, hint, tables] = [h("div.gallery"), h("p.muted"), h("div.panel")];
  keepFresh(signal, async () => {
    const { files, note } = await ask(`${path}/files`);
    if (training && !training.is_inside) {
      const theirs = (await ask(`${training.path}/files`)).files;
      files.push(...theirs.map((file) => ({ ...file, name: `${training.name}: ${file.name}` })));
    }
    notices.set("note", note, "info");
    const newestFirst = (...kinds) => files.filter((file) => kinds.includes(file.kind)).sort((a, b) => b.modified - a.modified);
    const shown = newestFirst("video", "image").slice(0, MOST_SHOWN);
    keyed(gallery, shown, (file) => `${file.name} ${file.modified}`, picture);
    const hasPolicy = files.some((file) => file.name === "best.safetensors");
    const film = `roving eval ${run.folder} --video ${run.folder}/best.mp4`;
    fill(hint, hasPolicy && run.is_local && !shown.length && prose(`Videos in its folder play here. To film its best policy: \`${film}\``));
    const others = files.filter((file) => file.kind !== "checkpoint");
    redraw(tables, [files, run.state, note], () => [
      !files.length && nothingOf("files", run, note),
      section(run, "Checkpoints", newestFirst("checkpoint")),
      section(run, "Other files", others),
    ]);
    return SECONDS_BETWEEN_ASKS;
  });
  return h("div.panel", gallery, tables, hint);
}

function picture({ kind, name, url, modified }) {
  const src = `${url}&modified=${modified}`;
  const caption = h("figcaption", name);
  const onerror = () => caption.append(h("span.error", " This browser cannot show it. Download it below."));
  const shown =
    kind === "video"
      ? h("video", { src, controls: true, loop: true, preload: "metadata", "aria-label": name, onerror })
      : h("img", { src, alt: name, loading: "lazy", onerror });
  return h("figure.card.flush", shown, caption);
}

function section(run, title, files) {
  const row = ({ name, size, modified, url }) =>
    h(
      "tr",
      h("td.code", name.startsWith("logs/") ? h("a", { href: link(["run", run.key, "logs"], { file: name }), "data-focus": `read ${name}` }, name) : name),
      h("td.number", bytes(size)),
      h("td.number.muted", moment(modified)),
      h("td.number", h("a.button.quiet.square", { href: url, download: true, "aria-label": `Download ${name}`, title: "Download", "data-focus": name }, icon("download"))),
    );
  const header = h("header", h("h2", title), h("span.muted", count(files.length)));
  return files.length > 0 && h("section.card.flush.files", header, table(["Name", ">Size", ">Modified", ">"], files.map(row)));
}
