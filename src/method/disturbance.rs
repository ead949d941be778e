//! Tells the samples that something else disturbed from those that nothing did.

use perfql_udf::robust::{median, spread};

use crate::Design;
use crate::timing::{Timing, WINDOW_NOISE};

/// A canary this much slower than its best marks a sample as disturbed.
const TOLERANCE: f64 = 1.05;
/// One that is this much slower shows a busy core beyond doubt.
const BUSY: f64 = 1.15;
/// Fewer samples than this say nothing about what is usual.
const FEWEST_SAMPLES: usize = 5;

/// The canary's best times so far, in cycles.
#[derive(Default)]
pub struct BestCanary(Vec<f64>);

impl BestCanary {
    /// The very best may be a fluke of the timer.
    const RANK: usize = 5;

    pub fn learn(&mut self, canary: f64) {
        self.0.insert(self.0.partition_point(|known| *known < canary), canary);
        self.0.truncate(Self::RANK);
    }

    /// Until a canary has been seen, any counts as quiet.
    pub fn get(&self) -> f64 {
        self.0.iter().rev().copied().find(|canary| canary.is_finite()).unwrap_or(f64::MAX).max(1.0)
    }
}

pub fn is_quiet(canary: f64, best: f64) -> bool {
    canary <= best * TOLERANCE
}

/// One sample of each target.
pub struct Round {
    pub cpu: usize,
    /// For each target, its timing in each pass.
    pub samples: Vec<Vec<Timing>>,
    /// The slowest canary beside its samples; or 0 if they are so long that canaries say nothing about them.
    pub canary: f64,
    /// How many rounds it is the mean of.
    pub merged: u64,
    /// An interrupt, or the like, is in one of its windows.
    is_outlier: bool,
}

impl Round {
    pub fn new(cpu: usize, targets: usize) -> Self {
        Self { cpu, samples: vec![Vec::new(); targets], canary: 0.0, merged: 1, is_outlier: false }
    }

    /// `rounds` must not be empty.
    pub fn mean(rounds: &[Round]) -> Self {
        let first = &rounds[0];
        let mean = |target: usize, pass: usize| {
            Timing::mean(&rounds.iter().map(|round| &round.samples[target][pass]).collect::<Vec<_>>())
        };
        let samples = first
            .samples
            .iter()
            .enumerate()
            .map(|(target, passes)| (0..passes.len()).map(|pass| mean(target, pass)).collect());
        let canary = rounds.iter().map(|round| round.canary).fold(0.0, f64::max);

        Self { cpu: first.cpu, samples: samples.collect(), canary, merged: rounds.len() as u64, is_outlier: false }
    }

    /// Up to 1 for a round that is undisturbed.
    pub fn disturbance(&self, best: f64) -> f64 {
        let is_spoilt = self.is_outlier || self.samples.iter().flatten().any(|timing| timing.was_interrupted);
        if is_spoilt { f64::INFINITY } else { (self.canary / (best * TOLERANCE)).clamp(1.0, f64::MAX) }
    }
}

/// What a target usually took in some rounds, in cycles, and what the canary did on both sides of it.
#[derive(Clone, Copy)]
pub struct Usual {
    cycles: f64,
    canary: f64,
}

impl Usual {
    /// `None` if the rounds are too few to say.
    pub fn of<'a>(rounds: impl Iterator<Item = &'a Round>, target: usize, design: &Design) -> Option<Self> {
        // A canary of 0 marks samples that are too long for it.
        let timings = rounds.filter(|round| round.canary > 0.0).map(|round| &round.samples[target][0]);
        let net = |timing: &Timing| {
            design.net_cycles(timing.cycles(&timing.target), timing.cycles(&timing.baseline), timing.target.passes)
        };
        let (mut cycles, mut canaries): (Vec<f64>, Vec<f64>) =
            timings.map(|timing| (net(timing), timing.faster_canary)).unzip();
        if cycles.len() < FEWEST_SAMPLES {
            return None;
        }
        Some(Self { cycles: median(&mut cycles)?, canary: median(&mut canaries)? })
    }

    /// The share by which samples like these read high because the core was busy. `quiet` are those of the same target
    /// beside a quiet canary. Without any, it is taken to slow down as much as the canary, if that was by much.
    pub fn likely_error(self, quiet: Option<Self>, best_canary: f64) -> f64 {
        let slowdown = self.canary / best_canary;
        match quiet {
            _ if is_quiet(self.canary, best_canary) => 0.0,
            Some(quiet) => (self.cycles / quiet.cycles).clamp(1.0, slowdown) - 1.0,
            None if slowdown > BUSY => slowdown - 1.0,
            None => 0.0,
        }
    }
}

