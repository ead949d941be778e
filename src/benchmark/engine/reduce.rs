//! From the readings that were kept to each event's value, without the harness's own cost.

use perfql_base::{Result, failure};
use perfql_linux::events::{Basic, Event};
use perfql_linux::tsc;
use perfql_udf::robust::median;

use super::Trial;
use super::baseline::{self, Pair};
use super::calibrate::{Plan, net_cycles};
use super::collect::Collected;
use super::harness::{CANARY_ADDS, Method};
use super::meter::Reader;
use super::readings::Timing;
use super::stepping::Counts;
use crate::rows::{Sample, Series};

/// The timings of each sample, for each pass.
type Samples<'a> = [&'a Vec<Timing>];

pub fn series(trial: &Trial, plans: &[Plan], position: usize, collected: &Collected) -> Result<Series> {
    let plan = &plans[position];
    let rounds =
        || collected.runs.iter().enumerate().flat_map(|(run, rounds)| rounds.iter().map(move |round| (run, round)));
    let samples: Vec<&Vec<Timing>> = rounds().map(|(_, round)| &round.samples[position]).collect();
    let ticks_per_ns = tsc::frequency().ok_or_else(|| failure!("the TSC cannot be read"))? / 1e9;
    let alike = (0..plans.len()).filter(|other| plans[*other].has_baseline_of(plan));
    let baselines: Vec<_> = alike.flat_map(|other| rounds().map(move |(_, round)| &round.samples[other])).collect();
    let reducer = Reducer { trial, plan, samples: &samples, baselines: &baselines, ticks_per_ns };
    let events = trial.request.events.counted.iter().zip(&trial.meter.readers);
    let (sources, columns): (Vec<_>, Vec<_>) =
        events.map(|(event, reader)| reducer.per_operation(event, *reader)).unzip();
    let sample = |(number, (run, round)): (usize, (usize, &super::disturbance::Round))| {
        let operations = reducer.operations(&samples[number][0]).round().max(1.0);
        let values = columns.iter().map(|column| column[number].map(|value| (value * operations).max(0.0)));
        let timing = &samples[number][0];
        let canary = Some(timing.canary / f64::from(CANARY_ADDS)).filter(|canary| canary.is_finite());
        Sample {
            run,
            cpu: round.cpu,
            windows: plan.build.shape.windows * round.merged,
            ghz: ticks_per_ns / timing.ticks_per_cycle,
            canary,
            operations: operations as u64,
            values: trial.request.events.derive(&values.collect::<Vec<_>>()),
        }
    };
    let source = |column| trial.request.events.inputs_of(column).into_iter().flatten().find_map(|input| sources[input]);
    let sources = (0..trial.request.events.shown.len()).map(source).collect();
    let binary = plan.subject.target.binary();
    Ok(Series {
        file: binary.map(|binary| binary.path_text()),
        build_id: binary.and_then(|binary| binary.elf.build_id.clone()),
        name: plan.subject.name.clone(),
        position,
        setting: trial.setting.clone(),
        inputs: plan.pool.description.clone(),
        method: plan.build.method.name(),
        shape: plan.build.shape,
        seed: trial.seed,
        event_passes: trial.meter.passes.len(),
        rejected: collected.rejected,
        sensitivity: collected.sensitivities[position].map(|share| share.max(0.0)),
        sources,
        samples: rounds().enumerate().map(sample).collect(),
    })
}

struct Reducer<'a> {
    trial: &'a Trial<'a>,
    plan: &'a Plan<'a>,
    samples: &'a Samples<'a>,
    /// Those of all the targets with this baseline. An estimate of its own would shift all of a target's processes
    /// by one error, which a test across processes takes for a change.
    baselines: &'a Samples<'a>,
    ticks_per_ns: f64,
}

