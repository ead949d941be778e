//! The ways to write a result.

mod asm;
mod cells;
mod csv;
mod json;
mod table;

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use clap::ValueEnum;

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Csv,
    Json,
    Jsonl,
    Asm,
}

/// Writes the result of one statement. It writes nothing before the first rows, so a failed statement leaves no header.
pub trait ResultWriter {
    fn write(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> io::Result<()>;
    fn finish(&mut self, out: &mut dyn Write) -> io::Result<()>;
}

impl Format {
    /// The error says why this format cannot show these columns.
    pub fn writer(self, schema: &SchemaRef) -> Result<Box<dyn ResultWriter>, String> {
        Ok(match self {
            Self::Table => Box::new(table::Table::new(schema, io::stdout().is_terminal())),
            Self::Csv => Box::new(csv::Csv::new(schema)),
            Self::Json => Box::new(json::Json::new(schema, true)),
            Self::Jsonl => Box::new(json::Json::new(schema, false)),
            Self::Asm => Box::new(asm::Asm::new(schema)?),
        })
    }

    pub fn names() -> String {
        let values = Self::value_variants().iter().filter_map(Self::to_possible_value);
        values.map(|value| value.get_name().to_owned()).collect::<Vec<_>>().join(", ")
    }
}

/// Text that cannot move the cursor or change the terminal's state.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() })
        .collect::<String>()
        .into()
}
