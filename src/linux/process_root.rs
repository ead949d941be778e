//! The files of a running process, which may be in a container or a chroot, or may have been deleted.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;

use crate::sysfs;

/// The folder that a process sees as `/`.
pub fn root(pid: i32) -> PathBuf {
    format!("/proc/{pid}/root").into()
}

/// What a process means by an absolute path.
pub fn in_root(pid: i32, path: &Path) -> PathBuf {
    root(pid).join(path.strip_prefix("/").unwrap_or(path))
}

/// The paths that may lead to the file which a process has mapped from `path`. The last two reach a deleted file, and
/// the very last needs the capability CHECKPOINT_RESTORE.
pub fn mapped_file(pid: i32, path: &Path, addresses: &Range<u64>) -> [PathBuf; 3] {
    let mapping = format!("/proc/{pid}/map_files/{:x}-{:x}", addresses.start, addresses.end);
    [in_root(pid, path), format!("/proc/{pid}/exe").into(), mapping.into()]
}

/// The pid by which a process knows itself, in its own pid namespace.
pub fn own_pid(pid: i32) -> Option<i32> {
    let status = sysfs::text(format!("/proc/{pid}/status"))?;
    sysfs::field(&status, "NSpid")?.split_whitespace().last()?.parse().ok()
}

/// When a running process started, in nanoseconds since boot, rounded down to a tick. `None` once it has ended.
pub fn start_time(pid: i32) -> Option<u64> {
    /// Counted from the field after the state.
    const START_TIME_FIELD: usize = 18;
    const NANOSECONDS_PER_TICK: u64 = 10_000_000;
    let (_, later_fields) = crate::threads::state_of(pid, pid)?;
    let ticks: u64 = later_fields.split(' ').nth(START_TIME_FIELD)?.parse().ok()?;
    Some(ticks * NANOSECONDS_PER_TICK)
}

/// An open folder, whose files can still be read after the last process of its mount namespace has ended.
pub struct Folder(File);

impl Folder {
    pub fn open(path: &Path) -> Option<Self> {
        File::options().read(true).custom_flags(libc::O_PATH | libc::O_DIRECTORY).open(path).ok().map(Self)
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        let identity = |folder: &Self| folder.0.metadata().ok().map(|folder| (folder.dev(), folder.ino()));
        identity(self) == identity(other)
    }

    /// Opens a regular file. It follows no link, by which a container could name a file of its host.
    pub fn open_file(&self, name: &Path) -> Option<File> {
        let pinned = File::from(
            openat(&self.0, name, OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::empty()).ok()?,
        );
        if !pinned.metadata().ok()?.is_file() {
            return None;
        }
        File::open(crate::path_of(&pinned)).ok()
    }
}
