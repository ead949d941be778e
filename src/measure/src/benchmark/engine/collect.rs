//! Takes samples from fresh processes until enough of them were undisturbed, or patience runs out.
//!
//! A round is one sample of each target, taken close together in random order on one CPU. It is kept or dropped whole.

use std::time::{Duration, Instant};

use perfql_linux::placement::{THIS_THREAD, current_cpu};
use perfql_udf::robust::{median, spread};

use super::calibrate::Plan;
use super::readings::{Timing, WINDOW_NOISE};
use super::rig::Rig;
use super::{Trial, placement};
use crate::Result;

const SAMPLES: usize = 100;
const RUNS: usize = 10;
/// By default a series of a slow target has fewer samples, so that it takes about this long.
const SERIES_TIME: Duration = Duration::from_secs(3);
const FEWEST_SAMPLES: usize = 5;
/// How long to wait for quiet, beyond the time that the samples need. A comparison is worth more.
const PATIENCE: Duration = Duration::from_millis(90);
const LOCKSTEP_PATIENCE: Duration = Duration::from_millis(500);
/// After this long without a quiet sample, another CPU is tried.
const MOVE_AFTER: Duration = Duration::from_millis(2);
/// A canary this much slower than its best marks a sample as disturbed.
const TOLERANCE: f64 = 1.05;
/// The canaries on either side of a longer sample say nothing about it.
const LONGEST_GAUGED: Duration = Duration::from_millis(10);

/// The canary's best times so far, in cycles.
#[derive(Default)]
pub struct Quietest(Vec<f64>);

impl Quietest {
    /// The very best may be a fluke of the timer.
    const RANK: usize = 5;

    fn learn(&mut self, canary: f64) {
        self.0.insert(self.0.partition_point(|known| *known < canary), canary);
        self.0.truncate(Self::RANK);
    }

    fn best(&self) -> f64 {
        self.0.iter().rev().copied().find(|canary| canary.is_finite()).unwrap_or(f64::MAX).max(1.0)
    }
}

pub struct Round {
    pub cpu: usize,
    /// For each target, its timing in each pass.
    pub samples: Vec<Vec<Timing>>,
    canary: f64,
    /// An interrupt, or the like, is in one of its windows.
    is_outlier: bool,
}

impl Round {
    /// Up to 1 for a round that is undisturbed.
    fn disturbance(&self, best: f64) -> f64 {
        let is_spoilt = self.is_outlier || self.samples.iter().flatten().any(|timing| timing.was_retried);
        if is_spoilt { f64::INFINITY } else { (self.canary / (best * TOLERANCE)).clamp(1.0, f64::MAX) }
    }
}

pub struct Collected {
    /// For each run, its rounds in the order in which they were taken.
    pub runs: Vec<Vec<Round>>,
    pub rejected: usize,
    /// For each target.
    pub sensitivities: Vec<Option<f64>>,
}

struct Collector<'a> {
    trial: &'a Trial<'a>,
    plans: &'a [Plan<'a>],
    quietest: &'a mut Quietest,
    random: fastrand::Rng,
    round_time: Duration,
    per_run: usize,
    /// Time that has gone on samples beyond those that were asked for.
    waited: Duration,
}

pub fn collect(trial: &Trial, plans: &[Plan], quietest: &mut Quietest) -> Result<Collected> {
    let request = trial.request;
    let round_time = plans.iter().map(|plan| plan.sample_time).sum::<Duration>() * trial.meter.passes.len() as u32;
    let affordable = (SERIES_TIME.as_nanos() * plans.len() as u128 / round_time.as_nanos().max(1)) as usize;
    let default = affordable.clamp(FEWEST_SAMPLES, SAMPLES).max(request.runs.unwrap_or(0) as usize);
    let samples = request.samples.map_or(default, |samples| samples as usize);
    if request.samples.is_none() && samples < SAMPLES {
        trial.job.notice(format!("a slow target gets fewer than {SAMPLES} samples; samples => N asks for more"));
    }
    let is_whole_program = plans.iter().any(|plan| plan.is_whole_program);
    let wanted = if is_whole_program { samples } else { request.runs.map_or(RUNS.min(samples), |runs| runs as usize) };
    let patience = (round_time * samples as u32 / 2)
        .clamp(if plans.len() > 1 { LOCKSTEP_PATIENCE } else { PATIENCE }, SERIES_TIME);
    let per_run = samples.div_ceil(wanted);
    let random = fastrand::Rng::with_seed(trial.seed as u64);
    let mut collector = Collector { trial, plans, quietest, random, round_time, per_run, waited: Duration::ZERO };

    // A run that seemed quiet may turn out not to have been, once the canary has been seen to do better.
    let mut runs: Vec<Vec<Round>> = Vec::new();
    while runs.len() < wanted
        || collector.waited < patience && runs.iter().filter(|run| collector.is_complete(run)).count() < wanted
    {
        let (started, waited) = (Instant::now(), collector.waited);
        // Each run gets a share of the patience, so that a busy machine leaves all of them some choice.
        let share = patience.saturating_sub(waited) / (wanted.saturating_sub(runs.len()) as u32 / 2 + 1);
        runs.push(collector.run(waited + share)?);
        if runs.len() > wanted {
            collector.waited = waited + started.elapsed();
        }
    }
    Ok(collector.choose(runs, wanted, samples))
}

