//! The threads and descendants of running processes, and where a sleeping thread is.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::unistd::Pid;

use crate::process_group::{MAX_VISITED, children_of};
use crate::sysfs;

pub fn threads_of(pid: i32) -> Vec<Pid> {
    let tasks = sysfs::entries(format!("/proc/{pid}/task"));
    tasks.iter().filter_map(|(name, _)| name.parse().ok().map(Pid::from_raw)).collect()
}

/// The process that a thread belongs to.
pub fn process_of(thread: i32) -> Option<i32> {
    sysfs::field(&sysfs::text(format!("/proc/{thread}/status"))?, "Tgid")?.parse().ok()
}

/// The thread that traces another, if one does.
pub fn tracer_of(thread: Pid) -> Option<i32> {
    let status = sysfs::text(format!("/proc/{thread}/status"))?;
    sysfs::field(&status, "TracerPid")?.parse().ok().filter(|tracer| *tracer != 0)
}

pub fn all_processes() -> Vec<i32> {
    sysfs::entries("/proc").iter().filter_map(|(name, _)| name.parse().ok()).collect()
}

/// Children, their children and so on, but for the calling process and its own.
pub fn descendants_of(processes: &[i32]) -> Vec<i32> {
    let (mut family, mut visited) = (processes.to_vec(), 0);
    while let Some(&process) = family.get(visited).filter(|_| visited < MAX_VISITED) {
        let children = children_of(Pid::from_raw(process)).into_iter().filter(|child| *child != Pid::this());
        let new: Vec<i32> = children.map(Pid::as_raw).filter(|child| !family.contains(child)).collect();
        family.extend(new);
        visited += 1;
    }
    family.split_off(processes.len())
}

/// The nanoseconds for which all the threads of a process have had a CPU.
pub fn cpu_time_of(pid: i32) -> Option<u64> {
    crate::clocks::now(nix::time::clock_getcpuclockid(Pid::from_raw(pid)).ok()?.as_raw())
}

/// The letter by which `ps` shows a thread's state, and the fields that follow it in its `stat` file.
pub(crate) fn state_of(process: i32, thread: i32) -> Option<(char, String)> {
    let line = sysfs::text(format!("/proc/{process}/task/{thread}/stat"))?;
    // The thread's name is in parentheses, and may hold any character.
    let (state, rest) = line.rsplit_once(") ")?.1.split_once(' ')?;
    Some((state.chars().next()?, rest.into()))
}

/// Whether a thread wants no CPU. `None` if it has ended.
pub fn is_asleep(process: i32, thread: i32) -> Option<bool> {
    state_of(process, thread).filter(|(state, _)| !"ZX".contains(*state)).map(|(state, _)| state != 'R')
}

/// Whether a signal such as SIGSTOP has stopped a thread.
pub fn is_stopped(process: i32, thread: i32) -> bool {
    state_of(process, thread).is_some_and(|(state, _)| state == 'T')
}

/// How many seccomp filters a thread has. Its strict mode counts as one, and so do any before Linux 5.9.
pub fn seccomp_filters(thread: Pid) -> u32 {
    let status = sysfs::text(format!("/proc/{thread}/status")).unwrap_or_default();
    let number = |key: &str| sysfs::field(&status, key).and_then(|number| number.parse().ok()).unwrap_or(0);
    number("Seccomp_filters").max(number("Seccomp").min(1))
}

pub struct Position {
    pub stack_pointer: u64,
    pub program_counter: u64,
    /// From the stack pointer up.
    pub stack: Vec<u8>,
}

/// Where a thread entered the kernel, with up to `stack_bytes` of its stack. `None` if it is running, or is the kernel's own.
/// It needs the right to trace the thread, but does not disturb it.
pub fn position_of(process: i32, thread: i32, stack_bytes: usize) -> io::Result<Option<Position>> {
    let folder = format!("/proc/{process}/task/{thread}");
    let line = std::fs::read_to_string(format!("{folder}/syscall"))?;
    let mut last_words =
        line.split_whitespace().rev().map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
    let (Some(Some(program_counter @ 1..)), Some(Some(stack_pointer))) = (last_words.next(), last_words.next()) else {
        return Ok(None);
    };
    let mut stack = vec![0; stack_bytes];
    let length = File::open(format!("{folder}/mem"))?.read_at(&mut stack, stack_pointer)?;
    stack.truncate(length);
    Ok(Some(Position { stack_pointer, program_counter, stack }))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_thread_whose_name_is_cut_inside_a_character_is_seen() {
        let look = || {
            let (process, thread) = (std::process::id() as i32, nix::unistd::gettid().as_raw());
            assert_eq!((super::is_asleep(process, thread), super::process_of(thread)), (Some(false), Some(process)));
        };
        std::thread::Builder::new().name("é".repeat(8)).spawn(look).unwrap().join().unwrap();
    }
}
