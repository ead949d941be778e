//! The instructions of a binary, with the ways in which control can arrive at each.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};

use super::pieces::{Piece, Role};
use crate::{Disassembler, ElfAddress, Image, falls_through, jump_target};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    /// Between functions or after a jump, where nothing runs it.
    Padding,
    Call,
    Return,
    /// Direct, with a displacement of 8 or 32 bits; conditional or not.
    ShortJump,
    NearJump,
    IndirectJump,
}

#[derive(Clone, Copy)]
pub struct Slot {
    pub address: u64,
    pub length: u8,
    pub kind: Kind,
    pub falls_through: bool,
    /// Control can arrive here in a way that cannot be redirected: by a call, a return, a table or an exception.
    pub anchored: bool,
    /// It must stay as it is, and where it is.
    pub pinned: bool,
    pub is_jump_target: bool,
    /// Its address is stored or computed somewhere.
    pub is_pointed_to: bool,
    /// It is in one of [`Code::loops`].
    pub is_in_loop: bool,
}

impl Slot {
    pub fn end(&self) -> u64 {
        self.address + u64::from(self.length)
    }
}

pub struct Code<'a> {
    pub image: &'a Image<'a>,
    /// In order of address.
    pub slots: Vec<Slot>,
    /// Functions and parts of functions, which do not overlap, as ranges of slots.
    pub units: Vec<Range<usize>>,
    /// For each `BUCKET` slots, the first unit that ends past their start.
    first_units: Vec<u32>,
    /// For each `BUCKET` bytes from the first slot on, the first slot that ends past their start.
    buckets: Vec<u32>,
    /// Direct jumps as (target, source), in order.
    pub jumps: Vec<(usize, usize)>,
    /// For each `BUCKET` slots, the position of the first jump whose target is not before them.
    first_jumps: Vec<u32>,
    /// The short loops that make no call and can be moved whole, in order. A jump more in each turn would slow them.
    pub loops: Vec<Range<usize>>,
    pub landing_pads: Vec<usize>,
    /// Whether it holds all of the binary's code, and all may be patched.
    pub is_whole: bool,
}

const BUCKET: u64 = 32;
const MAX_LOOP_SLOTS: usize = 64;
/// A jump reaches no further.
const MAX_SPAN: u64 = 1 << 31;
/// The longest jump table that is looked for, and the longest table of offsets between labels.
const MAX_TABLE_BYTES: u64 = 256 << 10;
const MAX_LABEL_TABLE_BYTES: u64 = 16 << 10;
/// So many pieces are decoded between two looks for a cancellation.
const PIECES_AT_ONCE: usize = 1024;
/// A jump table has ended once this many entries in a row lead into other functions.
const MAX_STRAY_ENTRIES: u32 = 64;

fn is_filler(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
}

fn slot(i: &Instruction) -> Slot {
    let kind = match i.flow_control() {
        _ if i.is_jmp_short() || i.is_jcc_short() => Kind::ShortJump,
        _ if i.is_jmp_near() || i.is_jcc_near() => Kind::NearJump,
        _ if i.is_call_near() || i.is_call_near_indirect() => Kind::Call,
        _ if i.is_jmp_near_indirect() => Kind::IndirectJump,
        FlowControl::Return if i.mnemonic() == Mnemonic::Ret => Kind::Return,
        _ => Kind::Plain,
    };
    // System calls stay where unwinders and signal handlers expect them; `jrcxz` and `loop` have no long form.
    let is_movable = kind != Kind::Plain
        || i.flow_control() == FlowControl::Next
        || matches!(i.mnemonic(), Mnemonic::Ud2 | Mnemonic::Hlt);
    Slot {
        address: i.ip(),
        length: i.len() as u8,
        kind,
        falls_through: falls_through(i),
        anchored: false,
        pinned: !is_movable,
        is_jump_target: false,
        is_pointed_to: false,
        is_in_loop: false,
    }
}

