//! Arithmetic over weighted call stacks. Functions are small numbers, which the caller gives out from 0.
//!
//! Every summary can absorb another of its kind, so that parts of the samples can be summarized apart.

use std::cmp::Ordering;

use rustc_hash::FxHashMap;

pub type FunctionId = u32;

/// What a stack weighs: a sum of periods, or in a picture any number.
pub trait Weight: Copy + Default {
    fn plus(self, other: Self) -> Self;
}

impl Weight for i64 {
    fn plus(self, other: Self) -> Self {
        self.saturating_add(other)
    }
}

impl Weight for f64 {
    fn plus(self, other: Self) -> Self {
        self + other
    }
}

/// The weight of the samples that were in a function, and of those that had it anywhere on the stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost<W> {
    pub own: W,
    pub total: W,
}

impl<W: Weight> Cost<W> {
    pub fn absorb(&mut self, other: Self) {
        *self = Self { own: self.own.plus(other.own), total: self.total.plus(other.total) };
    }
}

#[inline(always)]
fn entry<T: Default>(list: &mut Vec<T>, function: FunctionId) -> &mut T {
    #[cold]
    fn added<T: Default>(list: &mut Vec<T>, index: usize) -> &mut T {
        list.resize_with(index + 1, T::default);
        &mut list[index]
    }
    let index = function as usize;
    if index < list.len() { &mut list[index] } else { added(list, index) }
}

#[derive(Debug, Default)]
pub struct FunctionCosts {
    /// With the number of the last stack that it was on, so that recursion counts once.
    costs: Vec<(Cost<i64>, u64)>,
    stacks: u64,
}

impl FunctionCosts {
    /// `stack` is leaf first.
    pub fn add(&mut self, stack: &[FunctionId], weight: i64) {
        self.stacks += 1;
        let number = self.stacks;
        if let Some(&leaf) = stack.first() {
            let (cost, _) = entry(&mut self.costs, leaf);
            cost.own = cost.own.plus(weight);
        }
        for &function in stack {
            let (cost, last_stack) = entry(&mut self.costs, function);
            if std::mem::replace(last_stack, number) != number {
                cost.total = cost.total.plus(weight);
            }
        }
    }

    pub fn absorb(&mut self, function: FunctionId, cost: Cost<i64>) {
        let (ours, last_stack) = entry(&mut self.costs, function);
        self.stacks += 1;
        *last_stack = self.stacks;
        ours.absorb(cost);
    }

    /// The functions that were on some stack.
    pub fn iter(&self) -> impl Iterator<Item = (FunctionId, Cost<i64>)> {
        (0..)
            .zip(&self.costs)
            .filter(|(_, (_, last_stack))| *last_stack > 0)
            .map(|(function, (cost, _))| (function, *cost))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node<W> {
    /// `None` for an outermost frame.
    pub parent: Option<u32>,
    pub function: FunctionId,
    pub cost: Cost<W>,
}

/// One node for each distinct path of calls from an outermost frame.
#[derive(Debug, Default)]
pub struct CallTree<W> {
    nodes: Vec<Node<W>>,
    children: FxHashMap<(Option<u32>, FunctionId), u32>,
}

impl<W: Weight> CallTree<W> {
    /// `stack` is leaf first. Gives the number of the node at which it ends, unless it is empty.
    pub fn add(&mut self, stack: &[FunctionId], weight: W) -> Option<u32> {
        let mut parent = None;
        for (height, &function) in stack.iter().enumerate().rev() {
            let cost = Cost { own: if height == 0 { weight } else { W::default() }, total: weight };
            parent = Some(self.absorb(Node { parent, function, cost }));
        }
        parent
    }

    /// Adds to a child of one of this tree's nodes, and gives its number.
    pub fn absorb(&mut self, node: Node<W>) -> u32 {
        let number = *self.children.entry((node.parent, node.function)).or_insert_with(|| {
            self.nodes.push(Node { cost: Cost::default(), ..node });
            self.nodes.len() as u32 - 1
        });
        self.nodes[number as usize].cost.absorb(node.cost);
        number
    }

    /// The number of a node's child, or with no parent that of an outermost frame.
    pub fn child(&self, parent: Option<u32>, function: FunctionId) -> Option<u32> {
        self.children.get(&(parent, function)).copied()
    }

    /// By number. A parent comes before its children.
    pub fn nodes(&self) -> &[Node<W>] {
        &self.nodes
    }

    /// The stack that ends at a node, leaf first.
    pub fn stack<'a>(&'a self, node: &'a Node<W>) -> impl Iterator<Item = FunctionId> {
        std::iter::successors(Some(node), |node| Some(&self.nodes[node.parent? as usize])).map(|node| node.function)
    }

    /// The tree in which each function `f` is replaced by `replacements[f]`. Paths that become equal are added up.
    pub fn regrouped(&self, replacements: &[FunctionId]) -> Self {
        let mut tree = Self::default();
        let mut numbers: Vec<u32> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            let parent = node.parent.map(|parent| numbers[parent as usize]);
            numbers.push(tree.absorb(Node { parent, function: replacements[node.function as usize], cost: node.cost }));
        }
        tree
    }

