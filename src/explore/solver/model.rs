//! Values for the inputs, and what terms are worth under them.

use rustc_hash::FxHashMap;

use crate::term::{Shape, Term, Terms, apply, mask, signed};

/// The inputs that differ from their defaults.
pub type Model = FxHashMap<Term, u64>;

fn compute(terms: &Terms, model: &Model, term: Term, operand: impl Fn(Term) -> u128) -> u128 {
    let node = terms.node(term);
    let value = match node.shape {
        Shape::Constant(value) => value,
        Shape::Input { default, .. } => model.get(&term).copied().unwrap_or(default).into(),
        Shape::Unknown(_) => 0,
        Shape::Not(a) => !operand(a),
        Shape::Extract { of, low } => operand(of) >> low,
        Shape::ZeroExtend(a) => operand(a),
        Shape::SignExtend(a) => signed(operand(a), terms.width(a)) as u128,
        Shape::Binary(op, a, b) => apply(op, operand(a), operand(b), terms.width(b)),
        Shape::Float(op, a, b) => op.apply(operand(a), operand(b), terms.width(a), node.width),
        Shape::Select(condition, yes, no) => operand(if operand(condition) == 1 { yes } else { no }),
    };
    value & mask(node.width)
}

/// Evaluates terms, remembering their values until it is told that the model has changed.
#[derive(Default)]
pub struct Evaluator {
    values: Vec<u128>,
    computed_in: Vec<u32>,
    epoch: u32,
    stack: Vec<Term>,
}

impl Evaluator {
    pub fn forget(&mut self) {
        self.epoch += 1;
    }

    pub fn evaluate(&mut self, terms: &Terms, model: &Model, root: Term) -> u128 {
        self.values.resize(terms.count(), 0);
        self.computed_in.resize(terms.count(), u32::MAX);
        self.stack.push(root);
        while let Some(&term) = self.stack.last() {
            let is_stale = |term: &Term| self.computed_in[term.0 as usize] != self.epoch;
            if is_stale(&term) {
                if let Some(operand) = terms.shape(term).operands().find(is_stale) {
                    self.stack.push(operand);
                    continue;
                }
                self.values[term.0 as usize] = compute(terms, model, term, |operand| self.values[operand.0 as usize]);
                self.computed_in[term.0 as usize] = self.epoch;
            }
            self.stack.pop();
        }
        self.values[root.0 as usize]
    }

    /// The last of `facts` that a new model breaks.
    pub fn broken(&mut self, terms: &Terms, model: &Model, facts: &[Term]) -> Option<Term> {
        self.forget();
        facts.iter().rev().copied().find(|fact| self.evaluate(terms, model, *fact) == 0)
    }
}
