// The frame: which page is shown, the token, and whether the server is there.

import { current } from "./address.js";
import { connection, keepToken } from "./api.js";
import { comparePage } from "./compare.js";
import { fill, h } from "./dom.js";
import { showKeys } from "./keys.js";
import { empty, iconButton, prose } from "./parts.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";
import { submitPage } from "./submit.js";
import { sweepPage } from "./sweep.js";
import { switchTheme } from "./theme.js";

const PAGES = new Map([["runs", runsPage], ["run", runPage], ["sweep", sweepPage], ["compare", comparePage], ["new", submitPage]]);
const main = document.querySelector("main");
let shown = null;

/** A page takes `{signal, steps, query}`, and gives its `element`, and `turnTo` if it has tabs. */
function route() {
  if (location.hash.startsWith("#token=")) {
    keepToken(new URLSearchParams(location.hash.slice(1)).get("token"));
    history.replaceState(null, "", "#/");
  }
  const { steps: [name = "runs", ...steps], query } = current();
  const subject = `${name}/${steps[0]}`;
  if (shown?.subject === subject && shown.turnTo) return shown.turnTo(steps, query);
  for (const link of document.querySelectorAll("[data-page]")) {
    link.ariaCurrent = link.dataset.page === (name === "new" ? name : "runs") ? "page" : null;
  }
  show(subject, (signal) => (PAGES.get(name) ?? nowhere)({ signal, steps, query }));
}

function show(subject, page) {
  shown?.lifetime.abort();
  const lifetime = new AbortController();
  shown = { subject, lifetime, ...page(lifetime.signal) };
  fill(main, shown.element);
  scrollTo(0, 0);
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
}

function nowhere() {
  return { element: empty("There is no such page", h("a", { href: "#/" }, "See all runs")) };
}

function tokenPage(wasTried) {
  const input = h("input", { type: "password", id: "token", autofocus: true, required: true, autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    keepToken(input.value.trim());
    hasTriedToken = true;
    route();
  };
  document.title = "Token · Roving";
  const element = h(
    "form.card.token",
    { onsubmit },
    h("h1", "This dashboard needs its token"),
    h("p.muted", prose("Open the URL that `roving dashboard` printed, or paste the token from its end.")),
    h("div.field", h("label", { for: "token" }, "Token"), input, wasTried && h("p.error", "That is not its token.")),
    h("button.primary", "Open"),
  );
  return { element };
}

let hasTriedToken = false;
let lastHeard = null;

function showConnection(isLost) {
  const banner = document.querySelector("#offline");
  if (!isLost) lastHeard = new Date();
  if (document.body.dataset.connection === (isLost ? "lost" : "live")) return;
  document.body.dataset.connection = isLost ? "lost" : "live";
  fill(document.querySelector("#connection"), isLost ? "Not connected" : "Connected");
  const age = lastHeard ? `What you see is from ${lastHeard.toLocaleTimeString()}. ` : "";
  fill(banner, h("strong", "The dashboard's server does not answer. "), `${age}Runs do not need it. Trying again…`);
  banner.hidden = !isLost;
}

connection.addEventListener("lost", () => showConnection(true));
connection.addEventListener("found", () => showConnection(false));
connection.addEventListener("refused", () => show("token", () => tokenPage(hasTriedToken)));
fill(
  document.querySelector("#tools"),
  iconButton("keys", "Keyboard shortcuts", showKeys),
  iconButton("theme", "Switch between light and dark", switchTheme),
);
addEventListener("hashchange", route);
route();
