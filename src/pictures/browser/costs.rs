//! What each function costs, and how that divides among its callers, its callees, its lines and its instructions.

use perfql_base::stacks::{FunctionId, Matching, TextId};
use rustc_hash::FxHashMap;

use super::collected::{Collected, Inlining, View};
use super::flame::Tree;
use super::listings::{InstructionId, Listings};

#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub own: i64,
    pub total: i64,
    /// The last stack that added to `total`, counted from 1. With it, recursion counts once.
    last_stack: usize,
}

impl Cost {
    /// It says whether this is the stack's first addition.
    fn add(&mut self, stack: usize, weight: i64, is_leaf: bool) -> bool {
        if is_leaf {
            self.own = self.own.saturating_add(weight);
        }
        let is_first = std::mem::replace(&mut self.last_stack, stack) != stack;
        if is_first {
            self.total = self.total.saturating_add(weight);
        }
        is_first
    }
}

/// A sample counts for one caller and at most one callee: those around the function's innermost call.
#[derive(Default)]
pub struct FunctionCost {
    pub cost: Cost,
    pub callers: FxHashMap<FunctionId, i64>,
    pub callees: FxHashMap<FunctionId, i64>,
    /// By source file and line.
    pub lines: FxHashMap<(TextId, u32), Cost>,
    pub instructions: FxHashMap<InstructionId, Cost>,
}

/// One view, with its inlined calls either folded or shown.
pub struct Profile {
    pub inlining: Inlining,
    pub whole: i64,
    pub functions: FxHashMap<FunctionId, FunctionCost>,
    pub tree: Tree,
}

/// One frame, as a profile counts it.
#[derive(Clone, Copy)]
struct Call {
    function: FunctionId,
    is_inlined: bool,
    line: Option<(TextId, u32)>,
    instruction: Option<InstructionId>,
}

/// For each view, its profile with inlined calls folded; and with them shown, if any sample has one.
pub fn profiles(collected: &Collected, listings: &Listings) -> Vec<Vec<Profile>> {
    let (frames, places) = (&collected.frames.values, collected.places());
    let instructions: Vec<_> = frames.iter().map(|frame| listings.find(frame, places)).collect();
    let mut kinds = vec![Inlining::Folded];
    if frames.iter().any(|frame| frame.folded.is_none()) {
        kinds.push(Inlining::Shown);
    }
    let mut profiles: Vec<Vec<Profile>> = collected.views.iter().map(|_| Vec::new()).collect();
    for inlining in kinds {
        // As in `functions`, the copies of a function in several builds are one.
        let matches = collected.functions(inlining).matched(Matching::SameBinary);
        let calls = frames.iter().zip(&instructions).map(|(frame, &instruction)| {
            let place = &places[frame.place];
            let function = matches[frame.function(inlining)? as usize];
            Some(Call { function, is_inlined: place.is_inlined, line: place.source_file.zip(place.line), instruction })
        });
        let calls: Vec<Option<Call>> = calls.collect();
        for (own, view) in profiles.iter_mut().zip(&collected.views) {
            own.push(Profile::of(view, inlining, &calls));
        }
    }
    profiles
}

impl Profile {
    /// `calls` has an entry for each distinct frame.
    fn of(view: &View, inlining: Inlining, calls: &[Option<Call>]) -> Self {
        let mut profile = Self { inlining, whole: 0, functions: FxHashMap::default(), tree: Tree::default() };
        let mut stack = Vec::new();
        for (number, (frames, &weight)) in (1..).zip(&view.stacks) {
            stack.clear();
            stack.extend(frames.iter().filter_map(|frame| calls[*frame as usize]));
            profile.add(number, &stack, weight);
        }
        profile
    }

    fn add(&mut self, number: usize, stack: &[Call], weight: i64) {
        self.whole = self.whole.saturating_add(weight);
        self.tree.add(stack.iter().rev().map(|call| (call.function, call.is_inlined)), weight);
        let add_to = |sums: &mut FxHashMap<FunctionId, i64>, other: &Call| {
            let sum = sums.entry(other.function).or_default();
            *sum = sum.saturating_add(weight);
        };
        for (depth, call) in stack.iter().enumerate() {
            let (costs, is_leaf) = (self.functions.entry(call.function).or_default(), depth == 0);
            if costs.cost.add(number, weight, is_leaf) {
                if let Some(caller) = stack[depth..].iter().find(|outer| outer.function != call.function) {
                    add_to(&mut costs.callers, caller);
                }
                if !is_leaf {
                    add_to(&mut costs.callees, &stack[depth - 1]);
                }
            }
            if let Some(line) = call.line {
                costs.lines.entry(line).or_default().add(number, weight, is_leaf);
            }
            if let Some(instruction) = call.instruction {
                costs.instructions.entry(instruction).or_default().add(number, weight, is_leaf);
            }
        }
    }
}
