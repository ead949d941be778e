//! What a measurement is given, and how it answers.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use crate::{Cancel, Error, Result};

/// A request whose columns are known before anything is run.
pub trait Measurement: Send + Sync {
    fn schema(&self) -> SchemaRef;

    /// Whether it is known to give millions of rows, which a join then takes care not to hold.
    fn is_large(&self) -> bool {
        false
    }

    /// Does the work, on a thread of its own that ends with it. So does any affinity that it sets, and any child.
    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()>;
}

/// Where rows go.
pub trait Output {
    /// Whether the statement reads this column. A batch may leave out those that it does not.
    fn wants(&self, column: &str) -> bool;

    /// It may block while the reader catches up, and gives `Error::Cancelled` once nobody reads.
    fn emit(&mut self, batch: RecordBatch) -> Result<()>;
}

impl Output for Vec<RecordBatch> {
    fn wants(&self, _: &str) -> bool {
        true
    }

    fn emit(&mut self, batch: RecordBatch) -> Result<()> {
        self.push(batch);
        Ok(())
    }
}

/// Whoever tells the user what is going on.
pub trait Observer: Send + Sync {
    fn notice(&self, message: &str);
    fn progress(&self, what: &str, done: u64, total: u64);

    /// See [`Job::offer_early_end`].
    fn offer_early_end(&self, _end: Weak<Cancel>) {}
}

/// The work's link to its statement.
#[derive(Clone, Default)]
pub struct Job {
    pub cancel: Cancel,
    pub observer: Option<Arc<dyn Observer>>,
}

impl Job {
    /// Says why a result is not what the user might expect, and the remedy. A statement shows each message once.
    pub fn notice(&self, message: impl AsRef<str>) {
        self.observer.iter().for_each(|observer| observer.notice(message.as_ref()));
    }

    pub fn progress(&self, what: &str, done: u64, total: u64) {
        self.observer.iter().for_each(|observer| observer.progress(what, done, total));
    }

    /// For as long as `end` lives, the user may request it, to stop a run as its `duration` would.
    pub fn offer_early_end(&self, end: &Arc<Cancel>) {
        self.observer.iter().for_each(|observer| observer.offer_early_end(Arc::downgrade(end)));
    }

    pub fn check_cancelled(&self) -> Result<()> {
        if self.cancel.is_requested() { Err(Error::Cancelled) } else { Ok(()) }
    }
}

/// A panic on one thread has been reported as that statement's error, and must not fail later ones.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
