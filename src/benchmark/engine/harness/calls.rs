//! The inside of a window: the calls, and what keeps them apart.

use iced_x86::Register;
use iced_x86::code_asm::*;
use perfql_base::Result;
use perfql_inject::emitter::{Emitter, emit};

use super::{Body, Controls, Design, Method, PADDING_LINKS, Stage};
use crate::engine::arguments::{gpr, xmm};
use crate::engine::dataflow::RegisterSet;

impl Stage<'_> {
    /// The register that counts trips, or walks the table of inputs.
    pub fn counter(&self) -> Option<Register> {
        (self.usage.spare & !self.arguments.temporaries()).general().next_back()
    }

    /// The inside of a window, from the loading of registers on.
    pub(super) fn emit_calls(&self, code: &mut Emitter, body: Option<&Body>, design: Design) -> Result<()> {
        let word = |index| self.controls.word(index);
        let stride = if design.loops || design.copies > 1 { self.arguments.stride } else { 0 };
        let counter = self.counter().map(gpr);
        self.arguments.emit_call_inputs(code, RegisterSet::ALL, None)?;
        if let Some(counter) = counter {
            emit!(code; mov(counter, if stride > 0 { qword_ptr(self.arguments.cursor) } else { word(Controls::TRIPS) }));
        }
        let is_inline = !matches!(body, Some(Body::Call(_)));
        let (modulus, remainder) =
            self.alignment.filter(|_| is_inline).map_or((64, 0), |alignment| (2 * alignment, alignment));
        // The padding is jumped over, and the first copy follows the three bytes of the `lfence`.
        let over = code.open_jump()?;
        let fence = code.pad_to(modulus, remainder + 4 * modulus - 3)?;
        code.close_jump(over, fence);
        emit!(code; lfence());
        let Some(body) = body else { return Ok(()) };
        let top = code.here()?;
        let runs_on = self.usage.runs_on && design.method == Method::BackToBack && stride == 0;
        for copy in 0..design.copies {
            let link = if let Method::Linked(result) = design.method {
                self.link_register(result).zip(Some(result))
            } else {
                None
            };
            link.iter().try_for_each(|(zero, result)| self.emit_zero_after(code, *zero, *result))?;
            let record = counter.filter(|_| stride > 0).map(|counter| counter + copy * stride);
            match design.method {
                _ if runs_on => {}
                // Only here does no baseline take the inputs' cost off.
                Method::BackToBack => self.arguments.emit_call_inputs_as_compiled(code, self.usage.inputs, record)?,
                _ => self.arguments.emit_call_inputs(code, self.usage.inputs, record)?,
            }
            match link {
                Some((zero, _)) if zero.is_gpr() => {
                    self.usage.general_inputs().try_for_each(|input| code.add(gpr(input), gpr(zero)))?;
                }
                Some((zero, _)) => {
                    self.usage.inputs.vectors().try_for_each(|input| code.orpd(xmm(input), xmm(zero)))?
                }
                None if design.method == Method::Fenced => emit!(code; lfence()),
                None => {}
            }
            emit_body(code, body)?;
            // A `long double` result would overflow the x87 stack, which is slow.
            (0..self.usage.x87_results).try_for_each(|_| code.ffreep(st0))?;
        }
        match counter {
            _ if !design.loops => {}
            Some(counter) if stride > 0 => {
                emit!(code; add(counter, (design.copies * stride) as i32); cmp(counter, word(Controls::TABLE_END)); jne(top));
            }
            Some(counter) => emit!(code; dec(counter); jnz(top)),
            None => emit!(code; dec(word(Controls::TRIPS_LEFT)); jnz(top)),
        }
        Ok(())
    }

    /// The register that links a call to the last one's `result`, if the target has inputs of that kind and one is free.
    pub fn link_register(&self, result: Register) -> Option<Register> {
        let taken = self.usage.inputs | self.arguments.temporaries() | RegisterSet::of(self.counter());
        match result.is_gpr() {
            true => self.usage.first_input().and((!taken).general().next()),
            // The baseline is then an empty target, which must pass its input on as its result.
            false => (!taken).vectors().next_back().filter(|_| self.usage.inputs.has(result)),
        }
    }

    /// Makes a zero that the CPU cannot know before it knows `result`.
    fn emit_zero_after(&self, code: &mut Emitter, zero: Register, result: Register) -> Result<()> {
        if result.is_gpr() {
            return emit_multiplies(code, zero, result, PADDING_LINKS);
        }
        emit!(code; movups(xmm(zero), ptr(self.controls.0 + 8 * Controls::ZERO)); andpd(xmm(zero), xmm(result)));
        Ok((0..PADDING_LINKS).try_for_each(|_| code.mulpd(xmm(zero), xmm(zero)))?)
    }
}

/// A chain of `links` multiplies from `input` to `result`, which is 0.
pub(super) fn emit_multiplies(code: &mut Emitter, result: Register, input: Register, links: u32) -> Result<()> {
    let [result, input] = [result, input].map(|register| get_gpr32(register.full_register32()).unwrap_or(eax));
    emit!(code; imul_3(result, input, 0));
    Ok((1..links).try_for_each(|_| code.imul_2(result, result))?)
}

pub fn emit_body(code: &mut Emitter, body: &Body) -> Result<()> {
    match body {
        Body::Call(function) => Ok(code.call(*function)?),
        Body::Bytes(bytes) => code.raw(bytes),
        Body::Instructions(instructions) => code.relocated(instructions).map(drop),
        Body::Region { function, .. } => Ok(code.call(function.entry)?),
    }
}

/// Jumps to `function` by a return that is always mispredicted, into a loop that fetches nothing.
pub(super) fn emit_gate(code: &mut Emitter, function: u64) -> Result<u64> {
    let address = code.pad_to(8, 0)?;
    code.raw(&function.to_le_bytes())?;
    let gate = code.here()?;
    let [mut trap, mut leave] = [(); 2].map(|()| code.create_label());
    emit!(code; call(leave));
    code.set_label(&mut trap)?;
    emit!(code; pause(); lfence(); jmp(trap));
    code.set_label(&mut leave)?;
    emit!(code; add(rsp, 8); push(qword_ptr(address)); ret());
    Ok(gate)
}
