//! `recording(path)`: what each event of a recording amounts to, and where it was made.

use std::ops::ControlFlow;

use arrow::array::RecordBatch;
use arrow::datatypes::Fields;
use perfql_base::access::Access;
use perfql_base::columns::Columns;
use perfql_base::entry::Entry;
use perfql_base::{Job, Result};
use perfql_perfdata::{Ending, Metadata, Recording};

use super::decoder::signed;
use super::imported::Import;
use super::input::{self, Input, Opened};
use super::schema::{Column, Selection};

/// What an event's rows add up to. A sum is `None` if a part of it is unknown.
#[derive(Clone, Copy)]
pub(super) struct Total {
    samples: Option<i64>,
    period: Option<i64>,
}

impl Default for Total {
    fn default() -> Self {
        Self { samples: Some(0), period: Some(0) }
    }
}

impl Total {
    #[inline]
    pub fn add(&mut self, samples: Option<i64>, period: Option<i64>) {
        let sum = |sum: Option<i64>, more: Option<i64>| Some(sum?.saturating_add(more?));
        *self = Self { samples: sum(self.samples, samples), period: sum(self.period, period) };
    }
}

fn totals(recording: &Recording, job: &Job) -> perfql_perfdata::Result<Vec<Total>> {
    let mut totals = vec![Total::default(); recording.events.list().len()];
    for chunk in (0..recording.chunk_count()).take_while(|_| !job.cancel.is_requested()) {
        recording.read_chunk(chunk).read(&recording.events, |sample| {
            totals[sample.event].add(Some(1), sample.period.map(signed));
            ControlFlow::Continue(())
        })?;
    }
    Ok(totals)
}

/// Other profilers' files leave out most of it.
#[derive(Default)]
struct Row<'a> {
    recording: &'a str,
    metadata: Option<&'a Metadata>,
    is_truncated: bool,
    event: &'a str,
    total: Total,
    lost: Option<u64>,
    throttled: Option<u64>,
    frequency: Option<u64>,
}

fn columns<'a>(rows: &'a [Row<'a>]) -> Columns<'a, Row<'a>> {
    let about = |row: &Row<'a>| row.metadata;
    Columns::of(rows)
        .column("event", |row| row.event)
        .column("samples", |row| row.total.samples)
        .column("period", |row| row.total.period)
        .column("lost", |row| row.lost.map(signed))
        .column("throttled", |row| row.throttled.map(signed))
        .column("frequency", |row| row.frequency.map(signed))
        .column("host", |row| about(row)?.host.as_deref())
        .column("cpu_model", |row| about(row)?.cpu_model.as_deref())
        .column("architecture", |row| about(row)?.architecture.as_deref())
        .column("kernel", |row| about(row)?.kernel_release.as_deref())
        .column("command_line", |row| Some(about(row)?.command_line.join(" ")).filter(|line| !line.is_empty()))
        .column("perf_version", |row| about(row)?.perf_version.as_deref())
        .column("truncated", |row| row.is_truncated)
        .column("recording", |row| row.recording)
}

pub fn overview_fields() -> Fields {
    columns(&[]).schema().fields().clone()
}

pub fn overview(file: &Entry, access: &Access, job: &Job) -> Result<RecordBatch> {
    match Input::open(file, access, job)? {
        Input::PerfData(opened) => of_recording(&opened, job),
        Input::Imported(mut import) => of_import(&mut import, job),
    }
}

fn of_recording(Opened { name, recording, .. }: &Opened, job: &Job) -> Result<RecordBatch> {
    let totals = totals(recording, job).map_err(|error| input::unreadable(name, error))?;
    job.check_cancelled()?;
    let mut rows = Vec::new();
    for (index, (event, total)) in recording.events.list().iter().zip(totals).enumerate() {
        let lost = recording.losses.lost(index);
        if !event.attr.is_dummy() || total.samples != Some(0) || lost > 0 {
            rows.push(Row {
                recording: name,
                metadata: Some(&recording.metadata),
                is_truncated: recording.ending != Ending::Whole,
                event: &event.name,
                total,
                lost: Some(lost),
                throttled: Some(recording.losses.throttled(index)),
                frequency: event.attr.frequency().filter(|&frequency| frequency > 0),
            });
        }
    }
    columns(&rows).into_batch()
}

fn of_import(import: &mut Import, job: &Job) -> Result<RecordBatch> {
    let selection = Selection { columns: vec![Column::Merged], ..Selection::everything() };
    while import.next_batch(&selection, job)?.is_some() {}
    import.report(&selection, job);
    let (recording, is_truncated) = (import.name.as_str(), import.is_truncated());
    let row = |(event, total)| Row { recording, is_truncated, event, total, ..Row::default() };
    columns(&import.totals().map(row).collect::<Vec<_>>()).into_batch()
}
