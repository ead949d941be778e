//! Arrow has several layouts for one kind of value, and other programs read only the oldest of each.

use std::io;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};

use super::distinct_names;
use crate::store::conformed_column;

/// The columns of a result, in types that every reader knows and with distinct names.
pub(super) struct Portable(SchemaRef);

impl Portable {
    pub fn of(schema: &Schema) -> Self {
        let named = distinct_names(schema).into_iter().zip(schema.fields());
        let fields = named.map(|(name, field)| Field::new(name, portable(field.data_type()), true));
        Self(Arc::new(Schema::new(fields.collect::<Fields>())))
    }

    pub fn schema(&self) -> SchemaRef {
        Arc::clone(&self.0)
    }

    pub fn convert(&self, batch: &RecordBatch) -> io::Result<RecordBatch> {
        super::check_size(batch)?;
        let columns = batch.columns().iter().zip(self.0.fields());
        let columns = columns.map(|(column, field)| conformed_column(column, field.data_type()));
        let columns = columns.collect::<Result<_, _>>().map_err(io::Error::other)?;
        RecordBatch::try_new(self.schema(), columns).map_err(io::Error::other)
    }
}

fn portable(data_type: &DataType) -> DataType {
    use DataType::*;
    match data_type {
        // Parquet has no type for an interval with nanoseconds.
        Utf8View | Interval(_) => Utf8,
        BinaryView => Binary,
        Float16 => Float32,
        // Nor has it times in whole seconds, which would read as plain integers.
        Timestamp(TimeUnit::Second, zone) => Timestamp(TimeUnit::Millisecond, zone.clone()),
        Dictionary(_, values) => portable(values),
        RunEndEncoded(_, values) => portable(values.data_type()),
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) | FixedSizeList(item, _) => {
            DataType::new_list(portable(item.data_type()), true)
        }
        Struct(fields) if fields.is_empty() => Null,
        Struct(fields) => {
            Struct(fields.iter().map(|field| Field::new(field.name(), portable(field.data_type()), true)).collect())
        }
        Map(entries, is_sorted) => {
            let Struct(fields) = entries.data_type() else { return data_type.clone() };
            // A map's keys must stay declared as never NULL.
            let fields = fields.iter().map(|field| Field::clone(field).with_data_type(portable(field.data_type())));
            Map(Arc::new(Field::clone(entries).with_data_type(Struct(fields.collect()))), *is_sorted)
        }
        other => other.clone(),
    }
}
