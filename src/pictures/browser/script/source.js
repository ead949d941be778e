// The source of the chosen function.

import { add, addQuery, baseName } from "./elements.js";
import { NO_COST, addCode, choosePart, costliest } from "./heat.js";
import { sourceQuery } from "./sql.js";
/** @import { State, TextId } from "./types.js" */

/** Lines that stay unfolded on each side of one that has samples. */
const CONTEXT_LINES = 4;

/**
 * @param {State} state
 * @param {HTMLElement} pane
 * @param {{file?: TextId, line?: number, showsEdited?: boolean}} wanted By default, the hottest file and line.
 */
export function showSource(state, pane, wanted = {}) {
  const { data, chosen } = state;
  const found = choosePart(pane, "Source", chosen.lines, {
    wanted: wanted.file,
    nameOf: (file) => baseName(state, file),
    show: (file) => showSource(state, pane, { file }),
  });
  if (!found) {
    const isCompiled = chosen.kind === "program" || chosen.kind === "library";
    const reason = isCompiled ? "It has no debug information. Build it with -g." : "No lines are known for this code.";
    add(pane, "div", "faint", reason);
    return;
  }
  const { part: file, costs } = found;
  const path = data.texts[file];
  /** @type {Record<number, string>} */
  let lines = {};
  if (!Object.hasOwn(data.sources, path)) {
    add(pane, "div", "faint", `The page does not have the text of ${path}.`);
  } else if (data.sources[path].isEdited && !wanted.showsEdited) {
    const notice = add(pane, "div", "notice", "This file is newer than the build, so its lines may have moved. ");
    add(notice, "button", "", "Show it").onclick = () => showSource(state, pane, { ...wanted, file, showsEdited: true });
  } else {
    lines = data.sources[path].lines;
  }

  const sampled = [...costs.keys()];
  const warm = new Set();
  for (const line of sampled) {
    for (let near = line - CONTEXT_LINES; near <= line + CONTEXT_LINES; near++) warm.add(near);
  }
  const [first, last] = [sampled[0] - CONTEXT_LINES, sampled[sampled.length - 1] + CONTEXT_LINES];
  const known = Object.keys(lines).map(Number).filter((line) => line >= first && line <= last);
  const positions = [...new Set([...sampled, ...known])].sort((a, b) => a - b);
  const codeRows = positions.map((position) => ({
    position,
    cost: costs.get(position) ?? NO_COST,
    isCold: !warm.has(position),
    /** @param {HTMLElement} row */
    fill(row) {
      row.classList.toggle("chosen", position === wanted.line);
      add(row, "td", "number faint", String(position));
      add(row, "td", "text", lines[position] ?? "");
    },
  }));
  const opening = wanted.line ?? costliest(costs);
  addCode(state, pane, codeRows, { opening, noun: "lines", place: "line", textColumns: 1 });
  if (!state.showsInlined && state.view.profiles.length > 1) {
    add(pane, "div", "faint", "A line's self includes the calls inlined there. Show inlined calls to see their lines.");
  }
  addQuery(state, pane, sourceQuery(state, file));
}
