//! Rows as the bytes of a file. Each format is one file here that implements [`Encoder`].

mod csv;
mod folder;
mod ipc;
mod ipc_stream;
mod json;
mod parquet;
mod portable;

use std::io::{self, Write};
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Schema, SchemaRef};
pub use csv::{Csv, CsvStyle, unguarded};
pub use folder::FolderWriter;
pub use ipc::Ipc;
pub use ipc_stream::IpcStream;
pub use json::Json;
pub use parquet::Parquet;

/// Encodes one result. It writes nothing before the first rows, so a statement that fails at once leaves no header.
pub trait Encoder: Send {
    fn write(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> io::Result<()>;

    /// Writes the rows that it holds back, to free their memory.
    fn flush(&mut self, _out: &mut dyn Write) -> io::Result<()> {
        Ok(())
    }

    fn finish(&mut self, out: &mut dyn Write) -> io::Result<()>;
}

/// Makes the encoder for a file with these columns, or says why the format cannot hold them.
pub type NewEncoder = Arc<dyn Fn(&SchemaRef) -> io::Result<Box<dyn Encoder>> + Send + Sync>;

/// The columns' names. A second column of one name gets `:2`, since only one of them could be reached otherwise.
pub fn distinct_names(schema: &Schema) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for name in schema.fields().iter().map(|field| field.name()) {
        let mut numbered = (1..).map(|copy| if copy == 1 { name.clone() } else { format!("{name}:{copy}") });
        names.extend(numbered.find(|name| !names.contains(name)));
    }
    names
}

/// Moves the bytes that a library's writer has produced so far.
fn drain(buffer: &mut Vec<u8>, out: &mut dyn Write) -> io::Result<()> {
    out.write_all(&std::mem::take(buffer))
}

/// Rows can share one long value, as those of a benchmark do its input, but a file has a copy for each.
pub(crate) fn check_size(batch: &RecordBatch) -> io::Result<()> {
    const MAX_COLUMN_BYTES: usize = 1 << 30;
    fn largest(name: &str, column: &dyn Array) -> Option<(usize, String)> {
        let views = match column.data_type() {
            DataType::Utf8View => column.as_string_view().views(),
            DataType::BinaryView => column.as_binary_view().views(),
            DataType::Struct(fields) => {
                let members = fields.iter().zip(column.as_struct().columns());
                return members
                    .filter_map(|(field, member)| largest(&format!("{name}.{}", field.name()), member))
                    .max();
            }
            _ => return None,
        };
        // A view starts with its length.
        Some((views.iter().map(|view| *view as u32 as usize).sum(), name.to_owned()))
    }
    let columns = batch.schema_ref().fields().iter().zip(batch.columns());
    match columns.filter_map(|(field, column)| largest(field.name(), column)).max() {
        Some((bytes, name)) if bytes > MAX_COLUMN_BYTES => Err(io::Error::other(format!(
            "{name} would take {} MB for {} rows. Leave that column out; or give a large input as {{file: 'PATH'}}, of \
             which the rows hold only the path",
            bytes / 1_000_000,
            batch.num_rows()
        ))),
        _ => Ok(()),
    }
}
