// Building and updating the page. Strings only ever become text nodes and attribute values.

/**
 * @typedef {Node | string | null | undefined | false} Child
 * @typedef {Record<string, string | number | boolean | null | ((event: Event) => void)>} Attributes
 * @typedef {Record<string, string>} Place What the address's fragment says, such as the view.
 */

const SVG_TAGS = new Set(["svg", "g", "line", "path", "rect", "text", "title"]);

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {...Child} children
 */
export function h(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.onclick = value;
    else if (value !== false && value !== null) element.setAttribute(name, String(value));
  }
  element.append(...children.filter((child) => typeof child === "string" || child instanceof Node));
  return element;
}

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} type
 */
export function find(id, type) {
  const element = document.getElementById(id);
  if (element instanceof type) return element;
  throw new Error(`The page has no #${id}.`);
}

/**
 * Makes an element's children like these, and leaves alone what is already so. Focus, a selection
 * and the scroll position thus outlive a refresh.
 *
 * @param {string} id
 * @param {...Child} children
 */
export function show(id, ...children) {
  const focused = document.activeElement;
  patchChildren(find(id, Element), h("div", {}, ...children));
  if (focused instanceof HTMLElement && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
}

/**
 * @param {Node} parent
 * @param {Node} wanted
 */
function patchChildren(parent, wanted) {
  /** @param {Node} node */
  const kind = (node) =>
    `${node.nodeName} ${node instanceof Element && node.getAttribute("data-key")}`;
  /** @type {Map<string, Node[]>} */
  const spare = new Map();
  for (const node of parent.childNodes) {
    spare.set(kind(node), [...(spare.get(kind(node)) ?? []), node]);
  }
  const nodes = [...wanted.childNodes].map((model) =>
    patch(spare.get(kind(model))?.shift(), model),
  );
  for (const unused of [...spare.values()].flat()) parent.removeChild(unused);
  nodes.forEach((node, index) => {
    const there = parent.childNodes[index] ?? null;
    if (there !== node) parent.insertBefore(node, there);
  });
}

/**
 * @param {Node | undefined} node
 * @param {Node} model
 */
function patch(node, model) {
  if (node === undefined) return model;
  if (node instanceof Element && model instanceof Element) {
    for (const name of node.getAttributeNames()) {
      if (!model.hasAttribute(name)) node.removeAttribute(name);
    }
    for (const { name, value } of model.attributes) {
      if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    }
    if (node instanceof HTMLElement && model instanceof HTMLElement) node.onclick = model.onclick;
    patchChildren(node, model);
  } else if (node.nodeValue !== model.nodeValue) {
    node.nodeValue = model.nodeValue;
  }
  return node;
}

/** @param {Place} place */
export function linkTo(place) {
  return `#${new URLSearchParams(Object.entries(place).filter(([, value]) => value))}`;
}

/**
 * @param {Place} place
 * @param {string[]} names
 */
export function pick(place, names) {
  return Object.fromEntries(
    Object.entries(place).filter(([name, it]) => it && names.includes(name)),
  );
}

/**
 * @param {string} id Of a form.
 * @returns {Place}
 */
export function fieldsOf(id) {
  const fields = [...new FormData(find(id, HTMLFormElement))];
  return Object.fromEntries(fields.map(([name, value]) => [name, String(value).trim()]));
}

/**
 * @param {string} label
 * @param {() => void} onclick
 * @param {Attributes} attributes
 */
export function button(label, onclick, attributes = {}) {
  return h("button", { type: "button", onclick, ...attributes }, label);
}

/**
 * A word in the colour of a class or a state.
 *
 * @param {string} tone
 * @param {string} text
 */
export function tag(tone, text = tone.replaceAll("_", " ")) {
  return h("span", { class: "tag", "data-tone": tone }, text);
}

/**
 * @param {string[]} headings One that starts with `#` is over numbers.
 * @param {Child[][]} rows
 * @param {string[]} keys
 */
export function table(headings, rows, keys = []) {
  /** @param {number} column */
  const style = (column) => ({ class: headings[column]?.startsWith("#") ? "number" : null });
  const labels = headings.map((text) => text.replace("#", ""));
  const head = labels.map((label, column) => h("th", style(column), label));
  const body = rows.map((cells, row) =>
    h(
      "tr",
      { "data-key": keys[row] ?? null },
      ...cells.map((cell, at) => h("td", { ...style(at), "data-label": labels[at] ?? null }, cell)),
    ),
  );
  const whole = h("table", {}, h("thead", {}, h("tr", {}, ...head)), h("tbody", {}, ...body));
  return h("div", { class: "table" }, whole);
}

/** @param {...Child} words */
export function nothing(...words) {
  return h("p", { class: "nothing" }, ...words);
}
