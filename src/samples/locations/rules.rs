//! The rule that unwinds each location. A program has few distinct ones, so they stay in the CPU's caches.

use perfql_perfdata::{Architecture, FrameRule};
use rustc_hash::FxHashMap;

use crate::location_table::LocationId;

const NO_RULE: u32 = u32::MAX;

#[derive(Default)]
pub struct Rules {
    /// For each location, a position in `distinct`.
    of_locations: Vec<u32>,
    distinct: Vec<(FrameRule, Architecture)>,
    positions: FxHashMap<(FrameRule, Architecture), u32>,
}

impl Rules {
    /// Locations must come in order.
    pub fn insert(&mut self, location: LocationId, mut rule: FrameRule, architecture: Architecture) {
        rule.addresses = 0..0;
        let position = self.positions.entry((rule, architecture)).or_insert_with_key(|rule| {
            self.distinct.push(rule.clone());
            self.distinct.len() as u32 - 1
        });
        self.of_locations.resize(location as usize, NO_RULE);
        self.of_locations.push(*position);
    }

    #[inline]
    pub fn get(&self, location: LocationId) -> Option<(&FrameRule, Architecture)> {
        let (rule, architecture) = self.distinct.get(*self.of_locations.get(location as usize)? as usize)?;
        Some((rule, *architecture))
    }
}
