//! Finds the few pieces of a large binary that must be decoded to track a few of its functions.
//!
//! The rest is only searched for bytes that look like a reference to those. A false match costs one more piece.

use iced_x86::{FlowControl, Instruction};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Tracked;
use super::pieces::{Piece, Role, piece_at};
use super::probes::{catches_exception, returns_twice};
use crate::{Disassembler, ElfAddress, Image, falls_through};

/// Less code than this is decoded whole, which takes about a tenth of a second.
const LARGE_CODE: u64 = 4 << 20;
/// With more than one piece in this many tracked, there is little to gain.
const PIECES_FOR_ONE_TRACKED: usize = 16;
/// How far a jump with a one-byte displacement can be from its target.
const SHORT_REACH: u64 = 130;
const PAGE_BITS: u32 = 12;

const CALL: u8 = 0xe8;
const JUMP: u8 = 0xe9;
/// The first byte of a conditional jump with four bytes of displacement. The second is from 0x80 to 0x8f.
const TWO_BYTE_OPCODE: u8 = 0x0f;
const LEA: u8 = 0x8d;
/// `call [rip + displacement]`.
const CALL_THROUGH: [u8; 2] = [0xff, 0x15];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Call,
    /// A call through the word at the target.
    CallThrough,
    /// A jump, or an address that is computed.
    Other,
}

/// Calls `visit` with the address, the target and the kind of all that may be an instruction with a far reference.
#[inline(always)]
fn for_each_reference(image: &Image, mut visit: impl FnMut(u64, u64, Kind)) {
    let has_absolute_addresses = !image.is_position_independent();
    for section in image.code_ranges() {
        let bytes = image.code_at(ElfAddress(section.start)).unwrap_or_default();
        // The two bytes before a displacement, and then its four.
        for_each_candidate(bytes, has_absolute_addresses, |offset, [first, second, a, b, c, d]| {
            let (address, operand) = (section.start + offset as u64, i32::from_le_bytes([a, b, c, d]) as u64);
            let target = (address + 6).wrapping_add(operand);
            match (first, second) {
                (_, CALL) => visit(address + 1, target, Kind::Call),
                (_, JUMP) => visit(address + 1, target, Kind::Other),
                (TWO_BYTE_OPCODE, 0x80..=0x8f) => visit(address, target, Kind::Other),
                (LEA, operands) if operands & 0xc7 == 5 => visit(address, target, Kind::Other),
                _ if [first, second] == CALL_THROUGH => visit(address, target, Kind::CallThrough),
                _ => {}
            }
            if has_absolute_addresses && section.contains(&operand) {
                visit(address + 1, operand, Kind::Other);
            }
        });
    }
}

/// Visits each six bytes that start as a far reference does, or with `wants_all` each six. A block is tested without
/// branches, which lets the compiler use vector instructions.
#[inline(always)]
fn for_each_candidate(bytes: &[u8], wants_all: bool, mut visit: impl FnMut(usize, [u8; 6])) {
    const BLOCK: usize = u64::BITS as usize;
    /// A product with it has the low bits of a word's eight bytes in its top byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let may_refer = |first: u8, second: u8| {
        (second == CALL)
            | (second == JUMP)
            | (first == TWO_BYTE_OPCODE) & (second & 0xf0 == 0x80)
            | (first == LEA) & (second & 0xc7 == 5)
            | (first == CALL_THROUGH[0]) & (second == CALL_THROUGH[1])
    };
    for start in (0..bytes.len()).step_by(BLOCK) {
        let mut candidates = u64::MAX;
        if let Some(block) = bytes[start..].first_chunk::<{ BLOCK + 1 }>().filter(|_| !wants_all) {
            let mut flags = [0; BLOCK];
            for (at, flag) in flags.iter_mut().enumerate() {
                *flag = u8::from(may_refer(block[at], block[at + 1]));
            }
            let bits_of = |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(GATHER) >> 56;
            candidates = flags.as_chunks().0.iter().rev().fold(0, |higher, eight| higher << 8 | bits_of(eight));
        }
        while candidates != 0 {
            let offset = start + candidates.trailing_zeros() as usize;
            candidates &= candidates - 1;
            if let Some(window) = bytes.get(offset..).and_then(<[u8]>::first_chunk) {
                visit(offset, *window);
            }
        }
    }
}

struct Search<'a> {
    image: &'a Image<'a>,
    disassembler: &'a Disassembler<'a>,
    pieces: &'a [Piece],
}

