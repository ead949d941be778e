//! Address spaces with their whole history, in memory proportional to the number of mappings.
//!
//! A new mapping is a layer that keeps the pieces it covers. A lookup starts at the top, and digs down to its moment.

use std::collections::BTreeMap;

use crate::image::ImageId;
use crate::timeline::During;

pub type SpaceId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    /// The file offset of `start`.
    pub offset: u64,
    pub image: ImageId,
}

#[derive(Clone, Copy)]
struct Piece {
    start: u64,
    end: u64,
    layer: usize,
}

struct Layer {
    born: u64,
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

    pub fn map(&mut self, space: SpaceId, moment: u64, mapping: Mapping) {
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
        self.layers.push(Layer { born: moment, mapping, covered });
    }

    pub fn find(&self, space: SpaceId, moment: u64, address: u64) -> During<Option<Mapping>> {
        let mut found = self.find_own(space, moment, address);
        let mut inherited = self.spaces[space as usize].inherited;
        while let (None, Some((parent, moment))) = (found.value, inherited) {
            found.value = self.find_own(parent, moment, address).value;
            inherited = self.spaces[parent as usize].inherited;
        }
        found
    }

    fn find_own(&self, space: SpaceId, moment: u64, address: u64) -> During<Option<Mapping>> {
        let mut last = u64::MAX;
        let mut below = self.spaces[space as usize].top.range(..=address).next_back().map(|(_, piece)| piece);
        while let Some(piece) = below.filter(|piece| address < piece.end) {
            let layer = &self.layers[piece.layer];
            if layer.born <= moment {
                return During { value: Some(layer.mapping), first: layer.born, last };
            }
            last = last.min(layer.born - 1);
            below = layer.covered[..layer.covered.partition_point(|piece| piece.start <= address)].last();
        }
        During { value: None, first: 0, last }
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
            let mapping = Mapping { start, end: start + random.u64(..40), offset: 0, image };
            let born = u64::from(image / 2 * 3);
            spaces.map(space, born, mapping);
            all.push((born, mapping));
        }
        let search = |moment, address| {
            let newest = all.iter().rfind(|(born, at)| *born <= moment && (at.start..at.end).contains(&address));
            newest.map(|(_, mapping)| *mapping)
        };
        for _ in 0..20_000 {
            let (moment, address) = (random.u64(..320), random.u64(..350));
            let found = spaces.find(space, moment, address);
            for moment in [moment, found.first, found.last] {
                assert_eq!(found.value, search(moment, address));
            }
        }
    }
}
