//! Empties the rings while the program runs, and emits the rows.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use perfql_base::columns::Provenance;
use perfql_base::{Job, Output, Result};
use rustc_hash::FxHashSet;

use super::Profile;
use super::calls::{Context, Thread};
use super::channels::Channels;
use super::ring::{CHUNK, MAX_COUNTERS};
use super::rows::{self, Collected, Table};
use super::supervisor::{News, Ready};

const BATCH_ROWS: usize = 8192;
/// A program that makes few calls still gives its rows this often.
const MAX_DELAY: Duration = Duration::from_millis(100);
/// The pauses between looks at the rings. The busiest thread fills its ring in about a millisecond.
const SHORTEST_PAUSE: Duration = Duration::from_micros(150);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

pub struct Reader<'a> {
    pub profile: &'a Profile,
    pub channels: &'a Channels,
    pub news: Receiver<News>,
    pub freed: Sender<usize>,
    pub job: &'a Job,
}

impl Reader<'_> {
    /// It ends when the supervisor does.
    pub fn read(self, output: &mut dyn Output) -> Result<()> {
        let ready = loop {
            self.job.check_cancelled()?;
            match self.news.recv_timeout(MAX_DELAY) {
                Ok(News::Ready(ready)) => break ready,
                Err(RecvTimeoutError::Timeout) => {}
                _ => return Ok(()),
            }
        };
        // Time alone, and time with cycles, are the usual cases, and get code of their own.
        match self.channels.counters() {
            0 => self.read_channels::<1>(ready, output),
            1 => self.read_channels::<2>(ready, output),
            _ => self.read_channels::<{ MAX_COUNTERS + 1 }>(ready, output),
        }
    }

    fn read_channels<const N: usize>(self, ready: Ready, output: &mut dyn Output) -> Result<()> {
        let Ready { slots, patched, probe_cost, launched_at } = ready;
        let (events, summary, sites) = (&self.profile.events, self.profile.summary, &patched.sites[..]);
        let schema = rows::schema(events, summary);
        let wanted: FxHashSet<&str> =
            schema.fields().iter().map(|field| field.name().as_str()).filter(|name| output.wants(name)).collect();
        let (provenance, wants) = (&Provenance::now(), &|name: &str| wanted.contains(name));
        let table = Table { events, channels: Some(self.channels), sites, provenance, launched_at, wants };
        let mut context = Context {
            probe_cost: std::array::from_fn(|channel| probe_cost.get(channel).copied().unwrap_or(0.0)),
            rejoins: patched.rejoins,
            sites: sites.len(),
            last_id: 0,
        };
        let mut collected = Collected::<N>::new(sites.len(), summary);
        // Each with its slot, and its last readings once it has ended.
        let mut threads: Vec<(usize, Thread<N>, Option<Vec<u64>>)> = Vec::new();
        let (mut pause, mut emitted_at, mut is_over) = (Duration::ZERO, Instant::now(), false);
        while !is_over || !threads.is_empty() {
            self.job.check_cancelled()?;
            let first = self.news.recv_timeout(pause);
            is_over = matches!(first, Err(RecvTimeoutError::Disconnected));
            for news in first.into_iter().chain(self.news.try_iter()) {
                match news {
                    News::Started { slot, process, task } => {
                        threads.push((slot, Thread::new(&context, process.as_raw(), task.as_raw(), launched_at), None))
                    }
                    News::Ended { slot, readings } => threads
                        .iter_mut()
                        .filter(|thread| thread.0 == slot)
                        .for_each(|thread| thread.2 = Some(readings.clone())),
                    News::Ready(_) => {}
                }
            }
            let mut most = 0;
            for at in (0..threads.len()).rev() {
                let (index, thread, last_readings) = &mut threads[at];
                let slot = slots.get(*index);
                let records = slot.unread();
                let count = records.len();
                thread.take(&mut context, records, &mut collected);
                slot.consume(count);
                most = most.max(count);
                if count == 0 && (last_readings.is_some() || is_over) {
                    let (index, thread, last_readings) = threads.swap_remove(at);
                    thread.finish(&last_readings.unwrap_or_default(), &mut collected);
                    // The supervisor may have ended.
                    let _ = self.freed.send(index);
                }
                if collected.waiting() >= BATCH_ROWS || emitted_at.elapsed() > MAX_DELAY {
                    collected.emit_calls(&table, output)?;
                    emitted_at = Instant::now();
                }
            }
            pause = match most as u64 {
                CHUNK => Duration::ZERO,
                // Each waking may take the program's CPU, so there are no more than it takes to keep up.
                _ => (pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
            };
        }
        collected.emit_calls(&table, output)?;
        collected.summary(&table)?.map_or(Ok(()), |batch| output.emit(batch))?;
        let cut_short: Vec<&str> = sites
            .iter()
            .zip(&collected.cut_short)
            .filter(|(_, cut)| **cut)
            .map(|(site, _)| site.name.as_str())
            .collect();
        if !cut_short.is_empty() {
            self.job.notice(format!(
                "some calls are measured only up to a tail call whose return cannot be seen (ended_by = 'jump'); \
                 -fno-optimize-sibling-calls avoids that: {}",
                super::some_of(&cut_short)
            ));
        }
        Ok(())
    }
}
