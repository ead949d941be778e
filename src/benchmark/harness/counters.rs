//! Decides how each event is obtained, and packs the counters into groups that fit the PMU.

use perfql_base::event_set::{report_missing, report_narrowing};
use perfql_base::{Job, Result};
use perfql_linux::counter::{Attr, Counter, bindings};
use perfql_linux::events::{Basic, Catalog, Encoding, Event, EventKind};
use perfql_linux::placement::THIS_THREAD;
use perfql_linux::topology;
use perfql_method::reduce::Source;

use super::Recipe;
use super::pmu::{Kernel, Pmu};
use crate::{Request, placement};

/// Counters that are read together, in one pass over a sample. The first pass also gives the time.
#[derive(Clone, Default)]
pub struct Group {
    pub attrs: Vec<Attr>,
    /// They take hardware counters, so only one such group may be on at a time.
    pub on_core: bool,
    pub may_rdpmc: bool,
}

/// How a series obtains its events.
pub struct Counters {
    /// For each event that the request counts.
    pub sources: Vec<Source>,
    pub passes: Vec<Group>,
    /// The CPUs to choose from, all of one core type.
    pub cpus: Vec<usize>,
    pub pmu: Box<dyn Pmu>,
}

impl Counters {
    /// The CPUs that a process may use, if that is more than the measuring thread's own.
    pub fn cpus_for(&self, recipe: &Recipe) -> Option<&[usize]> {
        recipe.uses_threads.then_some(&self.cpus)
    }

    pub fn new(request: &Request, allowed: Vec<usize>, job: &Job) -> Result<Self> {
        let cpus = best_core_type(&request.events.counted, allowed, topology::core_types());
        placement::pin_this_thread(&cpus)?;
        let catalog = Catalog::system();
        let may_rdpmc =
            |encoding: &Encoding| catalog.core_pmus().any(|pmu| pmu.name == encoding.pmu && pmu.allows_rdpmc());
        let mut packer = Packer::new(fits);
        let mut sources = vec![Source::Missing; request.events.counted.len()];
        let mut missing = Vec::new();
        for (position, event) in request.events.needed_on(cpus[0]) {
            let opened = || {
                let on_other_cores = || {
                    event.missing.clone().unwrap_or("this type of core lacks it; choose another with config.cpu".into())
                };
                let encoding = event.encoding_on(cpus[0]).ok_or_else(on_other_cores)?;
                let accepted = event.probe(encoding)?;
                if accepted.narrowed_to_user {
                    report_narrowing(job);
                }
                Ok((accepted.attr, encoding))
            };
            let counted = (event.kind != EventKind::Tool).then(opened).map(|opened: Result<_, String>| {
                let (attr, encoding) = opened?;
                let source =
                    packer.add(attr, event.group, encoding.on_core, may_rdpmc(encoding) && !encoding.is_metric());
                source.ok_or_else(|| "no hardware counter is free; try `sysctl kernel.nmi_watchdog=0`".to_owned())
            });
            let has_fallback = request.fallback && (event.modifiers.user || !event.modifiers.names_a_level());
            sources[position] = match (counted, event.basic) {
                (None, _) => Source::Duration,
                (Some(Ok(source)), _) => source,
                (_, Some(Basic::Cycles)) if has_fallback => Source::Calibrated,
                (_, Some(basic)) if has_fallback => Source::Stepped(basic),
                (Some(Err(reason)), _) => {
                    missing.push((event, reason));
                    Source::Missing
                }
            };
        }
        report_missing(job, missing);
        Ok(Self { sources, passes: packer.finish(), cpus, pmu: Box::new(Kernel) })
    }
}

/// The allowed CPUs of the core type that can count the most of the events; among equals, the first.
fn best_core_type(events: &[Event], allowed: Vec<usize>, types: Vec<(&str, Vec<usize>)>) -> Vec<usize> {
    let usable =
        types.into_iter().map(|(_, cpus)| cpus.into_iter().filter(|cpu| allowed.contains(cpu)).collect::<Vec<_>>());
    let countable = |cpus: &Vec<usize>| events.iter().filter(|event| event.encoding_on(cpus[0]).is_some()).count();
    usable.filter(|cpus| !cpus.is_empty()).rev().max_by_key(countable).unwrap_or(allowed)
}

