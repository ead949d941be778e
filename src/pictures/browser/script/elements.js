// Elements and numbers. Text from the profile goes in through `textContent`, so none of it is ever markup.

/** @import { Func, State, TextId, View } from "./types.js" */

const SIGNIFICANT_DIGITS = 4;
/** In a table, a longer name loses its parameters. */
const NAME_LETTERS = 40;

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Element | DocumentFragment | null} parent
 * @param {Tag} tag
 */
export function add(parent, tag, className = "", text = "") {
  const element = Object.assign(document.createElement(tag), { className, textContent: text });
  parent?.append(element);
  return element;
}

/**
 * @param {number} cost
 * @param {number} whole
 */
export function percent(cost, whole) {
  return `${(whole ? (100 * cost) / whole : 0).toFixed(2)}%`;
}

/**
 * @param {View} view
 * @param {number} cost
 */
export function amount({ multiples }, cost) {
  const [factor, suffix] = multiples.findLast(([least]) => cost >= least) ?? multiples[0];
  return `${Number((cost / factor).toPrecision(SIGNIFICANT_DIGITS))}${suffix}`;
}

/**
 * @param {State} state
 * @param {number} cost
 */
export function amountAndShare({ view, profile }, cost) {
  return `${amount(view, cost)} (${percent(cost, profile.whole)})`;
}

/**
 * @param {State} state
 * @param {TextId} path
 */
export function baseName({ data }, path) {
  return data.texts[path].slice(data.texts[path].lastIndexOf("/") + 1);
}

/**
 * @param {State} state
 * @param {Func} func
 * @param {number} letters How many there is room for.
 */
export function shortName({ data }, func, letters) {
  return data.texts[data.texts[func.name].length > letters ? func.brief : func.name];
}

/**
 * @param {Element} pane
 * @param {string[]} numbers The headings of the columns of numbers, which come first.
 * @param {string[]} others
 */
export function addTable(pane, numbers, others) {
  const table = add(add(pane, "div", "scroll"), "table");
  const heading = add(add(table, "thead"), "tr");
  const cells = numbers.map((name) => add(heading, "th", "number", name));
  for (const name of others) add(heading, "th", "", name);
  return { cells, body: add(table, "tbody") };
}

/**
 * A cell with a share, whose tooltip is the cost itself.
 * @param {State} state
 * @param {Element} row
 * @param {number} cost
 * @param {number} whole
 */
export function addShare(state, row, cost, whole) {
  const cell = add(row, "td", "number", cost ? percent(cost, whole) : "");
  cell.dataset.cost = String(cost);
  cell.title = cost ? amount(state.view, cost) : "";
}

/**
 * Ends a row with a function's name, and makes the row lead to it.
 * @param {State} state
 * @param {HTMLElement} row
 * @param {Func} func
 */
export function addFunction(state, row, func) {
  const cell = add(row, "td", `name dot ${func.kind}`, shortName(state, func, NAME_LETTERS));
  cell.title = `${state.data.texts[func.name]}\n${state.data.texts[func.dso]}`;
  row.classList.add("link");
  row.onclick = () => state.choose(func);
}

/**
 * Ends a pane with its SQL. Once opened, that stays open when the pane is drawn again.
 * @param {State} state
 * @param {HTMLElement} pane
 * @param {string} sql
 */
export function addQuery({ data }, pane, sql) {
  const details = add(pane, "details");
  add(details, "summary", "", "SQL");
  add(details, "pre", "", sql);
  if (data.definitions) {
    const first = add(details, "details");
    add(first, "summary", "", "Run this first");
    add(first, "pre", "", data.definitions.trimEnd());
  }
  details.open = pane.classList.contains("shows-sql");
  details.ontoggle = () => pane.classList.toggle("shows-sql", details.open);
}
