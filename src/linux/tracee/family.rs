//! A tracee with all the threads and processes that it starts. The thread that owns it must have no other children.

use std::collections::HashSet;
use std::time::Instant;
use std::{io, mem};

use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Interruption, Registers, Tracee, call_registers, call_result};
use crate::launch::Exit;
use crate::process_group::kill_group;
use crate::sysfs;

/// How a stop at a system call shows, with `PTRACE_O_TRACESYSGOOD`.
const SYSTEM_CALL_STOP: i32 = libc::SIGTRAP | 0x80;

/// A task that has stopped stays so until it is resumed.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// A new thread or process has stopped before its first instruction.
    Started { task: Pid, process: Pid },
    /// It has stopped before it gets a signal.
    Signalled { task: Pid, signal: i32 },
    /// It has stopped on its way out.
    Exiting(Pid),
    /// It has ended, or called `exec` and is no longer traced.
    Gone { task: Pid, replaced: bool },
    /// The first process has ended, and the rest have been killed.
    Finished { exit: Exit, interruption: Option<Interruption> },
}

/// Dropping it kills them all.
pub struct Family {
    first: Tracee,
    tasks: HashSet<Pid>,
    early_signals: Vec<(Pid, i32)>,
    deadline: Option<Instant>,
    exit: Option<Exit>,
    interruption: Option<Interruption>,
}

/// The next child or tracee of this thread, or the given one, that has something to report; and whether it has ended.
fn peek(task: Option<Pid>) -> io::Result<(Pid, bool)> {
    let (kind, id) = task.map_or((libc::P_ALL, 0), |task| (libc::P_PID, task.as_raw() as u32));
    let flags = libc::WEXITED | libc::WNOWAIT | libc::__WALL | libc::__WNOTHREAD;
    // SAFETY: `siginfo_t` is plain integers, for which zero is valid.
    let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
    // SAFETY: the pointer is to a live local variable.
    while let Err(errno) = Errno::result(unsafe { libc::waitid(kind, id, &mut info, flags) }) {
        if errno != Errno::EINTR {
            return Err(errno.into());
        }
    }
    // SAFETY: a successful `waitid` fills in `si_pid`.
    Ok((Pid::from_raw(unsafe { info.si_pid() }), info.si_code != libc::CLD_TRAPPED))
}

/// Reads or sets the signals that a task blocks.
fn signal_mask(request: libc::c_uint, task: Pid, mut mask: u64) -> Result<u64, Errno> {
    // SAFETY: both requests take the size of the mask, and a pointer to it.
    Errno::result(unsafe { libc::ptrace(request as _, task.as_raw(), size_of::<u64>(), &raw mut mask) }).map(|_| mask)
}

impl Family {
    /// The tracee stays stopped until it is resumed. Its `timeout` now bounds the whole run.
    pub fn follow(first: Tracee) -> io::Result<Self> {
        let births = Options::PTRACE_O_TRACECLONE | Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK;
        let ends = Options::PTRACE_O_EXITKILL | Options::PTRACE_O_TRACEEXIT | Options::PTRACE_O_TRACEEXEC;
        ptrace::setoptions(first.pid(), births | ends | Options::PTRACE_O_TRACESYSGOOD)?;
        let deadline = first.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Ok(Self {
            tasks: [first.pid()].into(),
            early_signals: Vec::new(),
            first,
            deadline,
            exit: None,
            interruption: None,
        })
    }

    pub fn registers(&self, task: Pid) -> Result<Registers, Errno> {
        ptrace::getregs(task)
    }

    pub fn set_registers(&self, task: Pid, registers: Registers) -> Result<(), Errno> {
        ptrace::setregs(task, registers)
    }

    /// Lets a task run on, with a signal or 0. It may just have been killed, which the next change shows.
    pub fn resume(&self, task: Pid, signal: i32) {
        // SAFETY: the request takes a signal number, and no pointer.
        unsafe { libc::ptrace(libc::PTRACE_CONT, task.as_raw(), 0usize, signal as usize) };
    }

    /// Makes a system call in a task that has just started, by way of the `syscall` instruction at `address`.
    pub fn system_call(&mut self, task: Pid, address: u64, number: i64, arguments: &[u64]) -> Result<u64, Errno> {
        let (saved, mask) = (self.registers(task)?, signal_mask(libc::PTRACE_GETSIGMASK, task, 0)?);
        signal_mask(libc::PTRACE_SETSIGMASK, task, u64::MAX)?;
        self.set_registers(task, Registers { rip: address, ..call_registers(saved, number, arguments) })?;
        let mut stops = 0;
        while stops < 2 {
            ptrace::syscall(task, None)?;
            if peek(Some(task)).is_ok_and(|(_, ended)| ended) {
                return Err(Errno::ESRCH);
            }
            let status = self.collect(task).map_err(|_| Errno::ESRCH)?;
            if status >> 16 == libc::PTRACE_EVENT_EXIT {
                return Err(Errno::ESRCH);
            }
            stops += u32::from(libc::WSTOPSIG(status) == SYSTEM_CALL_STOP);
        }
        let result = self.registers(task)?.rax;
        self.set_registers(task, saved)?;
        signal_mask(libc::PTRACE_SETSIGMASK, task, mask)?;
        call_result(result)
    }

    /// Takes the status that `peek` has seen.
    fn collect(&mut self, task: Pid) -> io::Result<i32> {
        if task == self.first.pid() {
            return Ok(self.first.child.next_status(0)?.unwrap_or_default());
        }
        let mut status = 0;
        // SAFETY: the pointer is to a live local variable.
        Errno::result(unsafe { libc::waitpid(task.as_raw(), &mut status, libc::__WALL) })?;
        Ok(status)
    }

    fn kill_all(&self) {
        if self.exit.is_none() {
            kill_group(self.first.pid());
        }
        for task in &self.tasks {
            let _ = kill(*task, Signal::SIGKILL);
            self.resume(*task, 0);
        }
    }

    pub fn next_change(&mut self) -> io::Result<Change> {
        loop {
            if let Some(exit) = self.exit.filter(|_| self.tasks.is_empty()) {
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
            self.resume(task, 0);
        }
    }

    fn interpret_stop(&mut self, task: Pid, status: i32) -> Option<Change> {
        let is_new = self.tasks.insert(task);
        match status >> 16 {
            libc::PTRACE_EVENT_EXIT => Some(Change::Exiting(task)),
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

impl Drop for Family {
    fn drop(&mut self) {
        self.kill_all();
        loop {
            match self.next_change() {
                Ok(Change::Started { .. } | Change::Signalled { .. } | Change::Exiting(_)) => self.kill_all(),
                Ok(Change::Gone { .. }) => {}
                Ok(Change::Finished { .. }) | Err(_) => return,
            }
        }
    }
}
