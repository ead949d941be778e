//! Floating-point arithmetic, comparisons and conversions of SSE and AVX.

use iced_x86::{Instruction, Mnemonic as M};

use super::flags::{Flag, Recipe};
use crate::float::{FloatOp, infinity};
use crate::machine::{Machine, Step};
use crate::term::{Term, Terms, mask};

#[derive(Clone, Copy)]
enum Kind {
    Arithmetic(FloatOp),
    Least,
    Most,
    /// A comparison that gives all ones or all zeros.
    Mask,
    /// A comparison that sets the flags.
    Compare,
}

/// For each kind: scalar floats, scalar doubles, packed floats and packed doubles, each in SSE and then in AVX.
#[rustfmt::skip]
const LANEWISE: [(Kind, [M; 8]); 8] = [
    (Kind::Arithmetic(FloatOp::Add), [M::Addss, M::Vaddss, M::Addsd, M::Vaddsd, M::Addps, M::Vaddps, M::Addpd, M::Vaddpd]),
    (Kind::Arithmetic(FloatOp::Sub), [M::Subss, M::Vsubss, M::Subsd, M::Vsubsd, M::Subps, M::Vsubps, M::Subpd, M::Vsubpd]),
    (Kind::Arithmetic(FloatOp::Mul), [M::Mulss, M::Vmulss, M::Mulsd, M::Vmulsd, M::Mulps, M::Vmulps, M::Mulpd, M::Vmulpd]),
    (Kind::Arithmetic(FloatOp::Div), [M::Divss, M::Vdivss, M::Divsd, M::Vdivsd, M::Divps, M::Vdivps, M::Divpd, M::Vdivpd]),
    (Kind::Arithmetic(FloatOp::Sqrt), [M::Sqrtss, M::Vsqrtss, M::Sqrtsd, M::Vsqrtsd, M::Sqrtps, M::Vsqrtps, M::Sqrtpd, M::Vsqrtpd]),
    (Kind::Least, [M::Minss, M::Vminss, M::Minsd, M::Vminsd, M::Minps, M::Vminps, M::Minpd, M::Vminpd]),
    (Kind::Most, [M::Maxss, M::Vmaxss, M::Maxsd, M::Vmaxsd, M::Maxps, M::Vmaxps, M::Maxpd, M::Vmaxpd]),
    (Kind::Mask, [M::Cmpss, M::Vcmpss, M::Cmpsd, M::Vcmpsd, M::Cmpps, M::Vcmpps, M::Cmppd, M::Vcmppd]),
];

/// For a fused multiply-add, whose name spells it all out: the operation, the operands that are its factors and its
/// addend, the width of a lane, and whether it is packed.
fn fused(mnemonic: M) -> Option<(FloatOp, [u32; 3], u32, bool)> {
    let name = format!("{mnemonic:?}");
    let (operation, rest) = name.strip_prefix("Vf")?.split_at_checked(name.len().checked_sub(7)?)?;
    let position = ["madd", "msub", "nmadd", "nmsub"].iter().position(|known| *known == operation)?;
    let &[a @ b'1'..=b'3', b, c, packing, precision @ (b's' | b'd')] = rest.as_bytes() else { return None };
    let op = FloatOp::MultiplyAdd { minus_product: position >= 2, minus_addend: position % 2 == 1 };
    Some((op, [a, b, c].map(|digit| u32::from(digit - b'1')), if precision == b's' { 32 } else { 64 }, packing == b'p'))
}

/// How two numbers compare. With a NaN they are unordered, and neither less nor equal.
struct Order {
    less: Term,
    equal: Term,
    unordered: Term,
}

impl Order {
    /// In plain bit operations, about which the solver can reason.
    fn of(t: &Terms, a: Term, b: Term) -> Self {
        let width = t.width(a);
        let magnitude = |x| t.and(x, t.like(x, mask(width - 1)));
        let is_nan = |x| t.ult(t.like(x, infinity(width)), magnitude(x));
        let rank = |x| t.select(t.sign(x), t.negate(magnitude(x)), magnitude(x));
        let unordered = t.or(is_nan(a), is_nan(b));
        let [less, equal] = [t.slt(rank(a), rank(b)), t.eq(rank(a), rank(b))].map(|it| t.and(it, t.not(unordered)));
        Self { less, equal, unordered }
    }
}

