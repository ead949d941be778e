//! Internal to perfql: `counting` and `sampling` of running programs, and what this machine has to measure with.

pub mod counting;
pub mod inventory;
pub mod sampling;
pub mod subject;
