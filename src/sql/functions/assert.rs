//! `assert`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::Volatility;

use super::scalar::Scalar;
use crate::declaration::{Function, Implementation};

pub static ASSERT: Function = Function {
    usage: "assert(condition, message)",
    description: "True, or fails the statement with the message. A NULL condition fails too. It checks only the rows that there are, and only if its result is used.",
    example: "SELECT assert(count(*) > 0, 'no CPUs') FROM cpus()",
    implementation: Implementation::Scalar(|name| {
        let coerce = |types: &[DataType]| match types {
            [DataType::Boolean | DataType::Null] => Some(vec![DataType::Boolean]),
            [DataType::Boolean | DataType::Null, _] => Some(vec![DataType::Boolean, DataType::Utf8]),
            _ => None,
        };
        // Volatile, so that the optimizer neither runs it while planning nor moves it to rows that a filter drops.
        Scalar { name, takes: "a condition and a message", coerce, returns: DataType::Boolean, evaluate: check }
            .build_as(Volatility::Volatile)
    }),
};

fn check(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let conditions = arguments[0].as_boolean();
    let Some(row) = conditions.iter().position(|condition| condition != Some(true)) else {
        return Ok(Arc::clone(&arguments[0]));
    };
    let messages =
        arguments.get(1).map(|messages| messages.as_string::<i32>()).filter(|messages| messages.is_valid(row));
    let message = messages.map(|messages| format!(": {}", messages.value(row))).unwrap_or_default();
    exec_err!("assertion failed{message}{}", if conditions.is_null(row) { " (the condition is NULL)" } else { "" })
}
