//! The scalar and aggregate functions: each one's declaration, and its adapter to DataFusion.

pub mod assert;
pub mod counters;
pub mod scalar;
pub mod stacks;
pub mod text;
