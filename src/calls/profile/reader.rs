//! Turns the records into rows while the program runs.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use perfql_base::columns::Provenance;
use perfql_base::{Job, Output, Result};
use perfql_linux::Pid;
use rustc_hash::FxHashSet;

use super::Profile;
use super::call_stack::{Context, Thread};
use super::collected::Collected;
use super::rows::{self, Table};
use super::session::{Ready, check_complete};
use super::values::Callers;
use crate::channels::Channels;
use crate::drain::{self, drain};
use crate::ring::{MAX_COUNTERS, Slot};
use crate::supervisor::LastReadings;

const BATCH_ROWS: usize = 8192;
/// A program that makes few calls still gives its rows this often.
const MAX_DELAY: Duration = Duration::from_millis(100);
/// The columns, besides times, that are right only if each entry is paired with its exit.
const OF_NESTING: [&str; 7] =
    ["parent_id", "depth", "finish", "result", "stored", "uncertainty", "exclusive_uncertainty"];

/// `N` is at least the number of channels.
struct Reader<'a, const N: usize> {
    context: Context<N>,
    collected: Collected<N>,
    callers: Option<Callers>,
    table: Table<'a>,
    output: &'a mut dyn Output,
    emitted_at: Instant,
    /// Whether the query reads more than which calls there were, and what they were given.
    needs_nesting: bool,
}

impl<const N: usize> Reader<'_, N> {
    fn emit_calls(&mut self) -> Result<()> {
        if self.needs_nesting {
            self.context.switches.check(self.table.sites, "functions")?;
        }
        let mut calls = self.collected.take_calls(&self.context.probe_cost);
        if let Some(callers) = &mut self.callers {
            for row in &mut calls {
                let (process, values) = (Pid::from_raw(row.thread.0), row.call.values.as_ref());
                row.caller = values.and_then(|values| callers.find(process, values.return_address));
            }
            perfql_base::check_mapped_files()?;
        }
        if !calls.is_empty() {
            self.output.emit(self.table.of_calls(&calls).into_batch()?)?;
        }
        self.emitted_at = Instant::now();
        Ok(())
    }
}

impl<const N: usize> drain::Reader for Reader<'_, N> {
    type Thread = Thread<N>;

    fn start(&mut self, process: Pid, task: Pid) -> Thread<N> {
        Thread::new(&self.context, process.as_raw(), task.as_raw())
    }

    fn take<'a>(&mut self, thread: &mut Thread<N>, records: impl Iterator<Item = &'a [AtomicU64]>) -> Result<()> {
        thread.take(&mut self.context, records, &mut self.collected);
        let is_due = self.collected.waiting() >= BATCH_ROWS || self.emitted_at.elapsed() > MAX_DELAY;
        if is_due { self.emit_calls() } else { Ok(()) }
    }

    fn check(&self, slot: Slot) -> Result<()> {
        check_complete(slot)
    }

    fn finish(&mut self, thread: Thread<N>, _: Slot, last: &LastReadings) -> Result<()> {
        thread.finish(&mut self.context, last, &mut self.collected);
        Ok(())
    }
}

impl Profile {
    /// Lets the program run, and emits the rows. It ends when the supervisor does.
    pub(super) fn read(&self, ready: Ready, channels: &Channels, job: &Job, output: &mut dyn Output) -> Result<()> {
        // Time alone, and time with cycles, are the usual cases, and get code of their own.
        let read = match channels.counters() {
            0 => Self::read_channels::<1>,
            1 => Self::read_channels::<2>,
            _ => Self::read_channels::<{ MAX_COUNTERS + 1 }>,
        };
        read(self, ready, channels, job, output)
    }

    fn read_channels<const N: usize>(
        &self,
        ready: Ready,
        channels: &Channels,
        job: &Job,
        output: &mut dyn Output,
    ) -> Result<()> {
        let Ready { slots, supervisor, design, sites, patches, values, gate, .. } = ready;
        let (integers, callers) = values.unzip();
        let (events, integers) = (&self.events, integers.as_deref());
        let schema = rows::schema(events, self.summary, self.has_arguments);
        let names = schema.fields().iter().map(|field| field.name().as_str());
        let wanted: FxHashSet<&str> = names.filter(|name| output.wants(name)).collect();
        let (provenance, wants) = (&Provenance::now(), &|name: &str| wanted.contains(name));
        let wants_times =
            events.shown.iter().map(|event| event.column.as_str()).chain(["exclusive", "ended_by"]).any(wants);
        let mut reader = Reader::<N> {
            context: Context::new(&design, channels, sites.len(), patches.rejoins()),
            collected: Collected::new(sites.len(), self.summary, std::array::from_fn(|at| channels.is_time(at))),
            callers: callers.filter(|_| wants("caller")),
            table: Table {
                events,
                channels: Some(channels),
                sites: &sites,
                integers,
                provenance,
                launched_at: gate.open(),
                wants,
            },
            output,
            emitted_at: Instant::now(),
            needs_nesting: wants_times || OF_NESTING.into_iter().any(wants),
        };
        drain(&slots, supervisor, &mut reader, job)?;
        reader.emit_calls()?;

        let Reader { mut collected, context, table, output, .. } = reader;
        if self.summary {
            output.emit(table.of_totals(&collected.summary(&context.probe_cost)).into_batch()?)?;
        }
        if wants_times {
            collected.report_times(&sites, context.probe_cost[0], "functions", job);
        }
        if wants("result") {
            collected.report_results(&sites, job);
        }
        Ok(())
    }
}
