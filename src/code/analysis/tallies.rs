//! What was sampled at each address, to be set beside the instructions of a listing.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, StringArray, StringViewArray};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use perfql_base::columns::batch_of;
use perfql_base::stacks::{integers, texts};
use perfql_base::{Result, failure};
use rustc_hash::FxHashMap;

pub struct Tallies {
    /// The positions of the rows of each address: one for each binary that has samples there.
    by_address: FxHashMap<u64, Vec<usize>>,
    binaries: StringViewArray,
    totals: Vec<(String, Int64Array)>,
}

impl Tallies {
    /// Its rows begin with this many columns: a binary's build id or else its path, and an address. The rest are totals.
    pub const KEYS: usize = 2;
    /// What it needs of a listing.
    pub const LISTING_COLUMNS: [&str; 3] = ["file", "build_id", "address"];

    pub fn new(schema: &SchemaRef, batches: &[RecordBatch]) -> Result<Self> {
        let rows = concat_batches(schema, batches)?;
        let mut by_address = FxHashMap::<u64, Vec<usize>>::default();
        for (row, address) in cast(rows.column(1), &DataType::UInt64)?.as_primitive::<UInt64Type>().iter().enumerate() {
            address.inspect(|address| by_address.entry(*address).or_default().push(row));
        }
        let mut totals = Vec::new();
        for (field, column) in schema.fields().iter().zip(rows.columns()).skip(Self::KEYS) {
            totals.push((field.name().clone(), integers(column)?));
        }
        Ok(Self { by_address, binaries: texts(rows.column(0))?, totals })
    }

    /// The instructions with a column for each total. A build id matches even if the file has moved.
    pub fn add_to(&self, listing: &RecordBatch) -> Result<RecordBatch> {
        let column = |name| listing.column_by_name(name).ok_or_else(|| failure!("a listing has no column {name}"));
        let [files, build_ids, addresses] = Self::LISTING_COLUMNS.map(column);
        let (files, build_ids) = (files?.as_string::<i32>(), build_ids?.as_string::<i32>());
        let mut sums = vec![vec![0_i64; listing.num_rows()]; self.totals.len()];
        for (instruction, address) in addresses?.as_primitive::<UInt64Type>().values().iter().enumerate() {
            for &row in self.by_address.get(address).into_iter().flatten() {
                let names_it = |names: &&StringArray| {
                    names.is_valid(instruction) && names.value(instruction) == self.binaries.value(row)
                };
                if self.binaries.is_null(row) || ![files, build_ids].iter().any(names_it) {
                    continue;
                }
                for (sums, (_, totals)) in sums.iter_mut().zip(&self.totals).filter(|(_, (_, own))| own.is_valid(row)) {
                    sums[instruction] = sums[instruction].saturating_add(totals.value(row));
                }
            }
        }
        let (mut fields, mut columns) = (listing.schema().fields().to_vec(), listing.columns().to_vec());
        fields.extend(self.totals.iter().map(|(name, _)| Arc::new(Field::new(name, DataType::Int64, false))));
        columns.extend(sums.into_iter().map(|sums| Arc::new(Int64Array::from(sums)) as ArrayRef));
        Ok(batch_of(Arc::new(Schema::new(fields)), columns, listing.num_rows())?)
    }
}
