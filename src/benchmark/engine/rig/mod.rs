//! One process with a target, its inputs and a harness in it, ready to give samples.

mod body;
mod program;

use std::ops::Range;

use iced_x86::Register;
use perfql_base::{Result, fail};
use perfql_explore::Routine;
use perfql_inject::process::Process;
use perfql_linux::placement::current_cpu;
use perfql_linux::tracee::{Registers, Tracee};

use self::body::place_body;
use super::arguments::Arguments;
use super::dataflow::{RegisterSet, Snippet, reads_at_entry};
use super::harness::{Body, Controls, Design, Driver, Inspection, Method, Stage, Usage};
use super::pool::Pool;
use super::probes::Probes;
use super::readings::{Layout, Timing};
use super::state::{Restorer, StateCode};
use super::subject::{Form, Subject, decode};
use super::{Trial, placement};
use crate::rows::Shape;

const CALLEE_SAVED: [Register; 6] =
    [Register::RBX, Register::RBP, Register::R12, Register::R13, Register::R14, Register::R15];
/// Between the driver's stack and the target's, for stack arguments and snippets that pop.
const STACK_GAP: u64 = 128 << 10;
const MAX_OUTPUT: usize = 1 << 30;

pub struct Rig<'a> {
    pub trial: &'a Trial<'a>,
    pub pool: &'a Pool,
    pub process: Process,
    pub fixtures: Fixtures<'a>,
    /// The target is `main`, or is in it, so it can be called only once.
    pub is_whole_program: bool,
    /// For a snippet.
    pub snippet: Option<Snippet>,
    /// The `ret` is the harness's, added to a snippet so that it can be called.
    pub has_added_return: bool,
    /// Where the target is, if it is not in its file.
    pub copied_code: Option<Range<u64>>,
    pub inspection: Option<Inspection>,
    state: Option<StateCode>,
    probes: Vec<Probes>,
    /// The hardware group that is on.
    counting: Option<usize>,
    installed: Option<Installed>,
    output: Range<u64>,
}

pub struct Fixtures<'a> {
    subject: &'a Subject,
    pub body: Body,
    pub arguments: Arguments,
    pub usage: Usage,
    pub stack: u64,
    restorer: Option<Restorer>,
    controls: Controls,
    alignment: Option<u64>,
}

impl Fixtures<'_> {
    pub fn stage(&self) -> Stage<'_> {
        Stage {
            body: &self.body,
            arguments: &self.arguments,
            setup: self.subject.setup.as_ref(),
            teardown: self.subject.teardown.as_ref(),
            restorer: self.restorer.as_ref(),
            controls: self.controls,
            stack: self.stack,
            usage: self.usage,
            alignment: self.alignment,
        }
    }
}

/// What to generate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Build {
    pub method: Method,
    pub shape: Shape,
    /// For calibration: the first pass only, with an empty target's window.
    pub is_trial: bool,
}

struct Installed {
    build: Build,
    /// For each pass.
    drivers: Vec<Driver>,
    order: Vec<u32>,
}

impl<'a> Rig<'a> {
    /// `usage` is what a scout found out; the scout itself has none yet.
    pub fn new(
        trial: &'a Trial,
        subject: &'a Subject,
        form: &Form,
        pool: &'a Pool,
        usage: Option<Usage>,
    ) -> Result<Self> {
        let mut rig = Self::start(trial, subject, form, pool, usage)?;
        if trial.request.restore && !rig.is_whole_program {
            rig.fixtures.restorer = Some(rig.restorer()?);
            rig.inspection = None;
        }
        Ok(rig)
    }

