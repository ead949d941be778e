//! `compare` over measurements: reduces each process to one value for each event, and has those judged.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use perfql_base::units::Unit;
use perfql_base::{Job, Result};
use perfql_udf::robust::{mean_without_outliers, median};
use perfql_udf::verdict::{Context, Verdict};

use super::events::Event;
use super::observations::{
    EventValues, Group, Numbers, Observation, Observations, ProcessKey, Texts, mean_of_operations,
};
use super::pairing;
use super::rows::{self, IN_ONE_LIST, Row, Values};

#[derive(Clone)]
pub struct Compare {
    pub baseline: Option<String>,
    pub alpha: f64,
}

/// One side's observations of one event, by process.
type Processes<'a> = BTreeMap<ProcessKey<'a>, Vec<Observation>>;

impl Compare {
    /// With no rows, it gives the schema.
    pub fn measurements(&self, observations: &Observations, events: &[Event], job: &Job) -> Result<RecordBatch> {
        let pairs = pairing::pairs(observations, self.baseline.as_deref(), job)?;
        let is_suite = observations.of_contexts("symbol").is_some();
        let comparer = Comparer::new(observations, self.alpha, if is_suite { pairs.len() } else { 1 }, job);
        let values: Vec<EventValues> = events.iter().map(|event| observations.event(&event.column)).collect();
        let (mut all, exit_codes) = (Vec::new(), observations.numbers("exit_code"));
        for groups in &pairs {
            let compared =
                events.iter().zip(&values).filter_map(|(event, values)| comparer.compare(groups, event, values));
            let mut own: Vec<Row> = compared.collect();
            rows::explain(&mut own, &exit_codes, job);
            all.extend(own);
        }
        let columns = rows::columns(observations, &all)?;
        if is_suite { columns.column("symbol", |row| row.symbol) } else { columns }.into_batch()
    }
}

/// In parallel.
fn on_both<'a, Side: Sync, T: Send>(sides: &'a [Side; 2], work: impl Fn(&'a Side) -> T + Sync) -> [T; 2] {
    rayon::join(|| work(&sides[0]), || work(&sides[1])).into()
}

struct Comparer<'a> {
    alpha: f64,
    /// Among how many series that is divided.
    tests: usize,
    job: &'a Job,
    samples: Numbers,
    code_hashes: Texts,
    cpu_models: Texts,
    pools: Texts,
    build_ids: Texts,
    methods: Texts,
    clock_rates: Numbers,
    canaries: Numbers,
    sensitivities: Numbers,
}

impl<'a> Comparer<'a> {
    fn new(rows: &Observations, alpha: f64, tests: usize, job: &'a Job) -> Self {
        Self {
            alpha,
            tests,
            job,
            samples: rows.numbers("sample"),
            code_hashes: rows.texts("harness.code_hash"),
            cpu_models: rows.texts("cpu_model"),
            pools: rows.texts("inputs"),
            build_ids: rows.texts("build_id"),
            methods: rows.texts("harness.method"),
            clock_rates: rows.numbers("harness.ghz"),
            canaries: rows.numbers("harness.canary"),
            sensitivities: rows.numbers("harness.sensitivity"),
        }
    }

