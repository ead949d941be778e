//! `during`: gives each row the tracked call around it, and keeps the probes out of the rows.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, RecordBatch, StructArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{Field, Schema, SchemaRef};
use perfql_base::columns::{Columns, batch_of};
use perfql_base::{Job, Output, Result, fail};
use perfql_calls::timeline::{Awaited, TimedCall};
use perfql_calls::{Site, Tracked};
use perfql_linux::clocks::monotonic_now;
use perfql_perfdata::{Events, Sample, ThreadState, translate_addresses};

use super::rounds::Round;
use super::{Request, Run, Sampling};
use crate::subject::{Ready, Subject};

/// The event of which each tracked call is a row.
pub const CALLS: &str = "calls";
const COLUMN: &str = "during";
/// A row may be about a moment this long before the records that give rise to it.
const HINDSIGHT: Duration = Duration::from_millis(50);
/// A smaller share of samples in the probes is not worth a notice.
const NOTABLE_SHARE: f64 = 0.05;
const BATCH_ROWS: usize = 8192;

/// The call around each of some rows.
type Around = Vec<Option<Awaited>>;

pub struct During<'a> {
    tracked: &'a Tracked<'a>,
    /// That of the samples.
    schema: SchemaRef,
    started: u64,
    /// Of the rows that the decoder has, and of those that wait for their names.
    decoded: Around,
    waiting: VecDeque<Option<Awaited>>,
    /// Batches of which a call is still open, each with the first row that may be in one.
    held: Vec<(RecordBatch, Around, usize)>,
    /// How many samples were taken of running threads, and how many of those in the probes.
    samples: u64,
    in_probes: u64,
}

fn column_of(calls: &[Option<&TimedCall>], sites: &[Site]) -> ArrayRef {
    let fields = Columns::of(calls)
        .column("call_id", |call| call.map(|call| call.id))
        .column("name", |call| call.map(|call| sites[call.site as usize].name.as_str()))
        .column("start", |call| call.map(|call| call.start as i64))
        .column("duration_time", |call| call.and_then(|call| call.duration))
        .column("outermost_id", |call| call.map(|call| call.outermost));
    let (fields, arrays, _) = StructArray::from(fields.into_struct().to_data()).into_parts();
    Arc::new(StructArray::new(fields, arrays, Some(calls.iter().map(Option::is_some).collect())))
}

/// The schema of samples, with the column.
pub fn with_column(samples: &Schema) -> SchemaRef {
    let own = Arc::new(Field::new(COLUMN, column_of(&[], &[]).data_type().clone(), true));
    Arc::new(Schema::new([&samples.fields()[..], &[own]].concat()))
}

impl<'a> During<'a> {
    pub fn new(tracked: &'a Tracked<'a>, schema: SchemaRef) -> Self {
        let (decoded, waiting, held) = Default::default();
        Self { tracked, schema, started: monotonic_now(), decoded, waiting, held, samples: 0, in_probes: 0 }
    }

    /// Moves the samples in displaced instructions back to where those belong, so that they are named and unwound as usual.
    pub fn translate(&self, events: &Events, round: &mut Round) {
        let stand_ins = &self.tracked.timeline.stand_ins;
        translate_addresses(events, Arc::make_mut(round).as_mut_slice(), |address| stand_ins.get(&address).copied());
    }

    /// For before the samples up to a time are decoded.
    pub fn wait_until(&self, time: u64) {
        self.tracked.timeline.wait_until(time);
    }

    /// Whether a sample is one of the probes' own, which gives no row.
    pub fn leaves_out(&mut self, sample: &Sample) -> bool {
        let address = sample.user_address(std::env::consts::ARCH);
        let is_in_probe = address.is_some_and(|address| self.tracked.timeline.is_in_stubs(address));
        if sample.state.is_none_or(|state| state == ThreadState::Running) {
            self.samples += 1;
            self.in_probes += u64::from(is_in_probe);
        }
        is_in_probe
    }

    /// For each sample that was offered to the decoder.
    pub fn add(&mut self, sample: &Sample, was_taken: bool) {
        let call = sample.task.and_then(|(_, thread)| self.tracked.timeline.around(thread, sample.moment));
        if was_taken { self.decoded.push(call) } else { self.waiting.push_back(call) }
    }

    /// For each waiting sample that was offered again, in their order.
    pub fn add_again(&mut self, was_taken: bool) {
        let call = self.waiting.pop_front().flatten();
        if was_taken { self.decoded.push(call) } else { self.waiting.push_back(call) }
    }

