//! Turns the records into rows while the program runs.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use perfql_base::columns::Provenance;
use perfql_base::{Job, Output, Result};
use perfql_linux::Pid;
use rustc_hash::FxHashSet;

use super::call_stack::{Context, Thread};
use super::rows::{self, Collected, Table};
use super::{Profile, Ready, some_of};
use crate::channels::Channels;
use crate::drain::{self, drain};
use crate::ring::{MAX_COUNTERS, Slot};
use crate::supervisor::{LastReadings, ToSupervisor};

const BATCH_ROWS: usize = 8192;
/// A program that makes few calls still gives its rows this often.
const MAX_DELAY: Duration = Duration::from_millis(100);

/// `N` is at least the number of channels.
struct Reader<'a, const N: usize> {
    context: Context<N>,
    collected: Collected<N>,
    table: Table<'a>,
    output: &'a mut dyn Output,
    emitted_at: Instant,
}

impl<const N: usize> drain::Reader for Reader<'_, N> {
    type Thread = Thread<N>;

    fn start(&mut self, process: Pid, task: Pid) -> Thread<N> {
        Thread::new(&self.context, process.as_raw(), task.as_raw(), self.table.launched_at)
    }

    fn take<'a>(&mut self, thread: &mut Thread<N>, records: impl Iterator<Item = &'a [AtomicU64]>) -> Result<()> {
        thread.take(&mut self.context, records, &mut self.collected);
        if self.collected.waiting() >= BATCH_ROWS || self.emitted_at.elapsed() > MAX_DELAY {
            self.collected.emit_calls(&self.table, self.output)?;
            self.emitted_at = Instant::now();
        }
        Ok(())
    }

    fn finish(&mut self, thread: Thread<N>, _: Slot, last: &LastReadings) -> Result<()> {
        thread.finish(&last.channels, &mut self.collected);
        Ok(())
    }
}

impl Profile {
    /// Emits the rows. It ends when the supervisor does.
    pub(super) fn read(
        &self,
        ready: Ready,
        channels: &Channels,
        supervisor: ToSupervisor,
        job: &Job,
        output: &mut dyn Output,
    ) -> Result<()> {
        // Time alone, and time with cycles, are the usual cases, and get code of their own.
        let read = match channels.counters() {
            0 => Self::read_channels::<1>,
            1 => Self::read_channels::<2>,
            _ => Self::read_channels::<{ MAX_COUNTERS + 1 }>,
        };
        read(self, ready, channels, supervisor, job, output)
    }

    fn read_channels<const N: usize>(
        &self,
        ready: Ready,
        channels: &Channels,
        supervisor: ToSupervisor,
        job: &Job,
        output: &mut dyn Output,
    ) -> Result<()> {
        let Ready { slots, patched, probe_cost, launched_at } = ready;
        let (events, sites) = (&self.events, &patched.sites[..]);
        let schema = rows::schema(events, self.summary);
        let names = schema.fields().iter().map(|field| field.name().as_str());
        let wanted: FxHashSet<&str> = names.filter(|name| output.wants(name)).collect();
        let (provenance, wants) = (&Provenance::now(), &|name: &str| wanted.contains(name));
        let mut reader = Reader::<N> {
            context: Context {
                probe_cost: std::array::from_fn(|channel| probe_cost.get(channel).copied().unwrap_or_default()),
                rejoins: patched.rejoins,
                sites: sites.len(),
                last_id: 0,
            },
            collected: Collected::new(sites.len(), self.summary),
            table: Table { events, channels: Some(channels), sites, provenance, launched_at, wants },
            output,
            emitted_at: Instant::now(),
        };
        drain(&slots, supervisor, &mut reader, job)?;

        let Reader { mut collected, table, output, .. } = reader;
        collected.emit_calls(&table, output)?;
        if let Some(summary) = collected.summary(&table)? {
            output.emit(summary)?;
        }
        let cut_short = sites.iter().zip(&collected.cut_short).filter(|(_, is_cut)| **is_cut);
        let cut_short: Vec<&str> = cut_short.map(|(site, _)| site.name.as_str()).collect();
        if !cut_short.is_empty() {
            job.notice(format!(
                "some calls are measured only up to a tail call whose return cannot be seen (ended_by = 'jump'); \
                 -fno-optimize-sibling-calls avoids that: {}",
                some_of(&cut_short)
            ));
        }
        Ok(())
    }
}