/// As a group's member: the leader holds the counters for good or not at all, and is read for the whole group.
pub fn as_member(mut attr: Attr, is_leader: bool) -> Attr {
    attr.read_format = bindings::PERF_FORMAT_GROUP.into();
    attr.set_pinned(is_leader.into());
    attr.set_disabled(is_leader.into());
    attr
}

/// Whether the group really gets counters. The kernel accepts one that never will, while its watchdog holds one.
fn fits(attrs: &[Attr]) -> bool {
    let mut counters: Vec<Counter> = Vec::new();
    for attr in attrs {
        match Counter::open(&as_member(*attr, counters.is_empty()), Some(THIS_THREAD), None, counters.first()) {
            Ok(counter) => counters.push(counter),
            Err(_) => return false,
        }
    }
    counters[0].enable().is_ok() && counters[0].read().is_ok_and(|words| words.len() == attrs.len() + 1)
}

/// Puts each counter in the first group of its kind that has room.
pub struct Packer<Fits> {
    /// Each with the braces that it stands for.
    groups: Vec<(Option<usize>, Group)>,
    fits: Fits,
}

impl<Fits: Fn(&[Attr]) -> bool> Packer<Fits> {
    pub fn new(fits: Fits) -> Self {
        // A `read` is a system call, so the pass that gives the time takes only `rdpmc` counters.
        Self { groups: vec![(None, Group { attrs: Vec::new(), on_core: true, may_rdpmc: true })], fits }
    }

    pub fn add(&mut self, attr: Attr, braces: Option<usize>, on_core: bool, may_rdpmc: bool) -> Option<Source> {
        let has_room = |group: &Group| (self.fits)(&[&group.attrs[..], &[attr]].concat());
        let is_kin = |(own, group): &(Option<usize>, Group)| match braces {
            Some(_) => *own == braces,
            None => own.is_none() && (group.on_core, group.may_rdpmc) == (on_core, may_rdpmc),
        };
        let pass = match self.groups.iter().position(|entry| is_kin(entry) && has_room(&entry.1)) {
            Some(pass) => pass,
            None if has_room(&Group::default()) => {
                self.groups.push((braces, Group { attrs: Vec::new(), on_core, may_rdpmc }));
                self.groups.len() - 1
            }
            None => return None,
        };
        let group = &mut self.groups[pass].1;
        group.attrs.push(attr);
        (group.on_core, group.may_rdpmc) = (group.on_core || on_core, group.may_rdpmc && may_rdpmc);
        Some(Source::Counter { pass, slot: group.attrs.len() - 1 })
    }

    pub fn finish(self) -> Vec<Group> {
        self.groups.into_iter().map(|(_, group)| group).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_events_than_counters_make_more_passes() {
        let mut packer = Packer::new(|attrs: &[Attr]| attrs.len() <= 2);
        let events = [(None, true), (None, false), (None, true), (Some(1), true), (None, true), (Some(1), true)];
        let places = events.map(|(braces, on_core)| packer.add(Attr::default(), braces, on_core, on_core).unwrap());
        assert_eq!(
            places,
            [(0, 0), (1, 0), (0, 1), (2, 0), (3, 0), (2, 1)].map(|(pass, slot)| Source::Counter { pass, slot })
        );
    }

    #[test]
    fn a_hybrid_cpu_uses_the_cores_that_have_the_events() {
        let types = || vec![("performance", vec![0, 1]), ("efficiency", vec![2, 3])];
        let mut events = Catalog::system().resolve(&["task-clock"]).unwrap();
        assert_eq!(best_core_type(&events, vec![1, 2, 3], types()), [1]);
        assert_eq!(best_core_type(&events, vec![3], types()), [3]);
        events[0].encodings[0].cpus = Some(vec![2, 3]);
        assert_eq!(best_core_type(&events, vec![0, 1, 2, 3], types()), [2, 3]);
    }
}
