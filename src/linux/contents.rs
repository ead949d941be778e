//! Reads files that may be cut or rewritten meanwhile, which must give an error, never a crash or a mix of two versions.

mod mapped;

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use mapped::Mapped;
pub use mapped::check_mapped_files;

/// A copy cannot change under its reader. Only a larger file, of which a reader touches a small part, is mapped.
pub const MAX_COPIED_BYTES: u64 = 16 << 20;
const TAIL_BYTES: u64 = 256;

/// A regular file as it was when it was opened. It may grow, as a recording does while perf still runs.
pub struct Snapshot {
    file: File,
    pub size: u64,
    pub modified: Option<SystemTime>,
    /// Its last bytes, which tell a file that has grown from a longer one that was written over it.
    tail: Vec<u8>,
}

fn changed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "it changed while it was being read")
}

impl Snapshot {
    pub fn of(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let mut snapshot = Self { file, size: metadata.len(), modified: metadata.modified().ok(), tail: Vec::new() };
        snapshot.tail = snapshot.read_tail()?;
        Ok(snapshot)
    }

    fn read_tail(&self) -> io::Result<Vec<u8>> {
        let mut tail = vec![0; self.size.min(TAIL_BYTES) as usize];
        let length = self.file.read_at(&mut tail, self.size.saturating_sub(TAIL_BYTES))?;
        tail.truncate(length);
        Ok(tail)
    }

    fn check(&self) -> io::Result<()> {
        let now = self.file.metadata()?;
        let is_untouched = (now.len(), now.modified().ok()) == (self.size, self.modified);
        if is_untouched || now.len() > self.size && self.read_tail()? == self.tail { Ok(()) } else { Err(changed()) }
    }

    /// A change shows as `UnexpectedEof`.
    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let read = self.file.read_exact_at(buffer, offset);
        self.check().and(read)
    }

    pub fn copy(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.size as usize)?;
        // Unlike a read at an offset, this does not first fill the buffer with zeros.
        (&self.file).rewind()?;
        let length = (&self.file).take(self.size).read_to_end(&mut bytes)?;
        self.check()?;
        if length as u64 == self.size { Ok(bytes) } else { Err(changed()) }
    }
}

/// The bytes of a binary. Whoever uses them calls `check_mapped_files` before giving out what came of them.
pub struct Contents(Arc<dyn AsRef<[u8]> + Send + Sync>);

impl Contents {
    pub fn of(path: &Path) -> io::Result<Self> {
        let snapshot = Snapshot::of(File::open(path)?)?;
        let mapped = if snapshot.size > MAX_COPIED_BYTES { Mapped::of(snapshot, path) } else { Err(snapshot) };
        Ok(Self(match mapped {
            Ok(mapped) => mapped,
            Err(snapshot) => Arc::new(snapshot.copy()?),
        }))
    }
}

impl AsRef<[u8]> for Contents {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_may_grow_but_not_shrink_or_be_rewritten() {
        let read_after = |change: fn(&File) -> io::Result<()>| {
            let (file, mut start) = (tempfile::tempfile().unwrap(), [0; 4]);
            file.write_all_at(&[1; 1000], 0).and_then(|()| file.set_modified(SystemTime::UNIX_EPOCH)).unwrap();
            let snapshot = Snapshot::of(file.try_clone().unwrap()).unwrap();
            change(&file).unwrap();
            snapshot.read_exact_at(&mut start, 0).map(|()| start).ok()
        };
        assert_eq!(read_after(|file| file.write_all_at(&[2; 10], 1000)), Some([1; 4]));
        assert_eq!(read_after(|file| file.set_len(999)), None);
        assert_eq!(read_after(|file| file.write_all_at(&[2], 500)), None);
        assert_eq!(read_after(|file| file.write_all_at(&[2; 2000], 0)), None);
    }

    #[test]
    fn a_mapped_file_that_is_cut_reads_as_zeros_and_is_reported() {
        let (file, last) = (tempfile::NamedTempFile::new().unwrap(), 2 * MAX_COPIED_BYTES);
        file.as_file().write_all_at(&[7], last).unwrap();
        let contents = Contents::of(file.path()).unwrap();
        let read = || std::hint::black_box(contents.as_ref())[last as usize];
        assert_eq!((read(), check_mapped_files().is_ok()), (7, true));
        file.as_file().set_len(10).unwrap();
        assert_eq!(read(), 0);
        assert!(check_mapped_files().unwrap_err().to_string().contains(file.path().to_str().unwrap()));
        drop(contents);
        assert!(check_mapped_files().is_ok());
    }
}
