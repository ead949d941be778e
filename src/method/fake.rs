//! A scripted machine, on which the method runs without any process.

use std::cell::Cell;
use std::time::Duration;

use crate::multiplies::{BASELINE_MULTIPLIES, multiply_cycles};
use perfql_base::Result;
use perfql_udf::robust::{mean, mean_without_outliers};

use crate::timing::{Reading, Timing, WINDOW_NOISE};
use crate::{Design, Machine, Method, Sampler};

pub const TICKS_PER_NANOSECOND: f64 = 2.0;
/// The rate of its one counter.
pub const SLOTS_PER_CYCLE: f64 = 6.0;
/// In cycles.
const QUIET_CANARY: f64 = 2560.0;
const READING_THE_CLOCK: f64 = 70.0;
const READING_THE_COUNTER: f64 = 45.0;
const FENCE: f64 = 20.0;
/// What an empty function's call and return take, which any real work hides.
const EMPTY_CALL: f64 = 4.0;
const BETWEEN_SAMPLES: f64 = 10_000.0;
const STARTING: f64 = 5e6;

#[derive(Clone, Copy)]
pub struct Target {
    /// The cycles of the n-th call of a process, on a quiet core.
    pub cycles: fn(u64) -> f64,
    /// The share of the canary's slowdown that it shows too.
    pub sensitivity: f64,
    /// The share of a call that its result waits for.
    pub linked_share: f64,
}

pub struct Fake {
    pub targets: Vec<Target>,
    /// The canary's slowdown on a CPU at a time, in seconds: 1 when the core is quiet.
    pub busy: fn(usize, f64) -> f64,
    pub gigahertz: fn(f64) -> f64,
    /// The cycles that an interrupt adds to the n-th window of the machine.
    pub interrupt: fn(u64) -> f64,
    seconds: Cell<f64>,
    windows: Cell<u64>,
    cpu: Cell<usize>,
}

impl Fake {
    pub fn quiet(targets: &[Target]) -> Self {
        let (seconds, windows, cpu) = Default::default();
        Self {
            targets: targets.into(),
            busy: |_, _| 1.0,
            gigahertz: |_| 3.0,
            interrupt: |_| 0.0,
            seconds,
            windows,
            cpu,
        }
    }

    fn spend(&self, cycles: f64) {
        self.seconds.set(self.seconds.get() + cycles / (self.gigahertz)(self.seconds.get()) / 1e9);
    }

    fn slowdown(&self) -> f64 {
        (self.busy)(self.cpu.get(), self.seconds.get())
    }
}

impl Machine for Fake {
    fn start(&self, target: usize, _: usize, design: Design) -> Result<Box<dyn Sampler + '_>> {
        self.spend(STARTING);
        Ok(Box::new(Process { machine: self, target: self.targets[target], design, calls: 0 }))
    }

    fn now(&self) -> Duration {
        Duration::from_secs_f64(self.seconds.get())
    }

    fn cpu(&self) -> usize {
        self.cpu.get()
    }

    fn move_on(&self) -> Result<usize> {
        self.cpu.set(1 - self.cpu.get());
        Ok(self.cpu.get())
    }
}

struct Process<'a> {
    machine: &'a Fake,
    target: Target,
    design: Design,
    calls: u64,
}

impl Process<'_> {
    fn one_sample(&mut self) -> Timing {
        let (machine, Design { method, shape, .. }) = (self.machine, self.design);
        let (started, before) = (machine.now(), machine.slowdown());
        let ticks_per_cycle = TICKS_PER_NANOSECOND / (machine.gigahertz)(machine.seconds.get());
        let harness = READING_THE_CLOCK + if method == Method::BackToBack { 0.0 } else { FENCE * shape.calls() as f64 };
        let chains =
            if method.has_chain_in_baseline() { f64::from(BASELINE_MULTIPLIES) * shape.calls() as f64 } else { 0.0 };
        let mut windows = Vec::new();
        for _ in 0..shape.windows {
            let mut work: f64 = (self.calls..self.calls + shape.calls()).map(self.target.cycles).sum();
            let share = if matches!(method, Method::Linked(_)) { self.target.linked_share } else { 1.0 };
            // Time that is lost to a busy sibling overlaps with nothing.
            work *= share + (machine.slowdown() - 1.0) * self.target.sensitivity;
            work += (machine.interrupt)(machine.windows.replace(machine.windows.get() + 1));
            self.calls += shape.calls();
            machine.spend(work + 2.0 * harness);
            windows.push(harness + work);
        }
        machine.spend(BETWEEN_SAMPLES);
        let target = if self.design.keeps_slow_windows {
            mean(&windows)
        } else {
            mean_without_outliers(&mut windows, WINDOW_NOISE)
        };
        let reading = |cycles: f64| {
            let ticks = cycles * ticks_per_cycle;
            let slots = vec![SLOTS_PER_CYCLE * (cycles + READING_THE_COUNTER)];
            Reading { ticks, cpu_ticks: ticks, passes: 1.0, counts: slots.clone(), kept_counts: slots }
        };
        Timing {
            ticks_per_cycle,
            span: machine.now() - started,
            canary: QUIET_CANARY * before.max(machine.slowdown()),
            faster_canary: QUIET_CANARY * before.min(machine.slowdown()),
            empty: reading(harness + if chains > 0.0 { EMPTY_CALL * shape.calls() as f64 } else { 0.0 }),
            baseline: reading(harness + chains * multiply_cycles()),
            target: reading(target.unwrap()),
            ..Timing::default()
        }
    }
}

impl Sampler for Process<'_> {
    fn configure(&mut self, design: Design) -> Result<()> {
        self.design = design;
        Ok(())
    }

    fn sample(&mut self, count: usize) -> Result<Vec<Vec<Timing>>> {
        Ok((0..count).map(|_| vec![self.one_sample()]).collect())
    }

    fn canary(&mut self) -> Result<f64> {
        self.machine.spend(BETWEEN_SAMPLES);
        Ok(QUIET_CANARY * self.machine.slowdown())
    }

    fn move_to(&mut self, _: usize) -> Result<()> {
        Ok(())
    }
}
