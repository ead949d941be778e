//! `events => 'wall-clock'`: the events that it stands for, and the stacks of sleeping threads that the kernel does not give.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::time::Duration;

use perfql_base::event_set::EventSet;
use perfql_base::{Job, Result, fail};
use perfql_linux::clocks::monotonic_now;
use perfql_linux::events::{Catalog, Rate};
use perfql_linux::sysfs;
use perfql_linux::threads::{Position, is_asleep, position_of};
use perfql_perfdata::{Architecture, Events, Record, Sleeper, Switch, Synthesizer, ThreadState};

use super::recorder::{Recorder, Sampled};
use super::{CallGraph, Request, attrs};
use crate::subject::dummy_attr;

/// The positions of its own events, which come first: for the stacks of running threads, and of those that leave the CPU.
pub const CLOCK: usize = 0;
pub const LEAVING: usize = 1;
const OWN_EVENTS: [&str; 2] = ["cpu-clock", "context-switches"];
/// The switch records give the amounts, so few samples will do.
const DEFAULT_FREQUENCY: u64 = 1000;

/// The event whose samples perfql makes itself. The kernel counts its ids up from 1, and never gets to this one.
const SLEEPERS: &str = "sleeping-threads";
const SLEEPERS_ID: u64 = 1 << 62;
/// These are always unwound, and are few.
const LEAST_STACK_BYTES: u32 = 16 << 10;
/// So often the sleeping threads are looked for, and a thread must have slept for half of it.
const LOOK_PERIOD: Duration = Duration::from_millis(2);
/// No more are read at a time, so that the rings are not kept waiting.
const MAX_READ_AT_ONCE: usize = 64;

/// Its own events, and then those of `others`.
pub fn events(catalog: &Catalog, others: &[String], rate: Option<Rate>) -> Result<EventSet> {
    let mut set = EventSet::resolve(catalog, &[&OWN_EVENTS.map(String::from), others].concat())?;
    if set.shown.len() < OWN_EVENTS.len() + catalog.resolve(others)?.len() {
        fail!("wall-clock is made of {}; leave those out", OWN_EVENTS.join(" and "));
    }
    set.counted[CLOCK].rate = rate.or(Some(Rate::Frequency(DEFAULT_FREQUENCY)));
    set.counted[LEAVING].rate = Some(Rate::Period(1));
    Ok(set)
}

pub fn others_in(set: &EventSet) -> &[perfql_linux::events::Event] {
    &set.shown[OWN_EVENTS.len()..]
}

/// Reads from /proc where threads sleep: those that were asleep at the start, and for an ordinary user all.
pub struct Sleepers {
    events: Events,
    stack_bytes: usize,
    follows_switches: bool,
    /// The threads whose wait has no stack yet, by their ids, each with its process and the time of its last switch.
    unread: HashMap<i32, (i32, u64)>,
    was_denied: bool,
}

impl Sleepers {
    /// Adds their event to the recorder's.
    pub fn new(recorder: &mut Recorder, request: &Request, job: &Job) -> Self {
        let mut attr = dummy_attr();
        attrs::identify(&mut attr);
        attr.sample_type = Synthesizer::SLEEPER_FIELDS;
        attr.sample_period = 1;
        attr.sample_regs_user = Architecture::named(std::env::consts::ARCH).map_or(0, Architecture::position_mask);
        let bytes = request.call_graph.and_then(CallGraph::stack_bytes).unwrap_or(0);
        attr.sample_stack_user = bytes.clamp(LEAST_STACK_BYTES, Synthesizer::MAX_SLEEPER_STACK_BYTES);
        attr.read_format = recorder.events[0].attr.read_format;
        recorder.events.push(Sampled { name: SLEEPERS.into(), attr, ids: vec![SLEEPERS_ID], trace_folder: None });
        if recorder.lacks_wait_stacks {
            job.notice(format!(
                "the amounts of time are whole, but waits of under a few milliseconds, preemptions and time in the kernel \
                 have no stacks, because kernel.perf_event_paranoid is {}. For those, run `sysctl kernel.perf_event_paranoid=1`",
                sysfs::paranoid_level().unwrap_or(2)
            ));
        }
        Self {
            events: recorder.described(),
            stack_bytes: attr.sample_stack_user as usize,
            follows_switches: recorder.lacks_wait_stacks,
            unread: HashMap::new(),
            was_denied: false,
        }
    }

    /// Says what some threads were doing at `start`, which is just before their events were enabled.
    pub fn describe_start(&mut self, records: &mut Synthesizer, tasks: impl Iterator<Item = (i32, i32)>, start: u64) {
        for task @ (pid, tid) in tasks {
            let Some(is_asleep) = is_asleep(pid, tid) else { continue };
            records.switch(task, start, is_asleep);
            if is_asleep {
                self.unread.insert(tid, (pid, start));
            }
        }
    }

    /// How soon [`Self::drain`] should be called again.
    pub fn next_look(&self) -> Option<Duration> {
        (self.follows_switches || !self.unread.is_empty()).then_some(LOOK_PERIOD)
    }

    /// The recorder's new records, and samples of the threads that have slept for long enough.
    pub fn drain(&mut self, recorder: &mut Recorder) -> Vec<u8> {
        let mut records = recorder.drain();
        self.follow(&records);
        let slept_before = monotonic_now().saturating_sub(LOOK_PERIOD.as_nanos() as u64 / 2);
        let due = self.unread.iter().filter(|(_, (_, since))| *since <= slept_before).take(MAX_READ_AT_ONCE);
        let due: Vec<_> = due.map(|(&tid, &(pid, since))| ((pid, tid), since)).collect();
        if due.is_empty() {
            return records;
        }
        let read: Vec<_> = due.into_iter().map(|(task, since)| (task, since, self.read(task))).collect();
        // What was read of a thread that has woken meanwhile may be of another wait.
        let later = recorder.drain();
        self.follow(&later);
        let mut samples = recorder.synthesizer();
        for ((pid, tid), since, sleeper) in read {
            if self.unread.get(&tid) == Some(&(pid, since)) {
                self.unread.remove(&tid);
                sleeper.inspect(|sleeper| samples.sleeper(SLEEPERS_ID, sleeper));
            }
        }
        records.extend([samples.records, later].concat());
        records
    }

    fn read(&mut self, task @ (pid, tid): (i32, i32)) -> Option<Sleeper> {
        let time = monotonic_now();
        let position = position_of(pid, tid, self.stack_bytes);
        self.was_denied |= position.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
        let Position { stack_pointer, program_counter, stack } = position.ok()??;
        Some(Sleeper { task, time, stack_pointer, program_counter, stack })
    }

    fn follow(&mut self, records: &[u8]) {
        if self.next_look().is_none() {
            return;
        }
        let timed = |record| Some((self.events.time_of(record)?, Switch::parse(&self.events, record)?));
        let mut switches: Vec<(u64, Switch)> = Record::all(records).filter_map(timed).collect();
        switches.sort_by_key(|(time, _)| *time);
        for (time, Switch { task: (pid, tid), to }) in switches {
            if to == ThreadState::Blocked && self.follows_switches {
                self.unread.insert(tid, (pid, time));
            } else if self.unread.get(&tid).is_some_and(|(_, since)| *since <= time) {
                self.unread.remove(&tid);
            }
        }
    }

    pub fn report(&self, job: &Job) {
        if self.was_denied {
            job.notice(
                "some waits have no stacks, since this user may not trace the process. Let perfql start it, run as root, or \
                 run `sysctl kernel.yama.ptrace_scope=0`",
            );
        }
    }
}
