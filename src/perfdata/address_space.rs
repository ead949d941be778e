//! Address spaces with their whole history, in memory proportional to the number of mappings.
//!
//! A new mapping is a layer that keeps the pieces it covers. A lookup starts at the top, and digs down to its moment.

use std::collections::BTreeMap;
use std::ops::Bound;

use crate::image::ImageId;

pub type SpaceId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    /// The file offset of `start`.
    pub offset: u64,
    pub image: ImageId,
    /// The process that made it, from which others may have inherited it. It is -1 for the kernel.
    pub pid: i32,
    /// When it was made; 0 if that was before the recording.
    pub born: u64,
}

/// An answer, and the first and last moment and address for which it holds, so that callers can cache it.
#[derive(Clone, Copy, Debug)]
pub struct Extent<T> {
    pub value: T,
    moments: [u64; 2],
    addresses: [u64; 2],
}

impl<T> Extent<T> {
    #[inline]
    pub fn covers(&self, moment: u64, address: u64) -> bool {
        (self.moments[0]..=self.moments[1]).contains(&moment)
            && (self.addresses[0]..=self.addresses[1]).contains(&address)
    }

    pub fn moments(&self) -> std::ops::RangeInclusive<u64> {
        self.moments[0]..=self.moments[1]
    }

    pub fn with<U>(&self, value: U) -> Extent<U> {
        Extent { value, moments: self.moments, addresses: self.addresses }
    }

    fn narrow(&mut self, [first, last]: [u64; 2]) {
        self.addresses = [self.addresses[0].max(first), self.addresses[1].min(last)];
    }
}

#[derive(Clone, Copy)]
struct Piece {
    start: u64,
    end: u64,
    layer: usize,
}

struct Layer {
    mapping: Mapping,
    /// In order of address.
    covered: Box<[Piece]>,
}

struct Space {
    /// Where nothing was mapped, this space shows through, as it was at that moment.
    inherited: Option<(SpaceId, u64)>,
    top: BTreeMap<u64, Piece>,
}

#[derive(Default)]
pub struct AddressSpaces {
    spaces: Vec<Space>,
    layers: Vec<Layer>,
}

impl AddressSpaces {
    pub fn create(&mut self, inherited: Option<(SpaceId, u64)>) -> SpaceId {
        self.spaces.push(Space { inherited, top: BTreeMap::new() });
        (self.spaces.len() - 1) as SpaceId
    }

    pub fn map(&mut self, space: SpaceId, mapping: Mapping) {
        let Mapping { start, end, .. } = mapping;
        if start >= end {
            return;
        }
        let top = &mut self.spaces[space as usize].top;
        let below_end = top.range(..end).rev().map(|(_, piece)| *piece);
        let mut covered: Box<[Piece]> = below_end.take_while(|piece| piece.end > start).collect();
        covered.reverse();
        for &piece in &covered {
            top.remove(&piece.start);
            if piece.start < start {
                top.insert(piece.start, Piece { end: start, ..piece });
            }
            if piece.end > end {
                top.insert(end, Piece { start: end, ..piece });
            }
        }
        top.insert(start, Piece { start, end, layer: self.layers.len() });
        self.layers.push(Layer { mapping, covered });
    }

    pub fn find(&self, space: SpaceId, moment: u64, address: u64) -> Extent<Option<Mapping>> {
        let mut found = self.find_own(space, moment, address);
        let mut inherited = self.spaces[space as usize].inherited;
        while let (None, Some((parent, moment))) = (found.value, inherited) {
            let beneath = self.find_own(parent, moment, address);
            found.narrow(beneath.addresses);
            found.value = beneath.value;
            inherited = self.spaces[parent as usize].inherited;
        }
        found
    }

    fn find_own(&self, space: SpaceId, moment: u64, address: u64) -> Extent<Option<Mapping>> {
        let mut found = Extent { value: None, moments: [0, u64::MAX], addresses: [0, u64::MAX] };
        let top = &self.spaces[space as usize].top;
        let mut below = top.range(..=address).next_back().map(|(_, piece)| piece);
        let mut above = top.range((Bound::Excluded(address), Bound::Unbounded)).next().map(|(_, piece)| piece);
        while let Some(piece) = below.filter(|piece| address < piece.end) {
            found.narrow([piece.start, piece.end - 1]);
            let layer = &self.layers[piece.layer];
            if layer.mapping.born <= moment {
                (found.value, found.moments[0]) = (Some(layer.mapping), layer.mapping.born);
                return found;
            }
            found.moments[1] = found.moments[1].min(layer.mapping.born - 1);
            let (lower, higher) = layer.covered.split_at(layer.covered.partition_point(|piece| piece.start <= address));
            (below, above) = (lower.last(), higher.first());
        }
        found.narrow([below.map_or(0, |piece| piece.end), above.map_or(u64::MAX, |piece| piece.start - 1)]);
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_search_of_all_mappings() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut spaces = AddressSpaces::default();
        let space = spaces.create(None);
        let mut all = Vec::new();
        for image in 0..200 {
            let start = random.u64(..300);
            let born = u64::from(image / 2 * 3);
            let mapping = Mapping { start, end: start + random.u64(..40), offset: 0, image, pid: 1, born };
            spaces.map(space, mapping);
            all.push((born, mapping));
        }
        let search = |moment, address| {
            let newest = all.iter().rfind(|(born, at)| *born <= moment && (at.start..at.end).contains(&address));
            newest.map(|(_, mapping)| *mapping)
        };
        for _ in 0..5_000 {
            let (moment, address) = (random.u64(..320), random.u64(..350));
            let found = spaces.find(space, moment, address);
            assert!(found.covers(moment, address));
            for moment in found.moments.into_iter().chain([moment]) {
                for address in found.addresses.into_iter().chain([address]) {
                    assert_eq!(found.value, search(moment, address));
                }
            }
        }
    }
}
