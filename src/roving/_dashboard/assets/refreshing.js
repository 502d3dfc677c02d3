// Keeping part of a page up to date, and saying so when it is not.

import { call, Lost } from "./api.js";

const SECONDS_AFTER_A_FAILURE = 2;

/** `ask` for a page: it ends with `signal`, and reports its wait or failure under `topic`. */
export function asker({ signal, notices, topic = "call", about = "" }) {
  return async (path, query) => {
    try {
      const onWait = (words) => notices.set(topic, about + words, "info");
      const content = await call(path, { query, signal, onWait });
      notices.set(topic, "");
      return content;
    } catch (error) {
      const isSaidElsewhere = error instanceof Lost || signal.aborted;
      notices.set(topic, isSaidElsewhere ? "" : about + error.message, "error");
      throw Object.assign(error, { isReported: true });
    }
  };
}

/** A failure that `asker` has shown needs no more. Any other is a fault in the page. */
export function unlessReported(error) {
  if (!error.isReported && error.name !== "AbortError") reportError(error);
}

/**
 * Calls `step` now, and again as many seconds after as it returns, while the tab is visible.
 * Returns a function that cuts the pause short.
 */
export function keepFresh(signal, step) {
  let wake = () => {};
  let isWanted = false;
  const refresh = () => {
    isWanted = true;
    wake();
  };
  document.addEventListener("visibilitychange", () => document.hidden || refresh(), { signal });
  signal.addEventListener("abort", refresh);
  (async () => {
    while (!signal.aborted) {
      isWanted = false;
      const seconds = await step().catch((error) => unlessReported(error) ?? SECONDS_AFTER_A_FAILURE);
      if (isWanted) continue;
      await new Promise((resolve) => {
        wake = resolve;
        setTimeout(() => document.hidden || resolve(), seconds * 1000);
      });
    }
  })();
  return refresh;
}
