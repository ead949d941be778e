//! The changes to a binary's own code, and the last resort for a jump that has no room.

use std::collections::BTreeMap;
use std::ops::Range;

use super::emit::{INT3, JMP, PAGE, branch};
use super::room::JUMP;
use crate::{ElfAddress, Image};

/// `jmp [rip]`, followed by the address.
const JMP_ABSOLUTE: [u8; 6] = [0xff, 0x25, 0, 0, 0, 0];
const ISLAND: u64 = 14;
/// Changes each byte of a displacement.
const DETOUR_STEP: u64 = 0x07_0b0d;

pub struct Edits<'a> {
    image: &'a Image<'a>,
    bias: u64,
    free: &'a [Range<u64>],
    stubs: Range<u64>,
    /// By ELF address.
    pub changed: BTreeMap<u64, Vec<u8>>,
    /// Jumps in memory of their own, and where each goes.
    islands: BTreeMap<u64, u64>,
}

fn target_of(jump: &[u8], at: u64) -> u64 {
    (at + JUMP).wrapping_add(i32::from_le_bytes([jump[1], jump[2], jump[3], jump[4]]) as u64)
}

impl<'a> Edits<'a> {
    pub fn new(image: &'a Image<'a>, bias: u64, free: &'a [Range<u64>], stubs: Range<u64>) -> Self {
        Self { image, bias, free, stubs, changed: BTreeMap::new(), islands: BTreeMap::new() }
    }

    fn byte(&self, address: u64) -> Option<u8> {
        let edited =
            self.changed.range(..=address).next_back().and_then(|(start, bytes)| bytes.get((address - start) as usize));
        edited.or_else(|| self.image.elf()?.bytes_at(ElfAddress(address))?.first()).copied()
    }

    fn has_space_for_island(&self, start: u64) -> bool {
        let pages = start / PAGE * PAGE..start.saturating_add(ISLAND + PAGE) / PAGE * PAGE;
        self.free.iter().any(|gap| gap.start <= pages.start && pages.end <= gap.end)
            && (pages.end <= self.stubs.start || pages.start >= self.stubs.end)
            && self.islands.range(start - ISLAND..start + ISLAND).next().is_none()
    }

    fn try_pun(&mut self, address: u64, room: u64, stub: u64) -> Option<()> {
        let mut jump = [JMP, 0, 0, 0, 0];
        for at in room..JUMP {
            jump[at as usize] = self.byte(address + at)?;
        }
        let island = (0..if room == 1 { 1 } else { 16 }).find_map(|choice| {
            jump[1..room as usize].fill(choice * 16);
            Some(target_of(&jump, address.wrapping_add(self.bias))).filter(|island| self.has_space_for_island(*island))
        })?;
        self.islands.insert(island, stub);
        self.changed.insert(address, jump[..room as usize].to_vec());
        Some(())
    }

    /// Writes a jump whose displacement ends in the bytes that follow, as they are, and puts an island with a jump to
    /// `stub` wherever that leads. This is known as instruction punning.
    pub fn pun(&mut self, address: u64, room: u64, stub: u64) -> bool {
        if self.try_pun(address, room, stub).is_some() {
            return true;
        }
        // If those bytes are another of these jumps, a detour for that one gives other bytes.
        let (next, at) = (address + room, (address + room).wrapping_add(self.bias));
        let Some(direct) = self.changed.get(&next).filter(|bytes| bytes.len() == JUMP as usize).cloned() else {
            return false;
        };
        let detours = (1..40)
            .flat_map(|step| [self.stubs.start.wrapping_sub(step * DETOUR_STEP), self.stubs.end + step * DETOUR_STEP]);
        for detour in detours.collect::<Vec<u64>>() {
            if self.has_space_for_island(detour) {
                self.islands.insert(detour, target_of(&direct, at));
                self.changed.insert(next, branch(JMP, at, detour).into());
                if self.try_pun(address, room, stub).is_some() {
                    return true;
                }
                self.islands.remove(&detour);
            }
        }
        self.changed.insert(next, direct);
        false
    }

    pub fn island_pages(&self) -> BTreeMap<u64, Vec<u8>> {
        let mut pages = BTreeMap::new();
        for (start, target) in &self.islands {
            for (address, byte) in (*start..).zip(JMP_ABSOLUTE.into_iter().chain(target.to_le_bytes())) {
                pages.entry(address / PAGE * PAGE).or_insert_with(|| vec![INT3; PAGE as usize])
                    [(address % PAGE) as usize] = byte;
            }
        }
        pages
    }
}
