// Numbers and durations as text.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const UNITS = [["d", 86400000], ["h", 3600000], ["m", 60000], ["s", 1000], ["ms", 1]];

export const sum = (numbers) => numbers.reduce((total, n) => total + n, 0);
export const count = (n) => whole.format(n);
export const compact = (n) => short.format(n);
export const rate = (n) => (n > 0 && n < 10 ? n.toFixed(n < 0.1 ? 2 : 1) : count(n));
export const size = (bytes) => (bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(1)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);

export function percent(part, all) {
  if (all === 0) return "–";
  const share = (100 * part) / all;
  if (share > 0 && share < 0.1) return "<0.1%";
  return share > 99.9 && share < 100 ? ">99.9%" : `${share.toFixed(1)}%`;
}

/** In its two largest units. */
export function duration(seconds) {
  let rest = Math.round(seconds * 1000);
  const parts = [];
  for (const [unit, millis] of UNITS) {
    if (rest >= millis) parts.push(`${Math.floor(rest / millis)}${unit}`);
    rest %= millis;
  }
  return parts.slice(0, 2).join(" ") || "0s";
}
