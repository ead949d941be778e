//! The one way in which perfql writes files: a result appears whole, or the place stays as it was.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use nix::fcntl::{AT_FDCWD, AtFlags, FcntlArg, OFlag, fcntl};
use nix::unistd::{AccessFlags, access, linkat};
use tempfile::NamedTempFile;

use super::unfinished::{self, HIDDEN_PREFIX, Registration, Role};
use crate::cancel::Cancel;

/// As many links as the kernel follows.
const MAX_LINKS: usize = 40;
const READER_POLL: Duration = Duration::from_millis(10);
/// Before the umask.
const ORDINARY_MODE: u32 = 0o666;
const PRIVATE_MODE: u32 = 0o600;

/// A file that is being written. Dropping it without `commit` leaves its path as it was.
///
/// A link is followed, and a file that is replaced keeps its mode. A pipe or a device is written to directly.
#[derive(Debug)]
pub struct OutputFile {
    file: File,
    ending: Ending,
}

/// What `commit` has to do.
#[derive(Debug)]
enum Ending {
    /// The bytes have already gone to a pipe or a device.
    Nothing,
    /// They are in a temporary file, and must be copied to this pipe or device.
    CopyTo(File),
    Replace(Replacement),
}

#[derive(Debug)]
struct Replacement {
    /// Absolute, and without links.
    path: PathBuf,
    /// The file's name while it is written, on a file system that has no `O_TMPFILE`.
    hidden: Option<(NamedTempFile, Registration)>,
    keeps_old: bool,
    _registration: Registration,
}

/// What a path leads to.
enum Destination {
    /// A regular file, or nothing yet.
    File(PathBuf),
    /// A pipe, a device, or an open descriptor such as `/dev/stdout`.
    Stream(PathBuf),
}

impl OutputFile {
    /// Fails unless the place can be written to. For a named pipe it waits for a reader, as a shell does.
    pub fn create(path: &Path, cancel: &Cancel) -> io::Result<Self> {
        match Destination::of(path)? {
            Destination::File(path) => Self::replacing(path, ORDINARY_MODE, false),
            Destination::Stream(path) => Ok(Self { file: open_stream(&path, cancel)?, ending: Ending::Nothing }),
        }
    }

    /// The same for a perf.data file, which is written as perf does it: its folder must exist, a new one is
    /// private, and an older one is kept with `.old` added to its name. Its file can always seek.
    pub fn create_recording(path: &Path, cancel: &Cancel) -> io::Result<Self> {
        match Destination::of(path)? {
            Destination::File(path) => Self::replacing_recording(path),
            Destination::Stream(path) => {
                Ok(Self { file: tempfile::tempfile()?, ending: Ending::CopyTo(open_stream(&path, cancel)?) })
            }
        }
    }

    /// Fails as `create_recording` would, but neither waits for a reader nor leaves anything open.
    pub fn check_recording(path: &Path) -> io::Result<()> {
        match Destination::of(path)? {
            Destination::File(path) => Self::replacing_recording(path).map(drop),
            Destination::Stream(path) if is_descriptor(&path) => Ok(()),
            Destination::Stream(path) => Ok(access(&path, AccessFlags::W_OK)?),
        }
    }

    fn replacing_recording(path: PathBuf) -> io::Result<Self> {
        path.parent().unwrap_or(&path).metadata()?;
        Self::replacing(path, PRIVATE_MODE, true)
    }

