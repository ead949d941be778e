//! Drives the session: runs one statement to its end, or until a signal cancels it.

use std::cell::RefCell;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use futures::FutureExt;
use perfql::{Completions, ErrorKind, Handle, Options, Parameters, Rows, Session};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use super::last_result::{self, LastResult};
use super::{Settings, messages};

/// A process that a signal ends exits with this plus the signal's number, as in a shell.
const SIGNAL_STATUS: i32 = 128;
const PROGRESS_AFTER: Duration = Duration::from_millis(400);
const PROGRESS_EVERY: Duration = Duration::from_millis(200);
const TICK: Duration = Duration::from_millis(50);

/// Takes the result of a statement, if it has one.
pub trait Sink {
    fn begin(&mut self, rows: &Rows) -> Result<(), Outcome>;
    fn rows(&mut self, batch: &RecordBatch) -> Result<(), Outcome>;

    /// Whether it wants `tick`. The wake-ups would disturb a measurement.
    fn follows_the_clock(&self) -> bool {
        false
    }

    /// Called now and then while no rows come.
    fn tick(&mut self) -> Result<(), Outcome> {
        Ok(())
    }
}

/// Why a statement did not reach its end.
pub enum Outcome {
    /// `place` is in the statement's text.
    Failed {
        message: String,
        place: Option<Range<usize>>,
    },
    Cancelled,
    /// As after `| head`.
    OutputClosed,
}

impl Outcome {
    pub fn failed(message: String) -> Self {
        Self::Failed { message, place: None }
    }
}

impl From<perfql::Error> for Outcome {
    fn from(error: perfql::Error) -> Self {
        match error.kind() {
            ErrorKind::Cancelled => Self::Cancelled,
            _ => Self::Failed { message: error.to_string(), place: error.place() },
        }
    }
}

impl From<io::Error> for Outcome {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::OutputClosed,
            _ => Self::failed(format!("cannot write the result: {error}")),
        }
    }
}

pub struct Engine {
    session: RefCell<Session>,
    last_result: RefCell<Option<LastResult>>,
    interrupts: Arc<Interrupts>,
    /// It ends with the process. To shut it down would wait for a cancelled query, or cancel the tasks that others join,
    /// at which those panic.
    runtime: ManuallyDrop<Runtime>,
}

#[derive(Default)]
struct Interrupts {
    /// Whether there is something for Ctrl-C to cancel.
    running: AtomicBool,
    /// Ctrl-C came, even if between two statements.
    came: AtomicBool,
    /// Whether Ctrl-C first ends a run, and keeps its rows.
    ends_run: AtomicBool,
    end_pause: Notify,
    /// Held from the arrival of a signal that ends the process until the exit.
    exiting: Mutex<()>,
}

impl Interrupts {
    /// Never returns if a signal is ending the process. Its clean-up makes statements fail, which must neither be
    /// reported nor set the exit status.
    fn yield_to_exit(&self) {
        drop(self.exiting.lock());
    }
}

