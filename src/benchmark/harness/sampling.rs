//! Installs the drivers for a design, runs them, and reads their records.

use perfql_base::{Result, fail};
use perfql_binary::RuntimeAddress;
use perfql_inject::PAGE;
use perfql_linux::placement::current_cpu;
use perfql_linux::tracee::{Registers, Tracee};
use perfql_method::Shape;
use perfql_method::timing::Timing;
use perfql_method::{Design, Sampler};

use super::Harness;
use super::records::Layout;
use crate::codegen::Driver;
use crate::codegen::probes::{CpuClock, Probes};
use crate::codegen::state::StateCode;
use crate::placement;

/// The most bytes of records that one request for samples may give, and the least room that is made for them.
const MAX_OUTPUT: u64 = 1 << 30;
const MIN_OUTPUT: u64 = 1 << 20;

pub(super) struct Installed {
    design: Design,
    /// For each pass.
    pub drivers: Vec<Driver>,
    /// The inputs, in the order in which the calls get them.
    order: Vec<u32>,
}

/// Whether two designs need the same code. The numbers of trips and windows are only variables of it.
fn has_same_code(one: Design, other: Design) -> bool {
    let code = |design: Design| {
        (design.method, design.is_trial, design.reads_cpu_time, design.shape.copies, design.shape.trips > 1)
    };
    code(one) == code(other)
}

impl Sampler for Harness<'_> {
    fn configure(&mut self, design: Design) -> Result<()> {
        let drivers = match self.installed.take() {
            Some(installed) if has_same_code(installed.design, design) => installed.drivers,
            _ => self.install_drivers(design)?,
        };
        let order = self.recipe.pool.order(self.experiment.setting.state.branch, design.shape, self.experiment.seed);
        self.generator.arguments.write_table(&self.process, &order, design.shape.calls())?;
        self.installed = Some(Installed { design, drivers, order });
        Ok(())
    }

    fn sample(&mut self, count: usize) -> Result<Vec<Vec<Timing>>> {
        let Installed { design: Design { shape, .. }, ref drivers, .. } = *self.installed()?;
        let entries: Vec<RuntimeAddress> = drivers.iter().map(|driver| driver.samples).collect();
        let cursor = self.generator.arguments.cursor;
        // Every pass gets the same inputs.
        let first_input = if entries.len() > 1 { Some(self.process.read_word(cursor)?) } else { None };
        let mut samples = vec![Vec::new(); count];
        for (pass, entry) in entries.into_iter().enumerate() {
            if let Some(first_input) = first_input {
                self.process.write_words(cursor, &[first_input])?;
            }
            let timings = self.run_driver(pass, entry, count, shape)?;
            samples.iter_mut().zip(timings).for_each(|(sample, timing)| sample.push(timing));
        }
        Ok(samples)
    }

    fn canary(&mut self) -> Result<f64> {
        let Installed { design, ref drivers, .. } = *self.installed()?;
        let shortest = Shape { trips: 1, windows: 1, ..design.shape };
        Ok(self.run_driver(0, drivers[0].dry_run, 1, shortest)?[0].canary)
    }

    fn move_to(&mut self, cpu: usize) -> Result<()> {
        if self.recipe.uses_threads { Ok(()) } else { placement::pin(self.process.tracee.pid(), cpu) }
    }
}