/// What decoding finds out about addresses, before there are slots for all of them.
#[derive(Default)]
struct References {
    jumps: Vec<(u64, usize)>,
    anchors: Vec<u64>,
    pointers: Vec<u64>,
    fillers: Vec<usize>,
    switches: Vec<Switch>,
}

/// A function with a computed jump, and the addresses that it computes.
struct Switch {
    function: Range<u64>,
    /// Those inside it.
    labels: Vec<u64>,
    /// The others, each of which may be that of a jump table.
    tables: Vec<u64>,
}

impl<'a> Code<'a> {
    /// `None` if it is too large for a jump to cross, or if the work is cancelled.
    pub fn read(disassembler: &Disassembler<'a>, pieces: &[Piece], is_cancelled: &dyn Fn() -> bool) -> Option<Self> {
        let image = disassembler.image;
        let mut code = Self {
            image,
            slots: Vec::new(),
            units: Vec::new(),
            first_units: Vec::new(),
            buckets: Vec::new(),
            jumps: Vec::new(),
            first_jumps: Vec::new(),
            loops: Vec::new(),
            landing_pads: Vec::new(),
            is_whole: pieces.iter().all(|piece| piece.role == Role::Patchable),
        };
        let mut references = References::default();
        let symbols = image.elf()?.symbols().iter().filter(|symbol| symbol.is_code());
        references.anchors.extend(symbols.map(|symbol| symbol.address.0));
        for some in pieces.chunks(PIECES_AT_ONCE) {
            if is_cancelled() {
                return None;
            }
            for piece in some.iter().filter(|piece| piece.role != Role::Unread) {
                code.decode(disassembler, piece, &mut references);
            }
        }
        references.anchors.extend(code.table_targets(&references.switches));
        references.pointers.extend(image.stored_pointers().iter().map(|target| target.0));
        code.index()?;
        code.resolve(references);
        code.find_loops();
        Some(code)
    }

    /// Adds the instructions of a function, or of a gap between functions.
    fn decode(&mut self, disassembler: &Disassembler, piece: &Piece, found: &mut References) {
        let (range, is_function) = (piece.range.clone(), piece.is_function);
        let (first, listing) = (self.slots.len(), disassembler.all_of(range.clone()));
        let instructions = &listing.instructions;
        let is_sound = instructions.last().is_some_and(|last| last.next_ip() == range.end)
            && instructions.iter().all(|i| if is_function { !i.is_invalid() } else { is_filler(i) });
        let may_change = is_sound && piece.role == Role::Patchable;
        let (mut labels, mut tables) = (Vec::new(), Vec::new());
        for i in instructions.iter().filter(|i| i.next_ip() <= range.end) {
            let (at, mut slot) = (self.slots.len(), slot(i));
            slot.pinned |= !may_change;
            match jump_target(i) {
                Some(target) if !slot.pinned => found.jumps.push((target, at)),
                _ if i.op0_kind() == OpKind::NearBranch64 => found.anchors.push(i.near_branch_target()),
                _ if may_change && is_filler(i) => found.fillers.push(at),
                _ if i.mnemonic() == Mnemonic::Lea && i.is_ip_rel_memory_operand() => {
                    let target = i.memory_displacement64();
                    found.pointers.push(target);
                    if range.contains(&target) { labels.push(target) } else { tables.push(target) }
                }
                _ if !self.image.is_position_independent() => {
                    found.pointers.extend((0..i.op_count()).filter_map(|operand| i.try_immediate(operand).ok()));
                }
                _ => {}
            }
            if slot.kind == Kind::Call {
                found.anchors.push(i.next_ip());
            }
            self.slots.push(slot);
        }
        if instructions.iter().any(Instruction::is_jmp_near_indirect) {
            found.anchors.extend(listing.jump_tables.into_values().flatten());
            labels.sort_unstable();
            labels.dedup();
            tables.sort_unstable();
            tables.dedup();
            found.switches.push(Switch { function: range, labels, tables });
        }
        if is_function && first < self.slots.len() {
            self.slots[first].anchored = true;
            self.units.push(first..self.slots.len());
        }
    }

