//! The thread that traces the program. It gives each new thread a slot and counters, and tells the reader about it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use perfql_base::{Error, Job, Result, failure};
use perfql_inject::{Home, Process, Remote};
use perfql_linux::Pid;
use perfql_linux::launch::Exit;
use perfql_linux::tracee::{Change, Family, Interruption, Registers, Task, Tasks};
use rustc_hash::FxHashMap;

use crate::channels::{Channels, ThreadCounters};
use crate::ring::{Slot, Slots};

/// With this many slots of ended threads still unread, a new thread waits for one of them.
const MAX_UNREAD_SLOTS: usize = 64;

/// What the reader must know about the program's threads.
pub enum News {
    Started {
        slot: usize,
        process: Pid,
        task: Pid,
    },
    /// The thread will write no more. The reader gives the slot back once it has emptied it.
    Ended {
        slot: usize,
        last: LastReadings,
    },
}

/// A thread's clocks and counters at its end.
#[derive(Clone, Default)]
pub struct LastReadings {
    /// The time-stamp counter, and then each counter.
    pub channels: Vec<u64>,
    /// In nanoseconds.
    pub cpu_time: Option<u64>,
    /// Whether a signal ended it, or it was never seen to exit.
    pub was_killed: bool,
    /// It has not ended at all: perfql has left it.
    pub runs_on: bool,
}

/// The supervisor's ends of its channels to the reader.
pub struct ToReader {
    news: Sender<News>,
    freed: Receiver<usize>,
}

/// The reader's ends of them.
pub struct ToSupervisor {
    pub news: Receiver<News>,
    pub freed: Sender<usize>,
}

pub fn connect() -> (ToReader, ToSupervisor) {
    let ((news_in, news_out), (freed_in, freed_out)) = (channel(), channel());
    (ToReader { news: news_in, freed: freed_out }, ToSupervisor { news: news_out, freed: freed_in })
}

/// What the supervisor leaves to its caller. A task that has stopped stays so until the caller resumes it.
pub enum Event {
    /// The task has stopped before it gets a signal.
    Signal { task: Task, signal: i32 },
    /// The task has stopped after starting a thread or a process.
    Spawn { task: Task, child: Task },
    /// The task has stopped on its way out. Its CPU time is in nanoseconds.
    Exit { task: Task, cpu_time: Option<u64> },
    /// The task has started, and has stopped because there is no slot for it.
    NoSlot(Task),
    /// The program has ended. Its exit is `None` if it ran out of time.
    Finished(Option<Exit>),
    /// The tasks have stopped as they were asked to: all of them, or as many as did so in time.
    Held { is_whole: bool },
}

struct Thread {
    slot: usize,
    process: Pid,
    counters: ThreadCounters,
}

/// Dropping it kills a program that perfql has started.
pub struct Supervisor<'a, T> {
    pub family: T,
    pub slots: Arc<Slots>,
    /// Whether a process has called `exec`, and so is no longer followed.
    pub has_lost_a_process: bool,
    channels: &'a Channels,
    reader: ToReader,
    job: &'a Job,
    home: Home,
    threads: FxHashMap<Pid, Thread>,
    /// The slots from here on have never been used. The last one is never handed out.
    unused: usize,
    /// For each process, the counters of its threads that have ended.
    abandoned: FxHashMap<Pid, Vec<ThreadCounters>>,
}

/// Gives a stopped thread a slot, and opens its counters.
pub fn equip(remote: &Remote, process: Pid, slot: Slot, channels: &Channels, job: &Job) -> Result<ThreadCounters> {
    slot.reset();
    remote.set_registers(Registers { gs_base: slot.address.0, ..remote.registers()? })?;
    Ok(channels.open(remote, process, slot, job))
}

impl<'a> Supervisor<'a, Family> {
    /// Lets the program run. Its thread must have been equipped with the first slot, which gave `counters`.
    pub fn start(
        process: Process,
        counters: ThreadCounters,
        slots: Arc<Slots>,
        channels: &'a Channels,
        reader: ToReader,
        job: &'a Job,
    ) -> Result<Self> {
        let (first, home) = (process.tracee.pid(), process.home());
        let mut supervisor =
            Self::new(Family::follow(process.tracee).map_err(lost)?, home, slots, channels, reader, job);
        supervisor.unused = 1;
        supervisor.add(first, Thread { slot: 0, process: first, counters });
        Task(first).resume(0);
        Ok(supervisor)
    }
}

impl<'a, T: Tasks> Supervisor<'a, T> {
    /// It knows of no thread until [`Self::enrol`] is called.
    pub fn new(
        family: T,
        home: Home,
        slots: Arc<Slots>,
        channels: &'a Channels,
        reader: ToReader,
        job: &'a Job,
    ) -> Self {
        let (threads, abandoned) = Default::default();
        Self { family, slots, has_lost_a_process: false, channels, reader, job, home, threads, unused: 0, abandoned }
    }

