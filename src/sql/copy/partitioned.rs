//! `COPY ... PARTITIONED BY` to Parquet. DataFusion's own writer keeps a file open and a row group in memory for each
//! value, and leaves what it wrote if the query fails.

use std::path::PathBuf;
use std::sync::Arc;

use datafusion::common::runtime::JoinSet;
use datafusion::common::{Result, plan_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::logical_expr::dml::CopyTo;
use datafusion::physical_plan::{ExecutionPlan, execute_stream_partitioned};
use futures::TryStreamExt;
use perfql_base::expand_home;
use perfql_base::folders::is_folder_key;
use perfql_tables::store::{PartitionedWriter, Staged};

use super::{failed, written_by};
use crate::error::lost_task;
use crate::host::Host;

#[derive(Clone)]
struct Partitioned {
    folder: PathBuf,
    keys: Vec<String>,
    host: Arc<Host>,
}

/// With options, it is left to DataFusion, whose options they are.
pub fn is_meant(copy: &CopyTo) -> bool {
    let is_plain = copy.options.is_empty() && !copy.output_url.contains("://");
    is_plain && !copy.partition_by.is_empty() && copy.file_type.get_ext() == "parquet"
}

pub fn plan(copy: &CopyTo, host: &Arc<Host>) -> Result<LogicalPlan> {
    if let Some(key) = copy.partition_by.iter().find(|key| !is_folder_key(key)) {
        return plan_err!("the column {key} cannot name a folder; give it a plain name with AS");
    }
    if copy.partition_by.len() >= copy.input.schema().fields().len() {
        return plan_err!("PARTITIONED BY takes every column, which leaves none for the files");
    }
    let files =
        Partitioned { folder: expand_home(&copy.output_url), keys: copy.partition_by.clone(), host: Arc::clone(host) };
    written_by(copy, LogicalPlan::clone(&copy.input), move |rows, context| files.clone().write(rows, context))
}

impl Partitioned {
    async fn write(self, rows: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<u64> {
        let (mut writers, mut staged, mut count) = (JoinSet::new(), Vec::new(), 0);
        for partition in execute_stream_partitioned(rows, context)? {
            writers.spawn(self.clone().stage(partition));
        }
        while let Some(written) = writers.join_next().await {
            let (files, rows) = written.map_err(lost_task)??;
            staged.push(files);
            count += rows;
        }
        if let Some(used) = Staged::publish(&staged).map_err(|error| failed(&self.folder, error))? {
            self.host.job().notice(format!(
                "{} held files already, and the new ones were added to them. If they are the same rows, they now \
                 count twice; remove the older files",
                used.display()
            ));
        }
        Ok(count)
    }

    async fn stage(self, mut batches: SendableRecordBatchStream) -> Result<(Staged, u64)> {
        let cannot_write = |error| failed(&self.folder, error);
        let (mut writer, mut count) = (PartitionedWriter::new(&self.folder, &self.keys).map_err(cannot_write)?, 0);
        while let Some(batch) = batches.try_next().await? {
            writer.add(&batch).map_err(cannot_write)?;
            count += batch.num_rows() as u64;
        }
        Ok((writer.finish().map_err(cannot_write)?, count))
    }
}
