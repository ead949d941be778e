//! Quotients of columns of doubles.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use perfql_udf::topdown::{PARTS, shares};

use crate::columns::Columns;

/// `factor` times each count, over its divisor. It is NULL where the divisor is 0.
pub fn divide(counts: &Float64Array, factor: f64, divisors: &Float64Array) -> ArrayRef {
    let by = divisors.values();
    let quotients = counts.values().iter().zip(by).map(|(count, divisor)| count * factor / divisor).collect();
    let mut nulls = NullBuffer::union(counts.nulls(), divisors.nulls());
    if by.contains(&0.0) {
        let is_not_zero = NullBuffer::new(BooleanBuffer::collect_bool(by.len(), |row| by[row] != 0.0));
        nulls = NullBuffer::union(nulls.as_ref(), Some(&is_not_zero));
    }
    Arc::new(Float64Array::new(quotients, nulls))
}

/// A struct of each part's share of the slots, and `bound`, the name of the largest.
pub fn topdown(parts: [&Float64Array; 4]) -> ArrayRef {
    let of_row = |row: usize| match parts.iter().all(|part| part.is_valid(row)) {
        true => shares(parts.map(|part| part.value(row))),
        false => None,
    };
    let rows: Vec<_> = (0..parts[0].len()).map(of_row).collect();
    let mut columns = Columns::of(&rows);
    for (position, name) in PARTS.into_iter().enumerate() {
        columns = columns.column(name, |row| row.map(|(shares, _)| shares[position]));
    }
    columns.column("bound", |row| row.map(|(_, bound)| bound)).into_struct_where(Option::is_some)
}
