//! A tracee with all the threads and processes that it starts. Any other child of the owning thread must be stopped.

use std::collections::HashSet;
use std::io;
use std::time::Instant;

use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::task::peek;
use super::{Interruption, OPTIONS, Task, Tracee};
use crate::launch::Exit;
use crate::process_group::kill_group_except;
use crate::sysfs;

/// A task that has stopped stays so until it is resumed.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// A new thread or process has stopped before its first instruction.
    Started { task: Pid, process: Pid },
    /// It has stopped after starting `child`. The child's `Started` may come before or after.
    Spawned { task: Pid, child: Pid },
    /// It has stopped before it gets a signal.
    Signalled { task: Pid, signal: i32 },
    /// It has stopped on its way out.
    Exiting { task: Pid, exit: Exit },
    /// It has ended, or called `exec` and is no longer traced.
    Gone { task: Pid, replaced: bool },
    /// The first process has ended, or was interrupted. Of a [`Family`], the rest have been killed.
    Finished { exit: Exit, interruption: Option<Interruption> },
    /// The tasks have stopped as [`super::Attached::hold`] asked: all of them, or as many as did so in time.
    Held { is_whole: bool },
}

/// Traced threads and processes.
pub trait Tasks {
    fn next_change(&mut self) -> io::Result<Change>;
}

/// Dropping it kills them all.
pub struct Family {
    first: Tracee,
    tasks: HashSet<Pid>,
    spared: Vec<Pid>,
    early_signals: Vec<(Pid, i32)>,
    deadline: Option<Instant>,
    exit: Option<Exit>,
    interruption: Option<Interruption>,
}

impl Family {
    /// The tracee stays stopped until it is resumed. Its `timeout` now bounds the whole run.
    pub fn follow(first: Tracee) -> io::Result<Self> {
        let births = Options::PTRACE_O_TRACECLONE | Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK;
        ptrace::setoptions(first.pid(), OPTIONS | births)?;
        let deadline = first.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Ok(Self {
            tasks: [first.pid()].into(),
            spared: Vec::new(),
            early_signals: Vec::new(),
            first,
            deadline,
            exit: None,
            interruption: None,
        })
    }

    /// Keeps a fork of one of its tasks alive when the rest are killed.
    pub fn spare(&mut self, fork: &Tracee) {
        self.spared.push(fork.pid());
    }

    /// Takes the status that `peek` has seen.
    fn collect(&mut self, task: Pid) -> io::Result<i32> {
        if task == self.first.pid() {
            return Ok(self.first.child.next_status(0)?.unwrap_or_default());
        }
        Task(task).collect()
    }

    fn kill_all(&self) {
        if self.exit.is_none() {
            kill_group_except(self.first.pid(), &self.spared);
        }
        for task in &self.tasks {
            let _ = kill(*task, Signal::SIGKILL);
            Task(*task).resume(0);
        }
    }

    fn interpret_stop(&mut self, task: Pid, status: i32) -> Option<Change> {
        let is_new = self.tasks.insert(task);
        match status >> 16 {
            libc::PTRACE_EVENT_EXIT => {
                Some(Change::Exiting { task, exit: Exit::from_status(ptrace::getevent(task).ok()? as i32) })
            }
            libc::PTRACE_EVENT_CLONE | libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK => {
                Some(Change::Spawned { task, child: Pid::from_raw(ptrace::getevent(task).ok()? as i32) })
            }
            libc::PTRACE_EVENT_EXEC => {
                // A thread that calls `exec` takes the id of its process.
                let former = ptrace::getevent(task).map_or(task, |former| Pid::from_raw(former as i32));
                self.tasks.retain(|known| ![task, former].contains(known));
                let _ = ptrace::detach(task, None);
                Some(Change::Gone { task: former, replaced: true })
            }
            0 if self.exit.is_some() => {
                self.kill_all();
                None
            }
            // Another signal can overtake the SIGSTOP that a new task starts with. It is sent again, to come second.
            0 if is_new && libc::WSTOPSIG(status) != libc::SIGSTOP => {
                self.tasks.remove(&task);
                self.early_signals.push((task, libc::WSTOPSIG(status)));
                None
            }
            0 if is_new => {
                for (_, signal) in self.early_signals.extract_if(.., |(early, _)| *early == task) {
                    // SAFETY: the call takes only integers.
                    unsafe { libc::syscall(libc::SYS_tkill, task.as_raw(), signal) };
                }
                let text = sysfs::text(format!("/proc/{task}/status")).unwrap_or_default();
                let process = sysfs::field(&text, "Tgid").and_then(|id| id.parse().ok()).map_or(task, Pid::from_raw);
                Some(Change::Started { task, process })
            }
            // A stop of the whole process has no signal to deliver. Nobody would end it, so it is not kept up.
            0 => ptrace::getsiginfo(task).ok().map(|_| Change::Signalled { task, signal: libc::WSTOPSIG(status) }),
            _ => None,
        }
    }
}

impl Tasks for Family {
    fn next_change(&mut self) -> io::Result<Change> {
        loop {
            if let Some(exit) = self.exit
                && self.tasks.is_empty()
            {
                return Ok(Change::Finished { exit, interruption: self.interruption });
            }
            let (found, interruption) = match self.exit {
                None => self.first.watchdog.guard(self.deadline, || peek(None)),
                Some(_) => (peek(None), None),
            };
            self.interruption = self.interruption.or(interruption);
            let (task, ended) = found?;
            let status = self.collect(task)?;
            if ended {
                self.tasks.remove(&task);
                if task == self.first.pid() {
                    self.exit = Some(Exit::from_status(status));
                    self.kill_all();
                }
                return Ok(Change::Gone { task, replaced: false });
            }
            if let Some(change) = self.interpret_stop(task, status) {
                return Ok(change);
            }
            Task(task).resume(0);
        }
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        self.kill_all();
        loop {
            match self.next_change() {
                Ok(Change::Finished { .. }) | Err(_) => return,
                Ok(Change::Gone { .. }) => {}
                Ok(_) => self.kill_all(),
            }
        }
    }
}
