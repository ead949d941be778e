/* exported drawFlames */
/**
 * @typedef {[name: number, depth: number, total: number, color?: string, remark?: string]} FlameRow Each comes before
 *   its callees. Only a differential graph has a colour, and a remark on the change.
 * @typedef {{heading: string, multiples: [number, string][], spans: FlameRow[]}} FlameRows
 * @typedef {{index: number, end: number, name: number, depth: number, total: number, color?: string, remark: string,
 *   parent?: FlameSpan, start: number, inCallees: number}} FlameSpan
 */

/**
 * Draws one flame graph for each event.
 * @param {HTMLElement} container
 * @param {{names: string[], briefs: string[], colors: string[], graphs: FlameRows[]}} data
 */
function drawFlames(container, data) {
  "use strict";
  const ROW = 18;
  const HINT = "Click a frame to zoom in, and Escape to zoom out.";

  /**
   * @template {keyof HTMLElementTagNameMap} Tag
   * @param {Node} parent
   * @param {Tag} tag
   * @param {object} properties
   * @returns {HTMLElementTagNameMap[Tag]}
   */
  const add = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));
  /** @type {(part: number, whole: number) => string} */
  const percent = (part, whole) => `${((100 * part) / whole).toFixed(2)}%`;

  /** @type {WeakMap<EventTarget, FlameSpan>} */
  const spanOf = new WeakMap();

  /**
   * @param {string} query Plain text in any case, or /a regular expression/.
   * @returns {(name: string) => boolean}
   */
  function matcher(query) {
    const pattern = /^\/(.+)\/$/.exec(query);
    if (!pattern) return (name) => query !== "" && name.toLowerCase().includes(query.toLowerCase());
    const expression = new RegExp(pattern[1]);
    return (name) => expression.test(name);
  }

  for (const { heading, multiples, spans: rows } of data.graphs) {
    /** @type {FlameSpan[]} */
    const callers = [];
    /** @type {FlameSpan[]} */
    const spans = rows.map(([name, depth, total, color, remark = ""], index) => {
      const parent = callers[depth - 1];
      const start = parent ? parent.start + parent.inCallees : 0;
      if (parent) parent.inCallees += total;
      return (callers[depth] = { index, name, depth, total, color, remark, parent, start, inCallees: 0, end: index + 1 });
    });
    // A span's callees are those from its own index up to its end.
    for (const { parent, end } of spans.toReversed()) {
      if (parent) parent.end = Math.max(parent.end, end);
    }
    const root = spans[0];

    const graph = add(container, "div", { className: "graph", tabIndex: -1, style: "outline: none" });
    const tools = add(graph, "div", { className: "tools" });
    add(tools, "span", { className: "heading", textContent: heading });
    const found = add(tools, "output", {});
    const search = add(tools, "input", { type: "search", placeholder: "Search: text or /regex/", ariaLabel: "Search" });
    const reset = add(tools, "button", { type: "button", textContent: "Reset zoom" });
    const frames = add(add(graph, "div", { className: "view" }), "div", { className: "frames" });
    const details = add(graph, "div", { className: "details", textContent: HINT });
    let focus = root;
    /** @type {boolean[]} */
    let matches = [];

    /** @param {number} value */
    const amount = (value) => {
      const [factor, suffix] = multiples.findLast(([factor]) => value >= factor) ?? multiples[0];
      return `${Number((value / factor).toPrecision(4))}${suffix}`;
    };
    /** @param {FlameSpan} span */
    const describe = ({ name, total, remark, inCallees }) => {
      const self = Math.max(total - inCallees, 0);
      return `${data.names[name]}: ${amount(total)} (${percent(total, root.total)})${remark}, ` +
        `self ${amount(self)} (${percent(self, root.total)})`;
    };

    function draw() {
      const drawn = document.createDocumentFragment();
      const pixels = frames.clientWidth || 1200;
      const least = (focus.total * 0.5) / pixels;
      let deepest = 0;
      /** @type {(span: FlameSpan, from: number, share: number, kind: string) => void} */
      const place = (span, from, share, kind) => {
        const frame = add(drawn, "div", { className: `frame ${kind}` });
        spanOf.set(frame, span);
        const letters = (share * pixels) / 7;
        const name = data.names[span.name];
        if (letters > 4) frame.textContent = name.length > letters ? data.briefs[span.name] : name;
        frame.classList.toggle("match", matches[span.name] === true);
        Object.assign(frame.style, {
          left: `${100 * from}%`,
          width: `${100 * share}%`,
          bottom: `${ROW * span.depth}px`,
          background: span.color ?? data.colors[span.name],
        });
        deepest = Math.max(deepest, span.depth);
      };
      for (let span = focus.parent; span; span = span.parent) place(span, 0, 1, "caller");
      for (let index = focus.index; index < focus.end; ) {
        const span = spans[index];
        if (span.total >= least) place(span, (span.start - focus.start) / focus.total, span.total / focus.total, "");
        index = span.total >= least ? index + 1 : span.end;
      }
      // The height only grows, so that a zoom leaves the frames under the pointer.
      frames.style.height = `${Math.max(ROW * (deepest + 1), frames.clientHeight)}px`;
      frames.replaceChildren(drawn);
      reset.disabled = focus === root;
    }

    /** @param {FlameSpan} span */
    const zoom = (span) => {
      focus = span;
      draw();
    };

    search.oninput = () => {
      try {
        matches = data.names.map(matcher(search.value));
      } catch {
        found.textContent = "Not a regular expression";
        return;
      }
      matches[root.name] = false;
      // A stack counts once, however many of its frames match.
      let total = 0;
      for (let index = 0; index < spans.length; ) {
        const span = spans[index];
        if (matches[span.name]) total += span.total;
        index = matches[span.name] ? span.end : index + 1;
      }
      found.textContent = search.value ? `Matched ${percent(total, root.total)}` : "";
      draw();
    };
    frames.onclick = ({ target }) => {
      const span = target && spanOf.get(target);
      if (span) zoom(span);
    };
    frames.onmouseover = ({ target }) => {
      const span = target && spanOf.get(target);
      if (span && target instanceof HTMLElement) details.textContent = target.title = describe(span);
    };
    frames.onmouseleave = () => (details.textContent = HINT);
    reset.onclick = () => zoom(root);
    graph.onkeydown = ({ key }) => key === "Escape" && zoom(root);
    draw();
  }
}
