//! The status flags. Most are never read, so each is kept as a recipe until it is.

use iced_x86::ConditionCode;

use crate::machine::Machine;
use crate::term::Term;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flag {
    Carry,
    Parity,
    Zero,
    Sign,
    Overflow,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Recipe {
    #[default]
    Undefined,
    Bit(Term),
    /// From a result, with carry and overflow clear.
    Logic(Term),
    Sum(Term, Term),
    Difference(Term, Term),
}

pub type Flags = [Recipe; 5];

impl Machine<'_> {
    pub fn set_flags(&mut self, recipe: Recipe) {
        self.state.flags = [recipe; 5];
    }

    pub fn set_flag(&mut self, flag: Flag, bit: Term) {
        self.state.flags[flag as usize] = Recipe::Bit(bit);
    }

    pub fn undefine(&mut self, flags: &[Flag]) {
        flags.iter().for_each(|flag| self.state.flags[*flag as usize] = Recipe::Undefined);
    }

    pub fn flag(&self, flag: Flag) -> Term {
        let (t, recipe) = (self.terms, self.state.flags[flag as usize]);
        let result = match recipe {
            Recipe::Undefined => return t.unknown(1),
            Recipe::Bit(bit) => return bit,
            Recipe::Logic(result) => result,
            Recipe::Sum(a, b) => t.add(a, b),
            Recipe::Difference(a, b) => t.sub(a, b),
        };
        match (flag, recipe) {
            (Flag::Zero, Recipe::Difference(a, b)) => t.eq(a, b),
            (Flag::Zero, _) => t.is_zero(result),
            (Flag::Sign, _) => t.sign(result),
            (Flag::Parity, _) => (0..8).fold(t.constant(true, 1), |even, at| t.xor(even, t.bit(result, at))),
            (Flag::Carry, Recipe::Sum(a, _)) => t.ult(result, a),
            (Flag::Carry, Recipe::Difference(a, b)) => t.ult(a, b),
            (Flag::Overflow, Recipe::Sum(a, b)) => t.sign(t.and(t.xor(a, result), t.xor(b, result))),
            (Flag::Overflow, Recipe::Difference(a, b)) => t.sign(t.and(t.xor(a, b), t.xor(a, result))),
            (Flag::Carry | Flag::Overflow, _) => t.zero(1),
        }
    }

    pub fn condition(&self, code: ConditionCode) -> Term {
        use ConditionCode as C;
        let (t, flags) = (self.terms, &self.state.flags);
        let compared = match flags[0] {
            Recipe::Difference(a, b) if flags.iter().all(|recipe| *recipe == flags[0]) => Some((a, b)),
            _ => None,
        };
        let less = || t.xor(self.flag(Flag::Sign), self.flag(Flag::Overflow));
        let holds = match (code, compared) {
            (C::None, _) => t.constant(true, 1),
            (C::o | C::no, _) => self.flag(Flag::Overflow),
            (C::b | C::ae, _) => self.flag(Flag::Carry),
            (C::e | C::ne, _) => self.flag(Flag::Zero),
            (C::s | C::ns, _) => self.flag(Flag::Sign),
            (C::p | C::np, _) => self.flag(Flag::Parity),
            (C::be | C::a, Some((a, b))) => t.not(t.ult(b, a)),
            (C::be | C::a, None) => t.or(self.flag(Flag::Carry), self.flag(Flag::Zero)),
            (C::l | C::ge, Some((a, b))) => t.slt(a, b),
            (C::l | C::ge, None) => less(),
            (C::le | C::g, Some((a, b))) => t.not(t.slt(b, a)),
            (C::le | C::g, None) => t.or(less(), self.flag(Flag::Zero)),
        };
        if matches!(code, C::no | C::ae | C::ne | C::ns | C::np | C::a | C::ge | C::g) { t.not(holds) } else { holds }
    }
}
