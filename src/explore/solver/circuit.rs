//! Terms as Boolean circuits in a SAT solver (bit-blasting, with Tseitin's encoding).

use std::time::Instant;

use batsat::{Callbacks, ClauseKind, Lit, Solver, SolverInterface, SolverOpts, lbool};
use rustc_hash::FxHashMap;

use crate::term::{Op, Shape, Term, Terms};

/// A circuit past this size would take longer to build than the budget allows for solving it.
const MAX_GATES: u32 = 150_000;

struct Effort {
    conflicts_left: u64,
    deadline: Instant,
    late: bool,
}

impl Callbacks for Effort {
    fn on_new_clause(&mut self, _: &[Lit], kind: ClauseKind) {
        if matches!(kind, ClauseKind::Learnt) {
            self.conflicts_left = self.conflicts_left.saturating_sub(1);
            self.late = Instant::now() > self.deadline;
        }
    }

    fn stop(&self) -> bool {
        self.conflicts_left == 0 || self.late
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Gate {
    And(Lit, Lit),
    Xor(Lit, Lit),
    Majority(Lit, Lit, Lit),
    Choice(Lit, Lit, Lit),
}

/// The lowest bit first.
type Bits = Vec<Lit>;

pub struct Circuit {
    solver: Solver<Effort>,
    one: Lit,
    gates: FxHashMap<Gate, Lit>,
    bits: FxHashMap<Term, Bits>,
    clause: Vec<Lit>,
}

impl Circuit {
    /// A circuit in which all of `facts` hold, unless it is too large.
    pub fn asserting(terms: &Terms, facts: &[Term], deadline: Instant) -> Option<Self> {
        let mut solver = Solver::new(SolverOpts::default(), Effort { conflicts_left: 0, deadline, late: false });
        let one = Lit::new(solver.new_var_default(), true);
        let mut circuit =
            Self { solver, one, gates: FxHashMap::default(), bits: FxHashMap::default(), clause: Vec::new() };
        circuit.require(&[one]);
        for term in terms.parts(facts) {
            let bits = circuit.build(terms, term);
            circuit.bits.insert(term, bits);
            if circuit.solver.num_vars() > MAX_GATES || Instant::now() > deadline {
                return None;
            }
        }
        for fact in facts {
            circuit.require(&[circuit.bits[fact][0]]);
        }
        Some(circuit)
    }

    /// Whether there is a solution under `assumptions`; `None` if the effort runs out.
    pub fn solve(&mut self, assumptions: &[Lit], conflicts: u64) -> Option<bool> {
        self.solver.cb_mut().conflicts_left = conflicts;
        let answer = self.solver.solve_limited(assumptions);
        (answer != lbool::UNDEF).then_some(answer == lbool::TRUE)
    }

    /// An input's value in the solution just found.
    pub fn value(&self, input: Term) -> u64 {
        self.bits[&input]
            .iter()
            .rev()
            .fold(0, |value, bit| value << 1 | u64::from(self.solver.value_lit(*bit) == lbool::TRUE))
    }

    /// Assumptions under which `input` fits in `width` bits.
    pub fn fits(&mut self, input: Term, width: usize, signed: bool) -> Vec<Lit> {
        let bits = self.bits[&input].clone();
        let fill = if signed { bits[width.min(bits.len()) - 1] } else { !self.one };
        bits.iter().skip(width).map(|bit| !self.xor(*bit, fill)).collect()
    }

    fn require(&mut self, any_of: &[Lit]) {
        self.clause.clear();
        self.clause.extend(any_of);
        self.solver.add_clause_reuse(&mut self.clause);
    }

    fn fresh(&mut self) -> Lit {
        Lit::new(self.solver.new_var_default(), true)
    }

    fn gate(&mut self, gate: Gate) -> Lit {
        if let Some(out) = self.gates.get(&gate) {
            return *out;
        }
        let out = self.fresh();
        let clauses: &[&[Lit]] = match gate {
            Gate::And(a, b) => &[&[!out, a], &[!out, b], &[out, !a, !b]],
            Gate::Xor(a, b) => &[&[!out, a, b], &[!out, !a, !b], &[out, !a, b], &[out, a, !b]],
            Gate::Majority(a, b, c) => {
                &[&[out, !a, !b], &[out, !a, !c], &[out, !b, !c], &[!out, a, b], &[!out, a, c], &[!out, b, c]]
            }
            Gate::Choice(c, yes, no) => &[&[!c, !yes, out], &[!c, yes, !out], &[c, !no, out], &[c, no, !out]],
        };
        clauses.iter().for_each(|clause| self.require(clause));
        self.gates.insert(gate, out);
        out
    }

    /// Two operands in a fixed order, in which a constant comes first.
    fn ordered(a: Lit, b: Lit) -> (Lit, Lit) {
        if a.idx() <= b.idx() { (a, b) } else { (b, a) }
    }

    fn and(&mut self, a: Lit, b: Lit) -> Lit {
        match Self::ordered(a, b) {
            (a, b) if a == !self.one || a == !b => !self.one,
            (a, b) if a == self.one || a == b => b,
            (a, b) => self.gate(Gate::And(a, b)),
        }
    }

    fn or(&mut self, a: Lit, b: Lit) -> Lit {
        !self.and(!a, !b)
    }

    fn xor(&mut self, a: Lit, b: Lit) -> Lit {
        match Self::ordered(a, b) {
            (a, b) if a == b => !self.one,
            (a, b) if a == !b => self.one,
            (a, b) if a == self.one => !b,
            (a, b) if a == !self.one => b,
            (a, b) => self.gate(Gate::Xor(a, b)),
        }
    }

    fn majority(&mut self, mut votes: [Lit; 3]) -> Lit {
        votes.sort_unstable_by_key(|vote| vote.idx());
        match votes {
            [a, b, c] if a == self.one => self.or(b, c),
            [a, b, c] if a == !self.one => self.and(b, c),
            [a, b, c] => self.gate(Gate::Majority(a, b, c)),
        }
    }

    fn choice(&mut self, condition: Lit, yes: Lit, no: Lit) -> Lit {
        match () {
            () if condition == self.one || yes == no => yes,
            () if condition == !self.one => no,
            () if yes == self.one => self.or(condition, no),
            () if yes == !self.one => self.and(!condition, no),
            () => self.gate(Gate::Choice(condition, yes, no)),
        }
    }

    fn select(&mut self, condition: Lit, yes: &[Lit], no: &[Lit]) -> Bits {
        yes.iter().zip(no).map(|(yes, no)| self.choice(condition, *yes, *no)).collect()
    }

    fn add(&mut self, a: &[Lit], b: &[Lit], mut carry: Lit) -> Bits {
        let full_adder = |(a, b): (&Lit, &Lit)| {
            let half = self.xor(*a, *b);
            let sum = self.xor(half, carry);
            carry = self.majority([*a, *b, carry]);
            sum
        };
        a.iter().zip(b).map(full_adder).collect()
    }

    fn subtract(&mut self, a: &[Lit], b: &[Lit]) -> Bits {
        self.add(a, &b.iter().map(|bit| !*bit).collect::<Bits>(), self.one)
    }

    fn below(&mut self, a: &[Lit], b: &[Lit]) -> Lit {
        a.iter().zip(b).fold(!self.one, |below, (a, b)| self.majority([!*a, *b, below]))
    }

    fn multiply(&mut self, a: &[Lit], b: &[Lit]) -> Bits {
        let mut product = vec![!self.one; a.len()];
        for (shift, factor) in b.iter().enumerate() {
            let row: Bits = a[..a.len() - shift].iter().map(|bit| self.and(*bit, *factor)).collect();
            let sum = self.add(&product[shift..], &row, !self.one);
            product[shift..].copy_from_slice(&sum);
        }
        product
    }

    /// Long division: the quotient and the remainder.
    fn divide(&mut self, dividend: &[Lit], divisor: &[Lit]) -> (Bits, Bits) {
        let (mut quotient, mut remainder) = (Vec::new(), Vec::new());
        for bit in dividend.iter().rev() {
            remainder.insert(0, *bit);
            let (low, high) = divisor.split_at(remainder.len());
            let below = self.below(&remainder, low);
            let too_small = high.iter().fold(below, |any, bit| self.or(any, *bit));
            let reduced = self.subtract(&remainder, low);
            remainder = self.select(too_small, &remainder, &reduced);
            quotient.insert(0, !too_small);
        }
        (quotient, remainder)
    }

    fn shift(&mut self, op: Op, value: &[Lit], count: &[Lit]) -> Bits {
        let fill = if op == Op::Ashr { value[value.len() - 1] } else { !self.one };
        let mut value = value.to_vec();
        for (stage, bit) in count.iter().enumerate() {
            let distance = 1usize << stage.min(8);
            let source = |at: usize| if op == Op::Shl { at.checked_sub(distance) } else { Some(at + distance) };
            let moved: Bits =
                (0..value.len()).map(|at| source(at).and_then(|at| value.get(at)).map_or(fill, |bit| *bit)).collect();
            value = self.select(*bit, &moved, &value);
        }
        value
    }

    fn build(&mut self, terms: &Terms, term: Term) -> Bits {
        let (width, one) = (terms.width(term) as usize, self.one);
        let operands: Vec<Bits> = terms.shape(term).operands().map(|operand| self.bits[&operand].clone()).collect();
        let extended = |fill| operands[0].iter().copied().chain(std::iter::repeat(fill)).take(width).collect();
        match terms.shape(term) {
            Shape::Constant(value) => (0..width).map(|at| if value >> at & 1 == 1 { one } else { !one }).collect(),
            Shape::Input { .. } | Shape::Unknown(_) | Shape::Float(..) => (0..width).map(|_| self.fresh()).collect(),
            Shape::Not(_) => operands[0].iter().map(|bit| !*bit).collect(),
            Shape::Extract { low, .. } => operands[0][low as usize..][..width].to_vec(),
            Shape::ZeroExtend(_) => extended(!one),
            Shape::SignExtend(_) => extended(operands[0][operands[0].len() - 1]),
            Shape::Select(..) => self.select(operands[0][0], &operands[1], &operands[2]),
            Shape::Binary(op, ..) => self.build_binary(op, &operands[0], &operands[1]),
        }
    }

    fn build_binary(&mut self, op: Op, a: &[Lit], b: &[Lit]) -> Bits {
        let pairs = a.iter().copied().zip(b.iter().copied());
        match op {
            Op::And => pairs.map(|(a, b)| self.and(a, b)).collect(),
            Op::Or => pairs.map(|(a, b)| self.or(a, b)).collect(),
            Op::Xor => pairs.map(|(a, b)| self.xor(a, b)).collect(),
            Op::Add => self.add(a, b, !self.one),
            Op::Sub => self.subtract(a, b),
            Op::Mul => self.multiply(a, b),
            Op::Udiv => self.divide(a, b).0,
            Op::Urem => self.divide(a, b).1,
            Op::Shl | Op::Lshr | Op::Ashr => self.shift(op, a, b),
            Op::Eq => vec![pairs.fold(self.one, |equal, (a, b)| {
                let differs = self.xor(a, b);
                self.and(equal, !differs)
            })],
            Op::Ult => vec![self.below(a, b)],
            Op::Slt => {
                let below = self.below(a, b);
                let signs_differ = self.xor(a[a.len() - 1], b[b.len() - 1]);
                vec![self.xor(below, signs_differ)]
            }
            Op::Concat => [b, a].concat(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::term::{apply, mask};

    #[test]
    fn every_operation_computes_what_the_machine_does() {
        use Op::*;
        let mut random = fastrand::Rng::with_seed(1);
        for op in [And, Or, Xor, Add, Sub, Mul, Udiv, Urem, Shl, Lshr, Ashr, Eq, Ult, Slt, Concat] {
            for _ in 0..40 {
                let width = [1, 5, 8, 32][random.usize(..4)];
                let mut draw = || u128::from(random.u64(..) >> random.u32(..64)) & mask(width);
                let (x, y, terms) = (draw(), draw(), Terms::default());
                let (a, b) = (terms.input(width, 0), terms.input(width, 0));
                let result = terms.binary(op, a, if random.bool() { b } else { terms.like(b, y) });
                let out = terms.input(terms.width(result), 0);
                let facts = [terms.eq(a, terms.like(a, x)), terms.eq(b, terms.like(b, y)), terms.eq(out, result)];
                let mut circuit =
                    Circuit::asserting(&terms, &facts, Instant::now() + Duration::from_secs(600)).unwrap();
                assert_eq!(circuit.solve(&[], 1000), Some(true));
                let expected = apply(op, x, y, width) & mask(terms.width(result));
                assert_eq!(u128::from(circuit.value(out)), expected, "{op:?} of {x} and {y} in {width} bits");
            }
        }
    }
}
