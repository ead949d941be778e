//! Internal to perfql: a traced x86-64 process, and the code and counters that `benchmark` and `profile` put into it.

#![cfg(target_arch = "x86_64")]

pub mod clock;
pub mod counters;
pub mod emitter;
mod endings;
mod home;
mod host_program;
mod module;
mod process;
pub mod rdpmc;
pub mod relocate;
mod remote;
mod startup;

pub use home::Home;
pub use module::Module;
pub use process::Process;
pub use remote::{PAGE, Remote};
