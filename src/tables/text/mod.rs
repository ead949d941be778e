//! CSV and JSON files as tables. Neither says what type a column has, so that follows from all of its values.

pub mod csv;
pub mod json;
mod shape;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde_json::Value;

/// Measurements have the first of these columns and samples the second. Other tools' results have neither.
pub(crate) const KEY_COLUMNS: [&str; 2] = ["name", "period"];
const MAX_FIRST_LINE_BYTES: u64 = 16 << 20;

/// Whether this is a CSV or JSON file of measurements or samples, such as `COPY` writes.
pub fn holds_own_rows(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let names = match extension.as_str() {
        _ if !path.is_file() => None,
        "csv" | "tsv" => csv::column_names(path).ok(),
        "json" | "jsonl" | "ndjson" => keys_on_first_line(path),
        _ => None,
    };
    names.unwrap_or_default().iter().any(|name| KEY_COLUMNS.contains(&name.as_str()))
}

fn keys_on_first_line(path: &Path) -> Option<Vec<String>> {
    let line = BufReader::new(File::open(path).ok()?.take(MAX_FIRST_LINE_BYTES)).lines().next()?.ok()?;
    let first_row =
        serde_json::Deserializer::from_str(line.trim_start_matches('[')).into_iter::<Value>().next()?.ok()?;
    Some(first_row.as_object()?.keys().cloned().collect())
}
