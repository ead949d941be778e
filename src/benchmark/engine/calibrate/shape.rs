//! How many calls make a window, and how many windows a sample.

use perfql_base::{Result, fail};

use super::{MAX_GROWTH, Plan, SAMPLE_TIME, Tried, WINDOW_CYCLES, try_build};
use crate::Backend;
use crate::engine::harness::{Body, Method};
use crate::engine::rig::{Build, Rig};
use crate::engine::subject::Form;
use crate::rows::Shape;

/// The relative standard error that the mean of a series of 100 should have.
const TARGET_ERROR: f64 = 0.001;
/// Inline copies fit the micro-op cache in these numbers of instructions.
const LOOP_INSTRUCTIONS: u64 = 128;
const UNROLLED_INSTRUCTIONS: u64 = 1024;
const MAX_UNROLLED: u64 = 100_000;

/// Arranges calls into copies, trips and windows.
pub(super) struct Shaper {
    backend: Backend,
    /// Copies in the body of a loop, and without one.
    pub looped: u64,
    pub unrolled: u64,
    pool: u64,
}

impl Shaper {
    pub(super) fn new(plan: &Plan, rig: &Rig) -> Self {
        let (looped, unrolled) = match (plan.form, &rig.fixtures.body) {
            (Form::Inline(instructions, _), Body::Bytes(_) | Body::Instructions(_))
                if plan.build.method == Method::BackToBack =>
            {
                [LOOP_INSTRUCTIONS, UNROLLED_INSTRUCTIONS].map(|room| (room / instructions.len() as u64).max(1)).into()
            }
            _ => (1, 64),
        };
        Self { backend: rig.trial.setting.state.backend, looped, unrolled, pool: plan.pool.inputs.len() as u64 }
    }

    pub(super) fn of_calls(&self, calls: u64) -> Result<Shape> {
        let copies = match self.backend {
            Backend::Unroll if calls > MAX_UNROLLED => {
                fail!("the unroll backend takes at most {MAX_UNROLLED} operations")
            }
            Backend::Unroll => calls,
            Backend::Loop => (1..=self.looped).rev().find(|copies| calls.is_multiple_of(*copies)).unwrap_or(1),
        };
        Ok(Shape { copies, trips: calls / copies, windows: 1 })
    }

    /// One window for each sample, long enough to be timed well.
    pub(super) fn trips(&self, rig: &mut Rig, build: Build, single: Tried) -> Result<(Shape, Tried)> {
        let whole_pools = self.pool / gcd(self.pool, self.looped);
        let covers_pool = single.cycles * ((whole_pools * self.looped) as f64) < SAMPLE_TIME.as_nanos() as f64 * 3.0;
        let mut shape = Shape { copies: self.looped, trips: if covers_pool { whole_pools } else { 1 }, windows: 1 };
        if single.gross > MAX_GROWTH as f64 * WINDOW_CYCLES {
            shape.copies = 1;
            shape.trips =
                if single.cycles * (self.pool as f64) < SAMPLE_TIME.as_nanos() as f64 * 3.0 { self.pool } else { 1 };
            let sample_time = single.sample_time.mul_f64(shape.trips as f64 / self.pool.min(64) as f64);
            return Ok((shape, Tried { sample_time, ..single }));
        }
        loop {
            let tried = try_build(rig, Build { shape, ..build }, 8)?;
            let window = tried.gross * shape.calls() as f64;
            // When the spread is the machine's, short samples have the better chance of a quiet moment.
            let is_precise = !tried.is_calm || tried.spread / 10.0 <= TARGET_ERROR * tried.cycles;
            if window >= WINDOW_CYCLES && (is_precise || 2.0 * window > MAX_GROWTH as f64 * WINDOW_CYCLES) {
                return Ok((shape, tried));
            }
            shape.trips *= ((WINDOW_CYCLES / window.max(1.0)) as u64).next_power_of_two().clamp(2, 64);
        }
    }

    /// Enough windows that their mean is good to a cycle or a percent, as far as time allows.
    pub(super) fn windows_of(
        &self,
        rig: &mut Rig,
        build: Build,
        shape: Shape,
        fixed: Option<u64>,
        single: Tried,
    ) -> Result<(Shape, Tried)> {
        /// What the timer's step alone gives a window.
        const STEP_SPREAD: f64 = 15.0;
        let is_slow = single.sample_time * shape.calls().min(1 << 20) as u32 > 10 * SAMPLE_TIME;
        let turn = self.pool / gcd(self.pool, shape.calls());
        let shape = Shape { windows: fixed.unwrap_or(turn.min(64)), ..shape };
        let tried = try_build(rig, Build { shape, ..build }, if is_slow || fixed.is_some() { 1 } else { 10 })?;
        if fixed.is_some() || is_slow {
            return Ok((shape, tried));
        }
        let calls = shape.calls() as f64;
        let window_spread = (tried.spread * calls * (shape.windows as f64).sqrt()).max(STEP_SPREAD);
        let tolerated = if shape.calls() > 1 { 0.003 } else { 0.01 } * tried.cycles * calls;
        let wanted = (window_spread / tolerated.max(1.0)).powi(2) as u64;
        let window_time = tried.sample_time / shape.windows as u32;
        let affordable = (SAMPLE_TIME.as_nanos() / window_time.as_nanos().max(1)) as u64;
        let windows = wanted.min(affordable).clamp(1, 1024);
        let windows = if turn <= 4 * affordable { windows.next_multiple_of(turn) } else { windows };
        Ok((Shape { windows, ..shape }, Tried { sample_time: window_time * windows as u32, ..tried }))
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