/// How much slower a target was between two slow canaries than between two fast ones, as a share of their slowdown.
/// It may be negative: on Zen 3 a chain of `divsd` takes 13.5 cycles a link alone, and 13 beside a busy sibling.
pub fn sensitivity(runs: &[Vec<Round>], target: usize) -> Option<f64> {
    let mut timings: Vec<&Timing> =
        runs.iter().flatten().map(|round| &round.samples[target][0]).filter(|t| t.canary.is_finite()).collect();
    timings.sort_by(|a, b| a.canary.total_cmp(&b.canary));
    let middle = |timings: &[&Timing], of: fn(&Timing) -> f64| {
        median(&mut timings.iter().map(|timing| of(timing)).collect::<Vec<_>>())
    };
    let calmest = timings.get(FEWEST_SAMPLES - 1)?.canary;
    let quiet = timings.partition_point(|timing| is_quiet(timing.canary, calmest));
    let calm = &timings[..quiet.min(timings.len() / 20).max(FEWEST_SAMPLES)];
    let calm_canary = middle(calm, |timing| timing.canary)?;
    // One slow canary may be an interrupt, which the sample beside it never felt.
    let busy: Vec<&Timing> =
        timings.iter().copied().filter(|timing| timing.faster_canary > BUSY * calm_canary).collect();
    if busy.len() < 2 * FEWEST_SAMPLES {
        return None;
    }
    let cycles = |timing: &Timing| timing.cycles(&timing.target);
    let slowdown = middle(&busy, cycles)? / middle(calm, cycles)? - 1.0;
    Some(slowdown / (middle(&busy, |timing| timing.faster_canary)? / calm_canary - 1.0))
}

/// Whether a target has been seen to read the same however busy the core is, so that it need not wait for quiet.
pub fn is_immune(sensitivity: Option<f64>) -> bool {
    const NEGLIGIBLE: f64 = 0.01;
    sensitivity.is_some_and(|share| share.abs() < NEGLIGIBLE)
}

/// The `count` items with the lowest scores, in their order.
pub fn least<T>(items: Vec<T>, count: usize, score: impl Fn(&T) -> f64) -> Vec<T> {
    let mut numbered: Vec<(usize, T)> = items.into_iter().enumerate().collect();
    numbered.sort_by(|a, b| score(&a.1).total_cmp(&score(&b.1)));
    numbered.truncate(count);
    numbered.sort_by_key(|(number, _)| *number);
    numbered.into_iter().map(|(_, item)| item).collect()
}

/// Marks the rounds in which a window took far longer than it usually does in this process.
pub fn mark_outliers(rounds: &mut [Round]) {
    /// An outlier is above the median by this many standard deviations, and by this share.
    const DEVIATIONS: f64 = 6.0;
    const SHARE: f64 = 0.1;
    rounds.iter_mut().for_each(|round| round.is_outlier = false);
    if rounds.len() < FEWEST_SAMPLES {
        return;
    }
    for target in 0..rounds[0].samples.len() {
        let cycles = |round: &Round| round.samples[target][0].cycles(&round.samples[target][0].target);
        let mut all: Vec<f64> = rounds.iter().map(cycles).collect();
        let Some((usual, spread)) = median(&mut all).zip(spread(&mut all)) else { continue };
        let limit = usual + (DEVIATIONS * spread).max(SHARE * usual).max(WINDOW_NOISE);
        rounds.iter_mut().for_each(|round| round.is_outlier |= cycles(round) > limit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_canary_is_learnt_and_a_fluke_does_not_set_it() {
        let mut best = BestCanary::default();
        [4400.0; 8].into_iter().for_each(|canary| best.learn(canary));
        assert_eq!(best.get(), 4400.0);
        [100.0, f64::INFINITY, 2600.0, 2601.0, 2602.0, 2603.0].into_iter().for_each(|canary| best.learn(canary));
        assert_eq!(best.get(), 2603.0);
    }

    #[test]
    fn a_target_that_a_busy_sibling_speeds_up_is_not_immune() {
        let round = |(canary, ticks)| {
            let mut timing = Timing { ticks_per_cycle: 1.0, canary, faster_canary: canary, ..Timing::default() };
            timing.target.ticks = ticks;
            Round { samples: vec![vec![timing]], ..Round::new(0, 1) }
        };
        let run = |when_busy| [(2560.0, 13.5), (3600.0, when_busy)].repeat(20).into_iter().map(round).collect();
        assert_eq!([13.0, 13.5, 14.0].map(|ticks| is_immune(sensitivity(&[run(ticks)], 0))), [false, true, false]);
    }

    #[test]
    fn the_least_disturbed_are_kept_in_their_order() {
        assert_eq!(
            least(vec![('a', 2.0), ('b', 1.0), ('c', 3.0), ('d', 1.0), ('e', 1.0)], 2, |item| item.1),
            [('b', 1.0), ('d', 1.0)]
        );
    }
}
