//! The engine of the command line: it runs statements one at a time, and cleans up after each.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::{FutureExt, StreamExt};
use perfql_linux::files::{abandon_unfinished, remove_while_in_use};
use perfql_sql::datafusion::execution::SendableRecordBatchStream;
use perfql_sql::datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use perfql_sql::datafusion::prelude::{SessionConfig, SessionContext};
use perfql_sql::{Host, assist};
use tokio::sync::watch;

use crate::{Completions, Error, ErrorKind, EventTotals, Options, Parameters, Units};

/// Tables, views and settings, and the statements that use them. It must be used within a Tokio runtime.
pub struct Session {
    context: SessionContext,
    handle: Handle,
}

/// Stops a session's work from another task or thread.
#[derive(Clone)]
pub struct Handle {
    host: Arc<Host>,
    environment: Arc<RuntimeEnv>,
    cancellations: watch::Sender<()>,
}

/// The rows of a query. They are measured as they are read.
///
/// Dropping it stops the query, and waits until the programs that it started have ended.
pub struct Rows<'a> {
    schema: SchemaRef,
    units: Units,
    totals: EventTotals,
    /// `None` after the last batch or an error.
    batches: Option<SendableRecordBatchStream>,
    text: String,
    // Fields are dropped in order, and this waits for what `batches` has stopped.
    statement: Statement<'a>,
}

impl Session {
    /// The stack that a thread needs to plan the most deeply nested statements that perfql accepts.
    ///
    /// Ordinary statements need no more than any thread has. An eighth of this is enough for the runtime's other threads.
    pub const STACK_SIZE: usize = 256 << 20;

    /// A session with no tables.
    pub fn new(mut options: Options) -> Result<Self, Error> {
        // A folder may gain files between two statements.
        let mut environment = RuntimeEnvBuilder::new().with_object_list_cache_limit(0);
        let mut config = SessionConfig::new();
        if let Some(limit) = options.memory_limit {
            environment = environment.with_memory_limit(limit, 1.0);
            // Partitions starve one another of memory, and then fail where one alone would spill.
            config = config.with_target_partitions(1);
        }
        let environment = environment.build_arc().map_err(|error| Error::from_engine(&error))?;
        config.options_mut().catalog.information_schema = true;
        // A file may be rewritten between two statements.
        config.options_mut().execution.collect_statistics = false;
        config.options_mut().sql_parser.collect_spans = true;
        let context = SessionContext::new_with_config_rt(config, Arc::clone(&environment));
        let host = options.take_host();
        perfql_sql::register(&context, Arc::clone(&host)).map_err(|error| Error::from_engine(&error))?;
        crate::cluster::attach(&options.cluster, &context, &host).map_err(|why| Error::new(ErrorKind::Invalid, why))?;
        Ok(Self { context, handle: Handle { host, environment, cancellations: watch::Sender::new(()) } })
    }

    /// The DataFusion context, in which to register your own tables and functions.
    pub fn context(&self) -> &SessionContext {
        &self.context
    }

    /// A handle with which to cancel this session's statements.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Gives a table that you registered the units of the [`Rows`] that it was made from, for `summary` and charts.
    pub fn set_units(&self, table: &str, units: Units) {
        self.handle.host.set_units(table, units);
    }

