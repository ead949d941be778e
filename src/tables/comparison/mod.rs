//! `summary` and `compare`: statistics over the rows of measurements, wherever those came from.

mod compare;
mod functions;
mod observations;
mod pairing;
mod rows;
mod settings;
mod summary;

pub use compare::Compare;
pub use observations::{Event, columns_read, events_of, is_event_column};
pub use summary::summarize;
