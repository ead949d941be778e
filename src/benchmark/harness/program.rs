//! `main` as a target. It can be called only once, so each timing of it takes a process.

use perfql_base::Result;
use perfql_binary::RuntimeAddress;
use perfql_inject::rdpmc::NOT_COUNTING;
use perfql_linux::counter::Counter;
use perfql_linux::launch::Exit;
use perfql_linux::tracee::{Activity, End, Registers, TraceError, Tracee, copy_descriptor, cpu_time};
use perfql_linux::tsc;
use perfql_method::Shape;
use perfql_method::timing::Timing;
use perfql_method::{Design, Sampler};

use super::{Harness, Recipe};
use crate::codegen::probes::{COUNTS, CPU_TIME, STARTS, STOPS, TICKS, TROUBLE};
use crate::measure::Experiment;

/// A sampler that starts the program anew for each pass of each sample.
pub struct WholeProgram<'a> {
    pub experiment: &'a Experiment<'a>,
    pub recipe: &'a Recipe<'a>,
    pub design: Design,
}

/// One run of the program.
pub struct Run {
    pub timing: Timing,
    pub has_blocked: bool,
    /// Only if it was watched for them.
    pub started_thread: bool,
}

impl WholeProgram<'_> {
    pub fn run(&self, pass: usize, is_watched: bool) -> Result<Run> {
        let mut harness = Harness::start(self.experiment, self.recipe, 0)?;
        harness.prepare_state()?;
        harness.configure(self.design)?;
        harness.run_program(pass, is_watched)
    }
}

impl Sampler for WholeProgram<'_> {
    fn configure(&mut self, design: Design) -> Result<()> {
        self.design = design;
        Ok(())
    }

    fn sample(&mut self, count: usize) -> Result<Vec<Vec<Timing>>> {
        let passes =
            || (0..self.experiment.counters.passes.len()).map(|pass| Ok(self.run(pass, false)?.timing)).collect();
        (0..count).map(|_| passes()).collect()
    }

    fn canary(&mut self) -> Result<f64> {
        let mut harness = Harness::start(self.experiment, self.recipe, 0)?;
        harness.configure(self.design)?;
        harness.canary()
    }

    /// Its next process starts on the measuring thread's CPU anyway.
    fn move_to(&mut self, _: usize) -> Result<()> {
        Ok(())
    }
}

impl Harness<'_> {
    /// Times the one call, and lets the program run to its end.
    fn run_program(mut self, pass: usize, is_watched: bool) -> Result<Run> {
        let driver = &self.installed()?.drivers[pass];
        let (dry_run, target_alone) = (driver.dry_run, driver.target_alone);
        // The clock checks and the baseline cannot follow the call, so they come from a dry run before it.
        let mut timing = self.run_driver(pass, dry_run, 2, Shape::ONE_CALL)?.swap_remove(1);
        let (pid, probes) = (self.process.tracee.pid(), &self.probes[pass]);
        let (totals, words) = (probes.totals, probes.record_words());
        let group = if probes.group.size > 0 {
            copy_descriptor(pid, probes.group.leader).ok().map(Counter::from)
        } else {
            None
        };

        let (switches, mut activity) = (self.voluntary_switches(), Activity::default());
        self.process.go_to(target_alone)?;
        let outcome = if is_watched {
            self.process.tracee.resume_watching(&mut activity)
        } else {
            self.experiment.counters.pmu.resume(&mut self.process)
        };
        let (ticks_at_end, cpu_time_at_end) = (tsc::now(), cpu_time(pid));
        let has_blocked = self.voluntary_switches() > switches + activity.stops.max(1);
        let (status, record) = match outcome {
            Ok(stopped) => {
                self.check_own_stop(&stopped)?;
                let record = self.process.read_words(totals, words)?;
                (self.return_from_main()?, record)
            }
            Err(TraceError::Ended(End::Exited { exit: Exit::Code(status), .. })) => {
                let mut record = self.process.read_words(totals, words)?;
                // If it called `exit` within the window, that ends where the kernel stopped it for the tracer.
                if record[STARTS] > record[STOPS] {
                    let since_start = |now: Option<u64>, start| match now {
                        Some(now) => self.process.read_word(start).map(|start| now.wrapping_sub(start)),
                        None => Err(perfql_base::failure!("cannot read the clocks of the program")),
                    };
                    let at_start = self.probes[pass].at_start;
                    record[STOPS] = record[STARTS];
                    record[TICKS] += since_start(ticks_at_end, at_start.ticks())?;
                    record[CPU_TIME] +=
                        since_start(cpu_time_at_end.map(|time| time.as_nanos() as u64), at_start.cpu_time())?;
                    // The first word is the number of counters.
                    let counts = group.and_then(|group| group.read().ok()).unwrap_or_default();
                    if words > COUNTS && counts.len() != words - COUNTS + 1 {
                        record[TROUBLE] |= NOT_COUNTING as u64;
                    }
                    for (slot, count) in counts.into_iter().skip(1).take(words - COUNTS).enumerate() {
                        record[COUNTS + slot] += since_start(Some(count), at_start.count(slot))?;
                    }
                }
                (status, record)
            }
            Err(error) => return Err(self.process.explain(error)),
        };
        if status != 0 {
            let name = &self.process.running;
            self.experiment
                .job
                .notice(format!("{name} ends with status {status}; stderr => 'inherit' shows what it says"));
        }
        self.layout(pass, Shape::ONE_CALL, has_blocked)?.set_target(&mut timing, &[&record], 0.0);
        Ok(Run { timing, has_blocked, started_thread: activity.started_thread })
    }

    /// Hands `main`'s result to its real caller, so that the program flushes its output and ends as usual.
    fn return_from_main(&mut self) -> Result<i32> {
        let (initial, rax) = (self.process.initial, self.generator.controls.result(&self.process)?);
        let rip = self.process.read_word(RuntimeAddress(initial.rsp))?;
        self.process.set_registers(Registers { rip, rsp: initial.rsp + 8, rax, ..initial })?;
        match self.process.tracee.resume() {
            Err(TraceError::Ended(End::Exited { exit: Exit::Code(status), .. })) => Ok(status),
            Err(error) => Err(self.process.explain(error)),
            Ok(stopped) => Err(self.process.explain(Tracee::stray_trap(&stopped))),
        }
    }
}