    /// Takes the rows that the decoder had.
    pub fn hold(&mut self, batch: RecordBatch) {
        self.held.push((batch, std::mem::take(&mut self.decoded), 0));
    }

    /// For after the samples up to a time are decoded: emits the rows whose calls have all ended.
    pub fn release(&mut self, decoded_until: u64, output: &mut dyn Output) -> Result<()> {
        let (timeline, sites) = (self.tracked.timeline, self.tracked.sites);
        timeline.forget_before(decoded_until.saturating_sub(HINDSIGHT.as_nanos() as u64));
        let is_whole = |(_, calls, first_open): &mut (RecordBatch, Around, usize)| {
            let has_ended = |call: &&Option<Awaited>| call.as_ref().is_none_or(|call| call.get().is_some());
            *first_open += calls[*first_open..].iter().take_while(has_ended).count();
            *first_open == calls.len()
        };
        for (batch, calls, _) in self.held.extract_if(.., is_whole) {
            let calls = Vec::from_iter(calls.iter().map(|call| call.as_ref()?.get()));
            let columns = [batch.columns(), &[column_of(&calls, sites)]].concat();
            output.emit(batch_of(with_column(batch.schema_ref()), columns, calls.len())?)?;
        }
        let mut ended = timeline.take_ended();
        ended.retain(|call| call.start >= self.started);
        ended.chunks(BATCH_ROWS).try_for_each(|calls| output.emit(self.rows_of(calls)?))
    }

    /// The rows of the event [`CALLS`].
    fn rows_of(&self, calls: &[TimedCall]) -> Result<RecordBatch> {
        let site = |call: &TimedCall| &self.tracked.sites[call.site as usize];
        let known = Columns::of(calls)
            .column("event", |_| CALLS)
            .column("time", |call| call.start as i64)
            .column("period", |_| 1i64)
            .column("pid", |call| i64::from(call.process))
            .column("tid", |call| i64::from(call.thread))
            .column("file", |call| &*site(call).file)
            .column("address", |call| site(call).address.0)
            .column("symbol", |call| site(call).symbol.as_deref())
            .array(COLUMN, column_of(&Vec::from_iter(calls.iter().map(Some)), self.tracked.sites))
            .into_batch()?;
        let schema = with_column(&self.schema);
        let column = |field: &Arc<Field>| match known.column_by_name(field.name()) {
            Some(column) => cast(column, field.data_type()),
            None => Ok(new_null_array(field.data_type(), calls.len())),
        };
        let columns = schema.fields().iter().map(column).collect::<Result<_, _>>()?;
        Ok(batch_of(schema, columns, calls.len())?)
    }

    pub fn report(&self, job: &Job) {
        let share = self.in_probes as f64 / self.samples as f64;
        if share >= NOTABLE_SHARE {
            job.notice(format!(
                "{:.0}% of the samples were in the probes, and are left out. Longer functions cost less to track",
                100.0 * share
            ));
        }
    }
}

pub fn check(request: &Request, wants_calls: bool) -> Result<()> {
    let subject = &request.subject;
    if request.during.is_none() && wants_calls {
        fail!("the event {CALLS} gives the calls of the functions that during names; add that");
    } else if request.during.is_none() {
        return Ok(());
    } else if request.is_repeated() || subject.all_cpus || subject.pids.len() > 1 || subject.has_children {
        fail!("during goes with one run of one command, or with one pid and no children");
    } else if request.save.is_some() {
        fail!("a perf.data file cannot hold calls; to keep these rows, COPY them to a Parquet file");
    }
    Ok(())
}

impl Sampling {
    /// Patches the subject, and then samples it as a process that is there already.
    pub(super) fn run_during(&self, functions: &[String], run: &Run, output: &mut dyn Output) -> Result<()> {
        let asked = &self.request.subject;
        let to_track = match asked.pids.first() {
            Some(&pid) => perfql_calls::Subject::Process { pid, duration: None },
            None => {
                let (text, launch) = (asked.commands[0].clone(), Box::new(asked.launch.clone()));
                perfql_calls::Subject::Command { text, launch, duration: None }
            }
        };
        perfql_calls::track(&to_track, functions, self.wants_calls, run.job, |tracked| {
            let subject = Subject { pids: vec![tracked.process], duration: asked.duration, ..Subject::default() };
            let run = Run { tracked: Some(tracked), ..*run };
            let (decoding, _) = self.sample(&run, Ready::new(&subject, None)?, None, output)?;
            decoding.finish(&run, output)
        })
    }
}
