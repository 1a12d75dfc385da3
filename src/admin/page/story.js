// One call's story, from its arrival to its real end.

/** @import { Attempt, CallRecord, Failure, Stage, Story } from "./api.js" */
import { h, linkTo, table, tag } from "./dom.js";
import { roundTable } from "./exchange.js";
import { clock, counted, span, words } from "./format.js";
import { letterActions } from "./letters.js";
import { unknownActions } from "./unknown.js";

/** @type {Record<string, string>} */
const STOPS = {
  attempts: "It had used all its attempts.",
  not_retryable: "The provider or a rule said that another attempt would not help.",
  unsafe_to_resend: "Sending it again might have done it twice.",
  deadline: "The wait for another attempt did not fit in the time left.",
  budget: "The upstream's budget for retries was spent.",
  circuit_open: "The breaker let no other attempt through.",
  rate_limited: "The rate limit left no room for another attempt.",
};
const CHECK = "The provider may have acted on it. Check there before sending it again.";

/** @type {Record<Stage, { tone: string, label: string, sentence: string }>} */
const STAGES = {
  queued: { tone: "p50", label: "queued", sentence: "It has not been delivered yet." },
  delivered: { tone: "success", label: "delivered", sentence: "It was delivered." },
  dead: {
    tone: "failing",
    label: "dead letter",
    sentence: "It is not sent again unless replayed.",
  },
  unknown: { tone: "critical", label: "outcome unknown", sentence: CHECK },
  found: { tone: "success", label: "settled", sentence: "seawall found it at the provider." },
  repeated: { tone: "idle", label: "repeated", sentence: "A harmless repeat has taken its place." },
  happened: { tone: "success", label: "happened", sentence: "An operator found that it happened." },
  did_not_happen: {
    tone: "failing",
    label: "did not happen",
    sentence: "An operator found that it did not happen.",
  },
  dismissed: { tone: "idle", label: "dismissed", sentence: "An operator dismissed it unchecked." },
};

/** @param {Stage} stage */
function stageTag(stage) {
  return tag(STAGES[stage].tone, STAGES[stage].label);
}

/**
 * How it ended, in a word.
 *
 * @param {Failure} failure
 */
export function result(failure) {
  if (failure.stage) return stageTag(failure.stage);
  if (failure.outcome_unknown) return stageTag("unknown");
  if (failure.class === null) return tag("idle", "caller left");
  if (failure.code === "switched_off") return tag("off", "switched off");
  const hadFailed = failure.failed_attempts.length > 0;
  return failure.class === "success" && hadFailed
    ? tag("success", "recovered")
    : tag(failure.class);
}

/** @param {Story} story */
export function article({ recent, record }) {
  const call = record ?? recent;
  if (call === null) return null;
  const { stage, id } = call;
  // Only a live call has an answer to tell of. A queued one's is in its rounds.
  const isQueued = record
    ? record.was_queued
    : ["queued", "delivered", "dead"].includes(stage ?? "");
  const sentences = [
    recent?.is_part && "This is its part at a spare, or at a member of a pool.",
    ...(recent && !isQueued ? answer(recent) : []),
    recent?.unrouted,
    ...(record ? course(record) : []),
    stage ? STAGES[stage].sentence : recent?.outcome_unknown && CHECK,
  ];
  const attempts = recent?.failed_attempts ?? [];
  const when = clock(record?.queued_at ?? call.at);
  return h(
    "article",
    { "data-key": id ?? call.at + call.upstream },
    h(
      "div",
      { class: "heading" },
      h("h3", {}, h("code", {}, call.correlation_id)),
      stage ? stageTag(stage) : recent && result(recent),
      call.upstream && h("a", { href: linkTo({ upstream: call.upstream }) }, call.upstream),
      h(
        "span",
        { class: "aside" },
        [call.route || "no upstream", recent?.model, when].filter(Boolean).join(", "),
      ),
      record && actions(record),
    ),
    h("p", {}, sentences.filter(Boolean).join(" ")),
    record && (isQueued || !recent) && record.history.length > 0 && roundTable(record.history),
    attempts.length > 0 && attemptTable(attempts),
  );
}

/** @param {CallRecord} record */
function actions({ id, stage, is_dead_letter }) {
  if (stage === "unknown") return unknownActions(id, is_dead_letter);
  return is_dead_letter && letterActions(id, false);
}

/** @param {Failure} failure */
function answer({ status, source, stopped, attempts, code, duration_ms, class: end }) {
  if (code === "switched_off")
    return ["An operator had switched the upstream off. It was not sent."];
  const from = source === "proxy" ? `seawall's own ${code}` : source && words(source);
  return [
    end === null && "Its caller left before the answer.",
    status &&
      `It ended in ${status}${from ? ` (${from})` : ""} after ${counted(attempts, "attempt")}.`,
    duration_ms !== null && `It took ${span(duration_ms)}.`,
    stopped && (STOPS[stopped] ?? `Retrying stopped: ${words(stopped)}.`),
  ];
}

/** @param {CallRecord} record */
function course({ was_queued, stage, queued_at, at, is_sending, is_dead_letter, death, history }) {
  const wasHeld = history.some((round) => round.attempts === 0 && round.class !== "success");
  const why = [death?.reason, death?.rule].filter(Boolean).join(", ");
  return [
    was_queued && `It was queued at ${clock(queued_at)}${wasHeld ? ", and held back" : ""}.`,
    stage === "queued" && (is_sending ? "It is having a round." : `It is due at ${clock(at)}.`),
    is_dead_letter && `It became a dead letter at ${clock(at)}: ${words(why)}.`,
  ];
}

/** @param {Attempt[]} attempts */
function attemptTable(attempts) {
  const rows = attempts.map((attempt) => [
    clock(attempt.at),
    tag(attempt.class),
    String(attempt.status ?? "none"),
    h("span", {}, h("code", {}, attempt.rule), attempt.cause && h("small", {}, attempt.cause)),
    attempt.request_id && h("code", {}, attempt.request_id),
  ]);
  return table(["Failed attempt", "Class", "Status", "Error", "Provider's request id"], rows);
}
