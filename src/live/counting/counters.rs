//! The open counters of one run.

use std::collections::BTreeMap;

use perfql_base::event_set::{EventSet, Member, report_missing, report_narrowing};
use perfql_base::{Job, Result, failure};
use perfql_linux::counter::{Counter, bindings};
use perfql_linux::events::{Encoding, Event};
use perfql_linux::{Errno, Pid, topology};

use super::Split;
use super::exits::Exits;
use super::reading::{Estimate, Reading};
use crate::subject::{Ready, dummy_attr};

const TIMES: u64 = (bindings::PERF_FORMAT_TOTAL_TIME_ENABLED | bindings::PERF_FORMAT_TOTAL_TIME_RUNNING) as u64;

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

struct Group {
    place: Place,
    /// The leader first.
    members: Vec<Open>,
    /// Whether one read of the leader gives all the counts, as of one instant.
    reads_together: bool,
}

pub struct Counters<'a> {
    set: &'a EventSet,
    split: Option<Split>,
    groups: Vec<Group>,
    /// For each event of the set, why it is not counted.
    refusals: Vec<Option<String>>,
    /// Whether a command's threads are told apart.
    follows_exits: bool,
    /// While a thread has a counter that is not inherited, the kernel never swaps its counters with a child's. So the
    /// total less all exits is that thread's own count.
    _anchor: Option<Counter>,
}

impl<'a> Counters<'a> {
    pub fn open(set: &'a EventSet, ready: &Ready, split: Option<Split>, job: &Job) -> Result<Self> {
        let refusals = set.counted.iter().map(|event| event.missing.clone()).collect();
        let follows_exits = split == Some(Split::Thread) && ready.starts_at_exec();
        let _anchor = follows_exits.then(|| Counter::open(&dummy_attr(), ready.threads[0], None, None).ok()).flatten();
        let mut counters = Self { set, split, groups: Vec::new(), refusals, follows_exits, _anchor };
        let by_cpu = ready.subject.all_cpus || split == Some(Split::Cpu) || follows_exits;
        let cpus: Vec<_> = if by_cpu { topology::online_cpus().into_iter().map(Some).collect() } else { vec![None] };
        let groups = set.groups();
        for place in ready.threads.iter().flat_map(|&thread| cpus.iter().map(move |&cpu| Place { thread, cpu })) {
            for members in &groups {
                counters.open_group(ready, place, members, job)?;
            }
            if place.thread.is_some() && place.cpu.is_some() {
                counters.open_clock(ready, place)?;
            }
        }
        report_missing(
            job,
            (0..).zip(&set.shown).filter_map(|(at, event)| Some((event, counters.refusal_of(at)?.clone()))),
        );
        Ok(counters)
    }

    fn open_group(&mut self, ready: &Ready, place: Place, members: &[Member], job: &Job) -> Result<()> {
        let mut group = Group { place, members: Vec::new(), reads_together: members.len() > 1 && !self.follows_exits };
        for &(position, encoding) in members {
            let event = &self.set.counted[position];
            let is_elsewhere = place.cpu.zip(encoding.cpus.as_ref()).is_some_and(|(cpu, cpus)| !cpus.contains(&cpu));
            if place.thread.is_some() && is_shared(encoding) {
                self.refusals[position] =
                    Some("it counts for a whole socket, not for a program; add all_cpus => true".into());
            }
            if is_elsewhere || self.refusals[position].is_some() {
                continue;
            }
            let leader = group.members.first().map(|leader| &leader.counter);
            let mut attr = event.attr(encoding);
            ready.prepare(&mut attr, leader.is_none());
            attr.read_format = TIMES | if group.reads_together { bindings::PERF_FORMAT_GROUP.into() } else { 0 };
            attr.set_inherit_stat(self.follows_exits.into());
            let (result, accepted) = event.open_with(attr, |attr| Counter::open(attr, place.thread, place.cpu, leader));
            match result {
                Ok(counter) => {
                    if accepted.narrowed_to_user {
                        report_narrowing(job);
                    }
                    group.members.push(self.adopt(Some(position), counter)?);
                }
                // The thread has ended since it was listed.
                Err(Errno::ESRCH) => return Ok(()),
                Err(Errno::EINVAL | Errno::ENOSPC) if leader.is_some() && event.probe(encoding).is_ok() => {
                    self.refusals[position] =
                        Some("its group needs more counters than the CPU has; split the group".into());
                }
                Err(errno) => self.refusals[position] = Some(ready.subject.explain(errno, &accepted.attr)?),
            }
        }
        self.groups.extend((!group.members.is_empty()).then_some(group));
        Ok(())
    }

    fn adopt(&self, event: Option<usize>, counter: Counter) -> Result<Open> {
        let exits = self.follows_exits.then(|| Exits::of(&counter, self.set.counted.len())).transpose()?;
        Ok(Open { event, counter, last: Reading::default(), exits })
    }

