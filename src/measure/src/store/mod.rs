//! Saved runs: one Parquet file for each measurement. docs/saved-runs.md describes the format.

mod write;

pub use write::Saving;

const FORMAT_VERSION: u32 = 1;
/// Keys of the file's metadata.
const VERSION_KEY: &str = "perfql.format_version";
const FUNCTION_KEY: &str = "perfql.function";
