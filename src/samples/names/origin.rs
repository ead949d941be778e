//! Whether a file is the recorded one, where no build id tells.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use perfql_linux::sysfs;
use perfql_perfdata::{Image, Metadata};

use super::Binary;

/// Where and when a recording was made, to judge files by when it gives no build id for them.
pub struct Origin {
    pub metadata: Metadata,
    /// `None` while it is being recorded.
    pub written: Option<SystemTime>,
    /// The running process that is being recorded.
    pub process: Option<i32>,
    pub is_this_host: bool,
}

impl Origin {
    /// Where a running process's own files are, even if it is in a container or its program has been deleted.
    pub fn own_files(&self, path: &Path) -> Vec<PathBuf> {
        let of = |pid| [format!("/proc/{pid}/root{}", path.display()).into(), format!("/proc/{pid}/exe").into()];
        self.process.into_iter().flat_map(of).collect()
    }

    /// An unfinished recording names no machine, and then its files' inodes have to tell.
    pub fn new(metadata: Metadata, written: Option<SystemTime>, images: &[Image]) -> Self {
        let is_here = |image: &Image| {
            image.inode.is_some_and(|inode| {
                Path::new(image.file()).metadata().is_ok_and(|file| is_recorded_file(inode, &file))
            })
        };
        let is_this_host = match &metadata.host {
            Some(_) => metadata.host == sysfs::host_name(),
            None => images.iter().any(is_here),
        };
        Self { metadata, written, process: None, is_this_host }
    }

    pub(super) fn seems_this_kernel(&self) -> bool {
        let release = &self.metadata.kernel_release;
        self.is_this_host && (release.is_none() || *release == sysfs::kernel_release())
    }
}

/// Without a build id, the evidence that a file is the recorded one is its inode, its age and the host's name.
pub(super) fn check_identity(origin: &Origin, image: &Image, binary: &Binary) -> Result<(), &'static str> {
    const FOREIGN: &str = "the recording has no build id for it, and is not known to be from this machine";
    let Some(file) = &binary.file else {
        return if origin.seems_this_kernel() { Ok(()) } else { Err(FOREIGN) };
    };
    let is_same_inode = image.inode.map(|inode| is_recorded_file(inode, file));
    if is_same_inode != Some(true) && !origin.is_this_host {
        return Err(FOREIGN);
    }
    let is_replaced = is_same_inode == Some(false);
    let is_newer = origin.written.is_some_and(|written| file.modified().is_ok_and(|modified| modified > written));
    if is_replaced || is_newer { Err("it has changed since it was recorded") } else { Ok(()) }
}

/// On an overlay, `stat` may show another device than the kernel records, and a layer's number in the inode's top bits.
pub fn is_recorded_file(inode: u64, file: &std::fs::Metadata) -> bool {
    inode as u32 == file.ino() as u32
}
