//! Runs one statement to its end, or until a signal cancels it.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::{FutureExt, StreamExt, TryStreamExt};
use perfql_linux::files::{abandon_unfinished, remove_while_in_use};
use perfql_sql::assist::{self, Completions, Explained};
use perfql_sql::datafusion::common::DataFusionError;
use perfql_sql::datafusion::execution::runtime_env::RuntimeEnvBuilder;
use perfql_sql::datafusion::prelude::{SessionConfig, SessionContext};
use perfql_sql::{Host, Parameters, Units, error_message};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use super::last_result::{self, LastResult};
use super::messages::{self, Terminal};
use super::{STACK_SIZE, Settings};

const PROGRESS_AFTER: Duration = Duration::from_millis(400);
const PROGRESS_EVERY: Duration = Duration::from_millis(200);

/// Takes the result of a statement, if it has one.
pub trait Sink {
    fn begin(&mut self, schema: &SchemaRef, units: &Units) -> Result<(), Outcome>;
    fn rows(&mut self, batch: &RecordBatch) -> Result<(), Outcome>;
}

/// Why a statement did not reach its end.
pub enum Outcome {
    /// `place` is in the statement's text.
    Failed {
        message: String,
        place: Option<Range<usize>>,
    },
    Cancelled,
    /// As after `| head`.
    OutputClosed,
}

impl Outcome {
    pub fn failed(message: String) -> Self {
        Self::Failed { message, place: None }
    }
}

impl From<Explained> for Outcome {
    fn from(Explained { message, place }: Explained) -> Self {
        Self::Failed { message, place }
    }
}

impl From<io::Error> for Outcome {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::OutputClosed,
            _ => Self::failed(format!("cannot write the result: {error}")),
        }
    }
}

pub struct Engine {
    pub context: SessionContext,
    last_result: RefCell<Option<LastResult>>,
    host: Arc<Host>,
    interrupts: Arc<Interrupts>,
    /// `None` only while it is dropped.
    runtime: Option<Runtime>,
}

#[derive(Default)]
struct Interrupts {
    running: AtomicBool,
    /// Ctrl-C came, even if between two statements.
    came: AtomicBool,
    cancel: Notify,
}

impl Engine {
    pub fn new(settings: &Settings) -> Result<Self, String> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime =
            builder.enable_all().thread_stack_size(STACK_SIZE / 8).build().map_err(|error| error.to_string())?;
        let mut environment = RuntimeEnvBuilder::new();
        if let Some(limit) = settings.memory_limit {
            environment = environment.with_memory_limit(limit, 1.0);
        }
        let environment = environment.build_arc().map_err(|error| error_message(&error))?;
        let mut config = SessionConfig::new().with_information_schema(true);
        // Partitions starve one another of memory, and then fail where one alone would spill.
        if settings.memory_limit.is_some() {
            config = config.with_target_partitions(1);
        }
        // A file may be rewritten between two statements.
        config.options_mut().execution.collect_statistics = false;
        config.options_mut().sql_parser.collect_spans = true;
        let context = SessionContext::new_with_config_rt(config, environment);
        let host = Host::new(Arc::new(Terminal), settings.may_run);
        perfql_sql::register(&context, Arc::clone(&host)).map_err(|error| error_message(&error))?;
        crate::fleet::attach(&settings.fleet, &context, &host)?;

