// The instructions of the chosen function.

import { add, addQuery, baseName } from "./elements.js";
import { NO_COST, addCode, choosePart, costliest } from "./heat.js";
import { instructionsQuery } from "./sql.js";
/** @import { State, TextId } from "./types.js" */

/** A block with less of its function's cost is folded. */
const COLD_SHARE = 0.01;
const MENU_LETTERS = 100;

/**
 * @param {State} state
 * @param {HTMLElement} pane
 * @param {(file: TextId, line: number) => void} showLine
 * @param {number} [wanted] A listing. An inlined function has instructions in each function that holds it.
 */
export function showInstructions(state, pane, showLine, wanted) {
  const { data, chosen } = state;
  const listed = chosen.instructions.filter(([listing]) => listing in data.listings);
  const found = choosePart(pane, "Instructions", listed, {
    wanted,
    nameOf: (listing) => `in ${data.texts[data.listings[listing].name].slice(0, MENU_LETTERS)}`,
    show: (listing) => showInstructions(state, pane, showLine, listing),
  });
  if (!found) {
    const reason =
      chosen.kind === "kernel" || chosen.kind === "jit"
        ? "A recording does not hold kernel or JIT code."
        : "The page has those of the costliest functions, in x86-64 binaries that were on its machine.";
    add(pane, "div", "faint", reason);
    return;
  }
  const { part, costs } = found;
  const listing = data.listings[part];
  const blocks = new Map();
  for (const [position, , , block] of listing.rows) {
    blocks.set(block, { total: (blocks.get(block)?.total ?? 0) + (costs.get(position)?.total ?? 0) });
  }
  const hottestBlock = costliest(blocks);
  const leastWarm = Math.min(COLD_SHARE * chosen.total, blocks.get(hottestBlock).total);
  const codeRows = listing.rows.map(([position, address, assembly, block, file, line, callee], index) => ({
    position,
    block,
    cost: costs.get(position) ?? NO_COST,
    isCold: blocks.get(block).total < leastWarm,
    /** @param {HTMLElement} row */
    fill(row) {
      row.classList.toggle("block", codeRows[index - 1]?.block !== block);
      add(row, "td", "number faint", address);
      const cell = add(row, "td", "name", assembly);
      if (callee !== null) add(cell, "span", "faint", `  ${data.texts[callee]}`);
      cell.title = cell.textContent ?? "";
      const location = add(row, "td", "faint location");
      if (file === null || line === null) return;
      location.textContent = location.title = `${baseName(state, file)}:${line}`;
      if (chosen.lines.some((cost) => cost[0] === file && cost[1] === line)) {
        location.classList.add("link");
        location.onclick = () => showLine(file, line);
      }
    },
  }));
  const inHottest = codeRows.filter((row) => row.block === hottestBlock);
  const opening = costliest(new Map(inHottest.map((row) => [row.position, row.cost])));
  addCode(state, pane, codeRows, { opening, noun: "instructions", place: "address", textColumns: 2 });
  addQuery(state, pane, instructionsQuery(state, listing));
}
