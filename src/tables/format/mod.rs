//! The kinds of file that can be read as a table. Each is one file here that implements [`Format`].
//!
//! Listing, `key=value` folders, filters on them, and workers are common to all, and are in `dataset`.

mod recording;
mod runs;
mod samples;

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Fields, SchemaRef};
use perfql_base::access::Access;
use perfql_base::entry::{Batches, Entry};
use perfql_base::{Job, Result};
use perfql_samples::{Filter, MixedEvents};
pub use recording::Recording;
pub use runs::Runs;
pub use samples::Samples;

/// What a format needs besides the paths, as text, so that it can be sent to a worker.
pub type Options = BTreeMap<String, String>;

/// Every format. Where a path holds files that several of them recognize, the earliest reads it.
pub fn all(options: &Options) -> Vec<Arc<dyn Format>> {
    vec![Arc::new(Runs::default()), Arc::new(Samples::from_options(options)), Arc::new(Recording)]
}

/// The format that this SQL function reads.
pub fn named(function: &str, options: &Options) -> Option<Arc<dyn Format>> {
    all(options).into_iter().find(|format| format.function() == function)
}

/// The rows of one thread. Each batch comes with the position of its file in [`Scan::files`].
pub type Partition = Batches<(usize, RecordBatch)>;

pub trait Format: Any + Debug + Send + Sync {
    /// The SQL function that reads it.
    fn function(&self) -> &'static str;

    /// What [`named`] needs to make the same format again.
    fn options(&self) -> Options {
        Options::new()
    }

    /// Whether a path that holds this file stands for this format, after FROM or as `rows`.
    fn recognizes(&self, file: &Entry, access: &Access) -> bool;

    /// Whether this folder is one input, and not a collection of inputs.
    fn is_one_input(&self, _folder: &Path) -> bool {
        false
    }

    /// Whether this file or folder is left out, unless a path ends in its name.
    fn is_extra(&self, _path: &Path) -> bool {
        false
    }

    /// The columns that it has whatever the files hold, if there are such.
    fn fixed_columns(&self) -> Option<Fields>;

    /// The columns of these files.
    fn columns(&self, _files: &[Entry], _access: &Access) -> Result<Fields> {
        Ok(self.fixed_columns().unwrap_or_default())
    }

    /// The values that the column `event` takes in these files.
    fn events(&self, _files: &[Entry], _access: &Access) -> Result<BTreeSet<String>> {
        Ok(BTreeSet::new())
    }

    /// The error for a path that exists, but holds no file of this format.
    fn nothing_at(&self, path: &str) -> String;

    /// Whether [`Format::read`] heeds [`Scan::filter`].
    fn takes_filter(&self) -> bool {
        false
    }

    /// Whether several threads can share the work of one file.
    fn splits_files(&self) -> bool {
        false
    }

    /// Drops the files of other kinds that were met in folders.
    fn retain_own(&self, _files: &mut Vec<Entry>, _access: &Access, _job: &Job) -> Result<()> {
        Ok(())
    }

    /// `scan.partitions` partitions, which together give each row once. They open no file until they are read.
    fn read(&self, scan: Scan) -> Result<Vec<Partition>>;
}

/// One reading of some files.
pub struct Scan {
    pub files: Arc<[Entry]>,
    /// The format's own columns that the query uses.
    pub columns: SchemaRef,
    /// Conditions that only spare work: the query tests them again.
    pub filter: Filter,
    pub mixed_events: MixedEvents,
    pub partitions: usize,
    pub access: Access,
    pub job: Job,
    /// The same job, for notices about single files. It passes only the first few on.
    pub file_job: Job,
}

impl Scan {
    /// Gives each partition a stretch of the files, so that one partition after another has the rows in order.
    fn file_by_file(&self, read: impl Fn(&Entry) -> Result<Batches> + Clone + Send + 'static) -> Vec<Partition> {
        let partition = |number: usize| -> Partition {
            let (files, read) = (Arc::clone(&self.files), read.clone());
            let stretch = files.len() * number / self.partitions..files.len() * (number + 1) / self.partitions;
            Box::new(stretch.flat_map(move |position| {
                let batches = read(&files[position]).unwrap_or_else(|error| Box::new(std::iter::once(Err(error))));
                batches.map(move |batch| Ok((position, batch?)))
            }))
        };
        (0..self.partitions).map(partition).collect()
    }
}
