//! What is here: the symbols of a file, and this machine's CPUs and events.

mod cpus;
mod events;
mod symbols;

pub use cpus::Cpus;
pub use events::Events;
pub use symbols::Symbols;
