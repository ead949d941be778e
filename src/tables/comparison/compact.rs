//! Makes the input small, one batch at a time.
//!
//! Most columns of a measurement, such as its name and settings, repeat for thousands of rows. Each distinct combination
//! of them is a *context*, and is kept once. A row keeps the number of its context, and the figures that vary.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, RecordBatch, StringViewArray, StructArray, UInt32Array};
use arrow::compute::kernels::cmp::eq;
use arrow::compute::{cast, is_not_null, nullif, partition, take};
use arrow::datatypes::{DataType, Field, Schema};
use arrow::row::{RowConverter, SortField};
use perfql_base::columns::{LIST_POSITION, LOCKSTEP, batch_of};
use perfql_base::stacks::texts;
use perfql_base::{Result, fail};
use rustc_hash::FxHashMap;

use super::events::{Event, STRUCTS, struct_and_field};
use super::settings::{IN_PLACE, SETTING, add_parts};

/// The memory that the statistics need for each row, beyond what is kept of it.
const WORKING_BYTES_PER_ROW: usize = 64;

/// The columns, or fields such as `harness.method`, that a statistic reads.
#[derive(Clone)]
pub struct Needs {
    contexts: Vec<String>,
    pub(super) figures: Vec<String>,
}

/// What is kept of one batch.
pub struct Compacted {
    pub(super) contexts: RecordBatch,
    pub(super) context_of_row: Vec<u32>,
    /// For each of [`Needs::figures`], if the rows have it.
    pub(super) figures: Vec<Option<Float64Array>>,
}

impl Compacted {
    /// Roughly, in bytes, with the room to work on it.
    pub fn size(&self) -> usize {
        let figures = self.figures.iter().flatten().count() * size_of::<f64>();
        let of_contexts = |column: &ArrayRef| column.to_data().get_slice_memory_size().unwrap_or(0);
        self.context_of_row.len() * (size_of::<u32>() + figures + WORKING_BYTES_PER_ROW)
            + self.contexts.columns().iter().map(of_contexts).sum::<usize>()
    }
}

impl Needs {
    pub fn of_summary(events: &[Event]) -> Self {
        let mut needs = Self::new(events, &[], &[]);
        needs.figures.extend(events.iter().map(|event| format!("in_place.{}", event.column)));
        needs
    }

    pub fn of_comparison(events: &[Event]) -> Self {
        let contexts =
            [LIST_POSITION, LOCKSTEP, "measured_at", "cpu_model", "build_id", "harness.code_hash", "harness.position"];
        Self::new(events, &contexts, &["sample", "harness.ghz", "harness.canary", "harness.sensitivity"])
    }

    /// What both need, and more.
    fn new(events: &[Event], contexts: &[&str], figures: &[&str]) -> Self {
        let of_series = ["name", "symbol", "call", "inputs", "harness.method", "harness.stateful"];
        let of_runs = ["measurement_id", "running", "exit_code"];
        let owned = |names: &[&[&str]]| names.concat().into_iter().map(String::from).collect();
        let mut needs = Self {
            contexts: owned(&[&SETTING, &of_series, &of_runs, contexts]),
            figures: owned(&[&["operations", "calls", "run", "time"], figures]),
        };
        needs.contexts.extend(events.iter().map(|event| format!("source.{}", event.column)));
        needs.figures.extend(events.iter().map(|event| event.column.clone()));
        needs
    }

    /// The positions of the columns that hold them.
    pub fn columns_of(&self, schema: &Schema) -> Vec<usize> {
        fn whole(path: &str) -> &str {
            struct_and_field(path).map_or(path, |(parent, _)| parent)
        }
        let is_read = |name: &str| self.contexts.iter().chain(&self.figures).any(|path| whole(path) == whole(name));
        (0..schema.fields().len()).filter(|position| is_read(schema.field(*position).name())).collect()
    }

