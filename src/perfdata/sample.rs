//! Sample records: the fixed fields at once, and the variable ones when they are asked for.

use rustc_hash::FxHashMap;

use crate::attr::{Attr, branch, field, read};
use crate::cursor::{Cursor, Words};
use crate::events::{Event, Events};
use crate::frames::{RecordedFrames, is_address};
use crate::record::{HEADER_SIZE, Mode, Record, kind};
use crate::unwind::Unwinder;
use crate::wall_clock::ThreadState;

/// Marks registers as those of a 64-bit program.
pub(crate) const ABI_64: u64 = 2;
/// `perf record --off-cpu` gives times from this on to the totals that it writes at the end, so that they sort last.
pub(crate) const SUMMARY_TIME: u64 = u64::MAX << 32;

#[derive(Clone, Copy)]
pub struct Sample<'a> {
    /// An index into the recording's events.
    pub event: usize,
    pub mode: Mode,
    pub ip: Option<u64>,
    /// The process, then the thread.
    pub task: Option<(i32, i32)>,
    pub time: Option<u64>,
    /// Where the sample lies on the [`crate::Timeline`].
    pub moment: u64,
    pub data_address: Option<u64>,
    pub cpu: Option<u32>,
    pub period: Option<u64>,
    /// Only for a row of a [`crate::WallClock`].
    pub state: Option<ThreadState>,
    /// Its tail is a call chain alone, whatever the layout says.
    has_only_chain: bool,
    /// The event that wrote the record, which for a group's member is the leader.
    layout: &'a Attr,
    tail: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    pub from: u64,
    pub to: u64,
    pub mispredicted: Option<bool>,
    pub cycles: Option<u16>,
}

/// The fields of a sample whose size varies, and those after them.
#[derive(Clone, Copy, Default)]
pub struct Details<'a> {
    call_chain: Option<Words<'a>>,
    branches: Option<Words<'a>>,
    branches_are_calls: bool,
    pub(crate) register_mask: u64,
    /// Empty unless they are those of a 64-bit program.
    pub(crate) registers: Words<'a>,
    pub(crate) user_stack: Option<&'a [u8]>,
    pub weight: Option<u64>,
    /// What a tracepoint recorded.
    pub payload: Option<&'a [u8]>,
}

/// A counter's id, and the thread where each has a count of its own.
pub(crate) type CounterKey = (u64, i32);

/// Turns sample records into samples. It remembers counters, because a sample that reads them holds running totals.
#[derive(Default)]
pub struct SampleDecoder {
    pub(crate) totals: FxHashMap<CounterKey, u64>,
    /// Records that fit none of the events.
    pub undecodable: u64,
}

impl SampleDecoder {
    /// Gives one sample, or one for each counter that moved. `position` replaces the time where records lack one.
    #[inline(always)]
    pub fn decode<'a>(
        &mut self,
        events: &'a Events,
        record: Record<'a>,
        position: Option<u64>,
        mut visit: impl FnMut(&Sample<'a>),
    ) {
        // A sample that is moved on its way to `visit` costs a stall of the CPU's store buffer.
        if events.are_plain()
            && let Some(ref mut sample) = Sample::parse_fixed_fields(events, record)
        {
            sample.moment = position.unwrap_or(sample.moment);
            return visit(sample);
        }
        self.decode_any(events, record, position, &mut visit);
    }

    #[inline(never)]
    fn decode_any<'a>(
        &mut self,
        events: &'a Events,
        record: Record<'a>,
        position: Option<u64>,
        visit: &mut dyn FnMut(&Sample<'a>),
    ) {
        let Some((mut sample, counters)) = Sample::parse(events, record) else {
            self.undecodable += 1;
            return;
        };
        sample.moment = position.unwrap_or(sample.moment);
        let Some(counters) = counters else { return visit(&sample) };
        for (key, total) in counters.readings(&sample) {
            let period = total.saturating_sub(self.totals.insert(key, total).unwrap_or(0));
            if let Some(event) = events.with_id(key.0).filter(|_| period > 0) {
                visit(&Sample { event, period: Some(period), ..sample });
            }
        }
    }
}

