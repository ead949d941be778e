//! Ends a child together with whatever it has started.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsRawFd;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::sysfs;

/// The same on x86-64 and aarch64. The libc crate lacks it for glibc.
const F_SETSIG: libc::c_int = 10;
/// A program may fork faster than its descendants are listed.
const MAX_VISITED: usize = 4096;

/// Makes the kernel kill a process group when this process ends, even by SIGKILL.
///
/// It is a pipe that nobody uses. Closing either end is an event on the other, and each end asks that its events be
/// signalled to the group, with SIGKILL in place of SIGIO.
#[derive(Debug)]
pub(crate) struct Lifeline {
    _ends: (PipeReader, PipeWriter),
}

impl Lifeline {
    pub fn to(group: Pid) -> io::Result<Self> {
        let ends = io::pipe()?;
        let settings = [(libc::F_SETOWN, -group.as_raw()), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)];
        for end in [ends.0.as_raw_fd(), ends.1.as_raw_fd()] {
            // Where a sandbox refuses one, the group is still killed at every other ending.
            // SAFETY: the descriptor is open, and these requests take an integer.
            settings.iter().all(|(request, value)| unsafe { libc::fcntl(end, *request, *value) } == 0);
        }
        Ok(Self { _ends: ends })
    }
}

fn children_of(process: Pid) -> Vec<Pid> {
    let threads = sysfs::entries(format!("/proc/{process}/task"));
    let lists: Vec<String> = threads.iter().filter_map(|(_, thread)| sysfs::text(thread.join("children"))).collect();
    lists.join(" ").split_whitespace().filter_map(|id| id.parse().ok().map(Pid::from_raw)).collect()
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
