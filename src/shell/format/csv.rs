//! CSV with a header. NULL is an empty field, and a list is JSON.

use std::borrow::Cow;
use std::io::{self, Write};

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use perfql_pictures::{flat_columns, printable};
use perfql_sql::{guard_formula, is_text, json_texts};

use super::{Look, ResultWriter, flat_names};

pub struct Csv {
    header: Option<Vec<String>>,
    look: Look,
}

impl Csv {
    pub fn new(schema: &SchemaRef, look: Look) -> Self {
        let header = flat_names(schema).into_iter().map(|name| safe_text(&name, look).into());
        Self { header: Some(header.collect()), look }
    }

    fn start(&mut self) -> io::Result<::csv::Writer<Vec<u8>>> {
        let mut writer = ::csv::Writer::from_writer(Vec::new());
        self.header.take().map(|header| writer.write_record(header)).transpose()?;
        Ok(writer)
    }
}

fn safe_text(text: &str, look: Look) -> Cow<'_, str> {
    let text = if look.guards_formulas { guard_formula(text) } else { text.into() };
    if look.screen.is_some() { printable(&text).into_owned().into() } else { text }
}

fn copy(writer: ::csv::Writer<Vec<u8>>, out: &mut dyn Write) -> io::Result<()> {
    out.write_all(&writer.into_inner().map_err(io::Error::other)?)
}

impl ResultWriter for Csv {
    fn write(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> io::Result<()> {
        let as_text = |(_, column): (String, ArrayRef)| {
            if column.data_type().is_nested() { json_texts(&column) } else { Ok(column) }
        };
        let columns = flat_columns(batch).and_then(|all| all.into_iter().map(as_text).collect::<Result<Vec<_>, _>>());
        let columns = columns.map_err(io::Error::other)?;
        let options = FormatOptions::new();
        let formatters: Result<Vec<_>, _> =
            columns.iter().map(|column| ArrayFormatter::try_new(column, &options)).collect();
        let formatters = formatters.map_err(io::Error::other)?;
        let mut writer = self.start()?;
        let mut cell = String::new();
        for row in 0..batch.num_rows() {
            for (formatter, column) in formatters.iter().zip(&columns) {
                cell.clear();
                formatter.value(row).write(&mut cell).map_err(io::Error::other)?;
                let text = if is_text(column.data_type()) { safe_text(&cell, self.look) } else { Cow::from(&cell) };
                writer.write_field(&*text)?;
            }
            writer.write_record(None::<&[u8]>)?;
        }
        copy(writer, out)
    }

    fn finish(&mut self, out: &mut dyn Write) -> io::Result<()> {
        copy(self.start()?, out)
    }
}
