//! Empties the rings of all the program's threads while it runs.

use std::sync::atomic::AtomicU64;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use perfql_base::{Cancel, Job, Result};
use perfql_linux::{Pid, tsc};

use crate::ring::{HEAD, READ_AT, Slot, Slots, TAIL};
use crate::supervisor::{LastReadings, News, ToSupervisor};

/// The pauses between looks at the rings. The busiest thread fills its ring in about a millisecond.
const SHORTEST_PAUSE: Duration = Duration::from_micros(150);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

/// Makes sense of records.
pub trait Reader {
    /// What it keeps for each of the program's threads.
    type Thread;

    fn start(&mut self, process: Pid, task: Pid) -> Self::Thread;
    /// The thread's next records, which may be none.
    fn take<'a>(&mut self, thread: &mut Self::Thread, records: impl Iterator<Item = &'a [AtomicU64]>) -> Result<()>;
    /// Fails if a slot shows that records are missing.
    fn check(&self, _slot: Slot) -> Result<()> {
        Ok(())
    }
    /// All the records from before the time-stamp counter read `started` have been taken, but of the threads `behind`.
    fn end_pass<'a>(&mut self, _started: u64, _behind: impl Iterator<Item = &'a Self::Thread>)
    where
        Self::Thread: 'a,
    {
    }
    /// `last` is empty if the thread was killed by perfql.
    fn finish(&mut self, thread: Self::Thread, slot: Slot, last: &LastReadings) -> Result<()>;
}

/// Asks for the program to be killed, or left, when it is dropped, however the reader ends.
pub struct KillOnDrop<'a>(pub &'a Cancel);

impl Drop for KillOnDrop<'_> {
    fn drop(&mut self) {
        self.0.request();
    }
}

struct Followed<Thread> {
    slot: usize,
    thread: Thread,
    /// It is there once the thread has ended.
    last: Option<LastReadings>,
    is_behind: bool,
}

/// Hands every record to `reader`. It ends when the supervisor does.
pub fn drain<R: Reader>(slots: &Slots, supervisor: ToSupervisor, reader: &mut R, job: &Job) -> Result<()> {
    let mut threads: Vec<Followed<R::Thread>> = Vec::new();
    let (mut pause, mut is_over) = (Duration::ZERO, false);
    while !is_over || !threads.is_empty() {
        job.check_cancelled()?;
        let started = tsc::now().unwrap_or_default();
        let first = supervisor.news.recv_timeout(pause);
        is_over = matches!(first, Err(RecvTimeoutError::Disconnected));
        for news in first.into_iter().chain(supervisor.news.try_iter()) {
            match news {
                News::Started { slot, process, task } => {
                    threads.push(Followed { slot, thread: reader.start(process, task), last: None, is_behind: false });
                }
                News::Ended { slot, last } => {
                    if let Some(followed) = threads.iter_mut().find(|followed| followed.slot == slot) {
                        followed.last = Some(last);
                    }
                }
            }
        }
        for position in (0..threads.len()).rev() {
            let followed = &mut threads[position];
            let slot = slots.get(followed.slot);
            let (head, records) = (slot.read(HEAD), slot.unread());
            let count = records.len();
            reader.take(&mut followed.thread, records)?;
            slot.consume(count);
            slot.write(READ_AT, tsc::now().unwrap_or_default());
            reader.check(slot)?;
            followed.is_behind = slot.read(TAIL) < head;
            if count == 0 && (followed.last.is_some() || is_over) {
                let ended = threads.swap_remove(position);
                reader.finish(ended.thread, slot, &ended.last.unwrap_or_default())?;
                // The supervisor may have ended.
                let _ = supervisor.freed.send(ended.slot);
            }
        }
        let behind = || threads.iter().filter(|followed| followed.is_behind).map(|followed| &followed.thread);
        reader.end_pass(started, behind());
        let is_behind = behind().next().is_some();
        // Each waking may take the program's CPU, so there are no more than it takes to keep up.
        pause = if is_behind { Duration::ZERO } else { (pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE) };
    }
    Ok(())
}
