//! From the records of a thread to what each of its calls cost: less the probes, and less the time it was preempted.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use perfql_base::repetition::Player;
use perfql_base::{Cancel, Result, lock, refuse};
use perfql_binary::patch::Probe;
use perfql_linux::{Pid, tsc};
use perfql_method::multiplies::{BASELINE_MULTIPLIES, REFERENCE_MULTIPLIES, multiply_cycles};
use perfql_udf::robust::{mean_without_outliers, median};
use rustc_hash::FxHashSet;

use super::routine::{self, BASELINE, CLOCKS, REFERENCE, word};
use super::{Call, Cost};
use crate::drain;
use crate::ring::{MISSING, SAVED_COUNTS, Slot};
use crate::supervisor::LastReadings;

/// How many of the latest chains give the cost of the probes, and the clock rate.
const RECENT_BASELINES: usize = 48;
const RECENT_REFERENCES: usize = 5;
/// A baseline within this many ticks or counts of the others is no outlier.
const BASELINE_NOISE: f64 = 60.0;
/// The two clocks of a checkpoint are not read at one moment, so less time off the CPU than this means none.
const CLOCK_NOISE_NANOSECONDS: f64 = 2_000.0;

/// What the baseline's chain of multiplies adds to a counter.
#[derive(Clone, Copy)]
pub enum ChainCount {
    Exactly(f64),
    /// The same share of the baseline's count as of its time.
    ByTime,
}

impl ChainCount {
    /// The probes' own part of a baseline's count, given their share of its time.
    fn taken_from(self, count: f64, probes_share: f64) -> f64 {
        match self {
            Self::Exactly(chain) => count - chain,
            Self::ByTime => count * probes_share,
        }
    }
}

pub struct Reader<'a> {
    pub name: &'a str,
    pub ticks_per_nanosecond: f64,
    /// For each counter.
    pub chain_counts: Vec<ChainCount>,
    /// The return addresses that have a probe. It grows if the program loads the library late.
    pub rejoins: &'a Mutex<FxHashSet<u64>>,
    /// The number of the call after which the program is to be killed, and the way to ask for that.
    pub last: Option<u64>,
    pub kill: &'a Cancel,
    pub player: Option<&'a Player<'a>>,
    pub on_call: &'a mut (dyn FnMut(Call) -> Result<()> + Send),
}

/// A call, or one of a checkpoint's chains, as it was recorded.
#[derive(Default)]
struct Timed {
    number: u64,
    started: u64,
    ticks: f64,
    nested: u64,
    helper_nanoseconds: f64,
    counts: Vec<f64>,
    /// The part of `ticks` for which the thread was off the CPU, and whether it had blocked of its own accord.
    off_cpu: f64,
    has_blocked: bool,
}

#[derive(Clone, Copy)]
struct Clocks {
    ticks: u64,
    cpu_nanoseconds: u64,
    times_blocked: u64,
}

#[derive(Default)]
pub struct Thread {
    id: i32,
    clocks: Option<Clocks>,
    /// The calls since the last reading of the clocks.
    unsettled: Vec<Timed>,
    /// The calls before that, which wait for the rest of the checkpoint.
    settled: Vec<Timed>,
    baselines: VecDeque<Timed>,
    reference_ticks: VecDeque<f64>,
}

fn keep_recent<T>(recent: &mut VecDeque<T>, new: T, most: usize) {
    if recent.len() == most {
        recent.pop_front();
    }
    recent.push_back(new);
}

impl Thread {
    /// Finds the time off the CPU since the last clocks, and gives the longest call what no gap could have held.
    fn settle(&mut self, now: Clocks, ticks_per_nanosecond: f64) {
        if let Some(before) = self.clocks.replace(now) {
            let elapsed = now.ticks.wrapping_sub(before.ticks) as f64;
            let on_cpu = now.cpu_nanoseconds.wrapping_sub(before.cpu_nanoseconds) as f64 * ticks_per_nanosecond;
            let starts = self.unsettled.iter().map(|call| call.started).chain([now.ticks]);
            let ends =
                [before.ticks].into_iter().chain(self.unsettled.iter().map(|call| call.started + call.ticks as u64));
            let longest_gap = starts.zip(ends).map(|(start, end)| start.saturating_sub(end)).max().unwrap_or(0);
            let off_cpu = elapsed - on_cpu - longest_gap as f64;
            // A call that lost the CPU is long, so it has a checkpoint right after it.
            if off_cpu > CLOCK_NOISE_NANOSECONDS * ticks_per_nanosecond
                && let Some(call) = self.unsettled.last_mut()
                && call.ticks > off_cpu
            {
                (call.off_cpu, call.has_blocked) = (off_cpu, now.times_blocked != before.times_blocked);
            }
        }
        self.settled.append(&mut self.unsettled);
    }
}