    fn replacing(path: PathBuf, mode: u32, keeps_old: bool) -> io::Result<Self> {
        let registration = unfinished::register(&path, Role::Destination)?;
        let old = path.metadata().ok();
        if old.is_some() {
            access(&path, AccessFlags::W_OK)?;
        }
        let folder = nearest_folder(path.parent().unwrap_or(&path))?;
        let unnamed = File::options().read(true).write(true).mode(mode).custom_flags(libc::O_TMPFILE).open(folder);
        let (file, hidden) = match unnamed {
            Ok(file) => (file, None),
            Err(_) => {
                let mut builder = tempfile::Builder::new();
                builder.prefix(HIDDEN_PREFIX).permissions(Permissions::from_mode(mode));
                let named = builder.tempfile_in(folder).map_err(without_path)?;
                let registration = unfinished::register(named.path(), Role::Temporary)?;
                (named.as_file().try_clone()?, Some((named, registration)))
            }
        };
        if let Some(old) = &old {
            copy_owner_and_mode(old, &file)?;
        }
        check_room(&file)?;
        Ok(Self { file, ending: Ending::Replace(Replacement { path, hidden, keeps_old, _registration: registration }) })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Whether `commit` will take the place of a file that is there.
    pub fn replaces_a_file(&self) -> bool {
        matches!(&self.ending, Ending::Replace(replacement) if replacement.path.exists())
    }

    /// Whether the bytes reach a pipe or a device as they are written, so that they cannot be taken back.
    pub fn is_stream(&self) -> bool {
        matches!(self.ending, Ending::Nothing)
    }

    /// Makes the file durable, and puts it in its place. Missing folders are made only now.
    pub fn commit(mut self) -> io::Result<()> {
        match self.ending {
            Ending::Nothing => Ok(()),
            Ending::CopyTo(mut stream) => {
                self.file.rewind()?;
                io::copy(&mut self.file, &mut stream).map(drop)
            }
            Ending::Replace(replacement) => replacement.put(&self.file),
        }
    }
}

impl Replacement {
    fn put(&self, mut file: &File) -> io::Result<()> {
        file.sync_all()?;
        let folder = self.path.parent().unwrap_or(&self.path);
        unfinished::without_interruption(|| {
            fs::create_dir_all(folder)?;
            // A link cannot replace a file, so the file gets a hidden name first, and is then renamed.
            let linked;
            let name = match &self.hidden {
                Some((named, _)) => named.path(),
                None => {
                    let own = crate::path_of(file);
                    let link = |name: &Path| Ok(linkat(AT_FDCWD, &own, AT_FDCWD, name, AtFlags::AT_SYMLINK_FOLLOW)?);
                    linked = tempfile::Builder::new().prefix(HIDDEN_PREFIX).make_in(folder, link)?;
                    linked.path()
                }
            };
            if self.keeps_old && self.path.exists() {
                fs::rename(&self.path, self.path.with_added_extension("old"))?;
            }
            match fs::rename(name, &self.path) {
                // The file is a mount point, as when it is shared with a container. Only its contents can change.
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                    file.rewind()?;
                    io::copy(&mut file, &mut File::create(&self.path)?).map(drop)
                }
                renamed => renamed,
            }
        })?;
        // Not every file system can sync a folder, and the file is already there.
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

impl Destination {
    fn of(path: &Path) -> io::Result<Self> {
        if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(io::Error::new(ErrorKind::IsADirectory, "it is a folder; give a file's name"));
        }
        let path = resolve(path)?;
        match path.metadata() {
            Ok(found) if !found.is_file() || is_descriptor(&path) => Ok(Self::Stream(path)),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(Self::File(path)),
        }
    }
}

/// The absolute path without links, even where its end does not exist yet. It stops at an open descriptor.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return path.canonicalize() };
        let existing = nearest_folder(parent)?;
        let mut folder = existing.canonicalize()?;
        for missing in parent.strip_prefix(existing).unwrap_or(parent).components() {
            if missing == Component::ParentDir {
                folder.pop();
            } else {
                folder.push(missing);
            }
        }
        path = folder.join(name);
        match path.read_link() {
            Ok(target) if !is_descriptor(&path) => path = folder.join(target),
            _ => return Ok(path),
        }
    }
    Err(io::Error::from_raw_os_error(libc::ELOOP))
}

