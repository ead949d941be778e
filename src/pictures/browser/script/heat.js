// What the panes of source and of instructions share: rows coloured by cost, with the cold ones folded.

import { add, addShare, addTable } from "./elements.js";
/** @import { InstructionCost, LineCost, State } from "./types.js" */

/**
 * @typedef {{self: number, total: number}} Cost
 * @typedef {object} CodeRow
 * @property {number} position A line's number, or an instruction's position in its function.
 * @property {Cost} cost
 * @property {boolean} isCold
 * @property {(row: HTMLElement) => void} fill Adds the cells that follow the costs.
 */

/** @type {Cost} */
export const NO_COST = { self: 0, total: 0 };
const SHORTEST_FOLD = 4;
const FAINTEST_HEAT = 0.07;
const HEAT_RANGE = 0.45;
/** How far down its pane the row that it opens at is. */
const OPENING_HEIGHT = 1 / 3;

/**
 * The key with the highest total.
 * @param {Map<number, {total: number}>} costs
 */
export function costliest(costs) {
  return [...costs].reduce((best, each) => (each[1].total > best[1].total ? each : best))[0];
}

/**
 * Starts a pane for one of a function's files or listings, with a menu of them all.
 * @param {HTMLElement} pane
 * @param {string} heading
 * @param {(LineCost | InstructionCost)[]} costs
 * @param {{wanted?: number, nameOf: (part: number) => string, show: (part: number) => void}} menu
 * @returns The part that was wanted, or else the costliest, with its costs by position. Nothing if there is none.
 */
export function choosePart(pane, heading, costs, { wanted, nameOf, show }) {
  pane.replaceChildren();
  const top = add(pane, "h3", "", heading);
  if (costs.length === 0) return undefined;
  const totals = new Map();
  for (const [part, , , total] of costs) totals.set(part, (totals.get(part) ?? 0) + total);
  /** @type {number[]} */
  const parts = [...totals.keys()].sort((a, b) => totals.get(b) - totals.get(a));
  const part = wanted !== undefined && totals.has(wanted) ? wanted : parts[0];
  const menu = add(top, "select");
  for (const each of parts) menu.append(new Option(nameOf(each), String(each), false, each === part));
  menu.ariaLabel = heading;
  menu.onchange = () => show(Number(menu.value));
  const own = costs.filter((cost) => cost[0] === part);
  return { part, costs: new Map(own.map(([, position, self, total]) => [position, { self, total }])) };
}

/**
 * Splits rows wherever they turn from cold to hot, or back.
 * @param {CodeRow[]} codeRows
 */
function runsOf(codeRows) {
  /** @type {CodeRow[][]} */
  const runs = [];
  for (const row of codeRows) {
    const run = runs.at(-1);
    if (run?.[0].isCold === row.isCold) run.push(row);
    else runs.push([row]);
  }
  return runs;
}

/**
 * Adds a table of code, scrolled to the row at `opening`. Its shares are of the chosen function's total.
 * @param {State} state
 * @param {HTMLElement} pane
 * @param {CodeRow[]} codeRows In order of position. Those that are missing have no samples.
 * @param {{opening: number, noun: string, place: string, textColumns: number}} look
 */
export function addCode(state, pane, codeRows, { opening, noun, place, textColumns }) {
  const { body } = addTable(pane, ["self", "total", place], Array(textColumns).fill(""));
  const hottest = codeRows.reduce((most, row) => Math.max(most, row.cost.total), 1);
  /** @param {CodeRow} codeRow */
  const heated = ({ position, cost, fill }) => {
    const row = add(null, "tr");
    row.dataset.position = String(position);
    addShare(state, row, cost.self, state.chosen.total);
    addShare(state, row, cost.total, state.chosen.total);
    fill(row);
    if (cost.total) row.style.background = `rgb(255 96 32 / ${FAINTEST_HEAT + (HEAT_RANGE * cost.total) / hottest})`;
    return row;
  };
  /** @param {string} text */
  const fold = (text, self = 0) => {
    const row = add(null, "tr", "fold");
    addShare(state, row, self, state.chosen.total);
    add(row, "td", "", `⋯ ${text}`).colSpan = 2 + textColumns;
    return row;
  };
  /** @param {number} count */
  const gap = (count) => (count > 0 ? [fold(`${count} ${noun} without samples`)] : []);
  /** @param {CodeRow[]} run */
  const unfolded = (run) =>
    run.flatMap((row, index) => [...gap(index ? row.position - run[index - 1].position - 1 : 0), heated(row)]);

  let next = codeRows[0].position;
  for (const run of runsOf(codeRows)) {
    const first = run[0].position;
    body.append(...gap(first - next));
    next = run[run.length - 1].position + 1;
    if (run[0].isCold && next - first >= SHORTEST_FOLD) {
      const self = run.reduce((sum, { cost }) => sum + cost.self, 0);
      const row = fold(`${next - first} cold ${noun}`, self);
      row.classList.add("link");
      row.onclick = () => row.replaceWith(...unfolded(run));
      body.append(row);
    } else {
      body.append(...unfolded(run));
    }
  }
  const scroller = body.closest(".scroll");
  const target = body.querySelector(`[data-position="${opening}"]`);
  if (scroller && target instanceof HTMLElement) {
    scroller.scrollTop = target.offsetTop - scroller.clientHeight * OPENING_HEIGHT;
  }
}
