// The admin API, as docs/admin-api.md describes it.

/**
 * @typedef {"success" | "transient" | "throttled" | "permanent" | "business" | "critical"} Class
 * @typedef {"failing" | "off" | "degraded" | "healthy" | "idle"} Health
 * @typedef {"auto" | "open" | "closed"} Switch
 * @typedef {"enforce" | "observe" | "mixed"} Mode
 * @typedef {"queued" | "delivered" | "dead" | "unknown" | Resolution} Stage
 * @typedef {"found" | "repeated" | "happened" | "did_not_happen" | "dismissed"} Resolution
 *
 * @typedef {object} Status
 * @property {string} version
 * @property {string} started_at
 * @property {boolean} draining
 * @property {{ reloaded_at: ?string, problems: ?string, needs_restart: string[] }} policy
 * @property {?boolean} store_up
 * @property {Upstream[]} upstreams
 *
 * @typedef {object} Upstream
 * @property {string} name
 * @property {?string} provider
 * @property {string} base_url
 * @property {Health} health
 * @property {string[]} why
 * @property {string[]} doing
 * @property {string[]} advice
 * @property {Mode} mode
 * @property {Switch} switch
 * @property {string} breaker
 * @property {{ total: number, first: Tripped[] }} tripped
 * @property {number} paused_scopes
 * @property {{ total: number, first: Throttle[] }} throttles
 * @property {?number} learned_concurrency
 * @property {Traffic} traffic
 * @property {{ total: number, first: TopError[] }} errors
 * @property {{ total: number, first: ModelTokens[] }} tokens
 * @property {number} in_flight
 * @property {number} waiting
 * @property {number} remembered
 * @property {number} queued
 * @property {number} dead_letters
 * @property {number} unknown_outcomes
 *
 * @typedef {{ model: string, by_kind: Record<string, number> }} ModelTokens
 * @typedef {{ label: string, state: string, reason: string, probe_in_ms: number }} Tripped
 *
 * @typedef {object} TopError
 * @property {string} route
 * @property {Class} class
 * @property {string} rule
 * @property {number} count
 * @property {?string} cause
 * @property {{ total: number, first: string[] }} models
 *
 * @typedef {object} Throttle
 * @property {?number} paused_for_ms
 * @property {?number} requests_per_second
 * @property {?number} tokens_per_second
 * @property {?number} concurrency
 *
 * @typedef {object} Traffic
 * @property {number} minutes_ago
 * @property {number} calls
 * @property {number} failed
 * @property {number} attempts
 * @property {number} hedges
 * @property {number} hedges_won
 * @property {Record<string, number>} shielded
 * @property {?number} p50_ms
 * @property {?number} p99_ms
 * @property {?number} first_token_p50_ms
 * @property {?number} first_token_p99_ms
 *
 * @typedef {object} History
 * @property {number} step_seconds
 * @property {Record<Class, number[]>} calls
 * @property {(number | null)[]} p50_ms
 * @property {(number | null)[]} p99_ms
 *
 * @typedef {object} Failure
 * @property {?string} id
 * @property {?Stage} stage
 * @property {boolean} is_part
 * @property {?string} model
 * @property {string} at
 * @property {string} correlation_id
 * @property {string} upstream
 * @property {string} route
 * @property {?Class} class
 * @property {?number} status
 * @property {?string} rule
 * @property {?string} code
 * @property {?string} unrouted
 * @property {?string} source
 * @property {?string} stopped
 * @property {boolean} outcome_unknown
 * @property {?number} duration_ms
 * @property {number} attempts
 * @property {Attempt[]} failed_attempts
 *
 * @typedef {object} Attempt
 * @property {string} at
 * @property {Class} class
 * @property {?number} status
 * @property {?string} rule
 * @property {?string} [cause]
 * @property {?string} [request_id]
 *
 * @typedef {Attempt & { attempts: number, error: ?string }} Round
 * @typedef {{ recent: ?Failure, record: ?CallRecord }} Story
 *
 * @typedef {object} CallRecord
 * @property {string} id
 * @property {string} correlation_id
 * @property {string} upstream
 * @property {string} route
 * @property {Stage} stage
 * @property {string} queued_at
 * @property {string} at
 * @property {boolean} was_queued
 * @property {boolean} is_sending
 * @property {boolean} is_dead_letter
 * @property {?{ reason: string, rule: ?string }} death
 * @property {Round[]} history
 *
 * @typedef {object} Unknown
 * @property {string} id
 * @property {string} upstream
 * @property {string} route
 * @property {string} at
 * @property {"memory" | "store" | "dead_letter"} kept_in
 * @property {?string} correlation_id
 * @property {?string} key
 * @property {?string} cause
 *
 * @typedef {object} Summary
 * @property {string} id
 * @property {string} upstream
 * @property {string} route
 * @property {string} died_at
 * @property {string} reason
 * @property {Class} class
 * @property {?string} rule
 *
 * @typedef {[string, string][]} Form
 * @typedef {{ headers: Record<string, string>, body: ?string }} Message
 *
 * @typedef {object} Letter
 * @property {string} correlation_id
 * @property {string} queued_at
 * @property {?string} key
 * @property {?string} sent_to
 * @property {Round[]} history
 * @property {Message & { method: string, host: ?string, target: string, form: ?Form }} request
 * @property {?(Message & { status: number })} response
 *
 * @typedef {{ total: ?number, changed: number, unknown: number, next: ?object }} Batch
 */

/** @type {Class[]} */
export const CLASSES = ["success", "business", "permanent", "throttled", "transient", "critical"];

/** @type {Record<Mode, string>} */
export const MODES = { enforce: "enforcing", observe: "observing", mixed: "observing some calls" };

const TOKEN = "seawall-admin-token";
const PATIENCE_MS = { GET: 15_000, POST: 120_000 };

export class Refused extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {string} token */
export function keepToken(token) {
  // A header holds bytes, each written as one character.
  sessionStorage.setItem(TOKEN, String.fromCharCode(...new TextEncoder().encode(token.trim())));
}

export function dropToken() {
  const had = sessionStorage.getItem(TOKEN) !== null;
  sessionStorage.removeItem(TOKEN);
  return had;
}

/**
 * @template T
 * @param {string} path
 * @param {Record<string, string>} query
 * @returns {Promise<T>}
 */
export function get(path, query = {}) {
  return send("GET", `${path}?${new URLSearchParams(query)}`, null);
}

/**
 * @template T
 * @param {string} path
 * @param {object} body
 * @returns {Promise<T>}
 */
export function post(path, body) {
  return send("POST", path, JSON.stringify(body));
}

/**
 * @template T
 * @param {"GET" | "POST"} method
 * @param {string} path
 * @param {?string} body
 * @returns {Promise<T>}
 */
async function send(method, path, body) {
  const headers = new Headers({ "content-type": "application/json" });
  const token = sessionStorage.getItem(TOKEN);
  if (token !== null) headers.set("authorization", `Bearer ${token}`);
  const signal = AbortSignal.timeout(PATIENCE_MS[method]);
  // Relative, so that the page also works under a path of someone's proxy.
  const response = await fetch(`api/${path}`, { method, headers, body, signal });
  if (response.ok) return response.json();
  const answer = await response.json().catch(() => null);
  throw new Refused(response.status, answer?.error?.message ?? `Status ${response.status}.`);
}
