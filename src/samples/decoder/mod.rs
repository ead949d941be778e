//! Attributes samples, saved or live, and gathers them until there are enough for a batch.

mod briefs;

use std::sync::Arc;

use arrow::array::RecordBatch;
use perfql_perfdata::{
    Branch, CodeAddress, Details, During, Events, Mode, Sample, SpaceId, ThreadState, Timeline, WallClock, field,
};
use rustc_hash::FxHashMap;

use super::batch::Batch;
use super::folding::Folding;
use super::location_table::{LocationId, NOWHERE};
use super::locations::{Depth, Locations, Site};
use super::names::{Names, Origin};
use super::quality::Quality;
use super::schema::{Column, Selection};
use super::stack::{Completeness, StackBuilder};
use super::texts::TextId;
use super::trace_fields::{FieldSources, Payloads};

/// Small enough that a batch is still in the L2 cache when the query reads it.
const BATCH_ROWS: usize = 8192;
const BATCH_FRAMES: usize = 32 << 10;
/// A batch that has each distinct row or frame only once may be this many times larger, so that fewer are repeated.
const DISTINCT_BATCH_FACTOR: usize = 8;

/// What most queries use of a sample.
pub(super) struct Row {
    pub event: TextId,
    pub comm: TextId,
    pub leaf: LocationId,
    /// Where its entries end in [`Pending::stacks`].
    pub stack_end: u32,
    pub period: Option<i64>,
}

/// The rest, which is kept only if the query uses some of it.
#[derive(Default, PartialEq, Eq, Hash)]
pub(super) struct Extra {
    pub time: Option<u64>,
    pub pid: Option<i32>,
    pub tid: Option<i32>,
    pub cpu: Option<u32>,
    pub ip: Option<u64>,
    pub data_address: Option<u64>,
    pub weight: Option<u64>,
    pub stack_complete: Option<bool>,
    pub state: Option<ThreadState>,
    pub has_branches: bool,
    /// Where its entries end in [`Pending::branches`].
    pub branches_end: u32,
}

#[derive(Default)]
pub(super) struct Pending {
    pub rows: Vec<Row>,
    pub extras: Vec<Extra>,
    /// How many samples each row stands for. Empty where each is one.
    pub merged: Vec<Option<i64>>,
    /// How many samples were folded into each row. Empty without folding.
    pub folded: Vec<i64>,
    pub stacks: Vec<LocationId>,
    /// With the functions at the two ends.
    pub branches: Vec<(Branch, [TextId; 2])>,
    pub payloads: Payloads,
}

impl Pending {
    #[inline]
    pub fn is_full(&self, selection: &Selection) -> bool {
        let factor = if selection.is_folded || selection.has_frame_dictionary { DISTINCT_BATCH_FACTOR } else { 1 };
        self.rows.len() >= factor * BATCH_ROWS || self.stacks.len() + self.branches.len() >= factor * BATCH_FRAMES
    }

    pub fn clear(&mut self) {
        self.rows.clear();
        self.extras.clear();
        self.merged.clear();
        self.folded.clear();
        self.stacks.clear();
        self.branches.clear();
        self.payloads.clear();
    }
}

/// A process and a thread, where samples have them.
type Task = Option<(i32, i32)>;

#[derive(Clone, Copy)]
struct Thread {
    space: Option<SpaceId>,
    comm: TextId,
    is_wanted: bool,
}

pub struct Decoder {
    selection: Selection,
    recording: TextId,
    /// Each event's name, or `None` where the filter drops it.
    events: Vec<Option<TextId>>,
    wants_leaf: bool,
    wants_stack: bool,
    wants_branches: bool,
    wants_details: bool,
    wants_extras: bool,
    /// If the query uses `fields`.
    fields: Option<FieldSources>,
    /// Samples come in runs from one thread.
    last_thread: Option<(Task, During<Thread>)>,
    locations: Locations,
    threads: FxHashMap<Task, During<Thread>>,
    timeline_revision: u64,
    pending: Pending,
    folding: Option<Folding>,
    pub quality: Quality,
}

