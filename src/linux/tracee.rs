//! A child under ptrace. Only its first thread is traced, and only the thread that launched it may use it.

mod family;

use std::fs::File;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use std::{fmt, io};

use nix::errno::Errno;
use nix::sys::ptrace::{self, Options, regset};
use nix::unistd::Pid;

use crate::cancel::Cancel;
use crate::launch::{Child, Exit, LaunchError, Program, signal_name};
use crate::wait::open_pidfd;
use crate::watchdog::Watchdog;
pub use family::{Change, Family};

pub type Registers = libc::user_regs_struct;
pub type FloatRegisters = libc::user_fpregs_struct;

const INT3: u8 = 0xcc;
const SYSCALL: [u8; 2] = [0x0f, 0x05];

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

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited { exit: Exit::Signal(signal), .. } => write!(f, "crashed with {}", signal_name(*signal)),
            Self::Exited { exit, .. } => write!(f, "{exit}, instead of returning"),
            Self::Interrupted { .. } => f.write_str("hangs: it timed out. If it is only slow, raise timeout"),
            Self::Replaced => f.write_str("called exec, which replaces the program; name the program that it runs"),
        }
    }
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

pub struct Tracee {
    watchdog: Watchdog,
    child: Child,
    memory: File,
    cancel: Cancel,
    last_fault: Option<Fault>,
    /// How long one `resume` or `step` may take.
    pub timeout: Option<Duration>,
    one_thread: PhantomData<*const ()>,
}

impl Tracee {
    /// Starts the program, stopped before its loader's first instruction.
    pub fn launch(program: &Program, timeout: Option<Duration>, cancel: &Cancel) -> Result<Self> {
        let mut child = program.start_traced()?;
        child.next_status(0)?;
        let pid = child.pid();
        ptrace::setoptions(
            pid,
            Options::PTRACE_O_EXITKILL | Options::PTRACE_O_TRACEEXIT | Options::PTRACE_O_TRACEEXEC,
        )?;
        Ok(Self {
            watchdog: Watchdog::new(pid, cancel.clone())?,
            child,
            memory: File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?,
            cancel: cancel.clone(),
            last_fault: None,
            timeout,
            one_thread: PhantomData,
        })
    }

    pub fn pid(&self) -> Pid {
        self.child.pid()
    }

    pub fn registers(&self) -> Result<Registers> {
        Ok(ptrace::getregs(self.pid())?)
    }

    pub fn set_registers(&self, registers: Registers) -> Result<()> {
        Ok(ptrace::setregs(self.pid(), registers)?)
    }

    pub fn float_registers(&self) -> Result<FloatRegisters> {
        Ok(ptrace::getregset::<regset::NT_PRFPREG>(self.pid())?)
    }

    pub fn read(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.memory.read_exact_at(&mut bytes, address)?;
        Ok(bytes)
    }

    /// Up to `length` bytes: as many as are mapped.
    pub fn read_some(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let read = self.memory.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(read);
        bytes
    }

