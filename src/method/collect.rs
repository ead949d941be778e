//! Takes samples from fresh processes until enough of them were undisturbed, or patience runs out.
//!
//! The samples of a round are taken close together, in random order, on one CPU. A round is kept or dropped whole.
//! Targets that keep state are left to `stretches`, which drops nothing.

use std::time::Duration;

use perfql_base::{Job, Result};

pub use crate::disturbance::{BestCanary, Round};
use crate::disturbance::{Usual, is_immune, is_quiet, least, mark_outliers, sensitivity};
use crate::linking::collect_confirmed;
use crate::{Machine, Options, Plan, Sampler, stretches};

pub(crate) const SAMPLES: usize = 100;
pub(crate) const RUNS: usize = 10;
/// By default a series of a slow target has fewer samples, so that it takes about this long.
const SERIES_TIME: Duration = Duration::from_secs(3);
const FEWEST_SAMPLES: usize = 5;
/// How long to wait for quiet, beyond the time that the samples need. A comparison is worth more.
const PATIENCE: Duration = Duration::from_millis(70);
pub(crate) const LOCKSTEP_PATIENCE: Duration = Duration::from_millis(500);
/// After this long without a quiet sample, another CPU is tried.
pub(crate) const MOVE_AFTER: Duration = Duration::from_millis(2);
/// A core whose sibling is busy all the time looks quiet, until another has been seen. So if the canary has not
/// varied, another CPU is tried after these numbers of runs.
const MOVE_AFTER_RUNS: [usize; 4] = [2, 3, 6, 7];
/// The canaries on either side of a longer sample say nothing about it.
const LONGEST_WATCHED_SAMPLE: Duration = Duration::from_millis(10);
/// A window this long may well lose the CPU, and is long enough that reading the CPU time does not disturb it.
const LONG_WINDOW_CYCLES: f64 = 250_000.0;
/// The most samples that a target takes in one turn of a lockstep.
const LONGEST_TURN: usize = 4;

pub struct Collected {
    /// For each run, its rounds in the order in which they were taken.
    pub runs: Vec<Vec<Round>>,
    pub rejected: usize,
    /// For each target: how much of the canary's slowdown it showed too, and by what share its samples may read high.
    pub sensitivities: Vec<Option<f64>>,
    pub likely_errors: Vec<f64>,
}

/// What both ways of collecting work with.
pub(crate) struct Collector<'a> {
    pub machine: &'a dyn Machine,
    pub options: Options,
    pub best_canary: &'a mut BestCanary,
    pub random: fastrand::Rng,
    pub job: &'a Job,
    /// Time that has gone on waiting for quiet.
    pub waited: Duration,
}

/// Measures targets in lockstep. `passes` is the number of passes over the counters. It may change the plans'
/// methods and shapes.
pub fn collect(
    machine: &dyn Machine,
    plans: &mut [Plan],
    passes: usize,
    options: Options,
    seed: i64,
    best_canary: &mut BestCanary,
    job: &Job,
) -> Result<Collected> {
    collect_confirmed(plans, |plans| collect_as_planned(machine, plans, passes, options, seed, best_canary, job))
}

fn collect_as_planned(
    machine: &dyn Machine,
    plans: &mut [Plan],
    passes: usize,
    options: Options,
    seed: i64,
    best_canary: &mut BestCanary,
    job: &Job,
) -> Result<Collected> {
    let round_time = plans.iter().map(|plan| plan.sample_time).sum::<Duration>() * passes as u32;
    let affordable = (SERIES_TIME.as_nanos() * plans.len() as u128 / round_time.as_nanos().max(1)) as usize;
    let default = affordable.clamp(FEWEST_SAMPLES, SAMPLES).max(options.runs.unwrap_or(0) as usize);
    let samples = options.samples.map_or(default, |samples| samples as usize);
    if options.samples.is_none() && samples < SAMPLES {
        job.notice(format!("a slow target gets fewer than {SAMPLES} samples; samples => N asks for more"));
    }
    let is_whole_program = plans.iter().any(|plan| plan.is_whole_program);
    let keeps_state = plans.iter().any(|plan| plan.keeps_state);
    let random = fastrand::Rng::with_seed(seed as u64);
    let collector = Collector { machine, options, best_canary, random, job, waited: Duration::ZERO };
    for plan in plans.iter_mut() {
        plan.design.keeps_slow_windows = plan.keeps_state;
    }
    if keeps_state && !is_whole_program && options.operations.or(options.iterations).is_none() {
        return stretches::collect(collector, plans, passes, samples);
    }
    plans.iter_mut().for_each(read_cpu_time_if_long);
    let runs = if is_whole_program { samples } else { options.runs.map_or(RUNS.min(samples), |runs| runs as usize) };
    let drops_outliers = options.operations.is_none() && !keeps_state;
    QuietSamples { collector, plans, round_time, per_run: samples.div_ceil(runs), drops_outliers, is_immune: false }
        .collect(runs, samples)
}

