//! A COPY of rows: to one file, or to new files in a folder.
//!
//! DataFusion's own writers empty the older file before the query has run, and leave what they wrote if it fails.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::runtime::JoinSet;
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::logical_expr::dml::CopyTo;
use datafusion::object_store::buffered::BufWriter;
use datafusion::physical_plan::{ExecutionPlan, execute_stream, execute_stream_partitioned};
use futures::TryStreamExt;
use perfql_base::expand_home;
use perfql_base::folders::is_folder_key;
use perfql_linux::files::StagingFolder;
use perfql_tables::export::{Encoder, FolderWriter, NewEncoder};
use tokio::io::AsyncWriteExt;

use super::encoding::{encoder_for, take_switch};
use super::{create_output, failed, written_by};
use crate::error::lost_task;
use crate::host::Host;

/// Each with the folder that it belongs in.
type StagedFiles = Vec<(PathBuf, PathBuf)>;

#[derive(Clone)]
struct Export {
    /// As the statement has it, for messages; and unless `remote` is set, where the rows go.
    path: PathBuf,
    /// A place in an object store that an embedding program has registered.
    remote: Option<ListingTableUrl>,
    /// The columns under the names that the statement gave them.
    columns: SchemaRef,
    keys: Vec<String>,
    keeps_keys: bool,
    extension: String,
    new_encoder: NewEncoder,
    host: Arc<Host>,
}

/// `None` for a format that only DataFusion can write.
pub fn plan(copy: &CopyTo, state: &SessionState, host: &Arc<Host>) -> Result<Option<LogicalPlan>> {
    let (mut options, extension) = (copy.options.clone(), copy.file_type.get_ext());
    let keeps_keys = take_switch(&mut options, "execution.keep_partition_by_columns")?
        .unwrap_or(state.config_options().execution.keep_partition_by_columns);
    let is_one_file = take_switch(&mut options, "single_file_output")?;
    let Some(new_encoder) = encoder_for(&extension, options, state)? else { return Ok(None) };
    if let Some(key) = copy.partition_by.iter().find(|key| !is_folder_key(key)) {
        return plan_err!("the column {key} cannot name a folder; give it a plain name with AS");
    }
    if !keeps_keys && copy.partition_by.len() >= copy.input.schema().fields().len() {
        return plan_err!("PARTITIONED BY takes every column, which leaves none for the files");
    }
    let (path, remote) = place(&copy.output_url)?;
    // As in DataFusion, a new name without an extension is a folder's.
    let names_a_folder =
        copy.output_url.ends_with('/') || path.is_dir() || path.extension().is_none() && !path.exists();
    let is_one_file = copy.partition_by.is_empty() && is_one_file.unwrap_or(!names_a_folder);
    let columns = Arc::clone(copy.input.schema().inner());
    new_encoder(&columns).map_err(|error| failed(&path, error))?;
    let (keys, host) = (copy.partition_by.clone(), Arc::clone(host));
    let export = Export { path, remote, columns, keys, keeps_keys, extension, new_encoder, host };
    let input = LogicalPlan::clone(&copy.input);
    let plan = if is_one_file {
        written_by(copy, input, move |rows, context| export.clone().write_file(rows, context))
    } else {
        written_by(copy, input, move |rows, context| export.clone().write_folder(rows, context))
    };
    plan.map(Some)
}

/// A path of this machine, or else the URL.
fn place(target: &str) -> Result<(PathBuf, Option<ListingTableUrl>)> {
    if target.is_empty() {
        return plan_err!("COPY needs a path after TO");
    } else if !target.contains("://") {
        return Ok((expand_home(target), None));
    }
    let url = ListingTableUrl::parse(target)?;
    if url.scheme() != "file" {
        return Ok((target.into(), Some(url)));
    }
    let path = url.get_url().to_file_path().map_err(|()| plan_datafusion_err!("{target} is not a local path"))?;
    Ok((path, None))
}