impl Harness<'_> {
    /// Generates the code for `config`'s state of the caches, if it needs any. To do so it calls the target, to find
    /// what that touches.
    pub fn prepare_state(&mut self) -> Result<()> {
        let setting = self.experiment.setting;
        if setting.wears_off() {
            let footprint = self.footprint()?;
            self.recipe.has_exact_footprint = footprint.is_exact;
            let cpu = current_cpu().unwrap_or(self.experiment.counters.cpus[0]);
            self.generator.state =
                Some(StateCode::prepare(&mut self.process, setting, cpu, &footprint, self.generator.stack)?);
        }
        Ok(())
    }

    pub(super) fn installed(&self) -> Result<&Installed> {
        let Some(installed) = &self.installed else { fail!("no harness is installed") };
        Ok(installed)
    }

    fn install_drivers(&mut self, design: Design) -> Result<Vec<Driver>> {
        let counters = self.experiment.counters;
        let passes = if design.is_trial { 1 } else { counters.passes.len() };
        for pass in counters.passes.iter().take(passes).skip(self.probes.len()) {
            let group = counters.pmu.open(&mut self.process, pass, self.recipe.uses_threads)?;
            // Those of the hardware are switched on only for their own pass.
            if group.size > 0 && !pass.on_core {
                counters.pmu.switch(&mut self.process, &group, true)?;
            }
            self.probes.push(Probes::new(&mut self.process, group, fastrand::u64(..))?);
        }
        if self.generator.counter().is_none() && design.shape.calls() > 1 && self.generator.arguments.stride > 0 {
            fail!("{} leaves no register to walk the inputs with; use operations => 1", self.process.running);
        }
        let mut code = self.process.emitter()?;
        let (start, mut drivers) = (code.here()?, Vec::new());
        for probes in &mut self.probes[..passes] {
            probes.cpu_clock = match (self.recipe.uses_threads, design.reads_cpu_time) {
                (true, _) => CpuClock::Process,
                (false, true) => CpuClock::Thread,
                (false, false) => CpuClock::None,
            };
            let with_empty = design.is_trial || probes.group.size > 0;
            drivers.push(self.generator.emit_driver(&mut self.process, &mut code, design, probes, with_empty)?);
        }
        let end = code.here()?;
        self.process.install(code)?;
        if let Some(state) = &self.generator.state {
            let regions: Vec<_> = drivers.iter().filter_map(|driver| driver.region.clone()).collect();
            state.set_harness(&mut self.process, start.0..end.0, &regions)?;
        }
        Ok(drivers)
    }

    pub(super) fn layout(&self, pass: usize, shape: Shape, has_blocked: bool) -> Result<Layout<'_>> {
        let (installed, probes, arguments) = (self.installed()?, &self.probes[pass], &self.generator.arguments);
        Ok(Layout {
            design: Design { shape, ..installed.design },
            record_words: probes.record_words(),
            with_empty: installed.design.is_trial || probes.group.size > 0,
            cpu_clock: probes.cpu_clock,
            has_blocked,
            ticks_per_nanosecond: self.experiment.ticks_per_nanosecond,
            table: arguments.table.start,
            stride: arguments.stride,
            order: &installed.order,
        })
    }

    /// Takes `count` samples of one pass, with the driver at `entry`.
    pub(super) fn run_driver(
        &mut self,
        pass: usize,
        entry: RuntimeAddress,
        count: usize,
        shape: Shape,
    ) -> Result<Vec<Timing>> {
        let words = self.layout(pass, shape, false)?.words(count);
        let output = self.room_for_output(8 * words as u64, shape)?;
        self.switch_to(pass)?;
        self.generator.controls.set(&self.process, count as u64, shape, output)?;
        self.process.go_to(entry)?;
        // A target with state may block now and then, though it did not while it was watched.
        let switches_before = self.recipe.keeps_state.then(|| self.voluntary_switches());
        let stopped =
            self.experiment.counters.pmu.resume(&mut self.process).map_err(|error| self.process.explain(error))?;
        self.check_own_stop(&stopped)?;
        // Stopping for the tracer is one switch.
        let has_blocked =
            self.recipe.sleeps || switches_before.is_some_and(|before| self.voluntary_switches() > before + 1);
        Ok(self.layout(pass, shape, has_blocked)?.parse(&self.process.read_words(output, words)?))
    }

    fn room_for_output(&mut self, size: u64, shape: Shape) -> Result<RuntimeAddress> {
        if size > MAX_OUTPUT {
            fail!("{} timings for each sample are too many; use fewer iterations or operations", shape.windows);
        } else if self.output.end - self.output.start < size {
            let size = (2 * size).max(MIN_OUTPUT);
            self.output = self.process.allocate(size).map(|start| start.0..start.0 + size)?;
        }
        Ok(RuntimeAddress(self.output.start))
    }

    /// Gives the hardware's counters to a pass that needs them.
    fn switch_to(&mut self, pass: usize) -> Result<()> {
        let counters = self.experiment.counters;
        if counters.passes[pass].on_core && self.probes[pass].group.size > 0 && self.counting != Some(pass) {
            if let Some(other) = self.counting.replace(pass) {
                counters.pmu.switch(&mut self.process, &self.probes[other].group, false)?;
            }
            counters.pmu.switch(&mut self.process, &self.probes[pass].group, true)?;
        }
        Ok(())
    }

    /// A driver stops in its own code, and on its own stack. Any other `int3` is the target's.
    pub(super) fn check_own_stop(&mut self, stopped: &Registers) -> Result<()> {
        let is_on_own_stack = stopped.rsp.abs_diff(self.process.initial.rsp) < 2 * PAGE;
        if self.process.near.contains(&stopped.rip) && is_on_own_stack {
            return Ok(());
        }
        Err(self.process.explain(Tracee::stray_trap(stopped)))
    }
}
