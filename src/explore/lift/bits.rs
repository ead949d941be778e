//! Shifts, rotations and bit manipulation.

use iced_x86::{Instruction, Mnemonic as M, OpKind};

use super::flags::{Flag, Recipe};
use crate::machine::{Machine, Step};
use crate::term::{Op, Term};

/// Castagnoli's polynomial, reflected.
const CRC32C: u32 = 0x82f6_3b78;

impl Machine<'_> {
    /// Runs the instruction, if it is one of these.
    pub fn bits(&mut self, i: &Instruction) -> Step<bool> {
        let (t, width) = (self.terms, self.operand_width(i, 0));
        let number = |value: u32| t.constant(value, width);
        let result = match i.mnemonic() {
            M::Shl | M::Sal | M::Shr | M::Sar | M::Rol | M::Ror => self.shift(i, 0)?,
            M::Shlx | M::Shrx | M::Sarx | M::Rorx => self.shift(i, 1)?,
            M::Shld | M::Shrd if width >= 32 => self.shift(i, 0)?,
            M::Bswap | M::Movbe => {
                let value = self.read(i, i.op_count() - 1)?;
                t.join((0..width / 8).rev().map(|byte| t.extract(value, byte * 8, 8)))
            }
            // With memory, a register's bit number reaches past the operand.
            M::Bt | M::Bts | M::Btr | M::Btc
                if i.op0_kind() == OpKind::Register || i.op1_kind() != OpKind::Register =>
            {
                let (value, index) = (self.read(i, 0)?, self.count(i, 1, width, width - 1)?);
                let bit = t.shl(number(1), index);
                self.set_flag(Flag::Carry, t.bit(t.lshr(value, index), 0));
                self.undefine(&[Flag::Overflow, Flag::Sign, Flag::Parity]);
                match i.mnemonic() {
                    M::Bts => t.or(value, bit),
                    M::Btr => t.and(value, t.not(bit)),
                    M::Btc => t.xor(value, bit),
                    _ => return Ok(true),
                }
            }
            M::Bsf | M::Bsr | M::Tzcnt | M::Lzcnt => return self.scan(i),
            M::Popcnt => {
                let value = self.read(i, 1)?;
                self.set_flags(Recipe::Bit(t.zero(1)));
                self.set_flag(Flag::Zero, t.is_zero(value));
                t.resize((0..width).fold(t.zero(8), |sum, at| t.add(sum, t.resize(t.bit(value, at), 8))), width)
            }
            M::Andn => {
                let result = t.and(t.not(self.read(i, 1)?), self.read(i, 2)?);
                self.bit_manipulation(result, t.zero(1))
            }
            M::Blsi | M::Blsr | M::Blsmsk => {
                let value = self.read(i, 1)?;
                let (less, is_zero) = (t.sub(value, number(1)), t.is_zero(value));
                match i.mnemonic() {
                    M::Blsi => self.bit_manipulation(t.and(value, t.negate(value)), t.not(is_zero)),
                    M::Blsr => self.bit_manipulation(t.and(value, less), is_zero),
                    _ => self.bit_manipulation(t.xor(value, less), is_zero),
                }
            }
            M::Bzhi | M::Bextr => {
                let (value, control) = (self.read(i, 1)?, self.read(i, 2)?);
                let [first, second] = [0, 8].map(|low| t.resize(t.extract(control, low, 8), width));
                let lowest = |value, length| t.and(value, t.not(t.shl(t.not(number(0)), length)));
                if i.mnemonic() == M::Bzhi {
                    self.bit_manipulation(lowest(value, first), t.not(t.ult(first, number(width))))
                } else {
                    let result = self.bit_manipulation(lowest(t.lshr(value, first), second), t.zero(1));
                    self.undefine(&[Flag::Sign]);
                    result
                }
            }
            M::Pdep | M::Pext => {
                let (value, selected) = (self.read(i, 1)?, self.read(i, 2)?);
                let (mut result, mut packed_at) = (number(0), number(0));
                for at in 0..width {
                    let bit = t.resize(t.bit(selected, at), width);
                    let (from, to) =
                        if i.mnemonic() == M::Pext { (number(at), packed_at) } else { (packed_at, number(at)) };
                    result = t.or(result, t.shl(t.and(t.lshr(value, from), bit), to));
                    packed_at = t.add(packed_at, bit);
                }
                result
            }
            M::Crc32 => {
                let (crc, data) = (t.resize(self.read(i, 0)?, 32), self.read(i, 1)?);
                let round = |crc, at| {
                    let feedback = t.select(t.xor(t.bit(crc, 0), t.bit(data, at)), t.constant(CRC32C, 32), t.zero(32));
                    t.xor(t.resize(t.extract(crc, 1, 31), 32), feedback)
                };
                t.resize((0..t.width(data)).fold(crc, round), width)
            }
            _ => return Ok(false),
        };
        self.write(i, 0, result)?;
        Ok(true)
    }

    fn bit_manipulation(&mut self, result: Term, carry: Term) -> Term {
        self.set_flags(Recipe::Logic(result));
        self.set_flag(Flag::Carry, carry);
        self.undefine(&[Flag::Parity]);
        result
    }

    fn count(&mut self, i: &Instruction, operand: u32, width: u32, mask: u32) -> Step<Term> {
        let t = self.terms;
        Ok(t.resize(t.and(t.resize(self.read(i, operand)?, 8), t.constant(mask, 8)), width))
    }

    /// Shifts or rotates operand `source`. The forms whose source is not their destination leave the flags alone.
    fn shift(&mut self, i: &Instruction, source: u32) -> Step<Term> {
        let (t, value, mnemonic) = (self.terms, self.read(i, source)?, i.mnemonic());
        let width = t.width(value);
        let count = self.count(i, i.op_count() - 1, width, if width == 64 { 63 } else { 31 })?;
        let (op, back) = match mnemonic {
            M::Shl | M::Sal | M::Shlx | M::Rol | M::Shld => (Op::Shl, Op::Lshr),
            M::Sar | M::Sarx => (Op::Ashr, Op::Shl),
            _ => (Op::Lshr, Op::Shl),
        };
        let funnel =
            |filler, by| t.or(t.binary(op, value, by), t.binary(back, filler, t.sub(t.constant(width, width), by)));
        let result = match mnemonic {
            M::Rol | M::Ror | M::Rorx => funnel(value, t.and(count, t.constant(width - 1, width))),
            M::Shld | M::Shrd => funnel(self.read(i, 1)?, count),
            _ => t.binary(op, value, count),
        };
        let rotates = matches!(mnemonic, M::Rol | M::Ror);
        match t.value(count).map(|count| count as u32) {
            _ if source == 1 => {}
            Some(0) => {}
            // A count of zero would keep the flags, so no compiler reads them after a variable shift.
            None if rotates => self.undefine(&[Flag::Carry, Flag::Overflow]),
            None => self.set_flags(Recipe::Undefined),
            Some(count) => {
                if !rotates {
                    self.set_flags(Recipe::Logic(result));
                }
                self.undefine(&[Flag::Carry, Flag::Overflow]);
                match mnemonic {
                    M::Rol => self.set_flag(Flag::Carry, t.bit(result, 0)),
                    M::Ror => self.set_flag(Flag::Carry, t.sign(result)),
                    _ if count >= width => {}
                    _ => {
                        self.set_flag(Flag::Carry, t.bit(value, if op == Op::Shl { width - count } else { count - 1 }))
                    }
                }
                if count == 1 {
                    self.set_flag(Flag::Overflow, t.xor(t.sign(value), t.sign(result)));
                }
            }
        }
        Ok(result)
    }

    fn scan(&mut self, i: &Instruction) -> Step<bool> {
        let (t, value, mnemonic) = (self.terms, self.read(i, 1)?, i.mnemonic());
        let (width, is_zero) = (t.width(value), t.is_zero(value));
        let step = |found, step| {
            let at = if matches!(mnemonic, M::Bsf | M::Tzcnt) { width - 1 - step } else { step };
            t.select(t.bit(value, at), t.constant(if mnemonic == M::Lzcnt { width - 1 - at } else { at }, 8), found)
        };
        let found = t.resize((0..width).fold(t.constant(width, 8), step), width);
        let at = i.op0_register().full_register().number();
        let old = self.state.registers[at];
        if matches!(mnemonic, M::Tzcnt | M::Lzcnt) {
            self.write(i, 0, found)?;
            self.set_flags(Recipe::Undefined);
            self.set_flag(Flag::Carry, is_zero);
            self.set_flag(Flag::Zero, t.is_zero(found));
            return Ok(true);
        }
        // Zero leaves the destination as it was. Where that is unknown, the case gets a path of its own.
        let keeps = if t.is_unknown(old) { self.selection(is_zero)? } else { is_zero };
        self.write(i, 0, found)?;
        self.state.registers[at] = t.select(keeps, old, self.state.registers[at]);
        self.set_flags(Recipe::Undefined);
        self.set_flag(Flag::Zero, is_zero);
        Ok(true)
    }
}
