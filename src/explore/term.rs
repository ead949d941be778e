//! Bit-vector terms of 1 to 128 bits, shared and simplified as they are built.
//!
//! A term's operands are always older than it, so ascending order is a topological order.

use std::cell::RefCell;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::float::FloatOp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    And,
    Or,
    Xor,
    Add,
    Sub,
    Mul,
    /// As in SMT-LIB, division by zero gives all ones, and leaves the dividend as the remainder.
    Udiv,
    Urem,
    Shl,
    Lshr,
    Ashr,
    Eq,
    Ult,
    Slt,
    /// The first operand is the high part.
    Concat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    Constant(u128),
    /// A value that the solver may choose; it is `default` until a path needs another.
    Input {
        id: u32,
        default: u64,
    },
    /// A value that nobody can choose or know. No path may depend on it.
    Unknown(u32),
    Not(Term),
    Extract {
        of: Term,
        low: u32,
    },
    ZeroExtend(Term),
    SignExtend(Term),
    Binary(Op, Term, Term),
    /// It can be evaluated, but to the SAT solver it may have any value.
    Float(FloatOp, Term, Term),
    Select(Term, Term, Term),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub shape: Shape,
    pub width: u32,
    pub unknown: bool,
}

impl Shape {
    pub fn operands(self) -> impl Iterator<Item = Term> {
        let operands = match self {
            Self::Constant(_) | Self::Input { .. } | Self::Unknown(_) => [None; 3],
            Self::Not(a) | Self::Extract { of: a, .. } | Self::ZeroExtend(a) | Self::SignExtend(a) => {
                [Some(a), None, None]
            }
            Self::Binary(_, a, b) | Self::Float(_, a, b) => [Some(a), Some(b), None],
            Self::Select(condition, a, b) => [Some(condition), Some(a), Some(b)],
        };
        operands.into_iter().flatten()
    }
}

pub fn mask(width: u32) -> u128 {
    u128::MAX >> (128 - width)
}

pub fn signed(value: u128, width: u32) -> i128 {
    ((value << (128 - width)) as i128) >> (128 - width)
}

/// The operation on constants, where `width` is that of `b`. The caller masks the result.
pub fn apply(op: Op, a: u128, b: u128, width: u32) -> u128 {
    let too_far = b >= u128::from(width);
    match op {
        Op::And => a & b,
        Op::Or => a | b,
        Op::Xor => a ^ b,
        Op::Add => a.wrapping_add(b),
        Op::Sub => a.wrapping_sub(b),
        Op::Mul => a.wrapping_mul(b),
        Op::Udiv => a.checked_div(b).unwrap_or(u128::MAX),
        Op::Urem => a.checked_rem(b).unwrap_or(a),
        Op::Shl | Op::Lshr if too_far => 0,
        Op::Shl => a << b,
        Op::Lshr => a >> b,
        Op::Ashr => (signed(a, width) >> b.min(127)) as u128,
        Op::Eq => u128::from(a == b),
        Op::Ult => u128::from(a < b),
        Op::Slt => u128::from(signed(a, width) < signed(b, width)),
        Op::Concat => a << width | b,
    }
}

/// How deep an extraction looks for a way to leave unknown bits behind.
const NARROWING_DEPTH: u32 = 6;

#[derive(Default)]
pub struct Terms {
    nodes: RefCell<Vec<Node>>,
    shared: RefCell<FxHashMap<Node, Term>>,
}

impl Terms {
    pub fn count(&self) -> usize {
        self.nodes.borrow().len()
    }

    pub fn node(&self, term: Term) -> Node {
        self.nodes.borrow()[term.0 as usize]
    }

    pub fn shape(&self, term: Term) -> Shape {
        self.node(term).shape
    }

    pub fn width(&self, term: Term) -> u32 {
        self.node(term).width
    }

    pub fn is_unknown(&self, term: Term) -> bool {
        self.node(term).unknown
    }

    pub fn value(&self, term: Term) -> Option<u128> {
        if let Shape::Constant(value) = self.shape(term) { Some(value) } else { None }
    }

    /// The terms that `roots` are made of, operands first.
    pub fn parts(&self, roots: &[Term]) -> Vec<Term> {
        let (mut seen, mut stack) = (FxHashSet::default(), roots.to_vec());
        while let Some(term) = stack.pop() {
            if seen.insert(term) {
                stack.extend(self.shape(term).operands());
            }
        }
        let mut parts: Vec<Term> = seen.into_iter().collect();
        parts.sort_unstable();
        parts
    }

