//! Internal to perfql: code at rest. Targets and their inputs, `symbols`, `analyze` and `paths`.

pub mod analysis;
pub mod inputs;
pub mod symbols;
pub mod target;
