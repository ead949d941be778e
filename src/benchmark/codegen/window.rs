//! The routine that times one window: of the target, or of the work that a baseline has in its place.

use std::ops::Range;

use iced_x86::Register;
use iced_x86::code_asm::*;
use perfql_base::Result;
use perfql_binary::RuntimeAddress;
use perfql_explore::Routine;
use perfql_inject::emitter::{Emitter, emit, word};
use perfql_inject::relocate::Function;
use perfql_inject::{PAGE, Process};
use perfql_linux::topology::Model;
use perfql_method::multiplies::BASELINE_MULTIPLIES;
use perfql_method::{Design, Method};

use super::calls::{emit_hidden_jump, emit_multiplies};
use super::probes::{CURSOR, Probes};
use super::region::TimedRegion;
use super::{Body, CACHE_LINE, Control, Generator, Work, decode};

impl Generator {
    /// What a window must run in place of `self.body`, if anything. For a region, `timed` gets the extent of its copy.
    pub(super) fn emit_substitute(
        &self,
        process: &mut Process,
        code: &mut Emitter,
        work: Work,
        design: Design,
        probes: &Probes,
        timed: &mut Option<Range<u64>>,
    ) -> Result<Option<Body>> {
        // This code refers to nothing, so any address will do.
        let mut known_work = Emitter::at(RuntimeAddress(PAGE))?;
        if work == Work::Chain {
            let free = if self.counter() == Some(Register::RAX) { Register::RCX } else { Register::RAX };
            let [input, result] = match design.method {
                Method::Linked(link) => {
                    [self.usage.first_input().unwrap_or(super::register_of(link)), super::register_of(link)]
                }
                _ => [free, free],
            };
            emit_multiplies(&mut known_work, result, input, BASELINE_MULTIPLIES)?;
        }
        let end = known_work.here()?;
        if !self.body.is_inline() {
            emit!(known_work; ret());
        }
        let (start, bytes) = known_work.finish()?;
        Ok(match &self.body {
            Body::Region { function, begins, ends } => {
                let state = self.state.as_ref();
                let of_target = TimedRegion { function, begins, ends, probes, state, alignment: self.alignment };
                let (entry, extent) = if work == Work::Target {
                    of_target.emit(process, code)?
                } else {
                    // An empty region is ended by the `ret`.
                    let ends: &[u64] = if end > start { &[end.0] } else { &[] };
                    let function = &Function::of_straight_code(decode(&bytes, start.0));
                    TimedRegion { function, begins: &[start.0], ends, alignment: Some(CACHE_LINE), ..of_target }
                        .emit(process, code)?
                };
                *timed = Some(extent);
                Some(Body::Call(entry))
            }
            _ if work == Work::Target => None,
            body if body.is_inline() => Some(Body::Bytes(bytes)),
            _ => {
                let address = code.pad_to(CACHE_LINE, 0)?;
                code.raw(&bytes)?;
                Some(Body::Call(address))
            }
        })
    }

    /// A subroutine that times one window of `body`, and appends its record to the output.
    pub(super) fn emit_window(
        &self,
        process: &Process,
        code: &mut Emitter,
        work: Work,
        body: &Body,
        design: Design,
        probes: &Probes,
    ) -> Result<RuntimeAddress> {
        let control = |control| self.controls.word(control);
        let (is_target, is_single_call) = (work == Work::Target, design.shape.calls() == 1);
        // A region reads the clock by itself.
        let is_timed_here = design.method != Method::Region;
        let hidden = match body {
            Body::Call(function) if self.has_cold_code && is_single_call && is_timed_here => {
                Some(Body::Call(emit_hidden_jump(code, *function)?))
            }
            _ => None,
        };
        let start = code.pad_to(CACHE_LINE, 0)?;
        emit!(code; mov(control(Control::DriverStack), rsp));
        self.emit_prologue(process, code, is_target)?;
        (0..probes.record_words()).try_for_each(|index| code.mov(probes.total(index), 0))?;
        emit!(code;
            mov(rax, word(self.arguments.cursor));
            mov(probes.total(CURSOR), rax);
            imul_3(rcx, control(Control::Trips), (design.shape.copies * self.arguments.stride) as i32);
            add(rax, rcx);
            mov(control(Control::TableEnd), rax);
            mov(rax, control(Control::Trips));
            mov(control(Control::TripsLeft), rax);
        );
        if is_timed_here {
            if let Some(state) = &self.state {
                state.emit(code)?;
            }
            probes.emit_start(code)?;
        }
        self.emit_calls(code, (work != Work::Nothing).then(|| hidden.as_ref().unwrap_or(body)), design)?;
        if is_single_call && matches!(body, Body::Call(_)) {
            emit!(code; mov(control(Control::Result), rax));
        }
        if is_timed_here {
            probes.emit_stop(code)?;
        }
        emit!(code; cld(); mov(rsp, self.stack.0));
        if is_target {
            self.emit_routine(process, code, self.teardown.as_ref())?;
            emit!(code; mov(rax, control(Control::TableEnd)); sub(rax, word(self.arguments.cursor)));
            self.arguments.emit_advance(code)?;
        }
        emit!(code; mov(rdi, control(Control::Output)));
        for index in 0..probes.record_words() {
            emit!(code; mov(rax, probes.total(index)); stosq());
        }
        emit!(code; mov(control(Control::Output), rdi); mov(rsp, control(Control::DriverStack)); ret());
        Ok(start)
    }

    /// Puts the stack, the floating-point state, memory and the inputs in their starting condition.
    pub(super) fn emit_prologue(&self, process: &Process, code: &mut Emitter, is_target: bool) -> Result<()> {
        emit!(code; mov(rsp, self.stack.0); cld(); fninit(); ldmxcsr(dword_ptr(self.controls.address(Control::Mxcsr).0)));
        if Model::get().has("avx") {
            emit!(code; vzeroupper());
        }
        if is_target && let Some(restorer) = &self.restorer {
            restorer.emit(code)?;
        }
        self.arguments.emit_take_record(code)?;
        if is_target {
            self.emit_routine(process, code, self.setup.as_ref())?;
            if let Some(Routine::Code(_)) = self.setup {
                self.arguments.emit_keep_prepared(code)?;
            }
        }
        Ok(())
    }

    /// Runs `setup` or `teardown`, if there is one, with the target's arguments.
    pub(super) fn emit_routine(&self, process: &Process, code: &mut Emitter, routine: Option<&Routine>) -> Result<()> {
        let Some(routine) = routine else { return Ok(()) };
        self.arguments.emit_load_given(code)?;
        match routine {
            Routine::Function(address) => emit!(code; call(process.runtime(*address).0)),
            Routine::Code(bytes) => code.raw(bytes)?,
        }
        Ok(code.mov(rsp, self.stack.0)?)
    }
}
