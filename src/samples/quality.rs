//! What the user should know before trusting a profile.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use perfql_base::{Job, lock};
use perfql_perfdata::{Ending, Events, Losses, Timeline, WallClock};

use super::stack::Completeness;

/// Some stacks are always broken: those caught in a prologue, or while a process starts.
const TOLERATED_BROKEN_SHARE: f64 = 0.1;
const TOLERATED_BROKEN_STACKS: u64 = 10;

/// The most of a stack that the kernel copies.
const MAX_STACK_COPY_BYTES: u32 = 65528;
const FAULTS: [Completeness; 6] = {
    use Completeness::*;
    [SkipsCaller, BrokenChain, CopyTooShort, NoUnwindRule, EndsAtBorrowedStack, SkipsBorrower]
};

/// A tally of the samples that became rows.
pub struct Quality {
    /// Each event's name, and how many it has.
    samples: Vec<(String, u64)>,
    pub undecodable: u64,
    /// For each kind of [`Completeness`].
    stacks: [u64; 1 + FAULTS.len()],
    stack_copy_bytes: u32,
}

impl Quality {
    pub fn new(events: &Events) -> Self {
        let stack_copy_bytes = events.list().iter().map(|event| event.attr.stack_copy_bytes).max().unwrap_or(0);
        Self {
            samples: events.list().iter().map(|event| (event.name.clone(), 0)).collect(),
            undecodable: 0,
            stacks: [0; _],
            stack_copy_bytes,
        }
    }

    #[inline]
    pub(super) fn count(&mut self, event: usize, stack: Option<Completeness>) {
        self.samples[event].1 += 1;
        if let Some(completeness) = stack {
            self.stacks[completeness as usize] += 1;
        }
    }

    pub(super) fn count_without_stacks(&mut self, event: usize, samples: usize) {
        self.samples[event].1 += samples as u64;
    }

    pub fn add(&mut self, other: &Self) {
        self.samples.iter_mut().zip(&other.samples).for_each(|(ours, theirs)| ours.1 += theirs.1);
        self.stacks.iter_mut().zip(other.stacks).for_each(|(ours, theirs)| *ours += theirs);
        self.undecodable += other.undecodable;
    }

    pub fn sampled_events(&self) -> impl Iterator<Item = &str> {
        self.samples.iter().filter(|(_, samples)| *samples > 0).map(|(name, _)| name.as_str())
    }

    pub fn report(&self, job: &Job, name: &str) {
        if self.undecodable > 0 {
            job.notice(format!(
                "{name}: {} samples are damaged, or of no known event, and were left out",
                self.undecodable
            ));
        }
        let (all, whole) = (self.stacks.iter().sum::<u64>(), self.stacks[Completeness::Whole as usize]);
        let share = (all - whole) as f64 / all as f64;
        let commonest = FAULTS.into_iter().max_by_key(|fault| self.stacks[*fault as usize]);
        if let Some(fault) = commonest
            && all - whole > TOLERATED_BROKEN_STACKS
            && share > TOLERATED_BROKEN_SHARE
        {
            let has_gap = [Completeness::SkipsCaller, Completeness::SkipsBorrower].contains(&fault);
            let what = if has_gap { "lack a caller" } else { "are broken" };
            job.notice(format!(
                "{name}: {:.0}% of the stacks {what} (see stack_complete), so callers' totals are too low. {}",
                share * 100.0,
                self.remedy(fault)
            ));
        }
    }

