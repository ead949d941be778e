//! Internal to perfql: statistics, top-down and stack functions as plain arithmetic.

pub mod difference;
pub mod moments;
pub mod precision;
pub mod robust;
pub mod stacks;
pub mod topdown;
pub mod verdict;
