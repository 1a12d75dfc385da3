// The first view: all upstreams, the worst first, beside one in full.

/** @import { Failure, Health, History, Status, Switch, Upstream } from "./api.js" */
/** @import { Child, Place } from "./dom.js" */
import { get, MODES, post } from "./api.js";
import { latencyChart, sum, trafficChart, zoomed } from "./charts.js";
import { action, ask } from "./dialogs.js";
import { find, h, linkTo, nothing, show, table, tag } from "./dom.js";
import { failureTable } from "./failures.js";
import { compact, counted, exact, percent, span, words } from "./format.js";
import { firstSteps } from "./start.js";

/** @type {Record<Health, string>} */
const HEALTH = {
  failing: "failing",
  off: "switched off",
  degraded: "degraded",
  healthy: "healthy",
  idle: "idle",
};
const MOST_NAMED = 3;
const TOKEN_COLUMNS = {
  "#Input": ["input"],
  "#Cache read": ["cache_read"],
  "#Cache write": ["cache_write"],
  "#Output": ["output"],
  "#Reasoning": ["reasoning"],
  "#Other": ["other"],
  "#Estimated": ["estimated_input", "estimated_output"],
};

/** @type {Record<Switch, { label: string, question: string, effect: string, done: string }>} */
const SWITCHES = {
  open: {
    label: "Switch off",
    question: "Stop all calls to",
    effect: "Calls fail at once, or fall back, until you go back to auto or this seawall restarts.",
    done: "is switched off",
  },
  closed: {
    label: "Hold closed",
    question: "Hold the breakers closed for",
    effect:
      "Every call is sent, whatever fails, until you go back to auto or this seawall restarts.",
    done: "gets every call",
  },
  auto: {
    label: "Back to auto",
    question: "Let the breakers decide for",
    effect: "Calls are sent unless a breaker opens.",
    done: "is back on auto",
  },
};

const STILL_SENT = "Calls that are only observed are still sent. Set mode: enforce to stop them.";

/** With none named in the address, the worst. It stays while in trouble, lest it change mid-click. */
let shown = "";

/**
 * @param {Status} status
 * @param {Place} place
 */
export async function loadUpstreams(status, place) {
  const { upstreams } = status;
  const chosen = place.upstream
    ? upstreams.find((it) => it.name === place.upstream)
    : (upstreams.find((it) => it.name === shown && isTroubled(it)) ?? upstreams[0]);
  /** @param {...Child} parts */
  const draw = (...parts) => {
    shown = chosen?.name ?? "";
    const narrow = find("narrow", HTMLInputElement).value.trim().toLowerCase();
    const listed = upstreams.filter((it) => it.name.toLowerCase().includes(narrow));
    show("summary", ...summary(status));
    show("upstream-list", ...listed.map(entry));
    show("upstream", ...parts);
  };
  if (chosen === undefined) {
    const missing = place.upstream
      ? nothing(
          "No upstream is named ",
          h("code", {}, place.upstream),
          ". Choose one from the list.",
        )
      : nothing("The policy has no upstreams.");
    return () => draw(h("div", { class: "card" }, missing));
  }
  /** @type {[History, { failures: Failure[] }]} */
  const [history, { failures }] = await Promise.all([
    get(`upstreams/${encodeURIComponent(chosen.name)}/history`),
    get("failures", { upstream: chosen.name, limit: "5" }),
  ]);
  const isUnused = upstreams.every((it) => it.health === "idle");
  return () => draw(...details(chosen, history, failures, isUnused && firstSteps(status)));
}

/** @param {Upstream} upstream */
function isTroubled({ health }) {
  return health !== "healthy" && health !== "idle";
}

/**
 * Such as "stripe and twilio are failing".
 *
 * @param {Status} status
 */
export function headline({ upstreams, store_up }) {
  const [worst] = upstreams;
  if (worst === undefined || !isTroubled(worst)) {
    if (store_up === false) return "The store is down or full";
    const unknown = sum(upstreams.map((it) => it.unknown_outcomes));
    if (unknown > 0) return `${counted(unknown, "write")} to check`;
  }
  if (worst === undefined || worst.health === "idle") return "No calls lately";
  if (worst.health === "healthy") return "All is well";
  const names = upstreams.filter((it) => it.health === worst.health).map((it) => it.name);
  const verb = names.length === 1 ? "is" : "are";
  if (names.length > MOST_NAMED) names.splice(2, Infinity, `${names.length - 2} others`);
  return `${new Intl.ListFormat("en").format(names)} ${verb} ${HEALTH[worst.health]}`;
}

