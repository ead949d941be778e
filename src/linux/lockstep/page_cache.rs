//! Moves a program's file to other pages of memory. Where its code lies in physical memory changes a program's speed by
//! about 1%, and the page cache would keep that luck the same in every run.

use std::fs::File;
use std::io;
use std::path::Path;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

/// A larger file would take longer to read again than a run does.
const MAX_BYTES: u64 = 64 << 20;

/// Drops a file from the page cache, and reads it back. Pages that a process has mapped stay where they are.
pub fn reload(path: &Path) -> io::Result<()> {
    let mut file = File::open(path)?;
    if file.metadata()?.len() > MAX_BYTES {
        return Ok(());
    }
    // The pages of a new build are dropped only once they have been written out.
    file.sync_data()?;
    posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
    // Reading ahead would take a few large blocks of memory, and likely those that were just freed.
    posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM)?;
    io::copy(&mut io::BufReader::with_capacity(1 << 20, &mut file), &mut io::sink()).map(drop)
}
