//! The engine's calls to a worker, with the worker's notices passed on and its rows accounted for.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion_distributed::grpc::create_worker_client;
use datafusion_distributed::{
    ChannelResolver, CoordinatorToWorkerMsg, ExecuteTaskRequest, GetWorkerInfoRequest, GetWorkerInfoResponse,
    SetPlanRequest, TaskKey, WorkerChannel, WorkerToCoordinatorMsg,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http::HeaderMap;
use perfql_base::lock;
use perfql_samples::MixedEvents;
use perfql_sql::Observer;
use url::Url;
use uuid::Uuid;

use super::link::Link;
use crate::protocol::{REPORT, Report, TASK_HEADER};

pub struct Tasks {
    links: Vec<Link>,
    observer: Arc<dyn Observer>,
    heard: Mutex<Heard>,
}

#[derive(Default)]
struct Heard {
    /// A thousand workers may lack the same binary. The first to say so is named.
    notices: HashSet<String>,
    /// For each stage, with how many workers have finished it.
    mixed_events: HashMap<Uuid, (MixedEvents, usize)>,
}

impl Tasks {
    pub fn new(links: Vec<Link>, observer: Arc<dyn Observer>) -> Arc<Self> {
        Arc::new(Self { links, observer, heard: Mutex::default() })
    }

    pub fn links(&self) -> &[Link] {
        &self.links
    }

    /// For a new statement.
    pub fn forget_notices(&self) {
        *lock(&self.heard) = Heard::default();
    }
}

pub struct Resolver(pub Arc<Tasks>);

#[async_trait]
impl ChannelResolver for Resolver {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        let link = self.0.links.iter().find(|link| link.url == *url);
        let link = link.ok_or_else(|| internal_datafusion_err!("{url} is not among the workers"))?;
        Ok(Box::new(Client { link: link.clone(), tasks: Arc::clone(&self.0) }))
    }
}

#[derive(Clone)]
struct Client {
    link: Link,
    tasks: Arc<Tasks>,
}

impl Client {
    fn engine(&self) -> Box<dyn WorkerChannel> {
        create_worker_client(self.link.channel.clone())
    }

    fn named<T: 'static>(&self, items: BoxStream<'static, Result<T>>) -> BoxStream<'static, Result<T>> {
        let link = self.link.clone();
        items.map_err(move |error| link.named(error)).boxed()
    }

    async fn hear(&self, task: TaskKey) -> Result<Report> {
        let report: Report = self.link.call(REPORT, task.query_id.to_string()).await?;
        for notice in report.notices.iter().filter(|notice| lock(&self.tasks.heard).notices.insert((*notice).clone())) {
            self.tasks.observer.notice(&format!("worker {}: {notice}", self.link.name));
        }
        Ok(report)
    }

    /// A stream that ends early must not pass for a whole one.
    async fn finish(&self, task: TaskKey, received: u64) -> Result<()> {
        let report = self.hear(task).await?;
        if report.rows != Some(received) {
            return Err(self.link.failed("its rows stopped before the last; see what it printed"));
        }
        let heard = &mut lock(&self.tasks.heard);
        let (events, finished) = heard.mixed_events.entry(task.query_id).or_default();
        events.add(report.mixed_events);
        *finished += 1;
        if let Some(notice) = events.notice().filter(|_| *finished == self.tasks.links.len()) {
            self.tasks.observer.notice(&notice);
        }
        Ok(())
    }

    fn accounted(
        &self,
        task: TaskKey,
        batches: BoxStream<'static, Result<RecordBatch>>,
    ) -> BoxStream<'static, Result<RecordBatch>> {
        let next = move |(client, mut batches, received): (Self, BoxStream<'static, Result<RecordBatch>>, u64)| async move {
            let Some(batch) = batches.try_next().await? else {
                return client.finish(task, received).await.map(|()| None);
            };
            // After a LIMIT, nobody may read to the end.
            if received == 0 {
                client.hear(task).await?;
            }
            let received = received + batch.num_rows() as u64;
            Ok(Some((batch, (client, batches, received))))
        };
        futures::stream::try_unfold((self.clone(), self.named(batches), 0), next).boxed()
    }
}

#[async_trait]
impl WorkerChannel for Client {
    async fn coordinator_channel(
        &mut self,
        mut headers: HeaderMap,
        request: SetPlanRequest,
        messages: BoxStream<'static, CoordinatorToWorkerMsg>,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<WorkerToCoordinatorMsg>>> {
        let task = request.task_key.query_id.to_string().parse();
        headers.insert(TASK_HEADER, task.map_err(|error| internal_datafusion_err!("{error}"))?);
        let replies = self.engine().coordinator_channel(headers, request, messages, metrics, context).await;
        Ok(self.named(replies.map_err(|error| self.link.named(error))?))
    }

    async fn execute_task(
        &mut self,
        headers: HeaderMap,
        request: ExecuteTaskRequest,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<BoxStream<'static, Result<RecordBatch>>>> {
        let task = request.task_key;
        let partitions = self.engine().execute_task(headers, request, metrics, context).await;
        let partitions = partitions.map_err(|error| self.link.named(error))?;
        Ok(partitions.into_iter().map(|batches| self.accounted(task, batches)).collect())
    }

    async fn get_worker_info(&mut self, request: GetWorkerInfoRequest) -> Result<GetWorkerInfoResponse> {
        self.engine().get_worker_info(request).await
    }
}