        let interrupts = Arc::new(Interrupts::default());
        let _inside = runtime.enter();
        for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
            let mut signals = signal(kind).map_err(|error| format!("cannot handle signals: {error}"))?;
            let (interrupts, host, context) = (Arc::clone(&interrupts), Arc::clone(&host), context.clone());
            let survives = settings.interactive && kind == SignalKind::interrupt();
            runtime.spawn(async move {
                while signals.recv().await.is_some() {
                    interrupts.came.store(true, Ordering::SeqCst);
                    // The first Ctrl-C cancels. A second one ends a batch that did not heed it.
                    if kind == SignalKind::interrupt() && interrupts.running.swap(survives, Ordering::SeqCst) {
                        interrupts.cancel.notify_waiters();
                    } else if !survives {
                        abandon_unfinished();
                        host.end_statement();
                        remove_spills(&context);
                        std::process::exit(128 + kind.as_raw_value());
                    }
                }
            });
        }
        Ok(Self { context, last_result: RefCell::default(), host, interrupts, runtime: Some(runtime) })
    }

    pub fn run(&self, statement: &str, parameters: &Parameters, sinks: &mut [&mut dyn Sink]) -> Result<(), Outcome> {
        let shows_progress = messages::begin_statement();
        let ticker = self.runtime.as_ref().filter(|_| shows_progress).map(|runtime| runtime.spawn(show_progress()));
        let outcome =
            self.with_last_result(statement, || self.until_cancelled(self.execute(statement, parameters, sinks)));
        ticker.iter().for_each(|ticker| ticker.abort());
        messages::end_progress();
        outcome
    }

    pub fn forget_interrupts(&self) {
        self.interrupts.came.store(false, Ordering::SeqCst);
    }

    /// It is cancelled by any Ctrl-C that has not been forgotten.
    pub fn pause(&self, time: Duration) -> Result<(), Outcome> {
        if self.interrupts.came.load(Ordering::SeqCst) {
            return Err(Outcome::Cancelled);
        }
        self.until_cancelled(async { tokio::time::sleep(time).map(Ok).await })
    }

    pub fn complete(&self, text: &str, cursor: usize, parameters: &Parameters) -> Completions {
        let work = assist::complete(&self.context, text, cursor, parameters).map(Ok);
        messages::hold_notices(true);
        let found = self.with_last_result("", || self.until_cancelled(work));
        messages::hold_notices(false);
        found.unwrap_or_default()
    }

    pub fn remember(&self, result: LastResult) {
        self.last_result.replace(Some(result));
    }

    pub fn last_result(&self) -> Option<LastResult> {
        self.last_result.borrow().clone()
    }

    fn with_last_result<T>(&self, statement: &str, work: impl FnOnce() -> T) -> T {
        let lent = self.last_result().filter(|result| result.lend_to(&self.context, statement));
        lent.iter().for_each(|result| self.host.set_units(last_result::NAME, result.units.clone()));
        let done = work();
        if lent.is_some() {
            let _ = self.context.deregister_table(last_result::NAME);
        }
        done
    }

    /// When it returns, the work's children and files are gone.
    fn until_cancelled<T>(&self, work: impl Future<Output = Result<T, Outcome>>) -> Result<T, Outcome> {
        let Some(runtime) = &self.runtime else { return Err(Outcome::Cancelled) };
        let cancelled = self.interrupts.cancel.notified();
        self.interrupts.running.store(true, Ordering::SeqCst);
        let outcome = runtime.block_on(async {
            tokio::select! {
                biased;
                () = cancelled => Err(Outcome::Cancelled),
                result = AssertUnwindSafe(work).catch_unwind() => {
                    result.unwrap_or_else(|_| Err(Outcome::failed("an internal error; please report it".into())))
                }
            }
        });
        self.host.end_statement();
        self.interrupts.running.store(false, Ordering::SeqCst);
        outcome
    }

    async fn execute(&self, text: &str, parameters: &Parameters, sinks: &mut [&mut dyn Sink]) -> Result<(), Outcome> {
        let start = async {
            let planned = perfql_sql::plan(&self.context, text, parameters).await?;
            // The logical names: a physical plan may tell columns of one name apart by a suffix.
            let schema = planned.has_result.then(|| Arc::clone(planned.frame.schema().inner()));
            Ok((schema, planned.units.clone(), planned.execute().await?))
        };
        let (schema, units, batches) = match start.await {
            Ok(started) => started,
            Err(error) => return Err(self.explain(&error, text, parameters).await),
        };
        let mut batches = batches.map_err(|error| Outcome::from(assist::explain_failure(&error, text)));
        let Some(schema) = schema else { return batches.try_for_each(async |_| Ok(())).await };
        sinks.iter_mut().try_for_each(|sink| sink.begin(&schema, &units))?;
        while let Some(batch) = batches.next().await {
            let batch = batch?;
            sinks.iter_mut().try_for_each(|sink| sink.rows(&batch))?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn explain(&self, error: &DataFusionError, statement: &str, parameters: &Parameters) -> Outcome {
        let Explained { message, place } = assist::explain(error, statement, &self.context, parameters).await;
        let was_too_large = self.last_result().is_some_and(|result| result.batches.is_none());
        let is_about_it = place.clone().is_some_and(|place| statement[place] == *last_result::NAME);
        Outcome::Failed {
            message: if was_too_large && is_about_it { LastResult::TOO_LARGE.into() } else { message },
            place,
        }
    }
}

fn remove_spills(context: &SessionContext) {
    context.runtime_env().disk_manager.temp_dir_paths().iter().for_each(|folder| remove_while_in_use(folder));
}

async fn show_progress() {
    let started = Instant::now();
    tokio::time::sleep(PROGRESS_AFTER).await;
    loop {
        messages::show_progress(started.elapsed());
        tokio::time::sleep(PROGRESS_EVERY).await;
    }
}

impl Drop for Engine {
    /// A cancelled query may still be computing, and nobody needs its result.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
        abandon_unfinished();
        remove_spills(&self.context);
    }
}