    fn remedy(&self, fault: Completeness) -> &'static str {
        match fault {
            Completeness::SkipsCaller if self.stack_copy_bytes == 0 => {
                "A function that keeps no frame pointer hides its caller, and compilers leave it out of most leaves. \
                 sampling(call_graph => 'fp') finds a leaf's caller, and perf record --call-graph dwarf finds them all"
            }
            Completeness::SkipsCaller => {
                "A function that keeps no frame pointer hides its caller. Build the program and its libraries with \
                 -fno-omit-frame-pointer, or pass call_graph => 'dwarf'"
            }
            Completeness::CopyTooShort if self.stack_copy_bytes < MAX_STACK_COPY_BYTES => {
                "They are deeper than the part that was copied: record more of each \
                 (perf record --call-graph dwarf,65528, or call_graph => 'dwarf,65528')"
            }
            Completeness::CopyTooShort => {
                "They are deeper than the most that the kernel copies. Build with -fno-omit-frame-pointer, and follow \
                 frame pointers instead (perf record -g, or call_graph => 'fp')"
            }
            Completeness::NoUnwindRule => {
                "They pass through code that has neither unwind tables nor frame pointers. Build it with \
                 -fasynchronous-unwind-tables, or have its JIT compiler keep frame pointers"
            }
            Completeness::EndsAtBorrowedStack => {
                "They end on Go's system stack, from which only frame pointers lead back to the goroutine. Follow \
                 those instead (perf record -g, or call_graph => 'fp')"
            }
            Completeness::SkipsBorrower => {
                "Only the direct callers of runtime.systemstack and runtime.morestack are missing, since this Go \
                 runtime keeps no frame pointer there"
            }
            Completeness::BrokenChain | Completeness::Whole => {
                "Build the program and its libraries with -fno-omit-frame-pointer, or record DWARF stacks \
                 (perf record --call-graph dwarf, or call_graph => 'dwarf'). Stacks also stop at \
                 kernel.perf_event_max_stack frames, and LBR stacks at 32"
            }
        }
    }
}

/// The events that a query has read without telling them apart.
#[derive(Clone, Debug, Default)]
pub struct MixedEvents(Arc<Mutex<BTreeSet<String>>>);

impl MixedEvents {
    pub fn add(&self, events: impl IntoIterator<Item = impl AsRef<str>>) {
        let mut known = lock(&self.0);
        for event in events {
            if !known.contains(event.as_ref()) {
                known.insert(event.as_ref().into());
            }
        }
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

/// A loss of clock ticks below this is within the noise of sampling, and no setting avoids it.
const USUAL_MISSED_TICKS_PERCENT: f64 = 1.0;

pub fn report_losses(job: &Job, name: &str, losses: &Losses, events: &Events, kept: u64) {
    let lost = losses.total_lost();
    let percent = lost as f64 / (lost as f64 + kept as f64) * 100.0;
    if lost > 0 && !(percent < USUAL_MISSED_TICKS_PERCENT && losses.are_missed_ticks(events)) {
        job.notice(format!(
            "{name}: {lost} samples were lost ({percent:.1}%), so busy periods are under-counted. Sample less often, copy \
             less of the stack, or have larger buffers (perf record -m)"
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

pub fn report_hidden_programs(job: &Job, name: &str, timeline: &Timeline, losses: &Losses) {
    // One whose mappings were lost looks the same.
    if let Some(program) = timeline.hidden_programs().first().filter(|_| losses.total_lost() == 0) {
        job.notice(format!(
            "{name}: {program} has no rows from its exec on. The kernel hides a program that is set-user-id, or that its \
             user may not read; run it as root, or observe all_cpus"
        ));
    }
}

pub fn report_unknown_time(job: &Job, name: &str, wall_clock: &WallClock) {
    if wall_clock.lacks_bounds {
        job.notice(format!(
            "{name} does not say when it began and ended, so time before its first record and after its last is left out. \
             Where the threads were mostly idle, that is most of it; sampling(events => 'wall-clock') has it all"
        ));
    }
    if wall_clock.unknown > 0 {
        job.notice(format!(
            "{name}: state is NULL for {:.1}% of the threads' time, in which records were lost. Record for a shorter \
             time, or copy less of each stack",
            100.0 * wall_clock.unknown as f64 / wall_clock.total as f64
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
