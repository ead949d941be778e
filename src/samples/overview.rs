//! `recording(path)`: what each event of a recording amounts to, and where it was made.

use std::ops::ControlFlow;

use arrow::array::RecordBatch;
use arrow::datatypes::Fields;
use perfql_base::access::Access;
use perfql_base::columns::Columns;
use perfql_base::entry::Entry;
use perfql_base::{Job, Result};
use perfql_perfdata::{Ending, Event, Recording};

use super::decoder::signed;
use super::input::{self, Opened};

#[derive(Clone, Copy, Default)]
struct Total {
    samples: u64,
    period: u64,
    lacks_periods: bool,
}

fn totals(recording: &Recording, job: &Job) -> perfql_perfdata::Result<Vec<Total>> {
    let mut totals = vec![Total::default(); recording.events.list().len()];
    for chunk in (0..recording.chunk_count()).take_while(|_| !job.cancel.is_requested()) {
        recording.read_chunk(chunk).read(&recording.events, |sample| {
            let total = &mut totals[sample.event];
            total.samples += 1;
            total.period = total.period.saturating_add(sample.period.unwrap_or(0));
            total.lacks_periods |= sample.period.is_none();
            ControlFlow::Continue(())
        })?;
    }
    Ok(totals)
}

struct Row<'a> {
    opened: &'a Opened,
    event: &'a Event,
    total: Total,
    lost: u64,
    throttled: u64,
}

fn columns<'a>(rows: &'a [Row<'a>]) -> Columns<'a, Row<'a>> {
    let about = |row: &Row<'a>| &row.opened.recording.metadata;
    Columns::of(rows)
        .column("event", |row| row.event.name.as_str())
        .column("samples", |row| signed(row.total.samples))
        .column("period", |row| (!row.total.lacks_periods).then(|| signed(row.total.period)))
        .column("lost", |row| signed(row.lost))
        .column("throttled", |row| signed(row.throttled))
        .column("frequency", |row| row.event.attr.frequency().filter(|&frequency| frequency > 0).map(signed))
        .column("host", |row| about(row).host.as_deref())
        .column("cpu_model", |row| about(row).cpu_model.as_deref())
        .column("architecture", |row| about(row).architecture.as_deref())
        .column("kernel", |row| about(row).kernel_release.as_deref())
        .column("command_line", |row| Some(about(row).command_line.join(" ")).filter(|line| !line.is_empty()))
        .column("perf_version", |row| about(row).perf_version.as_deref())
        .column("truncated", |row| row.opened.recording.ending != Ending::Whole)
        .column("recording", |row| row.opened.name.as_str())
}

pub fn overview_fields() -> Fields {
    columns(&[]).schema().fields().clone()
}

pub fn overview(file: &Entry, access: &Access, job: &Job) -> Result<RecordBatch> {
    let opened = &Opened::new(file, access, job)?;
    let Recording { events, losses, .. } = &opened.recording;
    let totals = totals(&opened.recording, job).map_err(|error| input::unreadable(&opened.name, error))?;
    job.check_cancelled()?;
    let row = |(index, (event, total))| Row {
        opened,
        event,
        total,
        lost: losses.lost(index),
        throttled: losses.throttled(index),
    };
    let rows = events.list().iter().zip(totals).enumerate().map(row);
    let rows: Vec<_> = rows.filter(|row| !row.event.attr.is_dummy() || row.total.samples > 0 || row.lost > 0).collect();
    columns(&rows).into_batch()
}
