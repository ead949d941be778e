//! `topdown`, `ipc`, `mpki` and `can_count`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Float64Array};
use arrow::datatypes::DataType;
use perfql_base::ratios;
use perfql_live::inventory::can_count_all;

use super::scalar::{Scalar, doubles};
use crate::declaration::{Function, Implementation};

pub static TOPDOWN: Function = Function {
    usage: "topdown(retiring, bad_spec, fe_bound, be_bound)",
    description: "A struct of those four counts as fractions of all their slots, and `bound`, the name of the largest. \
                  NULL if one is NULL or negative, or all are 0.",
    example: "SELECT topdown(20, 5, 15, 60).bound",
    implementation: Implementation::Scalar(|name| {
        let returns = ratios::topdown([&Float64Array::new_null(0); 4]).data_type().clone();
        let evaluate = |parts: &[ArrayRef]| Ok(ratios::topdown([0, 1, 2, 3].map(|part| parts[part].as_primitive())));
        Scalar { name, takes: "four counts of slots", coerce: |types| doubles(types, 4), returns, evaluate }.build()
    }),
};

pub static IPC: Function = Function {
    usage: "ipc(instructions, cycles)",
    description: "Instructions for each cycle.",
    example: "SELECT ipc(3000, 1200)",
    implementation: Implementation::Scalar(|name| {
        let (coerce, evaluate) = (|types: &[DataType]| doubles(types, 2), |counts: &[ArrayRef]| Ok(ratio(counts, 1.0)));
        Scalar { name, takes: "instructions and cycles", coerce, returns: DataType::Float64, evaluate }.build()
    }),
};

pub static MPKI: Function = Function {
    usage: "mpki(misses, instructions)",
    description: "Misses for each thousand instructions.",
    example: "SELECT mpki(15, 3000)",
    implementation: Implementation::Scalar(|name| {
        let (coerce, evaluate) =
            (|types: &[DataType]| doubles(types, 2), |counts: &[ArrayRef]| Ok(ratio(counts, 1000.0)));
        Scalar { name, takes: "misses and instructions", coerce, returns: DataType::Float64, evaluate }.build()
    }),
};

pub static CAN_COUNT: Function = Function {
    usage: "can_count(events)",
    description: "Whether this machine can count all of these events. In an argument, it lets a report choose them.",
    example: "SELECT CASE WHEN can_count('topdown-*') THEN 'topdown-*' ELSE 'task-clock' END",
    implementation: Implementation::Scalar(|name| {
        let coerce = |types: &[DataType]| matches!(types, [kind] if kind.is_string()).then(|| vec![DataType::Utf8]);
        let evaluate = |lists: &[ArrayRef]| {
            let answers = lists[0].as_string::<i32>().iter().map(|list| list.map(can_count_all));
            Ok(Arc::new(answers.collect::<BooleanArray>()) as ArrayRef)
        };
        Scalar { name, takes: "events, as text", coerce, returns: DataType::Boolean, evaluate }.build()
    }),
};

fn ratio(counts: &[ArrayRef], factor: f64) -> ArrayRef {
    ratios::divide(counts[0].as_primitive(), factor, counts[1].as_primitive())
}
