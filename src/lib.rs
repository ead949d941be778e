//! SQL over performance data: the engine of the `perfql` command, for your own program.
//!
//! This page is the whole public interface. The `perfql-*` crates beneath it are internal.
//!
//! A [`Session`] runs statements as the command line does:
//!
//! ```no_run
//! use perfql::{Options, Parameters, Session};
//!
//! # async fn example() -> Result<(), perfql::Error> {
//! let mut session = Session::new(Options::default())?;
//! let parameters = Parameters::from([("code".into(), "imul rax, rax".into())]);
//! let query = "SELECT median(cycles / operations) FROM benchmark($code, mode => 'latency')";
//! if let Some(rows) = session.run(query, &parameters).await? {
//!     println!("{:?}", rows.collect().await?);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! Or [`register`] adds the functions to a DataFusion context of your own, and [`sql`] plans a statement in it.

#![deny(missing_docs)]

#[doc(hidden)]
#[path = "cluster_feature.rs"]
pub mod cluster;
mod error;
mod options;
mod session;

pub use cluster::ClusterOptions;
use datafusion::common::{DataFusionError, Result, config_err};
use datafusion::dataframe::DataFrame;
use datafusion::prelude::SessionContext;
pub use error::{Error, ErrorKind};
pub use options::Options;
pub use perfql_base::units::{Unit, Units};
pub use perfql_sql::assist::Completions;
/// The DataFusion that perfql is built on.
pub use perfql_sql::datafusion;
pub use perfql_sql::{EventTotals, Parameters};
pub use session::{Handle, Rows, Session};

#[cfg(doctest)]
#[doc = include_str!("../docs/install.md")]
struct TheDocumentedProgramsRun;

/// Adds perfql's functions to a context, and makes its `/` true division.
///
/// The context's own `sql` method can then call them, with named arguments. [`sql`] adds the rest of the dialect.
pub fn register(context: &SessionContext) -> Result<()> {
    register_with(context, Options::default())
}

/// [`register`], with options. It refuses a memory limit, which is for the context's own runtime to set.
pub fn register_with(context: &SessionContext, mut options: Options) -> Result<()> {
    if options.memory_limit.is_some() {
        return config_err!("memory_limit is for a Session; give your own context a RuntimeEnv with that limit");
    }
    let host = options.take_host();
    perfql_sql::register(context, std::sync::Arc::clone(&host))?;
    cluster::attach(&options.cluster, context, &host).map_err(DataFusionError::Configuration)
}

/// Plans one statement in perfql's dialect. A query measures when the frame is executed, and stops when its stream is
/// dropped.
pub async fn sql(context: &SessionContext, statement: &str) -> Result<DataFrame> {
    Ok(perfql_sql::plan(context, statement, &Parameters::new()).await?.frame)
}
