//! A table that is computed from all the rows of other plans.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, TableType};
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{ExecutionPlan, collect_partitioned};
use futures::{FutureExt, StreamExt};
use perfql_measure::{Error, Job};

use super::{OpenPartition, projected, scan_of};
use crate::error::external;
use crate::host::Host;

/// Takes one batch for each input.
type Compute = dyn Fn(&[RecordBatch], &Job) -> Result<RecordBatch, Error> + Send + Sync;

#[derive(Clone)]
pub struct ComputedTable {
    pub function: &'static str,
    pub schema: SchemaRef,
    /// They are held in memory, so project and aggregate them first.
    pub inputs: Vec<LogicalPlan>,
    pub compute: Arc<Compute>,
    pub host: Arc<Host>,
}

#[async_trait]
impl TableProvider for ComputedTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        // Dealing batches out to threads would lose their order, and the first name in it is `compare`'s baseline.
        let mut in_order = session.as_any().downcast_ref::<SessionState>().cloned();
        in_order
            .iter_mut()
            .for_each(|state| state.config_mut().options_mut().optimizer.enable_round_robin_repartition = false);
        let session = in_order.as_ref().map_or(session, |state| state);
        let mut plans = Vec::new();
        for input in &self.inputs {
            plans.push(session.create_physical_plan(input).await?);
        }
        let table = self.clone();
        let open: OpenPartition = Box::new(move |context| {
            let (plans, Self { function, compute, host, .. }) = (plans.clone(), table.clone());
            let rows = async move {
                let mut inputs = Vec::new();
                for plan in plans {
                    let batches =
                        collect_partitioned(reset_plan_states(Arc::clone(&plan))?, Arc::clone(&context)).await?;
                    inputs.push(concat_batches(&plan.schema(), batches.iter().flatten())?);
                }
                let computed = tokio::task::spawn_blocking(move || compute(&inputs, &host.job())).await;
                let computed = computed.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?;
                computed.map_err(|error| external(error.within(function)))
            };
            rows.into_stream().boxed()
        });
        scan_of(projected(&self.schema, projection)?, vec![open], limit)
    }
}

impl fmt::Debug for ComputedTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.function)
    }
}
