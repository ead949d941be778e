//! SQL over performance data, in your own DataFusion context.
//!
//! This page is the whole public interface. The `perfql-*` crates beneath it are internal.
//!
//! ```no_run
//! use perfql::datafusion::prelude::SessionContext;
//!
//! # async fn example() -> perfql::datafusion::common::Result<()> {
//! let context = SessionContext::new();
//! perfql::register(&context)?;
//! let query = "SELECT median(cycles / operations) FROM benchmark('imul rax, rax', mode => 'latency')";
//! perfql::sql(&context, query).await?.show().await?;
//! # Ok(())
//! # }
//! ```

#![deny(missing_docs)]

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::dataframe::DataFrame;
use datafusion::prelude::SessionContext;
/// The DataFusion that perfql is built on.
pub use perfql_sql::datafusion;
use perfql_sql::{Host, Observer, Parameters};

#[cfg(doctest)]
#[doc = include_str!("../docs/install.md")]
struct TheDocumentedProgramRuns;

/// How perfql behaves in a context.
#[derive(Default)]
pub struct Options {
    notices: Notices,
    no_run: bool,
}

impl Options {
    /// Sends notices, which say why a value is NULL or less sure than usual, here instead of to standard error.
    #[must_use]
    pub fn on_notice(mut self, handler: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.notices = Notices(Some(Box::new(handler)));
        self
    }

    /// Refuses to launch or attach to programs, and in [`sql`] to write files, as `--no-run` does.
    #[must_use]
    pub fn no_run(mut self, no_run: bool) -> Self {
        self.no_run = no_run;
        self
    }
}

type Handler = Box<dyn Fn(&str) + Send + Sync>;

#[derive(Default)]
struct Notices(Option<Handler>);

impl Observer for Notices {
    fn notice(&self, message: &str) {
        match &self.0 {
            Some(handler) => handler(message),
            None => eprintln!("notice: {message}"),
        }
    }

    fn progress(&self, _: &str, _: u64, _: u64) {}
}

/// Adds perfql's functions to a context, and makes its `/` true division.
///
/// The context's own `sql` method can then call them, with named arguments. [`sql`] adds the rest of the dialect.
pub fn register(context: &SessionContext) -> Result<()> {
    register_with(context, Options::default())
}

/// [`register`], with options.
pub fn register_with(context: &SessionContext, options: Options) -> Result<()> {
    perfql_sql::register(context, Host::new(Arc::new(options.notices), !options.no_run))
}

/// Plans one statement in perfql's dialect. A query measures when the frame is executed, and stops when its stream is
/// dropped.
pub async fn sql(context: &SessionContext, statement: &str) -> Result<DataFrame> {
    Ok(perfql_sql::plan(context, statement, &Parameters::new()).await?.frame)
}
