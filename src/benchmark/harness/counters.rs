//! Decides how each event is obtained, and packs the counters into groups that fit the PMU.

use perfql_base::event_set::{report_fallbacks, report_missing, report_narrowing};
use perfql_base::{Job, Result};
use perfql_linux::counter::{Attr, Counter, bindings};
use perfql_linux::events::{Basic, EventKind};
use perfql_linux::placement::THIS_THREAD;
use perfql_linux::rdpmc::Rdpmc;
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
    /// That of its worst member.
    pub rdpmc: Rdpmc,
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
        let cpus = request.events.best_core_type(&allowed).or_else(|| fastest_cores(&allowed)).unwrap_or(allowed);
        placement::pin_this_thread(&cpus)?;
        let mut packer = Packer::new(fits);
        let mut sources = vec![Source::Missing; request.events.counted.len()];
        let (mut missing, mut fallbacks) = (Vec::new(), Vec::new());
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
                let rdpmc = if encoding.on_core && !encoding.is_metric() { Rdpmc::of(&attr, None) } else { None };
                let source = packer.add(attr, event.group, encoding.on_core, rdpmc.unwrap_or(Rdpmc::Forbidden));
                source.ok_or_else(|| "no hardware counter is free; try `sysctl kernel.nmi_watchdog=0`".to_owned())
            });
            let has_fallback = request.fallback && (event.modifiers.user || !event.modifiers.names_a_level());
            sources[position] = match (counted, event.basic) {
                (None, _) => Source::Duration,
                (Some(Ok(source)), _) => source,
                (Some(Err(reason)), Some(basic)) if has_fallback => {
                    fallbacks.push((event, reason));
                    if basic == Basic::Cycles { Source::Calibrated } else { Source::Stepped(basic) }
                }
                (Some(Err(reason)), _) => {
                    missing.push((event, reason));
                    Source::Missing
                }
            };
        }
        report_missing(job, missing);
        report_fallbacks(job, fallbacks);
        Ok(Self { sources, passes: packer.finish(), cpus, pmu: Box::new(Kernel) })
    }
}

/// The allowed CPUs of the fastest kind of core that has any. `None` unless the CPU is hybrid.
fn fastest_cores(allowed: &[usize]) -> Option<Vec<usize>> {
    let usable = |(_, cpus): (_, Vec<usize>)| Vec::from_iter(cpus.into_iter().filter(|cpu| allowed.contains(cpu)));
    topology::core_types().into_iter().map(usable).find(|cpus| !cpus.is_empty())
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
        // A system call or an exit to the hypervisor would disturb the pass that gives the time.
        Self { groups: vec![(None, Group { attrs: Vec::new(), on_core: true, rdpmc: Rdpmc::Fast })], fits }
    }

    pub fn add(&mut self, attr: Attr, braces: Option<usize>, on_core: bool, rdpmc: Rdpmc) -> Option<Source> {
        let has_room = |group: &Group| (self.fits)(&[&group.attrs[..], &[attr]].concat());
        let is_kin = |(own, group): &(Option<usize>, Group)| match braces {
            Some(_) => *own == braces,
            None => own.is_none() && (group.on_core, group.rdpmc) == (on_core, rdpmc),
        };
        let pass = match self.groups.iter().position(|entry| is_kin(entry) && has_room(&entry.1)) {
            Some(pass) => pass,
            None if has_room(&Group::default()) => {
                self.groups.push((braces, Group { attrs: Vec::new(), on_core, rdpmc }));
                self.groups.len() - 1
            }
            None => return None,
        };
        let group = &mut self.groups[pass].1;
        group.attrs.push(attr);
        (group.on_core, group.rdpmc) = (group.on_core || on_core, group.rdpmc.max(rdpmc));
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
        let rdpmc = |on_core| if on_core { Rdpmc::Fast } else { Rdpmc::Forbidden };
        let places =
            events.map(|(braces, on_core)| packer.add(Attr::default(), braces, on_core, rdpmc(on_core)).unwrap());
        assert_eq!(
            places,
            [(0, 0), (1, 0), (0, 1), (2, 0), (3, 0), (2, 1)].map(|(pass, slot)| Source::Counter { pass, slot })
        );
    }

    #[test]
    fn a_counter_that_is_slow_to_read_stays_out_of_the_timed_pass() {
        let mut packer = Packer::new(|_: &[Attr]| true);
        let places =
            [Rdpmc::Slow, Rdpmc::Slow, Rdpmc::Forbidden].map(|read| packer.add(Attr::default(), None, true, read));
        assert_eq!(places, [(1, 0), (1, 1), (2, 0)].map(|(pass, slot)| Some(Source::Counter { pass, slot })));
        assert!(packer.finish()[0].attrs.is_empty());
    }
}
