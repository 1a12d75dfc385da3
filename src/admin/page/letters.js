// Dead letters: filter, read, replay and delete.

/** @import { Batch, Letter, Message, Status, Summary } from "./api.js" */
/** @import { Place } from "./dom.js" */
import { get, post } from "./api.js";
import { action, ask, dialog } from "./dialogs.js";
import { h, linkTo, nothing, pick, show, table, tag } from "./dom.js";
import { clock, counted, exact, words } from "./format.js";

/** @typedef {{ ids: string[] } | { filter: Place }} Selection */

export const REASONS = ["refused", "exhausted", "expired", "outcome_unknown"];
/** A browser lays out megabytes of text slowly. */
const LONGEST_BODY = 100_000;

/**
 * @param {Status} _status
 * @param {Place} place
 */
export async function loadLetters(_status, place) {
  const filter = pick(place, ["upstream", "route", "rule", "class", "reason", "since"]);
  if (filter.since) filter.since = new Date(filter.since).toISOString();
  /** @type {{ letters: Summary[], total: ?number, next: ?string }} */
  const { letters, total, next } = await get("dlq", { ...filter, ...pick(place, ["after"]) });
  return () =>
    show(
      "letter-list",
      total ? bulk(total, filter, letters[0]?.died_at) : null,
      letters.length > 0 ? list(letters) : nothing("No dead letters."),
      h(
        "div",
        { class: "heading" },
        place.after && h("a", { href: linkTo({ ...place, after: "" }) }, "Newest"),
        next && h("a", { href: linkTo({ ...place, after: next }) }, "Older"),
      ),
    );
}

/**
 * @param {number} total
 * @param {Place} filter
 * @param {string | undefined} newest
 */
function bulk(total, filter, newest) {
  // What dies while the question is on the screen is not part of the answer.
  const until = new Date(Date.parse(newest ?? "") + 1).toISOString();
  const selection = { filter: { ...filter, until } };
  return h(
    "div",
    { class: "heading" },
    h("p", {}, counted(total, "dead letter")),
    h(
      "div",
      { class: "actions" },
      action("Replay all", () => replay(selection, total, filter.reason === "outcome_unknown")),
      action("Delete all", () => remove(selection, total)),
    ),
  );
}

/** @param {Summary[]} letters */
function list(letters) {
  const rows = letters.map((letter) => [
    clock(letter.died_at),
    h("code", {}, letter.id),
    `${letter.upstream} / ${letter.route}`,
    isUnknown(letter) ? tag("critical", words(letter.reason)) : words(letter.reason),
    tag(letter.class),
    h("code", {}, letter.rule),
    h(
      "div",
      { class: "actions" },
      action("Read", () => read(letter)),
      action("Replay", () => replay({ ids: [letter.id] }, 1, isUnknown(letter))),
      action("Delete", () => remove({ ids: [letter.id] }, 1)),
    ),
  ]);
  const ids = letters.map((letter) => letter.id);
  return table(["Died", "Id", "Route", "Reason", "Class", "Rule", "#Actions"], rows, ids);
}

/** @param {Summary} letter */
function isUnknown(letter) {
  return letter.reason === "outcome_unknown";
}

/** @param {Summary} summary */
async function read(summary) {
  /** @type {Letter} */
  const { request, response, history, correlation_id } = await get(`dlq/${summary.id}`);
  const rounds = history.map((round) => [
    clock(round.at),
    tag(round.class),
    String(round.status ?? round.error ?? ""),
    h("code", {}, round.rule),
    exact(round.attempts),
  ]);
  const body = [
    h("p", {}, "Correlation id ", h("code", {}, correlation_id), ". Credentials are hidden."),
    ...message("Request", `${request.method} ${request.target}`, request),
    ...(response ? message("Last answer", String(response.status), response) : []),
    table(["Round", "Class", "Result", "Rule", "#Attempts"], rounds),
  ];
  await dialog(`Dead letter ${summary.id}`, body, [h("button", { value: "" }, "Close")]);
  return undefined;
}

/**
 * @param {string} title
 * @param {string} firstLine
 * @param {Message} content
 */
function message(title, firstLine, { headers, body }) {
  const head = Object.entries(headers).map(([name, value]) => `${name}: ${value}`);
  const text = [firstLine, ...head, "", body?.slice(0, LONGEST_BODY) ?? "(no body to show)"];
  const isCut = body !== null && body.length > LONGEST_BODY;
  return [
    h("h3", {}, title),
    h("pre", { tabindex: 0 }, text.join("\n").trimEnd()),
    isCut && nothing("The body goes on. seawall dlq show prints all of it."),
  ];
}

/**
 * @param {Selection} selection
 * @param {number} count
 * @param {boolean} areUnknown
 */
async function replay(selection, count, areUnknown) {
  const effect = areUnknown
    ? "The provider may already have acted. Unless you have checked there, this can do it twice."
    : "Each is sent again in the background. Any whose outcome is unknown is left alone.";
  const verb = areUnknown ? "Replay anyway" : "Replay";
  if (!(await ask(`Replay ${naming(selection, count)}?`, verb, h("p", {}, effect)))) return;
  const done = await inBatches("dlq/replay", { ...selection, include_unknown: areUnknown });
  const left = done.unknown > 0 ? ` Left ${exact(done.unknown)} whose outcome is unknown.` : "";
  return `Queued ${counted(done.changed, "call")} again.${left}`;
}

/**
 * @param {Selection} selection
 * @param {number} count
 */
async function remove(selection, count) {
  const effect = h("p", {}, "This cannot be undone.");
  if (!(await ask(`Delete ${naming(selection, count)}?`, "Delete", effect))) return;
  const done = await inBatches("dlq/delete", selection);
  return `Deleted ${counted(done.changed, "dead letter")}.`;
}

/**
 * @param {Selection} selection
 * @param {number} count
 */
function naming(selection, count) {
  return "ids" in selection ? `dead letter ${selection.ids[0]}` : counted(count, "dead letter");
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
