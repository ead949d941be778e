//! The setting of each row as text, which is the same for the rows of one series whatever types their files gave them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, StringArray};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use arrow::util::display::array_value_to_string;
use perfql_base::Result;

use super::observations::{Observations, number_at, value_at};

/// Two series match where these are the same, and they are of the same real call.
pub const SETTING: [&str; 3] = ["mode", "config", "data"];
/// A longer text or blob is known by its length and checksum.
const LONGEST_SHOWN: usize = 256;

pub struct Settings {
    texts: Vec<String>,
    /// For each row, its position in `texts`.
    of_row: Vec<usize>,
    /// NULL in a row that is no replay.
    replayed_calls: Float64Array,
}

impl Settings {
    pub fn of(rows: &Observations) -> Result<Self> {
        let (numbers, methods) = (rows.numbers("call"), rows.texts("harness.method"));
        // A row that was timed in place has the number of its first call, which does not make it a series of its own.
        let is_in_place = |row: usize| value_at(&methods, row) == Some("in-place");
        let replayed_calls: Float64Array =
            (0..numbers.len()).map(|row| if is_in_place(row) { None } else { number_at(&numbers, row) }).collect();
        let call = |row: usize| match number_at(&replayed_calls, row) {
            Some(number) => Some(number.to_string()),
            None => is_in_place(row).then(|| "all".to_owned()),
        };
        let mut parts: Vec<(&str, ArrayRef)> = Vec::new();
        for name in SETTING {
            rows.array(name).inspect(|array| add_parts(name, array, &mut parts));
        }
        parts.push(("call", Arc::new((0..numbers.len()).map(call).collect::<StringArray>())));

        let arrays: Vec<ArrayRef> = parts.iter().map(|(_, array)| Arc::clone(array)).collect();
        let fields = arrays.iter().map(|array| SortField::new(array.data_type().clone())).collect();
        let encoded = RowConverter::new(fields)?.convert_columns(&arrays)?;
        let (mut texts, mut of_row, mut positions) = (Vec::new(), Vec::new(), HashMap::new());
        for (row, key) in encoded.iter().enumerate() {
            let position = *positions.entry(key).or_insert(texts.len());
            if position == texts.len() {
                texts.push(describe(&parts, row));
            }
            of_row.push(position);
        }
        Ok(Self { texts, of_row, replayed_calls })
    }

    pub fn at(&self, row: usize) -> &str {
        &self.texts[self.of_row[row]]
    }

    pub fn replayed_call(&self, row: usize) -> Option<i64> {
        number_at(&self.replayed_calls, row).map(|number| number as i64)
    }
}

/// Adds a column, or the fields of a struct. An argument is under its register's name only.
fn add_parts<'a>(name: &'a str, array: &'a ArrayRef, parts: &mut Vec<(&'a str, ArrayRef)>) {
    let Some(fields) = array.as_struct_opt() else { return parts.push((name, shortened(array))) };
    let is_repeat = |name: &str| fields.column_by_name("rdi").is_some() && (0..6).any(|n| name == format!("arg{n}"));
    let first = parts.len();
    for (field, values) in fields.fields().iter().zip(fields.columns()) {
        if !is_repeat(field.name()) {
            add_parts(field.name(), values, parts);
        }
    }
    // The fields of a NULL struct may hold anything.
    if let Ok(is_null) = arrow::compute::is_null(array) {
        for (_, values) in &mut parts[first..] {
            *values = arrow::compute::nullif(values, &is_null).unwrap_or_else(|_| Arc::clone(values));
        }
    }
}

/// Text and bytes as text that is short. Many rows may share one long value, which is then read only once.
fn shortened(array: &ArrayRef) -> ArrayRef {
    let values: Vec<Option<&[u8]>> = match array.data_type() {
        DataType::Utf8 => array.as_string::<i32>().iter().map(|text| text.map(str::as_bytes)).collect(),
        DataType::Utf8View => array.as_string_view().iter().map(|text| text.map(str::as_bytes)).collect(),
        DataType::Binary => array.as_binary::<i32>().iter().collect(),
        DataType::BinaryView => array.as_binary_view().iter().collect(),
        _ => return Arc::clone(array),
    };
    if values.iter().flatten().all(|bytes| bytes.len() <= LONGEST_SHOWN) {
        return Arc::clone(array);
    }
    let mut checksums = HashMap::new();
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
