//! Files that leave nothing half-made behind, and paths as users write them.

mod output;
mod staging;
mod unfinished;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::sys::memfd::{MFdFlags, memfd_create};
pub use output::{OutputFile, resolve};
pub use staging::StagingFolder;
pub use unfinished::{abandon_unfinished, remove_while_in_use};

/// A file with no name in any folder, so that nothing is left behind however perfql ends.
#[derive(Debug)]
pub struct MemoryFile(File);

impl MemoryFile {
    pub fn new(name: &str, contents: &[u8]) -> io::Result<Self> {
        let mut file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC)?);
        file.write_all(contents)?;
        Ok(Self(file))
    }

    /// A path by which this process and its children can open or execute it.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()).into()
    }
}

/// Replaces a leading `~` with the home folder.
pub fn expand_home(path: &str) -> PathBuf {
    match (Path::new(path).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

/// The first executable file of this name in the folders of `PATH`.
pub fn find_in_path(name: &Path) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    std::env::split_paths(&folders).map(|folder| folder.join(name)).find(|path| is_executable(path))
}

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && nix::unistd::access(path, nix::unistd::AccessFlags::X_OK).is_ok()
}
