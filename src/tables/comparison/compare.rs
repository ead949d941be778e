//! `compare`: matches series, reduces each process to one value, and has the verdict explained.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{Float64Array, RecordBatch, StringArray};
use perfql_base::columns::Columns;
use perfql_base::units::Unit;
use perfql_base::{Job, Result, fail};
use perfql_udf::difference::Difference;
use perfql_udf::robust::{mean_without_outliers, median};
use perfql_udf::verdict::{Context, Judgement, Verdict, judge_apart, judge_pairs};

use super::observations::{
    Event, EventValues, Group, Observation, Observations, ProcessKey, mean_of_operations, number_at, value_at,
};
use crate::format::LIST_POSITION;

const IN_LOCKSTEP: &str = "Measure them in lockstep, with benchmark([a, b]) or counting([a, b])";

#[derive(Clone)]
pub struct Compare {
    pub baseline: Option<String>,
    pub events: Vec<Event>,
    pub alpha: f64,
}

struct Row<'a> {
    groups: [&'a Group; 2],
    event: &'a str,
    source: Option<String>,
    inputs: Vec<String>,
    runs: [usize; 2],
    judged: Judgement,
    /// `None` if the processes are paired.
    drift: Option<f64>,
}

/// One side's observations of one event, by process.
type Processes<'a> = BTreeMap<ProcessKey<'a>, Vec<Observation>>;

impl Compare {
    /// With no rows, it gives the schema.
    pub fn run(&self, batch: &RecordBatch, job: &Job) -> Result<RecordBatch> {
        let observations = Observations::of(batch)?;
        let groups = in_order_of_measuring(&observations, job)?;
        let names: Vec<&str> = groups.iter().map(|group| group.name.as_str()).collect();
        let distinct = || Vec::from_iter(BTreeSet::from_iter(names.iter().copied())).join(", ");
        let baseline = self.baseline.as_deref().or(names.first().copied()).unwrap_or_default();
        if names.is_empty() {
            job.notice("there is nothing to compare: the input has no rows");
        } else if !names.contains(&baseline) {
            fail!("no rows are named '{baseline}'. The names are: {}", distinct());
        } else if names.iter().all(|name| *name == baseline) {
            job.notice(format!("there is nothing to compare: all rows have the one name '{baseline}'. {IN_LOCKSTEP}"));
        }

        let comparer = Comparer::new(&observations, self.alpha, job);
        let values: Vec<EventValues> = self.events.iter().map(|event| observations.event(&event.column)).collect();
        let mut rows = Vec::new();
        for candidate in groups.iter().filter(|group| group.name != baseline) {
            let mut of_baseline = groups.iter().filter(|group| group.name == baseline);
            let Some(base) = of_baseline.clone().find(|group| group.setting == candidate.setting) else {
                job.notice(unmatched(candidate, of_baseline.next()));
                continue;
            };
            rows.extend(
                self.events
                    .iter()
                    .zip(&values)
                    .filter_map(|(event, values)| comparer.compare([base, candidate], event, values)),
            );
        }
        columns(&observations, &rows)?.into_batch()
    }
}

/// In the order of the list of paths that they were read from, and then of time.
///
/// If all rows share one name but not one measurement, as after a rebuild, the measurements are the candidates.
fn in_order_of_measuring(observations: &Observations, job: &Job) -> Result<Vec<Group>> {
    let (times, positions) = (observations.texts("measured_at"), observations.numbers("harness.position"));
    let places_in_list = observations.numbers(LIST_POSITION);
    let place = |numbers: &Float64Array, row: usize| number_at(numbers, row).map(|number| number as i64);
    let sorted = |mut groups: Vec<Group>| {
        groups.sort_by_cached_key(|group| {
            group
                .rows
                .iter()
                .map(|row| (place(&places_in_list, *row), value_at(&times, *row), place(&positions, *row)))
                .min()
        });
        groups
    };
    let groups = observations.groups(None)?;
    let by_measurement = observations.groups(Some("measurement_id"))?;
    if by_measurement.len() == groups.len() || groups.iter().any(|group| group.name != groups[0].name) {
        return Ok(sorted(groups));
    }
    job.notice(format!(
        "all rows are named '{}', so its measurements are numbered in order and compared",
        groups[0].name
    ));
    let (ids, mut seen, mut groups) = (observations.texts("measurement_id"), Vec::new(), sorted(by_measurement));
    for group in &mut groups {
        let id = value_at(&ids, group.rows[0]);
        seen.extend((!seen.contains(&id)).then_some(id));
        group.name += &format!("#{}", seen.iter().take_while(|earlier| **earlier != id).count() + 1);
    }
    Ok(groups)
}