    /// A thread's counter for one CPU stays enabled while the thread is on the others, so its own times cannot tell
    /// whether it was multiplexed.
    fn open_clock(&mut self, ready: &Ready, place: Place) -> Result<()> {
        let mut attr = dummy_attr();
        attr.read_format = TIMES;
        attr.set_inherit_stat(self.follows_exits.into());
        ready.prepare(&mut attr, true);
        match Counter::open(&attr, place.thread, place.cpu, None) {
            Ok(counter) => {
                let members = vec![self.adopt(None, counter)?];
                self.groups.push(Group { place, members, reads_together: false });
                Ok(())
            }
            Err(errno) => ready.subject.explain(errno, &attr).map(drop),
        }
    }

    /// Why a column is NULL, if an event that it needs was refused.
    pub fn refusal_of(&self, column: usize) -> Option<&String> {
        self.set.inputs_of(column).into_iter().flatten().find_map(|input| self.refusals[input].as_ref())
    }

    pub fn enable(&self) -> Result<()> {
        let mut leaders = self.groups.iter().map(|group| &group.members[0].counter);
        leaders.try_for_each(Counter::enable).map_err(|errno| failure!("cannot start a counter: {}", errno.desc()))
    }

    pub fn collect_exits(&mut self) -> Result<()> {
        let members = self.groups.iter_mut().flat_map(|group| &mut group.members);
        members.filter_map(|open| open.exits.as_mut()).try_for_each(Exits::collect)
    }

    /// What each event of the set counted since the last call, for each row's thread or CPU.
    pub fn read(&mut self) -> Result<BTreeMap<Place, Vec<Estimate>>> {
        let readings = self.read_by_place()?;
        let mut rows = BTreeMap::<Place, Vec<Vec<Reading>>>::new();
        let nothing = || vec![Vec::new(); self.set.counted.len()];
        if self.split.is_none() || readings.is_empty() {
            rows.insert(Place { thread: None, cpu: None }, nothing());
        }
        for (&(place, event), &reading) in &readings {
            let Some(event) = event else { continue };
            let enabled = readings.get(&(place, None)).map_or(reading.enabled, |clock| clock.running);
            // Each counter is read at its own instant, so the clock is never exactly the event's.
            let is_whole =
                place.cpu.is_some() && place.thread.is_some() && reading.running as f64 > 0.99 * enabled as f64;
            let row = Place {
                thread: place.thread.filter(|_| self.split == Some(Split::Thread)),
                cpu: place.cpu.filter(|_| self.split == Some(Split::Cpu)),
            };
            let is_software =
                !self.set.counted[event].encodings.iter().any(|encoding| encoding.on_core || is_shared(encoding));
            let enabled = if is_whole || is_software && place.cpu.is_some() { reading.running } else { enabled };
            rows.entry(row).or_insert_with(nothing)[event].push(Reading { enabled, ..reading });
        }
        let has_cpus = self.groups.iter().any(|group| group.place.cpu.is_some());
        let estimate = |((event, refusal), readings): ((&Event, &Option<String>), Vec<Reading>)| {
            if refusal.is_some() || readings.is_empty() {
                return Estimate::default();
            }
            let estimate = Estimate::of(&readings, has_cpus || !is_on_some_cores(event));
            Estimate { count: estimate.count.map(|count| count * event.scale), ..estimate }
        };
        let estimates = |readings| self.set.counted.iter().zip(&self.refusals).zip(readings).map(estimate).collect();
        Ok(rows.into_iter().map(|(place, readings)| (place, estimates(readings))).collect())
    }

    fn read_by_place(&mut self) -> Result<BTreeMap<(Place, Option<usize>), Reading>> {
        self.collect_exits()?;
        let mut all = BTreeMap::new();
        for group in &mut self.groups {
            for (total, open) in group.read()?.into_iter().zip(&mut group.members) {
                let mut add = |thread, reading: Reading| {
                    let place = Place { thread, ..group.place };
                    let unite = if place.cpu.is_none() { Reading::or_elsewhere } else { Reading::plus };
                    all.entry((place, open.event)).and_modify(|sum| *sum = unite(*sum, reading)).or_insert(reading);
                };
                let mut rest = total.minus(std::mem::replace(&mut open.last, total));
                for (&thread, &reading) in open.exits.iter().flat_map(|exits| &exits.by_thread) {
                    add(Some(Pid::from_raw(thread)), reading);
                    rest = rest.minus(reading);
                }
                add(group.place.thread, rest);
            }
        }
        Ok(all)
    }
}

impl Group {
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

/// Whether it belongs to a part of the chip that CPUs share, such as a memory controller.
fn is_shared(encoding: &Encoding) -> bool {
    !encoding.on_core && encoding.cpus.is_some()
}

/// Whether it exists on only some of a hybrid CPU's cores. The time on the others must not be made up for.
fn is_on_some_cores(event: &Event) -> bool {
    let cpus: Option<usize> = event.encodings.iter().map(|encoding| Some(encoding.cpus.as_ref()?.len())).sum();
    cpus.is_some_and(|cpus| cpus < topology::online_cpus().len())
}
