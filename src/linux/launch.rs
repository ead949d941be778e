//! Starts programs so that none outlives its owner.

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem, ptr};

use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{ForkResult, Pid, fork, setpgid};

use crate::ballast::{self, Ballast};
use crate::last_calls::{self, SystemCall, addresses_of};
use crate::process_group::{Lifeline, kill_group};

/// What to run. It can be started many times.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub path: PathBuf,
    /// The whole `argv`, the program's name first.
    pub args: Vec<OsString>,
    /// Added to perfql's own environment.
    pub env: Vec<(OsString, OsString)>,
    pub cwd: Option<PathBuf>,
    /// Opened anew at each start; /dev/null by default.
    pub stdin: Option<PathBuf>,
    pub stdout: Output,
    pub stderr: Output,
}

#[derive(Clone, Debug, Default)]
pub enum Output {
    #[default]
    Null,
    Inherit,
    /// Every start of the program writes on from where the last one stopped.
    File(Arc<File>),
}

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("cannot run {}: {}{}", path.display(), errno.desc(), exec_hint(*errno))]
    Exec { path: PathBuf, errno: Errno },
    #[error("cannot {action} {}: {source}", path.display())]
    Path { action: &'static str, path: PathBuf, source: io::Error },
    #[error(
        "cannot trace the program ({0}). perfql needs ptrace on its own children: set kernel.yama.ptrace_scope to 1 or \
         less, allow ptrace in the container, and do not run perfql under `strace -f`"
    )]
    Trace(Errno),
    #[error("an argument or environment variable holds a NUL character")]
    Nul(#[from] std::ffi::NulError),
    #[error("cannot start a process: {0}{hint}", hint = limit_hint(.0))]
    System(#[from] io::Error),
}

fn limit_hint(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EMFILE) => ". Raise the limit on open files with `ulimit -n`",
        Some(libc::EAGAIN) => ". Raise the limit on processes with `ulimit -u`",
        _ => "",
    }
}

fn exec_hint(errno: Errno) -> &'static str {
    match errno {
        Errno::EACCES => ". Make it executable with chmod +x, on a file system that allows it",
        Errno::ENOENT => ". The file is missing, or the loader or interpreter that it names is",
        Errno::ENOEXEC => ". It is not a program for this machine, or is a script without a #! line",
        _ => "",
    }
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    pub(crate) fn from_status(status: i32) -> Self {
        if libc::WIFSIGNALED(status) {
            Self::Signal(libc::WTERMSIG(status))
        } else {
            Self::Code(libc::WEXITSTATUS(status))
        }
    }

    /// As a shell reports it: 128 plus the number of a signal.
    pub fn code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => write!(f, "was killed by {}", signal_name(signal)),
        }
    }
}

pub fn signal_name(signal: i32) -> String {
    Signal::try_from(signal).map_or_else(|_| format!("signal {signal}"), |signal| signal.as_str().to_owned())
}

/// A process's end, with what it and the children that it waited for used.
#[derive(Clone, Copy, Debug)]
pub struct Finished {
    pub exit: Exit,
    pub user_time: Duration,
    pub system_time: Duration,
    pub max_rss_bytes: u64,
}

/// A started process, the leader of its own process group. Dropping it kills the group, and so does any end of this
/// process. The kernel also kills the leader when the thread that started it ends.
#[derive(Debug)]
pub struct Child {
    pid: Pid,
    finished: Option<Finished>,
    lifeline: Option<Lifeline>,
}

/// A process that waits just before its `exec`, so that counters can be opened on it.
#[derive(Debug)]
pub struct HeldChild {
    child: Child,
    go: PipeWriter,
    failure: PipeReader,
    program: Program,
}

/// What a child that could not start reports, before its errno.
const FAILED_CHDIR: i32 = 1;
const FAILED_TRACE: i32 = 2;
const FAILED_EXEC: i32 = 3;
const NOT_RELEASED: i32 = 4;
/// How many of a child's last system calls are not for dropping its memory, at most.
const OWN_CALLS: usize = 5;

