//! A table of one batch, which is made from the rows of another plan.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, TableType};
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{ExecutionPlan, execute_stream_partitioned};
use futures::future::{BoxFuture, try_join_all};
use futures::{FutureExt, StreamExt, TryStreamExt};
use perfql_base::{Error, Job};

use super::{OpenPartition, keep_order, projected, scan_of};
use crate::error::{external, lost_task};
use crate::host::Host;

/// For each partition: one is read while another is reduced.
const BATCHES_IN_FLIGHT: usize = 2;

type Derive = dyn Fn(Arc<dyn ExecutionPlan>, Arc<TaskContext>) -> BoxFuture<'static, Result<RecordBatch>> + Send + Sync;

pub struct DerivedTable {
    schema: SchemaRef,
    input: LogicalPlan,
    derive: Arc<Derive>,
}

impl DerivedTable {
    /// `derive` runs the input's plan itself, and so need not hold its rows.
    pub fn new<F: Future<Output = Result<RecordBatch>> + Send + 'static>(
        schema: SchemaRef,
        input: LogicalPlan,
        derive: impl Fn(Arc<dyn ExecutionPlan>, Arc<TaskContext>) -> F + Send + Sync + 'static,
    ) -> Self {
        Self { schema, input, derive: Arc::new(move |rows, context| derive(rows, context).boxed()) }
    }

    pub fn input(&self) -> &LogicalPlan {
        &self.input
    }

    /// `compute` gets all the input's rows at once, so project and aggregate them first.
    pub fn computed(
        function: &'static str,
        schema: SchemaRef,
        input: LogicalPlan,
        host: &Arc<Host>,
        compute: impl Fn(&RecordBatch, &Job) -> Result<RecordBatch, Error> + Send + Sync + 'static,
    ) -> Self {
        let keep_whole = |batch: &RecordBatch| Ok((batch.clone(), 0));
        Self::reduced(function, schema, input, host, keep_whole, move |batches, job| {
            compute(&concat_batches(&batches[0].schema(), &batches)?, job)
        })
    }

    /// `reduce` makes each batch of the input small as it comes, and gives the bytes to count against the memory limit.
    /// `compute` gets them all in order, after that of an empty batch.
    pub fn reduced<T: Send + 'static>(
        function: &'static str,
        schema: SchemaRef,
        input: LogicalPlan,
        host: &Arc<Host>,
        reduce: impl Fn(&RecordBatch) -> Result<(T, usize), Error> + Send + Sync + 'static,
        compute: impl Fn(Vec<T>, &Job) -> Result<RecordBatch, Error> + Send + Sync + 'static,
    ) -> Self {
        let failed = move |error: Error| external(error.within(function));
        let (host, reduce, compute) = (Arc::clone(host), Arc::new(reduce), Arc::new(compute));
        Self::new(schema, input, move |plan, context| {
            let (host, reduce, compute) = (Arc::clone(&host), Arc::clone(&reduce), Arc::clone(&compute));
            async move {
                let memory = Arc::new(MemoryConsumer::new(function).register(context.memory_pool()));
                let mut all = vec![reduce(&RecordBatch::new_empty(plan.schema())).map_err(failed)?.0];
                let read = |batches: SendableRecordBatchStream| {
                    let (reduce, memory) = (Arc::clone(&reduce), Arc::clone(&memory));
                    let reducing = batches.map_ok(move |batch| {
                        let (reduce, memory) = (Arc::clone(&reduce), Arc::clone(&memory));
                        begin(batch.num_rows(), move || {
                            let (reduced, bytes) = reduce(&batch).map_err(failed)?;
                            memory.try_grow(bytes).map(|()| reduced)
                        })
                    });
                    let task = SpawnedTask::spawn(reducing.try_buffered(BATCHES_IN_FLIGHT).try_collect::<Vec<T>>());
                    task.map(|joined| joined.map_err(lost_task)?)
                };
                let partitions = execute_stream_partitioned(plan, context)?.into_iter().map(read);
                all.extend(try_join_all(partitions).await?.into_iter().flatten());
                let computed = tokio::task::spawn_blocking(move || compute(all, &host.job())).await;
                computed.map_err(lost_task)?.map_err(failed)
            }
        })
    }
}

/// Starts the work on a batch: on another thread, if the batch is large enough to repay that.
fn begin<T: Send + 'static>(
    rows: usize,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> BoxFuture<'static, Result<T>> {
    const ROWS_WORTH_A_THREAD: usize = 4096;
    if rows < ROWS_WORTH_A_THREAD {
        return std::future::ready(work()).boxed();
    }
    SpawnedTask::spawn_blocking(work).map(|joined| joined.map_err(lost_task)?).boxed()
}

#[async_trait]
impl TableProvider for DerivedTable {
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
        // The order of the rows gives `compare` its baseline, and a picture its legend.
        let in_order = session.as_any().downcast_ref::<SessionState>().cloned().map(keep_order);
        let plan = in_order.as_ref().map_or(session, |state| state).create_physical_plan(&self.input).await?;
        let derive = Arc::clone(&self.derive);
        let open: OpenPartition = Box::new(move |context| {
            let (plan, derive) = (Arc::clone(&plan), Arc::clone(&derive));
            async move { derive(reset_plan_states(plan)?, context).await }.into_stream().boxed()
        });
        scan_of(projected(&self.schema, projection)?, vec![open], limit)
    }
}

impl fmt::Debug for DerivedTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DerivedTable")
    }
}
