//! Turns one thread's records into calls. Entries and exits are paired by their stack pointers.

use std::sync::atomic::{AtomicU64, Ordering};

use perfql_binary::patch::Probe;
use rustc_hash::FxHashSet;

use super::call::{Call, Ending, Sink, Spent, Values, delay_of_stops};
use super::clock::Clock;
use super::recorder::{Design, HEADER_WORDS, ONE_SPAWN, PAUSE, value};
use super::switches::Switches;
use crate::channels::Channels;
use crate::supervisor::LastReadings;

/// Tail calls nest this deep. Past that each ends its caller, or a threaded interpreter would fill the memory.
const MAX_TAIL_CALLS: u16 = 64;
/// How much, in probes, a reading that came out too low may be made up for by the next ones of its function.
const MAX_DEBT: f64 = 2.0;

/// A call that has not ended.
struct Frame<const N: usize> {
    call: Call<N>,
    stack: u64,
    /// The low half of its return address.
    returns_to: u32,
    /// The stack pointer at its last `Land` probe, such as the one after `setjmp`; or 0.
    landing: u64,
    is_region: bool,
    /// It is a signal handler on a stack of its own, so the calls below it cannot be compared with it.
    is_on_new_stack: bool,
    tail_calls: u16,
}

/// What all threads share. `N` is at least the number of channels.
pub struct Context<const N: usize> {
    rejoins: FxHashSet<u32>,
    channels: usize,
    /// Where the registers are in a record, if it has them.
    first_value: Option<usize>,
    /// For each site, and never positive: what is to be taken out of its next stretch.
    owed: Vec<[f64; N]>,
    last_id: i64,
    nanoseconds_per_tick: f64,
    /// What each stop of a thread is known to add to each channel.
    stop_cost: [f64; N],
    pub switches: Switches,
    /// As the thread that was read last has measured it.
    pub probe_cost: [f64; N],
}

impl<const N: usize> Context<N> {
    pub fn new(design: &Design, channels: &Channels, sites: usize, rejoins: FxHashSet<u32>) -> Self {
        Self {
            rejoins,
            channels: design.counters + 1,
            first_value: design.has_values.then(|| design.first_value()),
            owed: vec![[0.0; N]; sites],
            last_id: 0,
            nanoseconds_per_tick: channels.nanoseconds_per_tick,
            stop_cost: std::array::from_fn(|channel| f64::from(channels.counts_switches(channel))),
            switches: Switches::default(),
            probe_cost: [0.0; N],
        }
    }

    /// One stretch of a site's own code. It is never negative, yet a site's stretches add up to what was read.
    #[inline(always)]
    fn settle(&mut self, site: u32, mut channels: [f64; N], probe_cost: &[f64; N]) -> Spent<N> {
        for ((spent, owed), cost) in channels.iter_mut().zip(&mut self.owed[site as usize]).zip(probe_cost) {
            let net = *spent + *owed;
            *spent = if net < 0.0 { 0.0 } else { net };
            *owed = if net < 0.0 { net.max(-MAX_DEBT * cost) } else { 0.0 };
        }
        Spent { channels, stretches: 1, stops: 0 }
    }
}

#[derive(Clone, Copy)]
struct Record<'a>(&'a [AtomicU64]);

impl Record<'_> {
    fn word(self, position: usize) -> u64 {
        self.0[position].load(Ordering::Relaxed)
    }

    fn number(self) -> u32 {
        self.word(0) as u32
    }

    fn top_of_stack(self) -> u32 {
        (self.word(0) >> 32) as u32
    }

    fn stack(self) -> u64 {
        self.word(1)
    }

    #[inline(always)]
    fn readings(self, channels: usize) -> impl Fn(usize) -> Option<u64> {
        move |channel| (channel < channels).then(|| self.word(HEADER_WORDS + channel))
    }

    fn values_at_entry(self, first: usize) -> Box<Values> {
        let arguments = std::array::from_fn(|position| self.word(first + value::ARGUMENTS + position));
        Box::new(Values { return_address: self.word(first + value::CALLER), arguments, result: None, stored: None })
    }

    /// For the record at which a call ends.
    fn add_result<const N: usize>(self, first_value: Option<usize>, call: &mut Call<N>) {
        if let Some((first, values)) = first_value.zip(call.values.as_mut()) {
            values.result = match Probe::from_number(self.number()) {
                Probe::Leave => None,
                Probe::LeaveForCopy => Some(self.word(first + value::ARGUMENTS)),
                _ => Some(self.word(first + value::RESULT)),
            };
            values.stored = Some(self.word(first + value::STORED)).filter(|stored| *stored != 0);
        }
    }
}

