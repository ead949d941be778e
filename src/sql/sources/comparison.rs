//! `runs`, `summary` and `compare`.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use perfql_base::units::Unit;
use perfql_base::{Error, Job, lock};
use perfql_tables::comparison::{Compare, Event, Needs, Observations, events_of, summarize};
use perfql_tables::format::Runs;

use super::common::{FOLDERS, LOCAL, files};
use super::stacks::{are_samples, costs_by_run};
use crate::arguments::{Argument, Arguments};
use crate::declaration::{Bound, Effect, Offer, Parameter, Source};
use crate::error::external;
use crate::functions::statistics::DEFAULT_ALPHA;
use crate::provider::DerivedTable;

const ROWS: Parameter =
    Parameter::required("rows", "A table's name, a subquery, a source call, or the path of saved runs.").rows();
const EVENTS: Parameter =
    Parameter::optional("events", "By default, every event that the rows have.").offering(Offer::Events);
const SETTING: (&str, &str) = ("mode, config, data", "The series; NULL where the rows lack them.");
const INPUTS: (&str, &str) = ("call, inputs", "The number of a replayed call, and the pool or the real calls as text.");

pub static RUNS: Source = Source {
    name: "runs",
    description: "The rows that `save` wrote, with columns united by name. It also reads `perf stat -x` and `-j`, the \
                  JSON of Google Benchmark and hyperfine, and Criterion's folder.",
    parameters: &[&[Parameter::required("path", "A file, folder or pattern, or a list of them."), LOCAL]],
    columns: &[
        &[
            ("SAVED", "Every column of any of the files; NULL in the rows of those that lack it."),
            ("list_position", "Only for a list of paths: which of them the row is from, counted from 0."),
        ],
        FOLDERS,
    ],
    units: super::common::measured_unit,
    example: "SELECT name, measured_at, p50(cycles / operations) FROM runs('saved') GROUP BY ALL",
    effect: Effect::Reads,
    bind: |arguments| files(Runs::default(), arguments),
};

pub static SUMMARY: Source = Source {
    name: "summary",
    description: "The spread of each series and event, for one operation.",
    parameters: &[&[ROWS, EVENTS]],
    columns: &[&[
        ("name", "What was measured."),
        SETTING,
        (
            "event, unit, source",
            "What the figures count, and how that was obtained. The unit is NULL where it is not known.",
        ),
        ("operations", "The denominator: the median number of operations in a sample."),
        ("n", "The samples, or the runs of `counting`, that have a value."),
        ("min, p10, p50, p90, p99, max", "For one operation, among the rows."),
        ("mean", "Of the rows; for real calls and other stateful targets, weighted by their operations."),
        ("cost", "The figure to quote: the mean for real calls and other stateful targets, and otherwise `p50`."),
        ("in_place", "What a replayed call took in its program: the median over the runs."),
        ("total_operations", "How many operations the rows cover."),
        INPUTS,
        ("symbol", "Only for a suite: the function."),
    ]],
    units: |_| None,
    example: "FROM summary(benchmark('a.out:fizz_buzz'))",
    effect: Effect::Reads,
    bind: |arguments| {
        let events = events(arguments)?;
        over_observations("summary", arguments, Needs::of_summary(&events), move |rows, job| {
            summarize(rows, &events, job)
        })
    },
};

