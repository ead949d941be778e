//! Calls that are watched instead of timed: they show how a target behaves, and what it touches.

use iced_x86::Register;
use perfql_base::Result;
use perfql_linux::maps::Mapping;
use perfql_linux::sysfs;
use perfql_linux::tracee::{Activity, Registers, TraceError, Tracee};
use perfql_method::reduce::Counts;

use super::Harness;
use super::changes::resident;
use super::stepping::{Stepper, Trace, general_registers};
use crate::codegen::WatchedCall;
use crate::codegen::dataflow::RegisterSet;
use crate::codegen::state::Footprint;
use crate::ranges::{merged, overlap};

/// At some tens of microseconds a step, these take about a second and a tenth of one.
const COUNTING_STEPS: u64 = 60_000;
const FOOTPRINT_STEPS: u64 = 3000;
/// The most inputs of a pool that are each called to see what they touch or change.
pub(super) const WATCHED_INPUTS: usize = 256;
/// What spare registers hold in a watched call, with their numbers. Zero is too likely to be what a careless target
/// leaves there.
const UNLIKELY_VALUE: u64 = 0x5eed_0000_0000_0000;
const X87_REGISTERS: u32 = 8;

/// What some calls showed.
#[derive(Clone, Copy, Default)]
pub struct Conduct {
    pub clobbered: RegisterSet,
    pub x87_results: u32,
    /// It left the CPU of its own accord.
    pub sleeps: bool,
    pub made_system_call: bool,
    pub started_thread: bool,
}

impl Conduct {
    pub fn add(&mut self, other: Self) {
        self.clobbered |= other.clobbered;
        self.x87_results = other.x87_results;
        self.sleeps |= other.sleeps;
        self.made_system_call |= other.made_system_call;
        self.started_thread |= other.started_thread;
    }
}

