//! Finds inputs under which a path's facts hold, preferring small ones.

mod circuit;
mod model;

use std::rc::Rc;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::CELLS;
use crate::float::{FloatOp, decode, encode, infinity};
use crate::term::{Shape, Term, Terms, mask, signed};
use circuit::Circuit;
pub use model::{Evaluator, Model};

pub enum Answer {
    Found(Model),
    Impossible,
    /// Neither found nor refuted within the budget.
    Undecided,
}

/// The widths that a solution is squeezed into, in order of preference, and whether they are signed.
const NATURAL_WIDTHS: [(usize, bool); 7] =
    [(4, false), (8, false), (8, true), (16, false), (24, true), (32, false), (32, true)];
const SQUEEZE_CONFLICTS: u64 = 100;
/// Guessing stops after evaluating about this many terms.
const GUESS_WORK: usize = 400_000;

pub struct Solver<'a> {
    terms: &'a Terms,
    conflicts: u64,
    deadline: Instant,
    evaluator: Evaluator,
    inputs: FxHashMap<Term, Rc<[Term]>>,
}

impl<'a> Solver<'a> {
    pub fn new(terms: &'a Terms, conflicts: u64, deadline: Instant) -> Self {
        Self { terms, conflicts, deadline, evaluator: Evaluator::default(), inputs: FxHashMap::default() }
    }

    /// Spends less on each branch from now on, because many have proved too hard.
    pub fn lose_patience(&mut self) {
        self.conflicts /= 8;
    }

    /// Changes `model` so that all of `facts` hold. Only those related to the last one may be broken now.
    pub fn solve(&mut self, facts: &[Term], model: &Model) -> Answer {
        let (facts, inputs) = self.related_to_last(facts);
        if let Some(model) = self.guess(&facts, model) {
            return Answer::Found(model);
        }
        let Some(mut circuit) = Circuit::asserting(self.terms, &facts, self.deadline) else { return Answer::Undecided };
        let read = |circuit: &Circuit| inputs.iter().map(|input| (*input, circuit.value(*input))).collect::<Vec<_>>();
        let (mut solution, widths) = match circuit.solve(&[], self.conflicts) {
            Some(false) => return Answer::Impossible,
            Some(true) => (Some(read(&circuit)), &NATURAL_WIDTHS[..]),
            None => (None, &NATURAL_WIDTHS[1..2]),
        };
        // Each input in turn takes the narrowest width that leaves a solution. Inputs that cannot be
        // narrowed alone often can together, so they first try that.
        let mut kept = Vec::new();
        for group in std::iter::once(&inputs[..]).chain(inputs.chunks(1).take(if inputs.len() > 1 { 6 } else { 0 })) {
            for (width, is_signed) in widths {
                let mut assumptions = kept.clone();
                group.iter().for_each(|input| assumptions.extend(circuit.fits(*input, *width, *is_signed)));
                if circuit.solve(&assumptions, SQUEEZE_CONFLICTS) == Some(true) {
                    (solution, kept) = (Some(read(&circuit)), assumptions);
                    break;
                }
            }
        }
        let Some(solution) = solution else { return Answer::Undecided };
        let mut model = model.clone();
        model.extend(solution);
        // No path rests on the circuit alone.
        if self.evaluator.broken(self.terms, &model, &facts).is_some() {
            Answer::Undecided
        } else {
            Answer::Found(model)
        }
    }

    fn inputs_of(&mut self, fact: Term) -> Rc<[Term]> {
        let terms = self.terms;
        let is_input = |term: &Term| matches!(terms.shape(*term), Shape::Input { .. });
        Rc::clone(
            self.inputs.entry(fact).or_insert_with(|| terms.parts(&[fact]).into_iter().filter(is_input).collect()),
        )
    }

    /// The facts that share inputs with the last one, directly or not, in their order; and those inputs.
    fn related_to_last(&mut self, facts: &[Term]) -> (Vec<Term>, Vec<Term>) {
        let mut related = vec![false; facts.len()];
        let mut inputs = FxHashSet::default();
        let mut grew = true;
        while std::mem::take(&mut grew) {
            for at in (0..facts.len()).rev() {
                let own = self.inputs_of(facts[at]);
                if !related[at] && (at + 1 == facts.len() || own.iter().any(|input| inputs.contains(input))) {
                    (related[at], grew) = (true, true);
                    inputs.extend(own.iter().copied());
                }
            }
        }
        let mut inputs: Vec<Term> = inputs.into_iter().collect();
        inputs.sort_unstable();
        (facts.iter().zip(related).filter_map(|(fact, related)| related.then_some(*fact)).collect(), inputs)
    }

