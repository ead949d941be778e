//! Samples that the kernel dropped, or did not take.

use rustc_hash::FxHashMap;

use crate::attr::software::{CPU_CLOCK, TASK_CLOCK};
use crate::cursor::Cursor;
use crate::events::{Event, Events};
use crate::record::{Record, kind, misc};

#[derive(Clone, Copy, Default)]
struct Tally {
    /// From the kernel's notes that a buffer was full. They name whichever event wrote to it next.
    overflowed: u64,
    /// The same loss, as the recorder read it from each event at the end.
    read_at_end: u64,
    dropped_by_hardware: u64,
    throttled: u64,
}

#[derive(Default)]
pub struct Losses(FxHashMap<usize, Tally>);

impl Losses {
    /// Ignores records that are not about loss.
    pub fn add(&mut self, events: &Events, record: Record) -> Option<()> {
        let mut cursor = Cursor(record.body);
        let (counter, count) = match record.kind {
            kind::LOST => (&mut self.of(events.with_id(cursor.u64()?)).overflowed, cursor.u64()?),
            kind::THROTTLE => (&mut self.of(events.with_id(cursor.words(2)?.get(1)?)).throttled, 1),
            kind::LOST_SAMPLES if record.misc & misc::LOST_TO_FILTER == 0 => {
                let tally = self.of(events.of_trailer(record.body));
                let from_kernel = events.time_of(record).is_some_and(|time| time != 0);
                (if from_kernel { &mut tally.dropped_by_hardware } else { &mut tally.read_at_end }, cursor.u64()?)
            }
            _ => return None,
        };
        *counter = counter.saturating_add(count);
        Some(())
    }

    fn of(&mut self, event: Option<usize>) -> &mut Tally {
        self.0.entry(event.unwrap_or(0)).or_default()
    }

    fn total(&self, count: impl Fn(&Tally) -> u64) -> u64 {
        self.0.values().map(count).fold(0, u64::saturating_add)
    }

    /// Whether all that was lost are ticks of a clock event, with no sign of a full buffer. Some kernels count a few such
    /// in most recordings of a busy or virtual machine, spread over the whole run.
    pub fn are_missed_ticks(&self, events: &Events) -> bool {
        let is_clock = |event: &Event| [CPU_CLOCK, TASK_CLOCK].iter().any(|clock| event.attr.is_software(*clock));
        let mut lossy = self.0.keys().filter(|event| self.lost(**event) > 0);
        self.total(|tally| tally.overflowed) == 0 && lossy.all(|event| events.list().get(*event).is_some_and(is_clock))
    }

    /// Of the two accounts of full buffers, takes the fuller, never both.
    fn lost_in(&self) -> fn(&Tally) -> u64 {
        if self.total(|tally| tally.read_at_end) >= self.total(|tally| tally.overflowed) {
            |tally| tally.read_at_end.saturating_add(tally.dropped_by_hardware)
        } else {
            |tally| tally.overflowed.saturating_add(tally.dropped_by_hardware)
        }
    }

    pub fn lost(&self, event: usize) -> u64 {
        self.0.get(&event).map_or(0, self.lost_in())
    }

    pub fn total_lost(&self) -> u64 {
        self.total(self.lost_in())
    }

    /// How often the kernel paused the event for sampling too fast.
    pub fn throttled(&self, event: usize) -> u64 {
        self.0.get(&event).map_or(0, |tally| tally.throttled)
    }

    pub fn total_throttled(&self) -> u64 {
        self.total(|tally| tally.throttled)
    }
}
