//! SSE and AVX moves, and the integer operations on lanes that copying, clearing and searching use.

use iced_x86::{EncodingKind, Instruction, Mnemonic as M, OpKind};

use super::flags::{Flag, Recipe};
use crate::machine::{Machine, Step};
use crate::term::{Term, Terms};

type Combine = fn(&Terms, Term, Term) -> Term;

/// For an instruction that works lane by lane: the width of a lane, and what it does.
fn lanewise(mnemonic: M) -> Option<(u32, Combine)> {
    let equal: Combine = |t, a, b| t.sign_extend(t.eq(a, b), t.width(a));
    let greater: Combine = |t, a, b| t.sign_extend(t.slt(b, a), t.width(a));
    let least: Combine = |t, a, b| t.select(t.ult(a, b), a, b);
    let most: Combine = |t, a, b| t.select(t.ult(a, b), b, a);
    let signed_least: Combine = |t, a, b| t.select(t.slt(a, b), a, b);
    let signed_most: Combine = |t, a, b| t.select(t.slt(a, b), b, a);
    Some(match mnemonic {
        M::Pxor | M::Xorps | M::Xorpd | M::Vpxor | M::Vxorps | M::Vxorpd => (64, Terms::xor),
        M::Por | M::Orps | M::Orpd | M::Vpor | M::Vorps | M::Vorpd => (64, Terms::or),
        M::Pand | M::Andps | M::Andpd | M::Vpand | M::Vandps | M::Vandpd => (64, Terms::and),
        M::Pandn | M::Andnps | M::Andnpd | M::Vpandn | M::Vandnps | M::Vandnpd => (64, |t, a, b| t.and(t.not(a), b)),
        M::Paddb | M::Vpaddb => (8, Terms::add),
        M::Paddw | M::Vpaddw => (16, Terms::add),
        M::Paddd | M::Vpaddd => (32, Terms::add),
        M::Paddq | M::Vpaddq => (64, Terms::add),
        M::Psubb | M::Vpsubb => (8, Terms::sub),
        M::Psubw | M::Vpsubw => (16, Terms::sub),
        M::Psubd | M::Vpsubd => (32, Terms::sub),
        M::Psubq | M::Vpsubq => (64, Terms::sub),
        M::Pmullw | M::Vpmullw => (16, Terms::mul),
        M::Pmulld | M::Vpmulld => (32, Terms::mul),
        M::Pmuludq | M::Vpmuludq => (64, |t, a, b| t.mul(t.resize(t.resize(a, 32), 64), t.resize(t.resize(b, 32), 64))),
        M::Pcmpeqb | M::Vpcmpeqb => (8, equal),
        M::Pcmpeqw | M::Vpcmpeqw => (16, equal),
        M::Pcmpeqd | M::Vpcmpeqd => (32, equal),
        M::Pcmpeqq | M::Vpcmpeqq => (64, equal),
        M::Pcmpgtb | M::Vpcmpgtb => (8, greater),
        M::Pcmpgtw | M::Vpcmpgtw => (16, greater),
        M::Pcmpgtd | M::Vpcmpgtd => (32, greater),
        M::Pcmpgtq | M::Vpcmpgtq => (64, greater),
        M::Pminsw | M::Vpminsw => (16, signed_least),
        M::Pminsd | M::Vpminsd => (32, signed_least),
        M::Pmaxsw | M::Vpmaxsw => (16, signed_most),
        M::Pmaxsd | M::Vpmaxsd => (32, signed_most),
        M::Pminub | M::Vpminub => (8, least),
        M::Pminud | M::Vpminud => (32, least),
        M::Pmaxub | M::Vpmaxub => (8, most),
        M::Pmaxud | M::Vpmaxud => (32, most),
        _ => return None,
    })
}

/// For an instruction that interleaves lanes: their width, and the bit at which it starts to take them.
fn interleaving(mnemonic: M) -> Option<(u32, u32)> {
    Some(match mnemonic {
        M::Punpcklbw | M::Vpunpcklbw => (8, 0),
        M::Punpcklwd | M::Vpunpcklwd => (16, 0),
        M::Punpckldq | M::Vpunpckldq | M::Unpcklps | M::Vunpcklps => (32, 0),
        M::Punpcklqdq | M::Vpunpcklqdq | M::Unpcklpd | M::Vunpcklpd | M::Movlhps | M::Vmovlhps => (64, 0),
        M::Punpckhbw | M::Vpunpckhbw => (8, 64),
        M::Punpckhwd | M::Vpunpckhwd => (16, 64),
        M::Punpckhdq | M::Vpunpckhdq | M::Unpckhps | M::Vunpckhps => (32, 64),
        M::Punpckhqdq | M::Vpunpckhqdq | M::Unpckhpd | M::Vunpckhpd => (64, 64),
        _ => return None,
    })
}