/** @param {Status} status */
function summary(status) {
  const { upstreams } = status;
  const counts = Object.entries(HEALTH).map(([tone, word]) => {
    const count = upstreams.filter((it) => it.health === tone).length;
    return count > 0 && h("span", { class: "key", "data-tone": tone }, `${count} ${word}`);
  });
  const health = upstreams[0]?.health ?? "idle";
  const needsPerson = status.store_up === false || upstreams.some((it) => it.unknown_outcomes > 0);
  const tone = needsPerson && !upstreams.some(isTroubled) ? "degraded" : health;
  return [h("h2", { "data-tone": tone }, headline(status)), ...counts];
}

/** @param {Upstream} upstream */
function entry(upstream) {
  const { name, health, why, traffic } = upstream;
  const pace =
    traffic.calls > 0 && traffic.minutes_ago === 0
      ? `${compact(traffic.calls)} a minute`
      : HEALTH[health];
  const figure = traffic.failed > 0 ? `${percent(traffic.failed, traffic.calls)} failed` : pace;
  const link = h(
    "a",
    {
      href: linkTo({ upstream: name }),
      "aria-current": name === shown,
      // One stop for Tab. The arrow keys move within the list.
      tabindex: name === shown || shown === "" ? 0 : -1,
      "data-tone": health,
    },
    h("span", { class: "dot", role: "img", "aria-label": HEALTH[health] }),
    h("strong", {}, name),
    h("span", { class: "figure" }, figure),
    why[0] && h("small", {}, why[0]),
  );
  return h("li", { "data-key": name }, link);
}

/**
 * @param {Upstream} upstream
 * @param {History} wholeHistory
 * @param {Failure[]} failures
 * @param {Child} steps
 */
function details(upstream, wholeHistory, failures, steps) {
  const history = zoomed(wholeHistory);
  const all = linkTo({ view: "failures", upstream: upstream.name });
  return [
    steps,
    h("div", { class: "card overview" }, heading(upstream), story(upstream), figures(upstream)),
    h("div", { class: "pair" }, trafficChart(history), latencyChart(history)),
    h(
      "div",
      { class: "pair" },
      panel("Top errors", "attempts in the last 10 minutes", errors(upstream)),
      panel("Breakers, pauses and learned limits", "", ...guards(upstream)),
    ),
    upstream.tokens.total > 0 && panel("Tokens", "since seawall started", tokenTable(upstream)),
    panel("Recent failures", h("a", { href: all }, "See all"), failureTable(failures)),
  ];
}

/** @param {Upstream} upstream */
function heading(upstream) {
  const { name, provider, health, mode, remembered } = upstream;
  const path = `upstreams/${encodeURIComponent(name)}`;
  /** @param {Switch} position */
  const switchTo = (position) => {
    const { label, question, effect, done } = SWITCHES[position];
    return action(label, async () => {
      const caveat = position === "open" && mode !== "enforce" ? ` ${STILL_SENT}` : "";
      if (!(await ask(`${question} ${name}?`, label, h("p", {}, effect, caveat)))) return;
      await post(`${path}/breaker`, { switch: position });
      return `${name} ${done}.${caveat}`;
    });
  };
  const forget = action(`Forget ${counted(remembered, "refusal")}`, async () => {
    /** @type {{ refusals: number }} */
    const { refusals } = await post(`${path}/forget`, {});
    return `Forgot ${counted(refusals, "remembered refusal")}.`;
  });
  /** @type {Switch[]} */
  const positions = upstream.switch === "auto" ? ["open", "closed"] : ["auto"];
  const by = upstream.switch === "auto" ? "" : " by hand";
  return h(
    "div",
    { class: "heading" },
    h("h2", {}, name),
    tag(health, HEALTH[health]),
    mode !== "enforce" && tag("idle", MODES[mode]),
    tag(upstream.breaker, `breaker ${words(upstream.breaker)}${by}`),
    provider !== name && provider && h("span", { class: "aside" }, provider),
    h("code", { class: "aside url", title: "Base URL" }, upstream.base_url),
    h("div", { class: "actions" }, remembered > 0 && forget, ...positions.map(switchTo)),
  );
}

/** @param {Upstream} upstream */
function story({ health, why, doing, advice }) {
  /**
   * @param {string} title
   * @param {string[]} sentences
   * @param {string} tone
   */
  const part = (title, sentences, tone) =>
    sentences.length > 0 &&
    h("div", { "data-tone": tone }, h("h3", {}, title), ...sentences.map((it) => h("p", {}, it)));
  const parts = [
    part("Why", why, health),
    part("What seawall is doing", doing, "p50"),
    part("What would help", advice, "p50"),
  ];
  return h("div", { class: "story" }, ...parts);
}

