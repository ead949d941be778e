//! The table functions: each one's declaration, and how its arguments become a request.

pub mod analysis;
pub mod benchmark;
pub mod common;
pub mod comparison;
pub mod inventory;
pub mod live;
pub mod profile;
pub mod recordings;
pub mod stacks;
