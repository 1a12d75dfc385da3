// Dialogs, and the flow of every action: ask, do, say how it went, refresh.

/** @import { Child } from "./dom.js" */
import { button, find, h } from "./dom.js";

const TOAST_MS = 8000;
let toastTimer = 0;

/**
 * Gives the `value` of the button that closed it. Escape gives "".
 *
 * @param {string} title
 * @param {Child[]} body
 * @param {Node[]} buttons
 * @returns {Promise<string>}
 */
export function dialog(title, body, buttons) {
  const element = document.createElement("dialog");
  element.ariaLabel = title;
  const footer = h("form", { method: "dialog" }, ...buttons);
  element.append(h("h2", {}, title), h("div", {}, ...body), footer);
  document.body.append(element);
  element.showModal();
  return new Promise((resolve) => {
    element.onclose = () => {
      element.remove();
      resolve(element.returnValue);
    };
  });
}

/**
 * The focus starts on the button that does nothing.
 *
 * @param {string} title
 * @param {string} verb
 * @param {...Child} body
 */
export async function ask(title, verb, ...body) {
  const buttons = [
    h("button", { value: "", autofocus: true }, "Cancel"),
    h("button", { value: "yes", class: "primary" }, verb),
  ];
  return (await dialog(title, body, buttons)) === "yes";
}

/**
 * @param {string} label
 * @param {() => Promise<string | undefined>} work Gives what to tell the user, if it did anything.
 * @param {Parameters<typeof button>[2]} attributes
 */
export function action(label, work, attributes = {}) {
  const run = async () => {
    try {
      const result = await work();
      if (result) toast(result, "healthy");
    } catch (error) {
      toast(error instanceof Error ? error.message : String(error), "failing");
    }
    dispatchEvent(new Event("refresh"));
  };
  return button(label, run, attributes);
}

/**
 * @param {string} message
 * @param {string} tone
 */
function toast(message, tone) {
  const element = find("toast", HTMLElement);
  element.textContent = message;
  element.dataset.tone = tone;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => element.replaceChildren(), TOAST_MS);
}
