//! One thread that is stopped under ptrace.

use std::{io, mem};

use nix::errno::Errno;
use nix::sys::ptrace::{self, regset};
use nix::unistd::Pid;

pub type Registers = libc::user_regs_struct;
pub type FloatRegisters = libc::user_fpregs_struct;

/// The signal number of a stop at a system call, with `PTRACE_O_TRACESYSGOOD`.
pub(super) const SYSTEM_CALL_STOP: i32 = libc::SIGTRAP | 0x80;
/// The register set that holds the whole `xsave` area, and where the upper halves of `ymm0` to `ymm15` are in it.
const NT_X86_XSTATE: usize = 0x202;
const YMM_UPPER_HALVES: std::ops::Range<usize> = 576..832;
const PTRACE_GET_RSEQ_CONFIGURATION: libc::c_uint = 0x420f;

/// The kernel's own results for an interrupted system call that it will make again: `ERESTARTSYS` and `ERESTARTNOINTR`,
/// `ERESTARTNOHAND`, and `ERESTART_RESTARTBLOCK`, which goes on by way of `restart_syscall`.
const RESTART: [i64; 2] = [-512, -513];
const RESTART_UNLESS_HANDLED: i64 = -514;
const RESTART_WITH_TIME_LEFT: i64 = -516;
const SYSCALL_SIZE: u64 = 2;

/// Its methods work only on the thread that traces it, and only while it is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Task(pub Pid);

impl Task {
    pub fn registers(self) -> Result<Registers, Errno> {
        ptrace::getregs(self.0)
    }

    pub fn set_registers(self, registers: Registers) -> Result<(), Errno> {
        ptrace::setregs(self.0, registers)
    }

    pub fn float_registers(self) -> Result<FloatRegisters, Errno> {
        ptrace::getregset::<regset::NT_PRFPREG>(self.0)
    }

    /// `ymm0` to `ymm15`. On a CPU without AVX their upper halves are zero.
    pub fn vector_registers(self) -> Result<[[u8; 32]; 16], Errno> {
        let lower: Vec<u8> = self.float_registers()?.xmm_space.iter().flat_map(|word| word.to_le_bytes()).collect();
        let mut state = [0u8; YMM_UPPER_HALVES.end];
        let mut buffer = libc::iovec { iov_base: state.as_mut_ptr().cast(), iov_len: state.len() };
        // SAFETY: the kernel writes at most `iov_len` bytes to `state`, and the new length to `buffer`.
        unsafe { libc::ptrace(libc::PTRACE_GETREGSET, self.0.as_raw(), NT_X86_XSTATE, &raw mut buffer) };
        let upper = &state[YMM_UPPER_HALVES];
        Ok(std::array::from_fn(|number| {
            std::array::from_fn(
                |byte| if byte < 16 { lower[16 * number + byte] } else { upper[16 * number + byte - 16] },
            )
        }))
    }

    /// The memory that the kernel writes the current CPU to, if the thread has registered any. It needs Linux 5.13.
    pub fn restartable_sequence_area(self) -> Option<std::ops::Range<u64>> {
        // The address, the size and a signature, and flags.
        let mut answer = [0u64; 3];
        let request = PTRACE_GET_RSEQ_CONFIGURATION as _;
        // SAFETY: the request takes the size of the buffer, and writes no more than that to it.
        let result = unsafe { libc::ptrace(request, self.0.as_raw(), size_of_val(&answer), answer.as_mut_ptr()) };
        (result > 0 && answer[0] != 0).then(|| answer[0]..answer[0] + (answer[1] & 0xffff_ffff))
    }

    /// Lets it run on, with a signal or 0. It may just have been killed, which the next wait shows.
    pub fn resume(self, signal: i32) {
        self.restart(libc::PTRACE_CONT, signal);
    }

    pub(super) fn restart(self, request: libc::c_uint, signal: i32) {
        // SAFETY: the requests that restart a tracee take a signal number, and no pointer.
        unsafe { libc::ptrace(request as _, self.0.as_raw(), 0usize, signal as usize) };
    }

    /// Makes a system call by way of the `syscall` instruction at `instruction`, and leaves the registers as they were.
    /// Signals wait meanwhile. A thread that has ended gives `ESRCH`.
    pub fn system_call(self, instruction: u64, number: i64, arguments: &[u64]) -> Result<u64, Errno> {
        self.system_call_on(self.registers()?.rsp, instruction, number, arguments)
    }

