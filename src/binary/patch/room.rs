//! Displaces enough instructions that every way into a displaced one has room for a jump.
//!
//! An *entrance* is a displaced instruction that control can still reach at its old address. It takes a 5-byte jump,
//! or a 2-byte hop to such a jump in dead bytes nearby. With less room than that, see `Edits::pun`.

use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;

use super::bits::Bits;
use super::code::{Code, Kind, Slot};
use super::probes::Probes;

pub const JUMP: u64 = 5;
pub const HOP: u64 = 2;
/// What displacing a call costs, in bytes of other instructions: its return will be mispredicted.
const CALL_PENALTY: u64 = 100;
/// The same for an instruction of a short loop, whose every turn would then go through a stub.
const LOOP_PENALTY: u64 = 100;
/// A hole in live code takes two jumps' bytes. Once one costs no more than this, only dead bytes can do much better.
const FAIR_COST: u64 = 16;
/// More slots than a hop can cross.
const HOP_SLOTS: usize = 130;

/// A set of addresses in the code.
struct Addresses {
    first: u64,
    bits: Bits,
}

impl Addresses {
    fn within(code: &Code) -> Self {
        let (first, end) = (code.slots.first().map_or(0, |slot| slot.address), code.slots.last().map_or(0, Slot::end));
        Self { first, bits: Bits::new((end - first) as usize) }
    }

    fn contains(&self, address: u64) -> bool {
        self.bits.contains(address.wrapping_sub(self.first) as usize)
    }

    fn insert(&mut self, address: u64) {
        self.bits.insert((address - self.first) as usize);
    }
}

pub struct Layout<'a> {
    code: &'a Code<'a>,
    pub displaced: Bits,
    /// The slots that may be entrances without room. One that has room keeps it, whatever else is displaced.
    unchecked: Bits,
    /// For each entrance that hops, the address of the jump that it hops to.
    pub hops: FxHashMap<usize, u64>,
    holes: Addresses,
    pending: Vec<usize>,
}

impl<'a> Layout<'a> {
    /// Fails with the slots that are better left in place.
    pub fn make(code: &'a Code<'a>, probes: &Probes) -> Result<Self, Vec<usize>> {
        let [displaced, unchecked] = [(); 2].map(|()| Bits::new(code.slots.len()));
        let (hops, holes) = (FxHashMap::default(), Addresses::within(code));
        let mut layout = Self { code, displaced, unchecked, hops, holes, pending: Vec::new() };
        for placed in probes.all() {
            layout.displace(placed.at);
            placed
                .loops(code)
                .filter(|source| code.slots[*source].kind == Kind::ShortJump)
                .for_each(|source| layout.displace(source));
        }
        while !layout.pending.is_empty() {
            layout.grow(false);
            layout.displace_whole_loops();
        }
        // A hop is cheaper than a displaced call, so calls move only for those that found no hole.
        for may_move_calls in [false, true] {
            let cramped = layout.cramped();
            if cramped.is_empty() {
                return Ok(layout);
            }
            for at in cramped {
                if may_move_calls {
                    layout.pending.push(at);
                    layout.grow(true);
                }
                if layout.is_entrance(at) && (HOP..JUMP).contains(&layout.room(at)) {
                    layout.find_hole(at, may_move_calls);
                }
            }
        }
        let cramped = layout.cramped();
        let needless: Vec<usize> = cramped.iter().copied().filter(|at| !layout.is_needed(*at, probes)).collect();
        if !needless.is_empty() {
            return Err(needless);
        }
        cramped.into_iter().for_each(|at| layout.put_jump_after(at));
        Ok(layout)
    }

    /// A loop that was displaced in part would jump to its stub and back in every turn.
    fn displace_whole_loops(&mut self) {
        for body in &self.code.loops {
            if body.clone().any(|at| self.displaced.contains(at)) {
                body.clone().for_each(|at| self.displace(at));
            }
        }
    }

