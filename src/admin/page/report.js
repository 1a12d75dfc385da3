// What seawall has done since it started or, when observing, would have.

/** @import { Mode, Status } from "./api.js" */
import { get, MODES } from "./api.js";
import { h, linkTo, nothing, show, table, tag } from "./dom.js";
import { clock, counted } from "./format.js";

/**
 * @typedef {object} UpstreamReport
 * @property {string} name
 * @property {Mode} mode
 * @property {number} calls
 * @property {{ title: string, sentences: string[] }[]} sections
 * @property {{ route: ?string, line: string, why: string }[]} suggestions
 */

/** @param {Status} _status */
export async function loadReport(_status) {
  /** @type {{ started_at: string, upstreams: UpstreamReport[] }} */
  const { started_at, upstreams } = await get("report");
  const called = upstreams.filter(({ calls, sections }) => calls > 0 || sections.length > 0);
  return () =>
    show(
      "report",
      h("h2", {}, `Since ${clock(started_at)}`),
      called.length === 0 && nothing("No calls yet."),
      ...called.map(account),
    );
}

/** @param {UpstreamReport} upstream */
function account({ name, mode, calls, sections, suggestions }) {
  const sentences = sections.flatMap((section) => section.sentences);
  const rows = suggestions.map(({ route, line, why }) => [
    h("code", {}, line),
    route ? `the route ${route}` : "the upstream",
    why,
  ]);
  return h(
    "article",
    { "data-key": name },
    h(
      "div",
      { class: "heading" },
      h("h3", {}, h("a", { href: linkTo({ upstream: name }) }, name)),
      tag(mode === "enforce" ? "success" : "idle", MODES[mode]),
      h("span", { class: "aside" }, counted(calls, "call")),
    ),
    sentences.length === 0
      ? nothing("Nothing to report.")
      : h("ul", {}, ...sentences.map((sentence) => h("li", {}, sentence))),
    rows.length > 0 && table(["Worth adding", "On", "Why"], rows),
  );
}
