//! What the functions of one context share: the user's policy, the notices, and the work that is under way.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::JoinHandle;

use perfql_base::units::Units;
use perfql_base::{Cancel, Job, Observer, lock};

use crate::cluster::Cluster;
use crate::paths::SpoiltTables;
use crate::totals::EventTotals;
use crate::units::StoredUnits;

pub struct Host {
    observer: Arc<dyn Observer>,
    /// Whether programs may be launched and files written.
    pub(crate) may_run: bool,
    statement: Mutex<Statement>,
    pub(crate) units: Mutex<StoredUnits>,
    pub(crate) spoilt: Mutex<SpoiltTables>,
    cluster: OnceLock<Arc<dyn Cluster>>,
}

#[derive(Default)]
struct Statement {
    said: HashSet<String>,
    totals: EventTotals,
    cancel: Cancel,
    early_end: Weak<Cancel>,
    threads: Vec<(Cancel, JoinHandle<()>)>,
}

impl Host {
    pub fn new(observer: Arc<dyn Observer>, may_run: bool) -> Arc<Self> {
        Arc::new(Self {
            observer,
            may_run,
            statement: Mutex::default(),
            units: Mutex::default(),
            spoilt: Mutex::default(),
            cluster: OnceLock::new(),
        })
    }

    /// For a table that was not made by a statement.
    pub fn set_units(&self, table: &str, units: Units) {
        lock(&self.units).0.insert(table.into(), units);
    }

    /// From now on, recordings and saved runs are those of these workers.
    pub fn use_cluster(&self, cluster: Arc<dyn Cluster>) {
        self.cluster.get_or_init(|| cluster);
    }

    pub(crate) fn cluster(&self) -> Option<Arc<dyn Cluster>> {
        self.cluster.get().cloned()
    }

    /// For work of the current statement.
    pub(crate) fn job(self: &Arc<Self>) -> Job {
        Job { cancel: lock(&self.statement).cancel.clone(), observer: Some(Arc::clone(self) as _) }
    }

    pub(crate) fn begin_statement(&self) {
        let mut statement = lock(&self.statement);
        statement.said.clear();
        statement.totals = EventTotals::default();
    }

    /// Those of the current statement's last summary.
    pub(crate) fn totals(&self) -> EventTotals {
        lock(&self.statement).totals.clone()
    }

    /// Asks the statement's work to stop, such as the reading of a file while it is planned. It does not wait.
    pub fn cancel_statement(&self) {
        lock(&self.statement).cancel.request();
    }

    /// Ends the run that is under way, which keeps its rows. False if there is none, or it was already asked to.
    pub fn end_run(&self) -> bool {
        let end = std::mem::take(&mut lock(&self.statement).early_end);
        end.upgrade().inspect(|end| end.request()).is_some()
    }

    /// Undoes a request that came between two statements.
    pub fn forget_cancellation(&self) {
        lock(&self.statement).cancel = Cancel::default();
    }

    pub(crate) fn adopt(&self, cancel: Cancel, thread: JoinHandle<()>) {
        let threads = &mut lock(&self.statement).threads;
        threads.retain(|(_, thread)| !thread.is_finished());
        threads.push((cancel, thread));
    }

    /// Stops whatever still runs, and returns once its children and files are gone.
    pub fn end_statement(&self) {
        let (cancel, threads) = {
            let mut statement = lock(&self.statement);
            (std::mem::take(&mut statement.cancel), std::mem::take(&mut statement.threads))
        };
        cancel.request();
        threads.iter().for_each(|(cancel, _)| cancel.request());
        threads.into_iter().for_each(|(_, thread)| drop(thread.join()));
        perfql_base::release_free_memory();
    }
}

impl Observer for Host {
    fn notice(&self, message: &str) {
        if lock(&self.statement).said.insert(message.to_owned()) {
            self.observer.notice(message);
        }
    }

    fn progress(&self, what: &str, done: u64, total: u64) {
        self.observer.progress(what, done, total);
    }

    fn offer_early_end(&self, end: Weak<Cancel>) {
        lock(&self.statement).early_end = end;
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").field("may_run", &self.may_run).finish_non_exhaustive()
    }
}
