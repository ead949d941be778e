//! Stops and continues a program with all its threads and descendants.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::process_group::{Lifeline, MAX_VISITED, children_of_thread};
use crate::{sysfs, threads};

/// A thread stops only when it leaves the kernel. It is looked at this often meanwhile, and no longer than this.
const STOP_POLL: Duration = Duration::from_micros(30);
const LONGEST_STOP: Duration = Duration::from_secs(1);
/// Positions among the fields that follow the state in a `stat` file.
const PARENT_FIELD: usize = 0;
const GROUP_FIELD: usize = 1;
const CHILD_FAULTS_FIELD: usize = 7;
const CPU_FIELD: usize = 35;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// It has a CPU, or waits for one.
    Running,
    Asleep,
    Stopped,
    /// Stopped for its tracer.
    Held,
    Ended,
}

struct Thread {
    id: Pid,
    process: Pid,
    parent: Pid,
    group: Pid,
    state: State,
    last_cpu: usize,
    /// The page faults of the children that its process has waited for.
    child_faults: u64,
}

/// It changes when a process starts a child, even one that has ended by the next look.
#[derive(PartialEq)]
pub struct Offspring {
    living: BTreeSet<Pid>,
    faults_of_ended: u64,
}

impl Thread {
    fn read(process: Pid, id: Pid) -> Option<Self> {
        let (letter, later_fields) = threads::state_of(process.as_raw(), id.as_raw())?;
        let state = match letter {
            'R' => State::Running,
            'T' => State::Stopped,
            't' => State::Held,
            'Z' | 'X' => State::Ended,
            _ => State::Asleep,
        };
        let field = |position: usize| later_fields.split(' ').nth(position);
        let pid = |position: usize| field(position)?.parse().ok().map(Pid::from_raw);
        let (parent, group) = (pid(PARENT_FIELD)?, pid(GROUP_FIELD)?);
        let (last_cpu, child_faults) = (field(CPU_FIELD)?.parse().ok()?, field(CHILD_FAULTS_FIELD)?.parse().ok()?);
        Some(Self { id, process, parent, group, state, last_cpu, child_faults })
    }
}

/// Its leader's group is killed if perfql ends, as that of every child is.
pub struct Family {
    leader: Pid,
    is_traced: bool,
    /// As they were last seen.
    threads: Vec<Thread>,
    /// The groups that descendants have made for themselves. Each is continued if perfql ends, even by SIGKILL.
    other_groups: BTreeMap<Pid, Option<Lifeline>>,
}

impl Family {
    pub fn new(leader: Pid, is_traced: bool) -> Self {
        Self { leader, is_traced, threads: Vec::new(), other_groups: BTreeMap::new() }
    }

    pub fn is_traced(&self) -> bool {
        self.is_traced
    }

    pub fn thread_count(&self) -> usize {
        self.threads.len()
    }

    /// Those that were alive when last seen.
    pub fn processes(&self) -> impl Iterator<Item = (Pid, Offspring)> {
        let leaders = self.threads.iter().filter(|thread| thread.id == thread.process && thread.state != State::Ended);
        leaders.map(|leader| {
            let children = self.threads.iter().filter(|thread| thread.parent == leader.process);
            let living = children.map(|child| child.process).collect();
            (leader.process, Offspring { living, faults_of_ended: leader.child_faults })
        })
    }

    /// Each thread that was alive when last seen, and the CPU that it had run on.
    pub fn threads_with_cpus(&self) -> impl Iterator<Item = (Pid, usize)> {
        self.threads.iter().filter(|thread| thread.state != State::Ended).map(|thread| (thread.id, thread.last_cpu))
    }

