//! `samples`: a row for each sample of some recordings.

use std::collections::BTreeSet;
use std::path::Path;

use arrow::datatypes::Fields;
use perfql_base::access::Access;
use perfql_base::entry::Entry;
use perfql_base::{Job, Result};
use perfql_samples::names::Names;
use perfql_samples::{FrameDetail, Selection};

use super::{Format, Options, Partition, Scan};

const SYMFS: &str = "symfs";
const FRAMES: &str = "frames";
const FRAME_DETAILS: [(FrameDetail, &str); 2] =
    [(FrameDetail::Functions, "functions"), (FrameDetail::FunctionsAndSources, "sources")];

#[derive(Clone, Debug, Default)]
pub struct Samples {
    /// A folder with the recorded machine's binaries.
    pub symfs: Option<String>,
    /// As in [`Selection`].
    pub frames: FrameDetail,
}

impl Samples {
    pub(super) fn from_options(options: &Options) -> Self {
        let detail = FRAME_DETAILS.into_iter().find(|(_, name)| options.get(FRAMES).is_some_and(|given| given == name));
        Self { symfs: options.get(SYMFS).cloned(), frames: detail.map(|(detail, _)| detail).unwrap_or_default() }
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
        if let Some((_, name)) = FRAME_DETAILS.into_iter().find(|(detail, _)| *detail == self.frames) {
            options.insert(FRAMES.into(), name.into());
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
        let mut selection = Selection { frames: self.frames, filter: scan.filter, ..Selection::everything() };
        selection.columns.retain(|column| scan.columns.index_of(column.name()).is_ok());
        let symfs = self.symfs.as_ref().map(|symfs| scan.access.symfs(symfs)).transpose()?;
        let names = Names::of_recordings(symfs, scan.access, scan.files.clone(), scan.job);
        let decoding = perfql_samples::Scan::new(&scan.files, selection, names, scan.mixed_events, scan.file_job);
        Ok(decoding.partitions(scan.partitions))
    }
}
