//! The thread that empties the rings until the subject ends.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use perfql_base::{Job, Result};
use perfql_linux::clocks::monotonic_now;

use super::recorder::Recorder;
use super::wall_clock::Sleepers;
use crate::subject::Running;

/// Beyond this much that is read but not yet decoded, the rings are left to fill, and the kernel counts the loss.
const MAX_BACKLOG_BYTES: usize = 256 << 20;
/// While sleeping threads are looked for, the rings are emptied far more often than a round need be sent.
const ROUND_PERIOD: Duration = Duration::from_millis(20);
/// A switch of this thread only marks a time.
const NO_THREAD: (i32, i32) = (0, 0);

/// `send` is given each round. With `tells_time`, even one without samples says how far the time has come.
pub fn record(
    mut recorder: Recorder,
    mut sleepers: Option<Sleepers>,
    tells_time: bool,
    running: &mut Running,
    job: &Job,
    backlog: &AtomicUsize,
    send: impl Fn(Vec<u8>),
) -> Result<()> {
    let (mut round, mut last_sent) = (Vec::new(), Instant::now());
    while !running.has_ended() {
        let next_look = sleepers.as_ref().and_then(Sleepers::next_look);
        recorder.wait(running, next_look, job)?;
        if backlog.load(Ordering::Relaxed) >= MAX_BACKLOG_BYTES {
            continue;
        }
        if tells_time {
            let mut mark = recorder.synthesizer();
            mark.switch(NO_THREAD, monotonic_now(), false);
            round.extend(mark.records);
        }
        let records = match &mut sleepers {
            Some(sleepers) => sleepers.drain(&mut recorder),
            None => recorder.drain(),
        };
        if round.is_empty() {
            round = records
        } else {
            round.extend(records)
        }
        if next_look.is_none() || last_sent.elapsed() >= ROUND_PERIOD {
            send(std::mem::take(&mut round));
            last_sent = Instant::now();
        }
    }
    let (end, mut ending) = (monotonic_now(), recorder.synthesizer());
    recorder.disable();
    round.extend(recorder.drain());
    if let Some(sleepers) = sleepers {
        // It says until when those that sleep have slept.
        ending.switch(NO_THREAD, end, false);
        recorder.full_cpus().for_each(|cpu| ending.overflow(cpu, end));
        sleepers.report(job);
    }
    recorder.lost().into_iter().for_each(|(id, count)| ending.lost(id, count));
    round.extend(ending.records);
    send(round);
    // An empty round shows that nothing older is to come.
    send(Vec::new());
    Ok(())
}
