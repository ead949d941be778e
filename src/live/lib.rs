//! Internal to perfql: `counting` and `sampling` of running programs, and what this machine has to measure with.

pub mod counting;
pub mod inventory;
mod left_out;
pub mod sampling;
pub mod subject;
