//! `summary` and `compare`: statistics over the rows of measurements, wherever those came from.

mod compare;
mod observations;
mod summary;

pub use compare::Compare;
pub use observations::{columns_read, event_columns};
pub use summary::summarize;
