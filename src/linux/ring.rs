//! The ring buffer into which the kernel writes an event's records.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use perf_event_open_sys::bindings::perf_event_mmap_page;
use perf_event_open_sys::ioctls;

use crate::counter::Counter;

pub fn page_size() -> usize {
    nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |size| size as usize)
}

/// A page of control words, then the records.
pub struct Ring {
    map: MmapRaw,
    capacity: usize,
}

impl Ring {
    /// `capacity` is rounded up to a power of two of pages. It is locked memory, so the kernel may refuse it.
    pub fn new(counter: &Counter, capacity: usize) -> io::Result<Self> {
        let capacity = capacity.next_power_of_two().max(page_size());
        Ok(Self { map: MmapOptions::new().len(page_size() + capacity).map_raw(counter.as_fd().as_raw_fd())?, capacity })
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Appends the records that were written since the last call, and gives their room back to the kernel.
    pub fn drain_into(&mut self, records: &mut Vec<u8>) {
        let control = self.map.as_mut_ptr().cast::<perf_event_mmap_page>();
        // SAFETY: the mapping starts with that struct, whose words are aligned, and outlives these references.
        // The kernel reads and writes both words atomically.
        let (head, tail) = unsafe {
            (AtomicU64::from_ptr(&raw mut (*control).data_head), AtomicU64::from_ptr(&raw mut (*control).data_tail))
        };
        let (end, start) = (head.load(Ordering::Acquire), tail.load(Ordering::Relaxed));
        let (offset, length) = (start as usize % self.capacity, (end.wrapping_sub(start) as usize).min(self.capacity));
        let before_wrap = length.min(self.capacity - offset);
        let first_record = self.map.len() - self.capacity;
        for (offset, length) in [(offset, before_wrap), (0, length - before_wrap)] {
            // SAFETY: the range lies in the mapping, and the kernel leaves the bytes from tail to head alone.
            records.extend(unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(first_record + offset), length) });
        }
        tail.store(end, Ordering::Release);
    }
}

impl Counter {
    /// Sends its records to the ring of `owner`, which must be on the same CPU.
    pub fn share_ring_of(&self, owner: &Counter) -> Result<(), Errno> {
        // SAFETY: both descriptors are open, and the request takes no pointer.
        Errno::result(unsafe { ioctls::SET_OUTPUT(self.as_fd().as_raw_fd(), owner.as_fd().as_raw_fd()) }).map(drop)
    }

    /// The number by which records refer to it.
    pub fn id(&self) -> Result<u64, Errno> {
        let mut id = 0;
        // SAFETY: the descriptor is open, and the request writes one word to a live local.
        Errno::result(unsafe { ioctls::ID(self.as_fd().as_raw_fd(), &mut id) }).map(|_| id)
    }
}