    /// A pun that runs into a jump of ours can be steered to free memory; one that runs into other code cannot.
    fn put_jump_after(&mut self, entrance: usize) {
        let first = self.blocker(entrance);
        let is_free = |at: &usize| {
            let is_way_in = |slot: &Slot| *at > first && (slot.anchored || slot.is_jump_target);
            self.code.adjoins(*at)
                && !self.displaced.contains(*at)
                && self.is_movable(*at, false)
                && !is_way_in(&self.code.slots[*at])
        };
        let slots = &self.code.slots;
        if let Some(last) = (first..).take_while(is_free).find(|at| slots[*at].end() >= slots[first].address + JUMP) {
            self.displace_as_they_are(first..=last);
        }
    }

    /// Whether the bytes that follow an entrance hold a probe that cannot be done without.
    fn is_needed(&self, entrance: usize, probes: &Probes) -> bool {
        let end = self.code.slots[entrance].address + self.room(entrance);
        (entrance..self.code.slots.len())
            .take_while(|at| self.code.slots[*at].address < end)
            .any(|at| !probes.are_optional(at))
    }

    /// The entrances that have neither room for a jump nor a hop.
    fn cramped(&mut self) -> Vec<usize> {
        let is_cramped = |at: &usize| self.is_entrance(*at) && self.room(*at) < JUMP && !self.hops.contains_key(at);
        let cramped: Vec<usize> = self.unchecked.iter().filter(is_cramped).collect();
        self.unchecked = Bits::new(self.code.slots.len());
        cramped.iter().for_each(|at| _ = self.unchecked.insert(*at));
        cramped
    }

    /// The instructions left in place that lead to this one, and cannot be pointed elsewhere.
    fn ways_in(&self, at: usize) -> impl Iterator<Item = usize> {
        let short_jumps = self.code.jumps_to(at).filter(|source| self.code.slots[*source].kind == Kind::ShortJump);
        self.code
            .is_fallen_into(at)
            .then(|| at - 1)
            .into_iter()
            .chain(short_jumps)
            .filter(|source| !self.displaced.contains(*source))
    }

    #[inline]
    pub fn is_entrance(&self, at: usize) -> bool {
        if !self.displaced.contains(at) {
            return false;
        }
        let slot = &self.code.slots[at];
        let is_fallen_into = || self.code.is_fallen_into(at) && !self.displaced.contains(at - 1);
        slot.anchored || is_fallen_into() || slot.is_jump_target && self.ways_in(at).next().is_some()
    }

    /// The first slot after an entrance whose bytes are not its to use.
    fn blocker(&self, entrance: usize) -> usize {
        let limit = self.code.slots[entrance].address + JUMP;
        let is_dead = |at: usize| self.code.adjoins(at) && self.displaced.contains(at) && !self.is_entrance(at);
        (entrance + 1..).find(|at| !is_dead(*at) || self.code.slots[*at].address >= limit).unwrap_or(entrance)
    }

    /// The bytes that an entrance may overwrite, up to a jump's length.
    pub fn room(&self, entrance: usize) -> u64 {
        let start = self.code.slots[entrance].address;
        let hole = (start..start + JUMP).find(|at| self.holes.contains(*at)).unwrap_or(u64::MAX);
        (self.code.slots[self.blocker(entrance) - 1].end().min(hole) - start).min(JUMP)
    }

    fn displace(&mut self, at: usize) {
        if self.displaced.insert(at) {
            self.pending.push(at);
        }
    }

    /// Displaces slots without making room for them.
    fn displace_as_they_are(&mut self, slots: RangeInclusive<usize>) {
        for at in slots {
            self.displaced.insert(at);
            self.unchecked.insert(at);
        }
    }

    fn is_movable(&self, at: usize, calls_too: bool) -> bool {
        !self.code.slots[at].pinned && (calls_too || self.code.slots[at].kind != Kind::Call)
    }

