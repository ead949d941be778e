//! A recording's events, and which of them a record belongs to.

use rustc_hash::FxHashMap;

use crate::attr::{Attr, field, software};
use crate::cursor::Words;
use crate::record::{Record, kind};
use crate::tracepoints::TraceField;

#[derive(Clone, Debug)]
pub struct Event {
    pub name: String,
    pub attr: Attr,
    /// A tracepoint's, where its format is known.
    pub fields: Vec<TraceField>,
    pub(crate) positions: Positions,
}

/// Which word of a sample holds each field of a fixed size. That of an absent field lies past the end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Positions {
    pub ip: usize,
    pub task: usize,
    pub time: usize,
    pub data_address: usize,
    pub cpu: usize,
    pub period: usize,
    /// How many words there are before the fields whose size varies.
    pub end: usize,
}

impl Positions {
    fn of(attr: &Attr) -> Self {
        use field::*;
        let mut end = 0;
        let [_, ip, task, time, data_address, _, _, cpu, period] =
            [IDENTIFIER, IP, TID, TIME, ADDR, ID, STREAM_ID, CPU, PERIOD].map(|field| {
                end += usize::from(attr.has(field));
                if attr.has(field) { end - 1 } else { usize::MAX }
            });
        Self { ip, task, time, data_address, cpu, period, end }
    }
}

impl Event {
    /// The event of `perf record --off-cpu`.
    #[inline]
    pub(crate) fn is_off_cpu_time(&self) -> bool {
        self.attr.is_software(software::BPF_OUTPUT) && self.name == "offcpu-time"
    }
}

#[derive(Clone, Default)]
pub struct Events {
    list: Vec<Event>,
    by_id: FxHashMap<u64, usize>,
    /// Which word of a sample is the id. The format makes it the same for all events.
    id_word: Option<usize>,
    has_unusual_samples: bool,
}

impl Events {
    /// `ids` are the kernel's ids of the event on each CPU and thread.
    pub fn add(&mut self, attr: Attr, name: Option<String>, ids: impl IntoIterator<Item = u64>) {
        if self.list.is_empty() {
            self.id_word = if attr.has(field::IDENTIFIER) {
                Some(0)
            } else {
                attr.has(field::ID).then(|| attr.count(field::IP | field::TID | field::TIME | field::ADDR))
            };
        }
        self.has_unusual_samples |= attr.has(field::READ) || attr.is_software(software::BPF_OUTPUT);
        self.by_id.extend(ids.into_iter().map(|id| (id, self.list.len())));
        let (name, positions) = (name.unwrap_or_else(|| attr.default_name()), Positions::of(&attr));
        self.list.push(Event { name, attr, fields: Vec::new(), positions });
    }

    #[inline]
    pub fn list(&self) -> &[Event] {
        &self.list
    }

    /// Whether each record is one sample, whose fields are where the kernel puts them.
    #[inline]
    pub(crate) fn are_plain(&self) -> bool {
        !self.has_unusual_samples
    }

    pub(crate) fn rename(&mut self, index: usize, name: String) {
        if let Some(event) = self.list.get_mut(index).filter(|_| !name.is_empty()) {
            event.name = name;
        }
    }

    /// `fields_of` is given the id of each event that is a tracepoint.
    pub fn describe_tracepoints(&mut self, fields_of: impl Fn(u64) -> Vec<TraceField>) {
        for event in self.list.iter_mut().filter(|event| event.attr.is_tracepoint()) {
            event.fields = fields_of(event.attr.config);
        }
    }

    #[inline]
    pub(crate) fn with_id(&self, id: u64) -> Option<usize> {
        // Records that perf makes up have id 0.
        self.by_id.get(&id).copied().or((self.list.len() == 1 || id == 0 && !self.list.is_empty()).then_some(0))
    }

    /// How often the event was opened.
    pub(crate) fn id_count(&self, event: usize) -> usize {
        self.by_id.values().filter(|own| **own == event).count()
    }

    #[inline]
    pub(crate) fn of_sample(&self, body: &[u8]) -> Option<usize> {
        match (self.list.len(), self.id_word) {
            (0, _) => None,
            (1, _) | (_, None) => Some(0),
            (_, Some(word)) => self.with_id(Words::new(body).get(word)?),
        }
    }

    /// The event of a record that is not a sample; the first, where the record does not say.
    pub(crate) fn of_trailer(&self, body: &[u8]) -> Option<usize> {
        let first = &self.list.first()?.attr;
        if !first.has_trailer() || self.id_word.is_none() {
            return Some(0);
        }
        let number = if first.has(field::IDENTIFIER) { 1 } else { 1 + first.count(field::STREAM_ID | field::CPU) };
        Some(Words::new(body).nth_from_end(number).and_then(|id| self.with_id(id)).unwrap_or(0))
    }

    /// Whether every record has a time. If not, the order in the file has to stand for it.
    pub(crate) fn are_timed(&self) -> bool {
        self.list.iter().all(|event| event.attr.has(field::TIME) && event.attr.has_trailer())
    }

    /// When the kernel wrote a record. Those that describe the state at the start have time 0.
    pub fn time_of(&self, record: Record) -> Option<u64> {
        let words = Words::new(record.body);
        if record.kind == kind::SAMPLE {
            return words.get(self.list[self.of_sample(record.body)?].positions.time);
        }
        let attr = &self.list[self.of_trailer(record.body)?].attr;
        let later = attr.count(field::ID | field::STREAM_ID | field::CPU | field::IDENTIFIER);
        words.nth_from_end(1 + later).filter(|_| attr.has(field::TIME) && attr.has_trailer())
    }

    /// The process and thread that were running when the kernel wrote a record that is not a sample.
    pub(crate) fn task_of(&self, record: Record) -> Option<(i32, i32)> {
        let attr = &self.list[self.of_trailer(record.body)?].attr;
        let later = attr.count(field::TIME | field::ID | field::STREAM_ID | field::CPU | field::IDENTIFIER);
        let both =
            Words::new(record.body).nth_from_end(1 + later).filter(|_| attr.has(field::TID) && attr.has_trailer())?;
        Some((both as i32, (both >> 32) as i32))
    }

    /// The CPU on which the kernel wrote a record.
    pub(crate) fn cpu_of(&self, record: Record) -> Option<u32> {
        let words = Words::new(record.body);
        let word = if record.kind == kind::SAMPLE {
            words.get(self.list[self.of_sample(record.body)?].positions.cpu)
        } else {
            let attr = &self.list[self.of_trailer(record.body)?].attr;
            words.nth_from_end(1 + attr.count(field::IDENTIFIER)).filter(|_| attr.has(field::CPU) && attr.has_trailer())
        };
        word.map(|cpu| cpu as u32).filter(|cpu| *cpu != u32::MAX)
    }
}
