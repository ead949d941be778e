//! The thread that traces the program. It gives each new thread a slot and counters, and passes signals on.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};

use perfql_base::{Cancel, Error, Job, Result, failure};
use perfql_linux::launch::{Exit, Program};
use perfql_linux::tracee::{Change, Family, Interruption, Registers, Tracee};
use perfql_linux::{Errno, Pid, tsc};
use rustc_hash::FxHashMap;

use super::Profile;
use super::channels::{Channels, Opened};
use super::install::{Installer, Patched};
use super::ring::{DESCRIPTORS, HELD, LIMIT, PAGES, Shape, Slots};

/// What the reader needs before the first record.
pub struct Ready {
    pub slots: Arc<Slots>,
    pub patched: Patched,
    /// What a probe adds to each channel.
    pub probe_cost: Vec<f64>,
    pub launched_at: u64,
}

pub enum News {
    Ready(Ready),
    Started {
        slot: usize,
        process: Pid,
        task: Pid,
    },
    /// The thread will write no more. The reader gives the slot back once it has emptied it.
    Ended {
        slot: usize,
        readings: Vec<u64>,
    },
}

struct Task {
    slot: usize,
    process: Pid,
    counters: Opened,
}

pub struct Links<'a> {
    pub news: Sender<News>,
    pub freed: Receiver<usize>,
    /// Kills the program.
    pub stop: &'a Cancel,
}

struct Supervisor<'a> {
    family: Family,
    slots: Arc<Slots>,
    channels: &'a Channels,
    links: Links<'a>,
    job: &'a Job,
    restartable: Vec<Range<u64>>,
    system_call: u64,
    tasks: FxHashMap<Pid, Task>,
    /// The slots from here on have never been used. The last is shared by the threads that found none, and never read.
    unused: usize,
    /// For each process, the counters of its threads that have ended.
    abandoned: FxHashMap<Pid, Vec<Opened>>,
}

/// Starts the program, and stays with it to its end. That is `None` if it ran out of time.
pub fn supervise(
    profile: &Profile,
    program: &Program,
    channels: &Channels,
    links: Links,
    job: &Job,
) -> Result<Option<Exit>> {
    channels.confine()?;
    let shape = Shape { counters: channels.counters() };
    let mut installer = Installer::new(Tracee::launch(program, profile.launch.timeout, links.stop)?, shape, job)?;
    let (modules, selected) = installer.find(profile.functions.as_deref())?;
    let slots = Arc::new(installer.share(shape)?);
    let (first, tracee) = (installer.tracee.pid(), &mut installer.tracee);
    tracee.set_registers(Registers { gs_base: slots.get(0).address, ..tracee.registers()? })?;
    let mut call = |number, arguments: &[u64]| tracee.system_call(number, arguments).unwrap_or(Err(Errno::ESRCH));
    let counters = channels.open(first, slots.get(0), &mut call, job);
    let probe_cost = installer.calibrate(slots.get(0), shape)?;
    let patched = installer.patch(&modules, selected)?;
    drop(modules);

    let lost = |error| failure!("cannot follow the program: {error}");
    let mut supervisor = Supervisor {
        system_call: installer.home + installer.routine.system_call,
        family: Family::follow(installer.tracee).map_err(lost)?,
        slots: Arc::clone(&slots),
        channels,
        links,
        job,
        restartable: patched.restartable.clone(),
        tasks: [(first, Task { slot: 0, process: first, counters })].into_iter().collect(),
        unused: 1,
        abandoned: FxHashMap::default(),
    };
    supervisor.tell(News::Ready(Ready { slots, patched, probe_cost, launched_at: tsc::now().unwrap_or(0) }));
    supervisor.tell(News::Started { slot: 0, process: first, task: first });
    supervisor.family.resume(first, 0);
    loop {
        match supervisor.family.next_change().map_err(lost)? {
            Change::Started { task, process } => supervisor.welcome(task, process),
            Change::Signalled { task, signal } => supervisor.deliver(task, signal),
            Change::Exiting(task) => {
                supervisor.retire(task);
                supervisor.family.resume(task, 0);
            }
            Change::Gone { task, replaced } => {
                supervisor.retire(task);
                supervisor.abandoned.remove(&task);
                if replaced {
                    job.notice("a process called exec; the program that it became is not tracked");
                }
            }
            Change::Finished { interruption: Some(Interruption::Cancelled), .. } => return Err(Error::Cancelled),
            Change::Finished { exit, interruption } => return Ok(interruption.is_none().then_some(exit)),
        }
    }
}

impl Supervisor<'_> {
    /// If the reader has gone, it has also asked for the program to be killed.
    fn tell(&self, news: News) {
        let _ = self.links.news.send(news);
    }

    fn take_slot(&mut self) -> Option<usize> {
        let fresh = (self.unused + 1 < self.slots.count()).then_some(self.unused);
        let any_ended = self.tasks.len() < self.unused;
        // Waiting for the reader keeps the memory in use in step with the threads that are alive.
        let must_wait = any_ended && (fresh.is_none() || self.unused - self.tasks.len() > 64);
        let freed = if must_wait { self.links.freed.recv().ok() } else { self.links.freed.try_recv().ok() };
        freed.or(fresh.inspect(|_| self.unused += usize::from(freed.is_none())))
    }

    fn welcome(&mut self, task: Pid, process: Pid) {
        let (taken, slots) = (self.take_slot(), Arc::clone(&self.slots));
        let slot = slots.get(taken.unwrap_or(slots.count() - 1));
        if let Some(index) = taken {
            slot.reset();
            let mut call =
                |number, arguments: &[u64]| self.family.system_call(task, self.system_call, number, arguments);
            self.abandoned.remove(&process).into_iter().flatten().for_each(|counters| counters.close(&mut call));
            let counters = self.channels.open(process, slot, &mut call, self.job);
            self.tasks.insert(task, Task { slot: index, process, counters });
            self.tell(News::Started { slot: index, process, task });
        } else {
            self.job.notice(format!(
                "more than {} threads were alive at once; the calls of the rest are missing",
                slots.count() - 1
            ));
            slot.write(LIMIT, u64::MAX);
            for counter in 0..self.channels.counters() as u64 {
                slot.write(DESCRIPTORS + 8 * counter, u64::MAX);
                slot.write(PAGES + 8 * counter, 0);
            }
        }
        // These fail only if it has been killed.
        if let Ok(registers) = self.family.registers(task) {
            let _ = self.family.set_registers(task, Registers { gs_base: slot.address, ..registers });
        }
        self.family.resume(task, 0);
    }

    fn deliver(&self, task: Pid, signal: i32) {
        let stopped_at = tsc::now().unwrap_or(0);
        if let Ok(registers) = self.family.registers(task)
            && let Some(record) = self.restartable.iter().find(|record| record.contains(&registers.rip))
        {
            let _ = self.family.set_registers(task, Registers { rip: record.start, orig_rax: u64::MAX, ..registers });
        }
        if let Some(slot) = self.tasks.get(&task).map(|task| self.slots.get(task.slot)) {
            slot.write(HELD, slot.read(HELD) + tsc::now().unwrap_or(0).saturating_sub(stopped_at).max(1));
            slot.write(LIMIT, 0);
        }
        self.family.resume(task, signal);
    }

    fn retire(&mut self, task: Pid) {
        if let Some(Task { slot, process, mut counters }) = self.tasks.remove(&task) {
            self.tell(News::Ended { slot, readings: counters.last_readings() });
            self.abandoned.entry(process).or_default().push(counters);
        }
    }
}
