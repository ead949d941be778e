// The flame graph: callers below, callees above, and width by cost.

import { add, addQuery, amountAndShare, shortName } from "./elements.js";
import { flameQuery } from "./sql.js";
/** @import { Func, Profile, State } from "./types.js" */

/**
 * @typedef {object} Span One frame. Its callees are the spans after `index` and before `end`.
 * @property {Func} func
 * @property {number} depth
 * @property {number} total
 * @property {boolean} isInlined
 * @property {number} start The cost of all that lies to its left.
 * @property {number} inCallees
 * @property {number} index
 * @property {number} end
 * @property {Span} [parent]
 */

const ROW_PIXELS = 18;
const LETTER_PIXELS = 7;
const NARROWEST_FRAME_PIXELS = 1.5;
const FEWEST_LETTERS = 4;
const FLAME_HINT = "Click a frame for its callers and code. Double-click zooms in, and Escape zooms out.";

/** @param {Profile} profile */
function layOutSpans(profile) {
  /** @type {Span[]} */
  const path = [];
  let inOutermost = 0;
  const spans = profile.spans.map(([position, depth, total, isInlined], index) => {
    const parent = path[depth - 1];
    const start = parent ? parent.start + parent.inCallees : inOutermost;
    if (parent) parent.inCallees += total;
    else inOutermost += total;
    const func = profile.functions[position];
    path[depth] = { func, depth, total, isInlined: isInlined === 1, start, inCallees: 0, index, end: index + 1, parent };
    return path[depth];
  });
  for (const { parent, end } of spans.toReversed()) {
    if (parent) parent.end = Math.max(parent.end, end);
  }
  return spans;
}

export class FlameGraph {
  /** @type {Span[]} */
  spans = [];
  /** @type {Span | undefined} */
  zoomed;
  /** @type {WeakMap<EventTarget, Span>} */
  spanOf = new WeakMap();

  /**
   * @param {State} state
   * @param {HTMLElement} pane
   * @param {HTMLButtonElement} zoomOut
   */
  constructor(state, pane, zoomOut) {
    this.state = state;
    this.zoomOut = zoomOut;
    this.frames = add(add(pane, "div", "flame"), "div", "frames");
    this.status = add(pane, "div", "status faint", FLAME_HINT);
    this.notes = add(pane, "div");

    /** @param {(span: Span) => void} act */
    const onFrame = (act) => (/** @type {MouseEvent} */ event) => {
      const span = event.target && this.spanOf.get(event.target);
      if (span) act(span);
    };
    this.frames.onclick = onFrame((span) => state.choose(span.func));
    this.frames.ondblclick = onFrame((span) => this.zoom(span));
    this.frames.onmouseover = onFrame((span) => this.describe(span));
    this.frames.onmouseleave = () => (this.status.textContent = FLAME_HINT);
    zoomOut.onclick = () => this.zoom();
    document.addEventListener("keydown", ({ key }) => key === "Escape" && this.zoom());
    window.addEventListener("resize", () => this.draw());
  }

  /** Starts anew, with the state's profile. */
  show() {
    const { state, notes } = this;
    this.spans = layOutSpans(state.profile);
    this.zoom();
    notes.replaceChildren();
    if (state.profile.cutoff) {
      add(notes, "div", "faint", `The page leaves out frames of up to ${amountAndShare(state, state.profile.cutoff)}.`);
    }
    addQuery(state, notes, flameQuery(state));
  }

  /** Marks the frames of the chosen function, and those that the search found. */
  mark() {
    for (const frame of this.frames.children) {
      const func = this.spanOf.get(frame)?.func;
      frame.classList.toggle("chosen", func === this.state.chosen);
      frame.classList.toggle("match", func !== undefined && this.state.matches?.has(func) === true);
    }
  }

  /** @param {Span} span */
  describe({ func, total, isInlined }) {
    const { texts } = this.state.data;
    const name = texts[func.name] + (isInlined ? " (inlined)" : "");
    this.status.textContent = [amountAndShare(this.state, total), name, texts[func.dso]].filter(Boolean).join(" · ");
  }

  /** @param {Span} [span] Without one, it zooms out. */
  zoom(span) {
    this.zoomed = span;
    this.zoomOut.disabled = !span;
    this.draw();
  }

  draw() {
    const { state, spans, frames } = this;
    const focus = this.zoomed ?? { start: 0, total: state.profile.whole, index: 0, end: spans.length };
    const pixels = frames.clientWidth;
    const drawn = document.createDocumentFragment();
    let deepest = 0;
    /** @type {(span: Span, from: number, share: number) => HTMLElement} */
    const place = (span, from, share) => {
      const letters = (share * pixels) / LETTER_PIXELS;
      const name = letters > FEWEST_LETTERS ? shortName(state, span.func, letters) : "";
      const frame = add(drawn, "div", `frame ${span.func.kind}`, name);
      frame.classList.toggle("inlined", span.isInlined);
      frame.style.cssText = `left: ${100 * from}%; width: ${100 * share}%; bottom: ${ROW_PIXELS * span.depth}px`;
      this.spanOf.set(frame, span);
      deepest = Math.max(deepest, span.depth);
      return frame;
    };
    for (let span = this.zoomed?.parent; span; span = span.parent) place(span, 0, 1).classList.add("outer");
    let index = focus.index;
    while (index < focus.end) {
      const span = spans[index];
      const share = span.total / focus.total;
      const isVisible = share * pixels >= NARROWEST_FRAME_PIXELS;
      if (isVisible) place(span, (span.start - focus.start) / focus.total, share);
      index = isVisible ? index + 1 : span.end;
    }
    frames.style.height = `${ROW_PIXELS * (deepest + 1)}px`;
    frames.replaceChildren(drawn);
    this.mark();
  }
}
