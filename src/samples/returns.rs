//! The locations of return addresses. Stacks repeat few of those many times, so each gets one look at a small table.

use std::ops::RangeInclusive;

use perfql_perfdata::{SpaceId, Words, is_address};
use rustc_hash::FxHashMap;

use super::location_table::LocationId;

const FEWEST_SLOTS: usize = 1 << 8;
/// Short-lived processes each bring new addresses, so those are forgotten when the table would grow beyond this.
const MOST_SLOTS: usize = 1 << 18;
/// At least. With fewer, collisions make the CPU mispredict.
const SLOTS_FOR_EACH_ADDRESS: usize = 4;
const ODD_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
/// Nothing returns to it.
const EMPTY: u64 = 0;

#[derive(Clone, Copy, Default)]
#[repr(align(16))]
struct Slot {
    address: u64,
    location: LocationId,
    /// A position in `Returns::scopes`.
    scope: u32,
}

/// Where and when a location holds. All the addresses of one mapping share that.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Scope {
    space: SpaceId,
    first: u64,
    last: u64,
}

/// A hash table with linear probing. A lookup takes half the instructions of the standard one's.
pub struct Returns {
    /// A power of two of them.
    slots: Vec<Slot>,
    filled: usize,
    scopes: Vec<Scope>,
    positions_of_scopes: FxHashMap<Scope, u32>,
}

impl Default for Returns {
    fn default() -> Self {
        let slots = vec![Slot::default(); FEWEST_SLOTS];
        Self { slots, filled: 0, scopes: Vec::new(), positions_of_scopes: FxHashMap::default() }
    }
}

#[inline(always)]
fn hash(space: SpaceId, address: u64) -> usize {
    ((address ^ u64::from(space) << 32).wrapping_mul(ODD_MULTIPLIER) >> (u64::BITS - MOST_SLOTS.ilog2())) as usize
}

/// The position of an address's slot with its scope, or else that of the empty slot that would take it.
#[inline(always)]
fn probe<'a>(slots: &[Slot], scopes: &'a [Scope], space: SpaceId, address: u64) -> Result<(usize, &'a Scope), usize> {
    let mut position = hash(space, address);
    loop {
        position &= slots.len() - 1;
        let slot = &slots[position];
        if slot.address == EMPTY {
            return Err(position);
        } else if slot.address == address && scopes[slot.scope as usize].space == space {
            return Ok((position, &scopes[slot.scope as usize]));
        }
        position += 1;
    }
}

impl Returns {
    #[inline(always)]
    pub fn get(&self, space: SpaceId, moment: u64, address: u64) -> Option<LocationId> {
        let (slot, scope) = probe(&self.slots, &self.scopes, space, address).ok()?;
        (scope.first <= moment && moment <= scope.last).then_some(self.slots[slot].location)
    }

    /// Appends the locations of a chain's entries for as long as they are known, and gives their number.
    #[inline(never)]
    pub fn push_known(&self, space: SpaceId, moment: u64, entries: Words, stack: &mut Vec<LocationId>) -> usize {
        for (count, entry) in entries.iter().enumerate() {
            let Some(location) = self.get(space, moment, entry) else { return count };
            stack.push(location);
        }
        entries.0.len()
    }

    pub fn insert(&mut self, space: SpaceId, address: u64, moments: RangeInclusive<u64>, location: LocationId) {
        if !is_address(address) {
            return;
        } else if SLOTS_FOR_EACH_ADDRESS * self.filled.max(self.scopes.len()) >= MOST_SLOTS {
            *self = Self::default();
        } else if SLOTS_FOR_EACH_ADDRESS * self.filled >= self.slots.len() {
            self.grow();
        }
        let scope = Scope { space, first: *moments.start(), last: *moments.end() };
        let scope = *self.positions_of_scopes.entry(scope).or_insert_with(|| {
            self.scopes.push(scope);
            self.scopes.len() as u32 - 1
        });
        let found = probe(&self.slots, &self.scopes, space, address).map(|(position, _)| position);
        self.filled += usize::from(found.is_err());
        let (Ok(position) | Err(position)) = found;
        self.slots[position] = Slot { address, location, scope };
    }

    fn grow(&mut self) {
        let mut larger = vec![Slot::default(); 2 * self.slots.len()];
        for slot in self.slots.iter().filter(|slot| slot.address != EMPTY) {
            let space = self.scopes[slot.scope as usize].space;
            let (Ok((position, _)) | Err(position)) = probe(&larger, &self.scopes, space, slot.address);
            larger[position] = *slot;
        }
        self.slots = larger;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_holds_only_in_its_process_and_at_its_moments() {
        let mut returns = Returns::default();
        for address in 1..=5000 {
            returns.insert(1, address, 10..=20, address as LocationId);
            returns.insert(2, address, 10..=20, 7);
        }
        assert!((1..=5000).all(|address| returns.get(1, 20, address) == Some(address as LocationId)));
        let found = |returns: &Returns| {
            [(2, 10), (3, 10), (1, 9), (1, 21)].map(|(space, moment)| returns.get(space, moment, 5))
        };
        assert_eq!(found(&returns), [Some(7), None, None, None]);
        returns.insert(1, 5, 21..=30, 9);
        assert_eq!(found(&returns), [Some(7), None, None, Some(9)]);
        assert_eq!(returns.get(1, 10, 0), None);
    }
}
