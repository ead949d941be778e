//! Empties the rings of all the program's threads while it runs.

use std::sync::atomic::AtomicU64;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use perfql_base::{Cancel, Job, Result};
use perfql_linux::Pid;

use crate::ring::{CHUNK, Slot, Slots};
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
    /// `last` is empty if the thread was killed by perfql.
    fn finish(&mut self, thread: Self::Thread, slot: Slot, last: &LastReadings) -> Result<()>;
}

/// Asks for the program to be killed when it is dropped, however the reader ends.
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
}

/// Hands every record to `reader`. It ends when the supervisor does.
pub fn drain<R: Reader>(slots: &Slots, supervisor: ToSupervisor, reader: &mut R, job: &Job) -> Result<()> {
    let mut threads: Vec<Followed<R::Thread>> = Vec::new();
    let (mut pause, mut is_over) = (Duration::ZERO, false);
    while !is_over || !threads.is_empty() {
        job.check_cancelled()?;
        let first = supervisor.news.recv_timeout(pause);
        is_over = matches!(first, Err(RecvTimeoutError::Disconnected));
        for news in first.into_iter().chain(supervisor.news.try_iter()) {
            match news {
                News::Started { slot, process, task } => {
                    threads.push(Followed { slot, thread: reader.start(process, task), last: None });
                }
                News::Ended { slot, last } => {
                    if let Some(followed) = threads.iter_mut().find(|followed| followed.slot == slot) {
                        followed.last = Some(last);
                    }
                }
            }
        }
        let mut is_behind = false;
        for position in (0..threads.len()).rev() {
            let followed = &mut threads[position];
            let slot = slots.get(followed.slot);
            let records = slot.unread();
            let count = records.len();
            reader.take(&mut followed.thread, records)?;
            slot.consume(count);
            is_behind |= count as u64 == CHUNK;
            if count == 0 && (followed.last.is_some() || is_over) {
                let ended = threads.swap_remove(position);
                reader.finish(ended.thread, slot, &ended.last.unwrap_or_default())?;
                // The supervisor may have ended.
                let _ = supervisor.freed.send(ended.slot);
            }
        }
        // Each waking may take the program's CPU, so there are no more than it takes to keep up.
        pause = if is_behind { Duration::ZERO } else { (pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE) };
    }
    Ok(())
}
