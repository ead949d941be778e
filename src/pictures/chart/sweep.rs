//! Measurements over several values of a number, as one cost for each value.

use std::collections::BTreeMap;

use arrow::array::Array;
use perfql_udf::robust::quantile;

use super::Entry;
use crate::Result;
use crate::columns::{Column, Table};

/// `benchmark` puts each pinned input under its register, and again under the name that the user gave it.
const REGISTERS: [&str; 6] = ["data.rdi", "data.rsi", "data.rdx", "data.rcx", "data.r8", "data.r9"];
/// The settings that are amounts. The others name a CPU, a node or a seed.
const AMOUNTS: [&str; 1] = ["config.code"];
/// Fewer values are cases to compare, and make no curve.
const FEWEST_VALUES: usize = 3;

impl Table {
    /// Whether a column only repeats an input that another has under the user's name.
    pub fn is_repeated_input(&self, column: &Column) -> bool {
        let is_named_input =
            |other: &&Column| other.name.starts_with("data.") && !REGISTERS.contains(&other.name.as_str());
        REGISTERS.contains(&column.name.as_str())
            && !column.is_blank()
            && self.columns.iter().filter(is_named_input).any(|other| other.array.as_ref() == column.array.as_ref())
    }

    /// The numeric input or setting that takes the most values, if the rows are a sweep.
    pub fn swept_number(&self) -> Result<Option<&Column>> {
        let mut best = (FEWEST_VALUES - 1, None);
        for column in &self.columns {
            let is_setting = column.name.starts_with("data.") || AMOUNTS.contains(&column.name.as_str());
            if is_setting
                && column.is_number()
                && column.array.logical_null_count() == 0
                && !self.is_repeated_input(column)
            {
                let values = column.labels(false)?.names.len();
                if values > best.0 {
                    best = (values, Some(column));
                }
            }
        }
        Ok(best.1)
    }
}

/// Whether most values crowd the low end of their range, as those of 1, 10, 100, 1000 do.
pub fn is_geometric(xs: &[f64]) -> bool {
    const LOW_END: f64 = 0.25;
    let (least, most) = super::extent(xs.iter().copied());
    2 * xs.iter().filter(|x| **x - least < LOW_END * (most - least)).count() > xs.len()
}

/// One entry for each series and value of `xs`: the mean by `weights` if there are some, and otherwise the median.
pub(super) fn merged(entries: &[Entry], xs: &[f64], weights: Option<&[f64]>) -> Vec<Entry> {
    let mut groups = BTreeMap::<_, Vec<Entry>>::new();
    for entry in entries {
        groups.entry((entry.series, xs[entry.row].to_bits())).or_default().push(*entry);
    }
    let merge = |group: Vec<Entry>| {
        let mut values: Vec<f64> = group.iter().map(|entry| entry.value).collect();
        let value = match weights {
            Some(weights) => {
                let total: f64 = group.iter().map(|entry| entry.value * weights[entry.row]).sum();
                total / group.iter().map(|entry| weights[entry.row]).sum::<f64>()
            }
            None => quantile(&mut values, 0.5).unwrap_or(f64::NAN),
        };
        Entry { value, ..group[0] }
    };
    groups.into_values().map(merge).collect()
}
