// What to do while no call has come: the base URLs, and the next step.

/** @import { Status } from "./api.js" */
import { h, table } from "./dom.js";

const MOST_LISTED = 20;

/** @param {Status} status */
export function firstSteps({ upstreams }) {
  const rows = upstreams
    .slice(0, MOST_LISTED)
    .map((upstream) => [upstream.name, h("code", { class: "url" }, upstream.base_url)]);
  return h(
    "section",
    { class: "card start", "aria-label": "Get started", "data-key": "start" },
    h("h3", {}, "Send a call through seawall"),
    h("p", {}, "Give your SDK one of these as its base URL, and keep your own API key."),
    table(["Upstream", "Base URL"], rows),
    h(
      "p",
      {},
      "Then make a call, and it shows here. To see seawall at work first, run ",
      h("code", {}, "seawall demo"),
      ".",
    ),
  );
}
