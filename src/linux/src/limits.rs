//! The limits of this process that perf events run into.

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