/// For an instruction that widens lanes: their width before and after, and whether they are signed.
fn widening(mnemonic: M) -> Option<(u32, u32, bool)> {
    let families = [
        (8, 16, [M::Pmovsxbw, M::Vpmovsxbw, M::Pmovzxbw, M::Vpmovzxbw]),
        (8, 32, [M::Pmovsxbd, M::Vpmovsxbd, M::Pmovzxbd, M::Vpmovzxbd]),
        (8, 64, [M::Pmovsxbq, M::Vpmovsxbq, M::Pmovzxbq, M::Vpmovzxbq]),
        (16, 32, [M::Pmovsxwd, M::Vpmovsxwd, M::Pmovzxwd, M::Vpmovzxwd]),
        (16, 64, [M::Pmovsxwq, M::Vpmovsxwq, M::Pmovzxwq, M::Vpmovzxwq]),
        (32, 64, [M::Pmovsxdq, M::Vpmovsxdq, M::Pmovzxdq, M::Vpmovzxdq]),
    ];
    families
        .iter()
        .find_map(|(from, to, forms)| Some((*from, *to, forms.iter().position(|form| *form == mnemonic)? < 2)))
}

/// For a shift: the width of a lane, the bits in a step, and the direction.
fn shifting(mnemonic: M) -> Option<(u32, u32, Combine)> {
    Some(match mnemonic {
        M::Psllw | M::Vpsllw => (16, 1, Terms::shl),
        M::Pslld | M::Vpslld => (32, 1, Terms::shl),
        M::Psllq | M::Vpsllq => (64, 1, Terms::shl),
        M::Pslldq | M::Vpslldq => (128, 8, Terms::shl),
        M::Psrlw | M::Vpsrlw => (16, 1, Terms::lshr),
        M::Psrld | M::Vpsrld => (32, 1, Terms::lshr),
        M::Psrlq | M::Vpsrlq => (64, 1, Terms::lshr),
        M::Psrldq | M::Vpsrldq => (128, 8, Terms::lshr),
        M::Psraw | M::Vpsraw => (16, 1, Terms::ashr),
        M::Psrad | M::Vpsrad => (32, 1, Terms::ashr),
        _ => return None,
    })
}

/// The width of the one lane that an instruction moves, or of which it takes the signs.
fn lane_width(mnemonic: M) -> u32 {
    match mnemonic {
        M::Pmovmskb | M::Vpmovmskb | M::Vpbroadcastb | M::Pinsrb | M::Vpinsrb | M::Pextrb | M::Vpextrb => 8,
        M::Pblendvb | M::Vpblendvb => 8,
        M::Blendvps | M::Vblendvps => 32,
        M::Vpbroadcastw | M::Pinsrw | M::Vpinsrw | M::Pextrw | M::Vpextrw => 16,
        M::Movd | M::Vmovd | M::Movss | M::Vmovss | M::Movmskps | M::Vmovmskps | M::Vpbroadcastd | M::Vbroadcastss => {
            32
        }
        M::Pinsrd | M::Vpinsrd | M::Pextrd | M::Vpextrd => 32,
        _ => 64,
    }
}

