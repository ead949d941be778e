//! Internal to perfql: what every measurement shares. A typed request goes in, and columns and notices come out.

pub mod access;
pub mod columns;
pub mod command;
pub mod entry;
mod error;
pub mod event_set;
pub mod folders;
pub mod integers;
mod job;
pub mod pprof;
pub mod ratios;
pub mod repetition;
mod shell_syntax;
pub mod stacks;
pub mod texts;
pub mod units;
mod value;

pub use error::{Error, Result};
pub use job::{Job, Measurement, Observer, Output, lock};
pub use perfql_binary::{demangle, nearest_names};
pub use perfql_linux::cancel::Cancel;
pub use perfql_linux::files::expand_home;
pub use perfql_linux::heap::release_free_memory;
pub use value::Value;

/// Fails if a binary that is mapped has changed, and so what was read from it may be of another build.
pub fn check_mapped_files() -> Result<()> {
    perfql_linux::contents::check_mapped_files().map_err(|error| failure!("{error}"))
}