fn unmatched(candidate: &Group, baseline: Option<&Group>) -> String {
    let (name, setting) = baseline.map_or(("", ""), |baseline| (&baseline.name, &baseline.setting));
    let only_in = |own: &str, other: &str| {
        let parts: Vec<&str> = own.split(' ').filter(|part| !other.split(' ').any(|theirs| theirs == *part)).collect();
        if parts.concat().is_empty() { "none of that".into() } else { parts.join(" ") }
    };
    format!(
        "a series of '{}' matches none of '{name}' in mode, config, data and call: it has {}, and the baseline's first has {}",
        candidate.name,
        only_in(&candidate.setting, setting),
        only_in(setting, &candidate.setting)
    )
}

struct Comparer<'a> {
    alpha: f64,
    job: &'a Job,
    samples: Float64Array,
    exit_codes: Float64Array,
    cpu_models: StringArray,
    pools: StringArray,
    build_ids: StringArray,
    methods: StringArray,
    clock_rates: Float64Array,
    canaries: Float64Array,
    sensitivities: Float64Array,
}

impl<'a> Comparer<'a> {
    fn new(rows: &Observations, alpha: f64, job: &'a Job) -> Self {
        Self {
            alpha,
            job,
            samples: rows.numbers("sample"),
            exit_codes: rows.numbers("exit_code"),
            cpu_models: rows.texts("cpu_model"),
            pools: rows.texts("inputs"),
            build_ids: rows.texts("build_id"),
            methods: rows.texts("harness.method"),
            clock_rates: rows.numbers("harness.ghz"),
            canaries: rows.numbers("harness.canary"),
            sensitivities: rows.numbers("harness.sensitivity"),
        }
    }

