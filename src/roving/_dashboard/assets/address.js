// The part of the URL after `#`, which says what is shown. So every view can be linked to.

export function current() {
  const [path, ...query] = location.hash.slice(1).split("?");
  return { steps: path.split("/").filter(Boolean), query: new URLSearchParams(query.join("?")) };
}

export function link(steps, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#/${steps.join("/")}${given && "?"}${given}`;
}

/** Notes a choice in the URL, without showing the page afresh. */
export function remember(changes) {
  const { steps, query } = current();
  history.replaceState(null, "", link(steps, { ...Object.fromEntries(query), ...changes }));
}
