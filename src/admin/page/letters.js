// Dead letters: filter, read, replay and delete.

/** @import { Batch, Status, Summary } from "./api.js" */
/** @import { Place } from "./dom.js" */
import { get, post } from "./api.js";
import { action, ask } from "./dialogs.js";
import { fieldsOf, h, linkTo, nothing, pick, show, table, tag } from "./dom.js";
import { readExchange } from "./exchange.js";
import { clock, counted, exact, words } from "./format.js";
import { pageQuery, pager } from "./pager.js";

/**
 * @typedef {{ letters: Summary[], total: ?number, next: ?string }} Page
 *
 * @typedef {object} Selection
 * @property {{ ids: string[] } | { filter: Place }} order
 * @property {string} description
 * @property {boolean} areUnknown
 */

export const REASONS = ["refused", "exhausted", "expired", "outcome_unknown", "did_not_happen"];
const FILTERS = ["upstream", "route", "rule", "class", "reason", "since"];
const NONE = "No dead letter matches, so nothing changed.";

/** @param {Place} place */
function filterOf(place) {
  const filter = pick(place, FILTERS);
  if (filter.since) filter.since = new Date(filter.since).toISOString();
  return filter;
}

/**
 * @param {Place} filter
 * @returns {Promise<Page>}
 */
function newest(filter) {
  return get("dlq", { ...filter, limit: "1" });
}

/**
 * @param {Status} _status
 * @param {Place} place
 */
export async function loadLetters(_status, place) {
  const filter = filterOf(place);
  /** @type {Page} */
  const page = await get("dlq", { ...filter, ...pageQuery(place) });
  const { letters, next } = page;
  const total = page.total ?? (await newest(filter)).total ?? 0;
  const bulk = h(
    "div",
    { class: "heading" },
    h("p", {}, counted(total, "dead letter")),
    h(
      "div",
      { class: "actions" },
      action("Replay all", async () => replay(await allThatMatch())),
      action("Delete all", async () => remove(await allThatMatch())),
    ),
  );
  const isFiltered = Object.keys(filter).length > 0;
  return () =>
    show(
      "letter-list",
      total > 0 ? bulk : nothing(isFiltered ? "No dead letter matches." : "No dead letters."),
      letters.length > 0 && list(letters),
      pager(place, letters.length, total, next),
    );
}

/**
 * By the filter as it is typed, whether or not it has been applied.
 *
 * @returns {Promise<Selection>}
 */
async function allThatMatch() {
  const fields = pick(fieldsOf("letter-filter"), FILTERS);
  location.assign(linkTo({ view: "letters", ...fields }));
  const filter = filterOf(fields);
  const [letter] = (await newest(filter)).letters;
  if (letter === undefined) throw new Error(NONE);
  // What dies while the question is on the screen is not part of the answer.
  const until = new Date(Date.parse(letter.died_at) + 1).toISOString();
  const terms = Object.entries(fields).map(([name, value]) => `${name} ${value}`);
  return {
    order: { filter: { ...filter, until } },
    description: terms.length > 0 ? `Filter: ${terms.join(", ")}.` : "No filter is set.",
    areUnknown: filter.reason === "outcome_unknown",
  };
}

/** @param {Summary[]} letters */
function list(letters) {
  const rows = letters.map(({ id, reason, ...letter }) => [
    clock(letter.died_at),
    `${letter.upstream} / ${letter.route}`,
    reason === "outcome_unknown" ? tag("critical", words(reason)) : words(reason),
    tag(letter.class),
    letter.rule && h("code", {}, letter.rule),
    h("a", { href: linkTo({ id }) }, h("code", {}, id)),
    letterActions(id, reason === "outcome_unknown"),
  ]);
  const ids = letters.map((letter) => letter.id);
  return table(["Died", "Route", "Reason", "Class", "Rule", "Id", "#Actions"], rows, ids);
}

/**
 * @param {string} id
 * @param {boolean} isUnknown
 */
export function letterActions(id, isUnknown) {
  const selection = { order: { ids: [id] }, description: `Id: ${id}.`, areUnknown: isUnknown };
  return h(
    "div",
    { class: "actions" },
    action("Read", () => readExchange(`Dead letter ${id}`, `dlq/${id}`)),
    action("Replay", () => replay(selection)),
    action("Delete", () => remove(selection)),
  );
}

/** @param {Selection} selection */
async function replay({ order, description, areUnknown }) {
  const whole = { ...order, include_unknown: areUnknown };
  const plan = await inBatches("dlq/replay", { ...whole, dry_run: true });
  const left = (/** @type {number} */ count) =>
    count > 0 ? ` Left ${exact(count)} whose outcome is unknown.` : "";
  if (plan.changed === 0) throw new Error(`There is nothing to replay.${left(plan.unknown)}`);
  const effects = [
    description,
    areUnknown
      ? "The provider may already have acted. Unless you have checked there, this can do it twice."
      : "Each is sent again in the background.",
    plan.unknown > 0 && `That leaves out ${exact(plan.unknown)} whose outcome is unknown.`,
  ];
  const question = `Replay ${counted(plan.changed, "dead letter")}?`;
  const verb = areUnknown ? "Replay anyway" : "Replay";
  if (!(await ask(question, verb, ...effects.map((it) => it && h("p", {}, it))))) return;
  const done = await inBatches("dlq/replay", whole);
  return `Queued ${counted(done.changed, "call")} again.${left(done.unknown)}`;
}

/** @param {Selection} selection */
async function remove({ order, description }) {
  /** @type {Batch} */
  const plan = await post("dlq/delete", { ...order, dry_run: true });
  if (plan.changed === 0) throw new Error(NONE);
  const question = `Delete ${counted(plan.total ?? plan.changed, "dead letter")}?`;
  const effects = [description, "This cannot be undone."].map((it) => h("p", {}, it));
  if (!(await ask(question, "Delete", ...effects))) return;
  const done = await inBatches("dlq/delete", order);
  return `Deleted ${counted(done.changed, "dead letter")}.`;
}

/**
 * @param {string} path
 * @param {object} order
 */
async function inBatches(path, order) {
  const done = { changed: 0, unknown: 0 };
  /** @type {?object} */
  let next = null;
  do {
    /** @type {Batch} */
    const batch = await post(path, { ...order, next });
    done.changed += batch.changed;
    done.unknown += batch.unknown;
    next = batch.next;
  } while (next !== null);
  return done;
}
