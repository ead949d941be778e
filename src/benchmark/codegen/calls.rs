//! The inside of a window: the calls, and what keeps them apart.

use iced_x86::Register;
use iced_x86::code_asm::*;
use perfql_base::{Result, fail};
use perfql_binary::RuntimeAddress;
use perfql_inject::emitter::{Emitter, emit, word};
use perfql_method::{Design, Method};

use super::arguments::{gpr, xmm};
use super::dataflow::RegisterSet;
use super::{Body, CACHE_LINE, Control, Generator};

/// The multiplies in a link between two calls. They make it longer than a call and its return, which then hide behind it.
const LINK_MULTIPLIES: u32 = 6;
pub(super) const LFENCE_SIZE: u64 = 3;

impl Generator {
    /// The register that counts trips, or walks the table of inputs.
    pub fn counter(&self) -> Option<Register> {
        (self.usage.spare & !self.arguments.temporaries()).general().next_back()
    }

    /// The inside of a window, from the loading of registers on. Without a body it has not even the loop.
    pub(super) fn emit_calls(&self, code: &mut Emitter, body: Option<&Body>, design: Design) -> Result<()> {
        let control = |control| self.controls.word(control);
        // A single call has taken its input already, before the state was set.
        let stride = if design.shape.calls() > 1 { self.arguments.stride } else { 0 };
        let counter = self.counter().map(gpr);
        self.arguments.emit_call_inputs(code, RegisterSet::ALL, None)?;
        if let Some(counter) = counter {
            emit!(code; mov(counter, if stride > 0 { word(self.arguments.cursor) } else { control(Control::Trips) }));
        }
        let (modulus, remainder) = match self.alignment {
            Some(alignment) if !matches!(body, Some(Body::Call(_))) => (2 * alignment, alignment),
            _ => (CACHE_LINE, 0),
        };
        // The padding is jumped over, and the first copy follows the `lfence`.
        let over = code.open_jump()?;
        let fence = code.pad_to(modulus, remainder + 4 * modulus - LFENCE_SIZE)?;
        code.close_jump(over, fence);
        emit!(code; lfence());
        let Some(body) = body else { return Ok(()) };
        let top = code.here()?.0;
        for copy in 0..design.shape.copies {
            let record = if stride > 0 { counter.map(|counter| counter + copy * stride) } else { None };
            self.emit_before_call(code, design.method, record)?;
            emit_body(code, body)?;
            // A `long double` result would overflow the x87 stack, which is slow.
            (0..self.usage.x87_results).try_for_each(|_| code.ffreep(st0))?;
        }
        match counter {
            _ if design.shape.trips == 1 => {}
            Some(counter) if stride > 0 => {
                let step = (design.shape.copies * stride) as i32;
                emit!(code; add(counter, step); cmp(counter, control(Control::TableEnd)); jne(top));
            }
            Some(counter) => emit!(code; dec(counter); jnz(top)),
            None => emit!(code; dec(control(Control::TripsLeft)); jnz(top)),
        }
        Ok(())
    }

    /// Loads one call's inputs, and keeps it apart from the last call. `record` is where its input is in the table.
    fn emit_before_call(&self, code: &mut Emitter, method: Method, record: Option<AsmMemoryOperand>) -> Result<()> {
        let inputs = self.usage.inputs;
        match method {
            Method::BackToBack if self.usage.runs_on && record.is_none() => {}
            // Only here does no baseline take the inputs' cost off.
            Method::BackToBack => self.arguments.emit_call_inputs_as_compiled(code, inputs, record)?,
            Method::Region => self.arguments.emit_call_inputs(code, inputs, record)?,
            Method::Fenced => {
                self.arguments.emit_call_inputs(code, inputs, record)?;
                emit!(code; lfence());
            }
            Method::Linked(link) => {
                let Some(zero) = self.link_register(super::register_of(link)) else {
                    fail!("no register is free to link the calls")
                };
                self.emit_zero_after(code, zero, super::register_of(link))?;
                self.arguments.emit_call_inputs(code, inputs, record)?;
                if link.is_vector {
                    inputs.vectors().try_for_each(|input| code.orpd(xmm(input), xmm(zero)))?;
                } else {
                    self.usage.general_inputs().try_for_each(|input| code.add(gpr(input), gpr(zero)))?;
                }
            }
        }
        Ok(())
    }

    /// The register that links a call to the last one's `result`, if the target has inputs of that kind and one is free.
    pub fn link_register(&self, result: Register) -> Option<Register> {
        let taken = self.usage.inputs | self.arguments.temporaries() | RegisterSet::of(self.counter());
        if result.is_gpr() {
            self.usage.first_input().and((!taken).general().next())
        } else if self.usage.inputs.has(result) {
            // The baseline is then an empty target, which must pass its input on as its result.
            (!taken).vectors().next_back()
        } else {
            None
        }
    }

    /// Makes a zero that the CPU cannot know before it knows `result`.
    fn emit_zero_after(&self, code: &mut Emitter, zero: Register, result: Register) -> Result<()> {
        if result.is_gpr() {
            return emit_multiplies(code, zero, result, LINK_MULTIPLIES);
        }
        emit!(code; movups(xmm(zero), ptr(self.controls.address(Control::Zero).0)); andpd(xmm(zero), xmm(result)));
        Ok((0..LINK_MULTIPLIES).try_for_each(|_| code.mulpd(xmm(zero), xmm(zero)))?)
    }
}

/// A chain of `count` multiplies from `input` to `result`, which is 0.
pub(super) fn emit_multiplies(code: &mut Emitter, result: Register, input: Register, count: u32) -> Result<()> {
    let [result, input] = [result, input].map(|register| get_gpr32(register.full_register32()).unwrap_or(eax));
    emit!(code; imul_3(result, input, 0));
    Ok((1..count).try_for_each(|_| code.imul_2(result, result))?)
}

pub fn emit_body(code: &mut Emitter, body: &Body) -> Result<()> {
    match body {
        Body::Call(function) => Ok(code.call(function.0)?),
        Body::Bytes(bytes) => code.raw(bytes),
        Body::Instructions(instructions) => code.relocated(instructions).map(drop),
        Body::Region { function, .. } => Ok(code.call(function.entry.0)?),
    }
}

/// Code that jumps to `function` without letting the CPU fetch it early. It does so by a return that is always
/// mispredicted, into a loop that fetches nothing.
pub(super) fn emit_hidden_jump(code: &mut Emitter, function: RuntimeAddress) -> Result<RuntimeAddress> {
    let address = code.pad_to(8, 0)?;
    code.raw(&function.0.to_le_bytes())?;
    let entry = code.here()?;
    let [mut trap, mut leave] = [(); 2].map(|()| code.create_label());
    emit!(code; call(leave));
    code.set_label(&mut trap)?;
    emit!(code; pause(); lfence(); jmp(trap));
    code.set_label(&mut leave)?;
    emit!(code; add(rsp, 8); push(word(address)); ret());
    Ok(entry)
}
