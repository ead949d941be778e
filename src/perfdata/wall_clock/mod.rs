//! All of each thread's life as samples, from the records of when it got and left a CPU.
//!
//! The amounts come from those records alone. Samples only say where: one that was taken as a thread left the CPU, or
//! while it slept, gives the stack of that wait, and one of a clock gives the stack of up to a period of running time.

mod gaps;
mod roles;
#[cfg(test)]
mod tests;
mod thread;

use std::collections::VecDeque;
use std::sync::Arc;

use gaps::Gaps;
use roles::Role;
use rustc_hash::FxHashMap;
use thread::{Sign, Span, Thread};

use crate::attr::{Attr, field};
use crate::events::Events;
use crate::features::Metadata;
use crate::record::{Record, kind, misc};
use crate::sample::{SUMMARY_TIME, Sample, SampleDecoder};
use crate::sideband::{Change, Effect};

/// The event of its samples.
pub const WALL_CLOCK: &str = "wall-clock";
/// Running time that no sample has claimed after so many usual intervals is given out without a stack.
const INTERVALS_WITHOUT_SAMPLE: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ThreadState {
    Running,
    Blocked,
    Preempted,
}

impl ThreadState {
    pub const ALL: [Self; 3] = [Self::Running, Self::Blocked, Self::Preempted];

    pub fn name(self) -> &'static str {
        ["running", "blocked", "preempted"][self as usize]
    }
}

/// A thread's getting or leaving a CPU.
pub struct Switch {
    /// The process, then the thread.
    pub task: (i32, i32),
    pub to: ThreadState,
}

impl Switch {
    pub fn parse(events: &Events, record: Record) -> Option<Self> {
        let to = match (record.kind, record.misc & misc::SWITCH_OUT, record.misc & misc::SWITCH_OUT_PREEMPT) {
            (kind::SWITCH | kind::SWITCH_CPU_WIDE, 0, _) => ThreadState::Running,
            (kind::SWITCH | kind::SWITCH_CPU_WIDE, _, 0) => ThreadState::Blocked,
            (kind::SWITCH | kind::SWITCH_CPU_WIDE, ..) => ThreadState::Preempted,
            _ => return None,
        };
        Some(Self { task: events.task_of(record)?, to })
    }
}

/// Is given each sample, with the record that has its stack.
pub type Visit<'a> = dyn FnMut(&Sample, Option<Record>) + 'a;

struct Queued {
    time: u64,
    bytes: Arc<Vec<u8>>,
    offset: usize,
}

pub struct WallClock {
    roles: Vec<Role>,
    most_unsampled: u64,
    /// Whether the threads that the recorder listed at its start were all observed, even those that never stirred.
    observes_listed_threads: bool,
    observes_new_threads: bool,
    has_fewer_ids_than_cpus: bool,
    is_of_whole_cpus: bool,
    /// It has threads that were there before it, and nothing says when it began or ended.
    pub lacks_bounds: bool,
    gaps: Gaps,
    /// In order of time.
    queue: VecDeque<Queued>,
    threads: FxHashMap<i32, Thread>,
    /// The times of the first record that was followed, and of the latest.
    start: Option<u64>,
    now: u64,
    others: SampleDecoder,
    /// The nanoseconds of all the threads together, and those in which their state is not known.
    pub total: u64,
    pub unknown: u64,
}

/// With `-t`, perf lists threads that it does not observe.
fn is_of_chosen_threads(metadata: &Metadata) -> bool {
    let mut options = metadata.command_line.iter().take_while(|word| *word != "--");
    options.any(|word| word.starts_with("-t") || word.starts_with("--tid"))
}

