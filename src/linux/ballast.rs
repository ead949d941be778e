//! The copy of our heap that a forked child carries until its `exec`.
//!
//! The kernel would count it in the program's peak memory, and the time to free it in the program's run.

use std::ops::Range;

use nix::unistd::Pid;

use crate::maps::{Mapping, mappings};
use crate::ring::page_size;

pub(crate) struct Ballast(Vec<Range<usize>>);

pub(crate) fn addresses_of<T>(items: &[T]) -> Range<usize> {
    items.as_ptr().addr()..items.as_ptr().addr() + size_of_val(items)
}

impl Ballast {
    /// All anonymous memory but the calling thread's stack, thread-local and static variables, and the `kept` bytes.
    pub fn find(mut kept: Vec<Range<usize>>) -> Self {
        let all = mappings(Pid::this()).unwrap_or_default();
        // Never grown, so that it stays where it is known to be.
        let mut ranges: Vec<Range<usize>> = Vec::with_capacity(all.len() + kept.len() + 1);
        kept.push(addresses_of(ranges.spare_capacity_mut()));
        kept.sort_by_key(|range| range.start);
        // SAFETY: the call only gives the address of this thread's `errno`.
        let own = [std::ptr::from_ref(&all).addr(), unsafe { libc::__errno_location() }.addr()];
        let is_ballast = |[before, mapping]: &&[Mapping; 2]| {
            let is_static = before.inode != 0 && before.writable && before.range.end == mapping.range.start;
            let is_own = own.iter().any(|&address| mapping.range.contains(&(address as u64)));
            (mapping.name == "[heap]" || mapping.name.is_empty()) && mapping.writable && !is_static && !is_own
        };
        let page = page_size();
        for [_, mapping] in all.array_windows().filter(is_ballast) {
            let (mut start, end) = (mapping.range.start as usize, mapping.range.end as usize);
            for hole in kept.iter().filter(|hole| hole.end > mapping.range.start as usize && hole.start < end) {
                ranges.extend(Some(start..hole.start / page * page).filter(|range| !range.is_empty()));
                start = start.max(hole.end.next_multiple_of(page));
            }
            ranges.extend(Some(start..end).filter(|range| !range.is_empty()));
        }
        Self(ranges)
    }

    /// Drops it, and restarts the record of peak memory. It is async-signal-safe.
    ///
    /// # Safety
    ///
    /// Only a forked child may call it, and may then read nothing from the heap but the bytes that were kept.
    pub unsafe fn shed(&self) {
        // SAFETY: the caller has no further use for these pages, and the other pointers are to constants.
        unsafe {
            for range in &self.0 {
                libc::madvise(range.start as *mut _, range.len(), libc::MADV_DONTNEED);
            }
            let file = libc::open(c"/proc/self/clear_refs".as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC);
            libc::write(file, c"5".as_ptr().cast(), 1);
        }
    }
}
