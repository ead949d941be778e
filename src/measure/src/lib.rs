//! Internal to perfql: the measurements, each a typed request in, and columns and notices out.

pub mod analysis;
pub mod benchmark;
pub mod columns;
pub mod command;
pub mod comparison;
pub mod counting;
pub mod dataset;
mod error;
pub mod event_set;
mod inputs;
pub mod inventory;
mod job;
#[cfg(target_arch = "x86_64")]
pub mod profile;
pub mod samples;
pub mod sampling;
pub mod spreadsheet;
pub mod store;
pub mod subject;
pub mod target;
mod value;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use dataset::matching_files;
pub use error::{Error, Result};
pub use job::{Job, Measurement, Observer, Output, lock};
pub use perfql_binary::{demangle, nearest_names};
pub use perfql_linux::cancel::Cancel;
pub use perfql_linux::files::expand_home;
pub use perfql_linux::heap::release_free_memory;
pub use value::Value;