/// Replaces addresses of code in the samples among `records`: their own, and any word of their chains, registers and stacks.
pub fn translate_addresses(events: &Events, mut records: &mut [u8], translate: impl Fn(u64) -> Option<u64>) {
    while let Some(record) = Record::first(records) {
        let size = record.size();
        let sample = if record.kind == kind::SAMPLE { Sample::of_record(events, record) } else { None };
        let parts = sample.map_or([0..0, 0..0], |Sample { layout, ip, tail, .. }| {
            let before_ip = HEADER_SIZE + 8 * usize::from(layout.has(field::IDENTIFIER));
            [before_ip..before_ip + 8 * usize::from(ip.is_some()), size - tail.len()..size]
        });
        for part in parts {
            for word in records[part].as_chunks_mut().0 {
                *word = translate(u64::from_le_bytes(*word)).map_or(*word, u64::to_le_bytes);
            }
        }
        records = &mut records[size..];
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Counters<'a> {
    words: Words<'a>,
    stride: usize,
    id_word: usize,
}

impl<'a> Counters<'a> {
    fn parse(cursor: &mut Cursor<'a>, format: u64) -> Option<Self> {
        let times = (format & read::TIMES).count_ones() as usize;
        let width = 1 + (format & (read::ID | read::LOST)).count_ones() as usize;
        if format & read::GROUP == 0 {
            let stride = width + times;
            return Some(Self { words: cursor.words(stride as u64)?, stride, id_word: 1 + times });
        }
        let count = cursor.u64()?;
        cursor.words(times as u64)?;
        Some(Self { words: cursor.words(count.checked_mul(width as u64)?)?, stride: width, id_word: 1 })
    }

    pub(crate) fn readings(self, sample: &Sample) -> impl Iterator<Item = (CounterKey, u64)> + use<'a> {
        let thread = sample.task.filter(|_| sample.layout.inherits()).map_or(0, |(_, tid)| tid);
        let entries = self.words.0.chunks_exact(self.stride).map(Words);
        entries.filter_map(move |entry| Some(((entry.get(self.id_word)?, thread), entry.get(0)?)))
    }
}

impl<'a> Sample<'a> {
    pub(crate) fn parse(events: &'a Events, record: Record<'a>) -> Option<(Self, Option<Counters<'a>>)> {
        let (mut sample, mut counters) = (Self::parse_fixed_fields(events, record)?, None);
        if sample.layout.has(field::READ) {
            let (mut cursor, format) = (Cursor(sample.tail), sample.layout.read_format);
            // Without ids there is no telling whose counts they are.
            counters = Some(Counters::parse(&mut cursor, format)?).filter(|_| format & read::ID != 0);
            sample.tail = cursor.0;
        }
        Some((if events.list()[sample.event].is_off_cpu_time() { sample.as_off_cpu_time()? } else { sample }, counters))
    }

    #[inline(always)]
    fn parse_fixed_fields(events: &'a Events, record: Record<'a>) -> Option<Self> {
        let event = events.of_sample(record.body)?;
        let Event { attr: layout, positions, .. } = &events.list()[event];
        let mut cursor = Cursor(record.body);
        let words = cursor.words(positions.end as u64)?;
        let (ip, time) = (words.get(positions.ip), words.get(positions.time));
        let task = words.get(positions.task).map(|both| (both as i32, (both >> 32) as i32));
        let data_address = words.get(positions.data_address).filter(|&address| address != 0);
        let cpu = words.get(positions.cpu).map(|cpu| cpu as u32).filter(|&cpu| cpu != u32::MAX);
        let period = words.get(positions.period).or_else(|| layout.fixed_period());
        let (mode, moment, tail) = (record.mode(), time.unwrap_or(0), cursor.0);
        let (state, has_only_chain) = (None, false);
        Some(Self {
            event,
            mode,
            ip,
            task,
            time,
            moment,
            data_address,
            cpu,
            period,
            state,
            has_only_chain,
            layout,
            tail,
        })
    }

    /// Since perf 6.16 the thread, the period and the stack are in the payload, and the usual fields are of no use.
    #[cold]
    fn as_off_cpu_time(mut self) -> Option<Self> {
        if self.moment >= SUMMARY_TIME {
            (self.time, self.cpu) = (None, None);
        }
        if self.layout.has(field::RAW) {
            let mut payload = Cursor(self.details().payload?);
            (self.task, self.period) = (Some((payload.i32()?, payload.i32()?)), Some(payload.u64()?));
            (self.mode, self.tail, self.has_only_chain) = (Mode::User, payload.0, true);
            self.ip = self.details().call_chain?.iter().find(|address| is_address(*address));
        }
        Some(self)
    }

    /// A sample of a thread at a moment, with no address and no stack.
    pub(crate) fn of_thread(events: &'a Events, task: (i32, i32), moment: u64) -> Option<Self> {
        Some(Self {
            event: 0,
            mode: Mode::Other,
            ip: None,
            task: Some(task),
            time: None,
            moment,
            data_address: None,
            cpu: None,
            period: None,
            state: None,
            has_only_chain: false,
            layout: &events.list().first()?.attr,
            tail: &[],
        })
    }

