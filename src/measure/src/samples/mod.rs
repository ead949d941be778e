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
pub use event_names::declared_events;
pub(crate) use event_names::{declaring_events, recorded_events};
pub(crate) use input::{is_folder_recording, retain_recordings};
pub(crate) use overview::{overview, overview_fields};
pub use quality::MixedEvents;
pub(crate) use scan::Scan;
pub use schema::Filter;
pub(crate) use schema::Selection;
