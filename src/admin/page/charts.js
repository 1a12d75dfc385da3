// The charts of traffic and latency. The plot stretches to its box; the labels around it are HTML.

/** @import { History } from "./api.js" */
import { CLASSES } from "./api.js";
import { h } from "./dom.js";
import { compact, exact, span } from "./format.js";

const HEIGHT = 100;
const ZOOMS_IN_MINUTES = [2, 4, 6];

/**
 * Leaves out an empty beginning, as after a start.
 *
 * @param {History} history
 * @returns {History}
 */
export function zoomed(history) {
  const { calls, p50_ms, p99_ms, step_seconds } = history;
  const holdsAll = (/** @type {number} */ steps) =>
    CLASSES.every((name) => sum(calls[name].slice(0, -steps)) === 0);
  const steps = ZOOMS_IN_MINUTES.map((minutes) => (60 * minutes) / step_seconds).find(holdsAll);
  if (steps === undefined) return history;
  const latest = { ...calls };
  for (const name of CLASSES) latest[name] = calls[name].slice(-steps);
  return {
    step_seconds,
    calls: latest,
    p50_ms: p50_ms.slice(-steps),
    p99_ms: p99_ms.slice(-steps),
  };
}

/** @param {History} history */
export function trafficChart({ calls, step_seconds }) {
  const totals = calls.success.map((_, step) => sum(CLASSES.map((name) => calls[name][step] ?? 0)));
  const top = roundUp(Math.max(...totals, 1) / step_seconds);
  const stacked = totals.map(() => 0);
  const bars = CLASSES.map((name) => {
    const boxes = calls[name].map((count, step) => {
      if (count === 0) return "";
      // One failure among thousands of successes still shows.
      const height = Math.max((HEIGHT * count) / step_seconds / top, 1.5);
      stacked[step] = (stacked[step] ?? 0) + height;
      return `M${step + 0.1} ${HEIGHT - stacked[step]}h.8v${height}h-.8z`;
    });
    return h("path", { class: "bars", "data-tone": name, d: boxes.join("") });
  });
  /** @param {(counts: number[]) => number} of */
  const seen = (of) =>
    CLASSES.filter((name) => of(calls[name]) > 0).map((name) => ({ name, n: of(calls[name]) }));
  return chart({
    title: "Calls a second",
    legend: seen(sum).map(({ name, n }) => ({ tone: name, text: `${name} ${compact(n)}` })),
    ticks: [top, top / 2, 0].map(compact),
    marks: bars,
    stepSeconds: step_seconds,
    tips: totals.map((_, step) =>
      seen((counts) => counts[step] ?? 0)
        .map(({ name, n }) => `${exact(n)} ${name}`)
        .join(", "),
    ),
  });
}

/** @param {History} history */
export function latencyChart({ p50_ms, p99_ms, step_seconds }) {
  const top = roundUp(Math.max(...p99_ms.map((ms) => ms ?? 0), 1));
  const lines = Object.entries({ p99: p99_ms, p50: p50_ms }).map(([tone, values]) => {
    const points = values.map((ms, step) => {
      if (ms === null) return "";
      const point = `${step + 0.5} ${HEIGHT * (1 - ms / top)}`;
      // A line of no length is drawn as a dot, so that a lone call shows.
      return typeof values[step - 1] === "number" ? `L${point}` : `M${point}h0`;
    });
    return h("path", { class: "line", "data-tone": tone, d: points.join("") });
  });
  return chart({
    title: "Latency",
    legend: ["p50", "p99"].map((tone) => ({ tone, text: tone })),
    ticks: [span(top), span(top / 2), "0"],
    marks: lines,
    stepSeconds: step_seconds,
    tips: p99_ms.map((ms, step) =>
      ms === null ? "" : `p50 ${span(p50_ms[step] ?? null)}, p99 ${span(ms)}`,
    ),
  });
}

/**
 * @param {object} parts
 * @param {string} parts.title
 * @param {{ tone: string, text: string }[]} parts.legend
 * @param {string[]} parts.ticks From the top down.
 * @param {Node[]} parts.marks
 * @param {number} parts.stepSeconds
 * @param {string[]} parts.tips One for each step, the newest last.
 */
function chart({ title, legend, ticks, marks, stepSeconds, tips }) {
  const steps = tips.length;
  /** @param {number} count */
  const ago = (count) => (count === 0 ? "now" : `${span(1000 * stepSeconds * count)} ago`);
  const grid = [0, HEIGHT / 2, HEIGHT].map((y) => `M0 ${y}H${steps}`).join("");
  const columns = tips.map((tip, x) =>
    h(
      "rect",
      { class: "column", x, width: 1, height: HEIGHT },
      h("title", {}, `${ago(steps - 1 - x)}: ${tip || "no calls"}`),
    ),
  );
  const label = `${title}. Latest: ${tips.findLast((tip) => tip) ?? "no calls"}.`;
  const plot = h(
    "svg",
    {
      viewBox: `0 0 ${steps} ${HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": label,
    },
    h("path", { class: "grid", d: grid }),
    ...marks,
    h("g", {}, ...columns),
  );
  /** @param {string} text */
  const mark = (text) => h("span", {}, text);
  const keys = legend.map(({ tone, text }) => h("span", { class: "key", "data-tone": tone }, text));
  return h(
    "figure",
    { class: "card chart" },
    h("figcaption", {}, h("h3", {}, title), ...keys),
    h("div", { class: "y", "aria-hidden": true }, ...ticks.map(mark)),
    plot,
    h("div", { class: "x", "aria-hidden": true }, ...[steps, steps / 2, 0].map(ago).map(mark)),
  );
}

/** @param {number[]} numbers */
export function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}

/**
 * To a round number whose half is round too.
 *
 * @param {number} number
 */
function roundUp(number) {
  const unit = 10 ** Math.floor(Math.log10(number));
  return unit * ([1, 2, 3, 4, 5, 6, 8].find((digit) => digit * unit >= number) ?? 10);
}