impl Decoder {
    pub fn new(
        selection: &Selection,
        recording: Option<&str>,
        events: &Events,
        names: Arc<Names>,
        origin: Arc<Origin>,
    ) -> Self {
        let with_wall_clock = selection.is_wall_clock.then(|| WallClock::events_of_samples(events));
        let events = with_wall_clock.as_ref().unwrap_or(events);
        let fields = selection.has(&[Column::Fields]).then(|| FieldSources::new(&selection.trace_fields, events));
        let wants_stack = selection.has(&[Column::Stack, Column::Frames, Column::StackComplete]);
        let unwinds =
            wants_stack && events.list().iter().any(|event| event.attr.has(field::STACK_USER | field::CALLCHAIN));
        let mut locations = Locations::new(names, origin, selection, unwinds);
        let wanted_name =
            |name: &String| admits(&selection.filter.events, Some(name)).then(|| locations.table.texts.id(name));
        let event_names = events.list().iter().map(|event| &event.name).map(wanted_name).collect();
        let wants_branches = selection.has(&[Column::BranchStack]);
        let wants_extras = {
            use Column::*;
            selection.has(&[Time, Pid, Tid, Cpu, Ip, StackComplete, BranchStack, DataAddress, Weight, State])
        };
        let wants_leaf = selection.depth() > Depth::Nothing;
        Self {
            selection: selection.clone(),
            recording: locations.table.texts.optional_id(recording),
            events: event_names,
            wants_leaf,
            wants_stack,
            wants_branches,
            wants_details: wants_stack || wants_branches || selection.has(&[Column::Weight]),
            wants_extras,
            fields,
            last_thread: None,
            locations,
            threads: FxHashMap::default(),
            timeline_revision: 0,
            pending: Pending::default(),
            folding: selection.is_folded.then(|| Folding::new(selection)),
            quality: Quality::new(events),
        }
    }

    /// For live samples: call it whenever the timeline may have grown.
    pub fn catch_up(&mut self, timeline: &Timeline) {
        if std::mem::replace(&mut self.timeline_revision, timeline.revision()) != timeline.revision() {
            self.threads.clear();
            self.last_thread = None;
            self.locations.forget_mappings();
        }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.pending.is_full(&self.selection)
    }

    /// The event and the thread of a sample, unless the filter drops it.
    #[inline(always)]
    fn admit(&mut self, timeline: &Timeline, sample: &Sample) -> Option<(TextId, Thread)> {
        let (filter, event) = (&self.selection.filter, self.events[sample.event]?);
        let is_in_time =
            |times: &std::ops::RangeInclusive<i64>| sample.time.is_some_and(|time| times.contains(&signed(time)));
        if !admits(&filter.cpus, sample.cpu.map(i64::from).as_ref()) || !filter.times.as_ref().is_none_or(is_in_time) {
            return None;
        }
        let thread = self.thread_during(timeline, sample.task, sample.moment).value;
        thread.is_wanted.then_some((event, thread))
    }

    #[inline(always)]
    fn thread_during(&mut self, timeline: &Timeline, task: Task, moment: u64) -> During<Thread> {
        match self.last_thread {
            Some((last, thread)) if last == task && thread.covers(moment) => thread,
            _ => self.switch_thread(timeline, task, moment),
        }
    }

    #[inline(never)]
    fn switch_thread(&mut self, timeline: &Timeline, task: Task, moment: u64) -> During<Thread> {
        let known = self.threads.get(&task).filter(|thread| thread.covers(moment)).copied();
        let thread = known.unwrap_or_else(|| self.find_thread(timeline, task, moment));
        self.last_thread.insert((task, thread)).1
    }

