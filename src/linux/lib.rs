//! Internal to perfql: a safe layer over perf_event, ptrace, affinity and sysfs.

mod ballast;
pub mod busy_work;
pub mod cancel;
pub mod clocks;
pub mod contents;
pub mod counter;
pub mod events;
pub mod files;
pub mod heap;
pub mod inode;
mod last_calls;
pub mod launch;
pub mod limits;
pub mod lockstep;
pub mod maps;
pub mod page_map;
pub mod placement;
mod process_group;
pub mod process_root;
pub mod rdpmc;
pub mod ring;
pub mod shared;
pub mod sysfs;
pub mod system_calls;
pub mod terminal;
pub mod threads;
pub mod topology;
#[cfg(target_arch = "x86_64")]
pub mod tracee;
pub mod tsc;
pub mod wait;
#[cfg(target_arch = "x86_64")]
mod watchdog;

pub use nix::errno::Errno;
pub use nix::sys::signal::Signal;
pub use nix::unistd::Pid;

/// A path that leads to an open file, even once that is deleted or out of reach.
pub fn path_of(file: &impl std::os::fd::AsRawFd) -> std::path::PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
