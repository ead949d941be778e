//! What tells a file from a later one that was given its inode.

use std::fs::File;
use std::os::fd::AsRawFd;

/// The generation of a regular file's inode, as perf events report it. Not every file system tells.
pub fn generation(file: &File) -> Option<u32> {
    let mut generation: libc::c_long = 0;
    // SAFETY: the descriptor is open, and the request writes at most one long, to a live local.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETVERSION, &mut generation) };
    (status == 0).then_some(generation as u32)
}
