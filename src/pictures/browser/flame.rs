//! The call tree of a flame graph, and the widest of its frames.

use perfql_base::stacks::{FunctionId, Functions};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy)]
pub struct Span {
    pub function: FunctionId,
    /// Whether all the calls that it stands for were inlined.
    pub is_inlined: bool,
    pub total: i64,
    /// 0 for an outermost frame.
    pub depth: u32,
    parent: Option<u32>,
}

#[derive(Default)]
pub struct Tree {
    spans: Vec<Span>,
    by_parent: FxHashMap<(Option<u32>, FunctionId), u32>,
}

impl Tree {
    /// `calls` begins with the outermost. Each is a function, and whether it was inlined.
    pub fn add(&mut self, calls: impl Iterator<Item = (FunctionId, bool)>, weight: i64) {
        let mut parent = None;
        for (depth, (function, is_inlined)) in (0..).zip(calls) {
            let position = *self.by_parent.entry((parent, function)).or_insert_with(|| {
                self.spans.push(Span { function, is_inlined, total: 0, depth, parent });
                self.spans.len() as u32 - 1
            });
            let span = &mut self.spans[position as usize];
            span.total = span.total.saturating_add(weight);
            span.is_inlined &= is_inlined;
            parent = Some(position);
        }
    }

    /// The total at or below which frames must be left out, for at most `most` to remain.
    pub fn cutoff(&self, most: usize) -> i64 {
        let mut totals: Vec<i64> = self.spans.iter().map(|span| span.total).collect();
        if totals.len() <= most { 0 } else { *totals.select_nth_unstable_by(most, |a, b| b.cmp(a)).1 }
    }

    /// The frames above `cutoff`. Each comes before its callees, and those are in order of name.
    pub fn spans_above(&self, cutoff: i64, functions: &Functions) -> Vec<Span> {
        let mut callees = FxHashMap::<Option<u32>, Vec<u32>>::default();
        for (position, span) in (0..).zip(&self.spans).filter(|(_, span)| span.total > cutoff) {
            callees.entry(span.parent).or_default().push(position);
        }
        let mut last_first = |parent: Option<u32>| {
            let mut positions = callees.remove(&parent).unwrap_or_default();
            positions.sort_by_key(|position| functions.sort_key(self.spans[*position as usize].function));
            positions.reverse();
            positions
        };
        let (mut spans, mut pending) = (Vec::new(), last_first(None));
        while let Some(position) = pending.pop() {
            spans.push(self.spans[position as usize]);
            pending.extend(last_first(Some(position)));
        }
        spans
    }
}
