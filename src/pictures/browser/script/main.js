// Lays out the panes, and keeps them on the view and the function that the reader chose.

import { add, amount, amountAndShare, baseName } from "./elements.js";
import { FlameGraph } from "./flame.js";
import { FunctionList, showNeighbours } from "./functions.js";
import { showInstructions } from "./instructions.js";
import { showSource } from "./source.js";
/** @import { Data, State } from "./types.js" */

const LEGEND = { program: "program", library: "library", kernel: "kernel", jit: "JIT" };

/**
 * @param {string} packed JSON, compressed with zlib, in base64.
 * @returns {Promise<Data>}
 */
function unpack(packed) {
  const bytes = atob(packed);
  const compressed = new Uint8Array(bytes.length);
  for (let index = 0; index < bytes.length; index++) compressed[index] = bytes.charCodeAt(index);
  const source = new ReadableStream({
    start(controller) {
      controller.enqueue(compressed);
      controller.close();
    },
  });
  return new Response(source.pipeThrough(new DecompressionStream("deflate"))).json();
}

/**
 * @param {HTMLElement} container
 * @param {Data} data
 */
function addTools(container, { views }) {
  const tools = add(container, "div", "tools");
  const viewMenu = Object.assign(add(tools, "select", "views"), { ariaLabel: "Samples" });
  for (const view of views) add(viewMenu, "option", "", `${view.label}: ${amount(view, view.profiles[0].whole)}`);
  const label = add(tools, "label");
  const inlined = Object.assign(add(label, "input"), { type: "checkbox", disabled: views[0].profiles.length < 2 });
  label.append(" Show inlined calls");
  if (inlined.disabled) label.title = "No sample is in an inlined call that debug information describes";
  for (const [kind, name] of Object.entries(LEGEND)) add(tools, "span", `dot ${kind}`, name);
  add(tools, "span", "grow");
  const found = add(tools, "output");
  const search = add(tools, "input");
  Object.assign(search, { type: "search", placeholder: "Search: text or /regex/", ariaLabel: "Search" });
  return { viewMenu, inlined, found, search, zoomOut: add(tools, "button", "", "Reset zoom") };
}

/**
 * Adds the panes about one function, and gives what fills them for the chosen one.
 * @param {State} state
 * @param {HTMLElement} panes
 */
function addDetail(state, panes) {
  const detail = add(panes, "div", "detail");
  const [title, subtitle] = [add(detail, "h2"), add(detail, "div", "faint")];
  const [neighbours, code] = [add(detail, "div", "pair"), add(panes, "div", "pair code")];
  const [callers, callees] = [add(neighbours, "div", "pane callers"), add(neighbours, "div", "pane callees")];
  const [source, instructions] = [add(code, "div", "pane source"), add(code, "div", "pane instructions")];
  return () => {
    const { name, dso, definedIn, self, total } = state.chosen;
    title.textContent = state.data.texts[name];
    const facts = [
      state.data.texts[dso],
      definedIn === null ? "" : baseName(state, definedIn),
      `self ${amountAndShare(state, self)}`,
      `total ${amountAndShare(state, total)}`,
      "shares below are of this total",
    ];
    subtitle.textContent = facts.filter(Boolean).join(" · ");
    showNeighbours(state, callers, "callers");
    showNeighbours(state, callees, "callees");
    showSource(state, source);
    showInstructions(state, instructions, (file, line) => showSource(state, source, { file, line }));
  };
}

/**
 * Sets the state's matches, and gives the words that report them.
 * @param {State} state
 * @param {string} query Plain text in any case, or /a regular expression/.
 */
function findMatches(state, query) {
  state.matches = undefined;
  if (!query) return "";
  const pattern = /^\/(.+)\/$/.exec(query)?.[1];
  let expression;
  try {
    expression = pattern === undefined ? undefined : new RegExp(pattern);
  } catch {
    return "Not a regular expression";
  }
  state.matches = new Set();
  for (const func of state.profile.functions) {
    const name = state.data.texts[func.name];
    if (expression ? expression.test(name) : name.toLowerCase().includes(query.toLowerCase())) state.matches.add(func);
  }
  return `${state.matches.size} found`;
}

/**
 * In the page's other tables, makes each name in a column `symbol` lead to its function, if only one has that name.
 * @param {Data} data
 * @param {(position: number) => void} show Takes a position in the first profile of the first view.
 */
function linkTables({ texts, views }, show) {
  /** @type {Map<string | null, number | undefined>} */
  const positions = new Map();
  for (const [position, { name }] of views[0].profiles[0].functions.entries()) {
    positions.set(texts[name], positions.has(texts[name]) ? undefined : position);
  }
  for (const table of document.querySelectorAll(".rows table")) {
    const column = [...table.querySelectorAll("th")].findIndex((cell) => cell.textContent === "symbol");
    for (const cell of table.querySelectorAll(`td:nth-child(${column + 1})`)) {
      const position = positions.get(cell.textContent);
      if (position === undefined) continue;
      cell.classList.add("link");
      cell.addEventListener("click", () => show(position));
    }
  }
}

/**
 * Fills the container, which then gets the event `ready`.
 * @param {HTMLElement} container
 * @param {string} packed
 */
export async function browseProfile(container, packed) {
  const data = await unpack(packed);
  const [view] = data.views;
  const [profile] = view.profiles;
  /** @type {State} */
  const state = {
    data,
    view,
    profile,
    showsInlined: false,
    chosen: profile.functions[0],
    choose(func) {
      state.chosen = func;
      showDetail();
      flame.mark();
      list.mark();
    },
  };
  const { viewMenu, inlined, found, search, zoomOut } = addTools(container, data);
  const flame = new FlameGraph(state, add(container, "div", "pane graph"), zoomOut);
  const panes = add(container, "div", "panes");
  const list = new FunctionList(state, add(panes, "div", "pane functions"));
  const showDetail = addDetail(state, panes);

  /** Follows the tools. In the same view, the chosen function stays if its name tells which it is. */
  function showProfile() {
    const { view: before, chosen } = state;
    state.view = data.views[viewMenu.selectedIndex];
    state.showsInlined = inlined.checked;
    state.profile = state.view.profiles[Number(inlined.checked)];
    const { functions } = state.profile;
    const namesakes = functions.filter((func) => func.name === chosen.name && func.dso === chosen.dso);
    found.textContent = findMatches(state, search.value);
    flame.show();
    list.show();
    state.choose(state.view === before && namesakes.length === 1 ? namesakes[0] : functions[0]);
  }

  viewMenu.onchange = inlined.onchange = showProfile;
  search.oninput = () => {
    found.textContent = findMatches(state, search.value);
    flame.mark();
    list.show();
  };
  showProfile();
  if (document.readyState === "loading") {
    await new Promise((resolve) => document.addEventListener("DOMContentLoaded", resolve));
  }
  linkTables(data, (position) => {
    viewMenu.selectedIndex = 0;
    inlined.checked = false;
    showProfile();
    state.choose(profile.functions[position]);
    container.scrollIntoView();
  });
  container.dispatchEvent(new Event("ready", { bubbles: true }));
}
