//! Samples as rows: from perf.data files here, and through the same decoder from `sampling`.

mod batch;
mod decoder;
mod input;
mod locations;
pub(crate) mod names;
mod overview;
mod pages;
pub(crate) mod quality;
mod scan;
mod schema;
pub mod summaries;
mod texts;

pub(crate) use decoder::Decoder;
pub use overview::Overview;
pub use perfql_perfdata::has_magic;
pub use scan::{Partition, Scan};
pub use schema::{Column, Filter, Selection};
