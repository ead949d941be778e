//! `caller_of`, over columns.

use arrow::array::{Array, ArrayRef, AsArray, Int32Array};
use arrow::error::ArrowError;

use super::{Result, input};

/// For each stack, the function that called `name`.
pub fn callers_of(stacks: &ArrayRef, names: &ArrayRef) -> Result<ArrayRef> {
    let not_a_stack = || ArrowError::InvalidArgumentError("caller_of takes a stack: a list of function names".into());
    let stacks = stacks.as_list_opt::<i32>().ok_or_else(not_a_stack)?;
    let (symbols, names) = (input::texts(stacks.values())?, input::texts(names)?);
    let symbol = |at: i32| symbols.is_valid(at as usize).then(|| symbols.value(at as usize));
    let caller = |(ends, name): (&[i32], Option<&str>)| {
        Some(ends[0] + perfql_udf::stacks::caller_of((ends[0]..ends[1]).map(symbol), name?)? as i32)
    };
    let positions: Int32Array = stacks.value_offsets().windows(2).zip(&names).map(caller).collect();
    arrow::compute::take(&symbols, &positions, None)
}
