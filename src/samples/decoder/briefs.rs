//! The quick way for a query that reads only a sample's event, thread name, period and code. Each step is a short loop
//! over a group of samples, in which their cache misses overlap.

use perfql_perfdata::{Brief, CodeAddress, Events, Recording, Sample, Timeline, field};

use super::{Decoder, Row, Thread, signed};
use crate::location_table::{LocationId, NOWHERE};
use crate::locations::Site;
use crate::stack::StackBuilder;
use crate::texts::TextId;

/// Samples of one event and one thread, while that has one name and address space.
struct Run<'a> {
    samples: &'a [Brief<'a>],
    event: TextId,
    thread: Thread,
}

impl Run<'_> {
    #[inline(always)]
    fn site<'a>(&self, timeline: &'a Timeline, sample: &Brief) -> Site<'a> {
        Site { timeline, pid: sample.task.0, space: self.thread.space, moment: sample.time }
    }

    #[inline(always)]
    fn row(&self, sample: &Brief, leaf: LocationId, stack_end: usize) -> Row {
        let period = Some(signed(sample.period));
        Row { event: self.event, comm: self.thread.comm, leaf, stack_end: stack_end as u32, period }
    }
}

fn has_any(events: &Events, fields: u64) -> bool {
    events.list().iter().any(|event| event.attr.has(fields))
}

impl Decoder {
    /// Whether a recording's samples can go to [`Self::push_briefs`].
    pub fn takes_briefs(&self, events: &Events) -> bool {
        let adds_callers = field::STACK_USER | field::REGS_USER | field::BRANCH_STACK;
        let filter = &self.selection.filter;
        events.have_brief_samples()
            && !(self.wants_stack && has_any(events, adds_callers))
            && !(self.wants_extras || self.fields.is_some() || filter.cpus.is_some() || filter.times.is_some())
    }

    pub fn push_briefs(&mut self, recording: &Recording, mut samples: &[Brief]) {
        let (timeline, mut leaves) = (&recording.timeline, Vec::with_capacity(samples.len()));
        let has_callers = self.wants_stack && has_any(&recording.events, field::CALLCHAIN);
        while let Some(first) = samples.first() {
            let thread = self.thread_during(timeline, Some(first.task), first.time);
            let is_alike =
                |next: &&Brief| (next.task, next.event) == (first.task, first.event) && thread.covers(next.time);
            let alike;
            (alike, samples) = samples.split_at(1 + samples[1..].iter().take_while(is_alike).count());
            let Some(event) = self.events[first.event].filter(|_| thread.value.is_wanted) else { continue };
            let run = Run { samples: alike, event, thread: thread.value };
            self.find_leaves(timeline, &run, &mut leaves);
            if has_callers {
                self.push_with_callers(recording, &run, &leaves);
            } else {
                self.quality.count_without_stacks(first.event, leaves.len());
                self.push_without_callers(&run, &leaves);
            }
        }
    }

    #[inline(never)]
    fn find_leaves(&mut self, timeline: &Timeline, run: &Run, leaves: &mut Vec<LocationId>) {
        leaves.clear();
        if !self.wants_leaf {
            return leaves.resize(run.samples.len(), NOWHERE);
        }
        leaves.extend(run.samples.iter().map(|sample| {
            let ip = CodeAddress { mode: sample.record.mode(), address: sample.ip, is_return: false };
            self.locations.find(&run.site(timeline, sample), ip)
        }));
    }

    #[inline(never)]
    fn push_without_callers(&mut self, run: &Run, leaves: &[LocationId]) {
        for (sample, &leaf) in run.samples.iter().zip(leaves) {
            let row = run.row(sample, leaf, self.pending.stacks.len() + usize::from(self.wants_stack));
            if !self.folding.as_mut().is_some_and(|folding| folding.fold_flat(&mut self.pending, &row)) {
                self.pending.stacks.extend(self.wants_stack.then_some(leaf));
                self.pending.rows.push(row);
                self.folding.iter_mut().for_each(|folding| folding.fold_last(&mut self.pending));
            }
        }
    }

    #[inline(never)]
    fn push_with_callers(&mut self, Recording { events, timeline, .. }: &Recording, run: &Run, leaves: &[LocationId]) {
        for (sample, &leaf) in run.samples.iter().zip(leaves) {
            let site = &run.site(timeline, sample);
            let mut stack = StackBuilder { site, locations: &mut self.locations, stacks: &mut self.pending.stacks };
            let start = stack.stacks.len();
            let completeness = match sample.user_callers(events) {
                Some(callers) if stack.push_user_chain(leaf, callers) => stack.judge_chain(start, start, leaf),
                _ => Sample::of_record(events, sample.record)
                    .and_then(|whole| stack.push(whole.mode, Some((sample.ip, leaf)), &whole.details())),
            };
            self.quality.count(sample.event, completeness);
            self.pending.rows.push(run.row(sample, leaf, self.pending.stacks.len()));
            self.fold_last();
        }
    }
}
