//! `perfql worker` and `--workers`. A build without the `cluster` feature only says how to get them.

#[cfg(not(feature = "cluster"))]
pub use absent::{ClusterOptions, WorkerOptions, attach, serve};
#[cfg(feature = "cluster")]
pub use perfql_cluster::{ClusterOptions, WorkerOptions, attach, serve};

#[cfg(not(feature = "cluster"))]
mod absent {
    use std::sync::Arc;

    use perfql_sql::Host;
    use perfql_sql::datafusion::prelude::SessionContext;

    const ABSENT: &str = "this perfql was built without workers; build or install it with `--features cluster`";

    /// The workers to read files on. This build has no `cluster` feature, and refuses any.
    #[derive(clap::Args, Clone, Debug, Default)]
    #[non_exhaustive]
    pub struct ClusterOptions {
        /// Each as HOST:PORT
        #[arg(long, global = true, hide = true, value_delimiter = ',')]
        pub workers: Vec<String>,
    }

    #[doc(hidden)]
    #[derive(clap::Args)]
    pub struct WorkerOptions {
        #[arg(hide = true, allow_hyphen_values = true)]
        anything: Vec<String>,
    }

    pub fn attach(options: &ClusterOptions, _: &SessionContext, _: &Arc<Host>) -> Result<(), String> {
        if options.workers.is_empty() { Ok(()) } else { Err(ABSENT.into()) }
    }

    pub fn serve(_: &WorkerOptions, _: &ClusterOptions, _: Option<usize>) -> Result<(), String> {
        Err(ABSENT.into())
    }
}
