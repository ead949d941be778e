//! `split_command`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, ListBuilder, StringBuilder};
use arrow::datatypes::DataType;
use datafusion::common::Result;
use perfql_base::command::split_words;

use super::scalar::Scalar;
use crate::declaration::{Function, Implementation};
use crate::error::external;

pub static SPLIT_COMMAND: Function = Function {
    usage: "split_command(text)",
    description: "The words of a command line, split and unquoted as a shell does it. It makes `args` of a parameter.",
    example: r#"SELECT split_command('-9 "big file.json"')"#,
    implementation: Implementation::Scalar(|name| {
        let coerce = |types: &[DataType]| matches!(types, [kind] if !kind.is_nested()).then(|| vec![DataType::Utf8]);
        Scalar { name, takes: "text", coerce, returns: DataType::new_list(DataType::Utf8, true), evaluate: split }
            .build()
    }),
};

fn split(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let mut lists = ListBuilder::new(StringBuilder::new());
    for line in arguments[0].as_string::<i32>() {
        // A shell takes the first word otherwise than the rest, and these may all be arguments.
        let words = line.map(|line| split_words(&format!("PROGRAM {line}"))).transpose().map_err(external)?;
        lists.append_option(words.map(|words| words.into_iter().skip(1).map(Some)));
    }
    Ok(Arc::new(lists.finish()))
}