    pub fn compact(&self, batch: &RecordBatch) -> Result<Compacted> {
        let batch = with_structs(batch)?;
        let mut columns = Vec::new();
        for path in &self.contexts {
            let Some(column) = array_at(&batch, path) else { continue };
            let column = match (&**path, array_at(&batch, "harness.method")) {
                // A row that was timed in place has the number of its first call, which does not make it a series.
                ("call", Some(methods)) => {
                    nullif(column, &eq(&texts(methods)?, &StringViewArray::new_scalar(IN_PLACE))?)?
                }
                // Only `counting` has it, and that is all that matters here.
                ("running", _) => Arc::new(is_not_null(column)?),
                _ => Arc::clone(column),
            };
            columns.push((path, column));
        }
        let mut keys = Vec::new();
        columns.iter().for_each(|(path, column)| add_parts(path, column, &mut keys));
        let (firsts, context_of_row) = distinct_rows(keys.into_iter().map(|(_, key)| key).collect(), batch.num_rows())?;
        let (mut fields, mut contexts) = (Vec::new(), Vec::new());
        for (path, column) in columns {
            fields.push(Field::new(path, column.data_type().clone(), true));
            contexts.push(without_spare_bytes(take(&column, &firsts, None)?));
        }
        let figure =
            |path: &String| Some(cast(array_at(&batch, path)?, &DataType::Float64).ok()?.as_primitive().clone());
        Ok(Compacted {
            contexts: batch_of(Arc::new(Schema::new(fields)), contexts, firsts.len())?,
            context_of_row,
            figures: self.figures.iter().map(figure).collect(),
        })
    }
}

/// A column, or the field of one: `harness.position`.
fn array_at<'a>(batch: &'a RecordBatch, path: &str) -> Option<&'a ArrayRef> {
    batch.column_by_name(path).or_else(|| {
        let (column, field) = path.split_once('.')?;
        batch.column_by_name(column)?.as_struct_opt()?.column_by_name(field)
    })
}

/// Rows that are taken from a column of views still hold the bytes of all the others.
fn without_spare_bytes(column: ArrayRef) -> ArrayRef {
    match column.as_string_view_opt() {
        Some(texts) => Arc::new(texts.gc()),
        None => column,
    }
}

/// The first row of each distinct combination of keys, and for every row the position of its own among those.
fn distinct_rows(mut keys: Vec<ArrayRef>, rows: usize) -> Result<(UInt32Array, Vec<u32>)> {
    keys.retain(|key| key.logical_null_count() < rows);
    if keys.is_empty() {
        return Ok((UInt32Array::from_value(0, rows.min(1)), vec![0; rows]));
    }
    // Comparing neighbours is far quicker than hashing, and leaves few rows to hash.
    let stretches = partition(&keys)?.ranges();
    let starts = UInt32Array::from_iter_values(stretches.iter().map(|stretch| stretch.start as u32));
    let heads = keys.iter().map(|key| take(key, &starts, None)).collect::<Result<Vec<_>, _>>()?;
    let converter = RowConverter::new(heads.iter().map(|key| SortField::new(key.data_type().clone())).collect())?;
    let (encoded, mut positions) = (converter.convert_columns(&heads)?, FxHashMap::default());
    let (mut firsts, mut of_row) = (Vec::new(), Vec::with_capacity(rows));
    for (stretch, key) in stretches.iter().zip(&encoded) {
        let position = *positions.entry(key).or_insert_with(|| {
            firsts.push(stretch.start as u32);
            firsts.len() as u32 - 1
        });
        of_row.resize(stretch.end, position);
    }
    Ok((firsts.into(), of_row))
}

/// The rows with a struct in place of the dotted columns that CSV made of it. It is NULL where all of those are.
fn with_structs(batch: &RecordBatch) -> Result<RecordBatch> {
    let (mut fields, mut columns) = (batch.schema_ref().fields().to_vec(), batch.columns().to_vec());
    for parent in STRUCTS {
        let mut parts = Vec::new();
        for (column, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            if let Some((_, field)) = struct_and_field(column.name()).filter(|(own, _)| *own == parent) {
                parts.push((Arc::new(Field::new(field, values.data_type().clone(), true)), Arc::clone(values)));
            }
        }
        if parts.is_empty() {
            continue;
        }
        if let Some(whole) = batch.column_by_name(parent) {
            if !whole.data_type().is_null() {
                fail!("the rows have both {parent} and {parent}.{}; select one form of it", parts[0].0.name());
            }
            let position = fields.iter().position(|field| field.name() == parent).unwrap_or_default();
            fields.remove(position);
            columns.remove(position);
        }
        let nulls: Vec<_> = parts.iter().map(|(_, values)| values.logical_nulls()).collect();
        let has_value = |row| nulls.iter().any(|nulls| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)));
        let present = (0..batch.num_rows()).map(has_value).collect();
        let (own_fields, values): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        let whole = StructArray::try_new(own_fields.into(), values, Some(present))?;
        fields.push(Arc::new(Field::new(parent, whole.data_type().clone(), true)));
        columns.push(Arc::new(whole));
    }
    Ok(batch_of(Arc::new(Schema::new(fields)), columns, batch.num_rows())?)
}
