//! The times in which the kernel lost records, so that nobody knows what any thread did.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::cursor::Words;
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
    /// The lost records that the kernel has told of in its buffers, and those that it counted at the end.
    told: u64,
    counted: u64,
}

impl Gaps {
    /// `time` is 0 for a record that has none.
    pub fn note(&mut self, events: &Events, record: Record, time: u64) {
        let count = |position| Words::new(record.body).get(position).unwrap_or(0);
        if record.kind == kind::FINISHED_ROUND && self.round_starts[1].is_some() {
            self.round_starts = [self.round_starts[1], None];
        } else if record.kind == kind::LOST_SAMPLES && time == 0 {
            self.counted = self.counted.saturating_add(count(0));
            // A buffer tells of a loss only with its next record, and this one had none.
            if self.counted > self.told {
                let start = self.last_times.values().copied().min().or(self.round_starts[0]);
                self.add(start.unwrap_or(0)..u64::MAX);
            }
        } else if time > 0 {
            let last = match events.cpu_of(record) {
                Some(cpu) => self.last_times.insert(cpu, time),
                None => self.round_starts[0],
            };
            self.round_starts[1] = Some(self.round_starts[1].map_or(time, |start| start.min(time)));
            if record.kind == kind::LOST {
                self.told = self.told.saturating_add(count(1));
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
