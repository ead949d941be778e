//! `runs`: saved runs and other tools' results, as one table.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Fields, Schema, SchemaRef};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::unite::{conformed, united};
use super::{CHECKSUM_KEY, FORMAT_VERSION, VERSION_KEY, checksum, import};
use crate::{Error, Job, Measurement, Output, Result, fail, failure, matching_files};

pub struct Runs {
    parts: Vec<Part>,
    schema: SchemaRef,
    notices: Vec<String>,
}

enum Part {
    Saved(PathBuf),
    Imported(RecordBatch),
}

fn damaged(path: &Path, cause: impl Display) -> Error {
    failure!("{} is damaged ({cause}); move it away to read the rest", path.display())
}

impl Runs {
    /// Reads what it takes to know the columns: the footers of saved runs, and other files whole.
    pub fn open(patterns: &[String]) -> Result<Self> {
        let mut runs = Self { parts: Vec::new(), schema: Arc::new(Schema::empty()), notices: Vec::new() };
        for pattern in patterns {
            let before = runs.parts.len();
            matching_files(pattern)?.iter().try_for_each(|path| runs.add(path, true))?;
            if runs.parts.len() == before {
                fail!("{pattern} holds no runs; save some there with save => '{pattern}'");
            }
        }
        Ok(runs)
    }

    /// In a folder, a file of no known kind is passed over with a notice.
    fn add(&mut self, path: &Path, was_named: bool) -> Result<()> {
        let unreadable = |error| failure!("cannot read {}: {error}", path.display());
        if path.is_dir() {
            let entries = path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
            let mut entries: Vec<PathBuf> = entries.map_err(unreadable)?;
            entries.retain(|entry| !entry.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")));
            entries.retain(|entry| entry.is_file() || entry.is_dir() && !entry.is_symlink());
            entries.sort();
            return entries.iter().try_for_each(|entry| self.add(entry, false));
        }
        let mut file = File::open(path).map_err(unreadable)?;
        let mut bytes = Vec::new();
        file.by_ref().take(4).read_to_end(&mut bytes).map_err(unreadable)?;
        let (part, fields): (Part, Fields) =
            if bytes == b"PAR1" || path.extension().is_some_and(|extension| extension == "parquet") {
                (Part::Saved(path.to_owned()), open_saved(path, false)?.schema().fields().clone())
            } else {
                file.take(import::MAX_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
                let Some(batch) = import::read(path, &bytes, &mut self.notices)? else {
                    let message = format!("{} is not a saved run, nor the output of {}", path.display(), import::KINDS);
                    if was_named {
                        fail!("{message}");
                    }
                    self.notices.push(message);
                    return Ok(());
                };
                (Part::Imported(batch.clone()), batch.schema().fields().clone())
            };
        self.parts.push(part);
        self.schema = Arc::new(Schema::new(united(self.schema.fields(), &fields)));
        Ok(())
    }
}

fn open_saved(path: &Path, verify: bool) -> Result<ParquetRecordBatchReaderBuilder<File>> {
    let open = || File::open(path).map_err(|error| failure!("cannot read {}: {error}", path.display()));
    let reader = ParquetRecordBatchReaderBuilder::try_new(open()?).map_err(|error| damaged(path, error))?;
    let metadata = reader.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    let value = |key: &str| metadata.clone().find(|entry| entry.key == key).and_then(|entry| entry.value.clone());
    match value(VERSION_KEY) {
        Some(version) if !version.parse().is_ok_and(|version: u32| version <= FORMAT_VERSION) => {
            fail!(
                "{} has format version {version}, and this perfql reads up to {FORMAT_VERSION}; use a newer perfql",
                path.display()
            )
        }
        None if reader.schema().index_of("name").is_err() => {
            fail!("{} is Parquet, but not a saved run; query it with FROM '{0}'", path.display())
        }
        _ => {}
    }
    // A tool that rewrote the file may have kept the metadata, and then it is not perfql's writer that made it.
    let is_original = reader.metadata().file_metadata().created_by().is_some_and(|writer| writer.starts_with("perfql"));
    if let Some(stored) = value(CHECKSUM_KEY).filter(|_| verify && is_original) {
        let length = stored.split(':').next().and_then(|length| length.parse().ok()).unwrap_or(0);
        if checksum(&open()?, length).map_err(|error| damaged(path, error))? != stored {
            return Err(damaged(path, "its checksum does not match"));
        }
    }
    Ok(reader)
}

impl Measurement for Runs {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        self.notices.iter().for_each(|notice| job.notice(notice));
        for part in &self.parts {
            match part {
                Part::Imported(batch) => output.emit(conformed(batch.clone(), &self.schema)?)?,
                Part::Saved(path) => {
                    for batch in
                        open_saved(path, true)?.with_batch_size(8192).build().map_err(|error| damaged(path, error))?
                    {
                        output.emit(
                            batch
                                .and_then(|batch| conformed(batch, &self.schema))
                                .map_err(|error| damaged(path, error))?,
                        )?;
                    }
                }
            }
        }
        Ok(())
    }
}
