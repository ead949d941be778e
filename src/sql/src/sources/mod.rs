//! The table functions: each one's declaration, and how its arguments become a request.

pub mod common;
pub mod inventory;
