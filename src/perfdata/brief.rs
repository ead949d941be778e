//! The quick way through the usual samples: a few fields of each, for a group of them at a time.

use crate::attr::{Attr, field};
use crate::cursor::{Cursor, Words};
use crate::events::{Event, Events};
use crate::frames::user_callers;
use crate::record::{Mode, Record};

/// What most queries need of a sample. [`crate::Sample::of_record`] gives the rest.
#[derive(Clone, Copy)]
pub struct Brief<'a> {
    pub record: Record<'a>,
    pub event: usize,
    pub ip: u64,
    /// The process, then the thread.
    pub task: (i32, i32),
    pub time: u64,
    pub period: u64,
}

impl Events {
    /// Whether every sample has the fields of a [`Brief`], and lies on the timeline at its time.
    pub fn have_brief_samples(&self) -> bool {
        let has_period = |attr: &Attr| attr.has(field::PERIOD) || attr.fixed_period().is_some();
        let is_brief = |Event { attr, .. }: &Event| attr.has(field::IP) && attr.has(field::TID) && has_period(attr);
        self.are_plain() && self.are_timed() && self.list().iter().all(is_brief)
    }
}

impl<'a> Brief<'a> {
    /// Only for events that [`Events::have_brief_samples`].
    #[inline(always)]
    pub(crate) fn parse(events: &Events, record: Record<'a>) -> Option<Self> {
        let event = events.of_sample(record.body)?;
        let Event { attr, positions, .. } = &events.list()[event];
        let words = Words::new(record.body).0.get(..positions.end)?;
        let [ip, task, time] = words.get(positions.ip..)?.first_chunk()?.map(u64::from_le_bytes);
        let period = Words(words).get(positions.period).or_else(|| attr.fixed_period())?;
        Some(Self { record, event, ip, task: (task as i32, (task >> 32) as i32), time, period })
    }

    /// The rest of its call chain, if that starts at the sample's own address in user space.
    #[inline(always)]
    pub fn user_callers(&self, events: &Events) -> Option<Words<'a>> {
        let Event { attr, positions, .. } = &events.list()[self.event];
        let mut cursor = Cursor(self.record.body.get(size_of::<u64>() * positions.end..)?);
        let count = cursor.u64_if(self.record.mode() == Mode::User && attr.has(field::CALLCHAIN))??;
        user_callers(cursor.words(count)?, self.ip)
    }
}
