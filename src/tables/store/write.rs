//! `save => 'folder'`.

use std::fmt::Display;
use std::fs::File;
use std::path::PathBuf;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;
use perfql_base::columns::Provenance;
use perfql_base::{Error, Job, Measurement, Output, Result, failure};
use perfql_linux::files::OutputFile;

use super::{CHECKSUM_KEY, FORMAT_VERSION, FUNCTION_KEY, VERSION_KEY, checksum, writer_properties};

/// A measurement that is saved whole before its first row is passed on, so that a `LIMIT` cannot cut the file short.
pub struct Saving {
    pub measurement: Box<dyn Measurement>,
    pub function: &'static str,
    pub folder: PathBuf,
}

struct ToFile<'a> {
    writer: ArrowWriter<File>,
    saving: &'a Saving,
}

impl Output for ToFile<'_> {
    fn wants(&self, _: &str) -> bool {
        true
    }

    fn emit(&mut self, batch: RecordBatch) -> Result<()> {
        crate::export::check_size(&batch).map_err(|error| self.saving.failed(error))?;
        self.writer.write(&batch).map_err(|error| self.saving.failed(error))
    }
}

fn finish(mut writer: ArrowWriter<File>) -> parquet::errors::Result<File> {
    writer.flush()?;
    writer.sync()?;
    let sum = checksum(writer.inner(), writer.bytes_written() as u64)?;
    writer.append_key_value_metadata(KeyValue::new(CHECKSUM_KEY.into(), sum));
    writer.into_inner()
}

impl Saving {
    fn failed(&self, cause: impl Display) -> Error {
        failure!("cannot save to the folder {}: {cause}. Nothing was added to it", self.folder.display())
    }

    fn properties(&self) -> WriterProperties {
        let metadata = [(VERSION_KEY, FORMAT_VERSION.to_string()), (FUNCTION_KEY, self.function.to_owned())];
        writer_properties()
            .set_created_by(format!("perfql version {}", env!("CARGO_PKG_VERSION")))
            .set_key_value_metadata(Some(metadata.map(|(key, value)| KeyValue::new(key.into(), value)).into()))
            .build()
    }

    /// Sorts by time, and is unique among writers.
    fn file_name(&self) -> String {
        let Provenance { id, measured_at, .. } = Provenance::now();
        let time = arrow::temporal_conversions::timestamp_ns_to_datetime(measured_at).unwrap_or_default();
        format!("{}-{}-{id}.parquet", time.format("%Y%m%dT%H%M%S%3fZ"), self.function)
    }
}

impl Measurement for Saving {
    fn schema(&self) -> SchemaRef {
        self.measurement.schema()
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        let pending = OutputFile::create(&self.folder.join(self.file_name()), &job.cancel);
        let pending = pending.map_err(|error| self.failed(error))?;
        let file = pending.file().try_clone().map_err(|error| self.failed(error))?;
        let writer = ArrowWriter::try_new(file, self.schema(), Some(self.properties()));
        let mut to_file = ToFile { writer: writer.map_err(|error| self.failed(error))?, saving: self };
        self.measurement.run(job, &mut to_file)?;
        let file = finish(to_file.writer).map_err(|error| self.failed(error))?;
        job.check_cancelled()?;
        pending.commit().map_err(|error| self.failed(error))?;

        let mut saved =
            ParquetRecordBatchReader::try_new(file, 8192).map_err(|e| failure!("cannot read the saved run: {e}"))?;
        saved.try_for_each(|batch| output.emit(batch?))
    }
}