    /// It has not called the target yet.
    pub fn start(
        trial: &'a Trial,
        subject: &'a Subject,
        form: &Form,
        pool: &'a Pool,
        usage: Option<Usage>,
    ) -> Result<Self> {
        let state = &trial.setting.state;
        let mut template = trial.template.clone();
        // Otherwise the first call of each library function would also look it up. A whole program really does that.
        if subject.target.name != "main" {
            template.env.push(("LD_BIND_NOW".into(), "1".into()));
        }
        let mut process = Process::start(subject.target.binary(), &template, trial.timeout(), trial.job)?;
        process.subject = format!("'{}'", subject.name);
        placement::apply(state, &mut process)?;

        let snippet = if let Form::Inline(instructions, _) = form { Some(Snippet::of(instructions)) } else { None };
        let has_assembly_setup = matches!(subject.setup, Some(Routine::Code(_)));
        let mut arguments = Arguments::lay_out(&mut process, pool, &snippet.unwrap_or_default(), has_assembly_setup)?;
        let is_called = snippet.is_some_and(|snippet| snippet.returns || state.has_cold_code());
        let free_before = process.emitter()?.here()?;
        let (body, entry) = place_body(&mut process, form, is_called, state.code)?;
        let copied_code = Some(free_before..process.emitter()?.here()?)
            .filter(|_| matches!(body, Body::Call(at) if process.near.contains(&at)));

        let is_whole_program = process.at_main && entry == Some(process.initial.rip);
        if is_whole_program {
            if trial.request.inputs.is_some() || trial.request.data.is_some() && !arguments.given.is_empty() {
                fail!("main takes its arguments from args and env; data can set only its variables and memory");
            }
            for (register, value) in [
                (Register::RDI, process.initial.rdi),
                (Register::RSI, process.initial.rsi),
                (Register::RDX, process.initial.rdx),
            ] {
                arguments.set_register(&process, register, value)?;
            }
        }
        let usage = usage.unwrap_or_else(|| {
            let in_setup = if let Some(Routine::Code(code)) = &subject.setup {
                Snippet::of(&decode(code, 0)).used
            } else {
                RegisterSet::default()
            };
            let (inputs, untouched) = match (snippet, entry) {
                (Some(snippet), _) => (snippet.inputs, !snippet.used & RegisterSet::ALL),
                (_, entry) => (
                    entry.map(|entry| reads_at_entry(&process, entry)).unwrap_or_default(),
                    RegisterSet::of(CALLEE_SAVED),
                ),
            };
            let runs_on = snippet.is_some_and(|snippet| snippet.is_straight) && !is_called;
            Usage {
                inputs: inputs | arguments.given,
                spare: untouched & !arguments.given & !in_setup,
                runs_on,
                x87_results: 0,
            }
        });
        let unset = usage.inputs & RegisterSet::arguments() & !arguments.given & !snippet.unwrap_or_default().pointers;
        if let Some(register) = unset.general().next_back().filter(|_| !has_assembly_setup) {
            let example =
                perfql_code::inputs::ARGUMENT_REGISTERS.into_iter().find(|r| unset.has(*r)).unwrap_or(register);
            let name = format!("{example:?}").to_lowercase();
            process.advice =
                format!(". It reads {name}, which was not given and so is 0; give it with data => {{{name}: ...}}");
        }

        let controls = Controls(process.variable(Controls::SIZE)?);
        // The program's own rounding and flush-to-zero settings, without the flags that it has raised.
        controls.set_mxcsr(&process, process.tracee.float_registers()?.mxcsr & !0x3f)?;
        let stack = (process.initial.rsp - STACK_GAP) & !63;
        let fixtures =
            Fixtures { subject, body, arguments, usage, stack, restorer: None, controls, alignment: state.code };
        Ok(Self {
            trial,
            pool,
            process,
            fixtures,
            is_whole_program,
            snippet,
            has_added_return: is_called && snippet.is_some_and(|snippet| !snippet.returns),
            copied_code,
            inspection: None,
            state: None,
            probes: Vec::new(),
            counting: None,
            installed: None,
            output: 0..0,
        })
    }

    /// Finds what the target touches, if the state needs to know, and says whether tracing found it.
    pub fn prepare_state(&mut self, try_tracing: bool) -> Result<bool> {
        let state = &self.trial.setting.state;
        if !state.wears_off() {
            return Ok(false);
        }
        let (footprint, cpu) = (self.footprint(try_tracing)?, current_cpu().unwrap_or(0));
        self.state = Some(StateCode::prepare(&mut self.process, state, cpu, &footprint, self.fixtures.stack)?);
        Ok(footprint.is_exact)
    }

    pub fn install(&mut self, build: Build) -> Result<()> {
        let Build { method, shape, is_trial } = build;
        let passes = if is_trial { 1 } else { self.trial.meter.passes.len() };
        while self.probes.len() < passes {
            let group = self.trial.meter.pmu.open(&mut self.process, &self.trial.meter.passes[self.probes.len()])?;
            if group.size > 0 && !self.trial.meter.passes[self.probes.len()].on_core {
                self.trial.meter.pmu.switch(&mut self.process, &group, true)?;
            }
            self.probes.push(Probes::new(&mut self.process, group, fastrand::u64(..))?);
        }
        let same_code = |old: &Build| {
            Build { shape, ..*old } == build
                && (old.shape.copies, old.shape.trips > 1) == (shape.copies, shape.trips > 1)
        };
        let drivers = match self.installed.take() {
            Some(installed) if same_code(&installed.build) => installed.drivers,
            _ => {
                let stage = self.fixtures.stage();
                if stage.counter().is_none() && shape.calls() > 1 && self.fixtures.arguments.stride > 0 {
                    fail!("{} leaves no register to walk the inputs with; use operations => 1", self.process.subject);
                }
                let state = self.state.as_ref();
                let gated = self.trial.setting.state.has_cold_code() && shape.calls() == 1;
                let mut code = self.process.emitter()?;
                let start = code.here()?;
                let mut drivers = Vec::new();
                for probes in &self.probes[..passes] {
                    let with_empty = is_trial || probes.group.size > 0;
                    let design =
                        Design { method, copies: shape.copies, loops: shape.trips > 1, state, gated, with_empty };
                    drivers.push(stage.emit_driver(&mut self.process, &mut code, design, probes)?);
                }
                let end = code.here()?;
                self.process.install(code)?;
                let regions: Vec<Range<u64>> = drivers.iter().filter_map(|driver| driver.region.clone()).collect();
                state.iter().try_for_each(|state| state.set_harness(&mut self.process, start..end, &regions))?;
                drivers
            }
        };
        let order = self.pool.order(self.trial.setting.state.branch, shape, self.trial.seed);
        self.fixtures.arguments.write_table(&mut self.process, &order, shape.calls())?;
        self.installed = Some(Installed { build, drivers, order });
        Ok(())
    }

