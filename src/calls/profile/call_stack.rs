//! Turns one thread's records into calls. Entries and exits are paired by their stack pointers.

use std::sync::atomic::{AtomicU64, Ordering};

use perfql_binary::patch::Probe;
use rustc_hash::FxHashSet;

use super::recorder::{HEADER_WORDS, STALL};
use crate::ring::MISSING;

/// Tail calls nest this deep. Past that each ends its caller, or a threaded interpreter would fill the memory.
const MAX_TAIL_CALLS: u16 = 64;
/// How much, in probes, a reading that came out too low may be made up for by the next ones.
const MAX_DEBT: f64 = 2.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Return,
    /// By an exception or a `longjmp`.
    Unwind,
    /// By a tail call whose return could not be seen.
    Jump,
    /// Its thread or process ended first.
    Exit,
}

/// `N` is at least the number of channels.
#[derive(Clone, Copy)]
pub struct Call<const N: usize> {
    pub site: u32,
    pub id: i64,
    /// 0 for none.
    pub parent: i64,
    pub depth: u32,
    /// The time-stamp counter at its entry.
    pub start: u64,
    /// While the call is open: the thread's totals at its entry.
    pub inclusive: [f64; N],
    pub exclusive: [f64; N],
    pub is_recursive: bool,
    stack: u64,
    is_region: bool,
    /// It is a signal handler on a stack of its own, so the calls below it cannot be compared with it.
    is_on_new_stack: bool,
    tail_calls: u16,
}

pub trait Sink<const N: usize> {
    fn call(&mut self, call: &Call<N>, ending: Ending, thread: (i32, i32));
}

/// What all threads share.
pub struct Context<const N: usize> {
    pub probe_cost: [f64; N],
    pub rejoins: FxHashSet<u32>,
    pub sites: usize,
    pub last_id: i64,
}

/// A thread's readings, less what the probes and the stalls cost.
#[derive(Clone, Copy)]
struct Clock<const N: usize> {
    readings: [u64; N],
    totals: [f64; N],
    /// Never positive: what is to be taken out of the next interval.
    owed: [f64; N],
    probe_cost: [f64; N],
}

impl<const N: usize> Clock<N> {
    /// What the program has spent since the last readings.
    #[inline(always)]
    fn advance(&mut self, reading: impl Fn(usize) -> Option<u64>) -> [f64; N] {
        let mut spent = [0.0; N];
        for (channel, spent) in spent.iter_mut().enumerate() {
            let (Some(now), cost) = (reading(channel), self.probe_cost[channel]) else { break };
            let before = std::mem::replace(&mut self.readings[channel], now);
            let net = now.wrapping_sub(before) as i64 as f64 - cost + self.owed[channel];
            let positive = if net > 0.0 { net } else { 0.0 };
            self.owed[channel] = if net - positive > -MAX_DEBT * cost { net - positive } else { -MAX_DEBT * cost };
            *spent = if channel > 0 && (now == MISSING || before == MISSING) { f64::NAN } else { positive };
            self.totals[channel] += *spent;
        }
        spent
    }
}

#[derive(Clone, Copy)]
struct Record<'a>(&'a [AtomicU64]);

impl Record<'_> {
    fn number(self) -> u32 {
        self.0[0].load(Ordering::Relaxed) as u32
    }

    fn top_of_stack(self) -> u32 {
        (self.0[0].load(Ordering::Relaxed) >> 32) as u32
    }

    fn stack(self) -> u64 {
        self.0[1].load(Ordering::Relaxed)
    }

    fn reading(self, channel: usize) -> Option<u64> {
        self.0.get(HEADER_WORDS + channel).map(|word| word.load(Ordering::Relaxed))
    }
}

pub struct Thread<const N: usize> {
    ids: (i32, i32),
    open: Vec<Call<N>>,
    /// How many calls of each site are open.
    active: Vec<u32>,
    clock: Clock<N>,
    was_signalled: bool,
    new_stacks: u32,
}

