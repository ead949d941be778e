//! The copy of our memory that a forked child carries until its `exec`.
//!
//! The kernel would count it in the program's peak memory, and the time to free it in the program's run.

use std::ops::Range;
use std::os::fd::RawFd;

use nix::unistd::Pid;

use crate::last_calls::SystemCall;
use crate::maps::mappings;
use crate::ring::page_size;

/// Written to `clear_refs`, it restarts the record of peak memory.
static RESET_PEAK: u8 = b'5';

/// The mappings that a child can do without.
#[derive(Default)]
pub(crate) struct Ballast(Vec<Range<usize>>);

impl Ballast {
    /// All but the calling thread's thread-local variables, which the kernel itself reads and writes.
    pub fn find() -> Self {
        // SAFETY: the call only gives the address of this thread's `errno`.
        let thread_local = unsafe { libc::__errno_location() }.addr();
        let all = mappings(Pid::this()).unwrap_or_default().into_iter();
        let private = all.filter(|mapping| !mapping.shared);
        let ranges = private.map(|mapping| mapping.range.start as usize..mapping.range.end as usize);
        Self(ranges.filter(|range| !range.contains(&thread_local)).collect())
    }

    /// The most calls that `shed` adds, given the number of ranges to keep.
    pub fn most_calls(&self, kept: usize) -> usize {
        self.0.len() + kept
    }

    /// Adds the calls that drop it, but for the pages of the `kept` bytes. Code and constants are read in again from
    /// their files as they are needed.
    pub fn shed(&self, mut kept: Vec<Range<usize>>, calls: &mut Vec<SystemCall>) {
        kept.sort_by_key(|range| range.start);
        let page = page_size();
        let mut drop_pages = |start: usize, end: usize| {
            if start < end {
                calls.push(SystemCall::new(libc::SYS_madvise, &[start, end - start, libc::MADV_DONTNEED as usize]));
            }
        };
        for mapping in &self.0 {
            let mut start = mapping.start;
            for hole in kept.iter().filter(|hole| hole.end > mapping.start && hole.start < mapping.end) {
                drop_pages(start, hole.start / page * page);
                start = start.max(hole.end.next_multiple_of(page));
            }
            drop_pages(start, mapping.end);
        }
    }
}

/// For a forked child: the call that restarts the record of its peak memory. It is async-signal-safe.
pub(crate) fn reset_peak() -> SystemCall {
    // SAFETY: the path is a constant, and the other arguments are integers.
    let file: RawFd = unsafe {
        // With file capabilities a process is not dumpable, and then its files in /proc are root's.
        let was_dumpable = libc::prctl(libc::PR_GET_DUMPABLE) == 1;
        libc::prctl(libc::PR_SET_DUMPABLE, 1usize);
        let file = libc::open(c"/proc/self/clear_refs".as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC);
        libc::prctl(libc::PR_SET_DUMPABLE, usize::from(was_dumpable));
        file
    };
    SystemCall::new(libc::SYS_write, &[file as usize, (&raw const RESET_PEAK).addr(), 1])
}
