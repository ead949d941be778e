//! The columns of JSON files. Arrow's own inference makes a DOUBLE of a kernel address, and sorts the keys.

use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;

use arrow::datatypes::{DataType, Schema};
use perfql_base::{Job, Result, fail, failure};

use super::shape::Shape;

pub struct Columns {
    pub schema: Schema,
    /// Whether a file is one array of rows, and not a row on each line.
    pub is_array: bool,
}

pub fn columns(files: &[PathBuf], job: &Job) -> Result<Columns> {
    let (mut row, mut has_arrays, mut has_lines) = (Shape::Struct(Vec::new()), false, false);
    for path in files {
        let place = if files.len() > 1 { format!("{}: ", path.display()) } else { String::new() };
        let file = File::open(path).map_err(|error| failure!("{place}{error}"))?;
        for (number, value) in (1..).zip(serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter()) {
            job.check_cancelled()?;
            match value.map_err(|error| failure!("{place}it is not valid JSON: {error}"))? {
                Shape::List(_) if has_arrays && files.len() == 1 => {
                    fail!("it has several arrays; write one, or an object on each line")
                }
                Shape::List(item) => {
                    has_arrays = true;
                    row.widen(*item);
                }
                other => {
                    has_lines = true;
                    row.widen(other);
                }
            }
            if let Some(key) = row.mixed_key() {
                let from = if has_arrays { String::new() } else { format!(" from row {number} on") };
                fail!(
                    "{place}'{key}' has values of several kinds{from}, such as numbers and text; write null for one that is missing"
                );
            }
        }
    }
    match row.data_type() {
        DataType::Struct(_) if has_arrays && has_lines => fail!("some rows are in arrays and some are not"),
        DataType::Struct(fields) => Ok(Columns { schema: Schema::new(fields), is_array: has_arrays }),
        _ => fail!("a row is a JSON object, and it has other values"),
    }
}