impl Engine {
    pub fn new(settings: &Settings) -> Result<Self, String> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder
            .enable_all()
            .thread_stack_size(Session::STACK_SIZE / 8)
            .build()
            .map_err(|error| error.to_string())?;
        let mut options = Options::default()
            .on_notice(messages::notice)
            .on_progress(messages::progress)
            .no_run(!settings.may_run)
            .cluster(settings.cluster.clone());
        if let Some(bytes) = settings.memory_limit {
            options = options.memory_limit(bytes);
        }
        let session = Session::new(options).map_err(|error| error.to_string())?;
        let interrupts = Arc::new(Interrupts::default());
        // Under nohup, it must stay ignored.
        let hangup =
            Some(SignalKind::hangup()).filter(|kind| !perfql_linux::sysfs::ignores_signal(kind.as_raw_value()));
        for kind in [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup) {
            let survives = settings.interactive && kind == SignalKind::interrupt();
            handle_signal(&runtime, kind, survives, Arc::clone(&interrupts), session.handle())
                .map_err(|error| format!("cannot handle signals: {error}"))?;
        }
        let runtime = ManuallyDrop::new(runtime);
        Ok(Self { session: session.into(), last_result: RefCell::default(), interrupts, runtime })
    }

    /// When it returns, the statement's children and files are gone.
    pub fn run(&self, statement: &str, parameters: &Parameters, sinks: &mut [&mut dyn Sink]) -> Result<(), Outcome> {
        let ctrl_c = if self.interrupts.ends_run.load(Ordering::SeqCst) { "stops" } else { "cancels" };
        let ticker = messages::begin_statement().then(|| self.runtime.spawn(show_progress(ctrl_c)));
        let outcome =
            self.with_session(statement, |session| self.wait_for(execute(session, statement, parameters, sinks)));
        ticker.iter().for_each(|ticker| ticker.abort());
        messages::end_progress();
        let was_too_large = self.last_result().is_some_and(|result| result.batches.is_none());
        match outcome {
            Err(Outcome::Failed { place: Some(place), .. })
                if was_too_large && statement[place.clone()] == *last_result::NAME =>
            {
                Err(Outcome::Failed { message: LastResult::TOO_LARGE.into(), place: Some(place) })
            }
            other => other,
        }
    }

    /// Sets whether Ctrl-C first ends a run, and gives the earlier setting.
    pub fn end_run_at_ctrl_c(&self, ends: bool) -> bool {
        self.interrupts.ends_run.swap(ends, Ordering::SeqCst)
    }

    pub fn forget_interrupts(&self) {
        self.interrupts.came.store(false, Ordering::SeqCst);
    }

    /// It is cancelled by any Ctrl-C that has not been forgotten.
    pub fn pause(&self, time: Duration) -> Result<(), Outcome> {
        let interrupted = self.interrupts.end_pause.notified();
        if self.interrupts.came.load(Ordering::SeqCst) {
            return Err(Outcome::Cancelled);
        }
        self.wait_for(async {
            match tokio::time::timeout(time, interrupted).await {
                Ok(()) => Err(Outcome::Cancelled),
                Err(_) => Ok(()),
            }
        })
    }

    pub fn complete(&self, text: &str, cursor: usize, parameters: &Parameters) -> Completions {
        messages::hold_notices(true);
        let found = self
            .with_session("", |session| self.wait_for(async { Ok(session.complete(text, cursor, parameters).await?) }));
        messages::hold_notices(false);
        found.unwrap_or_default()
    }

    pub fn has_table(&self, name: &str) -> bool {
        self.session.borrow().context().table_exist(name).unwrap_or(false)
    }

    /// The session has these rows as a table meanwhile.
    pub fn with_table(
        &self,
        name: &str,
        rows: RecordBatch,
        work: impl FnOnce() -> Result<(), Outcome>,
    ) -> Result<(), Outcome> {
        let context = self.session.borrow().context().clone();
        context.register_batch(name, rows).map_err(|error| Outcome::failed(error.to_string()))?;
        let done = work();
        let _ = context.deregister_table(name);
        done
    }

    pub fn remember(&self, result: LastResult) {
        self.last_result.replace(Some(result));
    }

    pub fn last_result(&self) -> Option<LastResult> {
        self.last_result.borrow().clone()
    }

    /// The session has the last result as a table meanwhile.
    fn with_session<T>(&self, statement: &str, work: impl FnOnce(&mut Session) -> T) -> T {
        let mut session = self.session.borrow_mut();
        let lent = self.last_result().filter(|result| result.lend_to(session.context(), statement));
        let Some(lent) = lent else { return work(&mut session) };
        session.set_units(last_result::NAME, lent.units);
        let done = work(&mut session);
        let _ = session.context().deregister_table(last_result::NAME);
        done
    }

    fn wait_for<T>(&self, work: impl Future<Output = Result<T, Outcome>>) -> Result<T, Outcome> {
        self.interrupts.running.store(true, Ordering::SeqCst);
        // The session catches its own panics. This is for those of a sink.
        let outcome = self.runtime.block_on(AssertUnwindSafe(work).catch_unwind());
        self.interrupts.running.store(false, Ordering::SeqCst);
        self.interrupts.yield_to_exit();
        outcome.unwrap_or_else(|_| Err(Outcome::failed("an internal error; please report it".into())))
    }
}

async fn execute(
    session: &mut Session,
    statement: &str,
    parameters: &Parameters,
    sinks: &mut [&mut dyn Sink],
) -> Result<(), Outcome> {
    let Some(mut rows) = session.run(statement, parameters).await? else { return Ok(()) };
    sinks.iter_mut().try_for_each(|sink| sink.begin(&rows))?;
    let patience = if sinks.iter().any(|sink| sink.follows_the_clock()) { TICK } else { Duration::MAX };
    loop {
        match tokio::time::timeout(patience, rows.next_batch()).await {
            Ok(Ok(Some(batch))) => sinks.iter_mut().try_for_each(|sink| sink.rows(&batch))?,
            Ok(Ok(None)) => return Ok(()),
            Ok(Err(error)) => return Err(error.into()),
            Err(_) => sinks.iter_mut().try_for_each(|sink| sink.tick())?,
        }
    }
}

/// `survives` says that this signal only cancels, and never ends the process.
fn handle_signal(
    runtime: &Runtime,
    kind: SignalKind,
    survives: bool,
    interrupts: Arc<Interrupts>,
    session: Handle,
) -> io::Result<()> {
    let _inside = runtime.enter();
    let mut signals = signal(kind)?;
    runtime.spawn(async move {
        while signals.recv().await.is_some() {
            if kind == SignalKind::interrupt() && interrupts.ends_run.load(Ordering::SeqCst) && session.end_run() {
                messages::say("notice", "Ctrl-C ended the run. Press it again to cancel");
                continue;
            }
            interrupts.came.store(true, Ordering::SeqCst);
            // The first Ctrl-C cancels. A second one ends a batch that did not heed it.
            if kind == SignalKind::interrupt() && interrupts.running.swap(survives, Ordering::SeqCst) {
                interrupts.end_pause.notify_waiters();
                session.cancel();
            } else if !survives {
                let _exiting = interrupts.exiting.lock();
                session.clean_up_for_exit();
                std::process::exit(SIGNAL_STATUS + kind.as_raw_value());
            }
        }
    });
    Ok(())
}

async fn show_progress(ctrl_c: &str) {
    let started = Instant::now();
    tokio::time::sleep(PROGRESS_AFTER).await;
    loop {
        messages::show_progress(started.elapsed(), ctrl_c);
        tokio::time::sleep(PROGRESS_EVERY).await;
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.session.get_mut().handle().clean_up_for_exit();
        self.interrupts.yield_to_exit();
    }
}
