//! Takes samples from fresh processes until enough of them were undisturbed, or patience runs out.
//!
//! A round is one sample of each target, taken close together in random order on one CPU. It is kept or dropped whole.

use std::time::{Duration, Instant};

use perfql_base::Result;
use perfql_linux::placement::{THIS_THREAD, current_cpu};

use super::calibrate::Plan;
use super::disturbance::{Quietest, Round, is_immune, least, mark_outliers, sensitivity};
use super::rig::Rig;
use super::{Trial, placement};

const SAMPLES: usize = 100;
const RUNS: usize = 10;
/// By default a series of a slow target has fewer samples, so that it takes about this long.
const SERIES_TIME: Duration = Duration::from_secs(3);
const FEWEST_SAMPLES: usize = 5;
/// How long to wait for quiet, beyond the time that the samples need. A comparison is worth more.
const PATIENCE: Duration = Duration::from_millis(70);
const LOCKSTEP_PATIENCE: Duration = Duration::from_millis(500);
/// After this long without a quiet sample, another CPU is tried.
const MOVE_AFTER: Duration = Duration::from_millis(2);
/// The canaries on either side of a longer sample say nothing about it.
const LONGEST_GAUGED: Duration = Duration::from_millis(10);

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
    is_immune: bool,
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
    let mut collector =
        Collector { trial, plans, quietest, random, round_time, per_run, waited: Duration::ZERO, is_immune: false };

    // A run that seemed quiet may turn out not to have been, once the canary has been seen to do better.
    let mut runs: Vec<Vec<Round>> = Vec::new();
    while runs.len() < wanted
        || collector.waited < patience && runs.iter().filter(|run| collector.is_complete(run)).count() < wanted
    {
        let (started, waited) = (Instant::now(), collector.waited);
        // Each run gets a share of the patience, so that a busy machine leaves all of them some choice.
        let share = patience.saturating_sub(waited) / (wanted.saturating_sub(runs.len()) as u32 / 2 + 1);
        runs.push(collector.run(waited + share)?);
        if runs.len() <= 2 * RUNS {
            let sensitivities: Vec<_> = (0..plans.len()).map(|target| sensitivity(&runs, target)).collect();
            collector.is_immune = sensitivities.iter().copied().all(is_immune);
            // A core whose sibling is busy all the time looks quiet, until another has been seen.
            if sensitivities[0].is_none() && [2, 3, 6, 7].contains(&runs.len()) {
                collector.move_on(&[])?;
            }
        }
        if runs.len() > wanted {
            collector.waited = waited + started.elapsed();
        }
    }
    Ok(collector.choose(runs, wanted, samples))
}

impl Collector<'_> {
    /// The canary's time that samples are held to.
    fn standard(&self) -> f64 {
        self.quietest.best() * if self.is_immune { 10.0 } else { 1.0 }
    }

    fn is_complete(&self, run: &[Round]) -> bool {
        let best = self.standard();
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
            let block = self.block(&mut rigs, &order, rounds.len())?;
            if block.iter().any(|round| round.disturbance(self.standard()) <= 1.0) {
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
    fn block(&mut self, rigs: &mut [Option<Rig>], order: &[usize], taken: usize) -> Result<Vec<Round>> {
        let fitting = (MOVE_AFTER.as_nanos() / self.round_time.as_nanos().max(1)) as usize;
        // In lockstep the turns are as short as can be, until there are so many that their overhead counts for more.
        let most = if rigs.len() == 1 { self.per_run } else { (taken / self.per_run).min(4) };
        let count = fitting.min(most).max(1);
        let warm_up = usize::from(fitting > 4 || taken == 0 && self.round_time < SERIES_TIME / 10);
        let cpu = current_cpu().unwrap_or(0);
        let mut rounds: Vec<Round> = (0..count).map(|_| Round::new(cpu, rigs.len())).collect();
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
        let standard = self.standard();
        let disturbance = |round: &Round| round.disturbance(standard);
        let disturbed = |runs: &[Vec<Round>]| -> usize {
            runs.iter().flatten().filter(|round| disturbance(round) > 1.0).map(|round| round.merged as usize).sum()
        };
        let seen_disturbed = disturbed(&runs);
        let sensitivities = (0..self.plans.len()).map(|target| sensitivity(&runs, target)).collect();
        let runs = runs.into_iter().map(|run| self.thin_out(run, disturbance)).collect();
        // Among runs that were never quiet, the one that took the most rounds is the surest.
        let worst = |run: &Vec<Round>| {
            run.iter().map(|round| 1.0 + (disturbance(round) - 1.0) / round.merged as f64).fold(1.0, f64::max)
        };
        let share = |number: usize| samples / wanted + usize::from(number < samples % wanted);
        let runs = least(runs, wanted, worst).into_iter().enumerate();
        let runs: Vec<Vec<Round>> = runs.map(|(number, run)| least(run, share(number), disturbance)).collect();
        if 4 * runs.iter().flatten().filter(|round| disturbance(round) > 1.0).count() > samples {
            self.trial.job.notice(
                "the machine was never quiet for long enough, so disturbed samples were kept and may read high. \
                 preflight() looks for the cause",
            );
        }
        Collected { rejected: seen_disturbed.saturating_sub(disturbed(&runs)), runs, sensitivities }
    }

    /// A run's share of the samples. In lockstep a disturbance hits all targets alike, so where too few rounds were
    /// quiet, the means of many disturbed ones compare better than a few that were merely the least so.
    fn thin_out(&self, run: Vec<Round>, disturbance: impl Fn(&Round) -> f64) -> Vec<Round> {
        let merged = 2 * run.len() / 3 / self.per_run;
        if self.plans.len() == 1 || self.trial.request.operations.is_some() || merged < 2 || self.is_complete(&run) {
            return least(run, self.per_run, disturbance);
        }
        least(run, merged * self.per_run, disturbance).chunks(merged).map(Round::mean).collect()
    }
}