    /// Tries natural values for one input at a time, which settles most branches without the SAT solver.
    fn guess(&mut self, facts: &[Term], model: &Model) -> Option<Model> {
        let (terms, mut model) = (self.terms, model.clone());
        let Some(broken) = self.evaluator.broken(terms, &model, facts) else { return Some(model) };
        let parts = terms.parts(&[broken]);
        let inputs = self.inputs_of(broken);
        let current: Vec<u64> =
            inputs.iter().map(|input| self.evaluator.evaluate(terms, &model, *input) as u64).collect();
        let constants = parts.iter().filter_map(|part| Some(signed(terms.value(*part)?, terms.width(*part)) as i64));
        let near = constants.chain(current.iter().map(|value| *value as i64)).take(16).flat_map(|value| {
            [0, 1, -1, 2, 4, 8, 16].map(|step| value.wrapping_add(step)).into_iter().chain([value.wrapping_neg()])
        });
        let mut near: Vec<i64> = near.collect();
        near.sort_by_key(|value| (value.unsigned_abs(), *value < 0));
        near.dedup();
        let candidates = (1..=64).chain([0, -1]).chain(65..=128).chain(near).chain((-16..-1).rev()).chain(129..=255);
        let every_pair = candidates.flat_map(|value| (0..inputs.len()).rev().take(4).map(move |at| (value, at)));
        // The end of a range should stay close to where it is, and aligned.
        let steps = (1..=32).flat_map(|words| [8 * words, -8 * words]).chain([4, -4, 2, -2, 1, -1]);
        let pointers = || (0..).zip(&current).filter(|(_, value)| CELLS.contains(value));
        let nearby = steps.flat_map(|step| pointers().map(move |(at, value)| (*value as i64 + step, at)));
        let floats = float_guesses(terms, &parts, &inputs);
        for (value, at) in floats.into_iter().chain(nearby).chain(every_pair).take(GUESS_WORK / parts.len()) {
            let width = terms.width(inputs[at]);
            // A byte is more often text than a number: this starts it at 'a'.
            let value = if width == 8 && (1..=26).contains(&value) { value + 96 } else { value };
            model.insert(inputs[at], value as u64 & mask(width) as u64);
            self.evaluator.forget();
            if self.evaluator.evaluate(terms, &model, broken) == 1
                && self.evaluator.broken(terms, &model, facts).is_none()
            {
                return Some(model);
            }
            model.insert(inputs[at], current[at]);
        }
        None
    }
}

/// Values to try first, each with the position of its input, where `parts` do floating-point arithmetic. The SAT solver
/// cannot see through that, and small integers would be subnormal numbers, which some CPUs are slow at.
fn float_guesses(terms: &Terms, parts: &[Term], inputs: &[Term]) -> Vec<(i64, usize)> {
    let constant = |part: &Term| Some((terms.value(*part)?, terms.width(*part))).filter(|(_, w)| [32, 64].contains(w));
    let constants = || parts.iter().filter_map(constant);
    // Each comparison tests its operands against infinity.
    let mut widths: Vec<u32> = constants().filter(|(bits, width)| *bits == infinity(*width)).map(|c| c.1).collect();
    if widths.is_empty() && !parts.iter().any(|part| matches!(terms.shape(*part), Shape::Float(..))) {
        return Vec::new();
    }
    let mut integers = Vec::new();
    for part in parts {
        match terms.shape(*part) {
            Shape::Float(FloatOp::FromInteger, integer, _) => integers.extend(terms.parts(&[integer])),
            Shape::Float(_, operand, _) => widths.push(terms.width(operand)),
            _ => {}
        }
    }
    let seen =
        constants().map(|(bits, width)| decode(bits, width)).filter(|value| (1e-30..1e30).contains(&value.abs()));
    let near = seen.take(8).flat_map(|value| [value, value + 1.0, value - 1.0, 2.0 * value, value / 2.0]);
    let powers = (2..31).flat_map(|power| [1.0, -1.0].map(|sign| sign * f64::from(1 << power)));
    let values: Vec<f64> = [1.0, 2.0, 3.0, 0.0, -1.0, 0.5]
        .into_iter()
        .chain(near)
        .chain(powers)
        .chain([f64::INFINITY, f64::NAN])
        .collect();
    let guess = |value: f64, at: usize| {
        let width = [terms.width(inputs[at]), 32].into_iter().find(|width| widths.contains(width));
        match width.filter(|_| !integers.contains(&inputs[at])) {
            Some(width) => (encode(value, width) as i64, at),
            None => (value as i32 as i64, at),
        }
    };
    values.iter().flat_map(|value| (0..inputs.len()).rev().take(4).map(|at| guess(*value, at))).collect()
}
