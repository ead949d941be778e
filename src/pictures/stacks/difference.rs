//! What a differential flame graph shows: for each path of calls in a candidate, what it cost in the baseline.

use std::borrow::Cow;

use perfql_base::stacks::FunctionId;
use perfql_udf::stacks::{CallTree, Node, without_clone_suffix};
use rustc_hash::FxHashMap;

use crate::canvas::Color;

/// The change, as a share of the whole, that gets the deepest colour at the least. Otherwise noise would get it.
const LEAST_FULL_CHANGE: f64 = 0.05;
const UNCHANGED: Color = Color(0xee, 0xee, 0xee);
const MORE: Color = Color(0xf0, 0x5a, 0x48);
const LESS: Color = Color(0x58, 0x9c, 0xf0);

/// For each function, the one that stands for all of its name, in whichever build and clone.
pub fn by_name(labels: &[Cow<str>]) -> Vec<FunctionId> {
    let mut firsts = FxHashMap::default();
    let mut order = Vec::from_iter(0..labels.len());
    // A function's own name is shorter than its clones'.
    order.sort_by_key(|&id| labels[id].len());
    let mut matches = vec![0; labels.len()];
    for id in order {
        matches[id] = *firsts.entry(without_clone_suffix(&labels[id], |_| false)).or_insert(id as FunctionId);
    }
    matches
}

/// Splits a tree at its outermost frames, which are the values of `series`.
pub fn sides(tree: &CallTree<f64>) -> Vec<(FunctionId, CallTree<f64>)> {
    let mut sides: Vec<(FunctionId, CallTree<f64>)> = Vec::new();
    // For each node, its side, and its number there unless it is outermost.
    let mut places: Vec<(usize, Option<u32>)> = Vec::new();
    for node in tree.nodes() {
        places.push(match node.parent.map(|parent| places[parent as usize]) {
            Some((side, parent)) => (side, Some(sides[side].1.absorb(Node { parent, ..*node }))),
            None => {
                sides.push((node.function, CallTree::default()));
                (sides.len() - 1, None)
            }
        });
    }
    sides
}

/// The total in `baseline` of each of these nodes, whose parents are positions among them.
pub fn totals_in<'a>(baseline: &CallTree<f64>, nodes: impl Iterator<Item = &'a Node<f64>>) -> Vec<f64> {
    let mut counterparts: Vec<Option<u32>> = Vec::new();
    for node in nodes {
        counterparts.push(match node.parent.map(|parent| counterparts[parent as usize]) {
            Some(None) => None,
            parent => baseline.child(parent.flatten(), node.function),
        });
    }
    let total = |number: u32| baseline.nodes()[number as usize].cost.total;
    counterparts.into_iter().map(|number| number.map_or(0.0, total)).collect()
}

/// Red for each that costs more and blue for less, and deepest for the largest change. The first is of the whole.
pub fn colors(before_and_after: &[(f64, f64)]) -> Vec<Color> {
    let least = before_and_after.first().map_or(0.0, |(_, whole)| LEAST_FULL_CHANGE * whole);
    let full = before_and_after.iter().map(|(before, after)| (after - before).abs()).fold(least, f64::max);
    let color = |(before, after): &(f64, f64)| {
        let (deepest, depth) = (if after > before { MORE } else { LESS }, (after - before).abs() / full);
        let mixed = |pale: u8, deep: u8| (f64::from(pale) + depth * (f64::from(deep) - f64::from(pale))) as u8;
        Color(mixed(UNCHANGED.0, deepest.0), mixed(UNCHANGED.1, deepest.1), mixed(UNCHANGED.2, deepest.2))
    };
    before_and_after.iter().map(color).collect()
}

pub fn describe(before: f64, after: f64) -> String {
    if before == 0.0 { "new".into() } else { format!("{:+.1}%", 100.0 * (after / before - 1.0)) }
}