impl Collector<'_> {
    fn is_complete(&self, run: &[Round]) -> bool {
        let best = self.quietest.best();
        run.iter().filter(|round| round.disturbance(best) <= 1.0).count() >= self.per_run
    }

    fn run(&mut self, wait_until: Duration) -> Result<Vec<Round>> {
        // The order of starting decides which process gets which physical pages, so it is random too.
        let mut order: Vec<usize> = (0..self.plans.len()).collect();
        self.random.shuffle(&mut order);
        let mut rigs: Vec<Option<Rig>> = self.plans.iter().map(|_| None).collect();
        for target in order.iter().filter(|target| !self.plans[**target].is_whole_program) {
            rigs[*target] = Some(self.plans[*target].start(self.trial)?);
        }
        let is_reusable = rigs.iter().all(Option::is_some);
        let (mut rounds, mut last_quiet, mut next_marking) = (Vec::new(), Instant::now(), self.per_run);
        while rounds.len() < self.per_run || is_reusable && self.waited < wait_until && !self.is_complete(&rounds) {
            self.trial.job.check_cancelled()?;
            let (started, is_extra) = (Instant::now(), rounds.len() >= self.per_run);
            self.random.shuffle(&mut order);
            let block = self.block(&mut rigs, &order, rounds.is_empty())?;
            if block.iter().any(|round| round.disturbance(self.quietest.best()) <= 1.0) {
                last_quiet = Instant::now();
            } else if last_quiet.elapsed() > MOVE_AFTER {
                self.move_on(&rigs)?;
                last_quiet = Instant::now();
            }
            rounds.extend(block);
            // Each marking looks at all the rounds, so they get rarer as there are more.
            if self.trial.request.operations.is_none() && rounds.len() >= next_marking {
                mark_outliers(&mut rounds);
                next_marking = rounds.len() + rounds.len() / 16;
            }
            self.waited += if is_extra { started.elapsed() } else { Duration::ZERO };
        }
        Ok(rounds)
    }

    /// Some rounds. A target's turn starts with a sample that is thrown away, since others have had the core.
    fn block(&mut self, rigs: &mut [Option<Rig>], order: &[usize], is_first: bool) -> Result<Vec<Round>> {
        let fitting = (MOVE_AFTER.as_nanos() / self.round_time.as_nanos().max(1)) as usize;
        let count = if rigs.len() > 1 { 1 } else { fitting.clamp(1, self.per_run) };
        let warm_up = usize::from(fitting > 4 || is_first && self.round_time < SERIES_TIME / 10);
        let cpu = current_cpu().unwrap_or(0);
        let mut rounds: Vec<Round> = (0..count)
            .map(|_| Round { cpu, samples: vec![Vec::new(); rigs.len()], canary: 0.0, is_outlier: false })
            .collect();
        for target in order {
            let plan = &self.plans[*target];
            let samples = match &mut rigs[*target] {
                Some(rig) => rig.sample(warm_up + count)?.split_off(warm_up),
                None => {
                    let run = |pass| Ok(plan.start(self.trial)?.run_program(pass)?.0);
                    vec![(0..self.trial.meter.passes.len()).map(run).collect::<Result<_>>()?]
                }
            };
            for (round, passes) in rounds.iter_mut().zip(samples) {
                for timing in &passes {
                    self.quietest.learn(timing.canary);
                    round.canary =
                        if plan.sample_time < LONGEST_GAUGED { round.canary.max(timing.canary) } else { round.canary };
                }
                round.samples[*target] = passes;
            }
        }
        Ok(rounds)
    }

    fn move_on(&self, rigs: &[Option<Rig>]) -> Result<()> {
        let cpus = &self.trial.meter.cpus;
        let here = cpus.iter().position(|cpu| Some(*cpu) == current_cpu()).unwrap_or(0);
        let mut threads = rigs.iter().flatten().map(|rig| rig.process.tracee.pid()).chain([THIS_THREAD]);
        threads.try_for_each(|thread| placement::pin(thread, cpus[(here + 1) % cpus.len()]))
    }

    /// The quietest runs, and the quietest rounds of each. Among undisturbed ones, the first.
    fn choose(&self, runs: Vec<Vec<Round>>, wanted: usize, samples: usize) -> Collected {
        let best = self.quietest.best();
        let disturbed =
            |runs: &[Vec<Round>]| runs.iter().flatten().filter(|round| round.disturbance(best) > 1.0).count();
        let seen_disturbed = disturbed(&runs);
        let sensitivities = (0..self.plans.len()).map(|target| sensitivity(&runs, target)).collect();
        let runs = runs.into_iter().map(|run| least(run, self.per_run, |round| round.disturbance(best))).collect();
        let worst = |run: &Vec<Round>| run.iter().map(|round| round.disturbance(best)).fold(1.0, f64::max);
        let runs = least(runs, wanted, worst).into_iter().enumerate();
        let share = |number: usize| samples / wanted + usize::from(number < samples % wanted);
        let runs: Vec<Vec<Round>> =
            runs.map(|(number, run)| least(run, share(number), |round| round.disturbance(best))).collect();
        if 4 * disturbed(&runs) > samples {
            self.trial.job.notice(
                "the machine was never quiet for long enough, so disturbed samples were kept and may read high. \
                 preflight() looks for the cause",
            );
        }
        Collected { rejected: seen_disturbed - disturbed(&runs), runs, sensitivities }
    }
}

