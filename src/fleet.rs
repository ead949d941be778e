//! `perfql worker` and `--workers`. A build without the `cluster` feature only says how to get them.

#[cfg(not(feature = "cluster"))]
pub use absent::{FleetOptions, WorkerOptions, attach, serve};
#[cfg(feature = "cluster")]
pub use perfql_cluster::{FleetOptions, WorkerOptions, attach, serve};

#[cfg(not(feature = "cluster"))]
mod absent {
    use std::sync::Arc;

    use perfql_sql::Host;
    use perfql_sql::datafusion::prelude::SessionContext;

    const ABSENT: &str = "this perfql was built without workers; build or install it with `--features cluster`";

    #[derive(clap::Args, Clone, Default)]
    pub struct FleetOptions {
        #[arg(long, global = true, hide = true)]
        workers: Option<String>,
    }

    #[derive(clap::Args)]
    pub struct WorkerOptions {
        #[arg(hide = true, allow_hyphen_values = true)]
        anything: Vec<String>,
    }

    pub fn attach(options: &FleetOptions, _: &SessionContext, _: &Arc<Host>) -> Result<(), String> {
        if options.workers.is_some() { Err(ABSENT.into()) } else { Ok(()) }
    }

    pub fn serve(_: &WorkerOptions, _: &FleetOptions, _: Option<usize>) -> Result<(), String> {
        Err(ABSENT.into())
    }
}
