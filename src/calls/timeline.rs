//! The tracked calls of each thread on the clock of samples, so that a sample can be tied to the call around it.

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

use perfql_base::lock;
use rustc_hash::FxHashMap;

/// With this many calls remembered, the program waits for the samples to catch up.
const MAX_CALLS: usize = 1 << 20;

/// Its times are nanoseconds of the monotonic clock.
#[derive(Clone, Copy)]
pub struct TimedCall {
    pub id: i64,
    /// 0 for none.
    pub parent: i64,
    /// The tracked call that it is in and that has no parent, or itself.
    pub outermost: i64,
    pub site: u32,
    pub process: i32,
    pub thread: i32,
    pub start: u64,
    /// `u64::MAX` while it is open.
    pub finish: u64,
    /// Without the probes.
    pub duration: Option<f64>,
}

/// A call that is filled in once it has ended.
pub type Awaited = Arc<OnceLock<TimedCall>>;

#[derive(Default)]
pub struct Calls {
    /// Each thread's, in the order in which they started.
    threads: FxHashMap<i32, Vec<TimedCall>>,
    awaited: FxHashMap<i64, Awaited>,
    /// Those that have ended since they were last taken, if anyone takes them.
    ended: Option<Vec<TimedCall>>,
    /// All that happened before this time is known.
    known_until: u64,
    wanted_until: u64,
}

impl Calls {
    pub fn begin(&mut self, mut call: TimedCall) {
        let calls = self.threads.entry(call.thread).or_default();
        // The two clocks are tied anew now and then, which may set the time back by some nanoseconds.
        call.start = call.start.max(calls.last().map_or(0, |last| last.start));
        calls.push(call);
    }

    pub fn end(&mut self, thread: i32, id: i64, finish: u64, duration: Option<f64>) {
        let Some(calls) = self.threads.get_mut(&thread) else { return };
        let is_last = calls.last().is_some_and(|last| last.id == id);
        let position = if is_last { Ok(calls.len() - 1) } else { calls.binary_search_by_key(&id, |call| call.id) };
        let Ok(position) = position else { return };
        let call = &mut calls[position];
        (call.finish, call.duration) = (finish, duration);
        self.ended.iter_mut().for_each(|ended| ended.push(*call));
        if let Some(awaited) = self.awaited.remove(&id) {
            awaited.get_or_init(|| *call);
        }
    }

    /// The innermost call that a thread was in at a moment.
    fn around(&mut self, thread: i32, moment: u64) -> Option<Awaited> {
        let calls = self.threads.get(&thread)?;
        let mut call = calls[..calls.partition_point(|call| call.start <= moment)].last()?;
        while call.finish <= moment {
            call = &calls[calls.binary_search_by_key(&call.parent, |call| call.id).ok()?];
        }
        let is_open = call.finish == u64::MAX;
        Some(if is_open {
            Arc::clone(self.awaited.entry(call.id).or_default())
        } else {
            Arc::new(OnceLock::from(*call))
        })
    }
}

/// One thread adds the calls, and another asks about them.
pub struct Timeline {
    calls: Mutex<Calls>,
    changed: Condvar,
    /// From each instruction in the stubs that stands for one of the program's, to the address of that.
    pub stand_ins: FxHashMap<u64, u64>,
    stubs: Vec<Range<u64>>,
}

impl Timeline {
    pub fn new(stand_ins: FxHashMap<u64, u64>, mut stubs: Vec<Range<u64>>, keeps_ended: bool) -> Self {
        stubs.sort_unstable_by_key(|stubs| stubs.start);
        let calls = Mutex::new(Calls { ended: keeps_ended.then(Vec::new), ..Calls::default() });
        Self { calls, changed: Condvar::new(), stand_ins, stubs }
    }

    pub fn calls(&self) -> MutexGuard<'_, Calls> {
        lock(&self.calls)
    }

    fn wait_while(&self, calls: MutexGuard<'_, Calls>, condition: impl FnMut(&mut Calls) -> bool) {
        self.changed.notify_all();
        drop(self.changed.wait_while(calls, condition).unwrap_or_else(PoisonError::into_inner));
    }

    /// Says that all is known before a time, which is `u64::MAX` at the end. It waits while too much is remembered.
    pub fn advance(&self, time: u64) {
        let mut calls = self.calls();
        calls.known_until = time;
        let is_full = |calls: &Calls| calls.threads.values().map(Vec::len).sum::<usize>() > MAX_CALLS;
        self.wait_while(calls, |calls| calls.wanted_until <= time && time < u64::MAX && is_full(calls));
    }

    /// Waits until all is known before a time.
    pub fn wait_until(&self, time: u64) {
        let mut calls = self.calls();
        calls.wanted_until = calls.wanted_until.max(time);
        self.wait_while(calls, |calls| calls.known_until < time);
    }

    /// For a moment that [`Self::wait_until`] has passed, and [`Self::forget_before`] has not.
    pub fn around(&self, thread: i32, moment: u64) -> Option<Awaited> {
        self.calls().around(thread, moment)
    }

    pub fn forget_before(&self, time: u64) {
        self.calls().threads.retain(|_, calls| {
            calls.retain(|call| call.finish >= time);
            !calls.is_empty()
        });
        self.changed.notify_all();
    }

    pub fn take_ended(&self) -> Vec<TimedCall> {
        self.calls().ended.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn is_in_stubs(&self, address: u64) -> bool {
        self.stubs[..self.stubs.partition_point(|stubs| stubs.start <= address)]
            .last()
            .is_some_and(|it| address < it.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_is_in_the_innermost_call_that_was_open() {
        let timeline = Timeline::new(FxHashMap::default(), Vec::new(), false);
        let open = TimedCall {
            id: 1,
            parent: 0,
            outermost: 1,
            site: 0,
            process: 7,
            thread: 7,
            start: 10,
            finish: u64::MAX,
            duration: None,
        };
        timeline.calls().begin(open);
        for (id, start) in [(2, 20), (3, 40)] {
            timeline.calls().begin(TimedCall { id, parent: 1, start, ..open });
            timeline.calls().end(7, id, start + 10, Some(10.0));
        }
        timeline.forget_before(31);
        let found = [5, 35, 45, 55].map(|moment| timeline.around(7, moment));
        assert!(found[1].as_ref().unwrap().get().is_none() && timeline.around(8, 45).is_none());
        timeline.calls().end(7, 1, 60, Some(50.0));
        assert_eq!(found.map(|call| Some(call?.get()?.id)), [None, Some(1), Some(3), Some(1)]);
    }
}