    pub fn read_word(&self, address: u64) -> Result<u64> {
        let mut bytes = [0; 8];
        self.memory.read_exact_at(&mut bytes, address)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Writes to read-only memory too. The file behind it stays as it is.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.memory.write_all_at(bytes, address)?)
    }

    /// The run-time address of the program's ELF entry point.
    pub fn entry_point(&self) -> Result<u64> {
        let bytes = std::fs::read(format!("/proc/{}/auxv", self.pid()))?;
        let words: Vec<u64> = bytes.as_chunks::<8>().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
        let entry = words.chunks_exact(2).find(|pair| pair[0] == libc::AT_ENTRY).map(|pair| pair[1]);
        Ok(entry.ok_or_else(|| io::Error::other("its auxiliary vector has no entry point"))?)
    }

    /// Runs until an `int3`. Other signals are passed on to the program.
    pub fn resume(&mut self) -> Result<Registers> {
        self.run(libc::PTRACE_CONT)
    }

    /// Runs one instruction, or one round of a `rep`.
    pub fn step(&mut self) -> Result<Registers> {
        self.run(libc::PTRACE_SINGLESTEP)
    }

    /// Runs until the instruction at one of `addresses` is next.
    pub fn run_to(&mut self, addresses: &[u64]) -> Result<Registers> {
        let originals = addresses.iter().map(|address| self.read(*address, 1)).collect::<Result<Vec<_>>>()?;
        addresses.iter().try_for_each(|address| self.write(*address, &[INT3]))?;
        let mut registers = self.resume()?;
        addresses.iter().zip(&originals).try_for_each(|(address, original)| self.write(*address, original))?;
        registers.rip -= 1;
        if !addresses.contains(&registers.rip) {
            return Err(Self::stray_trap(&registers));
        }
        self.set_registers(registers)?;
        Ok(registers)
    }

    /// The error for an `int3` of the program's own, which would have killed it.
    pub fn stray_trap(at: &Registers) -> TraceError {
        let fault = Fault { signal: libc::SIGTRAP, instruction: at.rip, stack: at.rsp, address: None };
        TraceError::Ended(End::Exited { exit: Exit::Signal(libc::SIGTRAP), fault: Some(fault) })
    }

    /// Makes a system call in the program, and leaves its registers and code as they were.
    pub fn system_call(&mut self, number: i64, arguments: &[u64]) -> Result<std::result::Result<u64, Errno>> {
        let saved = self.registers()?;
        let code = self.read(saved.rip, SYSCALL.len())?;
        let call = call_registers(saved, number, arguments);
        self.write(saved.rip, &SYSCALL)?;
        self.set_registers(call)?;
        // The first step may only leave the system call that it stopped in, or enter a signal handler.
        let mut after = self.step()?;
        while after.rip != saved.rip + SYSCALL.len() as u64 {
            if after.rip == saved.rip {
                self.set_registers(call)?;
            }
            after = self.step()?;
        }
        self.write(saved.rip, &code)?;
        self.set_registers(saved)?;
        Ok(call_result(after.rax))
    }

    /// A copy of one of the program's descriptors. It needs Linux 5.6.
    pub fn copy_descriptor(&self, descriptor: u64) -> std::result::Result<OwnedFd, Errno> {
        copy_descriptor(self.pid(), descriptor)
    }

    fn run(&mut self, request: libc::c_uint) -> Result<Registers> {
        let deadline = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut signal = 0;
        loop {
            if self.cancel.is_requested() {
                return Err(TraceError::Ended(End::Interrupted { why: Interruption::Cancelled, instruction: None }));
            }
            // A failure means that it was just killed, which the wait reports.
            // SAFETY: these requests take a signal number, and no pointer.
            unsafe { libc::ptrace(request as _, self.pid().as_raw(), 0usize, signal as usize) };
            let (status, interruption) = self.watchdog.guard(deadline, || self.child.next_status(0));
            let status = status?.unwrap_or_default();
            if let Some(why) = interruption {
                return Err(TraceError::Ended(End::Interrupted {
                    why,
                    instruction: self.registers().ok().map(|r| r.rip),
                }));
            }
            if !libc::WIFSTOPPED(status) {
                return Err(self.exited(status));
            }
            signal = match (status >> 16, libc::WSTOPSIG(status)) {
                (libc::PTRACE_EVENT_EXIT, _) => return Err(self.exited(ptrace::getevent(self.pid())? as i32)),
                (libc::PTRACE_EVENT_EXEC, _) => return Err(TraceError::Ended(End::Replaced)),
                (_, libc::SIGTRAP) => return self.registers(),
                (_, libc::SIGSTOP | libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU) => 0,
                (_, signal) => {
                    self.last_fault = self.fault(signal);
                    signal
                }
            };
        }
    }

    fn fault(&self, signal: i32) -> Option<Fault> {
        let (registers, info) = (self.registers().ok()?, ptrace::getsiginfo(self.pid()).ok()?);
        let is_page_fault =
            matches!(signal, libc::SIGSEGV | libc::SIGBUS) && (1..libc::SI_KERNEL).contains(&info.si_code);
        // SAFETY: the kernel fills in `si_addr` for these signals and codes.
        let address = is_page_fault.then(|| unsafe { info.si_addr() } as u64);
        Some(Fault { signal, instruction: registers.rip, stack: registers.rsp, address })
    }

    fn exited(&self, status: i32) -> TraceError {
        let exit = Exit::from_status(status);
        TraceError::Ended(End::Exited {
            exit,
            fault: self.last_fault.filter(|fault| exit == Exit::Signal(fault.signal)),
        })
    }
}

fn call_registers(saved: Registers, number: i64, arguments: &[u64]) -> Registers {
    let mut call = Registers { rax: number as u64, orig_rax: u64::MAX, ..saved };
    let slots = [&mut call.rdi, &mut call.rsi, &mut call.rdx, &mut call.r10, &mut call.r8, &mut call.r9];
    slots.into_iter().zip(arguments.iter().chain(&[0; 6])).for_each(|(slot, argument)| *slot = *argument);
    call
}

fn call_result(value: u64) -> std::result::Result<u64, Errno> {
    match value as i64 {
        error @ -4095..0 => Err(Errno::from_raw(-error as i32)),
        _ => Ok(value),
    }
}

/// A copy of a descriptor of a traced process. It needs Linux 5.6.
pub fn copy_descriptor(process: Pid, descriptor: u64) -> std::result::Result<OwnedFd, Errno> {
    let process = open_pidfd(process)?;
    // SAFETY: the call takes only integers.
    let copy = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), descriptor, 0) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy as i32) })
}