    /// Each node with its depth, and siblings in the given order. Parents are renumbered as positions in the result.
    pub fn depth_first(&self, order: impl Fn(&Node<W>, &Node<W>) -> Ordering) -> Vec<(Node<W>, u32)> {
        let mut sorted: Vec<u32> = (0..self.nodes.len() as u32).collect();
        sorted.sort_unstable_by(|&a, &b| {
            let (a, b) = (&self.nodes[a as usize], &self.nodes[b as usize]);
            a.parent.cmp(&b.parent).then_with(|| order(a, b))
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
    /// NaN where the number of samples is unknown.
    pub variance: f64,
}

impl Estimate {
    /// Of some samples of equal period, which together stand for `count` events.
    pub fn of_samples(count: i64, samples: Option<i64>) -> Self {
        Self { count, variance: samples.map_or(f64::NAN, |samples| (count as f64).powi(2) / samples.max(1) as f64) }
    }

    pub fn absorb(&mut self, other: Self) {
        *self = Self { count: self.count.saturating_add(other.count), variance: self.variance + other.variance };
    }

    /// The change to `after`, and the ends of its 95% interval if both variances are known.
    pub fn change_to(self, after: Self) -> (i64, Option<[f64; 2]>) {
        const Z_95: f64 = 1.959_963_984_540_054;
        let (delta, margin) = (after.count.saturating_sub(self.count), Z_95 * (self.variance + after.variance).sqrt());
        (delta, (!margin.is_nan()).then_some([delta as f64 - margin, delta as f64 + margin]))
    }
}

/// Whether a frame's symbol is the function `name`, or a clone of it. A C++ name needs no parameter list.
pub fn is_named(symbol: &str, name: &str) -> bool {
    let Some(rest) = symbol.strip_prefix(name) else { return false };
    rest.is_empty() || rest.starts_with('(') && !rest.contains(")::") || without_clone_suffix(symbol, |_| false) == name
}

/// Given for each frame (leaf first) whether it is the callee, the position of its caller. Where the callee calls
/// itself, that is the caller of its innermost run of frames.
pub fn caller_position(is_callee: impl Iterator<Item = bool>) -> Option<usize> {
    is_callee.enumerate().skip_while(|(_, is_it)| !is_it).find(|(_, is_it)| !is_it).map(|(position, _)| position)
}

/// What a function without a symbol is called: `libz.so.1+0x3f20`.
pub fn address_name(dso: &str, address: u64) -> String {
    format!("{dso}+{address:#x}")
}

/// The address in a name that [`address_name`] made.
pub fn address_in_name(name: &str) -> Option<u64> {
    u64::from_str_radix(name.rsplit_once("+0x")?.1, 16).ok()
}

/// What GCC and LLVM append, with a number, to the specialized copies and split parts of a function.
const CLONE_KINDS: [&str; 11] =
    ["constprop", "isra", "part", "cold", "clone", "lto_priv", "localalias", "llvm", "specialized", "__uniq", "__part"];

/// The function that a compiler's clone was made from: `render` for `render.isra.0.cold`.
///
/// A bare `.cold` could as well be a function of Go or Java, as in `main.cold`, so it goes only if `is_function`
/// knows what comes before it.
pub fn without_clone_suffix(symbol: &str, is_function: impl Fn(&str) -> bool) -> &str {
    // Demangled C++ shows each suffix in brackets.
    if let Some((name, _)) = symbol.split_once(" [clone .") {
        return name;
    }
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    for (dot, _) in symbol.match_indices('.').filter(|(dot, _)| *dot > 0) {
        let mut parts = symbol[dot + 1..].split('.');
        let (kind, number) = (parts.next().unwrap_or_default(), parts.next());
        let is_suffix = match number {
            Some(number) => is_number(number),
            None => matches!(kind, "cold" | "localalias") && is_function(&symbol[..dot]),
        };
        if is_suffix && CLONE_KINDS.contains(&kind) {
            return &symbol[..dot];
        }
    }
    symbol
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
        let mut tree = CallTree::<i64>::default();
        tree.add(&[1, 0], 1);
        tree.add(&[1, 2, 0], 5);
        tree.add(&[0], 2);
        let describe =
            |(node, depth): &(Node<i64>, u32)| (node.parent, *depth, node.function, node.cost.own, node.cost.total);
        let rows: Vec<_> = tree.depth_first(|a, b| b.cost.total.cmp(&a.cost.total)).iter().map(describe).collect();
        assert_eq!(rows, [(None, 0, 0, 2, 8), (Some(0), 1, 2, 0, 5), (Some(1), 2, 1, 5, 5), (Some(0), 1, 1, 1, 1)]);
    }

    #[test]
    fn a_change_has_the_interval_of_two_poisson_counts() {
        let of = |samples: i64| Estimate { count: samples * 1000, variance: samples as f64 * 1e6 };
        let (delta, interval) = of(144).change_to(of(256));
        assert_eq!((delta, interval.unwrap().map(f64::round)), (112_000, [72_801.0, 151_199.0]));
        assert_eq!(of(144).change_to(Estimate::of_samples(256_000, None)), (112_000, None));
    }

    #[test]
    fn a_caller_is_found_beyond_recursion_and_without_parameters() {
        let stack = ["leaf.isra.0", "ns::sort(int*)", "ns::sort(int*)", "run", "main"];
        let caller = |name| caller_position(stack.into_iter().map(|symbol| is_named(symbol, name)));
        assert_eq!(
            [caller("leaf"), caller("ns::sort"), caller("main"), caller("ns::so")],
            [Some(1), Some(3), None, None]
        );
        assert!(!is_named("run()::{lambda()#1}::operator()() const", "run"));
    }

    #[test]
    fn clone_suffixes_go_and_dotted_names_stay() {
        let plain = |symbol| without_clone_suffix(symbol, |stem| stem == "render");
        for clone in ["render.constprop.0", "render.isra.0.cold", "render.cold", "render.llvm.8812", "render.part.3"] {
            assert_eq!(plain(clone), "render");
        }
        assert_eq!(plain("ns::f(int) [clone .isra.0] [clone .cold]"), "ns::f(int)");
        for name in ["main.cold", "main.init.0", "main.part.func1", "main.run.func1.2", "java.lang.Object.clone"] {
            assert_eq!(plain(name), name);
        }
    }
}
