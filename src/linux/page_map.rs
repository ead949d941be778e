//! Which pages of a live process are in memory, and whose they are.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use nix::unistd::Pid;

use crate::ring::page_size;

// The bits of an entry.
pub const PRESENT: u64 = 1 << 63;
pub const SWAPPED: u64 = 1 << 62;
pub const OF_A_FILE: u64 = 1 << 61;
pub const UNSHARED: u64 = 1 << 56;

const ENTRY_BYTES: usize = size_of::<u64>();

pub struct PageMap(File);

impl PageMap {
    pub fn of(process: Pid) -> io::Result<Self> {
        File::open(format!("/proc/{process}/pagemap")).map(Self)
    }

    /// An entry for each page of a range of whole pages.
    pub fn entries(&self, pages: &Range<u64>) -> io::Result<Vec<u64>> {
        let [first, end] = [pages.start, pages.end].map(|address| address as usize / page_size() * ENTRY_BYTES);
        let mut bytes = vec![0; end - first];
        self.0.read_exact_at(&mut bytes, first as u64)?;
        Ok(bytes.as_chunks::<ENTRY_BYTES>().0.iter().map(|entry| u64::from_le_bytes(*entry)).collect())
    }
}
