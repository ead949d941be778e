//! Internal to perfql: charts, flame graphs and profile files, from Arrow batches.

/// Returns an `Error` with a formatted message.
macro_rules! fail {
    ($($message:tt)*) => { return Err($crate::Error(format!($($message)*))) };
}

mod browser;
mod canvas;
mod chart;
mod columns;
mod options;
mod picture;
mod stacks;
mod text;
mod timeline;

use arrow::array::RecordBatch;
use perfql_base::units;

pub use browser::{Browser, Queries};
pub use options::Options;
pub use picture::{Format, Picture};
pub use text::{escape_html, fitted, fitting, is_unprintable, printable};

/// The cause, and the remedy where there is one.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

type Result<T, E = Error> = std::result::Result<T, E>;

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self(error.to_string())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self(error.to_string())
    }
}

/// The picture as lines of at most `width` columns, in about `height` lines.
pub fn terminal(rows: &RecordBatch, options: &Options, width: usize, height: usize, color: bool) -> Result<String> {
    Picture::of(rows, options)?.terminal(width, height, color)
}

/// The picture as one element of a page, which may hold several. Its styles and script are inline.
pub fn html_fragment(rows: &RecordBatch, options: &Options) -> Result<String> {
    Picture::of(rows, options)?.html_fragment()
}

/// Whether these rows have one obvious picture, worth drawing though nobody asked for it.
pub fn suits_a_chart(rows: &RecordBatch) -> bool {
    if perfql_base::stacks::stack_columns(rows.schema_ref()).is_empty() {
        return chart::is_obvious(rows);
    }
    rows.num_rows() > 0 && Picture::of(rows, &Options::default()).is_ok()
}
