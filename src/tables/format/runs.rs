//! `runs`: Parquet, such as saved runs, and other tools' results.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Fields};
use perfql_base::Result;
use perfql_base::access::Access;
use perfql_base::columns::LIST_POSITION;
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

    fn is_extra(&self, path: &Path) -> bool {
        store::criterion::is_extra(path)
    }

    fn fixed_columns(&self) -> Option<Fields> {
        None
    }

    fn columns(&self, files: &[Entry], access: &Access) -> Result<Fields> {
        let columns = store::columns_of(files, access, &self.pipes)?;
        if columns.is_empty() || files.iter().all(|file| file.list_position.is_none()) {
            return Ok(columns);
        }
        Ok(store::united(&columns, &vec![Field::new(LIST_POSITION, DataType::Int64, true)].into()))
    }

    fn nothing_at(&self, path: &str) -> String {
        format!("{path} holds no runs; save some there with save => '{path}'")
    }

    fn read(&self, scan: Scan) -> Result<Vec<Partition>> {
        let (columns, access, job) = (scan.columns.clone(), scan.access.clone(), scan.file_job.clone());
        let pipes = self.pipes.clone();
        Ok(scan.file_by_file(move |file| {
            let (batches, position) = (store::read(file, &columns, &access, &pipes, &job)?, file.list_position);
            Ok(Box::new(batches.map(move |batch| with_list_position(batch?, position))))
        }))
    }
}

fn with_list_position(batch: RecordBatch, position: Option<usize>) -> Result<RecordBatch> {
    let (Some(position), Ok(column)) = (position, batch.schema().index_of(LIST_POSITION)) else { return Ok(batch) };
    let (schema, mut columns, rows) = batch.into_parts();
    let positions = Arc::new(Int64Array::from_value(position as i64, rows)) as _;
    columns[column] = store::conformed_column(&positions, schema.field(column).data_type())?;
    Ok(RecordBatch::try_new(schema, columns)?)
}
