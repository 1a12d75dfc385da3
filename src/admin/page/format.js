// Numbers and times as a person reads them.

const NONE = "–";
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const SHARE = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 2 });
/** @type {[string, number][]} */
const UNITS = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["min", 60_000],
  ["s", 1000],
];

/** @param {?number} number */
export function compact(number) {
  return number === null ? NONE : COMPACT.format(number);
}

/** @param {number} number */
export function exact(number) {
  return number.toLocaleString("en");
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${exact(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * @param {number} some
 * @param {number} all
 */
export function percent(some, all) {
  return all === 0 ? NONE : SHARE.format(some / all);
}

/** @param {?number} ms */
export function span(ms) {
  if (ms === null) return NONE;
  const [unit, size] = UNITS.find(([, size]) => ms >= size) ?? ["ms", 1];
  const amount = ms / size;
  return `${Number(amount.toPrecision(3))} ${unit}`;
}

/**
 * In the reader's time zone, with the date unless it is today.
 *
 * @param {string | number} time
 */
export function clock(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? undefined : "medium";
  return date.toLocaleString(undefined, { dateStyle: day, timeStyle: "medium", hourCycle: "h23" });
}

/** @param {string} name */
export function words(name) {
  return name.replaceAll("_", " ");
}
