// The list of functions, and the callers and callees of the chosen one.

import { add, addFunction, addQuery, addShare, addTable, amount } from "./elements.js";
import { calleesQuery, callersQuery, functionsQuery } from "./sql.js";
/** @import { Func, State } from "./types.js" */

const LISTED_FUNCTIONS = 300;

export class FunctionList {
  /** @type {"self" | "total"} */
  order = "self";
  /** @type {Map<Func, HTMLElement>} */
  rows = new Map();

  /**
   * @param {State} state
   * @param {HTMLElement} pane
   */
  constructor(state, pane) {
    this.state = state;
    this.pane = pane;
  }

  show() {
    const { state, pane, order } = this;
    const { profile, matches } = state;
    pane.replaceChildren();
    add(pane, "h3", "", "Functions");
    const { cells, body } = addTable(pane, ["self", "", "total"], ["function"]);
    this.sortOnClick(cells[0], "self");
    this.sortOnClick(cells[2], "total");
    const all = profile.functions.filter((func) => matches?.has(func) ?? true).sort((a, b) => b[order] - a[order]);
    this.rows.clear();
    for (const func of all.slice(0, LISTED_FUNCTIONS)) {
      const row = add(body, "tr");
      addShare(state, row, func.self, profile.whole);
      add(row, "td", "number faint", func.self ? amount(state.view, func.self) : "");
      addShare(state, row, func.total, profile.whole);
      addFunction(state, row, func);
      this.rows.set(func, row);
    }
    this.mark();
    const notes = [];
    if (all.length > LISTED_FUNCTIONS) notes.push(`Search finds ${all.length - LISTED_FUNCTIONS} more.`);
    if (profile.leftOut) notes.push(`The page leaves out the ${profile.leftOut} coldest.`);
    add(pane, "div", "faint", notes.join(" "));
    addQuery(state, pane, functionsQuery(state, order));
  }

  mark() {
    for (const [func, row] of this.rows) row.classList.toggle("chosen", func === this.state.chosen);
  }

  /**
   * @param {HTMLElement} heading
   * @param {"self" | "total"} order
   */
  sortOnClick(heading, order) {
    heading.classList.add("link");
    if (this.order === order) heading.append(" ▾");
    heading.onclick = () => {
      this.order = order;
      this.show();
    };
  }
}

/**
 * @param {State} state
 * @param {HTMLElement} pane
 * @param {"callers" | "callees"} side
 */
export function showNeighbours(state, pane, side) {
  const { chosen, profile } = state;
  pane.replaceChildren();
  add(pane, "h3", "", side === "callers" ? "Callers" : "Callees");
  if (chosen[side].length === 0) {
    add(pane, "div", "faint", "None in any sample.");
  } else {
    const { body } = addTable(pane, ["total", ""], ["function"]);
    for (const [position, cost] of chosen[side].toSorted((a, b) => b[1] - a[1])) {
      const row = add(body, "tr");
      addShare(state, row, cost, chosen.total);
      add(row, "td", "number faint", amount(state.view, cost));
      if (position === null) add(row, "td", "name faint", "functions that the page leaves out");
      else addFunction(state, row, profile.functions[position]);
    }
  }
  addQuery(state, pane, side === "callers" ? callersQuery(state) : calleesQuery(state));
}
