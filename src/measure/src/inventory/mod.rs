//! What is here: the symbols of a file, and this machine's CPUs, events and fitness for measuring.

mod cpus;
mod events;
mod names;
mod noise;
mod preflight;
mod self_test;
mod symbols;

pub use cpus::Cpus;
pub use events::{Events, can_count_all};
pub use names::{event_column, event_names, target_names};
pub use preflight::Preflight;
pub use symbols::Symbols;
