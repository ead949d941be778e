//! Runs one statement to its end, or until a signal cancels it.

use std::io::{self, BufWriter, Write};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::{FutureExt, StreamExt, TryStreamExt};
use perfql_sql::datafusion::common::DataFusionError;
use perfql_sql::datafusion::execution::runtime_env::RuntimeEnvBuilder;
use perfql_sql::datafusion::prelude::{SessionConfig, SessionContext};
use perfql_sql::{Host, error_message};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use super::messages::{self, Terminal};
use super::{STACK_SIZE, Settings};

pub enum Outcome {
    Done,
    Failed(String),
    Cancelled,
    /// As after `| head`.
    OutputClosed,
}

impl From<DataFusionError> for Outcome {
    fn from(error: DataFusionError) -> Self {
        Self::Failed(error_message(&error))
    }
}

impl From<io::Error> for Outcome {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::OutputClosed,
            _ => Self::Failed(format!("cannot write the result: {error}")),
        }
    }
}

pub struct Engine {
    context: SessionContext,
    host: Arc<Host>,
    interrupts: Arc<Interrupts>,
    /// `None` only while it is dropped.
    runtime: Option<Runtime>,
}

#[derive(Default)]
struct Interrupts {
    running: AtomicBool,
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
        // A file may be rewritten between two statements.
        config.options_mut().execution.collect_statistics = false;
        let context = SessionContext::new_with_config_rt(config, environment);
        let host = Host::new(Arc::new(Terminal), settings.may_run);
        perfql_sql::register(&context, Arc::clone(&host)).map_err(|error| error_message(&error))?;

        let interrupts = Arc::new(Interrupts::default());
        let _inside = runtime.enter();
        for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
            let mut signals = signal(kind).map_err(|error| format!("cannot handle signals: {error}"))?;
            let (interrupts, host) = (Arc::clone(&interrupts), Arc::clone(&host));
            let survives = settings.interactive && kind == SignalKind::interrupt();
            runtime.spawn(async move {
                while signals.recv().await.is_some() {
                    // The first Ctrl-C cancels. A second one ends a batch that did not heed it.
                    if kind == SignalKind::interrupt() && interrupts.running.swap(survives, Ordering::SeqCst) {
                        interrupts.cancel.notify_waiters();
                    } else if !survives {
                        host.end_statement();
                        std::process::exit(128 + kind.as_raw_value());
                    }
                }
            });
        }
        Ok(Self { context, host, interrupts, runtime: Some(runtime) })
    }

    pub fn run(&self, statement: &str, settings: &Settings) -> Outcome {
        let Some(runtime) = &self.runtime else { return Outcome::Cancelled };
        let cancelled = self.interrupts.cancel.notified();
        self.interrupts.running.store(true, Ordering::SeqCst);
        let outcome = runtime.block_on(async {
            tokio::select! {
                biased;
                () = cancelled => Outcome::Cancelled,
                result = AssertUnwindSafe(self.execute(statement, settings)).catch_unwind() => match result {
                    Ok(result) => result.err().unwrap_or(Outcome::Done),
                    Err(_) => Outcome::Failed("an internal error; please report it".into()),
                },
            }
        });
        self.host.end_statement();
        self.interrupts.running.store(false, Ordering::SeqCst);
        messages::clear_progress();
        outcome
    }

    async fn execute(&self, statement: &str, settings: &Settings) -> Result<(), Outcome> {
        let planned = perfql_sql::plan(&self.context, statement, &settings.parameters).await?;
        if !planned.has_result {
            return Ok(planned.execute().await?.try_for_each(async |_| Ok(())).await?);
        }
        // The logical names: a physical plan may tell columns of one name apart by a suffix.
        let schema = Arc::clone(planned.frame.schema().inner());
        let mut batches = planned.execute().await?;
        let mut writer = settings.format.writer(&schema).map_err(Outcome::Failed)?;
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout());
        while let Some(batch) = batches.next().await {
            let batch = batch?;
            messages::clear_progress();
            writer.write(&batch, &mut out)?;
            out.flush()?;
            tokio::task::yield_now().await;
        }
        messages::clear_progress();
        writer.finish(&mut out)?;
        Ok(out.flush()?)
    }
}

impl Drop for Engine {
    /// A cancelled query may still be computing, and nobody needs its result.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