impl Machine<'_> {
    /// The low or high 128 bits of an operand; a narrower one is extended with zeros.
    pub fn half(&mut self, i: &Instruction, operand: u32, half: usize) -> Step<Term> {
        let register = i.op_register(operand);
        let value = match i.op_kind(operand) {
            OpKind::Register if !register.is_gpr() => self.state.vectors[register.number()][half],
            OpKind::Memory => self.load_operand(i, half as u32 * 16, self.operand_width(i, operand).min(128))?,
            _ => self.read(i, operand)?,
        };
        Ok(self.terms.resize(value, 128))
    }

    pub fn write_halves(&mut self, i: &Instruction, halves: &[Term]) -> Step {
        let (t, width, register) = (self.terms, self.operand_width(i, 0), i.op0_register());
        if i.op0_kind() == OpKind::Memory {
            return (0..)
                .zip(halves)
                .try_for_each(|(at, half)| self.store_operand(i, at * 16, t.resize(*half, width.min(128))));
        }
        if register.is_gpr() {
            return self.write(i, 0, t.resize(halves[0], width));
        }
        let vector = &mut self.state.vectors[register.number()];
        let upper = if i.encoding() == EncodingKind::Legacy { vector[1] } else { t.zero(128) };
        *vector = [t.resize(halves[0], 128), halves.get(1).copied().unwrap_or(upper)];
        Ok(())
    }

    /// Runs the instruction, if it is one of these.
    pub fn vector(&mut self, i: &Instruction) -> Step<bool> {
        let (t, halves) =
            (self.terms, |machine: &Self, operand| machine.operand_width(i, operand).div_ceil(128) as usize);
        let mut results = Vec::new();
        match i.mnemonic() {
            M::Pmovmskb | M::Vpmovmskb | M::Movmskps | M::Vmovmskps | M::Movmskpd | M::Vmovmskpd => {
                let (width, mut signs) = (lane_width(i.mnemonic()), Vec::new());
                for half in 0..halves(self, 1) {
                    let value = self.half(i, 1, half)?;
                    signs.extend((0..128).step_by(width as usize).map(|low| t.sign(t.extract(value, low, width))));
                }
                results.push(t.join(signs));
            }
            M::Ptest | M::Vptest => {
                let (mut common, mut outside) = (t.zero(128), t.zero(128));
                for half in 0..halves(self, 0) {
                    let (a, b) = (self.half(i, 0, half)?, self.half(i, 1, half)?);
                    (common, outside) = (t.or(common, t.and(a, b)), t.or(outside, t.and(t.not(a), b)));
                }
                self.set_flags(Recipe::Bit(t.zero(1)));
                self.set_flag(Flag::Zero, t.is_zero(common));
                self.set_flag(Flag::Carry, t.is_zero(outside));
                return Ok(true);
            }
            _ => {
                for half in 0..halves(self, 0) {
                    let Some(result) = self.vector_half(i, half)? else { return Ok(false) };
                    results.push(result);
                }
            }
        }
        self.write_halves(i, &results)?;
        Ok(true)
    }

    fn vector_half(&mut self, i: &Instruction, half: usize) -> Step<Option<Term>> {
        let (t, mnemonic, lane) = (self.terms, i.mnemonic(), lane_width(i.mnemonic()));
        let has_immediate = i.op_kind(i.op_count() - 1) == OpKind::Immediate8;
        let immediate = u32::from(i.immediate8());
        // The sources are the last two operands, so SSE's two-operand forms and AVX's three-operand ones are alike.
        let second = i.op_count() - 1 - u32::from(has_immediate);
        let first = second.saturating_sub(1);
        let lanes = |value, width: u32| (0..128 / width).map(move |at| t.extract(value, at * width, width));
        let replace = |value, width, index, new| {
            t.join((0..).zip(lanes(value, width)).map(|(at, old)| if at == index { new } else { old }))
        };
        let pick =
            |value, width: u32, base: u32, at: u32| t.extract(value, base + (immediate >> (2 * at) & 3) * width, width);
        let to_memory = i.op0_kind() == OpKind::Memory;
        if let Some((width, combine)) = lanewise(mnemonic) {
            let (a, b) = (self.half(i, first, half)?, self.half(i, second, half)?);
            return Ok(Some(t.join(lanes(a, width).zip(lanes(b, width)).map(|(a, b)| combine(t, a, b)))));
        }
        if let Some((width, start)) = interleaving(mnemonic) {
            let sources = [self.half(i, first, half)?, self.half(i, second, half)?];
            return Ok(Some(
                t.join((0..64 / width).flat_map(|at| sources.map(|of| t.extract(of, start + at * width, width)))),
            ));
        }
        if let Some((from, to, is_signed)) = widening(mnemonic) {
            let (count, extend) = (128 / to as usize, if is_signed { Terms::sign_extend } else { Terms::resize });
            let narrow = lanes(self.half(i, 1, 0)?, from).skip(half * count).take(count);
            return Ok(Some(t.join(narrow.map(|lane| extend(t, lane, to)))));
        }
        if let Some((width, step, shift)) = shifting(mnemonic).filter(|_| has_immediate) {
            let value = self.half(i, second, half)?;
            return Ok(Some(t.join(lanes(value, width).map(|lane| shift(t, lane, t.like(lane, immediate * step))))));
        }
        Ok(Some(match mnemonic {
            M::Movaps
            | M::Movups
            | M::Movapd
            | M::Movupd
            | M::Movdqa
            | M::Movdqu
            | M::Lddqu
            | M::Movntdq
            | M::Movntps => self.half(i, 1, half)?,
            M::Vmovaps | M::Vmovups | M::Vmovapd | M::Vmovupd | M::Vmovdqa | M::Vmovdqu | M::Vlddqu | M::Vmovntdq => {
                self.half(i, 1, half)?
            }
            M::Movss | M::Movsd | M::Vmovss | M::Vmovsd if !to_memory && i.op_kind(second) == OpKind::Register => {
                replace(self.half(i, first, 0)?, lane, 0, t.resize(self.half(i, second, 0)?, lane))
            }
            M::Movd | M::Movq | M::Vmovd | M::Vmovq | M::Movss | M::Movsd | M::Vmovss | M::Vmovsd => {
                t.resize(self.half(i, 1, 0)?, lane)
            }
            M::Movlps | M::Movlpd | M::Vmovlps | M::Vmovlpd | M::Movhps | M::Movhpd | M::Vmovhps | M::Vmovhpd => {
                let index = u32::from(matches!(mnemonic, M::Movhps | M::Movhpd | M::Vmovhps | M::Vmovhpd));
                let source = self.half(i, second, 0)?;
                if to_memory {
                    t.extract(source, index * 64, 64)
                } else {
                    replace(self.half(i, first, 0)?, 64, index, t.resize(source, 64))
                }
            }
            M::Movhlps | M::Vmovhlps => {
                replace(self.half(i, first, 0)?, 64, 0, t.extract(self.half(i, second, 0)?, 64, 64))
            }
            M::Movddup | M::Vmovddup => t.join([t.resize(self.half(i, 1, half)?, 64); 2]),
            M::Vpbroadcastb
            | M::Vpbroadcastw
            | M::Vpbroadcastd
            | M::Vpbroadcastq
            | M::Vbroadcastss
            | M::Vbroadcastsd => t.join(std::iter::repeat_n(t.resize(self.half(i, 1, 0)?, lane), 128 / lane as usize)),
            M::Pinsrb | M::Pinsrw | M::Pinsrd | M::Pinsrq | M::Vpinsrb | M::Vpinsrw | M::Vpinsrd | M::Vpinsrq => {
                replace(
                    self.half(i, first, 0)?,
                    lane,
                    immediate % (128 / lane),
                    t.resize(self.half(i, second, 0)?, lane),
                )
            }
            M::Pextrb | M::Pextrw | M::Pextrd | M::Pextrq | M::Vpextrb | M::Vpextrw | M::Vpextrd | M::Vpextrq => {
                t.extract(self.half(i, 1, 0)?, immediate * lane % 128, lane)
            }
            M::Vextracti128 | M::Vextractf128 => self.half(i, 1, immediate as usize & 1)?,
            M::Vinserti128 | M::Vinsertf128 if immediate as usize & 1 == half => self.half(i, 2, 0)?,
            M::Vinserti128 | M::Vinsertf128 => self.half(i, 1, half)?,
            M::Pshufd | M::Vpshufd | M::Shufps | M::Vshufps => {
                let high = self.half(i, second, half)?;
                let low = if matches!(mnemonic, M::Shufps | M::Vshufps) { self.half(i, first, half)? } else { high };
                t.join((0..4).map(|at| pick(if at < 2 { low } else { high }, 32, 0, at)))
            }
            M::Pshuflw | M::Vpshuflw | M::Pshufhw | M::Vpshufhw => {
                let (value, index) = (self.half(i, 1, half)?, u32::from(matches!(mnemonic, M::Pshufhw | M::Vpshufhw)));
                replace(value, 64, index, t.join((0..4).map(|at| pick(value, 16, index * 64, at))))
            }
            M::Shufpd | M::Vshufpd => {
                let (sources, choices) =
                    ([self.half(i, first, half)?, self.half(i, second, half)?], immediate >> (2 * half));
                t.join((0..).zip(sources).map(|(at, of)| t.extract(of, (choices >> at & 1) * 64, 64)))
            }
            M::Palignr | M::Vpalignr => {
                let (high, low) = (self.half(i, first, half)?, self.half(i, second, half)?);
                let bytes = lanes(low, 8).chain(lanes(high, 8)).chain(std::iter::repeat(t.zero(8)));
                t.join(bytes.skip(immediate as usize).take(16))
            }
            M::Blendvps | M::Blendvpd | M::Pblendvb | M::Vblendvps | M::Vblendvpd | M::Vpblendvb => {
                // SSE's forms choose by xmm0, which is not among their operands.
                let (first, signs) =
                    if i.op_count() == 4 { (1, self.half(i, 3, half)?) } else { (0, self.state.vectors[0][0]) };
                let pairs = lanes(self.half(i, first, half)?, lane).zip(lanes(self.half(i, first + 1, half)?, lane));
                t.join(lanes(signs, lane).zip(pairs).map(|(sign, (a, b))| t.select(t.sign(sign), b, a)))
            }
            M::Pshufb | M::Vpshufb => {
                let (table, indices) = (self.half(i, first, half)?, self.half(i, second, half)?);
                t.join(lanes(indices, 8).map(|index| {
                    let low = t.resize(t.concat(t.resize(index, 4), t.zero(3)), 128);
                    t.select(t.sign(index), t.zero(8), t.resize(t.lshr(table, low), 8))
                }))
            }
            _ => return Ok(None),
        }))
    }
}
