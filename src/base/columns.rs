//! Builds Arrow columns from rows. The same code over no rows gives the schema, so a table's shape is written once.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Float64Array, Int64Array, ListArray, RecordBatch,
    RecordBatchOptions, StringArray, StructArray, TimestampNanosecondArray, UInt64Array, make_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use arrow::error::ArrowError;
use perfql_linux::{sysfs, topology};

use crate::Result;

/// A Rust type that has an Arrow column type. `u64` is for addresses alone: counts are `i64`.
pub trait Cell: Sized {
    fn array(cells: Vec<Self>) -> ArrayRef;
}

macro_rules! cells {
    ($($cell:ty => $array:ty),*) => {$(
        impl Cell for $cell {
            fn array(cells: Vec<Self>) -> ArrayRef {
                Arc::new(<$array>::from(cells))
            }
        }

        impl Cell for Option<$cell> {
            fn array(cells: Vec<Self>) -> ArrayRef {
                Arc::new(<$array>::from(cells))
            }
        }
    )*};
}

cells!(
    bool => BooleanArray, i64 => Int64Array, u64 => UInt64Array, f64 => Float64Array,
    String => StringArray, &str => StringArray, &[u8] => BinaryArray
);

impl<T: Cell> Cell for Option<Vec<T>> {
    fn array(lists: Vec<Self>) -> ArrayRef {
        let lengths: Vec<_> = lists.iter().map(|list| list.as_ref().map(Vec::len)).collect();
        list_array(&lengths, T::array(lists.into_iter().flatten().flatten().collect()))
    }
}

impl<T: Cell> Cell for Vec<T> {
    fn array(lists: Vec<Self>) -> ArrayRef {
        Cell::array(lists.into_iter().map(Some).collect())
    }
}

/// Cuts `items` into lists of these lengths; `None` is a NULL list.
pub fn list_array(lengths: &[Option<usize>], items: ArrayRef) -> ArrayRef {
    let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    let offsets = OffsetBuffer::from_lengths(lengths.iter().map(|length| length.unwrap_or(0)));
    Arc::new(ListArray::new(field, offsets, items, Some(lengths.iter().map(Option::is_some).collect())))
}

/// It may have no columns, as when a query only counts its rows.
pub fn batch_of(schema: SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch, ArrowError> {
    RecordBatch::try_new_with_options(schema, columns, &RecordBatchOptions::new().with_row_count(Some(rows)))
}

/// Each column with its name, and a struct as one dotted column for each field.
pub fn flat_columns(batch: &RecordBatch) -> Result<Vec<(String, ArrayRef)>, ArrowError> {
    type Flat = Vec<(String, ArrayRef)>;
    fn add(name: String, column: &ArrayRef, outer: Option<&NullBuffer>, flat: &mut Flat) -> Result<(), ArrowError> {
        let nulls = NullBuffer::union(outer, column.nulls());
        match column.as_struct_opt() {
            Some(inner) => {
                for (field, column) in inner.fields().iter().zip(inner.columns()) {
                    add(format!("{name}.{}", field.name()), column, nulls.as_ref(), flat)?;
                }
            }
            None if outer.is_none() || column.data_type().is_null() => flat.push((name, Arc::clone(column))),
            None => flat.push((name, make_array(column.to_data().into_builder().nulls(nulls).build()?))),
        }
        Ok(())
    }
    let mut flat = Vec::new();
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        add(field.name().clone(), column, None, &mut flat)?;
    }
    Ok(flat)
}

/// The columns of a table or of a struct, all nullable.
pub struct Columns<'a, Row> {
    rows: &'a [Row],
    fields: Vec<Field>,
    arrays: Vec<ArrayRef>,
}

impl<'a, Row> Columns<'a, Row> {
    pub fn of(rows: &'a [Row]) -> Self {
        Self { rows, fields: Vec::new(), arrays: Vec::new() }
    }

    pub fn column<T: Cell>(self, name: &str, cell: impl FnMut(&'a Row) -> T) -> Self {
        let array = T::array(self.rows.iter().map(cell).collect());
        self.array(name, array)
    }

    /// A struct column, whose fields `build` adds.
    pub fn nested(self, name: &str, build: impl FnOnce(Self) -> Self) -> Self {
        let array = build(Self::of(self.rows)).into_struct();
        self.array(name, array)
    }

    /// A column that is already built, with one value for each row.
    pub fn array(mut self, name: &str, array: ArrayRef) -> Self {
        self.fields.push(Field::new(name, array.data_type().clone(), true));
        self.arrays.push(array);
        self
    }

    /// `measurement_id`, `measured_at`, `host` and `cpu_model`.
    pub fn provenance(self, provenance: &Provenance) -> Self {
        let times = TimestampNanosecondArray::from_value(provenance.measured_at, self.rows.len());
        let [id, measured_at, host, cpu_model] = Provenance::COLUMNS;
        self.column(id, |_| provenance.id.as_str())
            .array(measured_at, Arc::new(times.with_timezone("UTC")))
            .column(host, |_| provenance.host.as_deref())
            .column(cpu_model, |_| provenance.cpu_model.as_deref())
    }

    pub fn has(&self, name: &str) -> bool {
        self.fields.iter().any(|field| field.name() == name)
    }

    /// A struct that is NULL in the rows that fail the test.
    pub fn into_struct_where(self, is_present: impl Fn(&Row) -> bool) -> ArrayRef {
        Arc::new(StructArray::new(
            Fields::from(self.fields),
            self.arrays,
            Some(self.rows.iter().map(is_present).collect()),
        ))
    }

    pub fn into_struct(self) -> ArrayRef {
        if self.fields.is_empty() {
            return Arc::new(StructArray::new_empty_fields(self.rows.len(), None));
        }
        Arc::new(StructArray::new(Fields::from(self.fields), self.arrays, None))
    }

    pub fn schema(&self) -> SchemaRef {
        Arc::new(Schema::new(self.fields.clone()))
    }

    pub fn into_batch(self) -> Result<RecordBatch> {
        Ok(batch_of(self.schema(), self.arrays, self.rows.len())?)
    }
}

/// Which call measured a row, when and where.
#[derive(Clone, Debug, Default)]
pub struct Provenance {
    pub id: String,
    /// Nanoseconds since 1970.
    pub measured_at: i64,
    pub host: Option<String>,
    pub cpu_model: Option<String>,
}

impl Provenance {
    pub const COLUMNS: [&str; 4] = ["measurement_id", "measured_at", "host", "cpu_model"];

    pub fn now() -> Self {
        let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self {
            id: uuid::Uuid::new_v4().to_string(),
            // Whole microseconds, which is what most readers of Parquet keep.
            measured_at: since_1970.as_micros() as i64 * 1000,
            host: sysfs::host_name(),
            cpu_model: topology::Model::get().name.clone(),
        }
    }
}

/// The column that says which item of a list a row is from. `compare` takes the first for its baseline.
pub const LIST_POSITION: &str = "list_position";
/// Whether the sampled programs took turns.
pub const LOCKSTEP: &str = "lockstep";
