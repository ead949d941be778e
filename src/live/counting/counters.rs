//! The open counters of one run.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use perfql_base::event_set::{EventSet, Member, report_missing, report_narrowing};
use perfql_base::{Job, Result, fail, failure};
use perfql_linux::counter::{Counter, bindings};
use perfql_linux::events::Encoding;
use perfql_linux::{Errno, Pid, topology};

use super::Split;
use super::coverage::{Coverage, NEGLIGIBLE_SHARE};
use super::exits::Exits;
use super::reading::{Estimate, Reading};
use crate::subject::{Ready, dummy_attr};

const TIMES: u64 = (bindings::PERF_FORMAT_TOTAL_TIME_ENABLED | bindings::PERF_FORMAT_TOTAL_TIME_RUNNING) as u64;
/// How long the processes that were killed with a command may take to end.
const DYING_TIME: Duration = Duration::from_millis(250);

/// A thread with its descendants, a CPU, or the one on the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub thread: Option<Pid>,
    pub cpu: Option<usize>,
}

struct Open {
    /// Its position in the event set. `None` for the clock that tells how long a thread was on a CPU.
    event: Option<usize>,
    counter: Counter,
    last: Reading,
    exits: Option<Exits>,
}

/// The CPUs of the one kind of core that a counter counts on, if there are other kinds.
type CoreType<'a> = Option<&'a [usize]>;

struct Group<'a> {
    place: Place,
    core_type: CoreType<'a>,
    /// The leader first.
    members: Vec<Open>,
    /// Whether one read of the leader gives all the counts, as of one instant.
    reads_together: bool,
    /// Whether it needs hardware counters, for which it may have to wait.
    takes_turns: bool,
}

/// What a reading is of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Origin<'a> {
    place: Place,
    event: Option<usize>,
    core_type: CoreType<'a>,
    takes_turns: bool,
}

/// Why one of an event's encodings is not counted.
struct Refusal<'a> {
    encoding: &'a Encoding,
    cause: String,
}

pub struct Counters<'a> {
    set: &'a EventSet,
    split: Option<Split>,
    groups: Vec<Group<'a>>,
    /// For each event of the set.
    refusals: Vec<Vec<Refusal<'a>>>,
    /// Whether a command's threads are told apart.
    follows_exits: bool,
    /// While a thread has a counter that is not inherited, the kernel never swaps its counters with a child's. So the
    /// total less all exits is that thread's own count.
    _anchor: Option<Counter>,
}

impl<'a> Counters<'a> {
    pub fn open(set: &'a EventSet, ready: &Ready, split: Option<Split>, job: &Job) -> Result<Self> {
        let refusals = set.counted.iter().map(|_| Vec::new()).collect();
        let follows_exits = split == Some(Split::Thread) && ready.starts_at_exec();
        let _anchor = follows_exits.then(|| Counter::open(&dummy_attr(), ready.threads[0], None, None).ok()).flatten();
        let mut counters = Self { set, split, groups: Vec::new(), refusals, follows_exits, _anchor };
        let (groups, online) = (set.groups(), topology::online_cpus());
        let by_cpu = ready.subject.all_cpus || split == Some(Split::Cpu) || follows_exits;
        let has_core_types = groups.iter().any(|group| group[0].1.core_type().is_some());
        let cpus: Vec<_> = if by_cpu { online.iter().copied().map(Some).collect() } else { vec![None] };
        for &thread in &ready.threads {
            for &cpu in &cpus {
                for members in &groups {
                    counters.open_group(ready, Place { thread, cpu }, members, job)?;
                }
            }
            if thread.is_some() && (by_cpu || has_core_types) {
                for &cpu in &online {
                    counters.open_clock(ready, Place { thread, cpu: Some(cpu) })?;
                }
            }
        }
        report_missing(job, (0..).zip(&set.shown).filter_map(|(at, event)| Some((event, counters.refusal_of(at)?))));
        Ok(counters)
    }

