//! `summary` and `compare`: statistics over the rows of measurements, wherever those came from.

mod compact;
mod compare;
mod events;
mod functions;
mod observations;
mod pairing;
mod rows;
mod settings;
mod summary;

pub use compact::Needs;
pub use compare::Compare;
pub use events::{Event, events_of, is_event_column};
pub use observations::Observations;
pub use summary::summarize;
