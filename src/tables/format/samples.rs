//! `samples`: a row for each sample of some recordings.

use std::collections::BTreeSet;
use std::path::Path;

use arrow::datatypes::Fields;
use perfql_base::access::Access;
use perfql_base::entry::Entry;
use perfql_base::{Job, Result};
use perfql_samples::Selection;
use perfql_samples::names::Names;

use super::{Format, Options, Partition, Scan};

const SYMFS: &str = "symfs";
const NAMES_ONLY: &str = "names_only";

#[derive(Clone, Debug, Default)]
pub struct Samples {
    /// A folder with the recorded machine's binaries.
    pub symfs: Option<String>,
    /// As in [`Selection`].
    pub names_only: bool,
}

impl Samples {
    pub(super) fn from_options(options: &Options) -> Self {
        Self { symfs: options.get(SYMFS).cloned(), names_only: options.contains_key(NAMES_ONLY) }
    }
}

impl Format for Samples {
    fn function(&self) -> &'static str {
        "samples"
    }

    fn options(&self) -> Options {
        let mut options = Options::new();
        if let Some(symfs) = &self.symfs {
            options.insert(SYMFS.into(), symfs.clone());
        }
        if self.names_only {
            options.insert(NAMES_ONLY.into(), String::new());
        }
        options
    }

    fn recognizes(&self, file: &Entry, access: &Access) -> bool {
        perfql_samples::is_recording(file, access)
    }

    fn is_one_input(&self, folder: &Path) -> bool {
        perfql_samples::is_folder_recording(folder)
    }

    fn fixed_columns(&self) -> Option<Fields> {
        Some(Selection::everything().schema().fields().clone())
    }

    fn events(&self, files: &[Entry], access: &Access) -> Result<BTreeSet<String>> {
        perfql_samples::recorded_events(files, access)
    }

    fn nothing_at(&self, path: &str) -> String {
        format!("{path} holds no recordings")
    }

    fn takes_filter(&self) -> bool {
        true
    }

    fn splits_files(&self) -> bool {
        true
    }

    fn retain_own(&self, files: &mut Vec<Entry>, access: &Access, job: &Job) {
        perfql_samples::retain_recordings(files, access, job);
    }

    fn read(&self, scan: Scan) -> Result<Vec<Partition>> {
        let mut selection = Selection { names_only: self.names_only, filter: scan.filter, ..Selection::everything() };
        selection.columns.retain(|column| scan.columns.index_of(column.name()).is_ok());
        let symfs = self.symfs.as_ref().map(|symfs| scan.access.symfs(symfs)).transpose()?;
        let names = Names::of_recordings(symfs, scan.access, scan.files.clone(), scan.job);
        let decoding = perfql_samples::Scan::new(&scan.files, selection, names, scan.mixed_events, scan.file_job);
        Ok(decoding.partitions(scan.partitions))
    }
}