    fn open_group(&mut self, ready: &Ready, place: Place, members: &[Member<'a>], job: &Job) -> Result<()> {
        let reads_together = members.len() > 1 && !self.follows_exits;
        let core_type = members[0].1.core_type();
        let mut group = Group { place, core_type, members: Vec::new(), reads_together, takes_turns: false };
        for &(position, encoding) in members {
            let event = &self.set.counted[position];
            let is_elsewhere = place.cpu.zip(encoding.cpus.as_ref()).is_some_and(|(cpu, cpus)| !cpus.contains(&cpu));
            if self.refusals[position].iter().any(|refusal| refusal.encoding == encoding) {
                continue;
            } else if place.thread.is_some() && encoding.is_shared {
                let cause = "it counts for a whole socket, not for a program; add all_cpus => true".into();
                self.refusals[position].push(Refusal { encoding, cause });
                continue;
            } else if is_elsewhere {
                continue;
            }
            let leader = group.members.first().map(|leader| &leader.counter);
            let mut attr = event.attr(encoding);
            ready.prepare(&mut attr, leader.is_none());
            attr.read_format = TIMES | if group.reads_together { bindings::PERF_FORMAT_GROUP.into() } else { 0 };
            attr.set_inherit_stat(self.follows_exits.into());
            let (result, accepted) = event.open_with(attr, |attr| Counter::open(attr, place.thread, place.cpu, leader));
            let cause = match result {
                Ok(counter) => {
                    if accepted.narrowed_to_user {
                        report_narrowing(job);
                    }
                    group.members.push(self.adopt(Some(position), counter)?);
                    group.takes_turns |= encoding.on_core || encoding.is_shared;
                    continue;
                }
                // The thread has ended since it was listed.
                Err(Errno::ESRCH) => return Ok(()),
                Err(Errno::EINVAL | Errno::ENOSPC) if leader.is_some() && event.probe(encoding).is_ok() => {
                    "its group needs more counters than the CPU has; split the group".into()
                }
                Err(errno) => ready.subject.explain(errno, &accepted.attr)?,
            };
            self.refusals[position].push(Refusal { encoding, cause });
        }
        match core_type {
            _ if group.members.is_empty() => {}
            // Only software events are left, and no hardware event keeps them to their kind of core.
            Some(cpus) if place.cpu.is_none() && !group.takes_turns => {
                for cpu in topology::online_cpus().into_iter().filter(|cpu| cpus.contains(cpu)) {
                    self.open_group(ready, Place { cpu: Some(cpu), ..place }, members, job)?;
                }
            }
            _ => self.groups.push(group),
        }
        Ok(())
    }

    fn adopt(&self, event: Option<usize>, counter: Counter) -> Result<Open> {
        let exits = self.follows_exits.then(|| Exits::of(&counter, self.set.counted.len())).transpose()?;
        Ok(Open { event, counter, last: Reading::default(), exits })
    }

    /// A thread's counter for one CPU or one kind of core stays enabled while the thread is on the others, so its own
    /// times cannot tell whether it was multiplexed.
    fn open_clock(&mut self, ready: &Ready, place: Place) -> Result<()> {
        let mut attr = dummy_attr();
        attr.read_format = TIMES;
        attr.set_inherit_stat(self.follows_exits.into());
        attr.set_task(self.follows_exits.into());
        ready.prepare(&mut attr, true);
        match Counter::open(&attr, place.thread, place.cpu, None) {
            Ok(counter) => {
                let members = vec![self.adopt(None, counter)?];
                self.groups.push(Group { place, core_type: None, members, reads_together: false, takes_turns: false });
                Ok(())
            }
            Err(errno) => ready.subject.explain(errno, &attr).map(drop),
        }
    }

    /// Why a column is NULL in every row, if no kind of core counts all that it needs.
    pub fn refusal_of(&self, column: usize) -> Option<String> {
        let of_event = |position: usize| {
            let (event, refusals) = (&self.set.counted[position], &self.refusals[position]);
            let is_everywhere =
                refusals.len() == event.encodings.len() || refusals.iter().any(|it| it.encoding.core_type().is_none());
            match refusals.first() {
                Some(refusal) if is_everywhere => Some(refusal.cause.clone()),
                _ => event.missing.clone(),
            }
        };
        let of_core_type = |mut inputs: Range<usize>| inputs.find_map(of_event);
        self.set.inputs_of(column).into_iter().map(of_core_type).collect::<Option<Vec<_>>>()?.into_iter().next()
    }

    pub fn enable(&self) -> Result<()> {
        let mut leaders = self.groups.iter().map(|group| &group.members[0].counter);
        leaders.try_for_each(Counter::enable).map_err(|errno| failure!("cannot start a counter: {}", errno.desc()))
    }

    pub fn disable(&self) {
        // A counter that cannot be stopped is read a moment later.
        self.groups.iter().for_each(|group| _ = group.members[0].counter.disable());
    }

    pub fn collect_exits(&mut self) -> Result<()> {
        let members = self.groups.iter_mut().flat_map(|group| &mut group.members);
        members.filter_map(|open| open.exits.as_mut()).try_for_each(Exits::collect)
    }

    /// What each of the set's columns counted since the last call, for each row's thread or CPU.
    pub fn read(&mut self, job: &Job) -> Result<BTreeMap<Place, Vec<Estimate>>> {
        let readings = self.read_by_origin(job)?;
        let clock = |thread, cpu| {
            let place = Place { thread, cpu: Some(cpu) };
            readings.get(&Origin { place, event: None, core_type: None, takes_turns: false }).map(|clock| clock.running)
        };
        let mut rows = BTreeMap::<Place, (Vec<Vec<Reading>>, Coverage)>::new();
        let nothing = || (vec![Vec::new(); self.set.counted.len()], Coverage::default());
        if self.split.is_none() || readings.is_empty() {
            rows.insert(Place { thread: None, cpu: None }, nothing());
        }
        for (&Origin { place, event, core_type, takes_turns }, &reading) in &readings {
            let row = Place {
                thread: place.thread.filter(|_| self.split == Some(Split::Thread)),
                cpu: place.cpu.filter(|_| self.split == Some(Split::Cpu)),
            };
            let (of_events, coverage) = rows.entry(row).or_insert_with(nothing);
            let Some(event) = event else {
                coverage.add(place.cpu.unwrap_or_default(), reading.running);
                continue;
            };
            let time_there = match (place.cpu, core_type) {
                (Some(cpu), _) => clock(place.thread, cpu),
                (None, Some(cpus)) => cpus.iter().filter_map(|cpu| clock(place.thread, *cpu)).reduce(|a, b| a + b),
                (None, None) => None,
            };
            let enabled = match time_there {
                // Each counter is read at its own instant, so the clock is never exactly the event's.
                Some(time) if reading.running as f64 > (1.0 - NEGLIGIBLE_SHARE) * time as f64 => reading.running,
                _ if !takes_turns => reading.running,
                time => time.unwrap_or(reading.enabled),
            };
            of_events[event].push(Reading { enabled, ..reading });
        }
        let is_of_cpus = self.groups.iter().any(|group| group.place.thread.is_none());
        let columns = |(row, (readings, by_time)): (Place, (Vec<Vec<Reading>>, Coverage))| {
            let coverage = match row.cpu {
                Some(cpu) => Coverage::even([cpu]),
                None if is_of_cpus => Coverage::even(topology::online_cpus()),
                None => by_time,
            };
            (row, (0..self.set.shown.len()).map(|column| self.column(column, &readings, &coverage, job)).collect())
        };
        Ok(rows.into_iter().map(columns).collect())
    }

    /// One column of one row, from the readings of each event that was opened.
    fn column(&self, column: usize, readings: &[Vec<Reading>], coverage: &Coverage, job: &Job) -> Estimate {
        if self.refusal_of(column).is_some() {
            return Estimate::default();
        }
        let name = &self.set.shown[column].name;
        let mut counts = vec![None; readings.len()];
        let (mut running, mut is_complete) = (None, true);
        for inputs in self.set.inputs_of(column) {
            let mut refusals = self.refusals[inputs.clone()].iter().flatten();
            let is_missed = |refusal: &&Refusal| {
                let share = coverage.share(|cpu| refusal.encoding.core_type().is_some_and(|cpus| cpus.contains(&cpu)));
                share.is_some_and(|share| share > NEGLIGIBLE_SHARE)
            };
            if let Some(Refusal { encoding, cause }) = refusals.find(is_missed) {
                job.notice(format!(
                    "{name} is NULL where time was spent on {0}, since there {cause}. Use taskset to keep perfql off the \
                     CPUs in /sys/bus/event_source/devices/{0}/cpus",
                    encoding.pmu
                ));
                return Estimate::default();
            }
            let mut least_running: Option<f64> = None;
            for input in inputs {
                let event = &self.set.counted[input];
                let is_open = |encoding: &&Encoding| self.refusals[input].iter().all(|it| it.encoding != *encoding);
                let counts_on = |cpu| {
                    let mut open = event.encodings.iter().filter(is_open);
                    open.any(|encoding| encoding.core_type().is_none_or(|cpus| cpus.contains(&cpu)))
                };
                if readings[input].is_empty() {
                    continue;
                }
                // The time on another kind of core is not made up for.
                let share = coverage.share(counts_on).unwrap_or(1.0);
                let estimate = if share > 0.0 { Estimate::of(&readings[input]) } else { Estimate::UNOBSERVED };
                is_complete &= estimate.count.is_some() || share <= NEGLIGIBLE_SHARE;
                counts[input] = estimate.count.map(|count| count * event.scale);
                let own = estimate.running.map(|running| running * share);
                least_running = least_running.into_iter().chain(own).reduce(f64::min);
            }
            running = running.into_iter().chain(least_running).reduce(|sum, more| f64::min(sum + more, 1.0));
        }
        let count = self.set.derive_column(column, &counts).filter(|_| is_complete);
        if count.is_none() && running.is_some() {
            job.notice(format!(
                "{name} is NULL where it never got a counter: the run was too short for so many events, its group is too \
                 large, or the program stayed on another kind of core"
            ));
        }
        Estimate { count, running }
    }

    /// Whether every thread that a command started has reported its counts. Only then is the rest its first thread's.
    fn have_all_reported(&mut self, job: &Job) -> Result<bool> {
        let deadline = Instant::now() + DYING_TIME;
        loop {
            self.collect_exits()?;
            let clocks = self.groups.iter().flat_map(|group| &group.members).filter(|open| open.event.is_none());
            let clocks: Vec<&Exits> = clocks.filter_map(|open| open.exits.as_ref()).collect();
            let started = clocks.iter().flat_map(|exits| &exits.started);
            let has_reported = |thread: &i32| clocks.iter().all(|exits| exits.by_thread.contains_key(thread));
            let silent: Vec<&i32> = started.filter(|thread| !has_reported(thread)).collect();
            if silent.is_empty() {
                return Ok(true);
            } else if Instant::now() < deadline {
                std::thread::sleep(DYING_TIME / 50);
                continue;
            }
            let has_ended = |thread: &&i32| clocks.iter().any(|exits| exits.ended.contains(thread));
            if silent.iter().any(has_ended) && clocks.iter().all(|exits| exits.by_thread.is_empty()) {
                fail!(
                    "this kernel does not report a thread's counts as it ends, which is a fault of some releases. Start the \
                     program yourself and count it by pid, use sampling and group by tid, or leave out per => 'thread'"
                );
            }
            job.notice("the row with a NULL tid is the first thread together with those that outlived the command");
            return Ok(false);
        }
    }

    fn read_by_origin(&mut self, job: &Job) -> Result<BTreeMap<Origin<'a>, Reading>> {
        let have_all_reported = self.have_all_reported(job)?;
        let mut all = BTreeMap::<Origin, Reading>::new();
        for group in &mut self.groups {
            let Group { place, core_type, takes_turns, .. } = *group;
            for (total, open) in group.read()?.into_iter().zip(&mut group.members) {
                let mut add = |thread, reading: Reading| {
                    let origin = Origin { place: Place { thread, ..place }, event: open.event, core_type, takes_turns };
                    all.entry(origin).and_modify(|sum| *sum = sum.plus(reading)).or_insert(reading);
                };
                let mut rest = total.minus(std::mem::replace(&mut open.last, total));
                for (&thread, &reading) in open.exits.iter().flat_map(|exits| &exits.by_thread) {
                    add(Some(Pid::from_raw(thread)), reading);
                    rest = rest.minus(reading);
                }
                add(if have_all_reported { place.thread } else { None }, rest);
            }
        }
        Ok(all)
    }
}

impl Group<'_> {
    fn read(&self) -> Result<Vec<Reading>> {
        let words = |open: &Open| open.counter.read().map_err(|error| failure!("cannot read a counter: {error}"));
        // A pinned event that found no free counter reads as nothing.
        let unobserved = |open: &Open| Reading { enabled: open.last.enabled + 1, ..open.last };
        if self.reads_together {
            return Ok(match words(&self.members[0])?[..] {
                [_, enabled, running, ref counts @ ..] => {
                    counts.iter().map(|&count| Reading { count, enabled, running }).collect()
                }
                _ => self.members.iter().map(unobserved).collect(),
            });
        }
        let read = |open| match words(open)?[..] {
            [count, enabled, running] => Ok(Reading { count, enabled, running }),
            _ => Ok(unobserved(open)),
        };
        self.members.iter().map(read).collect()
    }
}
