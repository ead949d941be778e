//! How many calls make a window, and how many windows a sample.

use std::time::Duration;

use perfql_base::{Result, fail};

use crate::calibrate::{Trial, try_design};
use crate::{Design, Method, Sampler, Shape, Traits};

/// A window this long makes the timer's step, and the pipeline's filling, a fifth of a percent.
const WINDOW_CYCLES: f64 = 16_000.0;
/// Windows grow, up to this factor, until they are precise enough.
pub(crate) const MAX_GROWTH: u64 = 4;
/// Where the calls of a sample are timed one by one, or must cover a pool, it may take this long.
pub(crate) const SAMPLE_TIME: Duration = Duration::from_millis(2);
/// The same in cycles, at a usual clock rate.
const SAMPLE_CYCLES: f64 = 3.0 * SAMPLE_TIME.as_nanos() as f64;
/// The relative standard deviation that a sample should have: it makes 0.1% for the mean of a hundred.
const TARGET_SPREAD: f64 = 0.01;
/// The same for a sample of several windows: of single calls, and of batches.
const SINGLE_CALL_SPREAD: f64 = 0.01;
const BATCH_SPREAD: f64 = 0.003;
/// The spread, in cycles, that the timer's step alone gives a window.
const STEP_SPREAD: f64 = 15.0;
const MAX_WINDOWS: u64 = 1024;
/// The most windows in a sample of a trial.
const TRIAL_WINDOWS: u64 = 64;
/// Copies of a snippet fit the micro-op cache in these numbers of instructions: in a loop, and without one.
const LOOP_INSTRUCTIONS: u64 = 128;
const UNROLLED_INSTRUCTIONS: u64 = 1024;
const UNROLLED_CALLS: u64 = 64;
const MAX_UNROLLED: u64 = 100_000;

/// Arranges calls into copies, trips and windows. Each way gives a shape, and the time of a sample of that shape.
pub(crate) struct Shaper {
    method: Method,
    is_unrolled: bool,
    /// The most copies in the body of a loop, and without one.
    looped: u64,
    unrolled: u64,
    inputs: u64,
    has_setup: bool,
    /// What calls showed when they were timed alone.
    single: Trial,
}

impl Shaper {
    pub fn new(method: Method, traits: &Traits, is_unrolled: bool, single: Trial) -> Self {
        let (looped, unrolled) = match traits.inline_instructions {
            Some(length) if method == Method::BackToBack => {
                ((LOOP_INSTRUCTIONS / length).max(1), (UNROLLED_INSTRUCTIONS / length).max(1))
            }
            _ => (1, UNROLLED_CALLS),
        };
        Self { method, is_unrolled, looped, unrolled, inputs: traits.inputs, has_setup: traits.has_setup, single }
    }

    fn attempt(&self, sampler: &mut dyn Sampler, shape: Shape, samples: usize) -> Result<Trial> {
        try_design(sampler, Design::of(self.method, shape), samples)
    }

    /// For when the number of calls in a window is free.
    pub fn choose(&self, sampler: &mut dyn Sampler, iterations: Option<u64>) -> Result<(Shape, Duration)> {
        if self.is_unrolled {
            let calls = ((WINDOW_CYCLES / self.single.cycles.max(1.0)) as u64).clamp(1, self.unrolled);
            self.with_windows(sampler, calls.next_multiple_of(self.inputs.min(self.unrolled)), iterations)
        } else if let Some(trips) = iterations {
            let shape = Shape { copies: self.looped, trips, windows: 1 };
            Ok((shape, self.attempt(sampler, shape, 1)?.sample_time))
        } else {
            self.one_long_window(sampler)
        }
    }

    /// One window for each sample, long enough to be timed well.
    fn one_long_window(&self, sampler: &mut dyn Sampler) -> Result<(Shape, Duration)> {
        let fits_in_sample = |calls: u64| self.single.cycles * (calls as f64) < SAMPLE_CYCLES;
        if self.single.gross_cycles > MAX_GROWTH as f64 * WINDOW_CYCLES {
            let trips = if fits_in_sample(self.inputs) { self.inputs } else { 1 };
            let sample_time = self.single.sample_time.mul_f64(trips as f64 / self.inputs.min(TRIAL_WINDOWS) as f64);
            return Ok((Shape { trips, ..Shape::ONE_CALL }, sample_time));
        }
        // So many trips use each input equally often.
        let whole_pools = self.inputs / gcd(self.inputs, self.looped);
        let trips = if fits_in_sample(whole_pools * self.looped) { whole_pools } else { 1 };
        let mut shape = Shape { copies: self.looped, trips, windows: 1 };
        loop {
            let trial = self.attempt(sampler, shape, 8)?;
            let window = trial.gross_cycles * shape.calls() as f64;
            // When the spread is the machine's, short samples have the better chance of a quiet moment.
            let is_precise = !trial.is_calm || trial.spread <= TARGET_SPREAD * trial.cycles;
            let may_double = 2.0 * window <= MAX_GROWTH as f64 * WINDOW_CYCLES;
            // On a busy CPU, a preemption beside a long window may have been taken off it. A sample's CPU time is sure.
            let is_long = !self.has_setup && trial.sample_time > SAMPLE_TIME;
            if is_long || window >= WINDOW_CYCLES && (is_precise || !may_double) {
                return Ok((shape, trial.sample_time));
            }
            shape.trips *= ((WINDOW_CYCLES / window.max(1.0)) as u64).next_power_of_two().clamp(2, 64);
        }
    }

    /// Windows of `calls` calls: `fixed` of them, or enough that their mean is good to a cycle or a percent, as far as
    /// time allows.
    pub fn with_windows(&self, sampler: &mut dyn Sampler, calls: u64, fixed: Option<u64>) -> Result<(Shape, Duration)> {
        if self.is_unrolled && calls > MAX_UNROLLED {
            fail!("the unroll backend takes at most {MAX_UNROLLED} operations");
        }
        let in_loop = || (1..=self.looped).rev().find(|copies| calls.is_multiple_of(*copies)).unwrap_or(1);
        let copies = if self.is_unrolled { calls } else { in_loop() };
        // So many windows use each input equally often.
        let whole_pools = self.inputs / gcd(self.inputs, calls);
        let shape = Shape { copies, trips: calls / copies, windows: fixed.unwrap_or(whole_pools.min(TRIAL_WINDOWS)) };
        let is_slow = self.single.sample_time.mul_f64(calls as f64) > 10 * SAMPLE_TIME;
        if fixed.is_some() || is_slow {
            return Ok((shape, self.attempt(sampler, shape, 1)?.sample_time));
        }
        let trial = self.attempt(sampler, shape, 10)?;
        let window_spread = (trial.spread * calls as f64 * (shape.windows as f64).sqrt()).max(STEP_SPREAD);
        let tolerated = if calls > 1 { BATCH_SPREAD } else { SINGLE_CALL_SPREAD } * trial.cycles * calls as f64;
        let wanted = (window_spread / tolerated.max(1.0)).powi(2) as u64;
        let window_time = trial.sample_time / shape.windows as u32;
        let affordable = (SAMPLE_TIME.as_nanos() / window_time.as_nanos().max(1)) as u64;
        let mut windows = wanted.min(affordable).clamp(1, MAX_WINDOWS);
        if whole_pools <= MAX_GROWTH * affordable {
            windows = windows.next_multiple_of(whole_pools);
        }
        Ok((Shape { windows, ..shape }, window_time * windows as u32))
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
