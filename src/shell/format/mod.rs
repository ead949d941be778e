//! The ways to write a result.

mod asm;
mod costs;
mod grid;
mod json;
mod markup;
mod table;
mod values;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use clap::ValueEnum;
use grid::Gatherer;
use perfql::{EventTotals, Units};
use perfql_linux::terminal::Size;
use perfql_pictures::printable;
pub use perfql_tables::export::Encoder;
use perfql_tables::export::{Csv, CsvStyle, IpcStream, Json};

use super::style::Palette;

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Csv,
    Json,
    Jsonl,
    Markdown,
    Line,
    Asm,
    Html,
    Arrow,
}

/// A terminal, on which numbers are rounded and a result is cut to fit. A file or pipe gets everything.
#[derive(Clone, Copy)]
pub struct Screen {
    pub size: Size,
    pub rows: usize,
    pub palette: Palette,
    /// Whether long text may take several lines.
    pub may_wrap: bool,
}

#[derive(Clone, Copy)]
pub struct Look {
    pub format: Format,
    pub screen: Option<Screen>,
    pub guards_formulas: bool,
}

impl Look {
    /// The error says why this format cannot show these columns.
    pub fn writer(self, schema: &SchemaRef, units: &Units, totals: &EventTotals) -> Result<Box<dyn Encoder>, String> {
        let laid_out = |layout| Box::new(Gatherer::new(schema, units, totals, self, layout));
        Ok(match self.format {
            Format::Table => laid_out(table::write),
            Format::Line => laid_out(table::write_lines),
            Format::Markdown => laid_out(markup::write_markdown),
            Format::Html => laid_out(markup::write_html),
            Format::Csv => {
                let escape = self.screen.is_some().then_some(printable as _);
                let style = CsvStyle { guards_formulas: self.guards_formulas, escape, ..CsvStyle::default() };
                Box::new(Csv::new(schema, style).map_err(|error| error.to_string())?)
            }
            Format::Json | Format::Jsonl => {
                let json = Json::new(schema, self.format == Format::Json);
                if self.screen.is_some() { Box::new(json::PrintableJson(json)) } else { Box::new(json) }
            }
            Format::Arrow if self.screen.is_some() => {
                return Err("the arrow format is binary; send it to a pipe or a file".into());
            }
            Format::Arrow => Box::new(IpcStream::new(schema).map_err(|error| error.to_string())?),
            Format::Asm => Box::new(asm::Asm::new(schema)?),
        })
    }
}

impl Format {
    /// These hold nothing but rows, and write them as they come.
    pub fn is_for_programs(self) -> bool {
        matches!(self, Self::Csv | Self::Json | Self::Jsonl | Self::Asm | Self::Arrow)
    }

    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    pub fn names() -> Vec<String> {
        Self::value_variants().iter().map(|format| format.name()).collect()
    }
}

/// A struct has a dotted name for each field.
fn flat_names(schema: &SchemaRef) -> Vec<String> {
    let columns = perfql_base::columns::flat_columns(&RecordBatch::new_empty(schema.clone())).unwrap_or_default();
    columns.into_iter().map(|(name, _)| name).collect()
}