    /// Displaces whatever leads to a slot, so that it is no entrance, if that is possible.
    fn close(&mut self, at: usize) -> bool {
        let ways: Vec<usize> = self.ways_in(at).collect();
        let can = !self.code.slots[at].anchored && ways.iter().all(|way| self.is_movable(*way, false));
        if can {
            ways.into_iter().for_each(|way| self.displace(way));
        }
        can
    }

    fn grow(&mut self, calls_too: bool) {
        while let Some(at) = self.pending.pop() {
            while self.is_entrance(at) && self.room(at) < JUMP {
                let next = self.blocker(at);
                let is_usable = self.code.adjoins(next)
                    && !self.code.slots[next].anchored
                    && self.code.slots[next].address == self.code.slots[at].address + self.room(at)
                    && self.is_movable(next, calls_too);
                // Taking a jump's target means taking the jumps too, so that is the last resort.
                let is_simple = is_usable && self.ways_in(next).next().is_none();
                if !is_simple && self.close(at) {
                    break;
                }
                if !is_usable || !self.close(next) {
                    self.unchecked.insert(at);
                    break;
                }
                self.displace(next);
            }
        }
    }

    /// The place for a jump, within `reach`, that displacing slots from `first` on would free; the last slot; and the cost.
    fn hole_from(&self, first: usize, reach: &RangeInclusive<u64>, calls_too: bool) -> Option<(u64, u64, usize)> {
        let slots = &self.code.slots;
        let is_padding = slots[first].kind == Kind::Padding && !self.displaced.contains(first);
        if self.displaced.contains(first) && !self.is_entrance(first) {
            return None;
        }
        let mut hole = (slots[first].address + if is_padding { 0 } else { JUMP }).max(*reach.start());
        while let Some(taken) = (hole.saturating_sub(JUMP - 1)..hole + JUMP).rfind(|at| self.holes.contains(*at)) {
            hole = taken + JUMP;
        }
        let mut cost = 0;
        for (at, slot) in slots.iter().enumerate().skip(first) {
            let is_open = || slot.anchored || self.ways_in(at).any(|way| way + 1 != at && !(first..at).contains(&way));
            if !reach.contains(&hole)
                || !self.is_movable(at, calls_too || self.displaced.contains(at))
                || at > first && (!self.code.adjoins(at) || is_open())
            {
                return None;
            }
            cost += match slot.kind {
                _ if self.displaced.contains(at) => 0,
                Kind::Padding => 0,
                Kind::Call => CALL_PENALTY,
                _ if slot.is_in_loop => LOOP_PENALTY,
                _ => u64::from(slot.length),
            };
            if slot.end() >= hole + JUMP {
                return Some((cost, hole, at));
            }
        }
        None
    }

    fn find_hole(&mut self, entrance: usize, calls_too: bool) {
        let after_hop = self.code.slots[entrance].address + HOP;
        let reach = after_hop.saturating_sub(128)..=after_hop + 127;
        // The nearest first, so that the search can end at one that costs nothing.
        let nearby = (0..HOP_SLOTS).flat_map(|distance| [entrance.wrapping_sub(distance + 1), entrance + distance]);
        let is_near = |at: &usize| self.code.slots.get(*at).is_some_and(|slot| slot.address.abs_diff(after_hop) < 160);
        let mut best: Option<((u64, u64, usize), usize)> = None;
        for first in nearby.filter(is_near) {
            let is_live = self.code.slots[first].kind != Kind::Padding && !self.displaced.contains(first);
            if is_live && best.is_some_and(|((cost, ..), _)| cost <= FAIR_COST) {
                continue;
            }
            let Some(found) = self.hole_from(first, &reach, calls_too).map(|hole| (hole, first)) else { continue };
            best = best.filter(|((cost, ..), _)| *cost <= found.0.0).or(Some(found));
            if found.0.0 == 0 {
                break;
            }
        }
        if let Some(((_, hole, last), first)) = best {
            self.displace_as_they_are(first..=last);
            self.holes.insert(hole);
            self.hops.insert(entrance, hole);
        }
    }
}
