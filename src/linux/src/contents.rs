//! The bytes of a binary.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use memmap2::Mmap;

/// A copy cannot change under its reader. Only a larger file, of which a reader touches a small part, is mapped.
const MAX_COPIED_BYTES: u64 = 16 << 20;

pub enum Contents {
    Copied(Vec<u8>),
    Mapped(Mmap),
}

impl Contents {
    pub fn of(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        if size > MAX_COPIED_BYTES {
            // SAFETY: this relies on nobody rewriting the file in place meanwhile. Linkers and package managers
            // replace a binary with a new file.
            return unsafe { Mmap::map(&file) }.map(Self::Mapped);
        }
        let mut bytes = Vec::with_capacity(size as usize);
        file.take(size).read_to_end(&mut bytes)?;
        Ok(Self::Copied(bytes))
    }
}

impl AsRef<[u8]> for Contents {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Copied(bytes) => bytes,
            Self::Mapped(map) => map,
        }
    }
}