    /// More places that a computed jump may reach: those of tables that also lead out of the function, and of
    /// tables of offsets from one of its labels.
    fn table_targets(&self, switches: &[Switch]) -> Vec<u64> {
        // The entries from `table` to `end`, as offsets from `base`.
        let entries = |table: u64, end: u64, base: u64| {
            let offsets = (table..end).step_by(4).map_while(|at| self.image.read(ElfAddress(at), 4));
            offsets.map(move |(offset, _)| base.wrapping_add(offset as i32 as u64))
        };
        // Each table ends where the next starts, so no entry is read for more than a few of them.
        let mut starts = Vec::new();
        for Switch { function, tables, .. } in switches {
            let leads_inside = |at: &&u64| entries(**at, at.saturating_add(4), **at).any(|to| function.contains(&to));
            starts.extend(tables.iter().filter(leads_inside));
        }
        starts.sort_unstable();

        let mut targets = Vec::new();
        for Switch { function, labels, tables } in switches {
            for (position, &table) in tables.iter().enumerate() {
                let next_starts =
                    [tables.get(position + 1), starts.get(starts.partition_point(|start| *start <= table))];
                let end =
                    next_starts.into_iter().flatten().fold(table.saturating_add(MAX_TABLE_BYTES), |a, b| a.min(*b));
                let is_code = |target: &u64| self.image.code_at(ElfAddress(*target)).is_some();
                // Reading on past a table's end finds addresses that mean nothing, so only whole functions' parts count.
                let mut strays = 0;
                for target in entries(table, end, table).take_while(is_code) {
                    if function.contains(&target) || self.is_fragment(target) {
                        targets.push(target);
                        strays = 0;
                    } else if strays == MAX_STRAY_ENTRIES {
                        break;
                    } else {
                        strays += 1;
                    }
                }
                for label in labels {
                    let end = table.saturating_add(MAX_LABEL_TABLE_BYTES);
                    targets.extend(entries(table, end, *label).take_while(|to| function.contains(to)));
                }
            }
        }
        targets
    }

    fn is_fragment(&self, address: u64) -> bool {
        let symbol = self.image.elf().and_then(|elf| elf.function_at(ElfAddress(address)));
        symbol.is_none_or(|symbol| crate::cold_parent(&symbol.name).is_some())
    }

    fn index(&mut self) -> Option<()> {
        let start = self.slots.first().map_or(0, |first| first.address);
        for (at, slot) in (0..).zip(&self.slots) {
            let span = slot.end().checked_sub(start).filter(|span| *span < MAX_SPAN)?;
            self.buckets.resize(self.buckets.len().max(span.div_ceil(BUCKET) as usize), at);
        }
        for (position, unit) in (0..).zip(&self.units) {
            self.first_units.resize(unit.end.div_ceil(BUCKET as usize), position);
        }
        Some(())
    }

    fn resolve(&mut self, references: References) {
        for (target, source) in references.jumps {
            match (self.at(target), self.around(target)) {
                (Some(at), _) => self.jumps.push((at, source)),
                // As when a jump skips a `lock` prefix.
                (None, Some(at)) => self.slots[at].pinned = true,
                (None, None) => {}
            }
        }
        self.jumps.sort_unstable();
        for (position, &(target, _)) in (0..).zip(&self.jumps) {
            self.slots[target].is_jump_target = true;
            self.first_jumps.resize(target / BUCKET as usize + 1, position);
        }
        let starts = self.units.iter().map(|unit| ElfAddress(self.slots[unit.start].address));
        let handlers = starts
            .flat_map(|start| self.image.elf().map(|elf| self.image.frames().handlers(elf, start)).unwrap_or_default());
        self.landing_pads = handlers.filter_map(|handler| self.at(handler.landing_pad.0)).collect();
        self.landing_pads.sort_unstable();
        self.landing_pads.dedup();
        let anchors: Vec<usize> = references.anchors.iter().filter_map(|address| self.at(*address)).collect();
        anchors.iter().chain(&self.landing_pads).for_each(|at| self.slots[*at].anchored = true);
        for address in references.pointers {
            if let Some(at) = self.at(address) {
                (self.slots[at].anchored, self.slots[at].is_pointed_to) = (true, true);
            }
        }
        for at in references.fillers {
            let Slot { anchored, is_jump_target, .. } = self.slots[at];
            if !anchored && !is_jump_target && !self.is_fallen_into(at) {
                self.slots[at] = Slot { kind: Kind::Padding, falls_through: false, pinned: false, ..self.slots[at] };
            }
        }
        // Code with no way in that can be seen has one that cannot.
        for at in 0..self.slots.len() {
            let slot = self.slots[at];
            self.slots[at].anchored |= slot.kind != Kind::Padding && !slot.is_jump_target && !self.is_fallen_into(at);
        }
    }