    /// The first sample of a record.
    pub fn of_record(events: &'a Events, record: Record<'a>) -> Option<Self> {
        Some(Self::parse(events, record)?.0)
    }

    /// Where its thread was in user space, if the sample says. `machine` is as `uname -m` names it.
    pub fn user_address(&self, machine: &str) -> Option<u64> {
        if self.mode == Mode::User {
            return self.ip;
        }
        let details = self.details();
        let first = details.recorded_frames(self.mode).find(|frame| frame.mode == Mode::User);
        first.or_else(|| Some(Unwinder::new(Some(machine), &details)?.frame())).map(|frame| frame.address)
    }

    /// Where a field is damaged, it and those after it are absent.
    #[inline(always)]
    pub fn details(&self) -> Details<'a> {
        let mut details = Details::default();
        let mut cursor = Cursor(self.tail);
        if self.has_only_chain {
            details.call_chain = cursor.u64().and_then(|count| cursor.words(count));
        } else {
            details.fill(cursor, self.layout);
        }
        details
    }
}

impl<'a> Details<'a> {
    #[inline(always)]
    fn fill(&mut self, mut cursor: Cursor<'a>, layout: &Attr) -> Option<()> {
        if let Some(count) = cursor.u64_if(layout.has(field::CALLCHAIN))? {
            self.call_chain = Some(cursor.words(count)?);
        }
        let later = field::RAW | field::BRANCH_STACK | field::REGS_USER | field::STACK_USER;
        if !layout.has(later | field::WEIGHT | field::WEIGHT_STRUCT) {
            return Some(());
        }
        if layout.has(field::RAW) {
            let size = cursor.u32()?;
            self.payload = Some(cursor.bytes(size.into())?);
        }
        if let Some(count) = cursor.u64_if(layout.has(field::BRANCH_STACK))? {
            cursor.u64_if(layout.branch_format & branch::HW_INDEX != 0)?;
            self.branches = Some(cursor.words(count.checked_mul(3)?)?);
            self.branches_are_calls = layout.branch_format & branch::CALL_STACK != 0;
            if layout.branch_format & branch::COUNTERS != 0 {
                cursor.words(count)?;
            }
        }
        if let Some(abi) = cursor.u64_if(layout.has(field::REGS_USER))?.filter(|&abi| abi != 0) {
            let registers = cursor.words(layout.user_registers.count_ones().into())?;
            if abi == ABI_64 {
                (self.register_mask, self.registers) = (layout.user_registers, registers);
            }
        }
        if let Some(size) = cursor.u64_if(layout.has(field::STACK_USER))?.filter(|&size| size != 0) {
            let copy = cursor.bytes(size)?;
            self.user_stack = Some(Cursor(copy).bytes(cursor.u64()?)?);
        }
        let weight = cursor.u64_if(layout.has(field::WEIGHT | field::WEIGHT_STRUCT))?;
        // The struct's upper half holds other latencies.
        self.weight = weight.map(|weight| if layout.has(field::WEIGHT) { weight } else { weight & 0xffff_ffff });
        Some(())
    }

    /// Whether the sample was meant to have callers, by any method.
    pub fn has_callers(&self) -> bool {
        self.call_chain.is_some() || self.branches_are_calls || self.user_stack.is_some()
    }

    /// Whether the kernel found the user frames by following frame pointers, and not the CPU by recording calls.
    pub fn follows_frame_pointers(&self) -> bool {
        !self.branches_are_calls
    }

    /// Newest first.
    pub fn branches(&self) -> Option<impl Iterator<Item = Branch> + use<'a>> {
        Some(self.branches?.0.as_chunks().0.iter().map(|entry: &[[u8; 8]; 3]| {
            let [from, to, flags] = entry.map(u64::from_le_bytes);
            // A CPU that reports neither outcome, or no cycles, does not measure them.
            let mispredicted = (flags & 0b11 != 0).then_some(flags & 1 != 0);
            Branch { from, to, mispredicted, cycles: Some((flags >> 4) as u16).filter(|&cycles| cycles != 0) }
        }))
    }

    /// The frames that the kernel or the CPU recorded, leaf first. A copied stack needs an [`crate::Unwinder`] too.
    #[inline]
    pub fn recorded_frames(&self, mode: Mode) -> RecordedFrames<'a> {
        let calls = self.branches_are_calls.then(|| self.branches.unwrap_or_default());
        RecordedFrames::new(mode, self.call_chain.unwrap_or_default(), calls)
    }
}