pub struct Thread<const N: usize> {
    ids: (i32, i32),
    open: Vec<Frame<N>>,
    /// How many calls of each site are open.
    active: Vec<u32>,
    clock: Clock<N>,
    /// What all its calls have spent so far.
    total: Spent<N>,
    /// Whether its last record was one of the routine's own.
    is_paused: bool,
    /// Its slot's `HELD` and `SIGNALS` at its last pause.
    held: u64,
    signals: u32,
    was_signalled: bool,
    new_stacks: u32,
}

impl<const N: usize> Thread<N> {
    pub fn new(context: &Context<N>, process: i32, task: i32) -> Self {
        Self {
            ids: (process, task),
            open: Vec::new(),
            active: vec![0; context.owed.len()],
            clock: Clock::new(),
            total: Spent::NOTHING,
            is_paused: false,
            held: 0,
            signals: 0,
            was_signalled: false,
            new_stacks: 0,
        }
    }

    /// The time-stamp counter at its last record.
    pub fn read_until(&self) -> u64 {
        self.clock.readings[0]
    }

    #[inline(always)]
    fn charge_innermost(&mut self, context: &mut Context<N>, channels: [f64; N]) {
        if let Some(Frame { call, .. }) = self.open.last_mut() {
            let spent = context.settle(call.site, channels, &self.clock.probe_cost);
            call.exclusive.add(&spent);
            self.total.add(&spent);
        }
    }

    #[inline(always)]
    fn new_call(&self, context: &mut Context<N>, site: u32, entry: Option<Record>, sink: &mut impl Sink<N>) -> Call<N> {
        context.last_id += 1;
        let outer = self.open.last().map(|outer| &outer.call);
        let call = Call {
            site,
            id: context.last_id,
            parent: outer.map_or(0, |outer| outer.id),
            depth: outer.map_or(0, |outer| outer.depth + 1),
            outermost: outer.map_or(context.last_id, |outer| outer.outermost),
            start: self.read_until(),
            finish: self.read_until(),
            inclusive: self.total,
            exclusive: Spent::NOTHING,
            is_recursive: self.active[site as usize] > 0,
            values: context.first_value.zip(entry).map(|(first, entry)| entry.values_at_entry(first)),
        };
        sink.begin(&call, self.ids);
        call
    }

    #[inline(always)]
    fn push(&mut self, call: Call<N>, entry: Record, is_region: bool, is_on_new_stack: bool) {
        let (stack, returns_to) = (entry.stack(), entry.top_of_stack());
        let tail_calls = self.open.last().filter(|outer| outer.stack == stack).map_or(0, |outer| outer.tail_calls + 1);
        self.active[call.site as usize] += 1;
        self.new_stacks += u32::from(is_on_new_stack);
        self.open.push(Frame { call, stack, returns_to, landing: 0, is_region, is_on_new_stack, tail_calls });
    }

    #[inline(always)]
    fn end(&mut self, context: &mut Context<N>, at: usize, ending: Ending, sink: &mut impl Sink<N>) {
        let Frame { mut call, stack, returns_to, is_region, is_on_new_stack, .. } = self.open.remove(at);
        self.active[call.site as usize] -= 1;
        self.new_stacks -= u32::from(is_on_new_stack);
        (call.inclusive, call.finish) = (self.total.since(&call.inclusive), self.read_until());
        if ending == Ending::UnseenUnwind {
            (call.inclusive, call.exclusive) = (Spent::UNKNOWN, Spent::UNKNOWN);
        }
        if matches!(ending, Ending::Unwind | Ending::UnseenUnwind) && !is_region {
            context.switches.note_left((self.ids.0, stack, returns_to), call.site);
        }
        sink.end(call, ending, self.ids);
    }

    /// Ends the innermost calls whose stack pointers at entry were below `limit`.
    #[inline(always)]
    fn end_below(
        &mut self,
        context: &mut Context<N>,
        limit: u64,
        mut ending: impl FnMut(&mut Frame<N>) -> Ending,
        sink: &mut impl Sink<N>,
    ) {
        while let Some(frame) = self.open.last_mut().filter(|frame| frame.stack < limit) {
            let (is_last, ending) = (frame.is_on_new_stack, ending(frame));
            self.end(context, self.open.len() - 1, ending, sink);
            if is_last {
                return;
            }
        }
    }

