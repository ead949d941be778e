//! `sampling` of a list of commands, or of several runs, whose rows say which command and run they are of.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use perfql_base::columns::{Columns, LIST_POSITION, LOCKSTEP, Provenance, batch_of};
use perfql_base::repetition::Runs;
use perfql_base::stacks::{integers, texts};
use perfql_base::{Job, Output, Result, fail};
use perfql_samples::names::Names;
use perfql_udf::stacks::without_clone_suffix;

use super::{Run, Sampling};
use crate::subject::Ready;

/// `precision` applies to the whole program, and to each function that has at least this share of its first run.
const LARGE_SHARE: f64 = 0.1;
/// The columns from which those costs are added up.
const COST_COLUMNS: [&str; 3] = ["event", "symbol", "period"];

#[derive(Default)]
struct Label<'a> {
    name: &'a str,
    run: u64,
    measurement_id: &'a str,
    position: usize,
    exit_code: Option<i64>,
    lockstep: bool,
}

impl Label<'_> {
    fn added_to(&self, samples: &RecordBatch) -> Result<RecordBatch> {
        let rows = vec![(); samples.num_rows()];
        let labels = Columns::of(&rows)
            .column("name", |_| self.name)
            .column("run", |_| self.run as i64)
            .column("measurement_id", |_| self.measurement_id)
            .column(LIST_POSITION, |_| self.position as i64)
            .column("exit_code", |_| self.exit_code)
            .column(LOCKSTEP, |_| self.lockstep)
            .into_batch()?;
        let fields = [samples, &labels].map(|batch| batch.schema_ref().fields().to_vec()).concat();
        Ok(batch_of(Arc::new(Schema::new(fields)), [samples.columns(), labels.columns()].concat(), rows.len())?)
    }
}

pub fn with_labels(samples: &SchemaRef) -> SchemaRef {
    let empty = RecordBatch::new_empty(Arc::clone(samples));
    Label::default().added_to(&empty).unwrap_or(empty).schema()
}

impl Sampling {
    pub(super) fn check_repetition(&self) -> Result<()> {
        let request = &self.request;
        if !request.is_repeated() {
            return Ok(());
        } else if request.subject.commands.is_empty() {
            fail!("runs and name go only with a command");
        } else if request.save.is_some() {
            fail!("a perf.data file holds one run of one command; to keep these rows, COPY them to a Parquet file");
        }
        if request.is_wall_clock && request.subject.repetition.lockstep {
            fail!("in lockstep a program is stopped for half of its life; sample wall-clock without lockstep");
        }
        match self.events.shown.iter().find(|event| event.is_about_scheduling()) {
            Some(event) if request.subject.repetition.lockstep => {
                fail!("the turns of lockstep cause {} too; sample it without lockstep", event.name)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn run_repeatedly(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        let subject = &self.request.subject;
        let (programs, provenance) = (subject.programs()?, Provenance::now());
        let wants_costs = subject.repetition.precision.is_some();
        let mut selection = self.everything.clone();
        selection.columns.retain(|own| output.wants(own.name()) || wants_costs && COST_COLUMNS.contains(&own.name()));
        let names = Arc::new(Names::new(job.clone()));
        let run_of = |position: usize| Run {
            name: &self.names[position],
            selection: &selection,
            names: &names,
            job,
            tracked: None,
        };
        let prepare = |position: usize| Ready::new(subject, programs[position].as_ref());

        let mut runs = Runs::new(subject.repetition, self.request.runs.unwrap_or(1), subject.launch.timeout);
        let (mut runner, mut watched) = (subject.repetition.runner(), BTreeSet::new());
        while let Some(run) = runs.next(job) {
            let recorded = runner.run_each(programs.len(), prepare, |position, ready, player| {
                let mut batches = Vec::new();
                Ok((self.sample(&run_of(position), ready, player, &mut batches)?, batches))
            })?;
            for (position, ((decoding, outcome), mut batches)) in recorded.into_iter().enumerate() {
                decoding.finish(&run_of(position), &mut batches)?;
                if wants_costs {
                    record_costs(&batches, position, &mut watched, &mut runs)?;
                }
                let exit_code = outcome.and_then(|outcome| outcome.exit_code());
                let (name, lockstep) = (&self.names[position], subject.repetition.lockstep);
                let label = Label { name, run, measurement_id: &provenance.id, position, exit_code, lockstep };
                batches.iter().try_for_each(|batch| output.emit(label.added_to(batch)?))?;
            }
        }
        Ok(())
    }
}

/// Notes the costs of one run. The first run to have any fills `watched` with what `precision` applies to.
fn record_costs(
    batches: &[RecordBatch],
    position: usize,
    watched: &mut BTreeSet<String>,
    runs: &mut Runs,
) -> Result<()> {
    // By event, and then by function. The whole program has no name.
    let mut costs = BTreeMap::<String, BTreeMap<Option<String>, f64>>::new();
    for batch in batches {
        let [events, symbols, periods] = COST_COLUMNS.map(|name| batch.schema_ref().index_of(name));
        let (events, symbols) = (texts(batch.column(events?))?, texts(batch.column(symbols?))?);
        for ((event, symbol), period) in events.iter().zip(&symbols).zip(&integers(batch.column(periods?))?) {
            let of_event = costs.entry(event.unwrap_or_default().into()).or_default();
            let function = symbol.map(|symbol| without_clone_suffix(symbol, |_| false).to_owned());
            for key in function.map(Some).into_iter().chain([None]) {
                *of_event.entry(key).or_default() += period.unwrap_or(1) as f64;
            }
        }
    }
    let is_first = watched.is_empty();
    for (event, of_event) in &costs {
        for (function, &cost) in of_event {
            let what = function.as_ref().map_or(event.clone(), |function| format!("{event} of {function}"));
            if is_first && cost >= LARGE_SHARE * of_event[&None] {
                watched.insert(what.clone());
            }
            if watched.contains(&what) {
                runs.record(&what, position, cost);
            }
        }
    }
    Ok(())
}
