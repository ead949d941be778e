//! What is here: the symbols of a file, and this machine's CPUs, events and fitness for measuring.

mod cpus;
mod events;
mod noise;
mod preflight;
mod self_test;
mod symbols;

pub use cpus::Cpus;
pub use events::Events;
pub use preflight::Preflight;
pub use symbols::Symbols;
