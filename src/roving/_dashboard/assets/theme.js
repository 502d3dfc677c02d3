// Light or dark: the system's, until the user chooses.

const KEY = "roving-theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const systems = () => (systemIsDark.matches ? "dark" : "light");

function apply() {
  document.documentElement.dataset.theme = localStorage.getItem(KEY) ?? systems();
  document.dispatchEvent(new Event("themechange"));
}

export function switchTheme() {
  const wanted = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  if (wanted === systems()) localStorage.removeItem(KEY);
  else localStorage.setItem(KEY, wanted);
  apply();
}

/** A custom property's colour as a canvas needs it, with `light-dark()` worked out. */
export function colourOf(name) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(${name})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

systemIsDark.addEventListener("change", apply);
apply();