impl Reducer<'_> {
    fn operations(&self, timing: &Timing) -> f64 {
        if self.plan.build.method == Method::Region {
            timing.target.passes
        } else {
            self.plan.build.shape.calls() as f64
        }
    }

    /// The event's source, and its value for one operation of each sample.
    fn per_operation(&self, event: &Event, reader: Reader) -> (Option<&'static str>, Vec<Option<f64>>) {
        let name = &self.plan.subject.name;
        let ns_per_cycle = |timing: &Timing| timing.ticks_per_cycle / self.ticks_per_ns;
        let (source, values) = match reader {
            Reader::Duration => ("tsc", self.time(0, ns_per_cycle, |reading| reading.ticks / self.ticks_per_ns)),
            Reader::Calibrated if self.plan.sleeps => {
                self.trial.job.notice(format!(
                    "{} is NULL for {name}: it sleeps or waits, which calibration would count. Use duration_time or task-clock",
                    event.name
                ));
                ("", Vec::new())
            }
            Reader::Calibrated => {
                let ticks = self
                    .time(0, |timing| timing.ticks_per_cycle, |reading| reading.ticks)
                    .into_iter()
                    .zip(self.samples);
                (
                    "calibrated",
                    ticks.map(|(ticks, sample)| ticks.map(|ticks| ticks / sample[0].ticks_per_cycle)).collect(),
                )
            }
            Reader::Stepped(basic) => {
                ("stepped", self.plan.stepped.as_ref().map(|counts| self.stepped(counts, basic)).unwrap_or_default())
            }
            Reader::Counter { pass, slot } => {
                let in_user_space = event.modifiers.user || !event.modifiers.names_a_level();
                let values = match event.basic {
                    Some(Basic::Cycles) if in_user_space => {
                        self.time(pass, |_| 1.0, |reading| reading.usual_counts[slot])
                    }
                    _ if event.unit.as_deref() == Some("ns") => {
                        self.time(pass, ns_per_cycle, |reading| reading.usual_counts[slot])
                    }
                    basic => {
                        self.count(pass, slot, f64::from(basic.is_some() && in_user_space && self.plan.has_return))
                    }
                };
                if self.samples.iter().any(|sample| sample[pass].was_not_counting) {
                    self.trial.job.notice(format!(
                        "{} is NULL where its counter was lost, to another user of the PMU or to close()",
                        event.name
                    ));
                }
                let counted = values
                    .into_iter()
                    .zip(self.samples)
                    .map(|(value, sample)| value.filter(|_| !sample[pass].was_not_counting));
                let on_core = event.encodings.iter().any(|encoding| encoding.on_core);
                (
                    if on_core { "pmu" } else { "kernel" },
                    counted.map(|value| value.map(|value| value * event.scale)).collect(),
                )
            }
            Reader::Missing => ("", Vec::new()),
        };
        if values.iter().any(Option::is_some) { (Some(source), values) } else { (None, vec![None; self.samples.len()]) }
    }

    /// An event that passes with time. The baseline is pooled over the series in cycles, which the clock rate does not change.
    fn time(
        &self,
        pass: usize,
        per_cycle: impl Fn(&Timing) -> f64,
        read: impl Fn(&super::readings::Reading) -> f64,
    ) -> Vec<Option<f64>> {
        let in_cycles = |sample: &&Vec<Timing>| {
            let timing = &sample[pass];
            Pair {
                baseline: read(&timing.baseline) / per_cycle(timing),
                target: read(&timing.target) / per_cycle(timing),
            }
        };
        let pairs: Vec<Pair> = self.samples.iter().map(in_cycles).collect();
        let mut pooled: Vec<f64> = self.baselines.iter().map(|sample| in_cycles(sample).baseline).collect();
        let build = self.plan.build;
        let value = |(number, baseline): (usize, f64)| {
            let timing = &self.samples[number][pass];
            let cycles =
                net_cycles(build.method, build.shape.calls(), pairs[number].target, timing.target.passes, baseline);
            (self.operations(timing) > 0.0).then(|| cycles * per_cycle(timing) / self.operations(timing))
        };
        baseline::for_each_sample(&pairs, &mut pooled).into_iter().enumerate().map(value).collect()
    }

    /// An event that counts things: the target's, less an empty target's, whose `ret` is given back.
    fn count(&self, pass: usize, slot: usize, returned: f64) -> Vec<Option<f64>> {
        let timings = || self.samples.iter().map(|sample| &sample[pass]);
        let empty = median(&mut timings().map(|timing| timing.empty.counts[slot]).collect::<Vec<_>>()).unwrap_or(0.0);
        let each = empty / self.plan.build.shape.calls() as f64;
        let value = |timing: &Timing| {
            let operations = self.operations(timing);
            let total = timing.target.counts[slot]
                - if self.plan.build.method == Method::Region { each * operations } else { empty };
            (operations > 0.0).then(|| total / operations + returned)
        };
        timings().map(value).collect()
    }

    /// From the counts of the very inputs that each sample used.
    fn stepped(&self, counts: &[Counts], basic: Basic) -> Vec<Option<f64>> {
        let shape = self.plan.build.shape;
        let order = self.plan.pool.order(self.trial.setting.state.branch, shape, self.trial.seed);
        let calls = (shape.calls() * shape.windows) as usize;
        let sum = |from: usize, length: usize, part: &dyn Fn(&Counts) -> f64| {
            (from..from + length).map(|position| part(&counts[order[position % order.len()] as usize])).sum::<f64>()
        };
        let value = |sample: &&Vec<Timing>| {
            let total = |part: &dyn Fn(&Counts) -> f64| {
                let whole =
                    if calls >= order.len() { (calls / order.len()) as f64 * sum(0, order.len(), part) } else { 0.0 };
                whole + sum(sample[0].position, calls % order.len(), part)
            };
            let passes = total(&|counts| counts.passes);
            (passes > 0.0).then(|| {
                total(&|counts| if basic == Basic::Branches { counts.branches } else { counts.instructions }) / passes
            })
        };
        self.samples.iter().map(value).collect()
    }
}
