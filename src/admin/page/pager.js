// Pages through a list whose API gives only a cursor to the next page.
// The address keeps the cursors that led here, which gives the way back and the position.

/** @import { Place } from "./dom.js" */
import { h, linkTo } from "./dom.js";
import { exact } from "./format.js";

const PAGE_SIZE = 50;

/** @param {Place} place */
function trail(place) {
  return place.after ? place.after.split(",") : [];
}

/**
 * @param {Place} place
 * @returns {Record<string, string>}
 */
export function pageQuery(place) {
  const after = trail(place).at(-1);
  return { limit: String(PAGE_SIZE), ...(after && { after }) };
}

/**
 * @param {Place} place
 * @param {number} shown
 * @param {number} total
 * @param {?string} next
 */
export function pager(place, shown, total, next) {
  const cursors = trail(place);
  if (cursors.length === 0 && next === null) return null;
  /**
   * @param {string} label
   * @param {string[]} to
   */
  const link = (label, to) =>
    h("a", { href: linkTo({ ...place, after: to.join(",") }), "data-key": label }, label);
  // The last page ends the list, whatever has come or gone since the first was read.
  const before = next === null ? total - shown : cursors.length * PAGE_SIZE;
  const range = shown > 0 ? `${exact(before + 1)}–${exact(before + shown)}` : "Past the last";
  return h(
    "nav",
    { class: "heading pager", "aria-label": "Pages" },
    h("span", { class: "aside" }, `${range} of ${exact(total)}`),
    cursors.length > 1 && link("Newest", []),
    cursors.length > 0 && link("Newer", cursors.slice(0, -1)),
    next && link("Older", [...cursors, next]),
  );
}