    fn find_loops(&mut self) {
        let is_movable = |at: usize| !self.slots[at].pinned && self.slots[at].kind != Kind::Call;
        let runs_on = |at: usize| is_movable(at) && self.is_fallen_into(at + 1) && !self.slots[at + 1].anchored;
        let backwards = self.jumps.iter().filter(|(head, end)| (*head..head + MAX_LOOP_SLOTS).contains(end));
        let loops = backwards.filter(|(head, end)| (*head..*end).all(runs_on) && is_movable(*end));
        self.loops = loops.map(|(head, end)| *head..end + 1).collect();
        self.loops.iter().for_each(|body| self.slots[body.clone()].iter_mut().for_each(|slot| slot.is_in_loop = true));
    }

    fn around(&self, address: u64) -> Option<usize> {
        let first = *self.buckets.get((address.checked_sub(self.slots.first()?.address)? / BUCKET) as usize)? as usize;
        (first..self.slots.len())
            .find(|at| self.slots[*at].end() > address)
            .filter(|at| self.slots[*at].address <= address)
    }

    /// The slot of the instruction that starts at `address`.
    pub fn at(&self, address: u64) -> Option<usize> {
        self.around(address).filter(|at| self.slots[*at].address == address)
    }

    pub fn unit_of(&self, at: usize) -> Option<usize> {
        let first = *self.first_units.get(at / BUCKET as usize)? as usize;
        (first..self.units.len()).find(|unit| self.units[*unit].end > at).filter(|unit| self.units[*unit].start <= at)
    }

    /// Whether the slot starts where the one before it ends.
    pub fn adjoins(&self, at: usize) -> bool {
        at > 0 && at < self.slots.len() && self.slots[at - 1].end() == self.slots[at].address
    }

    pub fn is_fallen_into(&self, at: usize) -> bool {
        self.adjoins(at) && self.slots[at - 1].falls_through
    }

    /// Whether the slot is the first of a loop that is in no other.
    pub fn starts_loop(&self, at: usize) -> bool {
        self.slots[at].is_in_loop && !(self.adjoins(at) && self.slots[at - 1].is_in_loop)
    }

    pub fn jumps_to(&self, target: usize) -> impl Iterator<Item = usize> {
        let first = self.slots[target].is_jump_target.then(|| self.first_jumps[target / BUCKET as usize] as usize);
        let from_first = self.jumps[first.unwrap_or(self.jumps.len())..].iter().skip_while(move |(to, _)| *to < target);
        from_first.take_while(move |(to, _)| *to == target).map(|(_, source)| *source)
    }

    pub fn bytes(&self, at: usize) -> &'a [u8] {
        let slot = self.slots[at];
        &self.image.code_at(ElfAddress(slot.address)).unwrap_or_default()[..slot.length.into()]
    }

    pub fn instruction(&self, at: usize) -> Instruction {
        Decoder::with_ip(64, self.bytes(at), self.slots[at].address, DecoderOptions::NONE).decode()
    }
}