    pub fn has_threads(&self) -> bool {
        !self.threads.is_empty()
    }

    pub fn used_slots(&self) -> impl Iterator<Item = Slot<'_>> {
        self.threads.values().map(|thread| self.slots.get(thread.slot))
    }

    pub fn slot_of(&self, task: Task) -> Option<Slot<'_>> {
        self.threads.get(&task.0).map(|thread| self.slots.get(thread.slot))
    }

    pub fn remote(&self, task: Task) -> Result<Remote> {
        Remote::of(task, self.home)
    }

    pub fn next_event(&mut self) -> Result<Event> {
        loop {
            match self.family.next_change().map_err(lost)? {
                Change::Started { task, process } if self.enrol(Task(task), process) => Task(task).resume(0),
                Change::Started { task, .. } => return Ok(Event::NoSlot(Task(task))),
                Change::Held { is_whole } => return Ok(Event::Held { is_whole }),
                Change::Spawned { task, child } => return Ok(Event::Spawn { task: Task(task), child: Task(child) }),
                Change::Signalled { task, signal } => return Ok(Event::Signal { task: Task(task), signal }),
                Change::Exiting { task, exit } => {
                    let cpu_time = self.retire(
                        task,
                        LastReadings { was_killed: matches!(exit, Exit::Signal(_)), ..LastReadings::default() },
                    );
                    return Ok(Event::Exit { task: Task(task), cpu_time });
                }
                Change::Gone { task, replaced } => {
                    self.retire(task, LastReadings { was_killed: true, ..LastReadings::default() });
                    self.abandoned.remove(&task);
                    self.has_lost_a_process |= replaced;
                }
                Change::Finished { interruption: Some(Interruption::Cancelled), .. } => return Err(Error::Cancelled),
                Change::Finished { exit, interruption } => {
                    return Ok(Event::Finished(interruption.is_none().then_some(exit)));
                }
            }
        }
    }

    /// If the reader has gone, it has also asked for the program to be killed.
    fn tell(&self, news: News) {
        let _ = self.reader.news.send(news);
    }

    fn take_slot(&mut self) -> Option<usize> {
        let has_fresh = self.unused + 1 < self.slots.count();
        let unread = self.unused - self.threads.len();
        // Waiting for the reader keeps the memory in use in step with the threads that are alive.
        let must_wait = unread > MAX_UNREAD_SLOTS || unread > 0 && !has_fresh;
        let freed = if must_wait { self.reader.freed.recv().ok() } else { self.reader.freed.try_recv().ok() };
        if freed.is_some() || !has_fresh {
            return freed;
        }
        self.unused += 1;
        Some(self.unused - 1)
    }

    /// Gives a stopped thread a slot and counters. False if there is no slot.
    pub fn enrol(&mut self, task: Task, process: Pid) -> bool {
        let Some(slot) = self.take_slot() else { return false };
        let equipped = self.remote(task).and_then(|remote| {
            self.close_counters(process, &remote);
            equip(&remote, process, self.slots.get(slot), self.channels, self.job)
        });
        // That fails only if the thread has just been killed, which the next change shows.
        self.add(task.0, Thread { slot, process, counters: equipped.unwrap_or_default() });
        true
    }

    fn add(&mut self, task: Pid, thread: Thread) {
        self.tell(News::Started { slot: thread.slot, process: thread.process, task });
        self.threads.insert(task, thread);
    }

    /// Closes those of a process's threads that have ended or been dismissed, by way of one that is stopped.
    pub fn close_counters(&mut self, process: Pid, remote: &Remote) {
        self.abandoned.remove(&process).into_iter().flatten().for_each(|counters| counters.close(remote));
    }

    /// Tells the reader that a thread goes on without being tracked.
    pub fn dismiss(&mut self, task: Task) {
        self.retire(task.0, LastReadings { runs_on: true, ..LastReadings::default() });
    }

    /// Tells the reader that a thread has ended, and gives its CPU time.
    fn retire(&mut self, task: Pid, how: LastReadings) -> Option<u64> {
        let Thread { slot, process, mut counters } = self.threads.remove(&task)?;
        let statistics = perfql_linux::sysfs::text(format!("/proc/{task}/schedstat")).unwrap_or_default();
        let cpu_time = statistics.split(' ').next().and_then(|time| time.parse().ok()).filter(|time| *time > 0);
        self.tell(News::Ended { slot, last: LastReadings { channels: counters.last_readings(), cpu_time, ..how } });
        self.abandoned.entry(process).or_default().push(counters);
        cpu_time
    }
}

pub fn lost(error: std::io::Error) -> Error {
    failure!("cannot follow the program: {error}")
}
