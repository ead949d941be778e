//! Samples as rows: from perf.data files here, and through the same decoder from `sampling`.

mod batch;
mod decoder;
mod event_names;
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
pub(crate) use event_names::declaring_events;
pub use event_names::{declared_events, recorded_events};
pub use overview::Overview;
pub use perfql_perfdata::has_magic;
pub use scan::{Partition, Scan};
pub use schema::{Column, Filter, Selection};
