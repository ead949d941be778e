//! The quick way for samples that are folded, and of which only the address and the thread matter.

use perfql_perfdata::{CodeAddress, Mode, Sample, SpaceId, Timeline};

use super::{Decoder, Row, Thread, signed};
use crate::location_table::NOWHERE;
use crate::locations::Site;

/// So many flat samples are looked up in one short loop, in which their cache misses overlap.
const FLAT_GROUP: usize = 128;

/// A sample that has only its own address, and waits for the location of that.
pub(super) struct Flat {
    row: Row,
    mode: Mode,
    address: u64,
    pid: i32,
    space: Option<SpaceId>,
    moment: u64,
}

impl Decoder {
    /// Whether a recording's samples can go to [`Self::push_flat`], which is quicker.
    pub fn is_flat(&self) -> bool {
        self.is_flat
    }

    /// The sample is not in a batch until [`Self::settle`] is called.
    #[inline(always)]
    pub fn push_flat(&mut self, timeline: &Timeline, sample: &Sample) {
        let Some((event, Thread { comm, space, .. })) = self.admit(timeline, sample) else { return };
        self.quality.count(sample.event, None);
        self.flat.push(Flat {
            row: Row { event, comm, leaf: NOWHERE, stack_end: 0, period: sample.period.map(signed) },
            mode: sample.mode,
            address: sample.ip.unwrap_or(0),
            pid: sample.task.map_or(-1, |(pid, _)| pid),
            space,
            moment: sample.moment,
        });
        if self.flat.len() == FLAT_GROUP {
            self.settle(timeline);
        }
    }

    /// Finds the locations of the samples that wait, and folds them into the pending rows.
    #[inline(never)]
    pub fn settle(&mut self, timeline: &Timeline) {
        let Some(folding) = &mut self.folding else { return };
        for &mut Flat { ref mut row, mode, address, pid, space, moment } in &mut self.flat {
            let ip = CodeAddress { mode, address, is_return: false };
            row.leaf = self.locations.find(&Site { timeline, pid, space, moment }, ip);
        }
        for Flat { row, .. } in self.flat.drain(..) {
            if !folding.fold_flat(&mut self.pending, &row) {
                self.pending.stacks.extend(self.wants_stack.then_some(row.leaf));
                self.pending.rows.push(Row { stack_end: self.pending.stacks.len() as u32, ..row });
                folding.fold_last(&mut self.pending);
            }
        }
    }
}
