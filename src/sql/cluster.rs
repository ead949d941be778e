//! What the `cluster` feature builds on: files may be on other machines, which then run a part of the plan.

use std::fmt::Debug;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::physical_plan::ExecutionPlan;
use perfql_tables::dataset::{Dataset, Question, Survey};

pub use crate::error::external;
pub use crate::provider::FileScan;
use crate::{session, sources};

/// The workers of a context.
pub trait Cluster: Debug + Send + Sync {
    /// The merged answers of all of them. It blocks, because binding a call cannot wait.
    fn survey(&self, dataset: &Dataset, question: Question) -> Result<Survey>;

    /// A plan over the files of all of them, to be read by this many threads here.
    fn scan(&self, scan: FileScan, threads: usize) -> Result<Arc<dyn ExecutionPlan>>;
}

/// Lets a worker find each function of a plan by its name, even those that a statement cannot name.
pub fn register_functions(state: &mut SessionState) -> Result<()> {
    session::register_functions(state)?;
    perfql_dialect::register_hidden_functions(state)?;
    sources::stacks::aggregates().into_iter().try_for_each(|aggregate| state.register_udaf(aggregate.into()).map(drop))
}
