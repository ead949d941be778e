//! The routine that times one window, of the target or of what stands in for it.

use iced_x86::Register;
use iced_x86::code_asm::*;
use perfql_base::Result;
use perfql_explore::Routine;
use perfql_inject::emitter::{Emitter, emit};
use perfql_inject::process::Process;
use perfql_linux::topology::Model;

use super::calls::{emit_gate, emit_multiplies};
use super::{ANCHOR_LINKS, Body, Controls, Design, Method, Stage, Stand};
use crate::engine::copy::{Function, TimedRegion};
use crate::engine::probes::{CURSOR, Probes};

impl Stage<'_> {
    /// What to run in place of `self.body`, if anything.
    pub(super) fn emit_stand_in(
        &self,
        process: &mut Process,
        code: &mut Emitter,
        stand: Stand,
        design: Design,
        probes: &Probes,
        region: &mut Option<std::ops::Range<u64>>,
    ) -> Result<Option<Body>> {
        let mut stand_in = Emitter::at(1 << 12)?;
        if stand == Stand::Anchor {
            let free = if self.counter() == Some(Register::RAX) { Register::RCX } else { Register::RAX };
            let [input, result] = match design.method {
                Method::Linked(result) => [self.usage.first_input().unwrap_or(result), result],
                _ => [free, free],
            };
            emit_multiplies(&mut stand_in, result, input, ANCHOR_LINKS)?;
        }
        let is_inline = matches!(self.body, Body::Bytes(_) | Body::Instructions(_));
        let end = stand_in.here()?;
        if !is_inline {
            emit!(stand_in; ret());
        }
        let (start, bytes) = stand_in.finish()?;
        Ok(match self.body {
            Body::Region { function, begins, ends } => {
                let stand_in = Function::of_straight_code(crate::engine::subject::decode(&bytes, start));
                let mut timed =
                    TimedRegion { function, begins, ends, probes, state: design.state, alignment: self.alignment };
                let (own_begins, own_ends) =
                    ([start], [end].into_iter().filter(|end| *end > start).collect::<Vec<_>>());
                if stand != Stand::Target {
                    timed = TimedRegion {
                        function: &stand_in,
                        begins: &own_begins,
                        ends: &own_ends,
                        alignment: Some(64),
                        ..timed
                    };
                }
                let (entry, inside) = timed.emit(process, code)?;
                *region = Some(inside);
                Some(Body::Call(entry))
            }
            _ if stand == Stand::Target => None,
            _ if is_inline => Some(Body::Bytes(bytes)),
            _ => {
                let address = code.pad_to(64, 0)?;
                code.raw(&bytes)?;
                Some(Body::Call(address))
            }
        })
    }

    pub(super) fn emit_window(
        &self,
        process: &Process,
        code: &mut Emitter,
        stand: Stand,
        body: &Body,
        design: Design,
        probes: &Probes,
    ) -> Result<u64> {
        let word = |index| self.controls.word(index);
        let (is_target, is_batch) = (stand == Stand::Target, design.loops || design.copies > 1);
        let gate = match body {
            Body::Call(function) if design.gated && design.method != Method::Region => {
                Some(Body::Call(emit_gate(code, *function)?))
            }
            _ => None,
        };
        let start = code.pad_to(64, 0)?;
        emit!(code; mov(word(Controls::DRIVER_STACK), rsp));
        self.emit_prologue(process, code, is_target)?;
        (0..probes.record_words()).try_for_each(|index| code.mov(probes.total(index), 0))?;
        emit!(code;
            mov(rax, qword_ptr(self.arguments.cursor));
            mov(probes.total(CURSOR), rax);
            imul_3(rcx, word(Controls::TRIPS), (design.copies * self.arguments.stride) as i32);
            add(rax, rcx);
            mov(word(Controls::TABLE_END), rax);
            mov(rax, word(Controls::TRIPS));
            mov(word(Controls::TRIPS_LEFT), rax);
        );
        if design.method != Method::Region {
            design.state.iter().try_for_each(|state| state.emit(code))?;
            probes.emit_start(code)?;
        }
        self.emit_calls(code, (stand != Stand::Absent).then(|| gate.as_ref().unwrap_or(body)), design)?;
        if !is_batch && matches!(body, Body::Call(_)) {
            emit!(code; mov(word(Controls::RESULT), rax));
        }
        if design.method != Method::Region {
            probes.emit_stop(code)?;
        }
        emit!(code; cld(); mov(rsp, self.stack));
        if is_target {
            self.emit_routine(process, code, self.teardown)?;
            emit!(code; mov(rax, word(Controls::TABLE_END)); sub(rax, qword_ptr(self.arguments.cursor)));
            self.arguments.emit_advance(code)?;
        }
        emit!(code; mov(rdi, word(Controls::OUTPUT)));
        for index in 0..probes.record_words() {
            emit!(code; mov(rax, probes.total(index)); stosq());
        }
        emit!(code; mov(word(Controls::OUTPUT), rdi); mov(rsp, word(Controls::DRIVER_STACK)); ret());
        Ok(start)
    }

    /// Puts the stack, the floating-point state, memory and the frame in their starting condition.
    pub(super) fn emit_prologue(&self, process: &Process, code: &mut Emitter, is_target: bool) -> Result<()> {
        emit!(code; mov(rsp, self.stack); cld(); fninit(); ldmxcsr(dword_ptr(self.controls.0 + 8 * Controls::MXCSR)));
        if Model::get().has("avx") {
            emit!(code; vzeroupper());
        }
        if is_target {
            self.restorer.iter().try_for_each(|restorer| restorer.emit(code))?;
        }
        self.arguments.emit_take_record(code)?;
        if is_target {
            self.emit_routine(process, code, self.setup)?;
            if let Some(Routine::Code(_)) = self.setup {
                self.arguments.emit_keep_prepared(code)?;
            }
        }
        Ok(())
    }

    pub(super) fn emit_routine(&self, process: &Process, code: &mut Emitter, routine: Option<&Routine>) -> Result<()> {
        let Some(routine) = routine else { return Ok(()) };
        self.arguments.emit_load_given(code)?;
        match routine {
            Routine::Function(address) => emit!(code; call(process.runtime(*address))),
            Routine::Code(bytes) => code.raw(bytes)?,
        }
        Ok(code.mov(rsp, self.stack)?)
    }
}
