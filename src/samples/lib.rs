//! Samples as rows: from perf.data and other profilers' files here, and through the same decoder from `sampling`.

mod batch;
mod decoder;
mod detection;
mod event_names;
mod imported;
mod input;
mod location_table;
mod locations;
pub mod names;
mod overview;
mod pages;
pub mod quality;
mod scan;
mod schema;
mod stack;
pub mod summaries;
mod texts;

pub use decoder::Decoder;
pub use detection::{is_folder_recording, is_recording, retain_recordings};
pub use event_names::declared_events;
pub use event_names::{declaring_events, recorded_events};
pub use overview::{overview, overview_fields};
pub use quality::MixedEvents;
pub use scan::Scan;
pub use schema::{Filter, FrameDetail, Selection};
