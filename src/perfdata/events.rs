//! A recording's events, and which of them a record belongs to.

use rustc_hash::FxHashMap;

use crate::attr::{Attr, field};
use crate::cursor::Words;
use crate::record::{Record, kind};

#[derive(Clone, Debug)]
pub struct Event {
    pub name: String,
    pub attr: Attr,
}

#[derive(Clone, Default)]
pub struct Events {
    list: Vec<Event>,
    by_id: FxHashMap<u64, usize>,
    /// Which word of a sample is the id. The format makes it the same for all events.
    id_word: Option<usize>,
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
        self.by_id.extend(ids.into_iter().map(|id| (id, self.list.len())));
        self.list.push(Event { name: name.unwrap_or_else(|| attr.default_name()), attr });
    }

    #[inline]
    pub fn list(&self) -> &[Event] {
        &self.list
    }

    pub(crate) fn rename(&mut self, index: usize, name: String) {
        if let Some(event) = self.list.get_mut(index).filter(|_| !name.is_empty()) {
            event.name = name;
        }
    }

    #[inline]
    pub(crate) fn with_id(&self, id: u64) -> Option<usize> {
        // Records that perf makes up have id 0.
        self.by_id.get(&id).copied().or((self.list.len() == 1 || id == 0 && !self.list.is_empty()).then_some(0))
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
            let attr = &self.list[self.of_sample(record.body)?].attr;
            return words.get(attr.count(field::IDENTIFIER | field::IP | field::TID)).filter(|_| attr.has(field::TIME));
        }
        let attr = &self.list[self.of_trailer(record.body)?].attr;
        let later = attr.count(field::ID | field::STREAM_ID | field::CPU | field::IDENTIFIER);
        words.nth_from_end(1 + later).filter(|_| attr.has(field::TIME) && attr.has_trailer())
    }
}