impl WallClock {
    /// The error says what the recording lacks.
    pub fn new(events: &Events, metadata: &Metadata) -> Result<Self, &'static str> {
        let Some(position) = events.list().iter().position(|event| event.attr.records_switches()) else {
            return Err("it has no switch records. Record with perf record --switch-events, or sample wall-clock");
        };
        let switches = &events.list()[position].attr;
        if !switches.has(field::TID) || !events.are_timed() {
            return Err("its records have no times. Record with perf record -T");
        }
        let roles = roles::roles(events);
        let usual_interval = roles::usual_interval(events, &roles);
        Ok(Self {
            most_unsampled: usual_interval.map_or(u64::MAX, |usual| usual.saturating_mul(INTERVALS_WITHOUT_SAMPLE)),
            // perfql writes a switch for each thread that it observes.
            observes_listed_threads: !roles.contains(&Role::Sleepers) && !is_of_chosen_threads(metadata),
            observes_new_threads: switches.inherits(),
            has_fewer_ids_than_cpus: metadata
                .online_cpu_count
                .is_some_and(|cpus| events.id_count(position) < cpus as usize),
            is_of_whole_cpus: false,
            lacks_bounds: false,
            roles,
            gaps: Gaps::default(),
            queue: VecDeque::new(),
            threads: FxHashMap::default(),
            start: None,
            now: 0,
            others: SampleDecoder::default(),
            total: 0,
            unknown: 0,
        })
    }

    /// The events that its samples refer to: those of the recording, and then its own.
    pub fn events_of_samples(events: &Events) -> Events {
        let mut all = events.clone();
        all.add(Attr::parse(&[]), Some(WALL_CLOCK.into()), []);
        all
    }

    /// 0 for a record that describes the start or the whole.
    fn time_of(events: &Events, record: Record) -> u64 {
        let time = if record.kind < kind::ATTR { events.time_of(record) } else { None };
        time.filter(|time| *time < SUMMARY_TIME).unwrap_or(0)
    }

    /// Looks for losses in some records, ahead of [`Self::add`], and gives the earliest time among them.
    pub fn foresee(&mut self, events: &Events, records: &[u8]) -> Option<u64> {
        let times = Record::all(records).map(|record| {
            let time = Self::time_of(events, record);
            self.is_of_whole_cpus |= record.kind == kind::SWITCH_CPU_WIDE;
            self.gaps.note(events, record, time);
            time
        });
        times.filter(|time| *time > 0).min()
    }

    /// For after [`Self::foresee`]. A thread that ran on one of the others would seem to wait.
    pub fn lacks_some_cpus(&self) -> bool {
        self.is_of_whole_cpus && self.has_fewer_ids_than_cpus
    }

    pub fn add(&mut self, events: &Events, bytes: &Arc<Vec<u8>>) {
        let mut offset = 0;
        for record in Record::all(bytes) {
            self.queue.push_back(Queued { time: Self::time_of(events, record), bytes: Arc::clone(bytes), offset });
            offset += record.size();
        }
        self.queue.make_contiguous().sort_by_key(|queued| queued.time);
    }

    /// Follows the next record. False if there is none up to the time `until`, before which no more may be added.
    pub fn step(&mut self, events: &Events, until: u64, visit: &mut Visit) -> bool {
        let Some(Queued { time, bytes, offset }) = self.queue.pop_front_if(|next| next.time <= until) else {
            return false;
        };
        if time > 0 {
            self.start.get_or_insert(time);
            self.now = self.now.max(time);
        }
        match Record::first(&bytes[offset..]) {
            Some(record) if record.kind == kind::SAMPLE => self.follow_sample(events, record, visit),
            Some(record) => self.follow(events, record, time, visit),
            None => {}
        }
        true
    }

    /// For after the last step: gives the rest of each thread's life.
    pub fn finish(&mut self, events: &Events, visit: &mut Visit) {
        let is_observed = |thread: &Thread| thread.since.is_some() || self.observes_listed_threads;
        let mut alive: Vec<i32> =
            self.threads.iter().filter(|(_, thread)| is_observed(thread)).map(|(tid, _)| *tid).collect();
        alive.sort_unstable();
        alive.into_iter().for_each(|tid| self.end(events, tid, None, visit));
    }

    /// The sample records that fit none of the events.
    pub fn undecodable(&self) -> u64 {
        self.others.undecodable
    }

    fn follow(&mut self, events: &Events, record: Record, time: u64, visit: &mut Visit) {
        if let Some(Switch { task, to }) = Switch::parse(events, record) {
            let sign = if to == ThreadState::Running { Sign::WasOff } else { Sign::WasOn };
            if let Some(thread) = self.advance(events, task, Some(sign), visit) {
                (thread.state, thread.cpu) = (to, events.cpu_of(record));
            }
            return;
        } else if ![kind::COMM, kind::FORK, kind::EXIT].contains(&record.kind) {
            return;
        }
        match Change::parse(record).map(|change| change.0) {
            // perf's own child is observed only from its exec on, if at all.
            Some(Effect::Name { pid, tid, name, .. }) if time == 0 && tid > 0 && name != "perf-exec" => {
                self.lacks_bounds |= !self.roles.contains(&Role::Sleepers);
                self.threads.entry(tid).or_insert(Thread::new(pid, ThreadState::Blocked, None));
            }
            Some(Effect::Name { pid, tid, is_exec: true, .. }) => {
                // Another thread than the first has called exec, and has taken its id.
                if self.threads.get(&tid).is_some_and(|first| first.has_ended) {
                    let old = self.threads.iter().filter(|(_, thread)| thread.pid == pid).map(|(tid, _)| *tid);
                    old.collect::<Vec<_>>().into_iter().for_each(|old| self.end(events, old, Some(Sign::WasOn), visit));
                    self.threads.remove(&tid);
                }
                self.advance(events, (pid, tid), Some(Sign::WasOn), visit);
            }
            Some(Effect::Fork { pid, tid, already_ran: false, .. })
                if self.observes_new_threads || self.is_of_whole_cpus =>
            {
                self.threads.insert(tid, Thread::new(pid, ThreadState::Preempted, Some(self.now)));
            }
            Some(Effect::Exit { tid, .. }) => self.end(events, tid, Some(Sign::WasOn), visit),
            _ => {}
        }
    }

    fn follow_sample(&mut self, events: &Events, record: Record, visit: &mut Visit) {
        let parsed = Sample::of_record(events, record);
        let role = parsed.map_or(Role::Other, |sample| self.roles[sample.event]);
        let (Some(sample @ Sample { task: Some(task), .. }), false) = (parsed, role == Role::Other) else {
            return self.others.decode(events, record, None, |sample| visit(sample, Some(record)));
        };
        if role == Role::Sleepers {
            let is_unexplained = |thread: &&mut Thread| thread.state != ThreadState::Running && thread.stack.is_empty();
            if let Some(thread) = self.threads.get_mut(&task.1).filter(is_unexplained) {
                record.append_to(&mut thread.stack);
            }
            return;
        }
        let now = self.now;
        let Some(thread) = self.advance(events, task, Some(Sign::WasOn), visit) else { return };
        thread.cpu = sample.cpu;
        if role == Role::Leaving {
            thread.stack.clear();
            return record.append_to(&mut thread.stack);
        }
        // A clock that leaves the kernel out takes no sample there, and that time is not the next sample's.
        let claimed = thread.unsampled.min(sample.period.filter(|_| role == Role::Clock).unwrap_or(u64::MAX));
        thread.unsampled -= claimed;
        let span = Span { times: now - claimed..now, state: Some(ThreadState::Running), stack: Some(record) };
        self.total += give(events, task, sample.cpu, &span, visit);
    }

    /// Accounts for a thread's time up to now. `None` for an idle task, and for a thread that has ended.
    fn advance(
        &mut self,
        events: &Events,
        task: (i32, i32),
        sign: Option<Sign>,
        visit: &mut Visit,
    ) -> Option<&mut Thread> {
        let (pid, tid) = Some(task).filter(|(_, tid)| *tid > 0)?;
        let thread = self.threads.entry(tid).or_insert(Thread::new(pid, ThreadState::Blocked, Some(self.now)));
        if thread.has_ended {
            return None;
        }
        let cpu = thread.cpu;
        let span = thread.since.or(self.start).unwrap_or(self.now)..self.now;
        thread.pass(span.clone(), self.gaps.within(&span), sign, self.most_unsampled, &mut |span| {
            let length = give(events, task, cpu, &span, visit);
            self.total += length;
            self.unknown += if span.state.is_none() { length } else { 0 };
        });
        Some(thread)
    }

    fn end(&mut self, events: &Events, tid: i32, sign: Option<Sign>, visit: &mut Visit) {
        let (Some(task), now) = (self.threads.get(&tid).map(|thread| (thread.pid, tid)), self.now) else { return };
        let Some(thread) = self.advance(events, task, sign, visit) else { return };
        let span = Span { times: now - thread.unsampled..now, state: Some(ThreadState::Running), stack: None };
        // It stays known, since a recording of whole CPUs has a few more records of it.
        (thread.has_ended, thread.stack) = (true, Vec::new());
        self.total += give(events, task, None, &span, visit);
    }
}

/// Makes a sample of a span, unless it is empty, and gives its length.
fn give(events: &Events, task: (i32, i32), cpu: Option<u32>, span: &Span, visit: &mut Visit) -> u64 {
    let length = span.times.end - span.times.start;
    let with_stack = span.stack.and_then(|record| Sample::of_record(events, record));
    // A thread has its name by the end of any span.
    if let Some(mut sample) = with_stack.or_else(|| Sample::of_thread(events, task, span.times.end))
        && length > 0
    {
        (sample.event, sample.state, sample.cpu) = (events.list().len(), span.state, cpu);
        (sample.time, sample.period) = (Some(span.times.start), Some(length));
        visit(&sample, span.stack);
    }
    length
}
