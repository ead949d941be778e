//! `profile`: every call of a running program's functions.

mod call_stack;
mod install;
mod reader;
mod recorder;
mod rows;
mod selection;

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use perfql_base::command::Launch;
use perfql_base::event_set::EventSet;
use perfql_base::{Cancel, Job, Measurement, Output, Result};
use perfql_inject::Process;
use perfql_linux::events::{Catalog, Event};
use perfql_linux::launch::{Exit, Program};
use perfql_linux::tracee::{Registers, Task};
use perfql_linux::tsc;

use self::install::Patched;
use self::recorder::{HELD, LIMIT};
use crate::channels::{Channels, Fallback};
use crate::drain::KillOnDrop;
use crate::ring::Slots;
use crate::supervisor::{self, Supervisor, ToReader};

/// How often the wait for the program's start looks for a cancellation.
const CANCEL_PERIOD: Duration = Duration::from_millis(100);
/// How many names a notice lists.
const NAMES_SHOWN: usize = 20;

pub struct Profile {
    command: String,
    launch: Launch,
    functions: Option<Vec<String>>,
    events: EventSet,
    summary: bool,
}

impl Profile {
    pub fn new(
        command: String,
        launch: Launch,
        functions: Option<Vec<String>>,
        events: Option<Vec<String>>,
        summary: bool,
    ) -> Result<Self> {
        let catalog = Catalog::system();
        let usual = || {
            ["duration_time"].into_iter().chain(catalog.has_core_pmu().then_some("cycles")).map(String::from).collect()
        };
        let events = EventSet::resolve(&catalog, &events.unwrap_or_else(usual))?;
        Ok(Self { command, launch, functions, events, summary })
    }
}

/// What the reader needs before the first record.
struct Ready {
    slots: Arc<Slots>,
    patched: Patched,
    /// What a probe adds to each channel.
    probe_cost: Vec<f64>,
    /// The time-stamp counter when the program was let run.
    launched_at: u64,
}

/// A list of names for a notice, cut short if it is long.
fn some_of(names: &[&str]) -> String {
    if names.len() <= NAMES_SHOWN {
        return names.join(", ");
    }
    format!("{}, and {} more", names[..NAMES_SHOWN].join(", "), names.len() - NAMES_SHOWN)
}

impl Measurement for Profile {
    fn schema(&self) -> SchemaRef {
        rows::schema(&self.events, self.summary)
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        let program = self.launch.commands(&[&self.command])?.remove(0);
        let channels = Channels::choose(&self.events, Fallback::None, Event::probe, job)?;
        let ((to_reader, to_supervisor), (ready_in, ready_out)) = (supervisor::connect(), channel());
        let kill = Cancel::default();
        let exit = std::thread::scope(|scope| {
            let supervisor = scope.spawn(|| self.supervise(&program, &channels, (ready_in, to_reader), &kill, job));
            let read = || {
                let _kill = KillOnDrop(&kill);
                loop {
                    job.check_cancelled()?;
                    match ready_out.recv_timeout(CANCEL_PERIOD) {
                        Ok(ready) => return self.read(ready, &channels, to_supervisor, job, output),
                        Err(RecvTimeoutError::Timeout) => {}
                        // The supervisor has failed, and says why.
                        Err(RecvTimeoutError::Disconnected) => return Ok(()),
                    }
                }
            };
            read().and(supervisor.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        match exit {
            Some(Exit::Code(0)) => {}
            Some(exit) => job.notice(format!("{} {exit}; the rows hold its calls up to then", self.command)),
            None => {
                job.notice(format!("{} was killed at its timeout; the rows hold its calls up to then", self.command))
            }
        }
        Ok(())
    }
}

impl Profile {
    /// Starts the program, and stays with it to its end. That is `None` if it ran out of time.
    fn supervise(
        &self,
        program: &Program,
        channels: &Channels,
        (ready, reader): (Sender<Ready>, ToReader),
        kill: &Cancel,
        job: &Job,
    ) -> Result<Option<Exit>> {
        channels.confine()?;
        let mut process = Process::launch(program, self.launch.timeout, kill)?;
        let (modules, selected) = install::find(&mut process, self.functions.as_deref(), job)?;
        let routine = recorder::routine(channels.counters())?;
        let slots = Arc::new(Slots::share(&process, recorder::record_words(channels.counters()))?);
        let counters = supervisor::equip(&process, process.tracee.pid(), slots.get(0), channels, job)?;
        let probe_cost = install::measure_probe_cost(&mut process, &routine, slots.get(0), channels.counters())?;
        let patched = install::patch(&process, &modules, selected, &routine, job)?;
        drop(modules);

        let restartable = patched.restartable.clone();
        // If the reader has gone, it has also asked for the program to be killed.
        let _ = ready.send(Ready { slots: Arc::clone(&slots), patched, probe_cost, launched_at: ticks() });
        let mut supervisor = Supervisor::start(process, counters, slots, channels, reader, job)?;
        loop {
            match supervisor.next_event()? {
                supervisor::Event::Signal { task, signal } => deliver(&supervisor, task, signal, &restartable),
                supervisor::Event::Spawn { task, .. } | supervisor::Event::Exit { task, .. } => task.resume(0),
                supervisor::Event::NoSlot(task) => run_untracked(&supervisor.slots, task, channels, job),
                supervisor::Event::Finished(exit) => {
                    if supervisor.has_lost_a_process {
                        job.notice("a process called exec; the program that it became is not tracked");
                    }
                    return Ok(exit);
                }
            }
        }
    }
}

fn ticks() -> u64 {
    tsc::now().unwrap_or_default()
}

/// Passes a signal on. A thread that was writing a record starts that again once its handler returns.
fn deliver(supervisor: &Supervisor, task: Task, signal: i32, restartable: &[Range<u64>]) {
    let stopped_at = ticks();
    if let Ok(registers) = task.registers()
        && let Some(record) = restartable.iter().find(|record| record.contains(&registers.rip))
    {
        // This fails only if the thread has just been killed.
        let _ = task.set_registers(Registers { rip: record.start, orig_rax: u64::MAX, ..registers });
    }
    if let Some(slot) = supervisor.slot_of(task) {
        slot.add(HELD, ticks().saturating_sub(stopped_at).max(1));
        // Its next probe then writes a stall record.
        slot.write(LIMIT, 0);
    }
    task.resume(signal);
}

/// Lets a thread that found no slot write to the last one, which is never read.
fn run_untracked(slots: &Slots, task: Task, channels: &Channels, job: &Job) {
    let usable = slots.count() - 1;
    job.notice(format!("more than {usable} threads were alive at once; the calls of the rest are missing"));
    let slot = slots.get(usable);
    slot.write(LIMIT, u64::MAX);
    channels.leave_unopened(slot);
    if let Ok(registers) = task.registers() {
        let _ = task.set_registers(Registers { gs_base: slot.address.0, ..registers });
    }
    task.resume(0);
}
