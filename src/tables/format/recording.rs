//! `recording`: a row for each event of some recordings.

use std::path::Path;

use arrow::datatypes::Fields;
use perfql_base::access::Access;
use perfql_base::entry::Entry;
use perfql_base::{Job, Result};

use super::{Format, Partition, Scan};

#[derive(Debug)]
pub struct Recording;

impl Format for Recording {
    fn function(&self) -> &'static str {
        "recording"
    }

    /// The bare path of a recording stands for its samples.
    fn recognizes(&self, _: &Entry, _: &Access) -> bool {
        false
    }

    fn is_one_input(&self, folder: &Path) -> bool {
        perfql_samples::is_folder_recording(folder)
    }

    fn fixed_columns(&self) -> Option<Fields> {
        Some(perfql_samples::overview_fields())
    }

    fn nothing_at(&self, path: &str) -> String {
        format!("{path} holds no recordings")
    }

    fn retain_own(&self, files: &mut Vec<Entry>, access: &Access, job: &Job) -> Result<()> {
        perfql_samples::retain_recordings(files, access, job)
    }

    fn read(&self, scan: Scan) -> Result<Vec<Partition>> {
        let (access, job) = (scan.access.clone(), scan.file_job.clone());
        Ok(scan.file_by_file(move |file| Ok(Box::new(std::iter::once(perfql_samples::overview(file, &access, &job))))))
    }
}
