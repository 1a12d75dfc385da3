// Shows a stored call: its ids, what was sent, what came back, and its rounds.

/** @import { Letter, Message, Round } from "./api.js" */
import { get } from "./api.js";
import { dialog } from "./dialogs.js";
import { h, nothing, table, tag } from "./dom.js";
import { clock, exact, words } from "./format.js";

/** A browser lays out megabytes of text slowly. */
const LONGEST_BODY = 100_000;

/** @type {Record<string, string>} */
const CAUSES = {
  held: "held: the provider is refusing this account",
  switched_off: "held: an operator had switched the upstream off",
  circuit_open: "held: the breaker was open",
  rate_limited: "held: the rate limit was spent",
  overloaded: "held: too many calls were waiting",
  outcome_unknown: "no answer",
  interrupted: "seawall stopped during the send",
};

/**
 * @param {string} title
 * @param {string} path
 */
export async function readExchange(title, path) {
  /** @type {Letter} */
  const { request, response, history, correlation_id, key, sent_to, queued_at } = await get(path);
  const facts = Object.entries({
    Arrived: clock(queued_at),
    "Sent to": sent_to,
    "Correlation id": correlation_id,
    "Idempotency key": key,
    "Provider's request id": history.findLast((round) => round.request_id)?.request_id,
  });
  const body = [
    pairs(facts),
    ...(request.form ? [h("h3", {}, "Form"), pairs(request.form)] : []),
    ...message("Request", `${request.method} ${request.host ?? ""}${request.target}`, request),
    ...(response ? message("Last answer", String(response.status), response) : []),
    roundTable(history),
    nothing("Credentials are hidden."),
  ];
  await dialog(title, body, [h("button", { value: "" }, "Close")]);
  return undefined;
}

/** @param {[string, string | null | undefined][]} entries */
function pairs(entries) {
  const known = entries.filter(([, value]) => typeof value === "string");
  const pair = (/** @type {(typeof entries)[0]} */ [name, value]) => [
    h("dt", {}, name),
    h("dd", {}, value?.slice(0, LONGEST_BODY)),
  ];
  return h("dl", { class: "pairs" }, ...known.flatMap(pair));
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

/** @param {string} code */
export function cause(code) {
  return CAUSES[code] ?? words(code);
}

/** @param {Round[]} history */
export function roundTable(history) {
  const rows = history.map((round) => [
    clock(round.at),
    round.attempts > 0 || round.status ? tag(round.class) : tag("idle", "not sent"),
    String(round.status ?? cause(round.error ?? "")),
    round.rule && h("code", {}, round.rule),
    round.request_id && h("code", {}, round.request_id),
    exact(round.attempts),
  ]);
  return table(["Round", "Class", "Result", "Rule", "Provider's request id", "#Sends"], rows);
}
