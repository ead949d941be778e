//! Several new files that appear in a folder together, or not at all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::output::{check_room, nearest_folder, without_path};
use super::unfinished::{self, HIDDEN_PREFIX, Registration, Role};

/// A hidden folder on the destination's file system. Dropping it removes the files that were not published.
#[derive(Debug)]
pub struct StagingFolder {
    destination: PathBuf,
    hidden: TempDir,
    _registration: Registration,
}

impl StagingFolder {
    /// Fails unless files can be added to `destination`, which need not exist yet.
    pub fn create(destination: &Path) -> io::Result<Self> {
        let absolute = std::path::absolute(destination)?;
        let hidden = TempDir::with_prefix_in(HIDDEN_PREFIX, nearest_folder(&absolute)?).map_err(without_path)?;
        let registration = unfinished::register(hidden.path(), Role::Temporary)?;
        check_room(&tempfile::tempfile_in(hidden.path())?)?;
        Ok(Self { destination: destination.to_owned(), hidden, _registration: registration })
    }

    /// Where the files are written.
    pub fn path(&self) -> &Path {
        self.hidden.path()
    }

    /// Moves each file into the subfolder of the destination that is given with it.
    pub fn publish(&self, files: &[(PathBuf, PathBuf)]) -> io::Result<()> {
        for (file, _) in files {
            File::open(file)?.sync_all()?;
        }
        unfinished::without_interruption(|| {
            fs::create_dir_all(&self.destination)?;
            let mut published = Vec::new();
            let moved = files.iter().try_for_each(|(file, subfolder)| {
                let folder = self.destination.join(subfolder);
                let path = folder.join(file.file_name().unwrap_or_default());
                fs::create_dir_all(folder)?;
                fs::rename(file, &path)?;
                published.push(path);
                Ok(())
            });
            if moved.is_err() {
                for path in published {
                    let _ = fs::remove_file(path);
                }
            }
            moved
        })
    }
}
