// Writes that may or may not have happened: read one, and record what you found.

/** @import { Status, Unknown } from "./api.js" */
/** @import { Place } from "./dom.js" */
import { get, post } from "./api.js";
import { action, ask } from "./dialogs.js";
import { h, linkTo, nothing, pick, show, table } from "./dom.js";
import { cause, readExchange } from "./exchange.js";
import { clock } from "./format.js";
import { pageQuery, pager } from "./pager.js";

const VERDICTS = {
  happened: {
    label: "It happened",
    question: "Did you find it at the provider?",
    effect: "Its repeats stay refused.",
    toLetter: "Its dead letter counts as delivered.",
  },
  did_not_happen: {
    label: "It did not",
    question: "Are you sure that the provider did not act?",
    effect: "Its next repeat is sent. If the provider did act, that does it twice.",
    toLetter: "Its dead letter can then be replayed.",
  },
  dismissed: {
    label: "Dismiss",
    question: "Take it off the list unchecked?",
    effect: "Its repeats stay refused.",
    toLetter: "Its dead letter is deleted.",
  },
};

/**
 * @param {Status} _status
 * @param {Place} place
 */
export async function loadUnknown(_status, place) {
  const query = { ...pick(place, ["upstream"]), ...pageQuery(place) };
  /** @type {{ outcomes: Unknown[], total: number, next: ?string }} */
  const { outcomes, total, next } = await get("unknown", query);
  const rows = outcomes.map((entry) => [
    clock(entry.at),
    `${entry.upstream} / ${entry.route}`,
    cause(entry.cause ?? "damaged"),
    h("a", { href: linkTo({ id: entry.id }) }, h("code", {}, entry.correlation_id ?? entry.id)),
    entry.key && h("code", {}, entry.key),
    unknownActions(entry.id, entry.kept_in === "dead_letter"),
  ]);
  const headings = ["Time", "Route", "Cause", "Correlation id", "Key", "#Actions"];
  const ids = outcomes.map((entry) => entry.id);
  const isInMemory = outcomes.some((entry) => entry.kept_in === "memory");
  return () =>
    show(
      "unknown-list",
      total === 0 && nothing("No unknown outcomes."),
      total > 0 && h("p", {}, "Read what was sent, look for it at the provider, and say which."),
      isInMemory && nothing("Some are only in memory. Set store.path to keep them over a restart."),
      rows.length > 0 && table(headings, rows, ids),
      pager(place, rows.length, total, next),
    );
}

/**
 * @param {string} id
 * @param {boolean} isLetter
 */
export function unknownActions(id, isLetter) {
  const buttons = Object.entries(VERDICTS).map(([verdict, { label, question, effect, toLetter }]) =>
    action(label, async () => {
      if (!(await ask(question, label, h("p", {}, effect, " ", isLetter && toLetter)))) return;
      /** @type {{ resolved: number }} */
      const { resolved } = await post("unknown/resolve", { ids: [id], verdict });
      if (resolved === 0) throw new Error("It was no longer on the list, so nothing changed.");
      return "Recorded.";
    }),
  );
  const read = action("Read", () => readExchange(`Unknown outcome ${id}`, `unknown/${id}`));
  return h("div", { class: "actions" }, read, ...buttons);
}