    fn compare<'r>(&self, groups: [&'r Group; 2], event: &'r Event, values: &EventValues) -> Option<Row<'r>> {
        let (event, unit) = (event.column.as_str(), event.unit);
        let [baseline, candidate] = groups.map(|group| &group.name);
        let observed = groups.map(|group| values.observe(&group.rows));
        match observed.each_ref().map(Vec::is_empty) {
            [false, false] => {}
            [true, true] => return None,
            [in_baseline, _] => {
                self.job.notice(format!(
                    "{event} is not compared: '{}' has no values of it",
                    if in_baseline { baseline } else { candidate }
                ));
                return None;
            }
        }
        let all = |texts: &StringArray, sides: &[Vec<Observation>]| {
            Vec::from_iter(
                sides
                    .iter()
                    .flatten()
                    .filter_map(|one| value_at(texts, one.row).map(str::to_owned))
                    .collect::<BTreeSet<_>>(),
            )
        };
        let sources = all(&values.sources, &observed);
        if sources.len() > 1 {
            self.job.notice(format!(
                "{event} of '{baseline}' and '{candidate}' is not compared: its sources differ ({})",
                sources.join(", ")
            ));
            return None;
        }
        let inputs = all(&self.pools, &observed);
        if inputs.len() > 1 {
            self.job.notice(format!(
                "'{baseline}' and '{candidate}' ran on different inputs; give both the same, with data, inputs or args"
            ));
        }
        for (group, _) in groups.iter().zip(observed.chunks(1)).filter(|(_, side)| all(&self.build_ids, side).len() > 1)
        {
            self.job.notice(format!(
                "the rows named '{}' are of several builds, which are pooled; save each under its own name",
                group.name
            ));
        }

        let processes = observed.each_ref().map(|side| {
            let mut processes = Processes::new();
            side.iter().for_each(|one| processes.entry(values.process_of(one.row)).or_default().push(*one));
            processes
        });
        let is_exact = ["instructions", "branches"].iter().any(|exact| event.split('_').next() == Some(exact));
        let mut context = Context { alpha: self.alpha, is_exact, known_drift: 0.0 };
        // The slow calls of a target that keeps state are its own, and a median would leave them out.
        let is_by_mean = groups.iter().any(|group| group.is_stateful);
        let value_of = |own: &Vec<Observation>| if is_by_mean { mean_of_operations(own) } else { self.centre(own) };
        let pair = |own: &Vec<Observation>, other: &Vec<Observation>| {
            if is_by_mean { value_of(own).zip(value_of(other)) } else { self.pair(own, other) }
        };
        let in_lockstep =
            processes[0].iter().filter(|((measurement, run, _), _)| measurement.is_some() && run.is_some());
        let pairs: Vec<(f64, f64)> = in_lockstep.filter_map(|(key, own)| pair(own, processes[1].get(key)?)).collect();
        let (runs, judged, drift) = if pairs.is_empty() {
            context.known_drift = self.known_drift(&observed, unit, all(&self.methods, &observed).len() > 1);
            let [before, after] =
                processes.each_ref().map(|side| side.values().filter_map(value_of).collect::<Vec<_>>());
            let (judged, drift) = judge_apart(&before, &after, context);
            ([before.len(), after.len()], judged, Some(drift))
        } else {
            ([pairs.len(); 2], judge_pairs(pairs, context), None)
        };
        let mut row = Row { groups, event, source: sources.into_iter().next(), inputs, runs, judged, drift };
        // A program that fails early looks fast.
        if let Some(failure) = groups.iter().find_map(|group| group.failure(&self.exit_codes)) {
            (row.judged.verdict, row.judged.difference) = (Verdict::TooFewRuns, Difference::default());
            self.job.notice(format!(
                "inconclusive: {failure}. Mend it; or if that is how it should end, compare the rows of \
                 SELECT * EXCLUDE (exit_code)"
            ));
            return Some(row);
        }
        let cpus = all(&self.cpu_models, &observed);
        match row.judged.verdict {
            _ if cpus.len() > 1 => {
                row.judged.verdict = Verdict::WithinDrift;
                self.job.notice(format!("inconclusive: the CPUs differ ({}). {IN_LOCKSTEP}", cpus.join("; ")));
            }
            Verdict::TooFewRuns => {
                self.job.notice(format!("inconclusive: each side needs at least 3 runs. {IN_LOCKSTEP}, and runs => 10"))
            }
            Verdict::WithinDrift => {
                self.job.notice(format!("inconclusive: separate runs drift by more than this change. {IN_LOCKSTEP}"))
            }
            _ => {}
        }
        Some(row)
    }

    /// A process's value. Single calls are timed in steps, which a median would snap to.
    fn centre(&self, observed: &[Observation]) -> Option<f64> {
        let mut values: Vec<f64> = observed.iter().map(|one| one.value).collect();
        let usual = median(&mut values)?;
        if self.is_single_calls(observed) {
            mean_without_outliers(&mut values, usual.abs().max(30.0))
        } else {
            Some(usual)
        }
    }

    fn is_single_calls(&self, observed: &[Observation]) -> bool {
        observed.iter().any(|one| one.operations == 1.0 && value_at(&self.methods, one.row).is_some())
    }

    /// Samples of one number were taken side by side, so their ratio is free of what the machine was doing then.
    fn pair(&self, baseline: &[Observation], candidate: &[Observation]) -> Option<(f64, f64)> {
        let number = |one: &Observation| number_at(&self.samples, one.row).map(|number| number as i64);
        let partners: BTreeMap<i64, f64> = candidate.iter().filter_map(|one| Some((number(one)?, one.value))).collect();
        let ratio = |one: &Observation| {
            Some(partners.get(&number(one)?)? / one.value).filter(|ratio| ratio.is_finite() && *ratio > 0.0)
        };
        let ratios: Option<Vec<f64>> = baseline.iter().map(ratio).collect();
        let before = self.centre(baseline)?;
        match ratios {
            Some(mut ratios) if !self.is_single_calls(baseline) => Some((before, before * median(&mut ratios)?)),
            _ => Some((before, self.centre(candidate)?)),
        }
    }

    /// What the harness saw change between the two measurements, as a share of the value.
    fn known_drift(&self, observed: &[Vec<Observation>; 2], unit: Option<Unit>, methods_differ: bool) -> f64 {
        /// A fence and a link disagree by up to this many cycles.
        const METHOD_CYCLES: f64 = 5.0;
        let middles = |numbers: &Float64Array| {
            observed
                .each_ref()
                .map(|side| median(&mut side.iter().filter_map(|one| number_at(numbers, one.row)).collect::<Vec<_>>()))
        };
        let shift = |numbers: &Float64Array| match middles(numbers) {
            [Some(before), Some(after)] => before.max(after) / before.min(after) - 1.0,
            _ => 0.0,
        };
        let sensitivity = middles(&self.sensitivities).into_iter().flatten().reduce(f64::max).unwrap_or(1.0);
        // A busier sibling explains a rise, and never a fall.
        let [canary_before, canary_after] = middles(&self.canaries);
        let could_explain = (canary_after > canary_before) == (self.centre(&observed[1]) > self.centre(&observed[0]));
        let from_sibling = if could_explain { 2.0 * sensitivity * shift(&self.canaries) } else { 0.0 };
        let value = self.centre(&observed[0]).unwrap_or(0.0)
            * if unit == Some(Unit::Nanoseconds) { middles(&self.clock_rates)[0].unwrap_or(1.0) } else { 1.0 };
        let from_method = if methods_differ && value > 0.0 { METHOD_CYCLES / value } else { 0.0 };
        match unit {
            Some(Unit::Nanoseconds) => from_sibling + from_method + shift(&self.clock_rates),
            Some(Unit::Cycles | Unit::Slots) => from_sibling + from_method,
            _ => 0.0,
        }
    }
}