    /// Runs one statement, with a value for each `$name` in it.
    ///
    /// A query gives its rows. Any other statement, such as `CREATE` or `COPY`, is done when this returns `None`.
    pub async fn run(&mut self, text: &str, parameters: &Parameters) -> Result<Option<Rows<'_>>, Error> {
        let mut statement = Statement::begin(&self.handle);
        let context = &self.context;
        let start = async {
            let planned = perfql_sql::plan(context, text, parameters).await?;
            // The logical names: a physical plan may tell columns of one name apart by a suffix.
            let schema = Arc::clone(planned.frame.schema().inner());
            Ok((planned.has_result, schema, planned.units.clone(), planned.totals.clone(), planned.execute().await?))
        };
        let (has_result, schema, units, totals, batches) = match statement.until_cancelled(start).await? {
            Ok(started) => started,
            Err(error) => {
                let explained = statement.until_cancelled(assist::explain(&error, text, context, parameters)).await?;
                return Err(Error::explained(&error, explained));
            }
        };
        let mut rows = Rows { schema, units, totals, batches: Some(batches), text: text.into(), statement };
        if has_result {
            return Ok(Some(rows));
        }
        while rows.next_batch().await?.is_some() {}
        Ok(None)
    }

    /// What could be typed at the byte `cursor` of an unfinished statement. It launches nothing.
    pub async fn complete(&mut self, text: &str, cursor: usize, parameters: &Parameters) -> Result<Completions, Error> {
        if !text.is_char_boundary(cursor) {
            return Err(Error::new(ErrorKind::Invalid, "the cursor is not between two characters of the text"));
        }
        Statement::begin(&self.handle).until_cancelled(assist::complete(&self.context, text, cursor, parameters)).await
    }
}

impl Rows<'_> {
    /// The columns' names and types. Two columns may have one name.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The units of those columns that have one, by name.
    pub fn units(&self) -> &Units {
        &self.units
    }

    /// What the costs of `functions` and `call_tree` are shares of.
    pub fn event_totals(&self) -> &EventTotals {
        &self.totals
    }

    /// The next rows, or `None` after the last. An error ends the query.
    pub async fn next_batch(&mut self) -> Result<Option<RecordBatch>, Error> {
        let Some(batches) = &mut self.batches else { return Ok(None) };
        let next = self.statement.until_cancelled(batches.next()).await.and_then(|batch| {
            batch.transpose().map_err(|error| Error::explained(&error, assist::explain_failure(&error, &self.text)))
        });
        if !matches!(next, Ok(Some(_))) {
            self.batches = None;
        }
        next
    }

    /// All the rows that have not been read.
    pub async fn collect(mut self) -> Result<Vec<RecordBatch>, Error> {
        let mut all = Vec::new();
        while let Some(batch) = self.next_batch().await? {
            all.push(batch);
        }
        Ok(all)
    }
}

impl Handle {
    /// Makes the statement that is running fail with [`ErrorKind::Cancelled`]. Later statements are not affected.
    pub fn cancel(&self) {
        self.cancellations.send_replace(());
        self.host.cancel_statement();
    }

    /// Ends a single run of `sampling` or `profile` as its `duration` would. The statement goes on with the rows so far.
    ///
    /// False if no such run is under way.
    pub fn end_run(&self) -> bool {
        self.host.end_run()
    }

    /// For a process that is about to exit, as after SIGTERM: ends measured programs, and removes unfinished files.
    ///
    /// Afterwards, no session of the process can write a file.
    pub fn clean_up_for_exit(&self) {
        abandon_unfinished();
        self.host.end_statement();
        for folder in self.environment.disk_manager.temp_dir_paths() {
            remove_while_in_use(&folder);
        }
    }
}

/// A statement that is running. However it ends, its programs and threads end with it.
struct Statement<'a> {
    host: &'a Host,
    cancellations: watch::Receiver<()>,
}

impl<'a> Statement<'a> {
    fn begin(handle: &'a Handle) -> Self {
        let cancellations = handle.cancellations.subscribe();
        handle.host.forget_cancellation();
        Self { host: &handle.host, cancellations }
    }

    async fn until_cancelled<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Error> {
        tokio::select! {
            biased;
            _ = self.cancellations.changed() => Err(Error::new(ErrorKind::Cancelled, "cancelled")),
            done = AssertUnwindSafe(work).catch_unwind() => {
                done.map_err(|_| Error::new(ErrorKind::Internal, "an internal error; please report it"))
            }
        }
    }
}

impl Drop for Statement<'_> {
    fn drop(&mut self) {
        self.host.end_statement();
    }
}