impl<const N: usize> Thread<N> {
    pub fn new(context: &Context<N>, process: i32, task: i32, start: u64) -> Self {
        let mut clock = Clock { readings: [0; N], totals: [0.0; N], owed: [0.0; N], probe_cost: context.probe_cost };
        clock.readings[0] = start;
        Self {
            ids: (process, task),
            open: Vec::new(),
            active: vec![0; context.sites],
            clock,
            was_signalled: false,
            new_stacks: 0,
        }
    }

    #[inline(always)]
    fn charge_innermost(&mut self, spent: [f64; N]) {
        if let Some(call) = self.open.last_mut() {
            call.exclusive.iter_mut().zip(spent).for_each(|(own, spent)| *own += spent);
        }
    }

    #[inline(always)]
    fn new_call(&self, context: &mut Context<N>, clock: &Clock<N>, site: u32, stack: u64) -> Call<N> {
        context.last_id += 1;
        let outer = self.open.last();
        Call {
            site,
            id: context.last_id,
            parent: outer.map_or(0, |outer| outer.id),
            depth: outer.map_or(0, |outer| outer.depth + 1),
            start: clock.readings[0],
            inclusive: clock.totals,
            exclusive: [0.0; N],
            is_recursive: self.active[site as usize] > 0,
            stack,
            is_region: false,
            is_on_new_stack: false,
            tail_calls: outer.filter(|outer| outer.stack == stack).map_or(0, |outer| outer.tail_calls + 1),
        }
    }

    #[inline(always)]
    fn begin(&mut self, context: &mut Context<N>, site: u32, stack: u64) -> &mut Call<N> {
        self.open.push(self.new_call(context, &self.clock, site, stack));
        self.active[site as usize] += 1;
        let innermost = self.open.len() - 1;
        &mut self.open[innermost]
    }

    #[inline(always)]
    fn end(&mut self, at: usize, ending: Ending, sink: &mut impl Sink<N>) {
        let call = &mut self.open[at];
        self.active[call.site as usize] -= 1;
        self.new_stacks -= u32::from(call.is_on_new_stack);
        call.inclusive.iter_mut().zip(self.clock.totals).for_each(|(entry, total)| *entry = total - *entry);
        sink.call(call, ending, self.ids);
        if at + 1 < self.open.len() {
            self.open[at..].rotate_left(1);
        }
        self.open.pop();
    }

    /// Ends the innermost calls whose stack pointers at entry were below `limit`.
    #[inline(always)]
    fn end_below(&mut self, limit: u64, ending: impl Fn(&Call<N>) -> Ending, sink: &mut impl Sink<N>) {
        while let Some(call) = self.open.last().filter(|call| call.stack < limit) {
            let is_last = call.is_on_new_stack;
            self.end(self.open.len() - 1, ending(call), sink);
            if is_last {
                return;
            }
        }
    }

    #[inline(always)]
    fn enter(&mut self, context: &mut Context<N>, site: u32, stack: u64, was_signalled: bool, sink: &mut impl Sink<N>) {
        let is_on_new_stack = was_signalled && self.open.last().is_some_and(|call| call.stack < stack);
        if !is_on_new_stack {
            self.end_below(stack, |call| if call.is_region { Ending::Return } else { Ending::Unwind }, sink);
        }
        if self.open.last().is_some_and(|call| call.stack == stack && call.tail_calls >= MAX_TAIL_CALLS) {
            self.end(self.open.len() - 1, Ending::Jump, sink);
        }
        self.new_stacks += u32::from(is_on_new_stack);
        self.begin(context, site, stack).is_on_new_stack = is_on_new_stack;
    }

