//! Sleeps until a process ends or a ring buffer fills.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::unistd::Pid;

use crate::sysfs;

/// How often a kernel without pidfds (before 5.3) is asked whether the process still runs.
const FALLBACK_PERIOD: Duration = Duration::from_micros(500);

/// Any process, a child or not.
pub struct Watched {
    pid: Pid,
    descriptor: Option<OwnedFd>,
}

pub(crate) fn open_pidfd(process: Pid) -> Result<OwnedFd, Errno> {
    // SAFETY: the call takes only integers.
    let descriptor = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, process.as_raw(), 0) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}

/// A parent that ignores SIGCHLD passes that on, and the kernel would then reap our children before we ask how they ended.
pub fn keep_ended_children() {
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

impl Watched {
    pub fn new(pid: Pid) -> Self {
        Self { pid, descriptor: open_pidfd(pid).ok() }
    }

    fn seems_ended(&self) -> bool {
        let status = sysfs::text(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let is_zombie = sysfs::field(&status, "State").is_none_or(|state| state.starts_with(['Z', 'X']));
        is_zombie && sysfs::field(&status, "Threads").is_none_or(|threads| threads == "1")
    }
}

#[derive(Default)]
pub struct Woken {
    pub has_ended: bool,
    /// The positions of the events whose threads have all ended. Waiting on one again would return at once.
    pub hung_up: Vec<usize>,
}

pub fn wait(process: Option<&Watched>, events: &[BorrowedFd], mut timeout: Duration) -> io::Result<Woken> {
    let descriptor = process.and_then(|process| process.descriptor.as_ref()).map(AsFd::as_fd);
    let unwatchable = process.filter(|_| descriptor.is_none());
    if unwatchable.is_some() {
        timeout = timeout.min(FALLBACK_PERIOD);
    }
    let mut polled: Vec<_> = events.iter().chain(&descriptor).map(|fd| PollFd::new(*fd, PollFlags::POLLIN)).collect();
    match ppoll(&mut polled, Some(timeout.into()), None) {
        Ok(_) | Err(Errno::EINTR) => {}
        Err(errno) => return Err(errno.into()),
    }
    let has = |position: usize, flags| {
        polled.get(position).and_then(PollFd::revents).is_some_and(|got| got.intersects(flags))
    };
    Ok(Woken {
        has_ended: has(events.len(), PollFlags::all()) || unwatchable.is_some_and(Watched::seems_ended),
        hung_up: (0..events.len()).filter(|&position| has(position, PollFlags::POLLHUP | PollFlags::POLLERR)).collect(),
    })
}
