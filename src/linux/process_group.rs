//! Ends a child together with whatever it has started.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::sysfs;

/// The same on x86-64 and aarch64. The libc crate lacks it for glibc.
const F_SETSIG: libc::c_int = 10;
/// A program may fork faster than its descendants are listed.
pub(crate) const MAX_VISITED: usize = 4096;

/// Makes the kernel signal a process group when this is dropped, or when this process ends, even by SIGKILL.
///
/// It is a pipe that nobody uses. Closing either end is an event on the other, and each end asks that its events be
/// signalled to the group, with that signal in place of SIGIO.
#[derive(Debug)]
pub(crate) struct Lifeline {
    _ends: (PipeReader, PipeWriter),
}

impl Lifeline {
    pub fn to(group: Pid, signal: Signal) -> io::Result<Self> {
        let ends = io::pipe()?;
        let settings = [(libc::F_SETOWN, -group.as_raw()), (F_SETSIG, signal as i32), (libc::F_SETFL, libc::O_ASYNC)];
        for end in [ends.0.as_raw_fd(), ends.1.as_raw_fd()] {
            // Where a sandbox refuses one, the group is still dealt with at every other ending.
            // SAFETY: the descriptor is open, and these requests take an integer.
            settings.iter().all(|(request, value)| unsafe { libc::fcntl(end, *request, *value) } == 0);
        }
        Ok(Self { _ends: ends })
    }
}

/// `thread` is its folder in /proc.
pub(crate) fn children_of_thread(thread: &Path) -> Vec<Pid> {
    let list = sysfs::text(thread.join("children")).unwrap_or_default();
    list.split_whitespace().filter_map(|id| id.parse().ok().map(Pid::from_raw)).collect()
}

pub(crate) fn children_of(process: Pid) -> Vec<Pid> {
    sysfs::entries(format!("/proc/{process}/task")).iter().flat_map(|(_, thread)| children_of_thread(thread)).collect()
}

/// Kills a child that has not been waited for, its descendants, and the groups that any of them lead.
pub(crate) fn kill_group(leader: Pid) {
    kill_group_except(leader, &[]);
}

/// The same, but for some descendants that lead groups of their own.
pub(crate) fn kill_group_except(leader: Pid, spared: &[Pid]) {
    let (mut family, mut visited) = (vec![leader], 0);
    while let Some(process) = family.get(visited).copied()
        && visited < MAX_VISITED
    {
        family.extend(children_of(process).into_iter().filter(|child| !spared.contains(child)));
        visited += 1;
    }
    for process in family {
        let _ = killpg(process, Signal::SIGKILL);
        let _ = kill(process, Signal::SIGKILL);
    }
}