    /// The same, with another stack pointer meanwhile.
    pub fn system_call_on(self, stack: u64, instruction: u64, number: i64, arguments: &[u64]) -> Result<u64, Errno> {
        let (saved, blocked) = (self.registers()?, self.blocked_signals()?);
        let mut call = Registers { rip: instruction, rsp: stack, rax: number as u64, orig_rax: u64::MAX, ..saved };
        let slots = [&mut call.rdi, &mut call.rsi, &mut call.rdx, &mut call.r10, &mut call.r8, &mut call.r9];
        for (position, slot) in slots.into_iter().enumerate() {
            *slot = arguments.get(position).copied().unwrap_or(0);
        }
        // Signals are blocked only while it is at `instruction`, whose code may unblock them if the tracer dies.
        self.set_registers(call)?;
        self.signal_mask(libc::PTRACE_SETSIGMASK, u64::MAX)?;
        // It stops once on the way into the kernel, and once on the way out.
        let mut stops = 0;
        while stops < 2 {
            ptrace::syscall(self.0, None)?;
            let status = self.next_stop().ok_or(Errno::ESRCH)?;
            if status >> 16 == libc::PTRACE_EVENT_EXIT {
                return Err(Errno::ESRCH);
            }
            stops += u32::from(libc::WSTOPSIG(status) == SYSTEM_CALL_STOP);
        }
        let result = self.registers()?.rax;
        self.signal_mask(libc::PTRACE_SETSIGMASK, blocked)?;
        self.set_registers(saved)?;
        match result as i64 {
            error @ -4095..0 => Err(Errno::from_raw(-error as i32)),
            _ => Ok(result),
        }
    }

    pub fn blocked_signals(self) -> Result<u64, Errno> {
        self.signal_mask(libc::PTRACE_GETSIGMASK, 0)
    }

    /// Takes a thread whose system call was interrupted back to before that call, as the kernel would on resuming it.
    /// It gives the registers, which then no longer depend on the kind of stop.
    pub fn rewind_system_call(self) -> Result<Registers, Errno> {
        let mut registers = self.registers()?;
        let number = match registers.rax as i64 {
            _ if (registers.orig_rax as i64) < 0 => return Ok(registers),
            result if RESTART.contains(&result) || result == RESTART_UNLESS_HANDLED => registers.orig_rax,
            RESTART_WITH_TIME_LEFT => libc::SYS_restart_syscall as u64,
            _ => return Ok(registers),
        };
        (registers.rax, registers.orig_rax, registers.rip) = (number, u64::MAX, registers.rip - SYSCALL_SIZE);
        self.set_registers(registers).map(|()| registers)
    }

    /// A stop makes `epoll_wait` and some other calls fail with `EINTR`. This has the kernel make them again instead.
    pub(super) fn hide_interruption(self) {
        const CANNOT_BE_REPEATED: [i64; 2] = [libc::SYS_close, libc::SYS_connect];
        if let Ok(registers) = self.registers()
            && let number @ 0.. = registers.orig_rax as i64
            && registers.rax as i64 == -i64::from(libc::EINTR)
            && !CANNOT_BE_REPEATED.contains(&number)
        {
            // That fails only if the thread has just been killed.
            let _ = self.set_registers(Registers { rax: RESTART_UNLESS_HANDLED as u64, ..registers });
        }
    }

    /// The status of its next stop. If it ends instead, that is left for its owner to collect.
    pub(super) fn next_stop(self) -> Option<i32> {
        let (_, has_ended) = peek(Some(self.0)).ok()?;
        if has_ended { None } else { self.collect().ok() }
    }

    /// Takes the status that `peek` has seen.
    pub(super) fn collect(self) -> io::Result<i32> {
        let mut status = 0;
        // SAFETY: the pointer is to a live local variable.
        Errno::result(unsafe { libc::waitpid(self.0.as_raw(), &mut status, libc::__WALL) })?;
        Ok(status)
    }

    /// Reads or sets the signals that it blocks.
    fn signal_mask(self, request: libc::c_uint, mut mask: u64) -> Result<u64, Errno> {
        // SAFETY: both requests take the size of the mask, and a pointer to it.
        Errno::result(unsafe { libc::ptrace(request as _, self.0.as_raw(), size_of::<u64>(), &raw mut mask) })?;
        Ok(mask)
    }
}

/// Waits until `task`, or else any child or tracee of this thread, has something to report. It gives that task, and
/// whether it has ended.
pub(super) fn peek(task: Option<Pid>) -> io::Result<(Pid, bool)> {
    peek_with(task, 0)
}

/// The same for any task, without waiting.
pub(super) fn try_peek() -> io::Result<Option<(Pid, bool)>> {
    match peek_with(None, libc::WNOHANG) {
        Ok((task, has_ended)) => Ok((task.as_raw() != 0).then_some((task, has_ended))),
        Err(error) if error.raw_os_error() == Some(libc::ECHILD) => Ok(None),
        Err(error) => Err(error),
    }
}

fn peek_with(task: Option<Pid>, flags: i32) -> io::Result<(Pid, bool)> {
    let (kind, id) = task.map_or((libc::P_ALL, 0), |task| (libc::P_PID, task.as_raw() as u32));
    let flags = flags | libc::WEXITED | libc::WNOWAIT | libc::__WALL | libc::__WNOTHREAD;
    // SAFETY: `siginfo_t` is plain integers, for which zero is valid.
    let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
    // SAFETY: the pointer is to a live local variable.
    while let Err(errno) = Errno::result(unsafe { libc::waitid(kind, id, &mut info, flags) }) {
        if errno != Errno::EINTR {
            return Err(errno.into());
        }
    }
    // SAFETY: a successful `waitid` fills in `si_pid`, or leaves it zero.
    Ok((Pid::from_raw(unsafe { info.si_pid() }), info.si_code != libc::CLD_TRAPPED))
}
