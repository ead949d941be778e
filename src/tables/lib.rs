//! Internal to perfql: files as tables. It lists them, saves and imports runs, and compares those.

pub mod comparison;
pub mod dataset;
pub mod export;
pub mod format;
pub mod store;
pub mod text;
