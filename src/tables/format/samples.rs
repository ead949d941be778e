//! `samples`: a row for each sample of some recordings.

use std::collections::BTreeSet;
use std::path::Path;

use arrow::datatypes::{DataType, Fields};
use perfql_base::access::Access;
use perfql_base::entry::Entry;
use perfql_base::{Job, Result};
use perfql_samples::names::Names;
use perfql_samples::{FrameDetail, Selection};

use super::{Format, Options, Partition, Scan};

const SYMFS: &str = "symfs";
const WALL_CLOCK: &str = "wall_clock";
const FRAMES: &str = "frames";
const FRAME_DICTIONARY: &str = "frame_dictionary";
const FOLDED: &str = "folded";
const FRAME_DETAILS: [(FrameDetail, &str); 2] =
    [(FrameDetail::Functions, "functions"), (FrameDetail::FunctionsAndSources, "sources")];

#[derive(Clone, Debug, Default)]
pub struct Samples {
    /// A folder with the recorded machine's binaries.
    pub symfs: Option<String>,
    /// These are as in [`Selection`].
    pub frames: FrameDetail,
    pub has_frame_dictionary: bool,
    pub is_folded: bool,
    pub is_wall_clock: bool,
}

impl Samples {
    pub(super) fn from_options(options: &Options) -> Self {
        let detail = FRAME_DETAILS.into_iter().find(|(_, name)| options.get(FRAMES).is_some_and(|given| given == name));
        Self {
            symfs: options.get(SYMFS).cloned(),
            frames: detail.map(|(detail, _)| detail).unwrap_or_default(),
            has_frame_dictionary: options.contains_key(FRAME_DICTIONARY),
            is_folded: options.contains_key(FOLDED),
            is_wall_clock: options.contains_key(WALL_CLOCK),
        }
    }

    fn everything(&self, trace_fields: Fields) -> Selection {
        let plain = Selection::everything_of(self.is_wall_clock, trace_fields);
        let selection = Selection { frames: self.frames, has_frame_dictionary: self.has_frame_dictionary, ..plain };
        if self.is_folded { selection.folded() } else { selection }
    }

    /// Its columns, where the same files read in another way have these.
    pub fn columns_like(&self, columns: &Fields) -> Fields {
        self.everything(trace_fields_of(columns)).schema().fields().clone()
    }
}

fn trace_fields_of(columns: &Fields) -> Fields {
    match columns.find("fields").map(|(_, field)| field.data_type()) {
        Some(DataType::Struct(members)) => members.clone(),
        _ => Fields::empty(),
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
        let flags =
            [(FRAME_DICTIONARY, self.has_frame_dictionary), (FOLDED, self.is_folded), (WALL_CLOCK, self.is_wall_clock)];
        options
            .extend(flags.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| (name.into(), true.to_string())));
        options
    }

    fn recognizes(&self, file: &Entry, access: &Access) -> bool {
        perfql_samples::is_recording(file, access)
    }

    fn is_one_input(&self, folder: &Path) -> bool {
        perfql_samples::is_folder_recording(folder)
    }

    fn fixed_columns(&self) -> Option<Fields> {
        Some(self.everything(Fields::empty()).schema().fields().clone())
    }

    fn columns(&self, files: &[Entry], access: &Access) -> Result<Fields> {
        Ok(self.everything(perfql_samples::recorded_fields(files, access)).schema().fields().clone())
    }

    fn events(&self, files: &[Entry], access: &Access) -> Result<BTreeSet<String>> {
        let mut events = perfql_samples::recorded_events(files, access)?;
        events.extend(self.is_wall_clock.then(|| perfql_samples::WALL_CLOCK.into()));
        Ok(events)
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

    fn retain_own(&self, files: &mut Vec<Entry>, access: &Access, job: &Job) -> Result<()> {
        perfql_samples::retain_recordings(files, access, job)
    }

    fn read(&self, scan: Scan) -> Result<Vec<Partition>> {
        let mut selection =
            Selection { filter: scan.filter, ..self.everything(trace_fields_of(scan.columns.fields())) };
        selection.columns.retain(|column| scan.columns.index_of(column.name()).is_ok());
        let symfs = self.symfs.as_ref().map(|symfs| scan.access.symfs(symfs)).transpose()?;
        let names = Names::of_recordings(symfs, scan.access, scan.files.clone(), scan.job);
        let decoding = perfql_samples::Scan::new(&scan.files, selection, names, scan.mixed_events, scan.file_job);
        Ok(decoding.partitions(scan.partitions))
    }
}
