//! A process under ptrace. Only its first thread is traced, and only the thread that launched it may use it.

mod attached;
mod family;
mod memory;
mod task;

use std::marker::PhantomData;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{fmt, io};

pub use attached::Attached;
pub use family::{Change, Family, Tasks};
pub use memory::Memory;
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use task::SYSTEM_CALL_STOP;
pub use task::{FloatRegisters, Registers, Task};

use crate::cancel::Cancel;
use crate::launch::{Child, Exit, LaunchError, Program, signal_name};
use crate::wait::open_pidfd;
use crate::watchdog::Watchdog;

const OPTIONS: Options = Options::PTRACE_O_EXITKILL
    .union(Options::PTRACE_O_TRACEEXIT)
    .union(Options::PTRACE_O_TRACEEXEC)
    .union(Options::PTRACE_O_TRACESYSGOOD);
/// The `si_code` of a SIGSYS that a seccomp filter sent.
const SYS_SECCOMP: i32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    TimedOut,
    Cancelled,
}

/// A signal as it arrived.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub signal: i32,
    pub instruction: u64,
    pub stack: u64,
    /// The memory that could not be reached, for a page fault.
    pub address: Option<u64>,
}

/// Why a tracee will not run on. Its memory can usually still be read.
#[derive(Clone, Copy, Debug)]
pub enum End {
    /// `fault` is the signal that killed it, if that came to the traced thread.
    Exited {
        exit: Exit,
        fault: Option<Fault>,
    },
    Interrupted {
        why: Interruption,
        instruction: Option<u64>,
    },
    /// It called `exec`.
    Replaced,
    /// Its seccomp filter stopped this system call, which therefore had no effect.
    Forbidden {
        number: i64,
        arguments: [u64; 6],
    },
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited { exit: Exit::Signal(signal), .. } => write!(f, "crashed with {}", signal_name(*signal)),
            Self::Exited { exit, .. } => write!(f, "{exit}, instead of returning"),
            Self::Interrupted { .. } => f.write_str("hangs: it timed out. If it is only slow, raise timeout"),
            Self::Replaced => f.write_str("called exec, which replaces the program; name the program that it runs"),
            Self::Forbidden { number, .. } => match syscalls::Sysno::new(*number as usize) {
                Some(name) => write!(f, "makes the system call {name}"),
                None => write!(f, "makes the system call {number}"),
            },
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("the program {0}")]
    Ended(End),
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error("cannot control the program: {0}")]
    System(#[from] io::Error),
}

impl TraceError {
    pub fn is_cancellation(&self) -> bool {
        matches!(self, Self::Ended(End::Interrupted { why: Interruption::Cancelled, .. }))
    }
}

impl From<Errno> for TraceError {
    fn from(errno: Errno) -> Self {
        Self::System(errno.into())
    }
}

type Result<T> = std::result::Result<T, TraceError>;

/// What a tracee asked of the kernel while it was watched.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    pub made_system_call: bool,
    pub started_thread: bool,
    /// How often it stopped for its tracer. The kernel counts each stop as a voluntary context switch.
    pub stops: u64,
}

/// Dropping it kills the process.
pub struct Tracee {
    watchdog: Watchdog,
    child: Child,
    cancel: Cancel,
    last_fault: Option<Fault>,
    /// How long one `resume` or `step` may take.
    pub timeout: Option<Duration>,
    /// Whether perfql has given it a seccomp filter. If not, a SIGSYS is the program's own business.
    pub is_confined: bool,
    one_thread: PhantomData<*const ()>,
}

impl Tracee {
    /// Starts the program, stopped before its loader's first instruction.
    pub fn launch(program: &Program, timeout: Option<Duration>, cancel: &Cancel) -> Result<Self> {
        Self::after_first_stop(program.start_traced()?, timeout, cancel)
    }

    /// Forks a stopped thread, by way of the `syscall` instruction at `instruction`. The copy has only that thread,
    /// with its registers, and is stopped too. It leads a process group of its own.
    pub fn fork(task: Task, instruction: u64, timeout: Option<Duration>, cancel: &Cancel) -> Result<Self> {
        // With CLONE_PARENT the program has no new child, so it never gets a SIGCHLD that it does not expect.
        let flags = libc::CLONE_PARENT | libc::CLONE_PTRACE | libc::SIGCHLD;
        let pid = Pid::from_raw(task.system_call(instruction, libc::SYS_clone, &[flags as u64])? as i32);
        let copy = Self::after_first_stop(Child::adopt(pid), timeout, cancel)?;
        copy.task().set_registers(Registers { orig_rax: u64::MAX, ..task.registers()? })?;
        // It was forked with all signals blocked, and stays so: no timer or signal of the program's is meant for it.
        copy.task().system_call(instruction, libc::SYS_setpgid, &[0, 0])?;
        Ok(copy)
    }

    fn after_first_stop(mut child: Child, timeout: Option<Duration>, cancel: &Cancel) -> Result<Self> {
        child.next_status(0)?;
        ptrace::setoptions(child.pid(), OPTIONS)?;
        Ok(Self {
            watchdog: Watchdog::new(child.pid(), cancel.clone())?,
            child,
            cancel: cancel.clone(),
            last_fault: None,
            timeout,
            is_confined: false,
            one_thread: PhantomData,
        })
    }

    pub fn pid(&self) -> Pid {
        self.child.pid()
    }

    pub fn task(&self) -> Task {
        Task(self.pid())
    }

    /// Runs until an `int3`. Other signals are passed on to the program.
    pub fn resume(&mut self) -> Result<Registers> {
        self.run(libc::PTRACE_CONT, &mut Activity::default())
    }

