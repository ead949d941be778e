//! One call, and how far its times can be trusted.

/// The general registers that pass arguments.
pub const ARGUMENTS: usize = 6;

/// Each stretch between two probes may be off by this share of a probe's cost. The probes keep its instructions from
/// overlapping with their neighbours, and take room in the caches and the branch predictor.
const UNCERTAIN_SHARE: f64 = 0.25;
/// Over fewer stretches than this, the error is no more than a few steps of the clock, and a time is always given.
const FEW_STRETCHES: u64 = 32;
/// A thread stops for perfql at each signal. The two wakings that this takes cannot be timed. They add 10 to 30 µs
/// on an idle VM, and this much on a busy one.
const SIGNAL_NANOSECONDS: f64 = 200e3;
/// It also stops when it starts a thread. So does the new one, at its start and its end, for which the first may wait.
const SPAWN_NANOSECONDS: f64 = 1e6;

/// By how many nanoseconds the stops of a thread may have lengthened its time.
pub fn delay_of_stops(signals: u32, spawns: u64) -> f64 {
    f64::from(signals) * SIGNAL_NANOSECONDS + spawns as f64 * SPAWN_NANOSECONDS
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Return,
    /// By an exception or a `longjmp`.
    Unwind,
    /// The same, but only a later probe showed it, so its time is not known.
    UnseenUnwind,
    /// By a tail call whose return could not be seen.
    Jump,
    /// Its thread or process ended first.
    Exit,
    /// It was still open when perfql left the process.
    Detach,
}

/// What was spent on each channel. `N` is at least the number of those.
#[derive(Clone, Copy)]
pub struct Spent<const N: usize> {
    pub channels: [f64; N],
    /// How many stretches between two probes that is made of.
    pub stretches: u64,
    /// How much the thread's stops may have added to it, in the costs of a probe.
    pub stops: u64,
}

impl<const N: usize> Spent<N> {
    pub const NOTHING: Self = Self { channels: [0.0; N], stretches: 0, stops: 0 };
    pub const UNKNOWN: Self = Self { channels: [f64::NAN; N], stretches: 0, stops: 0 };

    #[inline(always)]
    pub fn add(&mut self, more: &Self) {
        self.channels.iter_mut().zip(more.channels).for_each(|(own, more)| *own += more);
        self.stretches += more.stretches;
        self.stops += more.stops;
    }

    #[inline(always)]
    pub fn since(&self, earlier: &Self) -> Self {
        let channels = std::array::from_fn(|channel| self.channels[channel] - earlier.channels[channel]);
        Self { channels, stretches: self.stretches - earlier.stretches, stops: self.stops - earlier.stops }
    }

    /// For a channel that counts time or cycles, on which a probe costs so much.
    pub fn uncertainty(&self, probe_cost: f64) -> f64 {
        (self.stretches as f64 * UNCERTAIN_SHARE + self.stops as f64) * probe_cost
    }

    /// Whether the greater part of that comes from the thread's stops.
    pub fn is_uncertain_by_stops(&self) -> bool {
        self.stops as f64 > self.stretches as f64 * UNCERTAIN_SHARE
    }

    /// Whether the probes of callees, or stops, leave such a channel of so many calls more uncertain than it is large.
    #[inline(always)]
    pub fn is_swamped(&self, calls: u64, channel: usize, probe_cost: f64) -> bool {
        (self.stretches >= calls + FEW_STRETCHES || self.stops > 0)
            && self.uncertainty(probe_cost) > self.channels[channel]
    }
}

/// The registers at a call's start and end.
#[derive(Clone)]
pub struct Values {
    pub return_address: u64,
    pub arguments: [u64; ARGUMENTS],
    pub result: Option<u64>,
    /// The pointer that it stored through its first argument.
    pub stored: Option<u64>,
}

#[derive(Clone)]
pub struct Call<const N: usize> {
    pub site: u32,
    pub id: i64,
    /// 0 for none.
    pub parent: i64,
    pub depth: u32,
    /// The id of the call at depth 0 that it is in, or its own.
    pub outermost: i64,
    /// The time-stamp counter at its entry, and at its end.
    pub start: u64,
    pub finish: u64,
    /// While the call is open: the thread's totals at its entry.
    pub inclusive: Spent<N>,
    pub exclusive: Spent<N>,
    pub is_recursive: bool,
    pub values: Option<Box<Values>>,
}

/// Is told of each call of a thread, which is given by its process and its own id.
pub trait Sink<const N: usize> {
    fn begin(&mut self, _call: &Call<N>, _thread: (i32, i32)) {}
    fn end(&mut self, call: Call<N>, ending: Ending, thread: (i32, i32));
}
