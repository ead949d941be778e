//! How perfql behaves in a session or a context.

use std::sync::Arc;

use perfql_sql::{Host, Observer};

use crate::cluster::ClusterOptions;

type NoticeHandler = Box<dyn Fn(&str) + Send + Sync>;
type ProgressHandler = Box<dyn Fn(&str, u64, u64) + Send + Sync>;

/// How perfql behaves in a [`Session`](crate::Session), or in a context of your own.
#[derive(Default)]
pub struct Options {
    handlers: Handlers,
    no_run: bool,
    pub(crate) memory_limit: Option<usize>,
    pub(crate) cluster: ClusterOptions,
}

impl Options {
    /// Sends notices, which say why a value is NULL or less sure than usual, here instead of to standard error.
    #[must_use]
    pub fn on_notice(mut self, handler: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.handlers.notice = Some(Box::new(handler));
        self
    }

    /// Tells of long work as it goes: what it is, how many of its steps are done, and how many it has.
    ///
    /// The handler is called between the steps of a measurement, on its thread, so it should return quickly.
    #[must_use]
    pub fn on_progress(mut self, handler: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        self.handlers.progress = Some(Box::new(handler));
        self
    }

    /// Refuses to launch or attach to programs, and to write files, as `--no-run` does.
    ///
    /// A context's own `sql` method can still write files.
    #[must_use]
    pub fn no_run(mut self, no_run: bool) -> Self {
        self.no_run = no_run;
        self
    }

    /// Bounds the memory of a session's sorts, joins and grouping, as `--memory-limit` does.
    #[must_use]
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Reads recordings and saved runs on workers, as `--workers` does. It needs the `cluster` feature.
    #[must_use]
    pub fn cluster(mut self, cluster: ClusterOptions) -> Self {
        self.cluster = cluster;
        self
    }

    /// The state that the functions of one context share. It takes the handlers with it.
    pub(crate) fn take_host(&mut self) -> Arc<Host> {
        Host::new(Arc::new(std::mem::take(&mut self.handlers)), !self.no_run)
    }
}

#[derive(Default)]
struct Handlers {
    notice: Option<NoticeHandler>,
    progress: Option<ProgressHandler>,
}

impl Observer for Handlers {
    fn notice(&self, message: &str) {
        match &self.notice {
            Some(handler) => handler(message),
            None => eprintln!("notice: {message}"),
        }
    }

    fn progress(&self, what: &str, done: u64, total: u64) {
        if let Some(handler) = &self.progress {
            handler(what, done, total);
        }
    }
}
