//! `caller_of` and `stack_of`.

use arrow::datatypes::DataType;
use perfql_base::stacks::holds_stacks;
use perfql_samples::summaries::{callers_of, stacks_of};

use super::scalar::Scalar;
use crate::declaration::{Function, Implementation};

pub static CALLER_OF: Function = Function {
    usage: "caller_of(stack, name)",
    description: "The function that called `name` in a stack, or NULL. It looks past `name`'s calls to itself. \
                  A C++ name needs no parameter list, and a clone such as `name.isra.0` counts as `name`.",
    example: "SELECT caller_of(['malloc', 'parse', 'main'], 'malloc')",
    implementation: Implementation::Scalar(|name| {
        Scalar {
            name,
            takes: "a stack and a function's name",
            coerce: |types| {
                let is_text = |kind: &DataType| kind.is_string() || kind.is_null();
                let is_stack = |kind: &DataType| {
                    kind.is_null() || matches!(kind, DataType::List(item) if is_text(item.data_type()))
                };
                let fits = matches!(types, [stack, name] if is_stack(stack) && is_text(name));
                fits.then(|| vec![DataType::new_list(DataType::Utf8View, true), DataType::Utf8View])
            },
            returns: DataType::Utf8View,
            evaluate: |arguments| Ok(callers_of(&arguments[0], &arguments[1])?),
        }
        .build()
    }),
};

pub static STACK_OF: Function = Function {
    usage: "stack_of(frames)",
    description: "The names in `frames`, leaf first: a `stack` that has the inlined calls too.",
    example: "SELECT stack_of([{symbol: 'min', inlined: true}, {symbol: 'main', inlined: false}])",
    implementation: Implementation::Scalar(|name| {
        Scalar {
            name,
            takes: "the column frames of samples",
            coerce: |types| match types {
                [frames @ DataType::List(item)] if item.data_type().is_nested() && holds_stacks(frames) => {
                    Some(types.to_vec())
                }
                _ => None,
            },
            returns: DataType::new_list(DataType::Utf8View, true),
            evaluate: |arguments| Ok(stacks_of(&arguments[0])?),
        }
        .build()
    }),
};
