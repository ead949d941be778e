//! The scalar and aggregate functions: each one's declaration, and its adapter to DataFusion.

pub mod aggregate;
pub mod assert;
pub mod command;
pub mod counters;
pub mod stacks;
pub mod statistics;
pub mod summary;
pub mod text;

pub use perfql_dialect::scalar;
