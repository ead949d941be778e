//! The ways to write a result.

mod asm;
mod csv;
mod grid;
mod json;
mod markup;
mod table;
mod values;

use std::io::{self, Write};

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use clap::ValueEnum;
use grid::Gatherer;
use perfql_linux::terminal::Size;
use perfql_sql::Units;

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

/// Writes the result of one statement. It writes nothing before the first rows, so a failed statement leaves no header.
pub trait ResultWriter {
    fn write(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> io::Result<()>;
    fn finish(&mut self, out: &mut dyn Write) -> io::Result<()>;
}

impl Look {
    /// The error says why this format cannot show these columns.
    pub fn writer(self, schema: &SchemaRef, units: &Units) -> Result<Box<dyn ResultWriter>, String> {
        let laid_out = |layout| Box::new(Gatherer::new(schema, units, self, layout));
        Ok(match self.format {
            Format::Table => laid_out(table::write),
            Format::Line => laid_out(table::write_lines),
            Format::Markdown => laid_out(markup::write_markdown),
            Format::Html => laid_out(markup::write_html),
            Format::Csv => Box::new(csv::Csv::new(schema, self)),
            Format::Json | Format::Jsonl => {
                Box::new(json::Json::new(schema, self.format == Format::Json, self.screen.is_some()))
            }
            Format::Asm => Box::new(asm::Asm::new(schema)?),
        })
    }
}

impl Format {
    /// These hold nothing but rows, and write them as they come.
    pub fn is_for_programs(self) -> bool {
        matches!(self, Self::Csv | Self::Json | Self::Jsonl | Self::Asm)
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
    let columns = perfql_pictures::flat_columns(&RecordBatch::new_empty(schema.clone())).unwrap_or_default();
    columns.into_iter().map(|(name, _)| name).collect()
}

/// A second column of one name gets `:2`, where only one of them could be reached.
pub fn distinct_names(schema: &Schema) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for name in schema.fields().iter().map(|field| field.name()) {
        let mut numbered = (1..).map(|copy| if copy == 1 { name.clone() } else { format!("{name}:{copy}") });
        names.extend(numbered.find(|name| !names.contains(name)));
    }
    names
}
