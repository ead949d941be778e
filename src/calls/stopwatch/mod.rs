//! Runs a program, and times or captures the calls of one function where they happen.
//!
//! Calls are numbered from 1, in the order in which they start in any thread. A call that starts inside another, in the
//! same thread, is part of that one, and has no number.

mod follow;
mod install;
mod reader;
mod routine;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use perfql_base::event_set::EventSet;
use perfql_base::repetition::Player;
use perfql_base::{Cancel, Job, Result};
use perfql_binary::{ElfAddress, Region};
use perfql_code::target::BinaryFile;
use perfql_inject::Process;
use perfql_linux::events::{Basic, Event};
use perfql_linux::launch::{Exit, Program};
use perfql_linux::placement;
use perfql_method::multiplies::{BASELINE_MULTIPLIES, multiply_cycles};

use self::follow::{Follower, Goal};
use self::install::Installer;
use self::reader::{ChainCount, Reader};
use self::routine::NEXT_TRAP;
use crate::channels::{Channels, Fallback};
use crate::drain::{KillOnDrop, drain};
use crate::ring::Slots;
use crate::supervisor::{self, Supervisor};

#[derive(Clone)]
pub enum Place {
    Function(ElfAddress),
    /// The code that picks the function for this CPU.
    IndirectFunction(ElfAddress),
    Region(Region),
}

/// What some calls cost together.
#[derive(Clone, Default)]
pub struct Cost {
    pub calls: u64,
    /// The calls that started inside them and met a probe's guard.
    pub nested: u64,
    /// The elapsed time, less the time that the thread was preempted.
    pub nanoseconds: f64,
    /// The part of that for which the thread slept or waited.
    pub blocked_nanoseconds: f64,
    /// From the time on the CPU, with that of the threads that the calls started and that ended within them.
    pub cycles: f64,
    /// The time on a CPU of those threads.
    pub helper_nanoseconds: f64,
    counts: Vec<f64>,
}

impl Cost {
    pub fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.nested += other.nested;
        self.nanoseconds += other.nanoseconds;
        self.blocked_nanoseconds += other.blocked_nanoseconds;
        self.cycles += other.cycles;
        self.helper_nanoseconds += other.helper_nanoseconds;
        self.counts.resize(other.counts.len(), 0.0);
        self.counts.iter_mut().zip(&other.counts).for_each(|(sum, count)| *sum += count);
    }
}

pub struct Call {
    pub number: u64,
    pub thread: i32,
    /// The core's clock rate around then.
    pub gigahertz: f64,
    pub cost: Cost,
}

/// How a run ended.
pub struct Outcome {
    pub ending: Ending,
    /// How many calls had started.
    pub calls: u64,
    pub has_loaded_target: bool,
    /// Whether a process called `exec`. What it became was not followed.
    pub has_lost_a_process: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Exited(Exit),
    TimedOut,
    /// perfql killed it, since it had what it wanted.
    Stopped,
}

/// A copy of the program as it was at the start of one call, without probes, and with only the calling thread.
pub struct Capture {
    pub number: u64,
    pub process: Process,
    /// Whether the program had other threads.
    pub had_threads: bool,
}

pub struct Stopwatch<'a> {
    name: &'a str,
    binary: &'a Arc<BinaryFile>,
    place: Place,
    events: &'a EventSet,
    fallback: Fallback,
    channels: Channels,
    job: &'a Job,
}

impl<'a> Stopwatch<'a> {
    /// With `may_calibrate`, cycles come from the time where there is no counter for them.
    pub fn new(
        name: &'a str,
        binary: &'a Arc<BinaryFile>,
        place: Place,
        events: &'a EventSet,
        may_calibrate: bool,
        job: &'a Job,
    ) -> Result<Self> {
        let fallback = if may_calibrate { Fallback::Cycles } else { Fallback::None };
        Ok(Self {
            name,
            binary,
            place,
            events,
            fallback,
            channels: Channels::choose(events, &placement::allowed_cpus(), fallback, Event::probe, job)?,
            job,
        })
    }

