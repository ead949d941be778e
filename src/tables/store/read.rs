//! `runs`: saved runs, saved samples and other tools' results.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use arrow::datatypes::{Fields, SchemaRef};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use perfql_base::access::Access;
use perfql_base::entry::{Batches, Entry};
use perfql_base::{Error, Job, Result, fail, failure, lock};
use rayon::prelude::*;

use super::unite::{conformed, united};
use super::{CHECKSUM_KEY, FORMAT_VERSION, PARQUET_MAGIC, VERSION_KEY, checksum, import};

/// What came through pipes, by name. They can be read only once, and planning reads them for their columns.
#[derive(Clone, Debug, Default)]
pub struct Pipes(Arc<Mutex<HashMap<String, Arc<Vec<u8>>>>>);

enum Opened {
    Parquet(Box<ParquetRecordBatchReaderBuilder<File>>),
    Imported(RecordBatch),
    PassedOver,
}

fn damaged(file: &Entry, cause: impl Display) -> Error {
    failure!("{} is damaged ({cause}); move it away to read the rest", file.name)
}

/// The columns of all the files. It reads the footers of Parquet, and other files whole.
pub fn columns_of(files: &[Entry], access: &Access, pipes: &Pipes) -> Result<Fields> {
    let (mut all, mut postponed) = (Fields::empty(), None);
    let columns = |file: &Entry| {
        Ok(match open(file, access, pipes, &Job::default())? {
            Opened::Parquet(reader) => reader.schema().fields().clone(),
            Opened::Imported(batch) => batch.schema().fields().clone(),
            Opened::PassedOver => Fields::empty(),
        })
    };
    for files in files.chunks(256) {
        for (file, columns) in files.iter().zip(files.par_iter().map(columns).collect::<Vec<Result<Fields>>>()) {
            match columns {
                Ok(columns) => all = united(&all, &columns),
                // The query may prune it. If it does not, reading fails in the same way.
                Err(error) if file.folders().next().is_some() => postponed = postponed.or(Some(error)),
                Err(error) => return Err(error),
            }
        }
    }
    postponed.filter(|_| all.is_empty()).map_or(Ok(all), Err)
}

/// These columns of one file's rows.
pub fn read(file: &Entry, columns: &SchemaRef, access: &Access, pipes: &Pipes, job: &Job) -> Result<Batches> {
    job.check_cancelled()?;
    let reader = match open(file, access, pipes, job)? {
        Opened::Parquet(reader) => reader,
        Opened::Imported(batch) => return Ok(Box::new(std::iter::once(conformed(batch, columns)))),
        Opened::PassedOver => return Ok(Box::new(std::iter::empty())),
    };
    verify(&reader, file, access)?;
    let positions = columns.fields().iter().filter_map(|field| reader.schema().index_of(field.name()).ok());
    let projection = ProjectionMask::roots(reader.parquet_schema(), positions);
    let batches = reader.with_projection(projection).with_batch_size(8192).build().map_err(|e| damaged(file, e))?;
    let (file, columns) = (file.clone(), Arc::clone(columns));
    Ok(Box::new(batches.map(move |batch| conformed(batch.map_err(|error| damaged(&file, error))?, &columns))))
}

/// In a folder, a file of no known kind is passed over with a notice.
fn open(file: &Entry, access: &Access, pipes: &Pipes, job: &Job) -> Result<Opened> {
    let unreadable = |error: io::Error| failure!("cannot read {}: {error}", file.name);
    if file.has_extension("parquet") || file.first_bytes(access).map_err(unreadable)?.starts_with(PARQUET_MAGIC) {
        return open_parquet(file, access.open(&file.path).map_err(unreadable)?, access);
    }
    let mut notices = Vec::new();
    let imported = import::read(&file.path, &contents(file, access, pipes).map_err(unreadable)?, access, &mut notices)?;
    notices.iter().for_each(|notice| job.notice(notice));
    let unknown = || format!("{} is not a saved run, nor the output of {}", file.name, import::KINDS);
    match imported {
        Some(batch) => Ok(Opened::Imported(batch)),
        None if file.was_named => fail!("{}", unknown()),
        None => {
            job.notice(unknown());
            Ok(Opened::PassedOver)
        }
    }
}

fn contents(file: &Entry, access: &Access, pipes: &Pipes) -> io::Result<Arc<Vec<u8>>> {
    if let Some(bytes) = lock(&pipes.0).get(&file.name) {
        return Ok(Arc::clone(bytes));
    }
    let too_large = || io::Error::other("it is not a saved run, and is over the limit of 1 GiB for an import");
    let mut bytes = Vec::new();
    // A recording beside the runs may be huge.
    if !perfql_perfdata::has_magic(&file.first_bytes(access)?) {
        if file.size().is_some_and(|size| size > import::MAX_BYTES) {
            return Err(too_large());
        }
        access.open(&file.path)?.take(import::MAX_BYTES + 1).read_to_end(&mut bytes)?;
    }
    if bytes.len() as u64 > import::MAX_BYTES {
        return Err(too_large());
    }
    let bytes = Arc::new(bytes);
    if !file.path.is_file() {
        lock(&pipes.0).insert(file.name.clone(), Arc::clone(&bytes));
    }
    Ok(bytes)
}

fn metadata<'a>(reader: &'a ParquetRecordBatchReaderBuilder<File>, key: &str) -> Option<&'a str> {
    reader.metadata().file_metadata().key_value_metadata()?.iter().find(|entry| entry.key == key)?.value.as_deref()
}

fn open_parquet(file: &Entry, handle: File, access: &Access) -> Result<Opened> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(handle).map_err(|error| damaged(file, error))?;
    // In `key=value` folders and on a worker, `FROM 'path'` comes here too, whatever the columns are.
    let may_be_any = file.folders().next().is_some() || access.root().is_some();
    let has = |column| reader.schema().index_of(column).is_ok();
    match metadata(&reader, VERSION_KEY) {
        Some(version) if !version.parse().is_ok_and(|version: u32| version <= FORMAT_VERSION) => fail!(
            "{} has format version {version}, and this perfql reads up to {FORMAT_VERSION}; use a newer perfql",
            file.name
        ),
        None if !(may_be_any || has("name") || has("period")) => {
            fail!("{} is Parquet, but not a saved run; query it with FROM '{0}'", file.name)
        }
        _ => Ok(Opened::Parquet(Box::new(reader))),
    }
}

fn verify(reader: &ParquetRecordBatchReaderBuilder<File>, file: &Entry, access: &Access) -> Result<()> {
    // A tool that rewrote the file may have kept the metadata, and then it is not perfql's writer that made it.
    let is_original = reader.metadata().file_metadata().created_by().is_some_and(|writer| writer.starts_with("perfql"));
    let Some(stored) = metadata(reader, CHECKSUM_KEY).filter(|_| is_original) else { return Ok(()) };
    let length = stored.split(':').next().and_then(|length| length.parse().ok()).unwrap_or(0);
    match access.open(&file.path).and_then(|handle| checksum(&handle, length)) {
        Ok(found) if found == stored => Ok(()),
        Ok(_) => Err(damaged(file, "its checksum does not match")),
        Err(error) => Err(damaged(file, error)),
    }
}