    /// Ends what the entry of a call shows to have ended, and says whether that call is on a stack of its own.
    #[inline(always)]
    fn make_way(
        &mut self,
        context: &mut Context<N>,
        entry: Record,
        was_signalled: bool,
        sink: &mut impl Sink<N>,
    ) -> bool {
        let stack = entry.stack();
        let is_on_new_stack = was_signalled && self.open.last().is_some_and(|frame| frame.stack < stack);
        if !is_on_new_stack {
            let ending = |frame: &mut Frame<N>| if frame.is_region { Ending::Return } else { Ending::UnseenUnwind };
            self.end_below(context, stack, ending, sink);
        }
        // A tail call has its caller's stack pointer and return address.
        while let Some(frame) = self.open.last().filter(|frame| frame.stack == stack) {
            let ending = match frame.tail_calls {
                _ if !frame.is_region && frame.returns_to != entry.top_of_stack() => Ending::UnseenUnwind,
                MAX_TAIL_CALLS.. => Ending::Jump,
                _ => break,
            };
            self.end(context, self.open.len() - 1, ending, sink);
        }
        is_on_new_stack
    }

    #[inline(always)]
    fn leave(&mut self, context: &mut Context<N>, record: Record, ending: Ending, sink: &mut impl Sink<N>) {
        let (stack, first_value, mut was_open) = (record.stack(), context.first_value, false);
        // A handler on another stack may have left by `siglongjmp`.
        if self.new_stacks > 0
            && let Some(own) = self.open.iter().rposition(|frame| frame.stack == stack && !frame.is_region)
        {
            (own + 1..self.open.len()).rev().for_each(|at| self.end(context, at, Ending::UnseenUnwind, sink));
        }
        let ending_of = |frame: &mut Frame<N>| {
            if frame.stack == stack {
                was_open = true;
                record.add_result(first_value, &mut frame.call);
            }
            if frame.stack == stack || frame.is_region { ending } else { Ending::UnseenUnwind }
        };
        self.end_below(context, stack.saturating_add(1), ending_of, sink);
        if !was_open {
            context.switches.note_stray_return((self.ids.0, stack, record.top_of_stack()));
        }
    }

    fn land(&mut self, context: &mut Context<N>, stack: u64, sink: &mut impl Sink<N>) {
        // A handler on another stack may lie above the place that it jumps to, but `setjmp` has returned there before.
        if self.new_stacks > 0
            && let Some(catcher) = self.open.iter().rposition(|frame| frame.landing == stack)
        {
            while self.open[catcher + 1..].iter().any(|frame| frame.is_on_new_stack) {
                self.end(context, self.open.len() - 1, Ending::Unwind, sink);
            }
        }
        self.end_below(context, stack, |_| Ending::Unwind, sink);
        self.open.last_mut().into_iter().for_each(|frame| frame.landing = stack);
    }

    /// The open pass through a region, if no call has started since.
    fn open_region(&self, site: u32) -> Option<usize> {
        let regions = self.open.iter().rev().take_while(|frame| frame.is_region);
        regions.zip((0..self.open.len()).rev()).find(|(frame, _)| frame.call.site == site).map(|(_, at)| at)
    }

    /// Accounts for the time up to a record that is one of the routine's own, or follows one.
    #[cold]
    fn pause(&mut self, context: &mut Context<N>, record: Record) {
        let (number, readings) = (record.number(), record.readings(context.channels));
        let (held, signals) =
            if number == PAUSE { (record.stack(), record.top_of_stack()) } else { (self.held, self.signals) };
        let held = held.wrapping_sub(std::mem::replace(&mut self.held, held));
        let signals = signals.wrapping_sub(std::mem::replace(&mut self.signals, signals));
        self.was_signalled |= signals != 0;
        if std::mem::replace(&mut self.is_paused, number >= PAUSE) {
            self.clock.pass(number, readings);
            context.probe_cost = self.clock.probe_cost;
            return;
        }
        let (mut spent, spawns) = (self.clock.advance(readings), held / ONE_SPAWN);
        spent[0] -= (held % ONE_SPAWN) as f64;
        let stops = f64::from(signals) + spawns as f64;
        spent.iter_mut().zip(context.stop_cost).for_each(|(spent, cost)| *spent -= stops * cost);
        self.charge_innermost(context, spent);
        if let Some(Frame { call, .. }) = self.open.last_mut() {
            let probe = (self.clock.probe_cost[0] * context.nanoseconds_per_tick).max(1.0);
            let stops = (delay_of_stops(signals, spawns) / probe) as u64;
            call.exclusive.stops += stops;
            self.total.stops += stops;
        }
    }