impl Program {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self { args: vec![path.clone().into()], path, ..Self::default() }
    }

    pub fn start_held(&self) -> Result<HeldChild, LaunchError> {
        self.fork(false)
    }

    /// The child stops with SIGTRAP after its `exec`.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn start_traced(&self) -> Result<Child, LaunchError> {
        self.fork(true)?.release()
    }

    fn environment(&self) -> Result<Vec<CString>, LaunchError> {
        let inherited = std::env::vars_os().filter(|(name, _)| !self.env.iter().any(|(set, _)| set == name));
        let assignment = |(name, value): (OsString, OsString)| [name.as_bytes(), b"=", value.as_bytes()].concat();
        Ok(inherited.chain(self.env.iter().cloned()).map(assignment).map(CString::new).collect::<Result<_, _>>()?)
    }

    fn fork(&self, traced: bool) -> Result<HeldChild, LaunchError> {
        let c_string = |text: &OsStr| CString::new(text.as_bytes());
        let pointers = |all: &[CString]| all.iter().map(|s| s.as_ptr()).chain([ptr::null()]).collect::<Vec<_>>();
        let path = c_string(self.path.as_os_str())?;
        let cwd = self.cwd.as_ref().map(|cwd| c_string(cwd.as_os_str())).transpose()?;
        let args = self.args.iter().map(|arg| c_string(arg)).collect::<Result<Vec<_>, _>>()?;
        let env = self.environment()?;
        let (argv, envp) = (pointers(&args), pointers(&env));

        let null = File::options().read(true).write(true).open("/dev/null")?;
        let open = |path: &PathBuf| {
            File::open(path).map_err(|source| LaunchError::Path { action: "read", path: path.clone(), source })
        };
        let stdin = self.stdin.as_ref().map(open).transpose()?;
        let descriptor = |output: &Output, own| match output {
            Output::Null => null.as_raw_fd(),
            Output::Inherit => own,
            Output::File(file) => file.as_raw_fd(),
        };
        let streams =
            [stdin.as_ref().unwrap_or(&null).as_raw_fd(), descriptor(&self.stdout, 1), descriptor(&self.stderr, 2)];
        let (wait, go) = io::pipe()?;
        let (mut failure, report) = io::pipe()?;
        let parent = Pid::this();
        // What goes through the pipes to say "ready" and "go".
        let mut byte = Box::new([1u8]);
        let texts = args.iter().chain(&env).chain([&path]).map(|text| addresses_of(text.as_bytes_with_nul()));
        let mut kept: Vec<_> = texts.chain([addresses_of(&argv), addresses_of(&envp), addresses_of(&*byte)]).collect();
        let ballast = if traced { Ballast::default() } else { Ballast::find() };
        // It is never grown, so that it stays among the bytes that are kept.
        let mut calls = Vec::with_capacity(ballast.most_calls(kept.len() + 1) + OWN_CALLS);
        kept.push(addresses_of(calls.spare_capacity_mut()));
        ballast.shed(kept, &mut calls);

        // SAFETY: the child makes only async-signal-safe calls, on data prepared above, until it execs or exits.
        match unsafe { fork() }.map_err(io::Error::from)? {
            ForkResult::Parent { child } => {
                // Both sides set the group, so that it exists whichever runs first.
                let _ = setpgid(child, child);
                drop((report, wait));
                let mut child = Child { pid: child, finished: None, lifeline: None };
                child.lifeline = Some(Lifeline::to(child.pid, Signal::SIGKILL)?);
                // The first byte says that the child is ready, and any more say why it failed.
                let _ = failure.read_exact(&mut [0]);
                Ok(HeldChild { child, go, failure, program: self.clone() })
            }
            // SAFETY: as above; the pointers are to NUL-terminated strings and arrays that are still alive.
            ForkResult::Child => unsafe {
                libc::setpgid(0, 0);
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                if libc::getppid() != parent.as_raw() {
                    libc::_exit(127);
                }
                // Rust ignores SIGPIPE, and that and a blocked signal would be inherited.
                libc::signal(libc::SIGPIPE, libc::SIG_DFL);
                libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut());
                for (number, stream) in (0..).zip(streams) {
                    libc::dup2(stream, number);
                }
                if cwd.as_ref().is_some_and(|cwd| libc::chdir(cwd.as_ptr()) != 0) {
                    let message = [FAILED_CHDIR, Errno::last_raw()];
                    libc::write(report.as_raw_fd(), byte.as_ptr().cast(), 1);
                    libc::write(report.as_raw_fd(), message.as_ptr().cast(), size_of_val(&message));
                    libc::_exit(127);
                }
                libc::close(go.as_raw_fd());
                let byte = byte.as_mut_ptr().expose_provenance();
                if !traced {
                    calls.push(ballast::reset_peak());
                }
                calls.push(SystemCall::new(libc::SYS_write, &[report.as_raw_fd() as usize, byte, 1]));
                let wait = SystemCall::new(libc::SYS_read, &[wait.as_raw_fd() as usize, byte, 1]);
                calls.push(wait.must_give(1, NOT_RELEASED));
                if traced {
                    // A crash is reported as an error, and leaves no core file.
                    libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
                    let trace = SystemCall::new(libc::SYS_ptrace, &[libc::PTRACE_TRACEME as usize]);
                    calls.push(trace.must_give(0, FAILED_TRACE));
                }
                let (argv, envp) = (argv.as_ptr().expose_provenance(), envp.as_ptr().expose_provenance());
                let exec = SystemCall::new(libc::SYS_execve, &[path.as_ptr().expose_provenance(), argv, envp]);
                calls.push(exec.must_give(0, FAILED_EXEC));
                last_calls::make(&mut calls, report.as_raw_fd())
            },
        }
    }
}

