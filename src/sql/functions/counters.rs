//! `topdown`, `ipc`, `mpki` and `can_count`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, StringArray, StructArray};
use arrow::datatypes::{DataType, Field, Fields, Float64Type};
use datafusion::common::Result;
use perfql_live::inventory::can_count_all;
use perfql_udf::topdown::{PARTS, shares};

use super::scalar::{Scalar, doubles};
use crate::declaration::{Function, Implementation};

pub static TOPDOWN: Function = Function {
    usage: "topdown(retiring, bad_spec, fe_bound, be_bound)",
    description: "A struct of those four counts as fractions of all their slots, and `bound`, the name of the largest. \
                  NULL if one is NULL or negative, or all are 0.",
    example: "SELECT topdown(20, 5, 15, 60).bound",
    implementation: Implementation::Scalar(|name| {
        let returns = DataType::Struct(topdown_fields());
        Scalar { name, takes: "four counts of slots", coerce: |types| doubles(types, 4), returns, evaluate: topdown }
            .build()
    }),
};

fn topdown_fields() -> Fields {
    let shares = PARTS.iter().map(|part| Field::new(*part, DataType::Float64, true));
    shares.chain([Field::new("bound", DataType::Utf8, true)]).collect()
}

fn topdown(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let slots = |row| {
        arguments
            .iter()
            .all(|part| part.is_valid(row))
            .then(|| [0, 1, 2, 3].map(|part| numbers(&arguments[part]).value(row)))
    };
    let rows: Vec<_> = (0..arguments[0].len()).map(|row| shares(slots(row)?)).collect();
    let share = |part: usize| {
        Arc::new(rows.iter().map(|row| row.map(|(shares, _)| shares[part])).collect::<Float64Array>()) as ArrayRef
    };
    let bound = Arc::new(rows.iter().map(|row| row.map(|(_, bound)| bound)).collect::<StringArray>()) as ArrayRef;
    let present = rows.iter().map(Option::is_some).collect();
    Ok(Arc::new(StructArray::try_new(topdown_fields(), (0..4).map(share).chain([bound]).collect(), Some(present))?))
}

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

fn numbers(column: &ArrayRef) -> &Float64Array {
    column.as_primitive::<Float64Type>()
}

/// Like `/`, it is NULL where the divisor is 0.
fn ratio(counts: &[ArrayRef], factor: f64) -> ArrayRef {
    let divide = |(count, divisor): (Option<f64>, Option<f64>)| {
        Some(count? * factor / divisor.filter(|&divisor| divisor != 0.0)?)
    };
    Arc::new(numbers(&counts[0]).iter().zip(numbers(&counts[1])).map(divide).collect::<Float64Array>())
}
