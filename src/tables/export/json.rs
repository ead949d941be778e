//! JSON: one object on each line, or an array of objects. Every key is written, even where its value is NULL.

use std::io::{self, Write};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{Field, FieldRef, SchemaRef};
use arrow::error::ArrowError;
use arrow::json::writer::{EncoderOptions, make_encoder};

use super::{Encoder, distinct_names};

pub struct Json {
    /// Quoted, each with its colon.
    keys: Vec<String>,
    as_array: bool,
    rows: usize,
}

impl Json {
    pub fn new(schema: &SchemaRef, as_array: bool) -> Self {
        let key = |name: String| format!("{}:", serde_json::Value::from(name));
        Self { keys: distinct_names(schema).into_iter().map(key).collect(), as_array, rows: 0 }
    }
}

fn field_of(column: &ArrayRef) -> FieldRef {
    Arc::new(Field::new("", column.data_type().clone(), true))
}

/// Each value as JSON text.
pub(super) fn json_texts(column: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let (field, options) = (field_of(column), EncoderOptions::default().with_explicit_nulls(true));
    let mut encoder = make_encoder(&field, column, &options)?;
    let text = |row| {
        if encoder.is_null(row) {
            return None;
        }
        let mut bytes = Vec::new();
        encoder.encode(row, &mut bytes);
        String::from_utf8(bytes).ok()
    };
    Ok(Arc::new((0..column.len()).map(text).collect::<StringArray>()))
}

impl Encoder for Json {
    fn write(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> io::Result<()> {
        super::check_size(batch)?;
        let options = EncoderOptions::default().with_explicit_nulls(true);
        let fields: Vec<FieldRef> = batch.columns().iter().map(field_of).collect();
        let encoders = fields.iter().zip(batch.columns()).map(|(field, column)| make_encoder(field, column, &options));
        let mut encoders = encoders.collect::<Result<Vec<_>, _>>().map_err(io::Error::other)?;
        let mut bytes = Vec::new();
        for row in 0..batch.num_rows() {
            if self.as_array {
                bytes.extend(if self.rows == 0 { "[" } else { ",\n " }.as_bytes());
            }
            self.rows += 1;
            for (position, (key, encoder)) in self.keys.iter().zip(&mut encoders).enumerate() {
                bytes.push(if position == 0 { b'{' } else { b',' });
                bytes.extend(key.as_bytes());
                if encoder.is_null(row) { bytes.extend(b"null") } else { encoder.encode(row, &mut bytes) }
            }
            bytes.extend(if self.as_array { "}" } else { "}\n" }.as_bytes());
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
