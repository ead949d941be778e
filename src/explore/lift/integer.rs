//! Moves and arithmetic on the general registers.

use iced_x86::{ConditionCode, Instruction, Mnemonic as M, OpKind, Register};

use super::flags::{Flag, Recipe};
use crate::machine::{Machine, Step};
use crate::term::{Op, Term};

/// The low and high halves of the accumulator for operands of `width` bits.
pub fn accumulator(width: u32) -> (Register, Register) {
    match width {
        8 => (Register::AL, Register::AH),
        16 => (Register::AX, Register::DX),
        32 => (Register::EAX, Register::EDX),
        _ => (Register::RAX, Register::RDX),
    }
}

fn repeats_register(i: &Instruction) -> bool {
    i.op0_kind() == OpKind::Register && i.op1_kind() == OpKind::Register && i.op0_register() == i.op1_register()
}

impl Machine<'_> {
    pub fn push(&mut self, value: Term) -> Step {
        let top = self.terms.sub(self.register(Register::RSP), self.terms.constant(self.terms.width(value) / 8, 64));
        self.store(top, value)?;
        self.set_register(Register::RSP, top);
        Ok(())
    }

    pub fn pop(&mut self, width: u32) -> Step<Term> {
        let top = self.register(Register::RSP);
        let value = self.load(top, width)?;
        self.set_register(Register::RSP, self.terms.add(top, self.terms.constant(width / 8, 64)));
        Ok(value)
    }

    /// Both operands. In `xor eax, eax` and its kin the register's value does not matter, and is not read.
    fn pair(&mut self, i: &Instruction) -> Step<(Term, Term)> {
        if matches!(i.mnemonic(), M::Xor | M::Sub | M::Sbb) && repeats_register(i) {
            let zero = self.terms.zero(self.operand_width(i, 0));
            return Ok((zero, zero));
        }
        Ok((self.read(i, 0)?, self.read(i, 1)?))
    }

    /// Runs the instruction, if it is one of these.
    pub fn integer(&mut self, i: &Instruction) -> Step<bool> {
        let (t, width) = (self.terms, self.operand_width(i, 0));
        let result = match i.mnemonic() {
            M::Nop | M::Reservednop | M::Endbr64 | M::Pause | M::Lfence | M::Sfence | M::Mfence => return Ok(true),
            M::Prefetcht0 | M::Prefetcht1 | M::Prefetcht2 | M::Prefetchnta | M::Prefetchw => return Ok(true),
            M::Mov | M::Movzx | M::Movnti => t.resize(self.read(i, 1)?, width),
            M::Movsx | M::Movsxd => t.sign_extend(self.read(i, 1)?, width),
            M::Lea => t.resize(self.address(i), width),
            M::Add | M::Xadd => {
                let (a, b) = self.pair(i)?;
                self.set_flags(Recipe::Sum(a, b));
                if i.mnemonic() == M::Xadd {
                    return self.exchange(i, t.add(a, b), a);
                }
                t.add(a, b)
            }
            M::Sub | M::Cmp => {
                let (a, b) = self.pair(i)?;
                self.set_flags(Recipe::Difference(a, b));
                t.sub(a, b)
            }
            M::And | M::Test | M::Or | M::Xor => {
                let (a, b) = self.pair(i)?;
                let op = if i.mnemonic() == M::Or {
                    Op::Or
                } else if i.mnemonic() == M::Xor {
                    Op::Xor
                } else {
                    Op::And
                };
                let result = t.binary(op, a, b);
                self.set_flags(Recipe::Logic(result));
                result
            }
            M::Adc | M::Sbb => self.with_carry(i)?,
            M::Inc | M::Dec => {
                let (a, one, carry) =
                    (self.read(i, 0)?, t.constant(1u8, width), self.state.flags[Flag::Carry as usize]);
                let up = i.mnemonic() == M::Inc;
                self.set_flags(if up { Recipe::Sum(a, one) } else { Recipe::Difference(a, one) });
                self.state.flags[Flag::Carry as usize] = carry;
                if up { t.add(a, one) } else { t.sub(a, one) }
            }
            M::Neg => {
                let a = self.read(i, 0)?;
                self.set_flags(Recipe::Difference(t.zero(width), a));
                t.negate(a)
            }
            M::Not => t.not(self.read(i, 0)?),
            M::Imul if i.op_count() > 1 => {
                let (a, b) = (self.read(i, i.op_count() - 2)?, self.read(i, i.op_count() - 1)?);
                self.multiply(a, b, true).0
            }
            M::Xchg => {
                let (a, b) = self.pair(i)?;
                return self.exchange(i, b, a);
            }
            M::Pop if i.op0_kind() == OpKind::Register => self.pop(width)?,
            _ if i.condition_code() != ConditionCode::None && i.op_count() == 1 => {
                t.resize(self.selection(self.condition(i.condition_code()))?, 8)
            }
            _ if i.condition_code() != ConditionCode::None && i.op_count() == 2 => {
                let (old, new) = self.pair(i)?;
                t.select(self.selection(self.condition(i.condition_code()))?, new, old)
            }
            _ => return self.with_implicit_operands(i),
        };
        if !matches!(i.mnemonic(), M::Cmp | M::Test) {
            self.write(i, 0, result)?;
        }
        Ok(true)
    }

    fn exchange(&mut self, i: &Instruction, first: Term, second: Term) -> Step<bool> {
        // Memory goes first because its address may use the other operand.
        let order = if i.op0_kind() == OpKind::Memory { [(0, first), (1, second)] } else { [(1, second), (0, first)] };
        order.into_iter().try_for_each(|(operand, value)| self.write(i, operand, value))?;
        Ok(true)
    }

    fn with_carry(&mut self, i: &Instruction) -> Step<Term> {
        let (t, (a, b)) = (self.terms, self.pair(i)?);
        let (width, adds) = (t.width(a), i.mnemonic() == M::Adc);
        // With a constant this is a compiler's conditional; otherwise it is part of a long addition.
        let carry = if t.value(b).is_some() { self.selection(self.flag(Flag::Carry))? } else { self.flag(Flag::Carry) };
        let op = if adds { Op::Add } else { Op::Sub };
        let wide = [a, b, carry].map(|term| t.resize(term, width + 1));
        let wide = t.binary(op, t.binary(op, wide[0], wide[1]), wide[2]);
        let result = t.resize(wide, width);
        self.set_flags(Recipe::Logic(result));
        self.set_flag(Flag::Carry, t.sign(wide));
        self.set_flag(Flag::Overflow, t.sign(t.and(t.xor(a, result), t.xor(b, if adds { result } else { a }))));
        Ok(result)
    }

    /// The low and high halves of the product.
    fn product(&self, a: Term, b: Term, signed: bool) -> (Term, Term) {
        let (t, width) = (self.terms, self.terms.width(a));
        let widen = |term| if signed { t.sign_extend(term, 2 * width) } else { t.resize(term, 2 * width) };
        (t.mul(a, b), t.extract(t.mul(widen(a), widen(b)), width, width))
    }

    fn sign_fill(&self, value: Term) -> Term {
        self.terms.ashr(value, self.terms.like(value, self.terms.width(value) - 1))
    }

    fn multiply(&mut self, a: Term, b: Term, signed: bool) -> (Term, Term) {
        let (t, (low, high)) = (self.terms, self.product(a, b, signed));
        let overflows = t.not(if signed { t.eq(high, self.sign_fill(low)) } else { t.is_zero(high) });
        self.set_flags(Recipe::Undefined);
        self.set_flag(Flag::Carry, overflows);
        self.set_flag(Flag::Overflow, overflows);
        (low, high)
    }

    fn divide(&mut self, i: &Instruction) -> Step {
        let (t, divisor, signed) = (self.terms, self.read(i, 0)?, i.mnemonic() == M::Idiv);
        let (width, (low_register, high_register)) = (t.width(divisor), accumulator(t.width(divisor)));
        let (low, high) = (self.register(low_register), self.register(high_register));
        // Compilers only extend the dividend, and then half the width is enough.
        let is_narrow = high == if signed { self.sign_fill(low) } else { t.zero(width) };
        let a = if is_narrow { low } else { t.concat(high, low) };
        let b = if signed { t.sign_extend(divisor, t.width(a)) } else { t.resize(divisor, t.width(a)) };
        let (quotient, remainder, fits) = if signed {
            let negated_if = |condition, value| t.select(condition, t.negate(value), value);
            let (x, y, negative) = (negated_if(t.sign(a), a), negated_if(t.sign(b), b), t.xor(t.sign(a), t.sign(b)));
            let (magnitude, smallest) = (t.udiv(x, y), t.like(a, 1u128 << (width - 1)));
            let fits = match is_narrow {
                true => t.not(t.and(t.eq(a, smallest), t.is_zero(t.not(b)))),
                false => t.ult(magnitude, t.add(smallest, t.resize(negative, 2 * width))),
            };
            (negated_if(negative, magnitude), negated_if(t.sign(a), t.urem(x, y)), fits)
        } else {
            (t.udiv(a, b), t.urem(a, b), t.ult(high, divisor))
        };
        let is_valid = t.and(fits, t.not(t.is_zero(divisor)));
        if t.is_unknown(is_valid) {
            self.spoil("division of an unknown value");
        } else if !self.require(is_valid, &[]) {
            return Err("division fault".into());
        }
        self.set_register(low_register, t.resize(quotient, width));
        self.set_register(high_register, t.resize(remainder, width));
        self.set_flags(Recipe::Undefined);
        Ok(())
    }

    fn with_implicit_operands(&mut self, i: &Instruction) -> Step<bool> {
        let t = self.terms;
        let width = match i.mnemonic() {
            M::Cbw | M::Cwd => 16,
            M::Cwde | M::Cdq => 32,
            M::Cdqe | M::Cqo => 64,
            _ => self.operand_width(i, 0),
        };
        let (low, high) = accumulator(width);
        match i.mnemonic() {
            M::Cbw | M::Cwde | M::Cdqe => {
                let half = self.register(accumulator(width / 2).0);
                self.set_register(low, t.sign_extend(half, width));
            }
            M::Cwd | M::Cdq | M::Cqo => {
                let value = self.register(low);
                self.set_register(high, self.sign_fill(value));
            }
            M::Mul | M::Imul => {
                let (b, a) = (self.read(i, 0)?, self.register(low));
                let product = self.multiply(a, b, i.mnemonic() == M::Imul);
                self.set_register(low, product.0);
                self.set_register(high, product.1);
            }
            M::Mulx => {
                let (b, a) = (self.read(i, 2)?, self.register(high));
                let product = self.product(a, b, false);
                self.exchange(i, product.1, product.0)?;
            }
            M::Div | M::Idiv => self.divide(i)?,
            M::Cmpxchg => {
                let ((old, new), expected) = (self.pair(i)?, self.register(low));
                let equal = t.eq(expected, old);
                // Whichever register is not written keeps its upper half.
                let before = self.state.registers;
                self.write(i, 0, t.select(equal, new, old))?;
                if i.op0_kind() == OpKind::Register {
                    let at = i.op0_register().full_register().number();
                    self.state.registers[at] = t.select(equal, self.state.registers[at], before[at]);
                }
                let kept = self.state.registers[0];
                self.set_register(low, old);
                self.state.registers[0] = t.select(equal, kept, self.state.registers[0]);
                self.set_flags(Recipe::Difference(expected, old));
            }
            M::Push => {
                let value = self.read(i, 0)?;
                if i.op0_register() != Register::RBP {
                    self.let_escape(value);
                }
                self.push(value)?;
            }
            M::Leave => {
                let frame = self.register(Register::RBP);
                let saved = self.load(frame, 64)?;
                self.set_register(Register::RSP, t.add(frame, t.constant(8u8, 64)));
                self.set_register(Register::RBP, saved);
            }
            M::Stc | M::Clc => self.set_flag(Flag::Carry, t.constant(i.mnemonic() == M::Stc, 1)),
            M::Cmc => self.set_flag(Flag::Carry, t.not(self.flag(Flag::Carry))),
            M::Cld => {}
            M::Std => return Err("instruction std".into()),
            M::Vzeroupper => self.state.vectors.iter_mut().for_each(|halves| halves[1] = t.zero(128)),
            _ => return Ok(false),
        }
        Ok(true)
    }
}
