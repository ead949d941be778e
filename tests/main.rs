//! The integration tests. Most drive the built `perfql` binary, as a user does.

mod command_line;
mod docs;
mod embedding;
mod sql_files;
mod support;
