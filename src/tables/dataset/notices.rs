//! Thousands of files could each have a notice of their own.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use perfql_base::{Job, Observer};

const MAX_NOTICES: usize = 20;

/// The same job, but it passes only the first notices on.
pub(super) fn limited(job: &Job) -> Job {
    Job {
        cancel: job.cancel.clone(),
        observer: Some(Arc::new(Limited { job: job.clone(), said: AtomicUsize::new(0) })),
    }
}

struct Limited {
    job: Job,
    said: AtomicUsize,
}

impl Observer for Limited {
    fn notice(&self, message: &str) {
        match self.said.fetch_add(1, Ordering::Relaxed) {
            ..MAX_NOTICES => self.job.notice(message),
            MAX_NOTICES => self.job.notice(
                "further notices about single files are left out; query fewer files to see them. \
                 recording(path) lists what each recording lost, and whether it is truncated",
            ),
            _ => {}
        }
    }

    fn progress(&self, what: &str, done: u64, total: u64) {
        self.job.progress(what, done, total);
    }
}
