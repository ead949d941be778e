//! The entry points: a watched call, and the loop that takes samples.

use iced_x86::code_asm::*;
use perfql_base::Result;
use perfql_binary::RuntimeAddress;
use perfql_inject::Process;
use perfql_inject::clock::emit_read_cpu_time;
use perfql_inject::emitter::{Emitter, emit};
use perfql_method::multiplies::REFERENCE_MULTIPLIES;
use perfql_method::{Design, Method};

use super::calls::LFENCE_SIZE;
use super::dataflow::RegisterSet;
use super::probes::{Probes, emit_timestamp};
use super::{CACHE_LINE, Control, Driver, Generator, WatchedCall, Work, emit_body};

pub const CANARY_ADDS: u32 = 160 * TRIPS;
/// The reference chain and the canary are loops of this many trips.
const TRIPS: u32 = 64;

/// The record of the clock check that comes before each sample, and after the last. Each span is two words: the
/// time-stamp counter before and after.
pub mod clock_check {
    /// The thread's CPU time, in nanoseconds.
    pub const CPU_TIME: usize = 0;
    pub const EMPTY_SPAN: usize = 1;
    pub const REFERENCE_SPAN: usize = 3;
    pub const CANARY_SPAN: usize = 5;
}
pub const CLOCK_CHECK_WORDS: usize = 7;

impl Generator {
    pub fn emit_watched_call(&self, process: &Process, code: &mut Emitter) -> Result<WatchedCall> {
        let start = code.here()?;
        self.emit_prologue(process, code, true)?;
        self.arguments.emit_call_inputs(code, RegisterSet::ALL, None)?;
        emit!(code; int3());
        emit_body(code, &self.body)?;
        let after = code.here()?;
        emit!(code; int3());
        self.emit_routine(process, code, self.teardown.as_ref())?;
        emit!(code; int3());
        Ok(WatchedCall { start, after })
    }

    /// A sample's windows take turns: an empty target if `with_empty`, the baseline, and the target.
    pub fn emit_driver(
        &self,
        process: &mut Process,
        code: &mut Emitter,
        design: Design,
        probes: &Probes,
        with_empty: bool,
    ) -> Result<Driver> {
        let baseline = match design.method {
            Method::BackToBack => Work::Nothing,
            method if method.has_chain_in_baseline() => Work::Chain,
            _ => Work::Empty,
        };
        let (mut windows, mut region) = (Vec::new(), None);
        for work in [Work::Empty, baseline, Work::Target].into_iter().skip(usize::from(!with_empty)) {
            let substitute = self.emit_substitute(process, code, work, design, probes, &mut region)?;
            windows.push(self.emit_window(
                process,
                code,
                work,
                substitute.as_ref().unwrap_or(&self.body),
                design,
                probes,
            )?);
        }
        let clock_check = self.emit_clock_check(code)?;
        let samples = self.emit_sample_loop(code, clock_check, &windows)?;
        let (target_alone, last) = (code.here()?, windows.len() - 1);
        emit!(code; call(windows[last].0); int3());
        windows[last] = windows[last - 1];
        Ok(Driver { samples, dry_run: self.emit_sample_loop(code, clock_check, &windows)?, target_alone, region })
    }

    fn emit_sample_loop(
        &self,
        code: &mut Emitter,
        clock_check: RuntimeAddress,
        windows: &[RuntimeAddress],
    ) -> Result<RuntimeAddress> {
        let word = |control| self.controls.word(control);
        let sample = code.here()?;
        emit!(code; call(clock_check.0); mov(rax, word(Control::Windows)); mov(word(Control::WindowsLeft), rax));
        let window = code.here()?;
        windows.iter().try_for_each(|routine| code.call(routine.0))?;
        emit!(code;
            dec(word(Control::WindowsLeft));
            jnz(window.0);
            dec(word(Control::Samples));
            jnz(sample.0);
            call(clock_check.0);
            int3();
        );
        Ok(sample)
    }

    /// Reads the CPU time, and then times nothing, the reference chain and the canary. The chain takes the same cycles
    /// whatever else the core does. The canary slows when a sibling thread is busy.
    fn emit_clock_check(&self, code: &mut Emitter) -> Result<RuntimeAddress> {
        let (start, scratch) = (code.pad_to(CACHE_LINE, 0)?, self.controls.address(Control::Scratch));
        // `r15` points at the next word of the record.
        let append = |code: &mut Emitter| -> Result<()> {
            emit!(code; mov(qword_ptr(r15), rax); add(r15, 8));
            Ok(())
        };
        emit!(code; mov(r15, self.controls.word(Control::Output)); mov(rsi, scratch.0));
        emit_read_cpu_time(code, false)?;
        append(code)?;
        let multiply: &dyn Fn(&mut Emitter, u32) -> Result<(), IcedError> = &|code, _| code.imul_2(ebx, ebx);
        let add = &|code: &mut Emitter, n: u32| code.add([r8, r9, r10, r11, r12, r13, rsi, rdi][n as usize % 8], rbx);
        for (count, instruction) in
            [(0, multiply), (REFERENCE_MULTIPLIES / TRIPS, multiply), (CANARY_ADDS / TRIPS, add)]
        {
            emit_timestamp(code, scratch)?;
            append(code)?;
            emit!(code; mov(ecx, TRIPS));
            code.pad_to(CACHE_LINE, CACHE_LINE - LFENCE_SIZE)?;
            emit!(code; lfence());
            let top = code.here()?;
            (0..count).try_for_each(|n| instruction(code, n))?;
            if count > 0 {
                emit!(code; dec(ecx); jnz(top.0));
            }
            emit_timestamp(code, scratch)?;
            append(code)?;
        }
        emit!(code; mov(self.controls.word(Control::Output), r15); ret());
        Ok(start)
    }
}
