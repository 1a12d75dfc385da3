// Recent calls that met a failure, and the look-up of a call by any of its ids.

/** @import { Failure, Status, Story } from "./api.js" */
/** @import { Place } from "./dom.js" */
import { get } from "./api.js";
import { h, linkTo, nothing, pick, show, table } from "./dom.js";
import { clock, exact, span } from "./format.js";
import { article, result } from "./story.js";

const SHOWN = 100;

/**
 * @param {Status} _status
 * @param {Place} place
 */
export async function loadFailures(_status, place) {
  const query = { ...pick(place, ["upstream", "class"]), limit: String(SHOWN) };
  /** @type {{ total: number, failures: Failure[] }} */
  const { total, failures } = await get("failures", query);
  const rest = total > SHOWN && nothing(`These are the newest of ${exact(total)}.`);
  return () => show("failure-list", failureTable(failures), rest);
}

/**
 * @param {Status} _status
 * @param {Place} place
 */
export async function loadCall(_status, { id = "" }) {
  /** @type {{ calls: Story[], searched_all: boolean }} */
  const { calls, searched_all } = await get("calls", { id });
  const none = nothing(
    "No recent failure, dead letter or unknown outcome has the id ",
    h("code", {}, id),
    ". A call that succeeds at once leaves no trace. Nor does one that went through another replica, or failed before a restart or long ago: the log has those.",
    !searched_all && " The oldest dead letters were not searched.",
  );
  return () => show("call", ...(calls.length === 0 ? [none] : calls.map(article)));
}

/** @param {Failure[]} failures */
export function failureTable(failures) {
  if (failures.length === 0) return nothing("No failures.");
  const rows = failures.map((failure) => [
    clock(failure.at),
    result(failure),
    h(
      "span",
      {},
      failure.unrouted ? "no upstream" : `${failure.upstream} / ${failure.route}`,
      failure.model && h("small", {}, failure.model),
    ),
    error(failure),
    h("a", { href: linkTo({ id: failure.correlation_id }) }, h("code", {}, failure.correlation_id)),
    exact(failure.attempts),
    span(failure.duration_ms),
  ]);
  const headings = ["Time", "Result", "Route", "Error", "Correlation id", "#Attempts", "#Took"];
  return table(
    headings,
    rows,
    failures.map((failure) => failure.id ?? failure.at + failure.correlation_id),
  );
}

/** @param {Failure} failure */
function error({ rule, code, failed_attempts }) {
  const name = rule ?? code ?? failed_attempts.at(-1)?.rule;
  return name && h("code", {}, name);
}