fn columns<'a>(observations: &Observations, rows: &'a [Row<'a>]) -> Result<Columns<'a, Row<'a>>> {
    let names = Columns::of(rows)
        .column("baseline", |row| row.groups[0].name.as_str())
        .column("candidate", |row| row.groups[1].name.as_str());
    Ok(observations
        .add_setting(names, rows.iter().map(|row| row.groups[1].rows[0]))?
        .column("event", |row| row.event)
        .column("source", |row| row.source.as_deref())
        .column("n_baseline", |row| row.runs[0] as i64)
        .column("n_candidate", |row| row.runs[1] as i64)
        .column("baseline_value", |row| row.judged.baseline)
        .column("candidate_value", |row| row.judged.candidate)
        .column("change", |row| row.judged.difference.change)
        .column("ci_low", |row| row.judged.difference.interval.map(|(low, _)| low))
        .column("ci_high", |row| row.judged.difference.interval.map(|(_, high)| high))
        .column("p_mean", |row| row.judged.difference.p_mean)
        .column("p_gmean", |row| row.judged.difference.p_gmean)
        .column("p_value", |row| row.judged.difference.p_value())
        .column("significant", |row| matches!(row.judged.verdict, Verdict::Lower | Verdict::Higher))
        .column("method", |row| if row.drift.is_some() { "unpaired" } else { "paired" })
        .column("drift", |row| row.drift)
        .column("verdict", |row| match row.judged.verdict {
            Verdict::Lower => "lower",
            Verdict::Higher => "higher",
            Verdict::NoDifference => "no measurable difference",
            Verdict::TooFewRuns | Verdict::WithinDrift => "inconclusive",
        })
        .column("call", |row| row.groups[1].call)
        .column("inputs", |row| (!row.inputs.is_empty()).then(|| row.inputs.join("; "))))
}
