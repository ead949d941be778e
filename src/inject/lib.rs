//! Putting generated x86-64 code into a running program.

#![cfg(target_arch = "x86_64")]

pub mod emitter;
mod endings;
mod host_program;
pub mod process;
pub mod rdpmc;
