//! Parquet that pandas, Polars and DuckDB open.

use std::io::{self, Write};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;

use super::portable::Portable;
use super::{Encoder, drain};

pub struct Parquet {
    columns: Portable,
    writer: ArrowWriter<Vec<u8>>,
}

impl Parquet {
    pub fn new(schema: &SchemaRef, options: ArrowWriterOptions) -> io::Result<Self> {
        let columns = Portable::of(schema);
        Ok(Self { writer: ArrowWriter::try_new_with_options(Vec::new(), columns.schema(), options)?, columns })
    }
}

impl Encoder for Parquet {
    fn write(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> io::Result<()> {
        self.writer.write(&self.columns.convert(batch)?)?;
        drain(self.writer.inner_mut(), out)
    }

    fn flush(&mut self, out: &mut dyn Write) -> io::Result<()> {
        self.writer.flush()?;
        drain(self.writer.inner_mut(), out)
    }

    fn finish(&mut self, out: &mut dyn Write) -> io::Result<()> {
        self.writer.finish()?;
        drain(self.writer.inner_mut(), out)
    }
}