    /// False if the sample was not taken, since it is live and the name of some of its generated code is yet to come.
    #[inline(always)]
    pub fn push(&mut self, timeline: &Timeline, sample: &Sample) -> bool {
        let Some((event, thread)) = self.admit(timeline, sample) else { return true };
        let pid = sample.task.map_or(-1, |(pid, _)| pid);
        let site = &Site { timeline, pid, space: thread.space, moment: sample.moment };
        let (stack_start, branches_start) = (self.pending.stacks.len(), self.pending.branches.len());
        let ip = sample.ip.map(|address| CodeAddress { mode: sample.mode, address, is_return: false });
        let leaf = match ip {
            Some(ip) if self.wants_leaf => Some(self.locations.find(site, ip)),
            _ => None,
        };
        let (mut completeness, mut has_branches, mut weight) = (None, false, None);
        if self.wants_details {
            let details = &sample.details();
            weight = details.weight;
            if self.wants_stack {
                let mut stack = StackBuilder { site, locations: &mut self.locations, stacks: &mut self.pending.stacks };
                completeness = stack.push(sample.mode, sample.ip.zip(leaf), details);
            }
            has_branches = self.wants_branches && self.push_branches(site, details).is_some();
        }
        if std::mem::take(&mut self.locations.awaits_name) {
            self.pending.stacks.truncate(stack_start);
            self.pending.branches.truncate(branches_start);
            return false;
        }
        self.quality.count(sample.event, completeness);
        let (leaf, stack_end) = (leaf.unwrap_or(NOWHERE), self.pending.stacks.len() as u32);
        self.pending.rows.push(Row { event, comm: thread.comm, leaf, stack_end, period: sample.period.map(signed) });
        if let Some(sources) = &self.fields {
            self.pending.payloads.push(sources, sample, || thread.space.is_some_and(|space| timeline.is_32_bit(space)));
        }
        if self.wants_extras {
            let Sample { time, task, cpu, ip, data_address, state, .. } = *sample;
            let branches_end = self.pending.branches.len() as u32;
            self.pending.extras.push(Extra {
                time,
                pid: task.map(|(pid, _)| pid),
                tid: task.map(|(_, tid)| tid),
                cpu,
                ip,
                data_address,
                weight,
                stack_complete: completeness.map(|completeness| completeness == Completeness::Whole),
                state,
                has_branches,
                branches_end,
            });
        }
        self.fold_last();
        true
    }

    #[inline(always)]
    fn fold_last(&mut self) {
        match &mut self.folding {
            // A summary takes no longer for a stack than hashing it would.
            Some(_) if self.wants_stack && self.selection.has_frame_dictionary => self.pending.folded.push(1),
            Some(folding) => folding.fold_last(&mut self.pending),
            None => {}
        }
    }

    /// As [`Self::push`], but generated code that has no name yet gets none.
    pub fn push_without_waiting(&mut self, timeline: &Timeline, sample: &Sample) -> bool {
        self.locations.is_done_waiting = true;
        let was_taken = self.push(timeline, sample);
        self.locations.is_done_waiting = false;
        was_taken
    }

    #[cold]
    fn find_thread(&mut self, timeline: &Timeline, task: Task, moment: u64) -> During<Thread> {
        let (pid, tid) = task.unwrap_or((-1, -1));
        let (space, name) = (timeline.process(pid, moment), timeline.thread_name(tid, moment));
        let comm = name.value.map(|name| &timeline.names()[name as usize]);
        let filter = &self.selection.filter;
        let is_wanted = admits(&filter.comms, comm)
            && admits(&filter.pids, Some(&pid.into()))
            && admits(&filter.tids, Some(&tid.into()));
        let value = Thread { space: space.value, comm: self.locations.table.texts.optional_id(comm), is_wanted };
        let thread = During { value, first: space.first.max(name.first), last: space.last.min(name.last) };
        self.threads.insert(task, thread);
        thread
    }

    fn push_branches(&mut self, site: &Site, details: &Details) -> Option<()> {
        for branch in details.branches()? {
            // A branch does not say in which mode either of its ends ran.
            let symbols = [branch.from, branch.to].map(|address| {
                let mut find = |mode| self.locations.find(site, CodeAddress { mode, address, is_return: false });
                let location =
                    Some(find(Mode::User)).filter(|&user| user != NOWHERE).unwrap_or_else(|| find(Mode::Kernel));
                self.locations.table[location].symbol
            });
            self.pending.branches.push((branch, symbols));
        }
        Some(())
    }

    /// The samples that were pushed since the last call, if there are any.
    pub fn finish(&mut self) -> perfql_base::Result<Option<RecordBatch>> {
        if self.pending.rows.is_empty() {
            return Ok(None);
        }
        let mut batch = Batch::new(&self.pending, &mut self.locations.table, self.recording);
        batch.field_sources = self.fields.as_ref();
        let batch = batch.build(&self.selection)?;
        perfql_base::check_mapped_files()?;
        self.pending.clear();
        self.folding.iter_mut().for_each(Folding::clear);
        Ok(Some(batch))
    }
}

#[inline]
fn admits<T: PartialEq>(wanted: &Option<Vec<T>>, value: Option<&T>) -> bool {
    wanted.as_ref().is_none_or(|wanted| value.is_some_and(|value| wanted.contains(value)))
}

#[inline]
pub(super) fn signed(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}