    pub fn take<'a>(
        &mut self,
        context: &mut Context<N>,
        records: impl Iterator<Item = &'a [AtomicU64]>,
        sink: &mut impl Sink<N>,
    ) {
        let mut records = records.map(Record).peekable();
        while let Some(record) = records.next() {
            let (number, stack) = (record.number(), record.stack());
            if number >= PAUSE || self.is_paused {
                self.pause(context, record);
                if self.is_paused {
                    continue;
                }
            } else {
                let spent = self.clock.advance(record.readings(context.channels));
                self.charge_innermost(context, spent);
            }
            // Most calls make no others, and need not be kept at all.
            if let Probe::Enter(site) = Probe::from_number(number)
                && (site as usize) < self.active.len()
                && !self.was_signalled
                && self.open.last().is_none_or(|outer| outer.stack > stack)
                && let Some(exit) =
                    records.next_if(|next| next.number() == Probe::Return.number() && next.stack() == stack)
            {
                let mut call = self.new_call(context, site, Some(record), sink);
                let spent = self.clock.advance(exit.readings(context.channels));
                let spent = context.settle(site, spent, &self.clock.probe_cost);
                self.total.add(&spent);
                (call.inclusive, call.exclusive, call.finish) = (spent, spent, self.read_until());
                exit.add_result(context.first_value, &mut call);
                sink.end(call, Ending::Return, self.ids);
            } else {
                self.apply(context, record, sink);
            }
        }
    }

    #[inline(always)]
    fn apply(&mut self, context: &mut Context<N>, record: Record, sink: &mut impl Sink<N>) {
        const RETURN_ADDRESS_BYTES: u64 = 8;
        let (stack, was_signalled) = (record.stack(), std::mem::take(&mut self.was_signalled));
        match Probe::from_number(record.number()) {
            // The program can write to the ring, so nothing in it is trusted.
            Probe::Enter(site) | Probe::Begin(site) | Probe::Pass(site) if site as usize >= self.active.len() => {}
            Probe::Enter(site) => {
                let is_on_new_stack = self.make_way(context, record, was_signalled, sink);
                let call = self.new_call(context, site, Some(record), sink);
                self.push(call, record, false, is_on_new_stack);
            }
            Probe::Return => self.leave(context, record, Ending::Return, sink),
            Probe::Leave | Probe::LeaveForCopy if context.rejoins.contains(&record.top_of_stack()) => {}
            Probe::Leave | Probe::LeaveForCopy => self.leave(context, record, Ending::Jump, sink),
            Probe::Rejoin => {
                let first_value = context.first_value;
                let ending = |frame: &mut Frame<N>| {
                    let returns_here = frame.stack + RETURN_ADDRESS_BYTES == stack;
                    if returns_here {
                        record.add_result(first_value, &mut frame.call);
                    }
                    if returns_here || frame.is_region { Ending::Return } else { Ending::UnseenUnwind }
                };
                self.end_below(context, stack, ending, sink);
            }
            Probe::Land => self.land(context, stack, sink),
            // A loop's back edge may come by the label again.
            Probe::Begin(site) if self.open_region(site).is_some_and(|at| self.open[at].stack == stack) => {}
            Probe::Begin(site) => {
                let pass = self.new_call(context, site, None, sink);
                self.push(pass, record, true, false);
            }
            Probe::End(site) => {
                self.open_region(site).into_iter().for_each(|at| self.end(context, at, Ending::Return, sink))
            }
            Probe::Pass(site) => {
                let pass = self.new_call(context, site, None, sink);
                sink.end(
                    Call { inclusive: Spent::UNKNOWN, exclusive: Spent::UNKNOWN, ..pass },
                    Ending::Return,
                    self.ids,
                );
            }
        }
    }

    pub fn finish(mut self, context: &mut Context<N>, last: &LastReadings, sink: &mut impl Sink<N>) {
        let spent = self.clock.advance(|channel| last.channels.get(channel).copied());
        if !self.is_paused {
            self.charge_innermost(context, spent);
        }
        let ending = if last.runs_on { Ending::Detach } else { Ending::Exit };
        (0..self.open.len()).rev().for_each(|at| self.end(context, at, ending, sink));
    }
}
