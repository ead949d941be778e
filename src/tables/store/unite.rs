//! Makes tables with different columns alike, by name, without dropping any.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, RecordBatch, StringArray, StructArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields, SchemaRef};
use arrow::error::ArrowError;
use arrow::util::display::array_value_to_string;
use perfql_base::columns::batch_of;

/// The fields of both, in the order in which they first appear.
pub fn united(first: &Fields, second: &Fields) -> Fields {
    let shared = first.iter().map(|field| {
        let other = second.find(field.name()).map_or(field.data_type(), |(_, other)| other.data_type());
        Field::new(field.name(), united_type(field.data_type(), other), true)
    });
    let added = second.iter().filter(|field| first.find(field.name()).is_none());
    shared
        .chain(added.map(|field| Field::new(field.name(), united_type(field.data_type(), field.data_type()), true)))
        .collect()
}

/// Unlike numbers become doubles, and anything else that differs becomes text.
fn united_type(first: &DataType, second: &DataType) -> DataType {
    match (first, second) {
        (DataType::Struct(first), DataType::Struct(second)) => DataType::Struct(united(first, second)),
        (DataType::List(first), DataType::List(second)) if first != second => {
            DataType::new_list(united_type(first.data_type(), second.data_type()), true)
        }
        (DataType::Null, one) | (one, DataType::Null) => one.clone(),
        (DataType::Timestamp(..), DataType::Timestamp(..)) => first.clone(),
        _ if first == second => first.clone(),
        _ if first.is_numeric() && second.is_numeric() => DataType::Float64,
        _ => DataType::Utf8,
    }
}

pub fn conformed(batch: RecordBatch, schema: &SchemaRef) -> perfql_base::Result<RecordBatch> {
    let rows = batch.num_rows();
    Ok(batch_of(Arc::clone(schema), conformed_fields(&StructArray::from(batch), schema.fields())?, rows)?)
}

fn conformed_fields(array: &StructArray, fields: &Fields) -> Result<Vec<ArrayRef>, ArrowError> {
    let column = |field: &Arc<Field>| match array.column_by_name(field.name()) {
        Some(own) => conformed_column(own, field.data_type()),
        None => Ok(new_null_array(field.data_type(), array.len())),
    };
    fields.iter().map(column).collect()
}

/// A cast that matches a struct's fields by name, and makes text of anything.
pub fn conformed_column(own: &ArrayRef, kind: &DataType) -> Result<ArrayRef, ArrowError> {
    Ok(match (own.data_type(), kind) {
        (same, _) if same == kind => Arc::clone(own),
        (DataType::Null, _) | (_, DataType::Null) => new_null_array(kind, own.len()),
        (DataType::Struct(_), DataType::Struct(fields)) => {
            let columns = conformed_fields(own.as_struct(), fields)?;
            Arc::new(StructArray::try_new_with_length(fields.clone(), columns, own.nulls().cloned(), own.len())?)
        }
        (DataType::List(_), DataType::List(item)) => {
            let (_, offsets, items, nulls) = own.as_list::<i32>().clone().into_parts();
            let items = conformed_column(&items, item.data_type())?;
            Arc::new(ListArray::try_new(Arc::clone(item), offsets, items, nulls)?)
        }
        (from, DataType::Utf8) if !from.is_string() => {
            let nulls = own.logical_nulls();
            let is_valid = |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
            let texts = (0..own.len()).map(|row| is_valid(row).then(|| array_value_to_string(own, row)).transpose());
            Arc::new(texts.collect::<Result<StringArray, _>>()?)
        }
        _ => cast(own, kind)?,
    })
}
