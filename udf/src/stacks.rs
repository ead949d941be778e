//! Arithmetic over weighted call stacks. Functions are small numbers, which the caller gives out from 0.
//!
//! Every summary can absorb another of its kind, so that parts of the samples can be summarized apart.

use rustc_hash::FxHashMap;

pub type Function = u32;

/// The weight of the samples that were in a function, and of those that had it anywhere on the stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub own: i64,
    pub total: i64,
}

impl Cost {
    fn absorb(&mut self, other: Cost) {
        *self = Self { own: self.own.saturating_add(other.own), total: self.total.saturating_add(other.total) };
    }
}

fn entry<T: Default>(list: &mut Vec<T>, function: Function) -> &mut T {
    let index = function as usize;
    if index >= list.len() {
        list.resize_with(index + 1, T::default);
    }
    &mut list[index]
}

#[derive(Debug, Default)]
pub struct FunctionCosts {
    /// With the number of the last stack that it was on, so that recursion counts once.
    costs: Vec<(Cost, u64)>,
    stacks: u64,
}

impl FunctionCosts {
    /// `stack` is leaf first.
    pub fn add(&mut self, stack: &[Function], weight: i64) {
        self.stacks += 1;
        let mut own = weight;
        for &function in stack {
            let (cost, last_stack) = entry(&mut self.costs, function);
            if std::mem::replace(last_stack, self.stacks) != self.stacks {
                cost.absorb(Cost { own: std::mem::take(&mut own), total: weight });
            }
        }
    }

    pub fn absorb(&mut self, function: Function, cost: Cost) {
        let (ours, last_stack) = entry(&mut self.costs, function);
        self.stacks += 1;
        *last_stack = self.stacks;
        ours.absorb(cost);
    }

    /// The functions that were on some stack.
    pub fn iter(&self) -> impl Iterator<Item = (Function, Cost)> {
        (0..)
            .zip(&self.costs)
            .filter(|(_, (_, last_stack))| *last_stack > 0)
            .map(|(function, (cost, _))| (function, *cost))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    pub parent: Option<u32>,
    pub function: Function,
    pub cost: Cost,
}

/// One node for each distinct path of calls from an outermost frame.
#[derive(Debug, Default)]
pub struct CallTree {
    nodes: Vec<Node>,
    children: FxHashMap<(Option<u32>, Function), u32>,
}

impl CallTree {
    /// `stack` is leaf first.
    pub fn add(&mut self, stack: &[Function], weight: i64) {
        let mut parent = None;
        for (height, &function) in stack.iter().enumerate().rev() {
            let cost = Cost { own: if height == 0 { weight } else { 0 }, total: weight };
            parent = Some(self.absorb(Node { parent, function, cost }));
        }
    }

    /// Adds to a child of one of this tree's nodes, and gives its number.
    pub fn absorb(&mut self, node: Node) -> u32 {
        let number = *self.children.entry((node.parent, node.function)).or_insert_with(|| {
            self.nodes.push(Node { cost: Cost::default(), ..node });
            self.nodes.len() as u32 - 1
        });
        self.nodes[number as usize].cost.absorb(node.cost);
        number
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Each node with its depth, depth first and heaviest first. Parents are renumbered as positions in that order.
    /// `name` settles ties.
    pub fn in_order<Name: Ord>(&self, name: impl Fn(Function) -> Name) -> Vec<(Node, u32)> {
        let mut sorted: Vec<u32> = (0..self.nodes.len() as u32).collect();
        sorted.sort_unstable_by(|&a, &b| {
            let (a, b) = (&self.nodes[a as usize], &self.nodes[b as usize]);
            (a.parent, b.cost.total)
                .cmp(&(b.parent, a.cost.total))
                .then_with(|| name(a.function).cmp(&name(b.function)))
        });
        let parent_of = |number: &u32| self.nodes[*number as usize].parent;
        let children = |parent| {
            let later = &sorted[sorted.partition_point(|number| parent_of(number) < parent)..];
            later[..later.partition_point(|number| parent_of(number) == parent)].iter().rev()
        };
        let mut ordered = Vec::with_capacity(self.nodes.len());
        let mut to_visit: Vec<_> = children(None).map(|&number| (number, None, 0)).collect();
        while let Some((number, parent, depth)) = to_visit.pop() {
            let position = Some(ordered.len() as u32);
            ordered.push((Node { parent, ..self.nodes[number as usize] }, depth));
            to_visit.extend(children(Some(number)).map(|&child| (child, position, depth + 1)));
        }
        ordered
    }
}

/// An event count estimated from samples. Samples arrive as a Poisson process, each standing for its period, so the
/// variance of their sum is estimated by the sum of the squared periods.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    pub count: i64,
    pub variance: f64,
}

impl Estimate {
    pub fn of_sample(period: i64) -> Self {
        Self { count: period, variance: (period as f64).powi(2) }
    }

