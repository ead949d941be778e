//! `--workers`: the side that plans a query, and finishes it.

mod distribute;
mod link;
mod on_workers;
mod tasks;

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionContext;
use datafusion_distributed::{DistributedConfig, DistributedExt, RouteTasksEvent, RouteTasksEventResponse};
use distribute::Distribute;
use futures::future::try_join_all;
use link::Link;
use perfql_sql::cluster::{Cluster, FileScan};
use perfql_sql::{Host, error_message};
use perfql_tables::dataset::{Dataset, Question, Survey};
use tasks::{Resolver, Tasks};
use tokio::runtime::Handle;
use tonic::transport::Certificate;

use crate::Plan;
use crate::codec::{Codec, RemoteScan};
use crate::protocol::{self, SURVEY, SurveyReply, SurveyRequest};
use crate::secrets::{self, TokenOptions};

/// Of rows that have arrived from one worker and are not yet read.
const BUFFER_BYTES: usize = 4 << 20;

/// The workers to read files on. The token that they ask for is in the environment variable `PERFQL_TOKEN`.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct ClusterOptions {
    /// Reads recordings and saved runs on these workers, by paths relative to each one's root
    #[arg(long, global = true, value_name = "HOST:PORT,...", value_delimiter = ',')]
    pub workers: Vec<String>,

    /// Speaks TLS to the workers, and trusts the certificates that this one has signed
    #[arg(long, global = true, value_name = "FILE.pem")]
    pub tls_ca: Option<PathBuf>,

    #[command(flatten)]
    pub(crate) token: TokenOptions,
}

/// Makes a context read files on the workers, if there are any. It calls none of them yet.
pub fn attach(options: &ClusterOptions, context: &SessionContext, host: &Arc<Host>) -> Result<(), String> {
    if options.workers.is_empty() {
        return Ok(());
    }
    let token = options.token.header()?;
    let authority = options.tls_ca.as_deref().map(secrets::read).transpose()?.map(Certificate::from_pem);
    let network = network_thread().map_err(|error| format!("cannot start a thread: {error}"))?;
    let _inside = network.enter();
    let link = |name: &String| Link::new(name.trim(), token.clone(), authority.clone());
    let tasks = Tasks::new(options.workers.iter().map(link).collect::<Result<_, _>>()?, Arc::clone(host) as _);
    configure(context, &tasks).map_err(|error| error_message(&error))?;
    host.use_cluster(Arc::new(Workers { tasks, network: network.clone() }));
    Ok(())
}

/// Connections have a thread of their own, so that pings are answered while the query's threads are busy.
fn network_thread() -> std::io::Result<Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name("network".into()).spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

fn configure(context: &SessionContext, tasks: &Arc<Tasks>) -> Result<()> {
    let urls: Vec<_> = tasks.links().iter().map(|link| link.url.clone()).collect();
    let like_a_worker = crate::stage::session(SessionStateBuilder::new().with_default_features())?.task_ctx();
    let distribute = Arc::new(Distribute { workers: urls.len(), like_a_worker });
    let mut state =
        SessionStateBuilder::new_from_existing(context.state()).with_physical_optimizer_rule(distribute).build();
    let config = state.config_mut();
    config.set_distributed_option_extension(DistributedConfig::default());
    config.set_distributed_metrics_collection(false)?;
    config.set_distributed_worker_connection_buffer_budget_bytes(BUFFER_BYTES)?;
    config.set_distributed_user_codec(Codec::of_coordinator());
    config.set_distributed_channel_resolver(Resolver(Arc::clone(tasks)));
    config.set_distributed_route_tasks_handler(move |_: RouteTasksEvent| {
        Some(Ok(RouteTasksEventResponse::new(urls.clone())))
    });
    // Both share memory between nodes, which may end up on different machines.
    config.options_mut().set("datafusion.optimizer.enable_dynamic_filter_pushdown", "false")?;
    config.options_mut().optimizer.enable_physical_uncorrelated_scalar_subquery = false;
    *context.state_ref().write() = state;
    Ok(())
}

struct Workers {
    tasks: Arc<Tasks>,
    network: Handle,
}

async fn ask_each(links: &[Link], dataset: &Dataset, question: Question) -> Result<Vec<Survey>> {
    let request = SurveyRequest::new(dataset, question);
    let replies = try_join_all(links.iter().map(|link| link.call::<SurveyReply>(SURVEY, request.clone()))).await?;
    let checked = |(link, reply): (&Link, SurveyReply)| match reply.version == protocol::version() {
        true => reply.survey(),
        false => Err(link.failed(protocol::mismatch(&reply.version, &protocol::version()))),
    };
    links.iter().zip(replies).map(checked).collect()
}

/// The positions of two surveys that have a fingerprint in common, the later first.
fn overlap(surveys: &[Survey]) -> Option<(usize, usize)> {
    let mut holders = HashMap::new();
    surveys.iter().enumerate().find_map(|(position, survey)| {
        survey.fingerprints.iter().find_map(|print| Some((position, holders.insert(*print, position)?)))
    })
}

async fn survey_all(links: &[Link], dataset: &Dataset, question: Question) -> Result<Survey> {
    let surveys = ask_each(links, dataset, question).await?;
    if overlap(&surveys).is_some()
        && let Some((later, earlier)) = overlap(&ask_each(links, dataset, Question::Identities).await?)
    {
        return Err(links[later].failed(format!(
            "it serves some of the same files as {}, so they would count twice; list each worker once, and give each \
             a --root of its own",
            links[earlier].name
        )));
    }
    let mut merged = Survey::default();
    surveys.into_iter().for_each(|survey| merged.merge(survey));
    Ok(merged)
}

impl Cluster for Workers {
    fn survey(&self, dataset: &Dataset, question: Question) -> Result<Survey> {
        let (tasks, dataset) = (Arc::clone(&self.tasks), dataset.clone());
        let (sender, receiver) = mpsc::channel();
        self.network.spawn(async move { sender.send(survey_all(tasks.links(), &dataset, question).await).is_ok() });
        receiver.recv().map_err(|error| internal_datafusion_err!("{error}"))?
    }

    fn scan(&self, scan: FileScan, threads: usize) -> Result<Plan> {
        self.tasks.forget_notices();
        RemoteScan::plan(scan, threads)
    }
}

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.tasks.links().iter().map(|link| &link.name)).finish()
    }
}
