//! Resource limits: those that perf events run into, and those that we put on a tool.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::sysfs;

/// While it lives, the process may open as many files as its hard limit allows. A counter on each CPU for each thread
/// soon passes the usual soft limit.
pub struct MoreFiles(Option<(u64, u64)>);

impl MoreFiles {
    pub fn allow() -> Self {
        let limits = getrlimit(Resource::RLIMIT_NOFILE).ok();
        Self(limits.filter(|&(soft, hard)| soft < hard && setrlimit(Resource::RLIMIT_NOFILE, hard, hard).is_ok()))
    }
}

impl Drop for MoreFiles {
    fn drop(&mut self) {
        if let Some((soft, hard)) = self.0 {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, soft, hard);
        }
    }
}

pub fn open_files() -> Option<u64> {
    Some(getrlimit(Resource::RLIMIT_NOFILE).ok()?.0)
}

/// Samples a second. The kernel lowers it by itself when sampling takes too long.
pub fn max_sample_rate() -> Option<u64> {
    sysfs::number("/proc/sys/kernel/perf_event_max_sample_rate")
}

/// The tool fails past this much memory, and is ended by SIGXFSZ if it writes a larger file.
pub fn confine(tool: &mut Command, memory_bytes: u64, file_bytes: u64) -> &mut Command {
    let lower = |resource, most: u64| {
        let (soft, hard) = getrlimit(resource)?;
        setrlimit(resource, soft.min(most), hard)
    };
    let limits =
        [(Resource::RLIMIT_DATA, memory_bytes), (Resource::RLIMIT_FSIZE, file_bytes), (Resource::RLIMIT_CORE, 0)];
    // SAFETY: between fork and exec, the closure makes only system calls, and allocates nothing.
    unsafe { tool.pre_exec(move || Ok(limits.into_iter().try_for_each(|(resource, most)| lower(resource, most))?)) }
}