/// Whether it is `/proc/PID/fd/N`, to which `/dev/stdout` and a shell's `>(command)` lead.
fn is_descriptor(resolved: &Path) -> bool {
    resolved.starts_with("/proc") && resolved.parent().is_some_and(|folder| folder.ends_with("fd"))
}

/// The folder itself or, while that does not exist, the closest one above it.
pub(super) fn nearest_folder(absolute: &Path) -> io::Result<&Path> {
    match absolute.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok()) {
        Some(folder) if folder.is_dir() => Ok(folder),
        Some(other) => Err(io::Error::new(ErrorKind::NotADirectory, format!("{} is not a folder", other.display()))),
        None => Err(ErrorKind::NotFound.into()),
    }
}

/// `tempfile` adds its random name to an error, which tells the user nothing.
pub(super) fn without_path(error: io::Error) -> io::Error {
    let message = error.to_string();
    io::Error::new(error.kind(), message.split(" at path ").next().unwrap_or_default())
}

fn copy_owner_and_mode(old: &Metadata, file: &File) -> io::Result<()> {
    // Only root may give a file away, but any member of its group may keep that.
    if std::os::unix::fs::fchown(file, Some(old.uid()), Some(old.gid())).is_err() {
        let _ = std::os::unix::fs::fchown(file, None, Some(old.gid()));
    }
    // Some file systems have one mode for all files, and refuse any change to it.
    if file.metadata()?.mode() != old.mode() {
        file.set_permissions(old.permissions())?;
    }
    Ok(())
}

/// A full disk lets a file be made, and refuses only its first byte.
pub(super) fn check_room(empty: &File) -> io::Result<()> {
    empty.write_all_at(&[0], 0)?;
    empty.set_len(0)
}

fn open_stream(path: &Path, cancel: &Cancel) -> io::Result<File> {
    // Opened again, a redirected standard output would have an offset of its own, and overwrite other output.
    let own_descriptors = PathBuf::from(format!("/proc/{}/fd", std::process::id()));
    if path == own_descriptors.join("1") {
        return Ok(io::stdout().as_fd().try_clone_to_owned()?.into());
    } else if path == own_descriptors.join("2") {
        return Ok(io::stderr().as_fd().try_clone_to_owned()?.into());
    }
    let kind = path.metadata()?.file_type();
    let mut file = loop {
        match File::options().append(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path) {
            Err(error) if kind.is_fifo() && error.raw_os_error() == Some(libc::ENXIO) => {
                if cancel.is_requested() {
                    return Err(ErrorKind::Interrupted.into());
                }
                std::thread::sleep(READER_POLL);
            }
            opened => break opened?,
        }
    };
    fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    if kind.is_char_device() {
        // A device that has no room says so even to an empty write.
        let _nothing = file.write(&[])?;
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(path: &Path, text: &str) -> io::Result<OutputFile> {
        let output = OutputFile::create(path, &Cancel::default())?;
        output.file().write_all(text.as_bytes())?;
        Ok(output)
    }

    #[test]
    fn nothing_changes_until_the_commit() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/deeper/x");
        drop(write(&path, "abandoned").unwrap());
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        write(&path, "old").unwrap().commit().unwrap();
        let pending = write(&path, "new").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert!(write(&path, "other").unwrap_err().to_string().contains("already being written"));
        pending.commit().unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "new");
        assert_eq!(path.parent().unwrap().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn links_are_followed_even_to_nothing_but_not_for_ever() {
        let folder = tempfile::tempdir().unwrap();
        let [link, target, cycle] = ["link", "target", "cycle"].map(|name| folder.path().join(name));
        std::os::unix::fs::symlink("target", &link).unwrap();
        write(&link, "through").unwrap().commit().unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read_to_string(target).unwrap(), "through");
        std::os::unix::fs::symlink("cycle", &cycle).unwrap();
        assert_eq!(write(&cycle, "").unwrap_err().raw_os_error(), Some(libc::ELOOP));
    }
}
