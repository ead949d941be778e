//! Internal to perfql: its workers, and queries that run across them.
//!
//! datafusion-distributed carries plans to the workers and rows back. This crate decides where a plan is cut, keeps a
//! worker within its folders, and makes each failure loud. docs/fleet.md describes it for users.

mod codec;
mod coordinator;
mod protocol;
mod secrets;
mod stage;
mod worker;

pub use coordinator::{ClusterOptions, attach};
pub use worker::{WorkerOptions, serve};

type Plan = std::sync::Arc<dyn datafusion::physical_plan::ExecutionPlan>;
