//! CSV: a struct is dotted columns, a list is JSON, and NULL is an empty field.
//!
//! Arrow's own writer cannot tell empty text from NULL, so only its options and its formatting of values are used.

use std::borrow::Cow;
use std::io::{self, Write};

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::csv::{QuoteStyle, WriterBuilder};
use arrow::datatypes::{DataType, SchemaRef};
use arrow::error::ArrowError;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use perfql_base::columns::flat_columns;

use super::Encoder;
use super::json::json_texts;
use crate::text::csv::reads_as_number;

/// A spreadsheet runs a cell that starts with one of these.
const FORMULA_STARTS: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];
const GUARD: char = '\'';

/// Text that already looks guarded needs a guard too, or reading it back would take its own apostrophe away.
fn needs_guard(text: &str) -> bool {
    text.trim_start_matches(GUARD).starts_with(FORMULA_STARTS)
}

/// The text as it was before it was guarded.
pub fn unguarded(cell: &str) -> &str {
    match cell.strip_prefix(GUARD) {
        Some(text) if needs_guard(text) => text,
        _ => cell,
    }
}

#[derive(Clone, Debug, Default)]
pub struct CsvStyle {
    /// The delimiter, quotes, header, and the formats of times.
    pub options: WriterBuilder,
    /// Whether to put an apostrophe before text that a spreadsheet would run. Numbers never get one.
    pub guards_formulas: bool,
    /// Whether to quote text that would be read back as NULL, a number or several fields. Tools such as `cut` expect no quotes there.
    pub marks_text: bool,
    /// Applied to text last, as to make it safe for a terminal.
    pub escape: Option<fn(&str) -> Cow<'_, str>>,
}

pub struct Csv {
    style: CsvStyle,
    quoting: csv_core::Writer,
    /// Until it is written.
    header: Option<Vec<String>>,
}

impl Csv {
    pub fn new(schema: &SchemaRef, style: CsvStyle) -> io::Result<Self> {
        let options = &style.options;
        let quoting = csv_core::WriterBuilder::new()
            .delimiter(options.delimiter())
            .quote(options.quote())
            .escape(options.escape())
            .double_quote(options.double_quote())
            .quote_style(match options.quote_style() {
                QuoteStyle::Always => csv_core::QuoteStyle::Always,
                QuoteStyle::NonNumeric => csv_core::QuoteStyle::NonNumeric,
                QuoteStyle::Never => csv_core::QuoteStyle::Never,
                _ => csv_core::QuoteStyle::Necessary,
            })
            .build();
        let columns = flat_columns(&RecordBatch::new_empty(schema.clone())).map_err(io::Error::other)?;
        let header = options.header().then(|| columns.into_iter().map(|(name, _)| name).collect());
        Ok(Self { style, quoting, header })
    }

    fn add_header(&mut self, bytes: &mut Vec<u8>) {
        let Some(names) = self.header.take() else { return };
        for (position, name) in names.iter().enumerate() {
            if position > 0 {
                bytes.push(self.style.options.delimiter());
            }
            self.add_text(name, bytes);
        }
        bytes.push(b'\n');
    }

    fn add_rows(&self, batch: &RecordBatch, bytes: &mut Vec<u8>) -> Result<(), ArrowError> {
        let options = &self.style.options;
        let formats = FormatOptions::new()
            .with_date_format(options.date_format())
            .with_datetime_format(options.datetime_format())
            .with_timestamp_format(options.timestamp_format())
            .with_timestamp_tz_format(options.timestamp_tz_format())
            .with_time_format(options.time_format());
        let as_cells = |(_, column): (String, ArrayRef)| match column.data_type().is_nested() {
            true => json_texts(&column),
            false => Ok(column),
        };
        let columns = flat_columns(batch)?.into_iter().map(as_cells).collect::<Result<Vec<_>, _>>()?;
        let mut readers = Vec::new();
        for column in &columns {
            readers.push((ArrayFormatter::try_new(column, &formats)?, column.logical_nulls(), column.data_type()));
        }
        let mut cell = String::new();
        for row in 0..batch.num_rows() {
            let start = bytes.len();
            for (position, (formatter, nulls, data_type)) in readers.iter().enumerate() {
                if position > 0 {
                    bytes.push(options.delimiter());
                }
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    self.add_field(options.null(), bytes);
                    continue;
                }
                cell.clear();
                formatter.value(row).write(&mut cell)?;
                if is_text(data_type) { self.add_text(&cell, bytes) } else { self.add_field(&cell, bytes) }
            }
            // A row of empty fields would be skipped as a blank one.
            if bytes.len() - start < readers.len() {
                bytes.splice(start..start, self.empty_quotes());
            }
            bytes.push(b'\n');
        }
        Ok(())
    }

    fn add_text(&self, mut text: &str, bytes: &mut Vec<u8>) {
        if self.style.options.ignore_leading_whitespace() {
            text = text.trim_start();
        }
        if self.style.options.ignore_trailing_whitespace() {
            text = text.trim_end();
        }
        let mut text = Cow::from(text);
        if self.style.guards_formulas && needs_guard(&text) {
            text.to_mut().insert(0, GUARD);
        }
        let text = self.style.escape.map_or(Cow::from(&*text), |escape| escape(&text));
        let may_quote = !matches!(self.style.options.quote_style(), QuoteStyle::Never);
        let could_be_misread = || text.trim().is_empty() || reads_as_number(&text) || text.contains([',', ';', '\t']);
        if self.style.marks_text && may_quote && could_be_misread() {
            self.add_quoted(&text, bytes);
        } else {
            self.add_field(&text, bytes);
        }
    }

    fn empty_quotes(&self) -> Vec<u8> {
        let options = &self.style.options;
        if matches!(options.quote_style(), QuoteStyle::Never) { Vec::new() } else { vec![options.quote(); 2] }
    }

    fn add_field(&self, field: &str, bytes: &mut Vec<u8>) {
        if self.quoting.should_quote(field.as_bytes()) {
            self.add_quoted(field, bytes);
        } else {
            bytes.extend_from_slice(field.as_bytes());
        }
    }

    fn add_quoted(&self, field: &str, bytes: &mut Vec<u8>) {
        let options = &self.style.options;
        bytes.push(options.quote());
        // At worst, every byte is a quote that needs an escape.
        let start = bytes.len();
        bytes.resize(start + 2 * field.len(), 0);
        let (quote, escape, doubles) = (options.quote(), options.escape(), options.double_quote());
        let (_, _, written) = csv_core::quote(field.as_bytes(), &mut bytes[start..], quote, escape, doubles);
        bytes.truncate(start + written);
        bytes.push(options.quote());
    }
}

fn is_text(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_text(values),
        other => other.is_string(),
    }
}

impl Encoder for Csv {
    fn write(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> io::Result<()> {
        super::check_size(batch)?;
        let mut bytes = Vec::new();
        self.add_header(&mut bytes);
        self.add_rows(batch, &mut bytes).map_err(io::Error::other)?;
        out.write_all(&bytes)
    }

    fn finish(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let mut bytes = Vec::new();
        self.add_header(&mut bytes);
        out.write_all(&bytes)
    }
}