impl Harness<'_> {
    fn watched_call(&mut self) -> Result<WatchedCall> {
        if let Some(watched) = self.watched_call {
            return Ok(watched);
        }
        let mut code = self.process.emitter()?;
        let watched = self.generator.emit_watched_call(&self.process, &mut code)?;
        self.process.install(code)?;
        Ok(*self.watched_call.insert(watched))
    }

    /// Runs until the next stop of a watched call, with `name` as what an error blames.
    fn run_routine(&mut self, name: &str) -> Result<Registers> {
        let target = std::mem::replace(&mut self.process.running, name.into());
        let stopped = self.process.resume();
        self.process.running = target;
        stopped
    }

    /// Runs the setup for one input, and stops before the target.
    pub fn begin_call(&mut self, input: usize) -> Result<(WatchedCall, Registers)> {
        let watched = self.watched_call()?;
        self.generator.arguments.select(&self.process, input)?;
        self.process.go_to(watched.start)?;
        Ok((watched, self.run_routine("setup")?))
    }

    /// Runs the target to its end, from wherever it is.
    pub fn finish_target(&mut self, watched: WatchedCall, activity: &mut Activity) -> Result<Registers> {
        match self.process.resume_watching(activity)? {
            after if after.rip == watched.after.0 + 1 => Ok(after),
            elsewhere => Err(self.process.explain(Tracee::stray_trap(&elsewhere))),
        }
    }

    pub fn run_teardown(&mut self) -> Result<()> {
        self.run_routine("teardown").map(drop)
    }

    pub(super) fn voluntary_switches(&self) -> u64 {
        let status = sysfs::text(format!("/proc/{}/status", self.process.tracee.pid())).unwrap_or_default();
        sysfs::field(&status, "voluntary_ctxt_switches").and_then(|count| count.parse().ok()).unwrap_or_default()
    }

    /// Runs the target of a call that `begin_call` has prepared, but not the teardown.
    pub(super) fn watch_target(&mut self, (watched, mut before): (WatchedCall, Registers)) -> Result<Conduct> {
        for register in self.generator.usage.spare.general() {
            *general_registers(&mut before)[register.number()] = UNLIKELY_VALUE | register.number() as u64;
        }
        self.process.set_registers(before)?;
        let (switches, mut activity) = (self.voluntary_switches(), Activity::default());
        let mut after = self.finish_target(watched, &mut activity)?;
        let values = general_registers(&mut before).into_iter().zip(general_registers(&mut after));
        let clobbered = (0u32..).zip(values).filter(|(_, (before, after))| before != after);
        let x87_in_use = (self.process.task.float_registers().map_err(TraceError::from)?.ftw as u8).count_ones();
        Ok(Conduct {
            clobbered: RegisterSet::of(clobbered.map(|(number, _)| Register::RAX + number)),
            // MMX code marks all of them as in use.
            x87_results: x87_in_use % X87_REGISTERS,
            sleeps: self.voluntary_switches() > switches + activity.stops,
            made_system_call: activity.made_system_call,
            started_thread: activity.started_thread,
        })
    }

    pub fn watch_call(&mut self, input: usize) -> Result<Conduct> {
        let begun = self.begin_call(input)?;
        let conduct = self.watch_target(begun)?;
        self.run_teardown()?;
        Ok(conduct)
    }

    /// Single-steps one call. It gives `None` if the budget of steps runs out.
    pub(super) fn trace_call(&mut self, input: usize, budget: &mut u64) -> Result<Option<Trace>> {
        let (watched, _) = self.begin_call(input)?;
        let trace =
            Stepper::new(&mut self.process, self.generator.stack, budget).run(&self.generator.body, watched.after)?;
        if !self.is_whole_program {
            self.finish_target(watched, &mut Activity::default())?;
            self.run_teardown()?;
        }
        Ok(trace)
    }

    /// Each input's counts, and whether they were the same from call to call. `None` if the budget does not cover them.
    pub(super) fn count_by_stepping(&mut self) -> Result<Option<(Vec<Counts>, bool)>> {
        /// Counts that stay the same are taken for steady after this many turns through the pool: the first number if
        /// those took many steps, and otherwise the second. If they vary, there are at most the third.
        const TURNS: [u64; 3] = [2, 4, 64];
        const MANY_STEPS: u64 = 2000;
        let mut budget = COUNTING_STEPS;
        let mut calls: Vec<Vec<Counts>> = vec![Vec::new(); self.recipe.pool.inputs.len()];
        let is_steady =
            |calls: &[Vec<Counts>]| calls.iter().all(|of_input| of_input.iter().all(|call| *call == of_input[0]));
        for turn in 1..=if self.is_whole_program { 1 } else { TURNS[2] } {
            for (input, of_input) in calls.iter_mut().enumerate() {
                of_input.extend(self.trace_call(input, &mut budget)?.map(|trace| trace.counts));
                if of_input.is_empty() {
                    return Ok(None);
                }
            }
            let used = COUNTING_STEPS - budget;
            let is_enough = turn >= if used > MANY_STEPS { TURNS[0] } else { TURNS[1] };
            if used / turn > budget || is_enough && is_steady(&calls) {
                break;
            }
        }
        let added = self.placed.added;
        let mean = |of_input: &Vec<Counts>| {
            let mean = |part: fn(&Counts) -> f64| {
                of_input.iter().map(part).sum::<f64>() / of_input.len() as f64 - part(&added)
            };
            Counts {
                instructions: mean(|call| call.instructions),
                branches: mean(|call| call.branches),
                passes: mean(|call| call.passes),
            }
        };
        Ok(Some((calls.iter().map(mean).collect(), is_steady(&calls))))
    }

    /// The lines that the calls touch, if they are short and touch the same ones again; otherwise all that is resident.
    pub(super) fn footprint(&mut self) -> Result<Footprint> {
        if self.recipe.has_exact_footprint
            && !self.is_whole_program
            && let Some(exact) = self.traced_footprint()?
        {
            return Ok(exact);
        }
        if !self.is_whole_program {
            for input in 0..self.recipe.pool.inputs.len().min(WATCHED_INPUTS) {
                self.watch_call(input)?;
            }
        }
        let own = self.process.module.as_ref().map_or(0..0, |module| module.extent());
        let is_data = |mapping: &Mapping| !mapping.executable && (mapping.writable || overlap(&mapping.range, &own));
        let mut code = resident(&self.process, |mapping| mapping.executable)?;
        code.extend(self.placed.copy.clone());
        Ok(Footprint { data: resident(&self.process, is_data)?, code, is_exact: false })
    }

    fn traced_footprint(&mut self) -> Result<Option<Footprint>> {
        let (mut data, mut code, mut budget) = (Vec::new(), Vec::new(), FOOTPRINT_STEPS);
        for input in 0..self.recipe.pool.inputs.len() {
            // A first call may initialize something.
            self.watch_call(input)?;
            let (Some(first), Some(second)) =
                (self.trace_call(input, &mut budget)?, self.trace_call(input, &mut budget)?)
            else {
                return Ok(None);
            };
            if first.is_partial || second.is_partial || first.data() != second.data() {
                return Ok(None);
            }
            data.extend(first.data());
            code.extend([first.code(), second.code()].concat());
        }
        if self.generator.body.is_inline() {
            code.retain(|range| !self.process.near.contains(&range.start));
        }
        Ok(Some(Footprint { data: merged(data), code: merged(code), is_exact: true }))
    }
}