impl Reader<'_> {
    /// Hands on the calls whose checkpoint is complete.
    fn report(&mut self, thread: &mut Thread) -> Result<()> {
        if thread.settled.is_empty() {
            return Ok(());
        }
        let usual = |part: &dyn Fn(&Timed) -> f64| {
            mean_without_outliers(&mut thread.baselines.iter().map(part).collect::<Vec<_>>(), BASELINE_NOISE)
        };
        let reference = median(&mut Vec::from(thread.reference_ticks.clone()));
        // A thread's first call starts with a checkpoint, so these are missing only if it has written over its slot.
        let Some((baseline, reference)) = usual(&|chain| chain.ticks).zip(reference) else {
            refuse!("the program has written over the records of {}", self.name)
        };
        let ticks_per_multiply = (reference - baseline) / f64::from(REFERENCE_MULTIPLIES - BASELINE_MULTIPLIES);
        let ticks_per_cycle = ticks_per_multiply / multiply_cycles();
        let probe_ticks = baseline - f64::from(BASELINE_MULTIPLIES) * ticks_per_multiply;
        let of_probes = |(counter, chain): (usize, &ChainCount)| {
            chain.taken_from(usual(&|baseline| baseline.counts[counter]).unwrap_or(f64::NAN), probe_ticks / baseline)
        };
        let probe_counts: Vec<f64> = self.chain_counts.iter().enumerate().map(of_probes).collect();

        for mut call in thread.settled.drain(..) {
            let on_cpu = call.ticks - probe_ticks - call.off_cpu;
            call.counts.iter_mut().zip(&probe_counts).for_each(|(count, probes)| *count -= probes);
            let blocked = if call.has_blocked { (call.off_cpu - self.paused_ticks(&call)).max(0.0) } else { 0.0 };
            let cost = Cost {
                calls: 1,
                nested: call.nested,
                nanoseconds: (on_cpu + blocked) / self.ticks_per_nanosecond,
                blocked_nanoseconds: blocked / self.ticks_per_nanosecond,
                cycles: (on_cpu + call.helper_nanoseconds * self.ticks_per_nanosecond) / ticks_per_cycle,
                helper_nanoseconds: call.helper_nanoseconds,
                counts: call.counts,
            };
            let gigahertz = self.ticks_per_nanosecond / ticks_per_cycle;
            (self.on_call)(Call { number: call.number, thread: thread.id, gigahertz, cost })?;
        }
        Ok(())
    }

    /// How much of a call fell in the turns of other programs.
    fn paused_ticks(&self, call: &Timed) -> f64 {
        let (Some(player), Some(ticks), now) = (self.player, tsc::now(), Instant::now()) else { return 0.0 };
        let time = |ticks: f64| Duration::from_nanos((ticks / self.ticks_per_nanosecond) as u64);
        let started = now.checked_sub(time(ticks.saturating_sub(call.started) as f64)).unwrap_or(now);
        player.paused_during(started..started + time(call.ticks)).as_nanos() as f64 * self.ticks_per_nanosecond
    }

    /// Refuses a call that made a tail call whose return had no probe: the clock ran on past its end.
    fn check_tail_call(&self, left_for: u64) -> Result<()> {
        if left_for != 0 && !lock(self.rejoins).contains(&left_for) {
            refuse!(
                "{} ends in a tail call whose return cannot be seen. Build it with -fno-optimize-sibling-calls, or \
                 benchmark the function that it calls",
                self.name
            );
        }
        Ok(())
    }
}

/// A counter that could not be read at one end gives a difference far from any real one.
fn count_of(difference: u64) -> f64 {
    if difference >= MISSING / 2 { f64::NAN } else { difference as f64 }
}

