//! From the timings that were kept to each event's value, without the harness's own cost.

use perfql_linux::events::{Basic, Event};
use perfql_udf::robust::{mean, mean_without_outliers, median};

use crate::baseline::{self, Pair};
use crate::collect::Round;
use crate::timing::{Reading, Timing, WINDOW_NOISE};
use crate::{Method, Plan};

/// Stepped counts come from a few calls. They stand for all only if the mean time is within this factor of the usual.
const MAX_MEAN_OVER_USUAL: f64 = 1.5;
/// What timing a call alone may be off by, in cycles.
const USUAL_CYCLES_ERROR: f64 = 15.0;

/// How an event's value is obtained.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// The time-stamp counter.
    Duration,
    Counter {
        pass: usize,
        slot: usize,
    },
    /// Cycles, from the time on the CPU and the clock rate.
    Calibrated,
    /// The kernel's account of the time on the CPU.
    CpuTime,
    Stepped(Basic),
    Missing,
}

/// What single-stepping counted in one call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub instructions: f64,
    pub branches: f64,
    /// 1 for a call; for a region, how often it was entered.
    pub passes: f64,
}

/// The counts of each input, and the order in which the samples used the inputs.
pub struct Stepped {
    pub counts: Vec<Counts>,
    pub order: Vec<u32>,
}

/// Reduces the samples of one target.
pub struct Reducer<'a> {
    pub plan: &'a Plan,
    pub rounds: &'a [&'a Round],
    /// The target's position in each round.
    pub target: usize,
    /// The targets whose baseline is the same code, this one too. They share one average of it. With one each, its
    /// error would shift all of a target's processes alike, and a test across processes would take that for a change.
    pub same_baseline: Vec<usize>,
    pub ticks_per_nanosecond: f64,
    /// Whether the target has a `ret` of its own, which a difference from an empty function leaves out.
    pub has_return: bool,
    pub stepped: Option<Stepped>,
}

