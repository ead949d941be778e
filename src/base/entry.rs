//! One input file of a table.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;

use crate::Result;
use crate::access::Access;

pub const STANDARD_INPUT: &str = "-";

/// What reading a file gives.
pub type Batches<T = RecordBatch> = Box<dyn Iterator<Item = Result<T>> + Send>;

#[derive(Clone, Debug)]
pub struct Entry {
    pub path: PathBuf,
    /// The path as rows and messages show it: on a worker, relative to the root.
    pub name: String,
    /// Otherwise it was met in a folder, and is passed over if it is of another kind.
    pub was_named: bool,
    /// Which item of a list of paths it came from. `None` if there was only one path.
    pub list_position: Option<usize>,
}

impl Entry {
    pub fn new(path: PathBuf, was_named: bool, access: &Access) -> Self {
        Self { name: name_of(&path, access), path, was_named, list_position: None }
    }

    /// Reading a pipe would use it up, so only regular files are looked at.
    pub fn first_bytes(&self, access: &Access) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if self.path.is_file() {
            access.open(&self.path)?.take(8).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    pub fn has_extension(&self, extension: &str) -> bool {
        self.path.extension().is_some_and(|own| own == extension)
    }

    /// `None` for a pipe or a folder.
    pub fn size(&self) -> Option<u64> {
        self.path.metadata().ok().filter(|file| file.is_file()).map(|file| file.len())
    }
}

/// The path as rows and messages show it.
pub fn name_of(path: &Path, access: &Access) -> String {
    access.root().and_then(|root| path.strip_prefix(root).ok()).unwrap_or(path).to_string_lossy().into_owned()
}
