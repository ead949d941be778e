//! What is here: this machine's CPUs, events and fitness for measuring.

mod cpus;
mod events;
mod known_loops;
mod names;
mod noise;
mod preflight;
mod self_test;

pub use cpus::Cpus;
pub use events::{Events, can_count_all};
pub use names::{event_column, event_names};
pub use preflight::Preflight;
pub use self_test::SelfTest;