    fn compare<'r>(&self, groups: &'r [Group; 2], event: &'r Event, values: &EventValues) -> Option<Row<'r>> {
        let (event, unit) = (event.column.as_str(), event.unit);
        let [baseline, candidate] = groups.each_ref().map(|group| &group.name);
        let observed = on_both(groups, |group| values.observe(&group.rows));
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
        let all = |texts: &Texts, sides: &[Vec<Observation>]| {
            Vec::from_iter(texts.distinct(sides.iter().flatten()).into_iter().flatten().map(str::to_owned))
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

        let processes = on_both(&observed, |side| {
            let mut processes = Processes::new();
            for stretch in side.chunk_by(|a, b| values.process_of(a.row) == values.process_of(b.row)) {
                processes.entry(values.process_of(stretch[0].row)).or_default().extend(stretch);
            }
            processes
        });
        let is_exact = ["instructions", "branches"].iter().any(|exact| event.split('_').next() == Some(exact));
        let [before, after] = [&observed[..1], &observed[1..]].map(|side| all(&self.code_hashes, side));
        let code_changed = (before.len() == 1 && after.len() == 1).then(|| before != after);
        let mut context = Context { is_exact, has_same_code: code_changed == Some(false), ..Context::at(self.alpha) };
        // The slow calls of a target that keeps state are its own, and a median would leave them out.
        let is_by_mean = groups.iter().any(|group| group.is_stateful);
        let value_of = |own: &Vec<Observation>| if is_by_mean { mean_of_operations(own) } else { self.centre(own) };
        let pair = |own: &Vec<Observation>, other: &Vec<Observation>| {
            if is_by_mean { value_of(own).zip(value_of(other)) } else { self.pair(own, other) }
        };
        let in_lockstep =
            processes[0].iter().filter(|((measurement, run, _), _)| measurement.is_some() && run.is_some());
        let pairs: Vec<(f64, f64)> = in_lockstep.filter_map(|(key, own)| pair(own, processes[1].get(key)?)).collect();
        let values = if pairs.is_empty() {
            context.known_drift = self.known_drift(&observed, unit, all(&self.methods, &observed).len() > 1);
            Values::Apart(processes.each_ref().map(|side| side.values().filter_map(value_of).collect()))
        } else {
            Values::Paired(pairs)
        };
        let mut row = Row {
            event: Some(event),
            symbol: groups[1].symbol.as_deref(),
            source: sources.into_iter().next(),
            inputs,
            code_changed,
            ..Row::judged(groups, values, context, self.tests)
        };
        let cpus = all(&self.cpu_models, &observed);
        if cpus.len() > 1 {
            row.judged.verdict = Verdict::Incomparable;
            self.job.notice(format!("inconclusive: the CPUs differ ({}). {IN_ONE_LIST}", cpus.join("; ")));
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
        observed.iter().any(|one| one.operations == 1.0 && self.methods.at(one.row).is_some())
    }

    /// Samples of one number were taken side by side, so their ratio is free of what the machine was doing then.
    fn pair(&self, baseline: &[Observation], candidate: &[Observation]) -> Option<(f64, f64)> {
        let number = |one: &Observation| self.samples.at(one.row).map(|number| number as i64);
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
        /// A target gets either a link or a fence where the two disagree by about this many cycles and this share.
        const METHOD_CYCLES: f64 = 8.0;
        const METHOD_SHARE: f64 = 0.07;
        let middles = |numbers: &Numbers| {
            observed
                .each_ref()
                .map(|side| median(&mut side.iter().filter_map(|one| numbers.at(one.row)).collect::<Vec<_>>()))
        };
        let shift = |numbers: &Numbers| match middles(numbers) {
            [Some(before), Some(after)] => before.max(after) / before.min(after) - 1.0,
            _ => 0.0,
        };
        let sensitivity = middles(&self.sensitivities).into_iter().flatten().reduce(f64::max).unwrap_or(1.0);
        // A busier sibling explains a rise, and never a fall.
        let [canary_before, canary_after] = middles(&self.canaries);
        let [before, after] = observed.each_ref().map(|side| self.centre(side).unwrap_or(0.0));
        let could_explain = (canary_after > canary_before) == (after > before);
        let from_sibling = if could_explain { 2.0 * sensitivity * shift(&self.canaries) } else { 0.0 };
        let cycles = before.min(after)
            * if unit == Some(Unit::Nanoseconds) { middles(&self.clock_rates)[0].unwrap_or(1.0) } else { 1.0 };
        let from_method = if methods_differ && cycles > 0.0 { METHOD_CYCLES / cycles + METHOD_SHARE } else { 0.0 };
        match unit {
            Some(Unit::Nanoseconds) => from_sibling + from_method + shift(&self.clock_rates),
            Some(Unit::Cycles | Unit::Slots) => from_sibling + from_method,
            _ => 0.0,
        }
    }
}
