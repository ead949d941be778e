//! Samples as rows: from perf.data and other profilers' files here, and through the same decoder from `sampling`.

mod batch;
mod decoder;
mod detection;
mod event_names;
mod folding;
mod imported;
mod input;
mod lives;
mod location_table;
mod locations;
pub mod names;
mod overview;
mod pages;
pub mod quality;
mod returns;
mod scan;
mod schema;
mod stack;
pub mod summaries;
mod texts;
mod trace_fields;

pub use decoder::Decoder;
pub use detection::{is_folder_recording, is_recording, retain_recordings};
pub use event_names::{declared_events, declaring_events, recorded_events};
pub use input::recorded_fields;
pub use overview::{overview, overview_fields};
pub use perfql_perfdata::WALL_CLOCK;
pub use quality::MixedEvents;
pub use scan::Scan;
pub use schema::{FOLDED, Filter, FrameDetail, SUMMED_COLUMNS, Selection, UNFOLDABLE_COLUMNS};
pub use trace_fields::united_fields;
