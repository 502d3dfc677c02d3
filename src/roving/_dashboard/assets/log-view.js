// A window onto a log of any size: a few pages of it, which move as the reader scrolls.

import { fill, h } from "./dom.js";
import { bytes } from "./format.js";
import { mayChange } from "./parts.js";
import { keepFresh, unlessReported } from "./refreshing.js";

const MOST_LINES = 6000;
const MOST_BYTES = 1 << 20;
// A reader who follows wants the end, and not all that a fast writer has added since.
const MOST_BYTES_BEHIND = 256 << 10;
const NEAR_AN_EDGE = 400;

export function marked(line, text) {
  if (!text) return [line];
  const pattern = new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  return line.split(pattern).map((part, index) => (index % 2 ? h("mark", part) : part));
}

export class LogView {
  #lines = h("div.lines", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Log", onscroll: () => this.#onScroll() });
  #status = h("p.log-status");
  #follow = h("input", { type: "checkbox", checked: true, onchange: () => this.#follow.checked && this.#refresh() });
  /** The bytes that are shown, and where the last line begins if it is still growing. */
  #start = 0;
  #end = 0;
  #next = null;
  #size = 0;
  #text = "";
  #scrolledTo = 0;
  #turn = Promise.resolve();
  #isPaging = false;
  #ask;
  #run;
  #refresh;
  #onSize;

  /** `onSize` hears the log's size after each look at it. */
  constructor(ask, signal, run, onSize) {
    [this.#ask, this.#run, this.#onSize] = [ask, run, onSize];
    this.element = h("div.card.flush.log", this.#lines, this.#status);
    this.controls = [h("button", { onclick: () => this.goTo(null) }, "Top"), h("label.inline", this.#follow, "Follow")];
    const size = new ResizeObserver(() => this.#follow.checked && this.#scrollTo(this.#lines.scrollHeight));
    size.observe(this.#lines);
    signal.addEventListener("abort", () => size.disconnect());
    // A question to a silent target may not end for minutes.
    keepFresh(signal, async () => (this.#next == null || this.#showStatus(), 1));
    this.#refresh = keepFresh(signal, () => this.#inTurn(() => this.#catchUp()));
  }

  /** Shows the line that holds this byte, or with null the log's start. */
  goTo(offset) {
    this.#follow.checked = false;
    this.#inTurn(async () => {
      const before = await this.#ask({ before: offset == null ? 0 : offset + 1 });
      const begin = before.lines.at(-1)?.[0] ?? 0;
      const after = await this.#ask({ after: begin });
      this.#replace({ ...after, start: Math.min(before.start, begin), lines: [...before.lines.slice(0, -1), ...after.lines] });
      const line = offset != null && [...this.#lines.children].find((each) => each.offset === begin);
      if (line) line.classList.add("found");
      this.#scrollTo(line ? line.offsetTop - this.#lines.clientHeight / 3 : 0);
    }).catch(unlessReported);
  }

  mark(text) {
    this.#text = text;
    for (const line of this.#lines.children) fill(line, marked(line.textContent, text));
  }

  /** One change at a time, since each goes on from where the last one left the window. */
  #inTurn(change) {
    const done = this.#turn.then(change).finally(() => this.#showStatus());
    this.#turn = done.catch(() => {});
    return done;
  }

  async #catchUp() {
    const page = this.#next != null && (await this.#ask({ after: this.#next }));
    const wasCutShort = page && page.size < this.#end;
    if (!page || wasCutShort || (this.#follow.checked && page.size - page.end > MOST_BYTES_BEHIND)) {
      this.#replace(await this.#ask({}));
    } else if (this.#follow.checked || this.#isNearBottom()) {
      this.#append(page);
    } else {
      this.#size = page.size;
    }
    this.#onSize(this.#size);
    if (this.#follow.checked) this.#scrollTo(this.#lines.scrollHeight);
    // A page of few lines, as under a progress bar, cannot be scrolled to bring the one before.
    const isUnfilled = this.#start > 0 && this.#lines.scrollHeight <= this.#lines.clientHeight;
    if (isUnfilled) await this.#pageBack();
    return isUnfilled || (this.#follow.checked && this.#end < this.#size) ? 0.05 : this.#run.pause;
  }

  #replace(page) {
    fill(this.#lines, this.#made(page));
    [this.#start, this.#end, this.#next, this.#size] = [page.start, page.end, page.next, page.size];
  }

  #append(page) {
    this.#size = page.size;
    if (page.end === this.#end) return;
    if (this.#lines.lastChild?.offset === page.start) this.#lines.lastChild.remove();
    this.#lines.append(...this.#made(page));
    [this.#end, this.#next] = [page.end, page.next];
    this.#keepingPlace(() => {
      while (this.#isOverfull() && this.#start < page.start) {
        this.#lines.firstChild.remove();
        this.#start = this.#lines.firstChild.offset;
      }
    });
  }

  async #pageBack() {
    const page = await this.#ask({ before: this.#start });
    this.#keepingPlace(() => this.#lines.prepend(...this.#made(page)));
    const wasStart = this.#start;
    this.#start = page.start;
    const isScrollable = this.#lines.scrollHeight > this.#lines.clientHeight;
    while (isScrollable && this.#isOverfull() && this.#lines.lastChild.offset > wasStart) {
      this.#end = this.#next = this.#lines.lastChild.offset;
      this.#lines.lastChild.remove();
    }
  }

  #isOverfull() {
    const lines = this.#lines.childElementCount;
    return lines > MOST_LINES || (lines > MOST_LINES / 20 && this.#end - this.#start > MOST_BYTES);
  }

  #made(page) {
    return page.lines.map(([offset, line]) => Object.assign(h("div", marked(line, this.#text)), { offset }));
  }

  #keepingPlace(changeAbove) {
    const fromBottom = this.#lines.scrollHeight - this.#lines.scrollTop;
    changeAbove();
    this.#scrollTo(this.#lines.scrollHeight - fromBottom);
  }

  #scrollTo(top) {
    this.#lines.scrollTop = top;
    this.#scrolledTo = this.#lines.scrollTop;
  }

  #isNearBottom(pixels = NEAR_AN_EDGE) {
    return this.#lines.scrollHeight - this.#lines.scrollTop - this.#lines.clientHeight < pixels;
  }

  #onScroll() {
    if (this.#lines.scrollTop === this.#scrolledTo) return; // It was not the reader.
    this.#scrolledTo = this.#lines.scrollTop;
    this.#follow.checked = this.#isNearBottom(4) && this.#end >= this.#size;
    this.#showStatus();
    if (this.#isPaging) return;
    const wantsEarlier = this.#lines.scrollTop < NEAR_AN_EDGE && this.#start > 0;
    if (!wantsEarlier && !(this.#isNearBottom() && this.#end < this.#size)) return;
    this.#isPaging = true;
    this.#inTurn(async () => (wantsEarlier ? this.#pageBack() : this.#append(await this.#ask({ after: this.#next }))))
      .catch(unlessReported)
      .finally(() => (this.#isPaging = false));
  }

  #showStatus() {
    const [above, below] = [this.#start, this.#size - this.#end];
    const extent = [this.#size ? bytes(this.#size) : "Empty", above > 0 && `${bytes(above)} more above`, below > 0 && `${bytes(below)} more below`];
    const isCutOff = this.#run.state === "unknown" && !this.#run.is_local;
    const following = isCutOff ? "Its target does not answer" : this.#follow.checked ? "Following" : "Not following";
    const activity = mayChange(this.#run) ? following : "The run has ended";
    fill(this.#status, h("span", extent.filter(Boolean).join(" · ")), h("span", activity));
  }
}
