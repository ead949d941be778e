//! One stay with a patched program: a supervisor on a thread of its own, and a reader on the calling one.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use perfql_base::{Cancel, Error, Job, Result, lock, refuse};
use perfql_linux::maps::mappings;
use perfql_linux::tracee::{Registers, Task, Tasks};
use perfql_linux::{Pid, tsc};

use super::install::{Patches, Plan};
use super::recorder::{BY_FULL_RING, BY_PERFQL, Design, HELD, LIMIT, MUTED, ONE_SPAWN, SIGNALS};
use super::values::{Callers, Integers, LastMappings};
use crate::channels::Channels;
use crate::drain::KillOnDrop;
use crate::ring::{Slot, Slots};
use crate::supervisor::{self, Event, Supervisor, ToReader, ToSupervisor};
use crate::{Site, Subject};

/// How often the wait for the program's start looks for a cancellation.
const CANCEL_PERIOD: Duration = Duration::from_millis(25);

pub struct Session<'a> {
    pub functions: Option<&'a [String]>,
    pub has_arguments: bool,
    pub is_sampled: bool,
    pub channels: &'a Channels,
    pub job: &'a Job,
    /// Has the supervisor kill a command, or leave a process.
    pub end: Cancel,
    last_mappings: LastMappings,
}

/// What the reader needs before the first record.
pub struct Ready {
    pub process: Pid,
    pub slots: Arc<Slots>,
    pub supervisor: ToSupervisor,
    pub design: Design,
    pub sites: Vec<Site>,
    pub patches: Arc<Patches>,
    /// With arguments: their types at each site, and what names the callers.
    pub values: Option<(Vec<Integers>, Callers)>,
    pub gate: Gate,
}

/// A command waits at its start until this is opened. A process that was running already does not.
pub enum Gate {
    Closed(Sender<()>),
    /// With the time-stamp counter when the process was patched.
    OpenSince(u64),
}

impl Gate {
    pub fn closed() -> (Self, Receiver<()>) {
        let (sender, receiver) = channel();
        (Self::Closed(sender), receiver)
    }

    /// Gives the time-stamp counter from when the program runs with its probes.
    pub fn open(&self) -> u64 {
        match self {
            Self::OpenSince(ticks) => *ticks,
            Self::Closed(sender) => {
                let now = ticks();
                // If the supervisor has failed, it says why.
                let _ = sender.send(());
                now
            }
        }
    }
}

pub fn ticks() -> u64 {
    tsc::now().unwrap_or_default()
}

/// Has a thread's probes do nothing from its next one on.
pub fn mute(slot: Slot) {
    if slot.read(MUTED) == 0 {
        slot.write(MUTED, BY_PERFQL);
    }
    slot.write(LIMIT, 0);
}

/// Fails if a thread has given up waiting for the reader.
pub fn check_complete(slot: Slot) -> Result<()> {
    if slot.read(MUTED) == BY_FULL_RING {
        refuse!(
            "the query fell too far behind the process, which was let run on without its calls being recorded. Track \
             fewer functions, or pass summary => true"
        );
    }
    Ok(())
}

impl<'a> Session<'a> {
    pub fn new(functions: Option<&'a [String]>, has_arguments: bool, channels: &'a Channels, job: &'a Job) -> Self {
        Self {
            functions,
            has_arguments,
            is_sampled: false,
            channels,
            job,
            end: Cancel::default(),
            last_mappings: Arc::default(),
        }
    }

    /// However `read` ends, a command is then dead, and any other process as it was.
    pub fn run(&self, subject: &Subject, read: impl FnOnce(Ready) -> Result<()>) -> Result<()> {
        let (sender, receiver) = channel();
        std::thread::scope(|scope| {
            let supervisor = scope.spawn(move || match subject {
                Subject::Command { text, launch, duration } => self.launch(text, launch, *duration, sender),
                Subject::Process { pid, duration } => self.attach(*pid, *duration, sender),
            });
            let wait_and_read = || {
                let _end = KillOnDrop(&self.end);
                loop {
                    self.job.check_cancelled()?;
                    match receiver.recv_timeout(CANCEL_PERIOD) {
                        Ok(ready) => return read(ready),
                        Err(RecvTimeoutError::Timeout) => {}
                        // The supervisor has failed, and says why.
                        Err(RecvTimeoutError::Disconnected) => return Ok(()),
                    }
                }
            };
            let read = wait_and_read();
            drop(receiver);
            match supervisor.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                // The reader asked for that.
                Err(Error::Cancelled) => read,
                supervised => read.and(supervised),
            }
        })
    }

    /// What the reader gets for a program, and the supervisor's link to it.
    pub fn hand_over(&self, process: Pid, plan: Plan, slots: &Arc<Slots>, gate: Gate) -> (Ready, ToReader) {
        let Plan { modules, sites, integers, design, patches } = plan;
        let values = integers.map(|integers| (integers, Callers::new(modules, Arc::clone(&self.last_mappings))));
        let (to_reader, supervisor) = supervisor::connect();
        (Ready { process, slots: Arc::clone(slots), supervisor, design, sites, patches, values, gate }, to_reader)
    }

    /// Serves the program's threads until there is an event that concerns them all.
    pub fn follow(&self, supervisor: &mut Supervisor<impl Tasks>, patches: &Patches) -> Result<Event> {
        loop {
            let (event, stopped_at) = (supervisor.next_event()?, ticks());
            match event {
                Event::Signal { task, signal } => {
                    restart_record(task, patches);
                    note_stop(supervisor.slot_of(task), stopped_at, (SIGNALS, 1));
                    task.resume(signal);
                }
                Event::Spawn { task, .. } => {
                    note_stop(supervisor.slot_of(task), stopped_at, (HELD, ONE_SPAWN));
                    task.resume(0);
                }
                Event::Exit { task, .. } => {
                    if self.has_arguments && !supervisor.has_threads() {
                        *lock(&self.last_mappings) = mappings(task.0).unwrap_or_default();
                    }
                    task.resume(0);
                }
                Event::NoSlot(task) => {
                    self.leave_untracked(&supervisor.slots, task);
                    task.resume(0);
                }
                event @ (Event::Finished(_) | Event::Held { .. }) => {
                    if supervisor.has_lost_a_process {
                        self.job.notice("a process called exec; the program that it became is not tracked");
                    }
                    return Ok(event);
                }
            }
        }
    }

    /// Gives a thread that found no slot the last one, which is muted.
    pub fn leave_untracked(&self, slots: &Slots, task: Task) {
        let usable = slots.count() - 1;
        self.job.notice(format!("more than {usable} threads were alive at once; the calls of the rest are missing"));
        let slot = slots.get(usable);
        mute(slot);
        if let Ok(registers) = task.registers() {
            let _ = task.set_registers(Registers { gs_base: slot.address.0, ..registers });
        }
    }
}

/// Has a thread that was writing a record start that again, once the handler of its signal returns.
fn restart_record(task: Task, patches: &Patches) {
    if let Ok(registers) = task.registers()
        && let Some(rip) = patches.restart_from(registers.rip)
    {
        // This fails only if the thread has just been killed.
        let _ = task.set_registers(Registers { rip, orig_rax: u64::MAX, ..registers });
    }
}

/// Counts a stop in a variable of the thread's slot. Its next probe then pauses, which tells the reader.
fn note_stop(slot: Option<Slot>, stopped_at: u64, (variable, one): (u64, u64)) {
    let Some(slot) = slot else { return };
    slot.add(variable, one);
    slot.add(HELD, ticks().saturating_sub(stopped_at));
    slot.write(LIMIT, 0);
}
