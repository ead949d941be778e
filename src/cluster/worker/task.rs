//! One stage of one query, on a worker.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::common::{Result, exec_datafusion_err, plan_err};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion_distributed::{
    DistributedExt, WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse, WorkerQueryContext, WorkerSessionBuilder,
};
use futures::{StreamExt, TryStreamExt};
use perfql_base::access::Access;
use perfql_base::{Cancel, Job, Observer, lock};
use perfql_samples::MixedEvents;
use perfql_sql::cluster::FileScan;

use crate::codec::Codec;
use crate::protocol::{Report, TASK_HEADER};
use crate::{Plan, stage};

#[derive(Debug, Default)]
struct Task {
    report: Mutex<Report>,
    mixed_events: MixedEvents,
}

impl Observer for Task {
    fn notice(&self, message: &str) {
        // The coordinator says this, once it knows the events of all workers.
        if self.mixed_events.notice().as_deref() != Some(message) {
            lock(&self.report).notices.push(message.into());
        }
    }

    fn progress(&self, _: &str, _: u64, _: u64) {}
}

#[derive(Clone)]
pub struct RunningTasks {
    access: Access,
    /// The engine keeps each alive, through its plan, until the coordinator ends the query or is gone.
    running: Arc<Mutex<HashMap<String, Weak<Task>>>>,
}

impl RunningTasks {
    pub fn new(access: Access) -> Self {
        Self { access, running: Arc::default() }
    }

    pub fn report(&self, name: &str) -> Report {
        let Some(task) = lock(&self.running).get(name).and_then(Weak::upgrade) else { return Report::default() };
        let report = &mut lock(&task.report);
        Report {
            notices: std::mem::take(&mut report.notices),
            mixed_events: task.mixed_events.names(),
            rows: report.rows,
        }
    }
}

#[async_trait]
impl WorkerSessionBuilder for RunningTasks {
    async fn build_session_state(&self, query: WorkerQueryContext) -> Result<SessionState> {
        let task = Arc::new(Task::default());
        let name = query.headers.get(TASK_HEADER).and_then(|name| name.to_str().ok()).unwrap_or_default();
        lock(&self.running).retain(|_, task| task.strong_count() > 0);
        lock(&self.running).insert(name.into(), Arc::downgrade(&task));

        let job = Job { cancel: Cancel::default(), observer: Some(Arc::clone(&task) as _) };
        let (threads, mixed_events) = (std::thread::available_parallelism()?.get(), task.mixed_events.clone());
        let plan = Box::new(move |scan: FileScan| scan.plan(threads, job.clone(), mixed_events.clone()));
        let admit =
            move |event: WorkerPlanRewriteEvent| admitted(event.plan, &task).map(WorkerPlanRewriteEventResponse::new);
        let builder = query.builder.with_distributed_user_codec(Codec { access: self.access.clone(), plan });
        stage::session(builder.with_distributed_worker_plan_rewrite_handler(admit))
    }
}

/// A plan can say anything that DataFusion can do, whoever sent it.
fn admitted(plan: Plan, task: &Arc<Task>) -> Result<Plan> {
    if let Some(node) = stage::forbidden_node(&plan)? {
        return plan_err!("a worker only reads its recordings and saved runs, and does not run {node}");
    }
    if plan.output_partitioning().partition_count() != 1 {
        return plan_err!("a worker's plan must give one partition");
    }
    let schema = plan.schema();
    let counted = Arc::new(Counted { schema: Arc::clone(&schema), plan, task: Arc::clone(task) });
    Ok(Arc::new(StreamingTableExec::try_new(schema, vec![counted], None, [], false, None)?))
}

/// Notes how many rows a plan gave, once it has ended.
#[derive(Debug)]
struct Counted {
    schema: SchemaRef,
    plan: Plan,
    task: Arc<Task>,
}

impl PartitionStream for Counted {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (plan, task, mut rows) = (Arc::clone(&self.plan), Arc::clone(&self.task), 0);
        let batches = futures::stream::once(async move { plan.execute(0, context) }).try_flatten().boxed();
        // The engine takes a panic for the end of the rows.
        let panicked = |_| Err(exec_datafusion_err!("an internal error; please report it"));
        let mut batches = AssertUnwindSafe(batches).catch_unwind().map(move |batch| batch.unwrap_or_else(panicked));
        let counted = futures::stream::poll_fn(move |context| {
            let next = std::task::ready!(batches.poll_next_unpin(context));
            match &next {
                Some(batch) => rows += batch.as_ref().map_or(0, |batch| batch.num_rows() as u64),
                None => lock(&task.report).rows = Some(rows),
            }
            Poll::Ready(next)
        });
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), counted))
    }
}

#[cfg(test)]
mod tests {
    use datafusion::execution::object_store::ObjectStoreUrl;
    use datafusion::prelude::{CsvReadOptions, SessionContext};
    use datafusion_distributed::NetworkCoalesceExec;

    use super::*;

    /// No coordinator sends these, so only this test reaches the guard.
    #[tokio::test]
    async fn a_plan_may_not_touch_files_or_other_machines() -> Result<()> {
        let context = SessionContext::new();
        let plan = async |sql: &str| context.sql(sql).await?.create_physical_plan().await;
        let reads = context.read_csv("Cargo.toml", CsvReadOptions::new().file_extension("").delimiter(0));
        let reads = reads.await?.create_physical_plan().await?;
        let writes = plan("COPY (SELECT 1) TO 'never.csv'").await?;
        let calls: Plan = Arc::new(NetworkCoalesceExec::try_new(plan("SELECT 1").await?, 2, 1)?);
        for (plan, node) in [(reads, "DataSourceExec"), (writes, "DataSinkExec"), (calls, "NetworkCoalesceExec")] {
            let refusal = admitted(stage::gathered(plan, None), &Arc::default()).unwrap_err().to_string();
            assert!(refusal.contains(&format!("does not run {node}")), "{refusal}");
        }
        assert!(crate::worker::environment(None)?.object_store(ObjectStoreUrl::local_filesystem()).is_err());
        Ok(())
    }
}
