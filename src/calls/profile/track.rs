//! Tracks calls beside other work, which asks a [`Timeline`] about them.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use perfql_base::event_set::EventSet;
use perfql_base::{Job, Result};
use perfql_linux::events::{Catalog, Event};
use perfql_linux::{Pid, tsc};

use super::call::{Call, Ending, Sink};
use super::call_stack::{Context, Thread};
use super::collected::Collected;
use super::session::{Ready, Session, check_complete};
use crate::channels::{Channels, Fallback};
use crate::drain::{self, KillOnDrop, drain};
use crate::ring::Slot;
use crate::supervisor::LastReadings;
use crate::timeline::{Calls, TimedCall, Timeline};
use crate::{Site, Subject, Tracked};

/// The monotonic clock is steered, by up to a microsecond in this time, so it is tied to the time-stamp counter this often.
const TIE_PERIOD: Duration = Duration::from_millis(2);

/// From the time-stamp counter to the monotonic clock.
#[derive(Clone, Copy)]
struct Clocks {
    /// Both at one moment.
    tie: (u64, u64),
    nanoseconds_per_tick: f64,
}

impl Clocks {
    fn monotonic(&self, ticks: u64) -> u64 {
        let since_tie = ticks.wrapping_sub(self.tie.0) as i64 as f64 * self.nanoseconds_per_tick;
        self.tie.1.saturating_add_signed(since_tie as i64)
    }
}

struct ToTimeline<'a> {
    calls: &'a mut Calls,
    collected: &'a mut Collected<1>,
    clocks: Clocks,
    probe_cost: [f64; 1],
}

impl Sink<1> for ToTimeline<'_> {
    fn begin(&mut self, &Call { id, parent, outermost, site, start, .. }: &Call<1>, (process, thread): (i32, i32)) {
        let start = self.clocks.monotonic(start);
        self.calls.begin(TimedCall {
            id,
            parent,
            outermost,
            site,
            process,
            thread,
            start,
            finish: u64::MAX,
            duration: None,
        });
    }

    fn end(&mut self, call: Call<1>, ending: Ending, thread: (i32, i32)) {
        let mut inclusive = call.inclusive;
        self.collected.censor(call.site, 1, &mut inclusive, &self.probe_cost);
        let duration = inclusive.channels[0] * self.clocks.nanoseconds_per_tick;
        let is_known = !duration.is_nan() && ending != Ending::Detach;
        self.calls.end(thread.1, call.id, self.clocks.monotonic(call.finish), is_known.then_some(duration));
        self.collected.end(call, ending, thread);
    }
}

struct Reader<'a> {
    context: Context<1>,
    collected: Collected<1>,
    sites: &'a [Site],
    timeline: &'a Timeline,
    clocks: Clocks,
}

impl Reader<'_> {
    fn with_sink(&mut self, work: impl FnOnce(&mut Context<1>, &mut ToTimeline)) {
        let (calls, probe_cost) = (&mut self.timeline.calls(), self.context.probe_cost);
        work(
            &mut self.context,
            &mut ToTimeline { calls, collected: &mut self.collected, clocks: self.clocks, probe_cost },
        );
    }
}

impl drain::Reader for Reader<'_> {
    type Thread = Thread<1>;

    fn start(&mut self, process: Pid, task: Pid) -> Thread<1> {
        Thread::new(&self.context, process.as_raw(), task.as_raw())
    }

    fn take<'a>(&mut self, thread: &mut Thread<1>, records: impl Iterator<Item = &'a [AtomicU64]>) -> Result<()> {
        self.with_sink(|context, sink| thread.take(context, records, sink));
        self.context.switches.check(self.sites, "during")
    }

    fn check(&self, slot: Slot) -> Result<()> {
        check_complete(slot)
    }

    fn end_pass<'a>(&mut self, started: u64, behind: impl Iterator<Item = &'a Thread<1>>) {
        self.timeline.advance(self.clocks.monotonic(behind.map(Thread::read_until).fold(started, u64::min)));
        if self.clocks.monotonic(started) > self.clocks.tie.1 + TIE_PERIOD.as_nanos() as u64 {
            self.clocks.tie = tsc::with_monotonic_clock().unwrap_or(self.clocks.tie);
        }
    }

    fn finish(&mut self, thread: Thread<1>, _: Slot, last: &LastReadings) -> Result<()> {
        self.with_sink(|context, sink| thread.finish(context, last, sink));
        Ok(())
    }
}

/// Ends the timeline when it is dropped, so that nobody waits for a reader that has failed.
struct EndOnDrop<'a>(&'a Timeline);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        self.0.advance(u64::MAX);
    }
}

/// Patches a program, and calls `work`. With `keeps_ended`, the timeline has each call for [`Timeline::take_ended`].
pub fn track(
    subject: &Subject,
    functions: &[String],
    keeps_ended: bool,
    job: &Job,
    work: impl FnOnce(&Tracked) -> Result<()>,
) -> Result<()> {
    let time = EventSet::resolve(&Catalog::system(), &["duration_time"])?;
    let channels = Channels::choose(&time, &[], Fallback::None, Event::probe, job)?;
    let mut session = Session::new(Some(functions), false, &channels, job);
    session.is_sampled = true;
    session.run(subject, |Ready { process, slots, supervisor, design, sites, patches, gate, .. }| {
        let timeline = &Timeline::new(patches.stand_ins().collect(), patches.new_code().collect(), keeps_ended);
        let tie = tsc::with_monotonic_clock().unwrap_or_default();
        let mut reader = Reader {
            context: Context::new(&design, &channels, sites.len(), patches.rejoins()),
            collected: Collected::new(sites.len(), true, [true]),
            sites: &sites,
            timeline,
            clocks: Clocks { tie, nanoseconds_per_tick: channels.nanoseconds_per_tick },
        };
        // The reader goes on to the supervisor's end, so that even a cancelled statement leaves no call open.
        let reading = &Job { observer: job.observer.clone(), ..Job::default() };
        let (start, gate) = (|| _ = gate.open(), &gate);
        let stop = || {
            session.end.request();
            // The supervisor of a command that was never started is waiting for that.
            gate.open();
            timeline.wait_until(u64::MAX);
        };
        let (worked, read) = std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                let _guards = (KillOnDrop(&session.end), EndOnDrop(timeline));
                drain(&slots, supervisor, &mut reader, reading)
            });
            let worked =
                work(&Tracked { process: process.as_raw(), sites: &sites, timeline, start: &start, stop: &stop });
            stop();
            (worked, thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        reader.collected.report_times(&sites, reader.context.probe_cost[0], "during", job);
        read.and(worked)
    })
}
