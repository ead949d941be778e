//! The integration tests. Most drive the built `perfql` binary, as a user does.

#[cfg(target_arch = "x86_64")]
mod analyze;
mod command_line;
mod docs;
mod embedding;
#[cfg(target_arch = "x86_64")]
mod paths;
mod sql_files;
mod support;