    #[inline(always)]
    fn leave(&mut self, stack: u64, ending: Ending, sink: &mut impl Sink<N>) {
        // A handler on another stack may have left by `siglongjmp`.
        if self.new_stacks > 0
            && let Some(own) = self.open.iter().rposition(|call| call.stack == stack && !call.is_region)
        {
            (own + 1..self.open.len()).rev().for_each(|at| self.end(at, Ending::Unwind, sink));
        }
        self.end_below(
            stack + 1,
            |call| if call.stack == stack || call.is_region { ending } else { Ending::Unwind },
            sink,
        );
    }

    /// The open pass through a region, if no call has started since.
    fn open_region(&self, site: u32) -> Option<usize> {
        let regions = self.open.iter().rev().take_while(|call| call.is_region);
        regions.zip((0..self.open.len()).rev()).find(|(call, _)| call.site == site).map(|(_, at)| at)
    }

    pub fn take<'a>(
        &mut self,
        context: &mut Context<N>,
        records: impl Iterator<Item = &'a [AtomicU64]>,
        sink: &mut impl Sink<N>,
    ) {
        let (mut records, mut clock) = (records.map(Record).peekable(), self.clock);
        while let Some(record) = records.next() {
            let (number, stack) = (record.number(), record.stack());
            if number == STALL {
                (0..N).for_each(|channel| clock.owed[channel] -= record.reading(channel).unwrap_or(0) as f64);
                clock.owed[0] -= stack as f64;
                self.was_signalled |= stack != 0;
                continue;
            }
            self.charge_innermost(clock.advance(|channel| record.reading(channel)));
            // Most calls make no others, and need not be kept at all.
            if let Probe::Enter(site) = Probe::from_number(number)
                && (site as usize) < self.active.len()
                && !self.was_signalled
                && self.open.last().is_none_or(|outer| outer.stack > stack)
                && let Some(exit) =
                    records.next_if(|next| next.number() == Probe::Return.number() && next.stack() == stack)
            {
                let call = self.new_call(context, &clock, site, stack);
                let spent = clock.advance(|channel| exit.reading(channel));
                sink.call(&Call { inclusive: spent, exclusive: spent, ..call }, Ending::Return, self.ids);
            } else {
                self.clock = clock;
                self.apply(context, record, sink);
            }
        }
        self.clock = clock;
    }

    #[inline(always)]
    fn apply(&mut self, context: &mut Context<N>, record: Record, sink: &mut impl Sink<N>) {
        let (number, stack) = (record.number(), record.stack());
        let was_signalled = std::mem::take(&mut self.was_signalled);
        match Probe::from_number(number) {
            // The program can write to the ring, so nothing in it is trusted.
            Probe::Enter(site) | Probe::Begin(site) | Probe::Pass(site) if site as usize >= context.sites => {}
            Probe::Enter(site) => self.enter(context, site, stack, was_signalled, sink),
            Probe::Return => self.leave(stack, Ending::Return, sink),
            Probe::Leave if context.rejoins.contains(&record.top_of_stack()) => {}
            Probe::Leave => self.leave(stack, Ending::Jump, sink),
            Probe::Rejoin => self.end_below(stack, |_| Ending::Return, sink),
            Probe::Land => self.end_below(stack, |_| Ending::Unwind, sink),
            // A loop's back edge may come by the label again.
            Probe::Begin(site) if self.open_region(site).is_some_and(|at| self.open[at].stack == stack) => {}
            Probe::Begin(site) => self.begin(context, site, stack).is_region = true,
            Probe::End(site) => self.open_region(site).into_iter().for_each(|at| self.end(at, Ending::Return, sink)),
            Probe::Pass(site) => {
                let pass = self.begin(context, site, stack);
                (pass.inclusive, pass.exclusive) = ([f64::NAN; N], [f64::NAN; N]);
                self.end(self.open.len() - 1, Ending::Return, sink);
            }
        }
    }

    pub fn finish(mut self, readings: &[u64], sink: &mut impl Sink<N>) {
        let spent = self.clock.advance(|channel| readings.get(channel).copied());
        self.charge_innermost(spent);
        (0..self.open.len()).rev().for_each(|at| self.end(at, Ending::Exit, sink));
    }
}
