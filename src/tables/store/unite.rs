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
    let column = |field: &Arc<Field>| match (array.column_by_name(field.name()), field.data_type()) {
        (Some(own), kind) if own.data_type() == kind => Ok(Arc::clone(own)),
        (Some(own), DataType::Struct(fields)) if own.as_struct_opt().is_some() => {
            let columns = conformed_fields(own.as_struct(), fields)?;
            Ok(Arc::new(StructArray::try_new_with_length(fields.clone(), columns, own.nulls().cloned(), own.len())?)
                as ArrayRef)
        }
        (Some(own), DataType::List(item)) if own.as_list_opt::<i32>().is_some() => {
            let (_, offsets, items, nulls) = own.as_list::<i32>().clone().into_parts();
            let items = StructArray::try_from(vec![(item.name().as_str(), items)])?;
            let items = conformed_fields(&items, &[Arc::clone(item)].into())?.remove(0);
            Ok(Arc::new(ListArray::try_new(Arc::clone(item), offsets, items, nulls)?) as ArrayRef)
        }
        (Some(own), DataType::Utf8) if !own.data_type().is_string() && !own.data_type().is_null() => {
            let texts =
                (0..own.len()).map(|row| own.is_valid(row).then(|| array_value_to_string(own, row)).transpose());
            Ok(Arc::new(texts.collect::<Result<StringArray, _>>()?) as ArrayRef)
        }
        (Some(own), kind) => cast(own, kind),
        (None, kind) => Ok(new_null_array(kind, array.len())),
    };
    fields.iter().map(column).collect()
}