impl Export {
    async fn write_file(self, rows: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<u64> {
        let cannot_write = |error| failed(&self.path, error);
        let Some(url) = &self.remote else {
            let output = create_output(&self.path).await?;
            let file = output.file().try_clone().map_err(cannot_write)?;
            let count = self.encode(execute_stream(rows, context)?, file).await?;
            output.commit().map_err(cannot_write)?;
            return Ok(count);
        };
        let staging = self.stage_for_upload(url, &context)?;
        let staged = staging.path().join("rows");
        let file = File::create(&staged).map_err(cannot_write)?;
        let count = self.encode(execute_stream(rows, Arc::clone(&context))?, file).await?;
        upload(&staged, url, Path::new(""), &context).await?;
        Ok(count)
    }

    /// Encodes on another thread, since a pipe may block for ever, and the statement must still heed Ctrl-C.
    async fn encode(&self, mut batches: SendableRecordBatchStream, file: File) -> Result<u64> {
        type Writer = (Box<dyn Encoder>, File);
        let step = |(mut encoder, mut file): Writer, batch: Option<RecordBatch>| {
            tokio::task::spawn_blocking(move || -> io::Result<Writer> {
                match batch {
                    Some(batch) => encoder.write(&batch, &mut file)?,
                    None => encoder.finish(&mut file)?,
                }
                Ok((encoder, file))
            })
        };
        let cannot_write = |error| failed(&self.path, error);
        let mut writer = ((self.new_encoder)(&self.columns).map_err(cannot_write)?, file);
        let (mut next, mut count) = (batches.try_next().await?, 0);
        while let Some(batch) = next {
            count += batch.num_rows() as u64;
            let writing = step(writer, Some(batch));
            next = batches.try_next().await?;
            writer = writing.await.map_err(lost_task)?.map_err(cannot_write)?;
        }
        step(writer, None).await.map_err(lost_task)?.map_err(cannot_write)?;
        Ok(count)
    }

    async fn write_folder(self, rows: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<u64> {
        let staging = match &self.remote {
            Some(url) => self.stage_for_upload(url, &context)?,
            None => StagingFolder::create(&self.path).map_err(|error| failed(&self.path, error))?,
        };
        let staging = Arc::new(staging);
        let (mut writers, mut files, mut count) = (JoinSet::new(), Vec::new(), 0);
        for partition in execute_stream_partitioned(rows, Arc::clone(&context))? {
            writers.spawn(self.clone().stage(partition, Arc::clone(&staging)));
        }
        while let Some(written) = writers.join_next().await {
            match written.map_err(lost_task).flatten() {
                Ok((own_files, own_count)) => {
                    files.extend(own_files);
                    count += own_count;
                }
                Err(error) => {
                    // So that the staged files are gone by the time the error is reported.
                    writers.shutdown().await;
                    return Err(error);
                }
            }
        }
        match &self.remote {
            None => self.publish(&staging, &files)?,
            Some(url) => {
                for (file, folder) in &files {
                    upload(file, url, &folder.join(file.file_name().unwrap_or_default()), &context).await?;
                }
            }
        }
        Ok(count)
    }

    async fn stage(
        self,
        mut batches: SendableRecordBatchStream,
        staging: Arc<StagingFolder>,
    ) -> Result<(StagedFiles, u64)> {
        let cannot_write = |error| failed(&self.path, error);
        let new_encoder = Arc::clone(&self.new_encoder);
        let mut writer = FolderWriter::new(staging.path(), &self.keys, self.keeps_keys, &self.extension, new_encoder);
        let mut count = 0;
        while let Some(batch) = batches.try_next().await? {
            writer.add(&batch).map_err(cannot_write)?;
            count += batch.num_rows() as u64;
        }
        Ok((writer.finish().map_err(cannot_write)?, count))
    }

    fn publish(&self, staging: &StagingFolder, files: &StagedFiles) -> Result<()> {
        let is_visible = |entry: std::fs::DirEntry| !entry.file_name().as_encoded_bytes().starts_with(b".");
        let is_used = |folder: &PathBuf| folder.read_dir().is_ok_and(|entries| entries.flatten().any(is_visible));
        let used = files.iter().map(|(_, folder)| self.path.join(folder)).filter(is_used).min();
        staging.publish(files).map_err(|error| failed(&self.path, error))?;
        if let Some(used) = used {
            self.host.job().notice(format!(
                "{} held files already, and the new ones were added to them. If they are the same rows, they now \
                 count twice; remove the older files",
                used.display()
            ));
        }
        Ok(())
    }

    fn stage_for_upload(&self, url: &ListingTableUrl, context: &TaskContext) -> Result<StagingFolder> {
        if context.runtime_env().object_store(url).is_err() {
            return Err(failed(&self.path, "perfql writes only to this machine; give a path"));
        }
        StagingFolder::create(&std::env::temp_dir()).map_err(|error| failed(&self.path, error))
    }
}

async fn upload(file: &Path, url: &ListingTableUrl, below: &Path, context: &TaskContext) -> Result<()> {
    let mut location = url.prefix().clone();
    for part in below {
        location = location.join(&*part.to_string_lossy());
    }
    let mut writer = BufWriter::new(context.runtime_env().object_store(url)?, location);
    tokio::io::copy(&mut tokio::fs::File::open(file).await?, &mut writer).await?;
    Ok(writer.shutdown().await?)
}
