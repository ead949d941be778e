//! The locations of recent return addresses. Stacks repeat few of those many times, so each gets one look at memory.

use std::ops::RangeInclusive;

use perfql_perfdata::SpaceId;

use super::location_table::{LocationId, NOWHERE};
use super::pages::Key;

const INDEX_BITS: u32 = 16;
const ODD_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// It never straddles two cache lines.
#[derive(Clone, Copy)]
#[repr(align(32))]
struct Entry {
    address: u64,
    space: SpaceId,
    location: LocationId,
    /// The moments at which it holds.
    first: u64,
    last: u64,
}

/// A direct-mapped cache. It takes no memory until it is used.
#[derive(Default)]
pub struct Returns(Vec<Entry>);

#[inline(always)]
fn index_of(key: Key) -> usize {
    ((key.address ^ u64::from(key.space) << 32).wrapping_mul(ODD_MULTIPLIER) >> (u64::BITS - INDEX_BITS)) as usize
}

impl Returns {
    #[inline(always)]
    pub fn get(&self, key: Key, moment: u64) -> Option<LocationId> {
        let entry = self.0.get(index_of(key))?;
        let is_same = entry.address == key.address && entry.space == key.space;
        (is_same && (entry.first..=entry.last).contains(&moment)).then_some(entry.location)
    }

    #[inline(always)]
    pub fn prefetch(&self, keys: impl Iterator<Item = Key>) {
        std::hint::black_box(
            keys.filter_map(|key| self.0.get(index_of(key))).fold(0, |all, entry| all ^ entry.location),
        );
    }

    pub fn insert(&mut self, key: Key, moments: RangeInclusive<u64>, location: LocationId) {
        self.0.resize(1 << INDEX_BITS, Entry { address: 0, space: 0, location: NOWHERE, first: 1, last: 0 });
        let (first, last) = moments.into_inner();
        self.0[index_of(key)] = Entry { address: key.address, space: key.space, location, first, last };
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
