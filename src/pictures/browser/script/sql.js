// The SQL that gives the numbers of each pane.

/** @import { Listing, State, TextId } from "./types.js" */

/** @param {string} text */
function quoted(text) {
  return `'${text.replaceAll("'", "''")}'`;
}

/** @param {State} state */
function sampleRows({ data, view }) {
  return `FROM ${data.samples} WHERE ${view.condition}`;
}

/**
 * A call of one of the functions that summarize samples.
 * @param {State} state
 * @param {string} name
 * @param {string[]} more Its further arguments.
 */
function summary(state, name, ...more) {
  const inline = state.showsInlined ? ["inline => true"] : [];
  return `${name}(${[`(${sampleRows(state)})`, ...more, ...inline].join(", ")})`;
}

/**
 * Defines `stacks`, whose `calls` are the frames that count as functions, leaf first.
 * @param {State} state
 */
function withStacks(state) {
  const calls = state.showsInlined ? "frames" : "list_filter(frames, f -> NOT f.inlined)";
  return `WITH stacks AS (\n  SELECT period, ${calls} AS calls\n  ${sampleRows(state)})`;
}

/**
 * Whether a frame is of the chosen function. Its name is enough, unless another function has that too.
 * @param {State} state
 * @param {string} frame
 */
function isChosen({ data: { texts }, profile, chosen }, frame) {
  const { name, dso, isNamed, address, definedIn } = chosen;
  const tests = [isNamed ? `${frame}.symbol = ${quoted(texts[name])}` : `${frame}.symbol IS NULL`];
  const namesakes = profile.functions.filter((func) => func !== chosen && (isNamed ? func.name === name : !func.isNamed));
  if (namesakes.some((func) => func.dso !== dso)) {
    tests.push(texts[dso] ? `ends_with(${frame}.file, ${quoted(texts[dso])})` : `${frame}.file IS NULL`);
  }
  if (namesakes.some((func) => func.dso === dso)) {
    if (address !== null) tests.push(`${frame}.function_address = ${address}`);
    else if (definedIn !== null) tests.push(`${frame}.function_file = ${quoted(texts[definedIn])}`);
  }
  return tests.join(" AND ");
}

/**
 * Defines `inside`: the stacks that have the chosen function, with the position of its `innermost` frame.
 * @param {State} state
 */
function withChosen(state) {
  return `${withStacks(state)},
marked AS (
  SELECT *, list_transform(calls, f -> coalesce(${isChosen(state, "f")}, false)) AS is_it FROM stacks),
inside AS (
  SELECT *, array_position(is_it, true) AS innermost FROM marked WHERE array_has(is_it, true))`;
}

/** @param {State} state */
export function flameQuery(state) {
  return `SELECT repeat('  ', depth) || symbol AS calls, total\nFROM ${summary(state, "call_tree")}\nORDER BY id;`;
}

/**
 * @param {State} state
 * @param {"self" | "total"} order
 */
export function functionsQuery(state, order) {
  return `SELECT self, total, symbol, dso\nFROM ${summary(state, "functions")}\nORDER BY ${order} DESC;`;
}

/** @param {State} state */
export function callersQuery(state) {
  const { data, profile, chosen } = state;
  const name = data.texts[chosen.name];
  // `callers` also takes a function's overloads and clones for it, and fails where there is no caller.
  const isAmbiguous = profile.functions.some((func) => func !== chosen && data.texts[func.name].startsWith(name));
  if (chosen.isNamed && chosen.callers.length > 0 && !isAmbiguous) {
    return `SELECT caller, cost\nFROM ${summary(state, "callers", quoted(name))};`;
  }
  return `${withChosen(state)}
SELECT calls[innermost + array_position(is_it[innermost + 1:], false)].symbol AS caller, sum(period) AS cost
FROM inside WHERE array_has(is_it[innermost + 1:], false) GROUP BY caller ORDER BY cost DESC;`;
}

/** @param {State} state */
export function calleesQuery(state) {
  return `${withChosen(state)}
SELECT calls[innermost - 1].symbol AS callee, sum(period) AS cost
FROM inside WHERE innermost > 1 GROUP BY callee ORDER BY cost DESC;`;
}

/**
 * @param {State} state
 * @param {TextId} file
 */
export function sourceQuery(state, file) {
  /** @param {string} frame */
  const isHere = (frame) => `${isChosen(state, frame)} AND ${frame}.source_file = ${quoted(state.data.texts[file])}`;
  return `${withStacks(state)},
lines AS (
  SELECT period, calls[1] AS leaf, unnest(array_distinct(list_transform(
    list_filter(calls, f -> ${isHere("f")}), f -> f.line))) AS line
  FROM stacks)
SELECT line, sum(if(${isHere("leaf")} AND leaf.line = line, period, 0)) AS self, sum(period) AS total
FROM lines WHERE line IS NOT NULL GROUP BY line ORDER BY line;`;
}

/**
 * @param {State} state
 * @param {Listing} listing
 */
export function instructionsQuery(state, { file, start }) {
  return `${withStacks(state)},
costs AS (
  SELECT calls[1].address AS address, sum(period) AS self FROM stacks
  WHERE ${isChosen(state, "calls[1]")} AND calls[1].file = ${quoted(file)} GROUP BY 1)
-- The total of a call adds the stacks that return to the address after it.
SELECT self, address, assembly, block, line
FROM analyze(${quoted(`${file}:${start}`)}) LEFT JOIN costs USING (address) ORDER BY index;`;
}
