//! The files that this process is writing, so that it can remove them when a signal ends it.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, io};

/// Readers skip hidden files, so one that SIGKILL leaves behind does no harm.
pub(super) const HIDDEN_PREFIX: &str = ".partial-";
/// A thread may still be adding files to a folder while it is removed.
const REMOVAL_TRIES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    /// A path that will be replaced. Two writers would lose one's result.
    Destination,
    /// A file or folder that must not outlive the process.
    Temporary,
}

struct Unfinished {
    paths: Vec<(PathBuf, Role)>,
    /// The process is about to exit, and must publish nothing more.
    is_ending: bool,
}

fn unfinished() -> MutexGuard<'static, Unfinished> {
    static UNFINISHED: Mutex<Unfinished> = Mutex::new(Unfinished { paths: Vec::new(), is_ending: false });
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a path on the list until it is dropped.
#[derive(Debug)]
pub(super) struct Registration(PathBuf);

pub(super) fn register(path: &Path, role: Role) -> io::Result<Registration> {
    let mut unfinished = unfinished();
    if unfinished.is_ending {
        return Err(io::ErrorKind::Interrupted.into());
    }
    if unfinished.paths.iter().any(|(other, _)| other == path) {
        return Err(io::Error::other("it is already being written; give each output a path of its own"));
    }
    unfinished.paths.push((path.to_owned(), role));
    Ok(Registration(path.to_owned()))
}

impl Drop for Registration {
    fn drop(&mut self) {
        unfinished().paths.retain(|(path, _)| *path != self.0);
    }
}

/// Runs the steps that put finished files in place, so that [`abandon_unfinished`] comes before all or after all.
pub(super) fn without_interruption(publish: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let unfinished = unfinished();
    if unfinished.is_ending { Err(io::ErrorKind::Interrupted.into()) } else { publish() }
}

/// For a process that is about to exit without unwinding. It removes every unfinished file, and refuses new ones.
pub fn abandon_unfinished() {
    let mut unfinished = unfinished();
    unfinished.is_ending = true;
    for (path, role) in &unfinished.paths {
        if *role == Role::Temporary {
            remove_while_in_use(path);
        }
    }
}

/// Removes a file, or a folder to which other threads may still be writing.
pub fn remove_while_in_use(path: &Path) {
    for _ in 0..REMOVAL_TRIES {
        let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
        if removed.is_ok() || !path.exists() {
            return;
        }
    }
}
