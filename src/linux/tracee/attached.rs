//! A running process under ptrace, with all its threads and whatever it starts. It outlives its tracer.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

use super::task::{peek, try_peek};
use super::{Change, Interruption, Task, Tasks};
use crate::cancel::Cancel;
use crate::launch::{Exit, HeldChild, Program};
use crate::threads::{is_asleep, process_of, threads_of, tracer_of};
use crate::watchdog::Watchdog;

const OPTIONS: Options = Options::PTRACE_O_TRACEEXIT
    .union(Options::PTRACE_O_TRACEEXEC)
    .union(Options::PTRACE_O_TRACESYSGOOD)
    .union(Options::PTRACE_O_TRACECLONE)
    .union(Options::PTRACE_O_TRACEFORK)
    .union(Options::PTRACE_O_TRACEVFORK);
const PTRACE_LISTEN: libc::c_uint = 0x4208;
const SUSPEND_SECCOMP: Options = Options::from_bits_retain(1 << 21);

/// A thread stops only when it leaves the kernel. It is looked for this often, and the others wait no longer than this.
const STOP_POLL: Duration = Duration::from_micros(50);
const LONGEST_STOP: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    /// It has been asked to stop.
    Interrupted,
    Held,
}

/// When the thread that made it ends, the kernel lets all the tasks go.
pub struct Attached {
    first: Pid,
    /// Each with its process.
    tasks: BTreeMap<Pid, (Pid, State)>,
    /// Those that a task has started, and that may be yet to report.
    announced: Vec<Pid>,
    /// When the tasks are to stop, from `hold` to `release`.
    hold_from: Option<Instant>,
    /// A child that does nothing. The watchdog kills it, to end a wait for the tasks.
    alarm: HeldChild,
    watchdog: Watchdog,
    deadline: Option<Instant>,
    cancel: Cancel,
    exit: Option<Exit>,
}