    /// Runs one instruction, or one round of a `rep`.
    pub fn step(&mut self) -> Result<Registers> {
        self.run(libc::PTRACE_SINGLESTEP, &mut Activity::default())
    }

    /// Like `resume`, and notes in `activity` what the program does meanwhile.
    pub fn resume_watching(&mut self, activity: &mut Activity) -> Result<Registers> {
        ptrace::setoptions(self.pid(), OPTIONS | Options::PTRACE_O_TRACECLONE)?;
        let registers = self.run(libc::PTRACE_SYSCALL, activity)?;
        ptrace::setoptions(self.pid(), OPTIONS)?;
        Ok(registers)
    }

    /// The error for an `int3` of the program's own, which would have killed it.
    pub fn stray_trap(at: &Registers) -> TraceError {
        let fault = Fault { signal: libc::SIGTRAP, instruction: at.rip, stack: at.rsp, address: None };
        TraceError::Ended(End::Exited { exit: Exit::Signal(libc::SIGTRAP), fault: Some(fault) })
    }

    fn run(&mut self, mut request: libc::c_uint, activity: &mut Activity) -> Result<Registers> {
        let deadline = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let (task, mut signal) = (self.task(), 0);
        loop {
            if self.cancel.is_requested() {
                return Err(TraceError::Ended(End::Interrupted { why: Interruption::Cancelled, instruction: None }));
            }
            task.restart(request, std::mem::take(&mut signal));
            let (status, interruption) = self.watchdog.guard(deadline, || self.child.next_status(0));
            let status = status?.unwrap_or_default();
            if let Some(why) = interruption {
                let instruction = task.registers().ok().map(|registers| registers.rip);
                return Err(TraceError::Ended(End::Interrupted { why, instruction }));
            }
            if !libc::WIFSTOPPED(status) {
                return Err(self.exited(status));
            }
            activity.stops += 1;
            match (status >> 16, libc::WSTOPSIG(status)) {
                (libc::PTRACE_EVENT_EXIT, _) => return Err(self.exited(ptrace::getevent(task.0)? as i32)),
                (libc::PTRACE_EVENT_EXEC, _) => return Err(TraceError::Ended(End::Replaced)),
                (libc::PTRACE_EVENT_CLONE, _) => {
                    activity.started_thread = true;
                    self.release_new_thread()?;
                }
                // One is all that is asked about, and stopping at each of the rest would be slow.
                (_, SYSTEM_CALL_STOP) => (activity.made_system_call, request) = (true, libc::PTRACE_CONT),
                (_, libc::SIGTRAP) => return Ok(task.registers()?),
                (_, libc::SIGSTOP | libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU) => {}
                (_, libc::SIGSYS) if self.is_confined && ptrace::getsiginfo(task.0)?.si_code == SYS_SECCOMP => {
                    let Registers { orig_rax, rdi, rsi, rdx, r10, r8, r9, .. } = task.registers()?;
                    let arguments = [rdi, rsi, rdx, r10, r8, r9];
                    return Err(TraceError::Ended(End::Forbidden { number: orig_rax as i64, arguments }));
                }
                (_, other) => (self.last_fault, signal) = (self.fault(other), other),
            }
        }
    }

    /// Stops tracing the thread that a clone event announced, and stops asking for such events.
    fn release_new_thread(&self) -> Result<()> {
        let thread = Task(Pid::from_raw(ptrace::getevent(self.pid())? as i32));
        if libc::WIFSTOPPED(thread.collect()?) {
            ptrace::detach(thread.0, None)?;
        }
        Ok(ptrace::setoptions(self.pid(), OPTIONS)?)
    }

    fn fault(&self, signal: i32) -> Option<Fault> {
        let (registers, info) = (self.task().registers().ok()?, ptrace::getsiginfo(self.pid()).ok()?);
        let is_page_fault =
            matches!(signal, libc::SIGSEGV | libc::SIGBUS) && (1..libc::SI_KERNEL).contains(&info.si_code);
        // SAFETY: the kernel fills in `si_addr` for these signals and codes.
        let address = is_page_fault.then(|| unsafe { info.si_addr() } as u64);
        Some(Fault { signal, instruction: registers.rip, stack: registers.rsp, address })
    }

    fn exited(&self, status: i32) -> TraceError {
        let exit = Exit::from_status(status);
        let fault = self.last_fault.filter(|fault| exit == Exit::Signal(fault.signal));
        TraceError::Ended(End::Exited { exit, fault })
    }
}

/// The run-time address of the ELF entry point of a process's executable.
pub fn entry_point(process: Pid) -> io::Result<u64> {
    let bytes = std::fs::read(format!("/proc/{process}/auxv"))?;
    let words: Vec<u64> = bytes.as_chunks::<8>().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    let entry = words.chunks_exact(2).find(|pair| pair[0] == libc::AT_ENTRY).map(|pair| pair[1]);
    entry.ok_or_else(|| io::Error::other("its auxiliary vector has no entry point"))
}

/// The time that all the threads of a process have spent on a CPU.
pub fn cpu_time(process: Pid) -> Option<Duration> {
    nix::time::clock_getcpuclockid(process).and_then(nix::time::clock_gettime).ok().map(Duration::from)
}

/// A copy of a descriptor of a traced process. It needs Linux 5.6.
pub fn copy_descriptor(process: Pid, descriptor: u64) -> std::result::Result<OwnedFd, Errno> {
    let process = open_pidfd(process)?;
    // SAFETY: the call takes only integers.
    let copy = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), descriptor, 0) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy as i32) })
}
