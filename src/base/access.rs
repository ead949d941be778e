//! Which files a query may open: any, or on a worker only those under its root and its symbol folders.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::{Result, expand_home, fail, failure};
use perfql_linux::path_of;

#[derive(Clone, Debug, Default)]
pub struct Access(Option<Arc<Confinement>>);

/// Its paths have no links in them.
#[derive(Debug)]
struct Confinement {
    root: PathBuf,
    symbols: Vec<PathBuf>,
}

/// A path that leads to the file that was checked, even if a link on the way is changed afterwards.
pub struct Pinned {
    path: PathBuf,
    _handle: Option<File>,
}

impl Deref for Pinned {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

impl Access {
    pub fn confined(root: &Path, symbols: &[PathBuf]) -> Result<Self> {
        let resolved =
            |path: &Path| path.canonicalize().map_err(|error| failure!("cannot open {}: {error}", path.display()));
        let symbols = symbols.iter().map(|path| resolved(path)).collect::<Result<_>>()?;
        if !resolved(root)?.is_dir() {
            fail!("{} is not a folder", root.display());
        }
        Ok(Self(Some(Arc::new(Confinement { root: resolved(root)?, symbols }))))
    }

    pub fn root(&self) -> Option<&Path> {
        self.0.as_ref().map(|confinement| &*confinement.root)
    }

    pub fn symbol_folders(&self) -> &[PathBuf] {
        self.0.as_ref().map_or(&[], |confinement| &confinement.symbols)
    }

    /// Whether a path, as a query writes it, can mean something under a root.
    pub fn stays_below(path: &str) -> bool {
        let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        path != "-" && !Path::new(path).starts_with("~") && Path::new(path).components().all(descends)
    }

    /// The folder that a query's `symfs` means.
    pub fn symfs(&self, written: &str) -> Result<PathBuf> {
        let folder = self.root().map_or_else(|| expand_home(written), |root| root.join(written));
        match self.check(&folder) {
            Err(error) if is_refusal(&error) => fail!("symfs {written}: {error}"),
            _ if folder.is_dir() => Ok(folder),
            _ => fail!("symfs {written} is not a folder"),
        }
    }

    /// Refuses what lies outside.
    pub fn check(&self, path: &Path) -> io::Result<()> {
        self.0.as_ref().map_or(Ok(()), |confinement| confinement.handle(path).map(drop))
    }

    /// Every file that a query reads is opened through this. When confined, it must be a regular one.
    pub fn pin(&self, path: &Path) -> io::Result<Pinned> {
        let Some(confinement) = &self.0 else { return Ok(Pinned { path: path.to_owned(), _handle: None }) };
        let handle = confinement.handle(path)?;
        if !handle.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(Pinned { path: path_of(&handle), _handle: Some(handle) })
    }

    pub fn open(&self, path: &Path) -> io::Result<File> {
        File::open(&*self.pin(path)?)
    }
}

impl Confinement {
    /// Asks the kernel where the path has led. `O_PATH` neither reads a file nor wakes a device.
    fn handle(&self, path: &Path) -> io::Result<File> {
        let refusal = || io::Error::other(Outside);
        match File::options().read(true).custom_flags(libc::O_PATH).open(path) {
            Ok(handle) if self.holds(&path_of(&handle).read_link()?) => Ok(handle),
            Ok(_) => Err(refusal()),
            // Not even whether something exists outside is told.
            Err(error) => match path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok()) {
                Some(nearest) if nearest.canonicalize().is_ok_and(|nearest| self.holds(&nearest)) => Err(error),
                _ => Err(refusal()),
            },
        }
    }

    fn holds(&self, resolved: &Path) -> bool {
        self.symbols.iter().chain([&self.root]).any(|folder| resolved.starts_with(folder))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it is outside the worker's --root and --symbols")]
struct Outside;

pub fn is_refusal(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Outside>())
}
