// Keeps the view that the address names up to date, and wires up the forms and keys.

/** @import { Status } from "./api.js" */
/** @import { Child, Place } from "./dom.js" */
import { CLASSES, dropToken, get, keepToken, Refused } from "./api.js";
import { sum } from "./charts.js";
import { fieldsOf, find, h, linkTo, show } from "./dom.js";
import { loadCall, loadFailures } from "./failures.js";
import { clock, counted, exact, words } from "./format.js";
import { loadLetters, REASONS } from "./letters.js";
import { loadReport } from "./report.js";
import { loadUnknown } from "./unknown.js";
import { headline, loadUpstreams } from "./upstreams.js";

const REFRESH_MS = 2000;

/** Each `load` fetches what it needs, and gives the function that draws it. */
const UPSTREAMS = { id: "upstreams", title: "Upstreams", load: loadUpstreams };
const VIEWS = [
  UPSTREAMS,
  { id: "failures", title: "Failures", load: loadFailures },
  { id: "unknown", title: "Unknown", load: loadUnknown },
  { id: "letters", title: "Dead letters", load: loadLetters },
  { id: "report", title: "Report", load: loadReport },
];
/** It has no tab: the look-up leads to it. */
const CALL = { id: "call", load: loadCall };

let timer = 0;
/** Only the newest refresh may draw. */
let newest = 0;

