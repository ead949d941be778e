//! What the user should know before trusting a profile.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use perfql_base::{Job, lock};
use perfql_perfdata::{Ending, Events, Losses};

/// Some stacks are always broken: those caught in a prologue, or while a process starts.
const TOLERATED_BROKEN_SHARE: f64 = 0.1;
const TOLERATED_BROKEN_STACKS: u64 = 10;

#[derive(Clone, Copy, Default)]
struct Stacks {
    all: u64,
    broken: u64,
}

/// A tally of the samples that became rows.
pub struct Quality {
    /// For each event.
    pub(super) samples: Vec<u64>,
    pub undecodable: u64,
    recorded: Stacks,
    copied: Stacks,
}

impl Quality {
    pub fn new(events: &Events) -> Self {
        let samples = vec![0; events.list().len()];
        Self { samples, undecodable: 0, recorded: Stacks::default(), copied: Stacks::default() }
    }

    #[inline]
    pub fn count_stack(&mut self, is_complete: bool, is_copied: bool) {
        let stacks = if is_copied { &mut self.copied } else { &mut self.recorded };
        stacks.all += 1;
        stacks.broken += u64::from(!is_complete);
    }

    pub fn add(&mut self, other: &Self) {
        self.samples.iter_mut().zip(&other.samples).for_each(|(ours, theirs)| *ours += theirs);
        self.undecodable += other.undecodable;
        for (ours, theirs) in [(&mut self.recorded, other.recorded), (&mut self.copied, other.copied)] {
            ours.all += theirs.all;
            ours.broken += theirs.broken;
        }
    }

    pub fn sampled_events<'a>(&self, events: &'a Events) -> impl Iterator<Item = &'a str> {
        events.list().iter().zip(&self.samples).filter(|(_, samples)| **samples > 0).map(|(event, _)| &*event.name)
    }

    pub fn report(&self, job: &Job, name: &str) {
        if self.undecodable > 0 {
            job.notice(format!(
                "{name}: {} samples are damaged, or of no known event, and were left out",
                self.undecodable
            ));
        }
        let remedies = [
            "Build the program and its libraries with -fno-omit-frame-pointer, or record DWARF stacks \
             (perf record --call-graph dwarf, or call_graph => 'dwarf'). Stacks also stop at \
             kernel.perf_event_max_stack frames, and LBR stacks at 32",
            "They are probably deeper than the part that was copied: record more of each \
             (perf record --call-graph dwarf,65528, or call_graph => 'dwarf,65528')",
        ];
        for (Stacks { all, broken }, remedy) in [self.recorded, self.copied].into_iter().zip(remedies) {
            let share = broken as f64 / all as f64;
            if broken > TOLERATED_BROKEN_STACKS && share > TOLERATED_BROKEN_SHARE {
                job.notice(format!(
                    "{name}: {:.0}% of the stacks are broken (see stack_complete), so callers' totals are too low. {remedy}",
                    share * 100.0
                ));
            }
        }
    }
}

/// The events that a query has read without telling them apart.
#[derive(Clone, Debug, Default)]
pub struct MixedEvents(Arc<Mutex<BTreeSet<String>>>);

impl MixedEvents {
    pub fn add(&self, events: impl IntoIterator<Item = impl Into<String>>) {
        lock(&self.0).extend(events.into_iter().map(Into::into));
    }

    pub fn names(&self) -> Vec<String> {
        lock(&self.0).iter().cloned().collect()
    }

    /// For a query that can only be adding unlike events together.
    pub fn notice(&self) -> Option<String> {
        let names = self.names();
        (names.len() > 1).then(|| {
            format!(
                "these samples are of {} different events ({}), and the query does not tell them apart. Add event to \
                 GROUP BY, or pick one with WHERE event = '{}'",
                names.len(),
                names[..names.len().min(6)].join(", "),
                names[0]
            )
        })
    }
}

pub fn report_losses(job: &Job, name: &str, losses: &Losses, kept: u64) {
    let lost = losses.total_lost();
    if lost > 0 {
        job.notice(format!(
            "{name}: {lost} samples were lost ({:.1}%), so busy periods are under-counted. Sample less often, copy \
             less of the stack, or have larger buffers (perf record -m)",
            lost as f64 / (lost as f64 + kept as f64) * 100.0
        ));
    }
    let throttled = losses.total_throttled();
    if throttled > 0 {
        job.notice(format!(
            "{name}: the kernel throttled sampling {throttled} times, so sum(period) is too low. Sample less often, or \
             raise kernel.perf_event_max_sample_rate"
        ));
    }
}

pub(super) fn report_ending(job: &Job, name: &str, ending: Ending) {
    let what = match ending {
        Ending::Whole => return,
        Ending::CutFeatures => "after its last record, so event names and build ids may be missing".to_owned(),
        Ending::Cut => "in the middle of its records; the whole ones were read".to_owned(),
        Ending::Damaged(offset) => format!("by damage near byte {offset}; the records before that were read"),
        Ending::Unfinished => "because its recorder was killed or is still running; its whole records were read".into(),
    };
    job.notice(format!("{name} is truncated {what}"));
}