impl Attached {
    /// The process goes on running.
    pub fn seize(process: Pid, cancel: &Cancel) -> io::Result<Self> {
        let alarm = Program::default().start_held().map_err(io::Error::other)?;
        let (watchdog, mut tasks) = (Watchdog::new(alarm.pid(), cancel.clone())?, BTreeMap::new());
        // A thread that is not traced yet may start another, so the list is read until it has nothing new.
        let mut seen = BTreeSet::new();
        while let new = Vec::from_iter(threads_of(process.as_raw()).into_iter().filter(|thread| seen.insert(*thread)))
            && !new.is_empty()
        {
            for thread in new {
                match ptrace::seize(thread, OPTIONS) {
                    Ok(()) => _ = tasks.insert(thread, (process, State::Running)),
                    // It has ended, or a thread that is traced has started it.
                    Err(_) if !tasks.is_empty() || is_asleep(process.as_raw(), thread.as_raw()).is_none() => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
        }
        if tasks.is_empty() {
            return Err(Errno::ESRCH.into());
        }
        let (cancel, first, announced) = (cancel.clone(), process, Vec::new());
        Ok(Self { first, tasks, announced, hold_from: None, alarm, watchdog, deadline: None, cancel, exit: None })
    }

    /// `next_change` gives `Finished` after this long, and leaves the tasks running.
    pub fn finish_after(&mut self, duration: Option<Duration>) {
        self.deadline = duration.and_then(|duration| Instant::now().checked_add(duration));
    }

    /// Stops all the tasks after a moment. `next_change` then goes on to give `Held`, in place of `Finished`.
    pub fn hold(&mut self, delay: Duration) {
        self.hold_from = Some(Instant::now() + delay);
    }

    /// Each task that is held, and its process.
    pub fn held(&self) -> Vec<(Task, Pid)> {
        let held = self.tasks.iter().filter(|(_, (_, state))| *state == State::Held);
        held.map(|(task, (process, _))| (Task(*task), *process)).collect()
    }

    /// Lets the tasks that are held run on.
    pub fn release(&mut self) {
        self.hold_from = None;
        for (task, (_, state)) in &mut self.tasks {
            if std::mem::replace(state, State::Running) == State::Held {
                Task(*task).resume(0);
            }
        }
    }

    /// Lets go of a task that is held.
    pub fn detach(&mut self, task: Task) {
        // That fails only if it has just been killed.
        let _ = ptrace::detach(task.0, None);
        self.tasks.remove(&task.0);
    }

    /// Runs `work` while a held task's seccomp filters do not apply. That needs the capability SYS_ADMIN.
    pub fn without_seccomp<T>(task: Task, work: impl FnOnce() -> T) -> Result<T, Errno> {
        ptrace::setoptions(task.0, OPTIONS | SUSPEND_SECCOMP)?;
        let result = work();
        // That fails only if the task has just been killed.
        let _ = ptrace::setoptions(task.0, OPTIONS);
        Ok(result)
    }

    /// The next task that has something to report, and whether it has ended. Otherwise, why there is none.
    fn wait(&mut self) -> io::Result<Result<(Pid, bool), Change>> {
        let Some(hold_from) = self.hold_from else {
            let is_late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
            let interruption = match self.exit {
                Some(_) => None,
                None if self.cancel.is_requested() => Some(Interruption::Cancelled),
                None if is_late || self.tasks.is_empty() => Some(Interruption::TimedOut),
                None => return self.watchdog.guard(self.deadline, || peek(None)).0.map(Ok),
            };
            return Ok(Err(Change::Finished { exit: self.exit.unwrap_or(Exit::Code(0)), interruption }));
        };
        loop {
            if Instant::now() >= hold_from {
                self.interrupt_running();
            }
            if let Some(found) = try_peek()? {
                return Ok(Ok(found));
            }
            self.forget_reported();
            let is_whole = self.announced.is_empty() && self.tasks.values().all(|(_, state)| *state == State::Held);
            if is_whole || Instant::now() >= hold_from + LONGEST_STOP {
                return Ok(Err(Change::Held { is_whole }));
            }
            std::thread::sleep(STOP_POLL);
        }
    }

    fn interrupt_running(&mut self) {
        for (task, (_, state)) in self.tasks.iter_mut().filter(|(_, (_, state))| *state == State::Running) {
            // If it has ended, that is the next thing that it reports.
            let _ = ptrace::interrupt(*task);
            *state = State::Interrupted;
        }
    }

    /// A child may report, and even end or call `exec`, before its parent announces it.
    fn forget_reported(&mut self) {
        let is_alive = |child: Pid| is_asleep(child.as_raw(), child.as_raw()).is_some();
        self.announced
            .retain(|child| !self.tasks.contains_key(child) && is_alive(*child) && tracer_of(*child).is_some());
    }

    fn interpret_stop(&mut self, task: Pid, status: i32) -> Option<Change> {
        let (event, signal) = (status >> 16, libc::WSTOPSIG(status));
        let related = || Pid::from_raw(ptrace::getevent(task).unwrap_or_default() as i32);
        // Any stop ends a request to stop, so that must be made again.
        let known = self.tasks.get_mut(&task).map(|(_, state)| std::mem::replace(state, State::Running));
        match event {
            libc::PTRACE_EVENT_EXIT => {
                // A first thread reports its end only after all the others, so it is not waited for.
                self.tasks.remove(&task);
                Some(Change::Exiting { task, exit: Exit::from_status(related().as_raw()) })
            }
            libc::PTRACE_EVENT_CLONE | libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK => {
                self.announced.push(related());
                self.forget_reported();
                Some(Change::Spawned { task, child: related() })
            }
            libc::PTRACE_EVENT_EXEC => {
                // A thread that calls `exec` takes the id of its process.
                let former = related();
                self.tasks.retain(|known, _| ![task, former].contains(known));
                let _ = ptrace::detach(task, None);
                Some(Change::Gone { task: former, replaced: true })
            }
            libc::PTRACE_EVENT_STOP if known.is_none() => {
                let process = process_of(task.as_raw()).map_or(task, Pid::from_raw);
                self.tasks.insert(task, (process, State::Running));
                Some(Change::Started { task, process })
            }
            libc::PTRACE_EVENT_STOP => {
                if signal == libc::SIGTRAP {
                    Task(task).hide_interruption();
                }
                if self.hold_from.is_some() {
                    self.tasks.entry(task).and_modify(|(_, state)| *state = State::Held);
                } else {
                    // After SIGSTOP and the like, it stays stopped as it would without a tracer.
                    Task(task).restart(if signal == libc::SIGTRAP { libc::PTRACE_CONT } else { PTRACE_LISTEN }, 0);
                }
                None
            }
            _ => Some(Change::Signalled { task, signal }),
        }
    }
}

impl Tasks for Attached {
    fn next_change(&mut self) -> io::Result<Change> {
        loop {
            let (task, has_ended) = match self.wait()? {
                Ok(found) => found,
                Err(change) => return Ok(change),
            };
            if task == self.alarm.pid() {
                self.alarm.kill()?;
                continue;
            }
            let status = Task(task).collect()?;
            if has_ended {
                self.tasks.remove(&task);
                if task == self.first {
                    self.exit = Some(Exit::from_status(status));
                }
                return Ok(Change::Gone { task, replaced: false });
            } else if let Some(change) = self.interpret_stop(task, status) {
                return Ok(change);
            }
        }
    }
}
