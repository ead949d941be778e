//! JSON: an array of objects for each statement, or one object on each line.

use std::io::{self, Write};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Field, FieldRef, SchemaRef};
use arrow::json::writer::{EncoderOptions, NullableEncoder, make_encoder};
use perfql_pictures::is_unprintable;

use super::{ResultWriter, distinct_names};

pub struct Json {
    /// Quoted, each with its colon.
    keys: Vec<String>,
    as_array: bool,
    on_terminal: bool,
    rows: usize,
}

impl Json {
    pub fn new(schema: &SchemaRef, as_array: bool, on_terminal: bool) -> Self {
        Self {
            keys: distinct_names(schema)
                .into_iter()
                .map(|name| format!("{}:", serde_json::Value::from(name)))
                .collect(),
            on_terminal,
            as_array,
            rows: 0,
        }
    }
}

fn with_encoders<T>(columns: &[ArrayRef], encode: impl FnOnce(&mut [NullableEncoder<'_>]) -> T) -> io::Result<T> {
    let options = EncoderOptions::default().with_explicit_nulls(true);
    let fields: Vec<FieldRef> =
        columns.iter().map(|column| Arc::new(Field::new("", column.data_type().clone(), true))).collect();
    let encoders: Result<Vec<_>, _> =
        fields.iter().zip(columns).map(|(field, column)| make_encoder(field, column, &options)).collect();
    Ok(encode(&mut encoders.map_err(io::Error::other)?))
}

impl ResultWriter for Json {
    fn write(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> io::Result<()> {
        let mut bytes = Vec::new();
        with_encoders(batch.columns(), |encoders| {
            for row in 0..batch.num_rows() {
                if self.as_array {
                    bytes.extend(if self.rows == 0 { "[" } else { ",\n " }.as_bytes());
                }
                self.rows += 1;
                for (index, (key, encoder)) in self.keys.iter().zip(encoders.iter_mut()).enumerate() {
                    bytes.push(if index == 0 { b'{' } else { b',' });
                    bytes.extend(key.as_bytes());
                    if encoder.is_null(row) { bytes.extend(b"null") } else { encoder.encode(row, &mut bytes) }
                }
                bytes.extend(if self.as_array { "}" } else { "}\n" }.as_bytes());
            }
        })?;
        if self.on_terminal {
            // JSON itself escapes only the lowest control characters.
            let safe = |c: char| if c > ' ' && is_unprintable(c) { format!("\\u{:04x}", c as u32) } else { c.into() };
            bytes = String::from_utf8_lossy(&bytes).chars().map(safe).collect::<String>().into();
        }
        out.write_all(&bytes)
    }

    fn finish(&mut self, out: &mut dyn Write) -> io::Result<()> {
        match (self.as_array, self.rows) {
            (false, _) => Ok(()),
            (true, 0) => out.write_all(b"[]\n"),
            (true, _) => out.write_all(b"]\n"),
        }
    }
}
