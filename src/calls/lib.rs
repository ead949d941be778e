//! Internal to perfql: the calls of a running program, from probes that are patched into its memory.
//!
//! `profile` records every call of many functions. `stopwatch` times the outermost calls of one, for `benchmark`.
//! In both, one thread traces the program (`supervisor`) and another reads what its probes write (`drain`), so a slow
//! reader never holds up a signal or a new thread.

#![cfg(target_arch = "x86_64")]

mod channels;
mod drain;
mod patching;
mod profile;
mod ring;
pub mod stopwatch;
mod supervisor;

pub use profile::Profile;