    fn make(&self, shape: Shape, width: u32) -> Term {
        let unknown = matches!(shape, Shape::Unknown(_)) || shape.operands().any(|term| self.is_unknown(term));
        let node = Node { shape, width, unknown };
        *self.shared.borrow_mut().entry(node).or_insert_with(|| {
            let mut nodes = self.nodes.borrow_mut();
            nodes.push(node);
            Term(nodes.len() as u32 - 1)
        })
    }

    pub fn constant(&self, value: impl Into<u128>, width: u32) -> Term {
        self.make(Shape::Constant(value.into() & mask(width)), width)
    }

    pub fn zero(&self, width: u32) -> Term {
        self.constant(0u8, width)
    }

    /// A constant as wide as `other`.
    pub fn like(&self, other: Term, value: impl Into<u128>) -> Term {
        self.constant(value, self.width(other))
    }

    pub fn input(&self, width: u32, default: u64) -> Term {
        self.make(Shape::Input { id: self.count() as u32, default }, width)
    }

    pub fn unknown(&self, width: u32) -> Term {
        self.make(Shape::Unknown(self.count() as u32), width)
    }

    pub fn not(&self, a: Term) -> Term {
        match self.shape(a) {
            Shape::Constant(value) => self.like(a, !value),
            Shape::Not(inner) => inner,
            _ => self.make(Shape::Not(a), self.width(a)),
        }
    }

    pub fn negate(&self, a: Term) -> Term {
        self.sub(self.like(a, 0u8), a)
    }

    pub fn bit(&self, a: Term, index: u32) -> Term {
        self.extract(a, index, 1)
    }

    pub fn sign(&self, a: Term) -> Term {
        self.bit(a, self.width(a) - 1)
    }

    pub fn is_zero(&self, a: Term) -> Term {
        self.eq(a, self.like(a, 0u8))
    }

    pub fn extract(&self, a: Term, low: u32, width: u32) -> Term {
        self.narrow(a, low, width, NARROWING_DEPTH)
    }

    fn narrow(&self, a: Term, low: u32, width: u32, depth: u32) -> Term {
        let node = self.node(a);
        if width == node.width {
            return a;
        }
        // Compilers compute in wide registers whose upper bits they never set.
        let sheds_unknown = node.unknown && depth > 0;
        let part = |of| self.narrow(of, low, width, depth - 1);
        match node.shape {
            Shape::Constant(value) => self.constant(value >> low, width),
            Shape::Extract { of, low: start } => self.narrow(of, start + low, width, depth),
            Shape::ZeroExtend(of) | Shape::SignExtend(of) if low + width <= self.width(of) => {
                self.narrow(of, low, width, depth)
            }
            Shape::ZeroExtend(of) if low >= self.width(of) => self.zero(width),
            Shape::ZeroExtend(of) if low == 0 => self.resize(of, width),
            Shape::SignExtend(of) if low == 0 => self.sign_extend(of, width),
            Shape::Binary(Op::Concat, _, lower) if low + width <= self.width(lower) => {
                self.narrow(lower, low, width, depth)
            }
            Shape::Binary(Op::Concat, upper, lower) if low >= self.width(lower) => {
                self.narrow(upper, low - self.width(lower), width, depth)
            }
            Shape::Binary(op @ (Op::And | Op::Or | Op::Xor), x, y) if sheds_unknown => {
                self.binary(op, part(x), part(y))
            }
            Shape::Binary(op @ (Op::Add | Op::Sub | Op::Mul), x, y) if sheds_unknown && low == 0 => {
                self.binary(op, part(x), part(y))
            }
            Shape::Not(x) if sheds_unknown => self.not(part(x)),
            _ => self.make(Shape::Extract { of: a, low }, width),
        }
    }

    /// Truncates, or extends with zeros.
    pub fn resize(&self, a: Term, width: u32) -> Term {
        match self.shape(a) {
            _ if width <= self.width(a) => self.extract(a, 0, width),
            Shape::Constant(value) => self.constant(value, width),
            Shape::ZeroExtend(of) => self.resize(of, width),
            _ => self.make(Shape::ZeroExtend(a), width),
        }
    }

    pub fn sign_extend(&self, a: Term, width: u32) -> Term {
        match self.shape(a) {
            _ if width <= self.width(a) => self.extract(a, 0, width),
            Shape::Constant(value) => self.constant(signed(value, self.width(a)) as u128, width),
            Shape::ZeroExtend(of) => self.resize(of, width),
            _ => self.make(Shape::SignExtend(a), width),
        }
    }

    pub fn select(&self, condition: Term, yes: Term, no: Term) -> Term {
        match self.value(condition) {
            Some(0) => no,
            Some(_) => yes,
            None if yes == no => yes,
            None => self.make(Shape::Select(condition, yes, no), self.width(yes)),
        }
    }

