//! Internal to perfql: how `benchmark` measures a target, apart from any machine code. It calibrates, collects and reduces.
//!
//! A *window* is one timing of some calls. A *sample* is one or more windows, each beside a window of a *baseline*
//! that has the same harness and known work in the target's place. Between samples the process times a chain of
//! multiplies, for the clock rate, and a run of independent adds, the *canary*, which slows down when another thread
//! shares the core. A *round* is one sample of each target, and a *run* is one process of each.
//!
//! All of it works through [`Machine`] and [`Sampler`], which the tests replace with a script.

mod baseline;
pub mod calibrate;
pub mod collect;
mod disturbance;
#[cfg(test)]
mod fake;
mod linking;
pub mod multiplies;
pub mod reduce;
mod shape;
mod stretches;
#[cfg(test)]
mod tests;
pub mod timing;

use std::time::Duration;

use perfql_base::Result;

use self::multiplies::{BASELINE_MULTIPLIES, multiply_cycles};
use self::timing::Timing;

/// What the user asks of a series. A count that is `None` is for the method to choose.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub samples: Option<u64>,
    pub runs: Option<u64>,
    pub iterations: Option<u64>,
    pub operations: Option<u64>,
    /// Calls may overlap, and are not kept apart as they are for latency.
    pub is_throughput: bool,
    /// The calls of a window follow one another without a loop.
    pub is_unrolled: bool,
    /// A call undoes the state of the machine, so that must be set again for the next.
    pub state_wears_off: bool,
}

/// How many calls make a sample. It is the mean of `windows` timings, each of `trips` times `copies` calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub copies: u64,
    pub trips: u64,
    pub windows: u64,
}

impl Shape {
    pub const ONE_CALL: Self = Self { copies: 1, trips: 1, windows: 1 };

    /// The calls in one window.
    pub fn calls(&self) -> u64 {
        self.copies * self.trips
    }

    pub fn calls_in_sample(&self) -> u64 {
        self.calls() * self.windows
    }
}

/// One process with a target and a harness in it.
pub trait Sampler {
    /// Makes it take its samples this way from now on.
    fn configure(&mut self, design: Design) -> Result<()>;
    /// Takes `count` samples in a row. Each has a timing for each pass over the counters.
    fn sample(&mut self, count: usize) -> Result<Vec<Vec<Timing>>>;
    /// Times the canary, in cycles, without calling the target.
    fn canary(&mut self) -> Result<f64>;
    /// Follows the measuring thread to another CPU.
    fn move_to(&mut self, cpu: usize) -> Result<()>;
}

/// Where samplers come from.
pub trait Machine {
    /// A fresh process for a run of the target at this position in the list.
    fn start(&self, target: usize, run: usize, design: Design) -> Result<Box<dyn Sampler + '_>>;
    /// The time since some fixed moment.
    fn now(&self) -> Duration;
    fn cpu(&self) -> usize;
    /// Moves the measuring thread to the next CPU that it may use, and gives that.
    fn move_on(&self) -> Result<usize>;
}

/// How the calls of a window are kept apart, and so what is taken off its time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Nothing between the calls. The baseline is the reading of the clock alone.
    BackToBack,
    /// An `lfence` before each call. The baseline calls a chain of multiplies, whose known latency is added back.
    Fenced,
    /// Each call's arguments wait for the last call's result. The baseline does the same with the chain of multiplies,
    /// or for a vector result, with an empty function.
    Linked(Link),
    /// The clock is read at the region's bounds. The baseline is the chain of multiplies as a region.
    Region,
}

/// The register that holds a call's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    pub is_vector: bool,
    pub number: usize,
}

impl Method {
    pub fn has_chain_in_baseline(self) -> bool {
        match self {
            Self::Fenced | Self::Region => true,
            Self::Linked(link) => !link.is_vector,
            Self::BackToBack => false,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::BackToBack => "back-to-back",
            Self::Fenced => "fenced",
            Self::Linked(_) => "linked",
            Self::Region => "region",
        }
    }
}

/// How a sampler takes its samples.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Design {
    pub method: Method,
    pub shape: Shape,
    /// For calibration: only the first pass is taken, and it has a window of an empty target too.
    pub is_trial: bool,
    /// Whether a window that is far slower than the others of its sample counts. If not, it is taken for a disturbance.
    pub keeps_slow_windows: bool,
    /// Whether each window reads the CPU time. That takes a system call, so it is only for long ones.
    pub reads_cpu_time: bool,
}

impl Design {
    pub fn of(method: Method, shape: Shape) -> Self {
        Self { method, shape, is_trial: false, keeps_slow_windows: false, reads_cpu_time: false }
    }

    /// The cycles of the target's own work in a window. `passes` is how often a region was entered.
    pub fn net_cycles(&self, target: f64, baseline: f64, passes: f64) -> f64 {
        let (chain, calls) = (f64::from(BASELINE_MULTIPLIES) * multiply_cycles(), self.shape.calls() as f64);
        match self.method {
            Method::Region => target - passes * (baseline / calls - chain),
            method if method.has_chain_in_baseline() => target - baseline + chain * calls,
            _ => target - baseline,
        }
    }
}

/// What must happen between the calls of a target that changes its own input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Renewal {
    #[default]
    Never,
    /// Memory is put back before each window, as the user asked. `operations` may put several calls in one.
    EachWindow,
    /// `setup` runs before each call, unless `operations` says how many calls it prepares for.
    BySetup,
    /// Memory is put back before each call, whatever `operations` is.
    EachCall,
}

/// What calibration must know about a target's code, from reading it and from watching a few calls.
#[derive(Clone, Debug)]
pub struct Traits {
    pub is_region: bool,
    /// The number of inputs in its pool.
    pub inputs: u64,
    /// The length in instructions of a snippet that is copied into the harness. A function is called instead.
    pub inline_instructions: Option<u64>,
    /// Each copy of the snippet waits for all of the one before, so they need nothing between them.
    pub is_chain: bool,
    pub has_branches: bool,
    /// The results that a call's arguments could be made to wait for.
    pub links: Vec<Link>,
    pub has_setup: bool,
    pub renewal: Renewal,
}

/// How one target of a series is measured.
#[derive(Clone, Debug)]
pub struct Plan {
    pub design: Design,
    /// How long one pass of a sample takes, with its baseline and all else.
    pub sample_time: Duration,
    /// What one call usually took when it was timed alone.
    pub usual_cycles: f64,
    /// How often a call passes through the region; 1 for any other target.
    pub passes: f64,
    pub inputs: u64,
    /// Whether a fence can tell its calls from those of an empty function.
    pub is_resolved_when_fenced: bool,
    /// The least that a fenced call took in the pilot, if a link won against that.
    pub fenced_cycles: Option<f64>,
    /// Whether a row is the sum of its windows, and not their mean.
    pub sums_windows: bool,
    /// The target is `main`, or is in it, so each sample is a process of its own.
    pub is_whole_program: bool,
    /// It changes memory or makes system calls, so a slow call may be its own doing, and must count.
    pub keeps_state: bool,
}

impl Plan {
    fn is_linked(&self) -> bool {
        matches!(self.design.method, Method::Linked(_))
    }
}