/// How much slower a target was beside the slowest canaries than beside the fastest, as a share of their difference.
fn sensitivity(runs: &[Vec<Round>], target: usize) -> Option<f64> {
    let mut timings: Vec<&Timing> =
        runs.iter().flatten().map(|round| &round.samples[target][0]).filter(|t| t.canary.is_finite()).collect();
    timings.sort_by(|a, b| a.canary.total_cmp(&b.canary));
    let few = (timings.len() / 20).max(FEWEST_SAMPLES);
    let (calm, busy) = (timings.get(..few)?, timings.get(timings.len().checked_sub(4 * few)?..)?);
    let slowdown = |of: fn(&Timing) -> f64| {
        let [calm, busy] =
            [calm, busy].map(|timings| median(&mut timings.iter().map(|timing| of(timing)).collect::<Vec<_>>()));
        Some(busy? / calm? - 1.0)
    };
    let canary = slowdown(|timing| timing.canary).filter(|slowdown| *slowdown > 0.1)?;
    Some((slowdown(|timing| timing.target.ticks / timing.ticks_per_cycle)? / canary).max(0.0))
}

/// The `count` items with the lowest scores, in their order.
fn least<T>(items: Vec<T>, count: usize, score: impl Fn(&T) -> f64) -> Vec<T> {
    let mut numbered: Vec<(usize, T)> = items.into_iter().enumerate().collect();
    numbered.sort_by(|a, b| score(&a.1).total_cmp(&score(&b.1)));
    numbered.truncate(count);
    numbered.sort_by_key(|(number, _)| *number);
    numbered.into_iter().map(|(_, item)| item).collect()
}

/// Marks the rounds in which a window took far longer than it usually does in this process.
fn mark_outliers(rounds: &mut [Round]) {
    rounds.iter_mut().for_each(|round| round.is_outlier = false);
    for target in 0..rounds[0].samples.len() {
        let cycles = |round: &Round| round.samples[target][0].target.ticks / round.samples[target][0].ticks_per_cycle;
        let mut all: Vec<f64> = rounds.iter().map(cycles).collect();
        let (usual, spread) = (median(&mut all).unwrap_or(0.0), spread(&mut all).unwrap_or(0.0));
        let limit = usual + (6.0 * spread).max(0.1 * usual).max(WINDOW_NOISE);
        rounds
            .iter_mut()
            .filter(|_| all.len() >= FEWEST_SAMPLES)
            .for_each(|round| round.is_outlier |= cycles(round) > limit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_canary_is_learnt_and_a_fluke_does_not_set_it() {
        let mut quietest = Quietest::default();
        [4400.0; 8].into_iter().for_each(|canary| quietest.learn(canary));
        assert_eq!(quietest.best(), 4400.0);
        [100.0, f64::INFINITY, 2600.0, 2601.0, 2602.0, 2603.0].into_iter().for_each(|canary| quietest.learn(canary));
        assert_eq!(quietest.best(), 2603.0);
    }

    #[test]
    fn the_least_disturbed_are_kept_in_their_order() {
        assert_eq!(
            least(vec![('a', 2.0), ('b', 1.0), ('c', 3.0), ('d', 1.0), ('e', 1.0)], 2, |item| item.1),
            [('b', 1.0), ('d', 1.0)]
        );
    }
}