pub(crate) fn read_cpu_time_if_long(plan: &mut Plan) {
    // The clock of a region is read at each pass through it.
    let calls =
        if plan.design.method == crate::Method::Region { 1.0 / plan.passes } else { plan.design.shape.calls() as f64 };
    plan.design.reads_cpu_time |= plan.usual_cycles * calls > LONG_WINDOW_CYCLES;
}

pub(crate) type Samplers<'a> = Vec<Box<dyn Sampler + 'a>>;

impl<'a> Collector<'a> {
    /// A process of each target. The order of starting decides which gets which physical pages, so it is random.
    pub fn start(&mut self, plans: &[Plan], run: usize) -> Result<Samplers<'a>> {
        let mut started = Vec::new();
        for target in self.random_order(plans.len()) {
            started.push((target, self.machine.start(target, run, plans[target].design)?));
        }
        started.sort_by_key(|(target, _)| *target);
        Ok(started.into_iter().map(|(_, sampler)| sampler).collect())
    }

    fn random_order(&mut self, targets: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..targets).collect();
        self.random.shuffle(&mut order);
        order
    }

    /// Gives each target a turn of `count` samples, after `warm_up` that are thrown away.
    pub fn take_turns(
        &mut self,
        samplers: &mut Samplers,
        plans: &[Plan],
        warm_up: usize,
        count: usize,
    ) -> Result<Vec<Round>> {
        self.job.check_cancelled()?;
        let mut rounds: Vec<Round> = (0..count).map(|_| Round::new(self.machine.cpu(), plans.len())).collect();
        for target in self.random_order(plans.len()) {
            let samples = samplers[target].sample(warm_up + count)?.split_off(warm_up);
            for (round, passes) in rounds.iter_mut().zip(samples) {
                for timing in &passes {
                    self.best_canary.learn(timing.canary);
                    if plans[target].sample_time < LONGEST_WATCHED_SAMPLE {
                        round.canary = round.canary.max(timing.canary);
                    }
                }
                round.samples[target] = passes;
            }
        }
        Ok(rounds)
    }

    pub fn move_on(&self, samplers: &mut Samplers) -> Result<()> {
        let cpu = self.machine.move_on()?;
        samplers.iter_mut().try_for_each(|sampler| sampler.move_to(cpu))
    }

    /// For each target, what was usual in the rounds whose canaries were quiet.
    pub fn usual_when_quiet(&self, runs: &[Vec<Round>], plans: &[Plan]) -> Vec<Option<Usual>> {
        let quiet = || runs.iter().flatten().filter(|round| is_quiet(round.canary, self.best_canary.get()));
        plans.iter().enumerate().map(|(target, plan)| Usual::of(quiet(), target, &plan.design)).collect()
    }

    /// For each target, the share by which the rounds of `runs` may read high.
    pub fn likely_errors(&self, runs: &[Vec<Round>], plans: &[Plan], when_quiet: &[Option<Usual>]) -> Vec<f64> {
        let error = |target: usize| {
            let usual = Usual::of(runs.iter().flatten(), target, &plans[target].design);
            usual.map_or(0.0, |usual| usual.likely_error(when_quiet[target], self.best_canary.get()))
        };
        (0..plans.len()).map(error).collect()
    }
}

/// The share of `total` that falls to the run with this number, when it is spread as evenly as it can be.
pub(crate) fn share_of(total: usize, runs: usize, run: usize) -> usize {
    total / runs + usize::from(run < total % runs)
}

struct QuietSamples<'a> {
    collector: Collector<'a>,
    plans: &'a [Plan],
    round_time: Duration,
    per_run: usize,
    /// Whether a sample that is far slower than is usual in its process counts as disturbed.
    drops_outliers: bool,
    /// Every target has been seen to read the same, however busy the core is.
    is_immune: bool,
}

