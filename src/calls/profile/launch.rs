//! Starts a command with probes, and stays with it to its end.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use perfql_base::command::Launch;
use perfql_base::{Result, fail};
use perfql_binary::RuntimeAddress;
use perfql_binary::patch::Tracked;
use perfql_inject::{Module, Process};
use perfql_linux::launch::Exit;

use super::install::Plan;
use super::selection::{Selected, drop_repeats};
use super::session::{Gate, Ready, Session};
use crate::patching::{self, Limit};
use crate::ring::Slots;
use crate::supervisor::{self, Event, Supervisor};

/// Asks the loader's resolvers which implementation each indirect function has.
fn resolve_indirect(process: &mut Process, modules: &[Module], selected: &mut [Selected]) -> Result<()> {
    for item in selected.iter_mut().filter(|item| item.is_indirect) {
        if item.module == 0 {
            fail!(
                "{} is an indirect function, which the program has yet to resolve; name its implementations",
                item.name
            );
        }
        let module = &modules[item.module];
        let implementation = RuntimeAddress(process.call(module.runtime(item.address()))?);
        item.tracked = Tracked::Function(module.bias.to_elf(implementation));
    }
    Ok(())
}

impl Session<'_> {
    pub fn launch(&self, text: &str, launch: &Launch, duration: Option<Duration>, ready: Sender<Ready>) -> Result<()> {
        let program = launch.commands(&[text])?.remove(0);
        self.channels.confine(self.job)?;
        let limit = Limit::new(&self.end, launch.timeout);
        let mut process = Process::launch(&program, launch.timeout, &self.end)?;
        let executable = Module::open_executable(&process)?;
        let (modules, mut selected) =
            self.find(executable, |modules| process.load_libraries(modules).map(drop), limit)?;
        resolve_indirect(&mut process, &modules, &mut selected)?;
        drop_repeats(&mut selected);
        let plan = Plan::new(self, &process, modules, &selected, self.design(), limit)?;
        let patches = Arc::clone(&plan.patches);
        for rewrite in &patches.rewrites {
            patching::map_stubs(&process, rewrite)?;
            patching::apply(&process, &rewrite.edits)?;
        }
        let (pid, slots) = (process.tracee.pid(), Arc::new(Slots::share(&process, plan.design.record_words())?));
        let counters = supervisor::equip(&process, pid, slots.get(0), self.channels, self.job)?;

        let (gate, opened) = Gate::closed();
        let (for_reader, reader) = self.hand_over(pid, plan, &slots, gate);
        if ready.send(for_reader).is_err() || opened.recv().is_err() || self.end.is_requested() {
            return Ok(());
        }
        let times_out = launch.timeout.is_some_and(|timeout| duration.is_none_or(|duration| timeout < duration));
        process.tracee.timeout = if times_out { launch.timeout } else { duration };
        let mut supervisor = Supervisor::start(process, counters, slots, self.channels, reader, self.job)?;
        match self.follow(&mut supervisor, &patches)? {
            Event::Finished(Some(exit)) if exit != Exit::Code(0) => {
                self.job.notice(format!("{text} {exit}; the rows hold its calls up to then"))
            }
            Event::Finished(None) if times_out => {
                self.job.notice(format!("{text} was killed at its timeout; the rows hold its calls up to then"))
            }
            _ => {}
        }
        Ok(())
    }
}
