//! The one call that a whole program allows.

use perfql_base::Result;
use perfql_inject::rdpmc::NOT_COUNTING;
use perfql_linux::counter::Counter;
use perfql_linux::launch::Exit;
use perfql_linux::tracee::{End, Registers, TraceError, Tracee};
use perfql_linux::tsc;

use super::Rig;
use crate::engine::probes::{COUNTS, Probes, STARTS, STOPS, TICKS, TROUBLE};
use crate::engine::readings::Timing;

impl Rig<'_> {
    /// One pass over the one call of a whole program, and whether it slept. The program then runs to its end.
    pub fn run_program(mut self, pass: usize) -> Result<(Timing, bool)> {
        let mut timing = self.run_driver(pass, 2, |driver| driver.dry_run)?.swap_remove(1);
        let probes = &self.probes[pass];
        let (totals, at_start, words, counters) =
            (probes.totals, probes.at_start, probes.record_words(), probes.group.size);
        let counter =
            (counters > 0).then(|| self.process.tracee.copy_descriptor(probes.group.leader).ok().map(Counter::from));
        let entry = self.with_layout(pass, |_, installed| installed.drivers[pass].target_alone)?;
        let switches = self.voluntary_switches();
        self.process.go_to(entry)?;
        let outcome = self.trial.meter.pmu.resume(&mut self.process);
        let now = tsc::now().unwrap_or(0);
        let sleeps = self.voluntary_switches() > switches + 1;
        let (status, mut record) = match outcome {
            Ok(stopped) => {
                self.check_own_stop(&stopped)?;
                let record = self.read_words(totals, words)?;
                (self.return_from_main()?, record)
            }
            Err(TraceError::Ended(End::Exited { exit: Exit::Code(status), .. })) => {
                (status, self.read_words(totals, words)?)
            }
            Err(error) => return Err(self.process.explain(error)),
        };
        // It called `exit` within the window, which then ends where the kernel stopped it for the tracer.
        if record[STARTS] > record[STOPS] {
            record[STOPS] = record[STARTS];
            record[TICKS] += now.wrapping_sub(self.process.tracee.read_word(at_start)?);
            let counts = counter.flatten().and_then(|counter| counter.read().ok()).unwrap_or_default();
            record[TROUBLE] |= if counters > 0 && counts.len() != counters + 1 { NOT_COUNTING as u64 } else { 0 };
            for (slot, count) in counts.iter().skip(1).take(counters).enumerate() {
                record[COUNTS + slot] +=
                    count.wrapping_sub(self.process.tracee.read_word(Probes::count_at(at_start, slot))?);
            }
        }
        if status != 0 {
            self.trial.job.notice(format!(
                "{} ends with status {status}; stderr => 'inherit' shows what it says",
                self.process.subject
            ));
        }
        self.with_layout(pass, |layout, _| layout.set_target(&mut timing, &[&record]))?;
        Ok((timing, sleeps))
    }

    /// Hands `main`'s result to its real caller, so that the program flushes its output and ends as usual.
    fn return_from_main(&mut self) -> Result<i32> {
        let (initial, rax) = (self.process.initial, self.fixtures.controls.result(&self.process)?);
        let rip = self.process.tracee.read_word(initial.rsp)?;
        self.process.tracee.set_registers(Registers { rip, rsp: initial.rsp + 8, rax, ..initial })?;
        match self.process.tracee.resume() {
            Err(TraceError::Ended(End::Exited { exit: Exit::Code(status), .. })) => Ok(status),
            Err(error) => Err(self.process.explain(error)),
            Ok(stopped) => Err(self.process.explain(Tracee::stray_trap(&stopped))),
        }
    }
}
