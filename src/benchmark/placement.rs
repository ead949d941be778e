//! `config.cpu`, `numa` and `priority`.

use std::time::Duration;

use perfql_base::{Job, Result, fail, failure};
use perfql_inject::Process;
use perfql_linux::placement::{THIS_THREAD, allowed_cpus, current_cpu, set_cpus, set_nice};
use perfql_linux::{Errno, Pid, sysfs, topology};

use crate::State;

const MPOL_BIND: u64 = 2;
const NODE_MASK_BYTES: usize = 128;

/// Refuses a sweep before its first series, if a later one could not be placed.
pub fn check(state: &State, allowed: &[usize]) -> Result<()> {
    let nodes = || sysfs::list("/sys/devices/system/node/has_memory").unwrap_or_default();
    match (state.cpu, state.numa) {
        (Some(cpu), _) if !allowed.contains(&cpu) => {
            fail!("config.cpu is {cpu}, but perfql may run only on {allowed:?}")
        }
        (_, Some(node)) if !nodes().contains(&node) => {
            fail!("config.numa is {node}, but the nodes with memory are {:?}", nodes())
        }
        _ => Ok(()),
    }
}

pub fn pin(thread: Pid, cpu: usize) -> Result<()> {
    allow(thread, &[cpu])
}

/// The measuring thread shares one CPU with its children, which inherit it. They take turns, and hand over fastest there.
pub fn pin_this_thread(cpus: &[usize]) -> Result<()> {
    pin(THIS_THREAD, current_cpu().filter(|cpu| cpus.contains(cpu)).unwrap_or(cpus[0]))
}

/// Puts a process on the CPU of the measuring thread.
pub fn pin_beside_this_thread(process: Pid) -> Result<()> {
    allow(process, &allowed_cpus())
}

pub fn allow(thread: Pid, cpus: &[usize]) -> Result<()> {
    set_cpus(thread, cpus).map_err(|errno| failure!("cannot run on the CPUs {cpus:?}: {}", errno.desc()))
}

/// Starts a process that may use `cpus` from its first instruction on; or without them, the measuring thread's CPU.
pub fn start(cpus: Option<&[usize]>, start: impl FnOnce() -> Result<Process>) -> Result<Process> {
    let own = allowed_cpus();
    let cpus = cpus.unwrap_or(&own);
    // A launched program inherits its CPUs from this thread, but a fork from its original.
    allow(THIS_THREAD, cpus)?;
    let started = start();
    allow(THIS_THREAD, &own)?;
    let process = started?;
    allow(process.tracee.pid(), cpus)?;
    Ok(process)
}

pub fn apply(state: &State, process: &mut Process) -> Result<()> {
    if let Some(nice) = state.priority {
        set_nice(process.tracee.pid(), nice).map_err(|errno| {
            failure!(
                "cannot set config.priority to {nice}: {}. A value below the current one needs CAP_SYS_NICE",
                errno.desc()
            )
        })?;
    }
    if let Some(node) = state.numa {
        let refused = |errno: Errno| failure!("cannot bind memory to config.numa {node}: {}", errno.desc());
        let masks = process.variable(2 * NODE_MASK_BYTES as u64)?;
        let (wanted, all) = (masks, masks + NODE_MASK_BYTES as u64);
        process.write(wanted + node as u64 / 8, &[1 << (node % 8)])?;
        let others = sysfs::list("/sys/devices/system/node/has_memory").unwrap_or_default();
        let mut mask = [0u8; NODE_MASK_BYTES];
        others.iter().filter(|node| **node < 8 * NODE_MASK_BYTES).for_each(|node| mask[node / 8] |= 1 << (node % 8));
        process.write(all, &mask)?;
        let bits = 8 * NODE_MASK_BYTES as u64;
        process.system_call(libc::SYS_set_mempolicy, &[MPOL_BIND, wanted.0, bits]).map_err(refused)?;
        // What the program touched while it started is elsewhere.
        if others.len() > 1 {
            process.system_call(libc::SYS_migrate_pages, &[0, bits, all.0, wanted.0]).map_err(refused)?;
        }
    }
    Ok(())
}

/// The time for which one thread was preempted can be taken off. The time for which it waited for others that were
/// preempted cannot, so this says if the machine is busy. It is for a moment when no target runs.
pub fn report_rivals(name: &str, job: &Job) {
    const LOOKS: usize = 5;
    const NOTABLE_SHARE: f64 = 0.25;
    let look = |_| {
        std::thread::sleep(Duration::from_millis(1));
        let load = sysfs::text("/proc/loadavg")?;
        // This thread is one of those that want a CPU.
        load.split(' ').nth(3)?.split_once('/')?.0.parse::<usize>().ok()?.checked_sub(1)
    };
    let (rivals, cpus) = ((0..LOOKS).filter_map(look).min().unwrap_or(0), topology::online_cpus().len());
    let share = rivals as f64 / cpus as f64;
    if share >= NOTABLE_SHARE {
        job.notice(format!(
            "{name} uses threads, and other work wants {rivals} of the {cpus} CPUs, so its duration_time may read {:.0}% \
             high. Measure again when that has ended",
            100.0 * share
        ));
    }
}
