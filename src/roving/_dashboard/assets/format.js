// Numbers and times, as people read them.

const formatter = (options) => new Intl.NumberFormat("en", options).format;
const significant = formatter({ maximumSignificantDigits: 4 });
const short = formatter({ notation: "compact", maximumSignificantDigits: 4 });
const precise = formatter({ maximumSignificantDigits: 10 });

export const count = formatter({ maximumFractionDigits: 0 });
export const percent = (share) => `${Math.floor(share * 100 + 1e-9)}%`;
export const plural = (number, noun, nouns = `${noun}s`) => `${count(number)} ${number === 1 ? noun : nouns}`;

const isExtreme = (value) => value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e12);
const exponential = (value) => Number(value.toPrecision(3)).toExponential().replace("+", "");

export function number(value) {
  if (value == null) return "no value";
  if (isExtreme(value)) return exponential(value);
  return Math.abs(value) >= 1000 ? count(value) : significant(value);
}

/** An axis's labels: short, unless two would then read the same. */
export function ticks(values) {
  const brief = (value) => (isExtreme(value) ? exponential(value) : Math.abs(value) >= 1e4 ? short(value) : significant(value));
  const labels = values.map((value) => (value == null ? null : brief(value)));
  const given = labels.filter(Boolean);
  return new Set(given).size === given.length ? labels : values.map((value) => (value == null ? null : precise(value)));
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(size || 1) / 3));
  const scaled = size / 1000 ** power;
  return `${scaled.toFixed(power && scaled < 10 ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function ago(time) {
  const seconds = Date.now() / 1000 - time;
  for (const [unit, length] of [["d", 86400], ["h", 3600]]) {
    if (seconds >= 2 * length) return `${Math.floor(seconds / length)} ${unit} ago`;
  }
  return seconds < 60 ? "just now" : `${Math.floor(seconds / 60)} min ago`;
}

const calendar = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const moment = (time) => (Math.abs(time) < 1e12 ? calendar.format(time * 1000) : String(time));

const sixDigits = formatter({ maximumSignificantDigits: 6 });

/** A setting or a metric, in as many digits as a sweep's table has in the terminal, or else `whole`. */
export function valueText(value, whole = false) {
  if (Array.isArray(value)) return value.map((each) => valueText(each, whole)).join(",") || "none";
  if (typeof value !== "number") return typeof value === "string" ? value : value == null ? "none" : JSON.stringify(value);
  if (whole) return String(value);
  if (Number.isSafeInteger(value)) return count(value);
  return Math.abs(value) < 1e-4 || Math.abs(value) >= 1e12 ? Number(value.toPrecision(6)).toExponential().replace("+", "") : sixDigits(value);
}
