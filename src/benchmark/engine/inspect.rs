//! Calls that are watched instead of timed: they show how a target behaves, what it touches and what it changes.

use std::ops::Range;

use iced_x86::Register;
use perfql_base::Result;
use perfql_linux::sysfs;
use perfql_linux::tracee::{Registers, Tracee};

use super::dataflow::RegisterSet;
use super::harness::{Body, Inspection};
use super::memory::{self, Snapshot, merged};
use super::rig::Rig;
use super::state::{Footprint, Restorer};
use super::stepping::{Counts, Stepper, Trace, general_registers};

/// At some tens of microseconds a step, these take about a second and a tenth of one.
const COUNTING_STEPS: u64 = 60_000;
const FOOTPRINT_STEPS: u64 = 3000;
/// The most inputs that are each watched for what they change.
const WATCHED_INPUTS: usize = 256;

/// What a call showed.
#[derive(Clone, Copy, Default)]
pub struct Conduct {
    pub clobbered: RegisterSet,
    pub x87_results: u32,
    /// It left the CPU of its own accord.
    pub sleeps: bool,
}

impl Rig<'_> {
    fn inspection(&mut self) -> Result<Inspection> {
        if let Some(inspection) = self.inspection {
            return Ok(inspection);
        }
        let mut code = self.process.emitter()?;
        let inspection = self.fixtures.stage().emit_inspection(&self.process, &mut code)?;
        self.process.install(code)?;
        Ok(*self.inspection.insert(inspection))
    }

    /// Runs the setup for one input, and stops before the target.
    fn begin_call(&mut self, input: usize) -> Result<(Inspection, Registers)> {
        let inspection = self.inspection()?;
        self.fixtures.arguments.select(&self.process, input)?;
        self.process.go_to(inspection.start)?;
        let target = std::mem::replace(&mut self.process.subject, "setup".into());
        let before = self.process.resume();
        self.process.subject = target;
        Ok((inspection, before?))
    }

    fn finish_target(&mut self, inspection: Inspection) -> Result<Registers> {
        match self.process.resume()? {
            after if after.rip == inspection.after + 1 => Ok(after),
            elsewhere => Err(self.process.explain(Tracee::stray_trap(&elsewhere))),
        }
    }

    fn run_teardown(&mut self) -> Result<()> {
        let target = std::mem::replace(&mut self.process.subject, "teardown".into());
        let result = self.process.resume();
        self.process.subject = target;
        result.map(drop)
    }

    pub fn voluntary_switches(&self) -> u64 {
        let status = sysfs::text(format!("/proc/{}/status", self.process.tracee.pid())).unwrap_or_default();
        sysfs::field(&status, "voluntary_ctxt_switches").and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    pub fn watch_call(&mut self, input: usize) -> Result<Conduct> {
        let (inspection, mut before) = self.begin_call(input)?;
        // Zero is too likely to be what a careless target leaves there.
        for register in self.fixtures.usage.spare.general() {
            *general_registers(&mut before)[register.number()] = 0x5eed_0000_0000_0000 | register.number() as u64;
        }
        self.process.tracee.set_registers(before)?;
        let switches = self.voluntary_switches();
        let mut after = self.finish_target(inspection)?;
        // Stopping for the tracer is one switch.
        let sleeps = self.voluntary_switches() > switches + 1;
        let x87_results = (self.process.tracee.float_registers()?.ftw as u8).count_ones();
        self.run_teardown()?;
        let values = general_registers(&mut before).into_iter().zip(general_registers(&mut after));
        let clobbered =
            (0..16u32).zip(values).filter(|(_, (before, after))| before != after).map(|(n, _)| Register::RAX + n);
        // MMX code marks all eight as in use.
        Ok(Conduct { clobbered: RegisterSet::of(clobbered), x87_results: x87_results % 8, sleeps })
    }

    fn trace_call(&mut self, input: usize, budget: &mut u64) -> Result<Option<Trace>> {
        let (inspection, _) = self.begin_call(input)?;
        let trace =
            Stepper::new(&mut self.process, self.fixtures.stack, budget).run(&self.fixtures.body, inspection.after)?;
        if !self.is_whole_program {
            self.finish_target(inspection)?;
            self.run_teardown()?;
        }
        Ok(trace)
    }

    /// Each input's counts, and whether they were the same from call to call. `None` if the budget does not cover them.
    pub fn count_by_stepping(&mut self) -> Result<Option<(Vec<Counts>, bool)>> {
        const CALLS_IF_UNSTEADY: usize = 64;
        let mut budget = COUNTING_STEPS;
        let mut calls: Vec<Vec<Counts>> = vec![Vec::new(); self.pool.inputs.len()];
        let is_steady =
            |calls: &[Vec<Counts>]| calls.iter().all(|of_input| of_input.iter().all(|call| *call == of_input[0]));
        for round in 0..if self.is_whole_program { 1 } else { CALLS_IF_UNSTEADY } {
            let used = COUNTING_STEPS - budget;
            if round > 0 && used / round as u64 > budget
                || (round >= 4 || used > 2000) && round >= 2 && is_steady(&calls)
            {
                break;
            }
            for (input, of_input) in calls.iter_mut().enumerate() {
                of_input.extend(self.trace_call(input, &mut budget)?.map(|trace| trace.counts));
                if of_input.is_empty() {
                    return Ok(None);
                }
            }
        }
        let mean = |of_input: &Vec<Counts>| {
            let mean = |part: fn(&Counts) -> f64| of_input.iter().map(part).sum::<f64>() / of_input.len() as f64;
            Counts {
                instructions: mean(|c| c.instructions),
                branches: mean(|c| c.branches),
                passes: mean(|c| c.passes),
            }
        };
        Ok(Some((calls.iter().map(mean).collect(), is_steady(&calls))))
    }

    /// The lines that the calls touch, if they are short and touch the same ones again; otherwise all that is resident.
    pub fn footprint(&mut self, try_tracing: bool) -> Result<Footprint> {
        let mut exact = Footprint { is_exact: try_tracing && !self.is_whole_program, ..Footprint::default() };
        let mut budget = FOOTPRINT_STEPS;
        for input in 0..self.pool.inputs.len() {
            if !exact.is_exact {
                break;
            }
            self.watch_call(input)?;
            let mut trace = || self.trace_call(input, &mut budget).map(|trace| trace.filter(|trace| !trace.is_partial));
            match (trace()?, trace()?) {
                (Some(first), Some(second)) if first.data() == second.data() => {
                    exact.data.extend(first.data());
                    exact.code.extend([first.code(), second.code()].concat());
                }
                _ => exact.is_exact = false,
            }
        }
        if let Body::Bytes(_) | Body::Instructions(_) = self.fixtures.body {
            exact.code.retain(|range| !self.process.near.contains(&range.start));
        }
        if exact.is_exact {
            return Ok(Footprint { data: merged(exact.data), code: merged(exact.code), is_exact: true });
        }
        if !self.is_whole_program {
            (0..self.pool.inputs.len().min(WATCHED_INPUTS)).try_for_each(|input| self.watch_call(input).map(drop))?;
        }
        let data = memory::resident(&self.process, |mapping| {
            !mapping.executable && (mapping.writable || self.is_own(mapping))
        })?;
        let mut code = memory::resident(&self.process, |mapping| mapping.executable)?;
        code.extend(self.copied_code.clone());
        Ok(Footprint { data, code, is_exact: false })
    }

    fn is_own(&self, mapping: &perfql_linux::maps::Mapping) -> bool {
        self.own_segments().iter().any(|segment| segment.start < mapping.range.end && mapping.range.start < segment.end)
    }

    fn own_segments(&self) -> Vec<Range<u64>> {
        let segments = self.process.binary.iter().flat_map(|binary| &binary.elf.segments);
        segments
            .map(|segment| self.process.runtime(segment.address)..self.process.runtime(segment.address) + segment.size)
            .collect()
    }

    /// Finds what the calls change, by comparing all writable memory with how it was before the first.
    pub fn restorer(&mut self) -> Result<Restorer> {
        let snapshot = Snapshot::of_writable(&self.process)?;
        let extents = |rig: &Self| {
            Ok::<_, perfql_base::Error>(
                rig.process
                    .mappings()?
                    .into_iter()
                    .filter(|m| m.name != "[stack]")
                    .map(|m| m.range)
                    .collect::<Vec<_>>(),
            )
        };
        let mapped_before = extents(self)?;
        let mut changed = Vec::new();
        for input in 0..self.pool.inputs.len().min(WATCHED_INPUTS) {
            self.watch_call(input)?;
            let mut changes = snapshot.changes(&self.process);
            // The kernel keeps its side of a heap that has grown, so the allocator must keep its side too.
            if extents(self)? != mapped_before {
                let has_own_libc = self.process.binary.as_ref().is_none_or(|binary| {
                    binary.elf.interpreter.is_none() && binary.elf.kind == perfql_binary::FileKind::Executable
                });
                let allowed = [
                    self.fixtures.arguments.memory.clone(),
                    if has_own_libc { Vec::new() } else { self.own_segments() },
                ]
                .concat();
                changes = memory::overlaps(&changes, &allowed);
                self.trial
                    .job
                    .notice("the target grows its heap, so restore puts back only its inputs and its file's variables");
            }
            snapshot
                .pieces(&changes)
                .iter()
                .try_for_each(|(address, bytes)| self.process.tracee.write(*address, bytes))?;
            changed.extend(changes);
        }
        if self.pool.inputs.len() > WATCHED_INPUTS {
            changed.extend(self.fixtures.arguments.memory.iter().cloned());
        }
        Restorer::new(&mut self.process, &snapshot.pieces(&merged(changed)))
    }
}