/** @returns {Place} */
function currentPlace() {
  const place = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return { view: UPSTREAMS.id, ...place };
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++newest;
  const place = currentPlace();
  const view = place.id ? CALL : (VIEWS.find(({ id }) => id === place.view) ?? UPSTREAMS);
  /** @type {Status | undefined} */
  let status;
  try {
    status = /** @type {Status} */ (await get("status"));
    const draw = await view.load(status, place);
    if (turn !== newest) return;
    showFrame(status, view.id);
    draw();
  } catch (error) {
    if (turn !== newest) return;
    if (error instanceof Refused && error.status === 401) return askForToken(error.message);
    const cause = error instanceof Error ? error.message : String(error);
    if (status) showFrame(status, view.id, notice("failing", "This view cannot be loaded.", cause));
    else if (error instanceof Refused) showOutOfTouch("seawall refuses", cause);
    else showOutOfTouch("seawall is not answering", "What you see is out of date.");
    document.body.classList.add("stale");
  }
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

/**
 * Neither the tab's title nor the headline may go on saying that all is well.
 *
 * @param {string} title
 * @param {string} detail
 */
function showOutOfTouch(title, detail) {
  document.title = title;
  show("notices", notice("failing", `${title}.`, detail));
  show("summary");
}

/** @param {string} id Of a view, or of the sign-in form. */
function reveal(id) {
  for (const part of document.querySelectorAll("[data-view], #sign-in")) {
    part.toggleAttribute("hidden", part.id !== id);
  }
  // A browser leaves the focus in a hidden field until its next frame, and keys would go there.
  const focused = document.activeElement;
  if (focused instanceof HTMLElement && focused.closest("[hidden]")) focused.blur();
  document.body.classList.toggle("signed-out", id === "sign-in");
  document.body.classList.remove("stale");
}

/** @param {string} problem */
function askForToken(problem) {
  reveal("sign-in");
  document.title = "seawall";
  show("notices");
  if (dropToken()) show("sign-in-problem", problem);
  find("sign-in", HTMLFormElement).querySelector("input")?.focus();
}

/**
 * @param {Status} status
 * @param {string} viewId
 * @param {Child} [problem]
 */
function showFrame(status, viewId, problem) {
  const { upstreams, policy } = status;
  const unknown = sum(upstreams.map((upstream) => upstream.unknown_outcomes));
  /** @type {Record<string, number>} */
  const counts = { unknown, letters: sum(upstreams.map((upstream) => upstream.dead_letters)) };
  const tabs = VIEWS.map(({ id, title }) =>
    h(
      "a",
      { href: linkTo({ view: id }), "aria-current": id === viewId && "page" },
      title,
      counts[id] ? h("span", { class: "count" }, exact(counts[id])) : null,
    ),
  );
  const reloaded = policy.reloaded_at && `, reloaded ${clock(policy.reloaded_at)}`;
  const names = upstreams.map(({ name }) => name).sort();
  reveal(viewId);
  document.title = `${headline(status)} · seawall`;
  show("tabs", ...tabs);
  show("about", `${status.version}, started ${clock(status.started_at)}`, reloaded);
  show("upstream-names", ...names.map((value) => h("option", { value })));
  const check = h("a", { href: linkTo({ view: "unknown" }) }, "Check and resolve");
  const toCheck =
    unknown > 0 &&
    viewId === UPSTREAMS.id &&
    notice("degraded", `${counted(unknown, "write")} may or may not have happened.`, check);
  show("notices", problem, ...notices(status), toCheck);
}

/** @param {Status} status */
function notices({ policy: { problems, needs_restart }, store_up, draining }) {
  return [
    problems &&
      notice(
        "failing",
        "The edited policy was refused.",
        "The old one still serves, but seawall would not come back from a restart.",
        h("pre", { tabindex: 0 }, problems),
      ),
    store_up === false &&
      notice("failing", "The store is down or full.", "Keyed and queued calls are refused."),
    needs_restart.length > 0 &&
      notice("degraded", "Some changes wait for a restart:", needs_restart.join(", ")),
    draining && notice("degraded", "seawall is shutting down."),
  ];
}

/**
 * @param {string} tone
 * @param {string} title
 * @param {...Child} rest
 */
function notice(tone, title, ...rest) {
  return h("div", { class: "notice", "data-tone": tone }, h("strong", {}, title), " ", ...rest);
}

/**
 * @param {string} id
 * @param {(fields: Place) => void} handle
 */
function onSubmit(id, handle) {
  const form = find(id, HTMLFormElement);
  form.onsubmit = (event) => {
    event.preventDefault();
    handle(fieldsOf(id));
  };
  for (const select of form.querySelectorAll("select")) {
    const choices = select.name === "class" ? CLASSES : REASONS;
    select.append(new Option("any", ""), ...choices.map((it) => new Option(words(it), it)));
    select.onchange = () => form.requestSubmit();
  }
}

function navigate() {
  const place = currentPlace();
  for (const field of document.querySelectorAll(".filters [name], #look-up [name]")) {
    if (field instanceof HTMLInputElement || field instanceof HTMLSelectElement) {
      field.value = place[field.name] ?? "";
    }
  }
  refresh();
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const { key, target } = event;
  if (!(target instanceof Element) || event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "/" && !target.closest("input, select, dialog")) {
    event.preventDefault();
    find("look-up", HTMLFormElement).querySelector("input")?.select();
  } else if ((key === "ArrowDown" || key === "ArrowUp") && target.closest("#upstreams > nav")) {
    event.preventDefault();
    const links = [...find("upstream-list", Element).querySelectorAll("a")];
    const from = target instanceof HTMLAnchorElement ? links.indexOf(target) : -1;
    const link = links[from + (key === "ArrowDown" ? 1 : -1)];
    link?.focus();
    // Replaced, so that Back does not step through every upstream that was passed.
    if (link) location.replace(link.href);
  }
}

onSubmit("sign-in", ({ token }) => {
  keepToken(token ?? "");
  find("sign-in", HTMLFormElement).reset();
  show("sign-in-problem");
  refresh();
});
onSubmit("look-up", (fields) => location.assign(linkTo({ view: "failures", ...fields })));
onSubmit("failure-filter", (fields) => location.assign(linkTo({ view: "failures", ...fields })));
onSubmit("unknown-filter", (fields) => location.assign(linkTo({ view: "unknown", ...fields })));
onSubmit("letter-filter", (fields) => location.assign(linkTo({ view: "letters", ...fields })));
find("narrow", HTMLInputElement).oninput = refresh;
addEventListener("hashchange", navigate);
addEventListener("refresh", refresh);
addEventListener("keydown", onKey);
document.addEventListener("visibilitychange", refresh);
navigate();
