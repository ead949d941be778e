//! The samples of another profiler's file, as the same batches that a recording gives.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use perfql_base::{Error, Job, Result, failure};

use super::{Contents, Format, MAX_FRAMES, Reader, Sample, too_deep};
use crate::batch::Batch;
use crate::decoder::{Extra, Pending, Row};
use crate::location_table::{LocationTable, NOWHERE};
use crate::overview::Total;
use crate::schema::{Column, FrameDetail, Selection};
use crate::texts::TextId;

/// One reading of a file.
pub(crate) struct Import {
    pub name: String,
    pub format: &'static dyn Format,
    reader: Box<dyn Reader>,
    table: LocationTable,
    pending: Pending,
    /// For each event, what the rows so far add up to.
    totals: BTreeMap<TextId, Total>,
    /// Whether some row so far may stand for several samples.
    has_merged_rows: bool,
}

fn in_file(name: &str, error: Error) -> Error {
    match error {
        Error::Cancelled => error,
        error => failure!("cannot read {name}: {error}"),
    }
}

impl Import {
    pub fn open(name: &str, format: &'static dyn Format, contents: &Contents, job: &Job) -> Result<Self> {
        let mut table = LocationTable::default();
        let reader = format.open(contents, &mut table, job).map_err(|error| in_file(name, error))?;
        Ok(Self {
            name: name.to_owned(),
            format,
            reader,
            table,
            pending: Pending::default(),
            totals: BTreeMap::new(),
            has_merged_rows: false,
        })
    }

    /// Appends the sample's stack to the pending ones. It has at least one frame, which may be unknown.
    fn next_sample(&mut self, job: &Job) -> Result<Option<Sample>> {
        job.check_cancelled()?;
        let (stacks, start) = (&mut self.pending.stacks, self.pending.rows.last().map_or(0, |row| row.stack_end));
        stacks.truncate(start as usize);
        let next = self.reader.next(&mut self.table, stacks, job).map_err(|error| in_file(&self.name, error))?;
        let Some(sample) = next else { return Ok(None) };
        if stacks.len() == start as usize {
            stacks.push(NOWHERE);
        }
        Ok(Some(sample))
    }

    pub fn next_batch(&mut self, selection: &Selection, job: &Job) -> Result<Option<RecordBatch>> {
        self.pending.clear();
        // Inlined calls are counted too, since a location may have any number of them.
        let mut batch_frames = 0;
        while !self.pending.is_full(selection) && batch_frames < MAX_FRAMES {
            let start = self.pending.rows.last().map_or(0, |row| row.stack_end as usize);
            let Some(sample) = self.next_sample(job)? else { break };
            let stack = &self.pending.stacks[start..];
            let frames: usize = stack.iter().map(|&location| self.table[location].frame_count()).sum();
            if frames > MAX_FRAMES {
                return Err(in_file(&self.name, too_deep()));
            }
            // The query applies the rest of the filter. This part decides whether it is told that it mixes events.
            let event = self.table.texts.text(sample.event);
            if selection.filter.events.as_ref().is_some_and(|wanted| !wanted.iter().any(|name| name == event)) {
                continue;
            }
            batch_frames += frames;
            let Sample { event, period, merged, time, pid, tid, comm, cpu, ip } = sample;
            let (leaf, stack_end) = (stack[0], self.pending.stacks.len() as u32);
            self.totals.entry(event).or_default().add(merged, period);
            self.pending.rows.push(Row { event, comm, leaf, stack_end, period });
            self.pending.extras.push(Extra { time, pid, tid, cpu, ip, ..Extra::default() });
            self.pending.merged.push(merged);
            self.has_merged_rows |= merged != Some(1);
        }
        let Some(last) = self.pending.rows.last() else { return Ok(None) };
        self.pending.stacks.truncate(last.stack_end as usize);
        let mut selection = selection.clone();
        // These files give no function's address, so only its source file tells it from others of its name.
        if selection.frames == FrameDetail::Functions {
            selection.frames = FrameDetail::FunctionsAndSources;
        }
        let recording = self.table.texts.id(&self.name);
        Ok(Some(Batch::new(&self.pending, &mut self.table, recording).build(&selection)?))
    }

    /// Of the rows so far, in the order in which the file names its events.
    pub fn totals(&self) -> impl Iterator<Item = (&str, Total)> {
        self.totals.iter().map(|(&event, &total)| (self.table.texts.text(event), total))
    }

    pub fn is_truncated(&self) -> bool {
        self.reader.is_truncated()
    }

    /// For after the last batch.
    pub fn report(&self, selection: &Selection, job: &Job) {
        if self.has_merged_rows && !selection.has(&[Column::Period, Column::Merged]) {
            job.notice(format!(
                "{}: a row adds up the samples of one stack, so count(*) does not count them. Use sum(period) for the \
                 cost, or sum(merged) for the samples",
                self.name
            ));
        }
        for notice in self.reader.notices() {
            job.notice(format!("{}: {notice}", self.name));
        }
    }
}
