//! What a sampler reports for one sample.

use std::time::Duration;

/// No single window is called an outlier for less than this many ticks or cycles.
pub const WINDOW_NOISE: f64 = 150.0;

/// The mean of a sample's windows of one kind.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// The elapsed ticks of the time-stamp counter, less those for which the thread was preempted.
    pub ticks: f64,
    /// The ticks on the CPU: of all the process's threads, if the target uses several.
    pub cpu_ticks: f64,
    /// How often a region was entered; otherwise 1.
    pub passes: f64,
    /// For each counter: over all the windows, and over those that the design keeps.
    pub counts: Vec<f64>,
    pub kept_counts: Vec<f64>,
}

/// One pass over one sample.
#[derive(Clone, Debug, Default)]
pub struct Timing {
    pub ticks_per_cycle: f64,
    /// How long the whole sample took, with its baselines and its set-up.
    pub span: Duration,
    /// The slower of the canaries on either side, in cycles. It is infinite if the clock rate changed in between.
    pub canary: f64,
    pub faster_canary: f64,
    /// Of an empty target, in a trial or where there are counters.
    pub empty: Reading,
    pub baseline: Reading,
    pub target: Reading,
    /// The position in the order of inputs at which the sample starts.
    pub position: usize,
    /// The thread lost the CPU during a short sample, or the kernel moved a counter while it was being read.
    pub was_interrupted: bool,
    pub was_not_counting: bool,
    /// A region was entered and not left.
    pub is_unbalanced: bool,
}

fn mean_of<T>(all: &[&T], part: impl Fn(&T) -> f64) -> f64 {
    all.iter().map(|one| part(one)).sum::<f64>() / all.len() as f64
}

impl Reading {
    fn mean(all: &[&Reading]) -> Self {
        let counters = 0..all[0].counts.len();
        Self {
            ticks: mean_of(all, |reading| reading.ticks),
            cpu_ticks: mean_of(all, |reading| reading.cpu_ticks),
            passes: mean_of(all, |reading| reading.passes),
            counts: counters.clone().map(|counter| mean_of(all, |reading| reading.counts[counter])).collect(),
            kept_counts: counters.map(|counter| mean_of(all, |reading| reading.kept_counts[counter])).collect(),
        }
    }
}

impl Timing {
    /// The elapsed time of one of its readings, in cycles.
    pub fn cycles(&self, reading: &Reading) -> f64 {
        reading.ticks / self.ticks_per_cycle
    }

    /// `all` must not be empty.
    pub fn mean(all: &[&Timing]) -> Self {
        let reading =
            |part: fn(&Timing) -> &Reading| Reading::mean(&all.iter().map(|timing| part(timing)).collect::<Vec<_>>());
        // Weighted so that the mean's cycles are the mean of the cycles, however the clock rate moved.
        let ticks = mean_of(all, |timing| timing.target.ticks.max(1.0));
        let cycles = mean_of(all, |timing| timing.target.ticks.max(1.0) / timing.ticks_per_cycle);
        let steady: Vec<&Timing> = all.iter().copied().filter(|timing| timing.canary.is_finite()).collect();
        Self {
            ticks_per_cycle: ticks / cycles,
            canary: if steady.is_empty() { f64::INFINITY } else { mean_of(&steady, |timing| timing.canary) },
            faster_canary: mean_of(all, |timing| timing.faster_canary),
            empty: reading(|timing| &timing.empty),
            baseline: reading(|timing| &timing.baseline),
            target: reading(|timing| &timing.target),
            was_not_counting: all.iter().any(|timing| timing.was_not_counting),
            ..all[0].clone()
        }
    }
}