impl Machine<'_> {
    fn multiply_add(&mut self, i: &Instruction) -> Step<bool> {
        let (t, Some((op, order, width, is_packed))) = (self.terms, fused(i.mnemonic())) else { return Ok(false) };
        let mut halves = Vec::new();
        for half in 0..self.operand_width(i, 0).div_ceil(128) as usize {
            let operands = [self.half(i, 0, half)?, self.half(i, 1, half)?, self.half(i, 2, half)?];
            let lane = |low| {
                let [a, b, c] = order.map(|operand| t.extract(operands[operand as usize], low, width));
                if is_packed || low == 0 {
                    t.float(op, a, t.concat(c, b), width)
                } else {
                    t.extract(operands[0], low, width)
                }
            };
            halves.push(t.join((0..128).step_by(width as usize).map(lane)));
        }
        self.write_halves(i, &halves).map(|()| true)
    }

    /// Runs the instruction, if it is one of these.
    pub fn float(&mut self, i: &Instruction) -> Step<bool> {
        let t = self.terms;
        let lanewise = |(kind, forms): &(Kind, [M; 8])| {
            let form = forms.iter().position(|form| *form == i.mnemonic())?;
            let width = 32 << (form / 2 % 2);
            Some((*kind, width, width, form >= 4))
        };
        let (integer, source) = (Kind::Arithmetic(FloatOp::FromInteger), i.op_count().saturating_sub(1));
        let (kind, from, to, is_packed) = match i.mnemonic() {
            M::Comiss | M::Ucomiss | M::Vcomiss | M::Vucomiss => (Kind::Compare, 32, 32, false),
            M::Comisd | M::Ucomisd | M::Vcomisd | M::Vucomisd => (Kind::Compare, 64, 64, false),
            M::Cvtss2sd | M::Vcvtss2sd => (Kind::Arithmetic(FloatOp::Convert), 32, 64, false),
            M::Cvtsd2ss | M::Vcvtsd2ss => (Kind::Arithmetic(FloatOp::Convert), 64, 32, false),
            M::Cvtsi2ss | M::Vcvtsi2ss => (integer, self.operand_width(i, source), 32, false),
            M::Cvtsi2sd | M::Vcvtsi2sd => (integer, self.operand_width(i, source), 64, false),
            M::Cvtdq2ps | M::Vcvtdq2ps => (integer, 32, 32, true),
            M::Cvttss2si | M::Vcvttss2si => (Kind::Arithmetic(FloatOp::Truncate), 32, self.operand_width(i, 0), false),
            M::Cvttsd2si | M::Vcvttsd2si => (Kind::Arithmetic(FloatOp::Truncate), 64, self.operand_width(i, 0), false),
            _ => match LANEWISE.iter().find_map(lanewise) {
                Some((Kind::Mask, ..)) if i.immediate8() >= 8 => return Ok(false),
                Some(found) => found,
                None => return self.multiply_add(i),
            },
        };
        let second = source - u32::from(matches!(kind, Kind::Mask));
        let mut halves = Vec::new();
        for half in 0..self.operand_width(i, 0).div_ceil(128) as usize {
            let first = if i.op0_register().is_gpr() { t.zero(128) } else { self.half(i, second - 1, half)? };
            let (other, mut lanes) = (self.half(i, second, half)?, Vec::new());
            for low in (0..if is_packed { 128 } else { 1 }).step_by(from as usize) {
                let (a, b) = (t.extract(first, low, from), t.extract(other, low, from));
                lanes.push(match kind {
                    Kind::Arithmetic(op @ (FloatOp::Add | FloatOp::Sub | FloatOp::Mul | FloatOp::Div)) => {
                        t.float(op, a, b, to)
                    }
                    Kind::Arithmetic(op) => t.float(op, b, b, to),
                    Kind::Least => t.select(Order::of(t, a, b).less, a, b),
                    Kind::Most => t.select(Order::of(t, b, a).less, a, b),
                    Kind::Mask => {
                        let Order { less, equal, unordered } = Order::of(t, a, b);
                        let holds = [equal, less, t.or(less, equal), unordered][usize::from(i.immediate8() % 4)];
                        t.sign_extend(if i.immediate8() < 4 { holds } else { t.not(holds) }, to)
                    }
                    Kind::Compare => {
                        let Order { less, equal, unordered } = Order::of(t, a, b);
                        self.set_flags(Recipe::Bit(t.zero(1)));
                        self.set_flag(Flag::Carry, t.or(less, unordered));
                        self.set_flag(Flag::Zero, t.or(equal, unordered));
                        self.set_flag(Flag::Parity, unordered);
                        return Ok(true);
                    }
                });
            }
            lanes.extend((!is_packed).then(|| t.extract(first, to, 128 - to)));
            halves.push(t.join(lanes));
        }
        self.write_halves(i, &halves)?;
        Ok(true)
    }
}