    /// Where the value of one of `EventSet::counted` comes from, as the `source` column names it.
    pub fn source(&self, position: usize) -> Option<&'static str> {
        let event = &self.events.counted[position];
        match self.channels.channel_of(position) {
            Some(0) => Some("tsc"),
            Some(_) if event.encodings.iter().any(|encoding| encoding.on_core) => Some("pmu"),
            Some(_) => Some("kernel"),
            None => self.fallback.covers(event).then_some("calibrated"),
        }
    }

    /// The value of each of `EventSet::counted`.
    pub fn values(&self, cost: &Cost) -> Vec<Option<f64>> {
        let ticks = cost.nanoseconds / self.channels.nanoseconds_per_tick;
        let channels: Vec<f64> = [ticks].into_iter().chain(cost.counts.iter().copied()).collect();
        let value = |(position, event): (usize, &Event)| match self.source(position)? {
            "calibrated" => Some(cost.cycles),
            "kernel" if event.unit.as_deref() == Some("ns") => {
                Some(self.channels.value(position, &channels)? + cost.helper_nanoseconds)
            }
            _ => self.channels.value(position, &channels),
        };
        self.events.counted.iter().enumerate().map(value).collect()
    }

    /// Runs the program, and gives each call to `on_call`, on another thread. A thread's calls come in their order.
    /// With `last`, the program is killed once that call has been given. With a player, it runs only in its turns.
    pub fn time(
        &self,
        program: &Program,
        timeout: Option<Duration>,
        last: Option<u64>,
        player: Option<&Player>,
        on_call: &mut (dyn FnMut(Call) -> Result<()> + Send),
    ) -> Result<Outcome> {
        Ok(self.run(program, timeout, last.map_or(Goal::Everything, Goal::Until), player, on_call)?.0)
    }

    /// Runs the program until it has started the calls with these numbers, which are in order. Those that it never
    /// reaches are missing. The captures can be used only on this thread.
    pub fn capture(
        &self,
        program: &Program,
        timeout: Option<Duration>,
        numbers: &[u64],
    ) -> Result<(Outcome, Vec<Capture>)> {
        self.run(program, timeout, Goal::Capture(numbers), None, &mut |_| Ok(()))
    }

    /// Every name that the target has in its binary.
    fn symbol_names(&self) -> Vec<String> {
        let entries = match &self.place {
            Place::Function(address) | Place::IndirectFunction(address) => vec![*address],
            Place::Region(region) => {
                region.begins.iter().filter_map(|begin| Some(self.binary.elf.function_at(*begin)?.address)).collect()
            }
        };
        let symbols = self.binary.elf.symbols().iter().filter(|symbol| entries.contains(&symbol.address));
        symbols.map(|symbol| symbol.name.to_string()).collect()
    }

    /// For each counter, what the baseline's chain of multiplies adds to it.
    fn chain_counts(&self) -> Vec<ChainCount> {
        let mut counts = vec![ChainCount::Exactly(0.0); self.channels.counters()];
        for (position, event) in self.events.counted.iter().enumerate() {
            let Some(counter) = self.channels.channel_of(position).and_then(|channel| channel.checked_sub(1)) else {
                continue;
            };
            counts[counter] = match event.basic {
                Some(Basic::Cycles) => ChainCount::Exactly(f64::from(BASELINE_MULTIPLIES) * multiply_cycles()),
                Some(Basic::Instructions) => ChainCount::Exactly(f64::from(BASELINE_MULTIPLIES)),
                _ if event.is_clock => ChainCount::ByTime,
                _ => ChainCount::Exactly(0.0),
            };
        }
        counts
    }

    fn run(
        &self,
        program: &Program,
        timeout: Option<Duration>,
        goal: Goal,
        player: Option<&Player>,
        on_call: &mut (dyn FnMut(Call) -> Result<()> + Send),
    ) -> Result<(Outcome, Vec<Capture>)> {
        let (job, channels) = (self.job, &self.channels);
        let ticks_per_nanosecond = 1.0 / channels.nanoseconds_per_tick;
        channels.confine(job)?;
        let kill = Cancel::default();
        // The turns of the others must not use its time up.
        let timeout = timeout.map(|timeout| timeout.saturating_mul(player.map_or(1, Player::players) as u32));
        let mut process = Process::launch(program, timeout, &kill)?;
        let slots = Arc::new(Slots::share(&process, routine::record_words(channels.counters()))?);
        slots.get(0).write(NEXT_TRAP, goal.first_trap());
        let routine = routine::routine(channels.counters(), slots.address, ticks_per_nanosecond)?;
        let (rejoins, (to_reader, to_supervisor)) = (Mutex::default(), supervisor::connect());
        let mut reader = Reader {
            name: self.name,
            ticks_per_nanosecond,
            chain_counts: self.chain_counts(),
            rejoins: &rejoins,
            last: if let Goal::Until(last) = goal { Some(last) } else { None },
            kill: &kill,
            player,
            on_call,
        };
        std::thread::scope(|scope| {
            let reading = scope.spawn(|| {
                let _kill = KillOnDrop(&kill);
                drain(&slots, to_supervisor, &mut reader, job)
            });
            let follow = || {
                let counters = supervisor::equip(&process, process.tracee.pid(), slots.get(0), channels, job)?;
                let mut installer = Installer::new(self, routine, &rejoins, job);
                installer.install(&mut process)?;
                player.inspect(|player| player.join_traced(process.tracee.pid()));
                let supervisor = Supervisor::start(process, counters, Arc::clone(&slots), channels, to_reader, job)?;
                Follower::new(supervisor, installer, goal, player, job).follow()
            };
            let followed = follow();
            // If the reader failed, that is why the program was killed.
            reading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(followed)
        })
    }
}