    pub fn float(&self, op: FloatOp, a: Term, b: Term, width: u32) -> Term {
        match (self.value(a), self.value(b)) {
            (Some(x), Some(y)) => self.constant(op.apply(x, y, self.width(a), width), width),
            _ => self.make(Shape::Float(op, a, b), width),
        }
    }

    /// Joins parts that are given lowest first.
    pub fn join(&self, parts: impl IntoIterator<Item = Term>) -> Term {
        parts.into_iter().reduce(|low, high| self.concat(high, low)).expect("a value has at least one part")
    }

    pub fn binary(&self, op: Op, a: Term, b: Term) -> Term {
        let commutes = matches!(op, Op::And | Op::Or | Op::Xor | Op::Add | Op::Mul | Op::Eq);
        let rank = |term| (self.value(term).is_some(), term);
        let (a, b) = if commutes && rank(a) > rank(b) { (b, a) } else { (a, b) };
        let width = match op {
            Op::Eq | Op::Ult | Op::Slt => 1,
            Op::Concat => self.width(a) + self.width(b),
            _ => self.width(a),
        };
        let simpler = match (self.value(a), self.value(b)) {
            (Some(x), Some(y)) => Some(self.constant(apply(op, x, y, self.width(b)), width)),
            (Some(0), None) if op == Op::Concat => Some(self.resize(b, width)),
            (None, Some(constant)) => self.simplify_with_constant(op, a, constant),
            _ => self.simplify(op, a, b),
        };
        simpler.unwrap_or_else(|| self.make(Shape::Binary(op, a, b), width))
    }

    fn simplify(&self, op: Op, a: Term, b: Term) -> Option<Term> {
        Some(match (op, self.shape(a), self.shape(b)) {
            (Op::And | Op::Or, ..) if a == b => a,
            (Op::Xor | Op::Sub, ..) if a == b => self.like(a, 0u8),
            (Op::Eq | Op::Ult | Op::Slt, ..) if a == b => self.constant(op == Op::Eq, 1),
            (Op::Concat, Shape::Extract { of, low: start }, Shape::Extract { of: same, low })
                if of == same && start == low + self.width(b) =>
            {
                self.extract(of, low, self.width(a) + self.width(b))
            }
            _ => return None,
        })
    }

    fn simplify_with_constant(&self, op: Op, a: Term, constant: u128) -> Option<Term> {
        let (node, like) = (self.node(a), |value: u128| self.like(a, value));
        let all = mask(node.width);
        Some(match (op, node.shape) {
            (Op::Or | Op::Xor | Op::Add | Op::Shl | Op::Lshr | Op::Ashr, _) if constant == 0 => a,
            (Op::And | Op::Mul, _) if constant == 0 => like(0),
            (Op::Ult, _) if constant == 0 => self.zero(1),
            (Op::And, _) if constant == all => a,
            (Op::Or, _) if constant == all => like(all),
            (Op::Xor, _) if constant == all => self.not(a),
            (Op::Sub, _) => self.add(a, like(constant.wrapping_neg())),
            (Op::Mul, _) if constant.is_power_of_two() => self.shl(a, like(constant.ilog2().into())),
            (Op::Add, Shape::Binary(Op::Add, x, y)) => self.add(x, like(self.value(y)?.wrapping_add(constant))),
            (Op::Eq, Shape::Binary(Op::Add, x, y)) => self.eq(x, like(constant.wrapping_sub(self.value(y)?))),
            (Op::Eq, _) if node.width == 1 => {
                if constant == 1 {
                    a
                } else {
                    self.not(a)
                }
            }
            (Op::Eq, Shape::ZeroExtend(x)) if constant > mask(self.width(x)) => self.zero(1),
            (Op::Eq, Shape::ZeroExtend(x)) => self.eq(x, self.like(x, constant)),
            (Op::And, _) if node.unknown && constant <= 0xff && node.width > 8 => {
                self.resize(self.and(self.resize(a, 8), self.constant(constant, 8)), node.width)
            }
            _ => return None,
        })
    }
}

macro_rules! binary_shorthands {
    ($($name:ident $op:ident)*) => {
        impl Terms {
            $(pub fn $name(&self, a: Term, b: Term) -> Term {
                self.binary(Op::$op, a, b)
            })*
        }
    };
}

binary_shorthands!(and And or Or xor Xor add Add sub Sub mul Mul udiv Udiv urem Urem shl Shl lshr Lshr ashr Ashr);
binary_shorthands!(eq Eq ult Ult slt Slt concat Concat);
