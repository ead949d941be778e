//! The entry points: a watched call, and the loop that takes samples between gauges.

use iced_x86::code_asm::*;
use perfql_base::Result;
use perfql_inject::emitter::{Emitter, emit};
use perfql_inject::process::Process;

use super::{CANARY_ADDS, Controls, Design, Driver, Inspection, Method, REFERENCE_LINKS, Stage, Stand, emit_body};
use crate::engine::dataflow::RegisterSet;
use crate::engine::probes::{Probes, emit_timestamp};

impl Stage<'_> {
    pub fn emit_inspection(&self, process: &Process, code: &mut Emitter) -> Result<Inspection> {
        let start = code.here()?;
        self.emit_prologue(process, code, true)?;
        self.arguments.emit_call_inputs(code, RegisterSet::ALL, None)?;
        emit!(code; int3());
        emit_body(code, self.body)?;
        let after = code.here()?;
        emit!(code; int3());
        self.emit_routine(process, code, self.teardown)?;
        emit!(code; int3());
        Ok(Inspection { start, after })
    }

    pub fn emit_driver(
        &self,
        process: &mut Process,
        code: &mut Emitter,
        design: Design,
        probes: &Probes,
    ) -> Result<Driver> {
        let baseline = match design.method {
            Method::BackToBack => Stand::Absent,
            method if method.has_anchor() => Stand::Anchor,
            _ => Stand::Empty,
        };
        let mut region = None;
        let mut windows = Vec::new();
        for stand in [Stand::Empty, baseline, Stand::Target].into_iter().skip(usize::from(!design.with_empty)) {
            let stand_in = self.emit_stand_in(process, code, stand, design, probes, &mut region)?;
            windows.push(self.emit_window(
                process,
                code,
                stand,
                stand_in.as_ref().unwrap_or(self.body),
                design,
                probes,
            )?);
        }
        let gauge = self.emit_gauge(code)?;
        let last = windows.len() - 1;
        let samples = self.emit_sample_loop(code, gauge, &windows)?;
        let target_alone = code.here()?;
        emit!(code; call(windows[last]); int3());
        windows[last] = windows[last - 1];
        Ok(Driver { samples, dry_run: self.emit_sample_loop(code, gauge, &windows)?, target_alone, region })
    }

    fn emit_sample_loop(&self, code: &mut Emitter, gauge: u64, windows: &[u64]) -> Result<u64> {
        let word = |index| self.controls.word(index);
        let sample = code.here()?;
        emit!(code; call(gauge); mov(rax, word(Controls::WINDOWS)); mov(word(Controls::WINDOWS_LEFT), rax));
        let window = code.here()?;
        windows.iter().try_for_each(|routine| code.call(*routine))?;
        emit!(code; dec(word(Controls::WINDOWS_LEFT)); jnz(window); dec(word(Controls::SAMPLES)); jnz(sample); call(gauge); int3());
        Ok(sample)
    }

    /// The chain takes the same cycles whatever else the core does. The canary slows when a sibling thread is busy.
    fn emit_gauge(&self, code: &mut Emitter) -> Result<u64> {
        let start = code.pad_to(64, 0)?;
        emit!(code; mov(r15, self.controls.word(Controls::OUTPUT)));
        let chain: &dyn Fn(&mut Emitter, u32) -> Result<(), IcedError> = &|code, _| code.imul_2(ebx, ebx);
        let canary =
            &|code: &mut Emitter, n: u32| code.add([r8, r9, r10, r11, r12, r13, rsi, rdi][n as usize % 8], rbx);
        for (count, instruction) in [(0, chain), (REFERENCE_LINKS / 64, chain), (CANARY_ADDS / 64, canary)] {
            let stamp = |code: &mut Emitter| {
                emit_timestamp(code, self.controls.0 + 8 * Controls::TIME)?;
                emit!(code; mov(qword_ptr(r15), rax); add(r15, 8));
                Ok::<_, perfql_base::Error>(())
            };
            stamp(code)?;
            emit!(code; mov(ecx, 64));
            code.pad_to(64, 64 - 3)?;
            emit!(code; lfence());
            let top = code.here()?;
            (0..count).try_for_each(|n| instruction(code, n))?;
            if count > 0 {
                emit!(code; dec(ecx); jnz(top));
            }
            stamp(code)?;
        }
        emit!(code; mov(self.controls.word(Controls::OUTPUT), r15); ret());
        Ok(start)
    }
}