impl HeldChild {
    pub fn pid(&self) -> Pid {
        self.child.pid
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn kill(&mut self) -> io::Result<Finished> {
        self.child.kill()
    }

    /// Lets it `exec`, and returns once it has.
    pub fn release(mut self) -> Result<Child, LaunchError> {
        // A child that has already failed has closed the pipe, and says why below.
        let _ = self.go.write_all(&[1]);
        let mut message = Vec::new();
        self.failure.read_to_end(&mut message)?;
        let ([step, errno], _) = message.as_chunks::<4>() else { return Ok(self.child) };
        let errno = Errno::from_raw(i32::from_ne_bytes(*errno));
        let Program { path, cwd, .. } = self.program;
        Err(match i32::from_ne_bytes(*step) {
            FAILED_CHDIR => LaunchError::Path { action: "enter", path: cwd.unwrap_or_default(), source: errno.into() },
            FAILED_TRACE => LaunchError::Trace(errno),
            _ => LaunchError::Exec { path, errno },
        })
    }
}

impl Child {
    /// Takes charge of a process that this thread traces, but did not start.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn adopt(pid: Pid) -> Self {
        Self { pid, finished: None, lifeline: None }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Kills its group, and waits for it to end.
    pub fn kill(&mut self) -> io::Result<Finished> {
        loop {
            if let Some(finished) = self.finished {
                return Ok(finished);
            }
            kill_group(self.pid);
            // A traced process stops once more on its way out.
            let _ = nix::sys::ptrace::cont(self.pid, None);
            self.next_status(0)?;
        }
    }

    /// The next change of state, as `wait` encodes it.
    pub(crate) fn next_status(&mut self, flags: i32) -> io::Result<Option<i32>> {
        let mut status = 0;
        // SAFETY: `rusage` is plain integers, for which zero is valid.
        let mut usage: libc::rusage = unsafe { mem::zeroed() };
        loop {
            // SAFETY: both pointers are to live local variables.
            match Errno::result(unsafe {
                libc::wait4(self.pid.as_raw(), &mut status, flags | libc::__WALL, &mut usage)
            }) {
                Ok(0) => return Ok(None),
                Ok(_) => break,
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        if libc::WIFEXITED(status) || libc::WIFSIGNALED(status) {
            let _ = killpg(self.pid, Signal::SIGKILL);
            let duration = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
            self.finished = Some(Finished {
                exit: Exit::from_status(status),
                user_time: duration(usage.ru_utime),
                system_time: duration(usage.ru_stime),
                max_rss_bytes: usage.ru_maxrss as u64 * 1024,
            });
        }
        Ok(Some(status))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_exec_reaches_the_parent() {
        let error = Program::new("/no/such/program").start_held().unwrap().release().unwrap_err();
        assert!(matches!(error, LaunchError::Exec { errno: Errno::ENOENT, .. }), "{error}");
    }

    #[test]
    fn a_child_gets_its_arguments_and_environment() {
        let mut program = Program::new("/bin/sh");
        program.args.extend(["-c".into(), "exit $STATUS".into()]);
        program.env.push(("STATUS".into(), "7".into()));
        let mut child = program.start_held().unwrap().release().unwrap();
        child.next_status(0).unwrap();
        assert_eq!(child.kill().unwrap().exit, Exit::Code(7));
    }
}