impl drain::Reader for Reader<'_> {
    type Thread = Thread;

    fn start(&mut self, _: Pid, task: Pid) -> Thread {
        Thread { id: task.as_raw(), ..Thread::default() }
    }

    fn take<'a>(&mut self, thread: &mut Thread, records: impl Iterator<Item = &'a [AtomicU64]>) -> Result<()> {
        for record in records {
            let read = |word: usize| record[word].load(Ordering::Relaxed);
            let timed = || Timed {
                number: read(word::TAG),
                started: read(word::STARTED),
                ticks: read(word::STOPPED).wrapping_sub(read(word::STARTED)) as i64 as f64,
                nested: read(word::NESTED),
                helper_nanoseconds: read(word::HELPER_TIME) as f64,
                counts: (word::COUNTS..record.len()).map(|word| count_of(read(word))).collect(),
                ..Timed::default()
            };
            match read(word::TAG) as i64 {
                1.. => {
                    // An indirect jump may be taken for a tail call, but then the call ends at its own `ret`.
                    if read(word::ENDED_BY) != u64::from(Probe::Return.number()) || read(word::NESTED) > 0 {
                        self.check_tail_call(read(word::LEFT_FOR))?;
                    }
                    self.report(thread)?;
                    thread.unsettled.push(timed());
                    if self.last == Some(read(word::TAG)) {
                        self.kill.request();
                    }
                }
                tag if tag == i64::from(CLOCKS) => {
                    let (ticks, cpu_nanoseconds) = (read(word::STARTED), read(word::CPU_TIME));
                    let clocks = Clocks { ticks, cpu_nanoseconds, times_blocked: read(word::TIMES_BLOCKED) };
                    thread.settle(clocks, self.ticks_per_nanosecond);
                }
                tag if tag == i64::from(BASELINE) => keep_recent(&mut thread.baselines, timed(), RECENT_BASELINES),
                tag if tag == i64::from(REFERENCE) => {
                    keep_recent(&mut thread.reference_ticks, timed().ticks, RECENT_REFERENCES)
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn finish(&mut self, mut thread: Thread, slot: Slot, last: &LastReadings) -> Result<()> {
        let lost = slot.read(routine::LOST);
        if lost > 0 {
            refuse!(
                "the end of {lost} calls of {} could not be seen: they switch stacks, as coroutines do, or are left by a \
                 longjmp or an exception that arrives in a library. Benchmark a function that returns",
                self.name
            );
        }
        let number = slot.read(routine::NUMBER);
        let is_open = slot.read(routine::OPEN_AT) != 0 && number as i64 > 0;
        if is_open {
            self.check_tail_call(slot.read(routine::LEFT_FOR))?;
        }
        // A call that is still open has ended with its thread, as by `exit`.
        if is_open
            && !last.was_killed
            && let Some((now, counts)) = last.channels.split_first()
        {
            let started = slot.read(routine::STARTED);
            let count = |(counter, now): (u64, &u64)| count_of(now.wrapping_sub(slot.read(SAVED_COUNTS + 8 * counter)));
            thread.unsettled.push(Timed {
                number,
                started,
                ticks: now.saturating_sub(started) as f64,
                nested: slot.read(routine::NESTED),
                helper_nanoseconds: slot.read(routine::HELPER_TIME) as f64,
                counts: (0..).zip(counts).map(count).collect(),
                ..Timed::default()
            });
            if let Some(cpu_nanoseconds) = last.cpu_time {
                // Whether it blocked is not known, so its elapsed time is left as it is.
                thread.settle(
                    Clocks { ticks: *now, cpu_nanoseconds, times_blocked: u64::MAX },
                    self.ticks_per_nanosecond,
                );
            }
        }
        thread.settled.append(&mut thread.unsettled);
        self.report(&mut thread)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_keeps_the_chains_share_of_the_baseline() {
        // 90 cycles, of which the chain takes 30, on a core with four slots a cycle.
        assert_eq!(
            ChainCount::ByTime.taken_from(360.0, 60.0 / 90.0),
            4.0 * ChainCount::Exactly(30.0).taken_from(90.0, 0.0)
        );
    }
}
