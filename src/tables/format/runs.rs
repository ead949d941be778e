//! `runs`: Parquet, such as saved runs, and other tools' results.

use arrow::datatypes::Fields;
use perfql_base::Result;
use perfql_base::access::Access;
use perfql_base::entry::Entry;

use super::{Format, Partition, Scan};
use crate::store;

#[derive(Debug, Default)]
pub struct Runs {
    pipes: store::Pipes,
}

impl Format for Runs {
    fn function(&self) -> &'static str {
        "runs"
    }

    fn recognizes(&self, file: &Entry, access: &Access) -> bool {
        file.first_bytes(access).is_ok_and(|start| start.starts_with(store::PARQUET_MAGIC))
    }

    fn fixed_columns(&self) -> Option<Fields> {
        None
    }

    fn columns(&self, files: &[Entry], access: &Access) -> Result<Fields> {
        store::columns_of(files, access, &self.pipes)
    }

    fn nothing_at(&self, path: &str) -> String {
        format!("{path} holds no runs; save some there with save => '{path}'")
    }

    fn read(&self, scan: Scan) -> Result<Vec<Partition>> {
        let (columns, access, job) = (scan.columns.clone(), scan.access.clone(), scan.file_job.clone());
        let pipes = self.pipes.clone();
        Ok(scan.file_by_file(move |file| store::read(file, &columns, &access, &pipes, &job)))
    }
}
