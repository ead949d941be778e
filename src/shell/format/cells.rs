//! Columns as flat formats show them: a struct becomes one dotted column for each field.

use std::io;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, make_array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Fields, Schema};
use arrow::error::ArrowError;

/// The name of each flat column, and whether it is a struct's field.
pub fn flat_names(schema: &Schema) -> Vec<(String, bool)> {
    fn add(fields: &Fields, prefix: &str, names: &mut Vec<(String, bool)>) {
        for field in fields {
            match field.data_type() {
                DataType::Struct(inner) => add(inner, &format!("{prefix}{}.", field.name()), names),
                _ => names.push((format!("{prefix}{}", field.name()), !prefix.is_empty())),
            }
        }
    }
    let mut names = Vec::new();
    add(schema.fields(), "", &mut names);
    names
}

pub fn flat_columns(batch: &RecordBatch) -> io::Result<Vec<ArrayRef>> {
    fn add(column: &ArrayRef, outer_nulls: Option<&NullBuffer>, columns: &mut Vec<ArrayRef>) -> Result<(), ArrowError> {
        let nulls = NullBuffer::union(outer_nulls, column.nulls());
        match column.as_struct_opt() {
            Some(inner) => return inner.columns().iter().try_for_each(|field| add(field, nulls.as_ref(), columns)),
            None if outer_nulls.is_none() || column.data_type().is_null() => columns.push(Arc::clone(column)),
            None => columns.push(make_array(column.to_data().into_builder().nulls(nulls).build()?)),
        }
        Ok(())
    }
    let mut columns = Vec::new();
    batch.columns().iter().try_for_each(|column| add(column, None, &mut columns)).map_err(io::Error::other)?;
    Ok(columns)
}