impl Reducer<'_> {
    fn timings(&self, pass: usize) -> impl Iterator<Item = &Timing> {
        self.rounds.iter().map(move |round| &round.samples[self.target][pass])
    }

    fn operations_in_window(&self, timing: &Timing) -> f64 {
        if self.plan.design.method == Method::Region {
            timing.target.passes
        } else {
            self.plan.design.shape.calls() as f64
        }
    }

    /// The calls, or passes through a region, that a round's row stands for.
    pub fn operations(&self, round: &Round) -> u64 {
        let windows = if self.plan.sums_windows { self.plan.design.shape.windows * round.merged } else { 1 };
        (self.operations_in_window(&round.samples[self.target][0]) * windows as f64).round().max(1.0) as u64
    }

    /// For each round, the event's value for one operation.
    pub fn per_operation(&self, event: &Event, source: Source) -> Vec<Option<f64>> {
        let ticks_per_cycle = |timing: &Timing| timing.ticks_per_cycle;
        let nanoseconds_per_cycle = |timing: &Timing| timing.ticks_per_cycle / self.ticks_per_nanosecond;
        match source {
            Source::Duration => {
                self.times(self.cycles(0, ticks_per_cycle, |reading| reading.ticks), 0, nanoseconds_per_cycle)
            }
            Source::Calibrated => self.cycles(0, ticks_per_cycle, |reading| reading.cpu_ticks),
            Source::CpuTime => {
                self.times(self.cycles(0, ticks_per_cycle, |reading| reading.cpu_ticks), 0, nanoseconds_per_cycle)
            }
            Source::Counter { pass, slot } => {
                let in_user_space = event.modifiers.user || !event.modifiers.names_a_level();
                let count = |reading: &Reading| reading.kept_counts[slot];
                let values = if event.basic == Some(Basic::Cycles) && in_user_space {
                    self.cycles(pass, |_| 1.0, count)
                } else if event.unit.as_deref() == Some("ns") {
                    self.times(self.cycles(pass, nanoseconds_per_cycle, count), pass, nanoseconds_per_cycle)
                } else if event.is_clock
                    && in_user_space
                    && let Some(per_cycle) = self.counts_per_cycle(pass, slot)
                {
                    self.times(self.cycles(pass, |_| per_cycle, count), pass, |_| per_cycle)
                } else {
                    self.counts(pass, slot, f64::from(event.basic.is_some() && in_user_space && self.has_return))
                };
                let scaled = |(value, timing): (Option<f64>, &Timing)| {
                    if timing.was_not_counting { None } else { value.map(|value| value * event.scale) }
                };
                values.into_iter().zip(self.timings(pass)).map(scaled).collect()
            }
            Source::Stepped(basic) => self.rounds.iter().map(|round| self.stepped_count(round, basic)).collect(),
            Source::Missing => vec![None; self.rounds.len()],
        }
    }

    /// Whether some calls take so much longer than the usual ones that counts from a few calls say nothing of the mean.
    pub fn has_rare_costs(&self) -> bool {
        let cycles: Vec<f64> =
            self.cycles(0, |timing| timing.ticks_per_cycle, |reading| reading.ticks).into_iter().flatten().collect();
        let usual = self.plan.usual_cycles / self.plan.passes + USUAL_CYCLES_ERROR;
        self.plan.keeps_state && mean(&cycles).is_some_and(|mean| mean > MAX_MEAN_OVER_USUAL * usual)
    }

    /// The cycles of one operation, from something that passes with time, at `per_cycle` units a cycle. The baseline is
    /// averaged over the series in cycles, which the clock rate does not change.
    fn cycles(
        &self,
        pass: usize,
        per_cycle: impl Fn(&Timing) -> f64,
        read: impl Fn(&Reading) -> f64,
    ) -> Vec<Option<f64>> {
        let in_cycles = |timing: &Timing| Pair {
            baseline: read(&timing.baseline) / per_cycle(timing),
            target: read(&timing.target) / per_cycle(timing),
        };
        let pairs: Vec<Pair> = self.timings(pass).map(in_cycles).collect();
        let all_timings =
            self.rounds.iter().flat_map(|round| self.same_baseline.iter().map(|target| &round.samples[*target][pass]));
        let mut pooled: Vec<f64> = all_timings.map(|timing| in_cycles(timing).baseline).collect();
        let baselines = baseline::for_each_sample(&pairs, &mut pooled).unwrap_or_default();
        let value = |((timing, pair), baseline): ((&Timing, &Pair), f64)| {
            let operations = self.operations_in_window(timing);
            (operations > 0.0)
                .then(|| self.plan.design.net_cycles(pair.target, baseline, timing.target.passes) / operations)
        };
        self.timings(pass).zip(&pairs).zip(baselines).map(value).collect()
    }

    /// The rate of an event that advances with time, which says how much of it the baseline's chain of multiplies took.
    /// It compares the count with the time, over the work that the windows have beyond an empty one. `None` if the
    /// baseline is itself empty, or the event stood still.
    fn counts_per_cycle(&self, pass: usize, slot: usize) -> Option<f64> {
        if !self.plan.design.method.has_chain_in_baseline() {
            return None;
        }
        let beyond_empty = |read: &dyn Fn(&Timing, &Reading) -> f64| {
            let work = |timing: &Timing| {
                read(timing, &timing.target) + read(timing, &timing.baseline) - 2.0 * read(timing, &timing.empty)
            };
            mean_without_outliers(&mut self.timings(pass).map(work).collect::<Vec<_>>(), WINDOW_NOISE)
        };
        let counts = beyond_empty(&|_, reading| reading.kept_counts[slot])?;
        let cycles = beyond_empty(&|timing, reading| reading.cpu_ticks / timing.ticks_per_cycle)?;
        (counts > 0.0 && cycles > 0.0).then(|| counts / cycles)
    }

    /// Each round's value, times a factor of its timing.
    fn times(&self, values: Vec<Option<f64>>, pass: usize, factor: impl Fn(&Timing) -> f64) -> Vec<Option<f64>> {
        values.into_iter().zip(self.timings(pass)).map(|(value, timing)| Some(value? * factor(timing))).collect()
    }

    /// An event that counts things: the target's count less an empty target's, plus `returned` for its `ret`.
    fn counts(&self, pass: usize, slot: usize, returned: f64) -> Vec<Option<f64>> {
        let empty = median(&mut self.timings(pass).map(|timing| timing.empty.counts[slot]).collect::<Vec<_>>());
        let value = |timing: &Timing| {
            let (operations, empty_per_call) =
                (self.operations_in_window(timing), empty? / self.plan.design.shape.calls() as f64);
            (operations > 0.0).then(|| timing.target.counts[slot] / operations - empty_per_call + returned)
        };
        self.timings(pass).map(value).collect()
    }

    /// From the counts of the very inputs that a round used.
    fn stepped_count(&self, round: &Round, basic: Basic) -> Option<f64> {
        let Stepped { counts, order } = self.stepped.as_ref()?;
        let (first, calls) =
            (round.samples[self.target][0].position, self.plan.design.shape.calls_in_sample() as usize);
        let total = |part: &dyn Fn(&Counts) -> f64| {
            let sum = |positions: std::ops::Range<usize>| -> f64 {
                positions.map(|position| part(&counts[order[position % order.len()] as usize])).sum()
            };
            let periods = calls / order.len();
            let in_periods = if periods > 0 { periods as f64 * sum(0..order.len()) } else { 0.0 };
            in_periods + sum(first..first + calls % order.len())
        };
        let passes = total(&|counts| counts.passes);
        let count = total(&|counts| if basic == Basic::Branches { counts.branches } else { counts.instructions });
        (passes > 0.0).then(|| count / passes)
    }
}