pub static COMPARE: Source = Source {
    name: "compare",
    description: "Each name against a baseline, for one operation, with the process as the unit. It pairs the processes \
                  of one list. Over samples, it compares each function.",
    parameters: &[&[
        ROWS,
        Parameter::optional("baseline", "A name. By default the one that was measured first; in a list, the first."),
        EVENTS,
        Parameter::optional("alpha", "The level of the tests and of the interval: 0.05."),
    ]],
    columns: &[&[
        ("baseline, candidate", "The two names."),
        SETTING,
        ("event, source", "An event whose sources differ is not compared."),
        ("n_baseline, n_candidate", "Processes."),
        ("baseline_value, candidate_value", "For one operation: the mean over the processes."),
        ("change, ci_low, ci_high", "0.05 is 5% more. An unpaired interval includes the drift."),
        (
            "p_mean, p_gmean, p_value",
            "Of the two tests, and the larger. For a suite or for samples, that and the interval are corrected for the number of tests.",
        ),
        ("significant", "Whether the verdict is `lower` or `higher`."),
        ("method", "`paired` or `unpaired`."),
        ("drift", "If unpaired, the change that is put down to the machine."),
        (
            "verdict",
            "`lower`, `higher`, `no measurable difference` or `inconclusive`, which it always is if a run failed.",
        ),
        INPUTS,
        (
            "code_changed",
            "Whether the function's instructions differ; for `benchmark`, also those of what it calls. NULL where that is not known.",
        ),
        ("symbol", "Only for a suite or for samples: the function."),
        ("cost", "Only for samples: `self`, or where there are stacks also `total`."),
    ]],
    units: |column| ["change", "ci_low", "ci_high", "drift"].contains(&column).then_some(Unit::Share),
    example: "FROM compare(benchmark(['a.old:fizz_buzz', 'a.new:fizz_buzz'], name => ['old', 'new']))",
    effect: Effect::Reads,
    bind: |arguments| {
        let alpha = |alpha: &Argument| match alpha.number()? {
            level if level > 0.0 && level < 1.0 => Ok(level),
            _ => alpha.must_be("between 0 and 1"),
        };
        let compare = Compare {
            baseline: arguments.read("baseline", Argument::text)?,
            alpha: arguments.read("alpha", alpha)?.unwrap_or(DEFAULT_ALPHA),
        };
        if are_samples(arguments.rows("rows")?) {
            let events = arguments.read("events", Argument::texts)?;
            let compute = move |states: &RecordBatch, job: &Job| compare.functions(states, events.as_deref(), job);
            let input = costs_by_run(arguments)?;
            let schema = compute(&no_rows_of(&input), &Job::default()).map_err(external)?.schema();
            return Ok(Bound::Table(Arc::new(DerivedTable::computed(
                "compare",
                schema,
                input,
                &arguments.host,
                compute,
            ))));
        }
        let events = events(arguments)?;
        over_observations("compare", arguments, Needs::of_comparison(&events), move |rows, job| {
            compare.measurements(rows, &events, job)
        })
    },
};

fn events(arguments: &Arguments) -> Result<Vec<Event>> {
    let named = arguments.read("events", Argument::texts)?;
    let rows = arguments.rows("rows")?;
    events_of(rows.schema().as_arrow(), named.as_deref(), &lock(&arguments.host.units).of(rows)).map_err(external)
}

fn no_rows_of(plan: &LogicalPlan) -> RecordBatch {
    RecordBatch::new_empty(Arc::clone(plan.schema().inner()))
}

/// A table that `compute` makes from what it needs of the rows. Over no rows, it gives the schema.
fn over_observations(
    function: &'static str,
    arguments: &Arguments,
    needs: Needs,
    compute: impl Fn(&Observations, &Job) -> Result<RecordBatch, Error> + Send + Sync + 'static,
) -> Result<Bound> {
    let rows = arguments.rows("rows")?;
    let input = LogicalPlanBuilder::from(rows.clone()).select(needs.columns_of(rows.schema().as_arrow()))?.build()?;
    let nothing = needs.compact(&no_rows_of(&input)).map_err(external)?;
    let own_needs = needs.clone();
    let compute = move |batches, job: &Job| compute(&Observations::new(&own_needs, batches)?, job);
    let schema = compute(vec![nothing], &Job::default()).map_err(external)?.schema();
    let reduce = move |batch: &RecordBatch| {
        let compacted = needs.compact(batch)?;
        let bytes = compacted.size();
        Ok((compacted, bytes))
    };
    Ok(Bound::Table(Arc::new(DerivedTable::reduced(function, schema, input, &arguments.host, reduce, compute))))
}
