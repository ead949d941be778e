//! CSV with a header. NULL is an empty field, and a list is JSON.

use std::io::{self, Write};

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use arrow::util::display::{ArrayFormatter, FormatOptions};

use super::ResultWriter;
use super::cells::{flat_columns, flat_names};
use super::json::json_texts;

pub struct Csv {
    header: Option<Vec<String>>,
}

impl Csv {
    pub fn new(schema: &SchemaRef) -> Self {
        Self { header: Some(flat_names(schema).into_iter().map(|(name, _)| name).collect()) }
    }

    fn start(&mut self) -> io::Result<::csv::Writer<Vec<u8>>> {
        let mut writer = ::csv::Writer::from_writer(Vec::new());
        self.header.take().map(|header| writer.write_record(header)).transpose()?;
        Ok(writer)
    }
}

fn copy(writer: ::csv::Writer<Vec<u8>>, out: &mut dyn Write) -> io::Result<()> {
    out.write_all(&writer.into_inner().map_err(io::Error::other)?)
}

impl ResultWriter for Csv {
    fn write(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> io::Result<()> {
        let as_text = |column: arrow::array::ArrayRef| {
            if column.data_type().is_nested() { json_texts(&column) } else { Ok(column) }
        };
        let columns = flat_columns(batch)?.into_iter().map(as_text).collect::<io::Result<Vec<_>>>()?;
        let options = FormatOptions::new();
        let formatters: Result<Vec<_>, _> =
            columns.iter().map(|column| ArrayFormatter::try_new(column, &options)).collect();
        let formatters = formatters.map_err(io::Error::other)?;
        let mut writer = self.start()?;
        let mut cell = String::new();
        for row in 0..batch.num_rows() {
            for formatter in &formatters {
                cell.clear();
                formatter.value(row).write(&mut cell).map_err(io::Error::other)?;
                writer.write_field(&cell)?;
            }
            writer.write_record(None::<&[u8]>)?;
        }
        copy(writer, out)
    }

    fn finish(&mut self, out: &mut dyn Write) -> io::Result<()> {
        copy(self.start()?, out)
    }
}
