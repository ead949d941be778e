//! The times in which the kernel lost records, so that nobody knows what any thread did.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::events::Events;
use crate::record::{Record, kind};

/// It must see the records in the order in which they were read, and well before they are followed.
#[derive(Default)]
pub struct Gaps {
    /// In order, and apart.
    list: Vec<Range<u64>>,
    /// The time of the last record of each CPU.
    last_times: FxHashMap<u32, u64>,
    /// The earliest time in the last pass over the buffers and in this one, for records that do not say their CPU.
    round_starts: [Option<u64>; 2],
}

impl Gaps {
    /// `time` is 0 for a record that has none.
    pub fn note(&mut self, events: &Events, record: Record, time: u64) {
        if record.kind == kind::FINISHED_ROUND && self.round_starts[1].is_some() {
            self.round_starts = [self.round_starts[1], None];
        } else if time > 0 {
            let last = match events.cpu_of(record) {
                Some(cpu) => self.last_times.insert(cpu, time),
                None => self.round_starts[0],
            };
            self.round_starts[1] = Some(self.round_starts[1].map_or(time, |start| start.min(time)));
            if record.kind == kind::LOST {
                self.add(last.unwrap_or(0).min(time)..time);
            }
        }
    }

    fn add(&mut self, gap: Range<u64>) {
        let touched = self.positions_in(&gap);
        let whole =
            self.list[touched.clone()].iter().fold(gap, |all, one| all.start.min(one.start)..all.end.max(one.end));
        self.list.splice(touched, [whole]);
    }

    fn positions_in(&self, span: &Range<u64>) -> Range<usize> {
        let first = self.list.partition_point(|gap| gap.end <= span.start);
        first..self.list.partition_point(|gap| gap.start < span.end).max(first)
    }

    /// The part of a span from its first gap to its last.
    pub fn within(&self, span: &Range<u64>) -> Option<Range<u64>> {
        let gaps = &self.list[self.positions_in(span)];
        Some(gaps.first()?.start.max(span.start)..gaps.last()?.end.min(span.end))
    }
}