    /// A process that has been seen stays in the family when its parent ends.
    fn look(&mut self) {
        let mut seen: BTreeSet<Pid> = self.threads.drain(..).map(|thread| thread.process).collect();
        seen.insert(self.leader);
        let mut pending = Vec::from_iter(seen.iter().copied());
        while let Some(process) = pending.pop()
            && self.threads.len() < MAX_VISITED
        {
            for (id, folder) in sysfs::entries(format!("/proc/{process}/task")) {
                self.threads.extend(id.parse().ok().and_then(|id| Thread::read(process, Pid::from_raw(id))));
                pending.extend(children_of_thread(&folder).into_iter().filter(|child| seen.insert(*child)));
            }
        }
        self.other_groups.retain(|group, _| self.threads.iter().any(|thread| thread.group == *group));
        // Nothing may join perfql's own group and take that with it.
        let own_group = nix::unistd::getpgrp();
        for thread in self.threads.iter().filter(|thread| ![self.leader, own_group].contains(&thread.group)) {
            let group = thread.group;
            self.other_groups.entry(group).or_insert_with(|| Lifeline::to(group, Signal::SIGCONT).ok());
        }
    }

    fn has(&self, state: State) -> bool {
        self.threads.iter().any(|thread| thread.state == state)
    }

    /// Whether all its threads stay asleep, or a process's main thread sleeps for a set time. Other threads often do that
    /// in the background, and hold nothing up.
    pub fn is_idle(&mut self) -> bool {
        self.look();
        let naps = |thread: &Thread| {
            thread.id == thread.process
                && thread.state == State::Asleep
                && sysfs::text(format!("/proc/{}/wchan", thread.id)).is_some_and(|place| place.contains("nanosleep"))
        };
        if self.threads.iter().any(naps) {
            return true;
        }
        let Some(sleepers) = self.all_asleep() else { return false };
        // Threads are read one by one, so two that hand work over can both seem asleep, as a shell and its child do.
        self.look();
        self.all_asleep() == Some(sleepers)
    }

    /// Its threads, if it lives and none of them was at work. Their children's faults show a child that came and went.
    fn all_asleep(&self) -> Option<BTreeSet<(Pid, u64)>> {
        let has_ended = self.threads.iter().all(|thread| thread.process != self.leader || thread.state == State::Ended);
        let is_at_work = self.has(State::Running) || self.has(State::Held);
        (!has_ended && !is_at_work)
            .then(|| self.threads.iter().map(|thread| (thread.id, thread.child_faults)).collect())
    }

    /// Oldest first.
    fn groups(&self) -> Vec<Pid> {
        [self.leader].into_iter().chain(self.other_groups.keys().copied()).collect()
    }

    /// Gives the moment by which no thread was running any more.
    pub fn stop(&mut self) -> Instant {
        let (started, mut signalled) = (Instant::now(), BTreeSet::new());
        loop {
            if self.is_traced {
                // A tracer sees a signal to a process in one thread only.
                let is_free = |thread: &&Thread| matches!(thread.state, State::Running | State::Asleep);
                self.threads.iter().filter(is_free).for_each(stop_thread);
            } else {
                // A shell that saw its job stop would go on without it, so each group waits for those before it.
                for group in self.groups() {
                    let _ = killpg(group, Signal::SIGSTOP);
                    let is_under_way = |thread: &Thread| thread.group == group && thread.state == State::Running;
                    if signalled.insert(group) || self.threads.iter().any(is_under_way) {
                        break;
                    }
                }
            }
            std::thread::sleep(STOP_POLL);
            let now = Instant::now();
            self.look();
            let has_reached_all = self.is_traced || self.groups().iter().all(|group| signalled.contains(group));
            if has_reached_all && !self.has(State::Running) || now - started > LONGEST_STOP {
                return now;
            }
        }
    }

    pub fn resume(&mut self) {
        if !self.is_traced {
            return self.groups().into_iter().rev().for_each(|group| _ = killpg(group, Signal::SIGCONT));
        }
        // SIGCONT would discard the SIGSTOP with which a tracer meets a new thread. So only what is not traced gets it.
        self.look();
        for thread in self.threads.iter().filter(|thread| thread.state == State::Stopped) {
            let _ = kill(thread.process, Signal::SIGCONT);
        }
    }
}

fn stop_thread(thread: &Thread) {
    // SAFETY: the call takes only integers.
    unsafe { libc::syscall(libc::SYS_tgkill, thread.process.as_raw(), thread.id.as_raw(), libc::SIGSTOP) };
}
