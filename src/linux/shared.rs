//! Memory that another process also has mapped.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};

pub struct SharedWords(MmapRaw);

impl SharedWords {
    /// Makes a file in memory this long, and maps it. It takes no memory until it is touched.
    pub fn map(file: &File, bytes: u64) -> io::Result<Self> {
        file.set_len(bytes)?;
        MmapOptions::new().map_raw(file).map(Self)
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned and lives as long as the borrow, and atomics may change under it.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / size_of::<AtomicU64>()) }
    }
}