impl Search<'_> {
    /// The pieces that control can pass to from one without a call, and whether it may also go elsewhere.
    fn continuations(&self, piece: usize) -> (Vec<usize>, bool) {
        let (mut found, mut may_leave, mut runs_on) = (Vec::new(), false, false);
        for instruction in self.disassembler.sweep(self.pieces[piece].range.clone()) {
            use FlowControl::{ConditionalBranch, IndirectBranch, UnconditionalBranch};
            if matches!(instruction.flow_control(), UnconditionalBranch | ConditionalBranch | IndirectBranch) {
                match self.image.branch_target(&instruction).and_then(|target| piece_at(self.pieces, target.0)) {
                    Some(target) => found.push(target),
                    None => may_leave = true,
                }
            }
            // A call that ends a function never returns.
            runs_on =
                falls_through(&instruction) && !instruction.is_call_near() && !instruction.is_call_near_indirect();
        }
        if runs_on {
            found.extend(piece_at(self.pieces, self.pieces[piece].range.end));
        }
        (found, may_leave)
    }

    /// The pieces in which a call that starts in one of `pending` can end, and whether it may end elsewhere.
    fn reached_from(&self, mut pending: Vec<usize>) -> (FxHashSet<usize>, bool) {
        let (mut reached, mut may_leave) = (FxHashSet::default(), false);
        while let Some(piece) = pending.pop() {
            if reached.insert(piece) {
                let (next, leaves) = self.continuations(piece);
                pending.extend(next);
                may_leave |= leaves;
            }
        }
        (reached, may_leave)
    }

    /// The pieces that call one of `addresses`, or an import with a wanted name.
    fn callers_of(&self, addresses: &FxHashSet<u64>, is_wanted: impl Fn(&str) -> bool) -> Vec<usize> {
        let calls_wanted = |call: Instruction| {
            self.image.branch_target(&call).is_some_and(|target| addresses.contains(&target.0))
                || self.image.imported_callee(&call).is_some_and(&is_wanted)
        };
        let (mut callers, mut by_way_of) = (Vec::new(), FxHashMap::default());
        for_each_reference(self.image, |source, target, kind| {
            let is_match = match kind {
                Kind::Other => false,
                Kind::Call if !self.image.is_plt(ElfAddress(target)) => addresses.contains(&target),
                Kind::Call | Kind::CallThrough => *by_way_of
                    .entry(target)
                    .or_insert_with(|| self.disassembler.sweep(source..source + 1).any(calls_wanted)),
            };
            if is_match {
                callers.extend(piece_at(self.pieces, source));
            }
        });
        callers
    }

    /// The pieces that may refer to some others. A call of a function's start is left out, since that is always a way in.
    fn referrers_of(&self, targets: &FxHashSet<usize>) -> Vec<usize> {
        let pages_of = |piece: &usize| {
            let range = &self.pieces[*piece].range;
            range.start >> PAGE_BITS..=range.end >> PAGE_BITS
        };
        let pages: FxHashSet<u64> = targets.iter().flat_map(pages_of).collect();
        let mut referrers = Vec::new();
        for_each_reference(self.image, |source, target, kind| {
            if pages.contains(&(target >> PAGE_BITS))
                && let Some(piece) = piece_at(self.pieces, target).filter(|piece| targets.contains(piece))
                && (kind != Kind::Call || self.pieces[piece].range.start != target)
            {
                referrers.extend(piece_at(self.pieces, source));
            }
        });
        referrers
    }

    /// Some pieces, and those within a short jump of them.
    fn with_neighbours(&self, pieces: &FxHashSet<usize>) -> FxHashSet<usize> {
        let around = |piece: &usize| {
            let range = &self.pieces[*piece].range;
            self.pieces.partition_point(|other| other.range.end + SHORT_REACH <= range.start)
                ..self.pieces.partition_point(|other| other.range.start < range.end + SHORT_REACH)
        };
        pieces.iter().flat_map(around).collect()
    }

    /// The patchable pieces, and their context. `None` if it takes all of them.
    fn run(&self, tracked: &[(u32, Tracked)]) -> Option<(FxHashSet<usize>, Vec<usize>)> {
        let (mut places, mut imports) = (Vec::new(), &[][..]);
        for (_, item) in tracked {
            match item {
                Tracked::Function(address) => places.push(*address),
                Tracked::Label(copies) => places.extend(copies),
                Tracked::Region(region) => places.extend(region.begins.iter().chain(&region.ends)),
                Tracked::Callers { by_pointer: true, .. } => return None,
                Tracked::Callers { imports: names, .. } => imports = names,
                Tracked::Imports(_) => {}
            }
        }
        let (mut needed, may_leave) =
            self.reached_from(places.iter().filter_map(|place| piece_at(self.pieces, place.0)).collect());

        let is_arrival = |name: &str| returns_twice(name) || catches_exception(name);
        let symbols = self.image.elf()?.symbols().iter();
        let mut callees: FxHashSet<u64> = symbols.filter(|s| is_arrival(&s.name)).map(|s| s.address.0).collect();
        if may_leave {
            callees.extend(needed.iter().map(|piece| self.pieces[*piece].range.start));
        }
        needed.extend(self.callers_of(&callees, |name| is_arrival(name) || imports.iter().any(|own| own == name)));

        let patchable = self.with_neighbours(&needed);
        let mut context = self.referrers_of(&patchable);
        context.extend(self.with_neighbours(&patchable));
        Some((patchable, context))
    }
}

/// Marks the pieces that need not be read or patched.
pub fn narrow(image: &Image, disassembler: &Disassembler, pieces: &mut [Piece], tracked: &[(u32, Tracked)]) {
    let size: u64 = image.code_ranges().map(|section| section.end - section.start).sum();
    let has = |section: &str| image.elf().is_some_and(|elf| elf.section_address(section).is_some());
    // Without names there is no telling where exceptions are caught, so every landing pad needs a probe.
    let hides_catches = has(".gcc_except_table") && !has(".symtab") && !image.imports().any(catches_exception);
    if size < LARGE_CODE || tracked.len() * PIECES_FOR_ONE_TRACKED > pieces.len() || hides_catches {
        return;
    }
    let Some((patchable, context)) = (Search { image, disassembler, pieces }).run(tracked) else { return };
    pieces.iter_mut().for_each(|piece| piece.role = Role::Unread);
    context.into_iter().for_each(|piece| pieces[piece].role = Role::Context);
    patchable.into_iter().for_each(|piece| pieces[piece].role = Role::Patchable);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_candidate_is_found_at_each_offset() {
        for start in [[0, CALL], [0, JUMP], [TWO_BYTE_OPCODE, 0x84], [LEA, 0x3d], CALL_THROUGH] {
            for offset in 0..195 {
                let (mut bytes, mut found) = ([0; 200], Vec::new());
                bytes[offset..offset + 2].copy_from_slice(&start);
                for_each_candidate(&bytes, false, |at, window| found.extend((window[..2] == start).then_some(at)));
                assert_eq!(found, [offset]);
            }
        }
    }
}