impl QuietSamples<'_> {
    fn collect(mut self, wanted: usize, samples: usize) -> Result<Collected> {
        let least_patience = if self.plans.len() > 1 { LOCKSTEP_PATIENCE } else { PATIENCE };
        let patience = (self.round_time * samples as u32 / 2).clamp(least_patience, SERIES_TIME);
        let machine = self.collector.machine;
        let mut runs: Vec<Vec<Round>> = Vec::new();
        // A run that seemed quiet may turn out not to have been, once the canary has been seen to do better.
        while runs.len() < wanted
            || self.collector.waited < patience && runs.iter().filter(|run| self.is_complete(run)).count() < wanted
        {
            let (started, waited) = (machine.now(), self.collector.waited);
            // Each run gets a share of the patience, so that a busy machine leaves all of them some choice.
            let share = patience.saturating_sub(waited) / (wanted.saturating_sub(runs.len()) as u32 / 2 + 1);
            runs.push(self.run(runs.len(), waited + share)?);
            if runs.len() <= 2 * RUNS {
                let sensitivities = self.sensitivities(&runs);
                self.is_immune = sensitivities.iter().copied().all(is_immune);
                if sensitivities[0].is_none() && MOVE_AFTER_RUNS.contains(&runs.len()) {
                    machine.move_on()?;
                }
            }
            if runs.len() > wanted {
                self.collector.waited = waited + (machine.now() - started);
            }
        }
        Ok(self.choose(runs, wanted, samples))
    }

    fn sensitivities(&self, runs: &[Vec<Round>]) -> Vec<Option<f64>> {
        (0..self.plans.len()).map(|target| sensitivity(runs, target)).collect()
    }

    /// Up to 1 for a round that counts as undisturbed.
    fn disturbance(&self, round: &Round) -> f64 {
        /// Even a target that is immune is not measured beside a canary that is this many times slower.
        const IMMUNE_TOLERANCE: f64 = 10.0;
        round.disturbance(self.collector.best_canary.get() * if self.is_immune { IMMUNE_TOLERANCE } else { 1.0 })
    }

    fn is_complete(&self, run: &[Round]) -> bool {
        run.iter().filter(|round| self.disturbance(round) <= 1.0).count() >= self.per_run
    }

    fn run(&mut self, number: usize, wait_until: Duration) -> Result<Vec<Round>> {
        let machine = self.collector.machine;
        let mut samplers = self.collector.start(self.plans, number)?;
        let may_repeat = self.plans.iter().all(|plan| !plan.is_whole_program);
        let (mut rounds, mut last_quiet, mut next_marking) = (Vec::new(), machine.now(), self.per_run);
        while rounds.len() < self.per_run
            || may_repeat && self.collector.waited < wait_until && !self.is_complete(&rounds)
        {
            let (started, is_extra) = (machine.now(), rounds.len() >= self.per_run);
            let (warm_up, count) = if may_repeat { self.turn_length(rounds.len()) } else { (0, 1) };
            let new = self.collector.take_turns(&mut samplers, self.plans, warm_up, count)?;
            if new.iter().any(|round| self.disturbance(round) <= 1.0) {
                last_quiet = machine.now();
            } else if machine.now() - last_quiet > MOVE_AFTER {
                self.collector.move_on(&mut samplers)?;
                last_quiet = machine.now();
            }
            rounds.extend(new);
            // Each marking looks at all the rounds, so they get rarer as there are more.
            if self.drops_outliers && rounds.len() >= next_marking {
                mark_outliers(&mut rounds);
                next_marking = rounds.len() + rounds.len() / 16;
            }
            if is_extra {
                self.collector.waited += machine.now() - started;
            }
        }
        Ok(rounds)
    }

    /// How many samples of a target's next turn are thrown away, since others have had the core, and how many count.
    fn turn_length(&self, taken: usize) -> (usize, usize) {
        let fitting = (MOVE_AFTER.as_nanos() / self.round_time.as_nanos().max(1)) as usize;
        // In lockstep the turns are as short as can be, until there are so many that their overhead counts for more.
        let most = if self.plans.len() == 1 { self.per_run } else { (taken / self.per_run).min(LONGEST_TURN) };
        let warms_up = fitting > LONGEST_TURN || taken == 0 && self.round_time < SERIES_TIME / 10;
        (usize::from(warms_up), fitting.min(most).max(1))
    }

    /// The quietest runs, and the quietest rounds of each. Among undisturbed ones, the first.
    fn choose(&self, runs: Vec<Vec<Round>>, wanted: usize, samples: usize) -> Collected {
        let count_disturbed = |runs: &[Vec<Round>]| -> usize {
            runs.iter().flatten().filter(|round| self.disturbance(round) > 1.0).map(|round| round.merged as usize).sum()
        };
        let (seen_disturbed, sensitivities) = (count_disturbed(&runs), self.sensitivities(&runs));
        let when_quiet = self.collector.usual_when_quiet(&runs, self.plans);
        let runs = runs.into_iter().map(|run| self.thin_out(run)).collect();
        // Among runs that were never quiet, the one that took the most rounds is the surest.
        let worst = |run: &Vec<Round>| {
            run.iter().map(|round| 1.0 + (self.disturbance(round) - 1.0) / round.merged as f64).fold(1.0, f64::max)
        };
        let best_rounds =
            |(number, run)| least(run, share_of(samples, wanted, number), |round| self.disturbance(round));
        let kept: Vec<Vec<Round>> = least(runs, wanted, worst).into_iter().enumerate().map(best_rounds).collect();
        let rejected = seen_disturbed.saturating_sub(count_disturbed(&kept));
        let likely_errors = self.collector.likely_errors(&kept, self.plans, &when_quiet);
        Collected { runs: kept, rejected, sensitivities, likely_errors }
    }

    /// A run's share of the samples. In lockstep a disturbance hits all targets alike, so where too few rounds were
    /// quiet, the means of many disturbed ones compare better than a few that were merely the least so.
    fn thin_out(&self, run: Vec<Round>) -> Vec<Round> {
        let merged = 2 * run.len() / 3 / self.per_run;
        let may_merge = self.plans.len() > 1 && self.collector.options.operations.is_none();
        if !may_merge || merged < 2 || self.is_complete(&run) {
            return least(run, self.per_run, |round| self.disturbance(round));
        }
        least(run, merged * self.per_run, |round| self.disturbance(round)).chunks(merged).map(Round::mean).collect()
    }
}
