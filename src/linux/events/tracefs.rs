//! Where the kernel describes its tracepoints.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::ptr::null;
use std::sync::LazyLock;

use nix::errno::Errno;

/// The `events` folder of a tracefs that is mounted under `sysfs`, and can be read.
pub(super) fn mounted(sysfs: &Path) -> Option<PathBuf> {
    let folders = ["kernel/tracing/events", "kernel/debug/tracing/events"].map(|folder| sysfs.join(folder));
    folders.into_iter().find(|folder| folder.read_dir().is_ok())
}

/// The same of a mount that is attached nowhere, and that only this process has. It needs root.
pub(super) fn private() -> Option<PathBuf> {
    static MOUNT: LazyLock<Option<OwnedFd>> = LazyLock::new(|| mount().ok());
    Some(crate::path_of(MOUNT.as_ref()?).join("events"))
}

fn mount() -> Result<OwnedFd, Errno> {
    const CLOSE_ON_EXEC: u32 = 1;
    const CREATE: u32 = 6;
    const READ_ONLY: u32 = 1;
    let owned = |result: libc::c_long| {
        // SAFETY: each of these calls gives a new descriptor, which nothing else owns.
        Errno::result(result).map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
    };
    // SAFETY: the name ends in a NUL.
    let context = owned(unsafe { libc::syscall(libc::SYS_fsopen, c"tracefs".as_ptr(), CLOSE_ON_EXEC) })?;
    // SAFETY: the descriptor is open, and this command reads through neither pointer.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_fsconfig, context.as_raw_fd(), CREATE, null::<u8>(), null::<u8>(), 0)
    })?;
    // SAFETY: the call takes only integers.
    owned(unsafe { libc::syscall(libc::SYS_fsmount, context.as_raw_fd(), CLOSE_ON_EXEC, READ_ONLY) })
}
