//! Where and how eagerly a thread runs.

use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// The calling thread, wherever the kernel takes the id of one.
pub const THIS_THREAD: Pid = Pid::from_raw(0);

/// The CPUs that the calling thread may use.
pub fn allowed_cpus() -> Vec<usize> {
    cpus_of(THIS_THREAD).unwrap_or_else(crate::topology::online_cpus)
}

/// The CPUs that a thread may use.
pub fn cpus_of(thread: Pid) -> Option<Vec<usize>> {
    let set = sched_getaffinity(thread).ok()?;
    Some((0..CpuSet::count()).filter(|cpu| set.is_set(*cpu) == Ok(true)).collect())
}

pub fn current_cpu() -> Option<usize> {
    nix::sched::sched_getcpu().ok()
}

pub fn set_cpus(thread: Pid, cpus: &[usize]) -> Result<(), Errno> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|cpu| set.set(*cpu))?;
    sched_setaffinity(thread, &set)
}

/// Sets the nice value: -20 runs most eagerly, 19 least.
pub fn set_nice(thread: Pid, nice: i32) -> Result<(), Errno> {
    // SAFETY: the call takes only integers.
    Errno::result(unsafe { libc::setpriority(libc::PRIO_PROCESS, thread.as_raw() as libc::id_t, nice) }).map(drop)
}
