//! Files that leave nothing half-made behind, and paths as users write them.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::linkat;
use tempfile::NamedTempFile;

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

/// A file that appears in its folder whole, or not at all.
#[derive(Debug)]
pub struct PendingFile {
    folder: PathBuf,
    contents: Pending,
}

#[derive(Debug)]
enum Pending {
    Unnamed(File),
    /// For file systems without `O_TMPFILE`. A kill leaves this one behind, under a name that readers skip.
    Hidden(NamedTempFile),
}

impl PendingFile {
    pub fn new(folder: &Path) -> io::Result<Self> {
        let contents = match File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).open(folder) {
            Ok(file) => Pending::Unnamed(file),
            Err(_) => {
                let mut builder = tempfile::Builder::new();
                Pending::Hidden(
                    builder.prefix(".partial-").permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?,
                )
            }
        };
        Ok(Self { folder: folder.to_owned(), contents })
    }

    pub fn file(&self) -> &File {
        match &self.contents {
            Pending::Unnamed(file) => file,
            Pending::Hidden(file) => file.as_file(),
        }
    }

    /// Makes it durable and gives it its name. It never replaces a file.
    pub fn publish(self, name: &str) -> io::Result<()> {
        self.file().sync_all()?;
        let path = self.folder.join(name);
        match self.contents {
            Pending::Unnamed(file) => {
                let own_path = format!("/proc/self/fd/{}", file.as_raw_fd());
                linkat(AT_FDCWD, Path::new(&own_path), AT_FDCWD, &path, AtFlags::AT_SYMLINK_FOLLOW)?;
            }
            Pending::Hidden(file) => drop(file.persist_noclobber(path)?),
        }
        // Not every file system can sync a folder, and the file is already there.
        let _ = File::open(&self.folder).and_then(|folder| folder.sync_all());
        Ok(())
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