    pub fn absorb(&mut self, other: Self) {
        *self = Self { count: self.count.saturating_add(other.count), variance: self.variance + other.variance };
    }

    /// The change to `after`, and the ends of its 95% interval.
    pub fn change_to(self, after: Self) -> (i64, [f64; 2]) {
        const Z_95: f64 = 1.959_963_984_540_054;
        let (delta, margin) = (after.count.saturating_sub(self.count), Z_95 * (self.variance + after.variance).sqrt());
        (delta, [delta as f64 - margin, delta as f64 + margin])
    }
}

/// Whether a frame's symbol is the function `name`, which may be written without its C++ parameter list.
pub fn is_named(symbol: &str, name: &str) -> bool {
    symbol.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('(') && !rest.contains(")::"))
}

/// The position in `stack` (leaf first) of what called `name`. Where `name` calls itself, that is the caller of its
/// innermost run of frames.
pub fn caller_of<'a>(stack: impl Iterator<Item = Option<&'a str>>, name: &str) -> Option<usize> {
    let matches = stack.map(|symbol| symbol.is_some_and(|symbol| is_named(symbol, name))).enumerate();
    matches.skip_while(|(_, is_it)| !is_it).find(|(_, is_it)| !is_it).map(|(position, _)| position)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recursion_counts_once_in_a_total() {
        let mut costs = FunctionCosts::default();
        costs.add(&[1, 1, 2, 1, 0], 10);
        costs.add(&[2, 0], 5);
        let all: Vec<_> = costs.iter().map(|(_, cost)| (cost.own, cost.total)).collect();
        assert_eq!(all, [(0, 15), (10, 10), (5, 15)]);
    }

    #[test]
    fn a_tree_lists_the_heaviest_path_first() {
        let mut tree = CallTree::default();
        tree.add(&[1, 0], 1);
        tree.add(&[1, 2, 0], 5);
        tree.add(&[0], 2);
        let describe =
            |(node, depth): &(Node, u32)| (node.parent, *depth, node.function, node.cost.own, node.cost.total);
        let rows: Vec<_> = tree.in_order(|function| function).iter().map(describe).collect();
        assert_eq!(rows, [(None, 0, 0, 2, 8), (Some(0), 1, 2, 0, 5), (Some(1), 2, 1, 5, 5), (Some(0), 1, 1, 1, 1)]);
    }

    #[test]
    fn a_change_has_the_interval_of_two_poisson_counts() {
        let of = |samples: i64| Estimate { count: samples * 1000, variance: samples as f64 * 1e6 };
        let (delta, [low, high]) = of(144).change_to(of(256));
        assert_eq!((delta, low.round(), high.round()), (112_000, 72_801.0, 151_199.0));
    }

    #[test]
    fn a_caller_is_found_beyond_recursion_and_without_parameters() {
        let stack = [Some("leaf"), Some("ns::sort(int*)"), Some("ns::sort(int*)"), None, Some("main")];
        let caller = |name| caller_of(stack.into_iter(), name);
        assert_eq!(
            [caller("leaf"), caller("ns::sort"), caller("main"), caller("ns::so")],
            [Some(1), Some(3), None, None]
        );
        assert!(!is_named("run()::{lambda()#1}::operator()() const", "run"));
    }
}
