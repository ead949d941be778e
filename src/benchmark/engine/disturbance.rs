//! Tells the samples that something else disturbed from those that nothing did.

use perfql_udf::robust::{median, spread};

use super::readings::{Timing, WINDOW_NOISE};

/// A canary this much slower than its best marks a sample as disturbed.
const TOLERANCE: f64 = 1.05;
/// Fewer samples than this say nothing about what is usual.
const FEWEST_SAMPLES: usize = 5;

/// The canary's best times so far, in cycles.
#[derive(Default)]
pub struct Quietest(Vec<f64>);

impl Quietest {
    /// The very best may be a fluke of the timer.
    const RANK: usize = 5;

    pub fn learn(&mut self, canary: f64) {
        self.0.insert(self.0.partition_point(|known| *known < canary), canary);
        self.0.truncate(Self::RANK);
    }

    pub fn best(&self) -> f64 {
        self.0.iter().rev().copied().find(|canary| canary.is_finite()).unwrap_or(f64::MAX).max(1.0)
    }
}

pub struct Round {
    pub cpu: usize,
    /// For each target, its timing in each pass.
    pub samples: Vec<Vec<Timing>>,
    /// The slowest of those that count.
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
        let is_spoilt = self.is_outlier || self.samples.iter().flatten().any(|timing| timing.was_retried);
        if is_spoilt { f64::INFINITY } else { (self.canary / (best * TOLERANCE)).clamp(1.0, f64::MAX) }
    }
}

/// How much slower a target was between two slow canaries than between two fast ones, as a share of their slowdown.
/// It may be negative: on Zen 3 a chain of `divsd` takes 13.5 cycles a link alone, and 13 beside a busy sibling.
pub fn sensitivity(runs: &[Vec<Round>], target: usize) -> Option<f64> {
    const BUSY: f64 = 1.15;
    let mut timings: Vec<&Timing> =
        runs.iter().flatten().map(|round| &round.samples[target][0]).filter(|t| t.canary.is_finite()).collect();
    timings.sort_by(|a, b| a.canary.total_cmp(&b.canary));
    let middle = |timings: &[&Timing], of: fn(&Timing) -> f64| {
        median(&mut timings.iter().map(|timing| of(timing)).collect::<Vec<_>>())
    };
    let calm = timings.get(..(timings.len() / 20).max(FEWEST_SAMPLES))?;
    let calm_canary = middle(calm, |timing| timing.canary)?;
    // One slow canary may be an interrupt, which the sample beside it never felt.
    let busy: Vec<&Timing> =
        timings.iter().copied().filter(|timing| timing.faster_canary > BUSY * calm_canary).collect();
    let cycles = |timing: &Timing| timing.target.ticks / timing.ticks_per_cycle;
    let slowdown = middle(&busy, cycles).filter(|_| busy.len() >= 2 * FEWEST_SAMPLES)? / middle(calm, cycles)? - 1.0;
    Some(slowdown / (middle(&busy, |timing| timing.faster_canary)? / calm_canary - 1.0))
}

/// Whether a target has been seen to read the same however busy the core is, so that it need not wait for quiet.
pub fn is_immune(sensitivity: Option<f64>) -> bool {
    sensitivity.is_some_and(|share| share.abs() < 0.01)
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