/** @param {Upstream} upstream */
function figures({ name, traffic, in_flight, waiting, queued, dead_letters }) {
  const minute = traffic.minutes_ago ? `${traffic.minutes_ago} min ago` : "in the last minute";
  const reasons = Object.entries(traffic.shielded).sort(([, a], [, b]) => b - a);
  const letters = h(
    "a",
    { href: linkTo({ view: "letters", upstream: name }) },
    exact(dead_letters),
  );
  /** @type {[string, Child, string][]} */
  const tiles = [
    ["Calls", exact(traffic.calls), minute],
    ["Failed", percent(traffic.failed, traffic.calls), counted(traffic.failed, "call")],
    ["p99", span(traffic.p99_ms), `p50 ${span(traffic.p50_ms)}`],
    [
      "Shielded",
      exact(sum(Object.values(traffic.shielded))),
      reasons.map(([reason]) => words(reason)).join(", ") || "never sent",
    ],
    ["In flight", exact(in_flight), `${exact(waiting)} waiting`],
    ["Dead letters", dead_letters > 0 ? letters : "0", `${exact(queued)} queued`],
  ];
  if (traffic.hedges > 0) {
    tiles.push(["Hedges", exact(traffic.hedges), `${exact(traffic.hedges_won)} won`]);
  }
  if (traffic.first_token_p50_ms !== null) {
    const { first_token_p50_ms: p50, first_token_p99_ms: p99 } = traffic;
    tiles.splice(3, 0, ["First token", span(p50), `p99 ${span(p99)}`]);
  }
  const tile = (/** @type {[string, Child, string]} */ [title, value, note]) =>
    h("div", {}, h("dt", {}, title), h("dd", {}, value), h("dd", { class: "aside" }, note));
  return h("dl", { class: "figures" }, ...tiles.map(tile));
}

/** @param {Upstream} upstream */
function errors({ errors }) {
  if (errors.total === 0) return nothing("No errors.");
  const rows = errors.first.map((error) => [
    h("span", {}, h("code", {}, error.rule), error.cause && h("small", {}, error.cause)),
    tag(error.class),
    h("span", {}, error.route, ...error.models.first.map((model) => h("small", {}, model))),
    exact(error.count),
  ]);
  return h("div", {}, table(["Error", "Class", "Route", "#Count"], rows), more(errors));
}

/** @param {Upstream} upstream */
function tokenTable({ tokens }) {
  const columns = Object.values(TOKEN_COLUMNS);
  const rows = tokens.first.map(({ model, by_kind }) => [
    h("code", {}, model),
    ...columns.map((kinds) => exact(sum(kinds.map((kind) => by_kind[kind] ?? 0)))),
  ]);
  return h("div", {}, table(["Model", ...Object.keys(TOKEN_COLUMNS)], rows), more(tokens));
}

/** @param {Upstream} upstream */
function guards({ tripped, throttles, paused_scopes, learned_concurrency }) {
  const breakers = tripped.first.map((breaker) => [
    breaker.label || "all calls",
    tag(breaker.state),
    breaker.reason,
    breaker.probe_in_ms > 0 ? span(breaker.probe_in_ms) : "next call",
  ]);
  const limits = throttles.first.map((throttle) => [
    throttle.paused_for_ms === null
      ? tag("p50", "paced")
      : tag("throttled", `paused ${span(throttle.paused_for_ms)}`),
    ...[throttle.requests_per_second, throttle.tokens_per_second, throttle.concurrency].map(
      compact,
    ),
  ]);
  if (learned_concurrency !== null) {
    limits.unshift([
      tag("throttled", "overloaded"),
      ...[null, null, learned_concurrency].map(compact),
    ]);
  }
  const isQuiet = tripped.total + limits.length + paused_scopes === 0;
  return [
    isQuiet && nothing("No breaker has opened, and no limit is being kept to."),
    tripped.total > 0 && table(["Breaker", "State", "Because", "#Probe"], breakers),
    more(tripped),
    limits.length > 0 && table(["Scope", "#Requests/s", "#Tokens/s", "#At once"], limits),
    more(throttles),
    paused_scopes > 0 && nothing(`${counted(paused_scopes, "scope")} paused in all.`),
  ];
}

/** @param {{ total: number, first: unknown[] }} list */
function more({ total, first }) {
  return total > first.length && nothing(`And ${exact(total - first.length)} more.`);
}

/**
 * @param {string} title
 * @param {Child} aside
 * @param {...Child} body
 */
function panel(title, aside, ...body) {
  const head = h(
    "div",
    { class: "heading" },
    h("h3", {}, title),
    h("span", { class: "aside" }, aside),
  );
  return h("section", { class: "card", "aria-label": title }, head, ...body);
}
