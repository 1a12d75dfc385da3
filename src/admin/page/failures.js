// Recent calls that met a failure, and one call's attempts.

/** @import { Attempt, Failure, Status } from "./api.js" */
/** @import { Place } from "./dom.js" */
import { get } from "./api.js";
import { h, linkTo, nothing, pick, show, table, tag } from "./dom.js";
import { clock, counted, exact, span, words } from "./format.js";

const SHOWN = 100;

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

/**
 * @param {Status} _status
 * @param {Place} place
 */
export async function loadFailures(_status, place) {
  const query = { ...pick(place, ["id", "upstream", "class"]), limit: String(SHOWN) };
  /** @type {{ total: number, failures: Failure[] }} */
  const { total, failures } = await get("failures", query);
  const rest = total > SHOWN && nothing(`These are the newest of ${exact(total)}.`);
  if (!place.id) return () => show("failure-list", failureTable(failures), rest);

  const unknown = nothing(
    "No recent failure has the id ",
    h("code", {}, place.id),
    ". The call may have succeeded, gone through another replica, or been pushed out by newer ones. The log keeps more.",
  );
  return () => show("failure-list", total === 0 && unknown, ...failures.map(account), rest);
}

/** @param {Failure[]} failures */
export function failureTable(failures) {
  if (failures.length === 0) return nothing("No failures.");
  const rows = failures.map((failure) => [
    clock(failure.at),
    h("a", { href: linkTo({ id: failure.correlation_id }) }, h("code", {}, failure.correlation_id)),
    failure.unrouted ? "no upstream" : `${failure.upstream} / ${failure.route}`,
    result(failure),
    h("code", {}, failure.rule ?? failure.code ?? failure.failed_attempts.at(-1)?.rule),
    exact(failure.attempts),
    span(failure.duration_ms),
  ]);
  const headings = ["Time", "Correlation id", "Route", "Result", "Error", "#Attempts", "#Took"];
  return table(
    headings,
    rows,
    failures.map((failure) => failure.at + failure.correlation_id),
  );
}

/** @param {Failure} failure */
function result(failure) {
  if (failure.outcome_unknown) return tag("critical", "outcome unknown");
  if (failure.class === null) return tag("idle", "caller left");
  return failure.class === "success" ? tag("success", "recovered") : tag(failure.class);
}

/** @param {Failure} failure */
function account(failure) {
  const { status, source, stopped, attempts, code, duration_ms } = failure;
  const from = source === "proxy" ? `seawall's own ${code}` : source && words(source);
  const sentences = [
    status &&
      `It ended in ${status}${from ? ` (${from})` : ""} after ${counted(attempts, "attempt")}.`,
    failure.unrouted,
    duration_ms !== null && `It took ${span(duration_ms)}.`,
    stopped && (STOPS[stopped] ?? `Retrying stopped: ${words(stopped)}.`),
    failure.outcome_unknown &&
      "The provider may have acted on it. Check there before sending it again.",
  ];
  return h(
    "article",
    {},
    h(
      "div",
      { class: "heading" },
      h("h3", {}, h("code", {}, failure.correlation_id)),
      result(failure),
      !failure.unrouted &&
        h("a", { href: linkTo({ upstream: failure.upstream }) }, failure.upstream),
      h("span", { class: "aside" }, `${failure.route || "no upstream"}, ${clock(failure.at)}`),
    ),
    h("p", {}, sentences.filter(Boolean).join(" ")),
    failure.failed_attempts.length > 0 && attemptTable(failure.failed_attempts),
  );
}

/** @param {Attempt[]} attempts */
function attemptTable(attempts) {
  const rows = attempts.map((attempt) => [
    clock(attempt.at),
    tag(attempt.class),
    String(attempt.status ?? "none"),
    h("span", {}, h("code", {}, attempt.rule), attempt.cause && h("small", {}, attempt.cause)),
    h("code", {}, attempt.request_id),
  ]);
  return table(["Failed attempt", "Class", "Status", "Error", "Provider's request id"], rows);
}
