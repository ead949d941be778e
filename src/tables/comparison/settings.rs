//! The setting of each context as text, which is the same for the rows of one series whatever types their files gave them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::datatypes::{DataType, Float64Type};
use arrow::row::{RowConverter, SortField};
use arrow::util::display::array_value_to_string;
use perfql_base::Result;
use rustc_hash::FxHashMap;

use super::observations::Observations;

/// Two series match where these are the same, and they are of the same real call.
pub const SETTING: [&str; 3] = ["mode", "config", "data"];
/// A longer text or blob is known by its length and checksum.
const LONGEST_SHOWN: usize = 256;

/// The method of rows that time a program's real calls where they happen.
pub const IN_PLACE: &str = "in-place";

pub struct Settings {
    texts: Vec<String>,
    /// For each context, its position in `texts`.
    of_context: Vec<usize>,
}

impl Settings {
    pub fn of(rows: &Observations) -> Result<Self> {
        let numbers = rows.of_contexts_as("call", &DataType::Float64);
        let methods = rows.of_contexts_as("harness.method", &DataType::Utf8);
        let call = |(number, method): (Option<f64>, Option<&str>)| match number {
            Some(number) => Some(number.to_string()),
            None => (method == Some(IN_PLACE)).then(|| "all".to_owned()),
        };
        let calls = numbers.as_primitive::<Float64Type>().iter().zip(methods.as_string::<i32>()).map(call);
        let mut parts: Vec<(&str, ArrayRef)> = Vec::new();
        for name in SETTING {
            rows.of_contexts(name).inspect(|array| add_parts(name, array, &mut parts));
        }
        parts.push(("call", Arc::new(calls.collect::<StringArray>())));

        let arrays: Vec<ArrayRef> = parts.iter().map(|(_, array)| Arc::clone(array)).collect();
        let fields = arrays.iter().map(|array| SortField::new(array.data_type().clone())).collect();
        let encoded = RowConverter::new(fields)?.convert_columns(&arrays)?;
        let (mut texts, mut of_context, mut positions) = (Vec::new(), Vec::new(), FxHashMap::default());
        for (row, key) in encoded.iter().enumerate() {
            let position = *positions.entry(key).or_insert(texts.len());
            if position == texts.len() {
                texts.push(describe(&parts, row));
            }
            of_context.push(position);
        }
        Ok(Self { texts, of_context })
    }

    pub fn of_context(&self, context: usize) -> &str {
        &self.texts[self.of_context[context]]
    }
}

/// Adds a column, or the fields of a struct. An argument is under its register's name only.
pub fn add_parts<'a>(name: &'a str, array: &'a ArrayRef, parts: &mut Vec<(&'a str, ArrayRef)>) {
    let Some(fields) = array.as_struct_opt() else { return parts.push((name, shortened(array))) };
    let is_repeat = |name: &str| fields.column_by_name("rdi").is_some() && (0..6).any(|n| name == format!("arg{n}"));
    let first = parts.len();
    for (field, values) in fields.fields().iter().zip(fields.columns()) {
        if !is_repeat(field.name()) {
            add_parts(field.name(), values, parts);
        }
    }
    // The fields of a NULL struct may hold anything.
    if array.null_count() > 0
        && let Ok(is_null) = arrow::compute::is_null(array)
    {
        for (_, values) in &mut parts[first..] {
            *values = arrow::compute::nullif(values, &is_null).unwrap_or_else(|_| Arc::clone(values));
        }
    }
}

/// Text and bytes as text that is short. Many rows may share one long value, which is then read only once.
fn shortened(array: &ArrayRef) -> ArrayRef {
    let is_long = |length: usize| length > LONGEST_SHOWN;
    let values: Vec<Option<&[u8]>> = match array.data_type() {
        DataType::Utf8 if array.as_string::<i32>().offsets().lengths().any(is_long) => {
            array.as_string::<i32>().iter().map(|text| text.map(str::as_bytes)).collect()
        }
        DataType::Utf8View if array.as_string_view().lengths().any(|length| is_long(length as usize)) => {
            array.as_string_view().iter().map(|text| text.map(str::as_bytes)).collect()
        }
        DataType::Binary => array.as_binary::<i32>().iter().collect(),
        DataType::BinaryView => array.as_binary_view().iter().collect(),
        _ => return Arc::clone(array),
    };
    if !values.iter().flatten().any(|bytes| is_long(bytes.len())) {
        return Arc::clone(array);
    }
    let mut checksums = FxHashMap::default();
    let short = |(row, bytes): (usize, Option<&[u8]>)| match bytes? {
        bytes if bytes.len() > LONGEST_SHOWN => {
            let checksum = checksums.entry(bytes.as_ptr_range()).or_insert_with(|| crc32fast::hash(bytes));
            Some(format!("{}-bytes-with-CRC-{checksum:08x}", bytes.len()))
        }
        _ => array_value_to_string(array, row).ok(),
    };
    Arc::new(values.into_iter().enumerate().map(short).collect::<StringArray>())
}

/// Words of the form `name=value`, without what is NULL.
fn describe(parts: &[(&str, ArrayRef)], row: usize) -> String {
    let present = parts.iter().filter(|(_, array)| array.is_valid(row) && !array.data_type().is_null());
    let words =
        present.map(|(name, array)| format!("{name}={}", array_value_to_string(array, row).unwrap_or_default()));
    words.collect::<Vec<_>>().join(" ")
}
