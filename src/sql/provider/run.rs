//! One run of a measurement: a thread that starts at the first poll, and a log of batches that every scan reads.

use std::collections::{HashSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Poll, Waker};

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use datafusion::common::Result;
use futures::StreamExt;
use futures::stream::BoxStream;
use perfql_base::{Cancel, Error, Job, Measurement, Output, failure, lock};

use super::machine::{self, CANCEL_POLL, Turn};
use crate::declaration::{Effect, Source};
use crate::error::external;
use crate::host::Host;

/// With a single scan, the log holds about this much that is unread, and as much that is read.
const LOG_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub struct Work {
    pub source: &'static Source,
    pub measurement: Arc<dyn Measurement>,
    pub host: Arc<Host>,
}

/// Dropping it stops the measurement.
pub struct Run {
    work: Work,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    log: Mutex<Log>,
    was_read: Condvar,
    cancel: Cancel,
}

#[derive(Default)]
struct Log {
    scans: usize,
    wanted: HashSet<String>,
    started: bool,
    /// Each with its size in bytes.
    batches: VecDeque<(RecordBatch, usize)>,
    /// How many batches have left the front of `batches`, and how many have been read at all.
    dropped: usize,
    read: usize,
    read_bytes: usize,
    unread_bytes: usize,
    end: Option<Result<(), Error>>,
    readers: Vec<Waker>,
}

impl Run {
    pub fn new(work: Work) -> Self {
        Self { work, shared: Arc::default() }
    }

    pub fn has_started(&self) -> bool {
        lock(&self.shared.log).started
    }

    pub fn add_scan(&self, columns: &Schema) {
        let mut log = lock(&self.shared.log);
        log.scans += 1;
        log.wanted.extend(columns.fields().iter().map(|field| field.name().clone()));
    }

    pub fn read(self: Arc<Self>) -> BoxStream<'static, Result<RecordBatch>> {
        let mut position = 0;
        let poll = move |context: &mut Context<'_>| {
            let next = std::task::ready!(self.poll_batch(position, context));
            position += 1;
            Poll::Ready(next.map(|batch| batch.map_err(external)))
        };
        futures::stream::poll_fn(poll).boxed()
    }

    fn poll_batch(&self, position: usize, context: &Context<'_>) -> Poll<Option<Result<RecordBatch, Error>>> {
        let mut log = lock(&self.shared.log);
        if !std::mem::replace(&mut log.started, true)
            && let Err(error) = self.start()
        {
            log.end = Some(Err(failure!("cannot start a thread: {error}")));
        }
        let Some(index) = position.checked_sub(log.dropped) else {
            let name = self.work.source.name;
            return Poll::Ready(Some(Err(failure!("{name}: too many rows to read again; put them in a table first"))));
        };
        if let Some((batch, bytes)) = log.batches.get(index).cloned() {
            if position == log.read {
                log.mark_read(bytes);
                self.shared.was_read.notify_one();
            }
            return Poll::Ready(Some(Ok(batch)));
        }
        match &log.end {
            Some(Err(error)) if index == log.batches.len() => Poll::Ready(Some(Err(error.clone()))),
            Some(_) => Poll::Ready(None),
            None => {
                log.readers.push(context.waker().clone());
                Poll::Pending
            }
        }
    }

    /// ptrace and affinity belong to a thread, so each run has its own, off the async pool.
    fn start(&self) -> std::io::Result<()> {
        let (work, shared) = (self.work.clone(), Arc::clone(&self.shared));
        let measure = move || {
            let result = catch_unwind(AssertUnwindSafe(|| work.run(&shared)));
            let result = result.unwrap_or_else(|_| Err(failure!("an internal error; please report it")));
            let mut log = lock(&shared.log);
            log.end = Some(result.map_err(|error| error.within(work.source.name)));
            log.readers.drain(..).for_each(Waker::wake);
        };
        let thread =
            std::thread::Builder::new().name(self.work.source.name.into()).stack_size(64 << 20).spawn(measure)?;
        self.work.host.adopt(self.shared.cancel.clone(), thread);
        Ok(())
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.shared.cancel.request();
    }
}

impl Log {
    fn mark_read(&mut self, bytes: usize) {
        self.read += 1;
        self.read_bytes += bytes;
        self.unread_bytes -= bytes;
        while self.scans == 1 && self.read_bytes > LOG_BYTES {
            self.read_bytes -= self.batches.pop_front().map_or(self.read_bytes, |(_, bytes)| bytes);
            self.dropped += 1;
        }
    }
}

impl Work {
    fn run(&self, shared: &Shared) -> Result<(), Error> {
        let job = Job { cancel: shared.cancel.clone(), observer: Some(Arc::clone(&self.host) as _) };
        let turn = if self.source.effect == Effect::Reads { Turn::to_scan(&job)? } else { Turn::to_measure(&job)? };
        self.measurement.run(&job, &mut Writer { shared, job: &job, turn: Some(turn) })
    }
}

struct Writer<'a> {
    shared: &'a Shared,
    job: &'a Job,
    turn: Option<Turn>,
}

impl Output for Writer<'_> {
    fn wants(&self, column: &str) -> bool {
        lock(&self.shared.log).wanted.contains(column)
    }

    /// Work that only reads, as `analyze` does, gives way to measurements between its batches.
    fn emit(&mut self, batch: RecordBatch) -> Result<(), Error> {
        let gives_way = self.turn.take_if(|turn| matches!(turn, Turn::Scanning)).is_some();
        self.shared.append(batch, gives_way)?;
        if gives_way {
            self.turn = Some(Turn::to_scan(self.job)?);
        }
        Ok(())
    }
}

impl Shared {
    fn append(&self, batch: RecordBatch, has_given_way: bool) -> Result<(), Error> {
        let bytes = batch.get_array_memory_size();
        let mut log = lock(&self.log);
        // The reader may be waiting for a scan or another measurement, which cannot start until this one has ended.
        let may_wait = || (has_given_way || !machine::is_awaited()) && !self.cancel.is_requested();
        while log.scans == 1 && log.unread_bytes > LOG_BYTES && may_wait() {
            log = self.was_read.wait_timeout(log, CANCEL_POLL).unwrap_or_else(|poisoned| poisoned.into_inner()).0;
        }
        if self.cancel.is_requested() {
            return Err(Error::Cancelled);
        }
        log.unread_bytes += bytes;
        log.batches.push_back((batch, bytes));
        log.readers.drain(..).for_each(Waker::wake);
        Ok(())
    }
}
