// The data that data.rs writes, and what the panes share. This file is not part of the page.

/**
 * @typedef {number} TextId A position in `Data.texts`.
 * @typedef {[position: number | null, cost: number]} Neighbour Without a position, all those that the page left out.
 * @typedef {[file: TextId, line: number, self: number, total: number]} LineCost
 * @typedef {[listing: number, position: number, self: number, total: number]} InstructionCost
 * @typedef {[func: number, depth: number, total: number, isInlined: number]} SpanRow Each comes before its callees.
 * @typedef {[position: number, address: string, assembly: string, block: number, file: TextId | null,
 *   line: number | null, callee: TextId | null]} Instruction
 */

/**
 * @typedef {object} Func
 * @property {TextId} name
 * @property {TextId} brief The name without its parameters and template arguments.
 * @property {boolean} isNamed False where `name` only says which binary the code is in.
 * @property {TextId} dso
 * @property {"program" | "library" | "kernel" | "jit" | "unknown"} kind
 * @property {string | null} address Where it starts, in hexadecimal.
 * @property {TextId | null} definedIn
 * @property {number} self
 * @property {number} total
 * @property {Neighbour[]} callers
 * @property {Neighbour[]} callees
 * @property {LineCost[]} lines In order of file and line.
 * @property {InstructionCost[]} instructions
 */

/**
 * @typedef {object} Profile
 * @property {number} whole The cost of all its samples.
 * @property {Func[]} functions Highest self cost first.
 * @property {number} leftOut How many functions the page has no room for.
 * @property {SpanRow[]} spans The frames of the flame graph.
 * @property {number} cutoff Frames that cost this much or less are left out.
 */

/**
 * @typedef {object} View Samples whose periods may be added up.
 * @property {string} label
 * @property {string} condition The SQL that selects them.
 * @property {[factor: number, suffix: string][]} multiples The units in which a cost is written, rising.
 * @property {Profile[]} profiles With inlined calls folded; then, if any sample has one, with them shown.
 */

/**
 * @typedef {object} Listing
 * @property {TextId} name
 * @property {string} file
 * @property {string} start Its address, in hexadecimal.
 * @property {Instruction[]} rows A long listing has only the surroundings of its samples.
 */

/**
 * @typedef {object} Data
 * @property {string} samples What follows FROM in the SQL of each pane.
 * @property {string} definitions The statements that must run before that SQL.
 * @property {View[]} views
 * @property {string[]} texts
 * @property {Record<string, {isEdited: boolean, lines: Record<number, string>}>} sources By path.
 * @property {Record<number, Listing>} listings
 */

/**
 * @typedef {object} State What the reader has chosen to see.
 * @property {Data} data
 * @property {View} view
 * @property {boolean} showsInlined
 * @property {Profile} profile
 * @property {Func} chosen
 * @property {Set<Func>} [matches] What the search found.
 * @property {(func: Func) => void} choose Shows a function in every pane.
 */

export {};