    /// For each of `count` samples, its timing in each pass.
    pub fn sample(&mut self, count: usize) -> Result<Vec<Vec<Timing>>> {
        let passes = self.installed.as_ref().map_or(0, |installed| installed.drivers.len());
        let cursor = self.fixtures.arguments.cursor;
        let first_input = if passes > 1 { Some(self.process.tracee.read(cursor, 8)?) } else { None };
        let mut samples = vec![Vec::new(); count];
        for pass in 0..passes {
            first_input.iter().try_for_each(|first| self.process.tracee.write(cursor, first))?;
            let timings = self.run_driver(pass, count, |driver| driver.samples)?;
            samples.iter_mut().zip(timings).for_each(|(sample, timing)| sample.push(timing));
        }
        Ok(samples)
    }

    fn with_layout<T>(&self, pass: usize, read: impl FnOnce(&Layout, &Installed) -> T) -> Result<T> {
        let Some(installed) = &self.installed else { fail!("no harness is installed") };
        let arguments = &self.fixtures.arguments;
        let input_at = |cursor: u64| {
            let position =
                (cursor.wrapping_sub(arguments.table.start) / arguments.stride.max(1)) as usize % installed.order.len();
            (position, installed.order[position])
        };
        let probes = &self.probes[pass];
        let with_empty = installed.build.is_trial || probes.group.size > 0;
        let windows = installed.build.shape.windows as usize;
        Ok(read(&Layout { record_words: probes.record_words(), windows, with_empty, input_at: &input_at }, installed))
    }

    fn run_driver(&mut self, pass: usize, count: usize, entry: fn(&Driver) -> u64) -> Result<Vec<Timing>> {
        let (words, shape, entry) = self.with_layout(pass, |layout, installed| {
            (layout.words(count), installed.build.shape, entry(&installed.drivers[pass]))
        })?;
        if 8 * words > MAX_OUTPUT {
            fail!("{} timings for each sample are too many; use fewer iterations", shape.windows);
        } else if self.output.end - self.output.start < 8 * words as u64 {
            let size = (16 * words as u64).max(1 << 20);
            self.output = self.process.allocate(size).map(|start| start..start + size)?;
        }
        let meter = self.trial.meter;
        if meter.passes[pass].on_core && self.probes[pass].group.size > 0 && self.counting != Some(pass) {
            if let Some(other) = self.counting.replace(pass) {
                meter.pmu.switch(&mut self.process, &self.probes[other].group, false)?;
            }
            meter.pmu.switch(&mut self.process, &self.probes[pass].group, true)?;
        }
        self.fixtures.controls.set(&self.process, count as u64, shape.windows, shape.trips, self.output.start)?;
        self.process.go_to(entry)?;
        let stopped = meter.pmu.resume(&mut self.process).map_err(|error| self.process.explain(error))?;
        self.check_own_stop(&stopped)?;
        let words = self.read_words(self.output.start, words)?;
        self.with_layout(pass, |layout, _| layout.parse(&words))
    }

    /// The driver stops on its own stack, which is far above the target's.
    fn check_own_stop(&self, stopped: &Registers) -> Result<()> {
        let is_own = self.process.near.contains(&stopped.rip) && stopped.rsp > self.fixtures.stack + STACK_GAP / 2;
        if is_own { Ok(()) } else { Err(self.process.explain(Tracee::stray_trap(stopped))) }
    }

    fn read_words(&self, address: u64, count: usize) -> Result<Vec<u64>> {
        Ok(self
            .process
            .tracee
            .read(address, 8 * count)?
            .as_chunks::<8>()
            .0
            .iter()
            .map(|word| u64::from_le_bytes(*word))
            .collect())
    }
}
