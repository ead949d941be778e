//! The x86-64 instructions of a function or region, and the jumps between them.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{ElfAddress, Image, Region, Symbol};

const MAX_TABLE_ENTRIES: u64 = 1 << 16;

#[derive(Clone, Debug, Default)]
pub struct Listing {
    /// In order of address, but that cold parts come last.
    pub instructions: Vec<Instruction>,
    /// Where each indirect jump may go, as far as its table can be found.
    pub jump_tables: FxHashMap<u64, Vec<u64>>,
}

/// Whether the next instruction can run after this one.
pub fn falls_through(instruction: &Instruction) -> bool {
    use FlowControl::{Exception, IndirectBranch, Return, UnconditionalBranch};
    !matches!(instruction.flow_control(), UnconditionalBranch | IndirectBranch | Return | Exception)
        && instruction.mnemonic() != Mnemonic::Hlt
}

/// Where a direct jump goes, conditional or not.
pub fn jump_target(instruction: &Instruction) -> Option<u64> {
    (instruction.op0_kind() == OpKind::NearBranch64 && !instruction.is_call_near())
        .then(|| instruction.near_branch_target())
}

/// The function that a compiler split this symbol from: `f` for `f.cold` and `f.cold.1`, and for BOLT's `f.warm`.
pub fn cold_parent(name: &str) -> Option<&str> {
    let (parent, rest) =
        name.contains('.').then(|| name.rsplit_once(".cold").or_else(|| name.rsplit_once(".warm")))??;
    rest.chars().all(|c| c == '.' || c.is_ascii_digit()).then_some(parent)
}

impl Listing {
    fn successors(&self, instruction: &Instruction) -> impl Iterator<Item = u64> {
        let table = self.jump_tables.get(&instruction.ip()).into_iter().flatten().copied();
        falls_through(instruction)
            .then(|| instruction.next_ip())
            .into_iter()
            .chain(jump_target(instruction))
            .chain(table)
    }

    /// Every address that one of the instructions jumps to.
    fn jump_targets(&self) -> impl Iterator<Item = u64> {
        self.instructions.iter().filter_map(jump_target).chain(self.jump_tables.values().flatten().copied())
    }

    /// The number of each instruction's basic block, from 0. A call does not end a block.
    pub fn blocks(&self) -> Vec<u32> {
        let targets: FxHashSet<u64> = self.jump_targets().collect();
        let starts_block = |pair: &[Instruction]| {
            let continues =
                falls_through(&pair[0]) && jump_target(&pair[0]).is_none() && pair[0].next_ip() == pair[1].ip();
            u32::from(!continues || targets.contains(&pair[1].ip()))
        };
        let starts = std::iter::once(0).chain(self.instructions.windows(2).map(starts_block));
        let number = |block: &mut u32, starts: u32| {
            *block += starts;
            Some(*block)
        };
        starts.scan(0, number).take(self.instructions.len()).collect()
    }
}

#[inline]
fn decode_into(decoder: &mut Decoder, instruction: &mut Instruction) {
    let (position, address) = (decoder.position(), decoder.ip());
    decoder.decode_out(instruction);
    if instruction.is_invalid() {
        instruction.set_len(1);
        instruction.set_next_ip(address + 1);
        decoder.set_position(position + 1).expect("there was a byte to decode");
        decoder.set_ip(address + 1);
    }
}

/// Lists the functions of one binary.
pub struct Disassembler<'a> {
    pub image: &'a Image<'a>,
    cold_parts: FxHashMap<&'a str, Vec<&'a Symbol>>,
}

impl<'a> Disassembler<'a> {
    pub fn new(image: &'a Image<'a>) -> Self {
        let mut cold_parts: FxHashMap<&str, Vec<&Symbol>> = FxHashMap::default();
        for symbol in image.elf().map(|elf| elf.symbols()).unwrap_or_default().iter().filter(|symbol| symbol.is_code())
        {
            if let Some(parent) = cold_parent(&symbol.name) {
                cold_parts.entry(parent).or_default().push(symbol);
            }
        }
        Self { image, cold_parts }
    }

    /// Every instruction that starts in `range`, one after another. A byte that starts none is an invalid instruction.
    pub fn sweep(&self, range: Range<u64>) -> impl Iterator<Item = Instruction> + use<'a> {
        let mut decoder = self.decoder_at(range.start);
        std::iter::from_fn(move || {
            let mut instruction = (decoder.ip() < range.end && decoder.can_decode()).then(Instruction::default)?;
            decode_into(&mut decoder, &mut instruction);
            Some(instruction)
        })
    }

    fn decoder_at(&self, address: u64) -> Decoder<'a> {
        Decoder::with_ip(64, self.image.code_at(ElfAddress(address)).unwrap_or_default(), address, DecoderOptions::NONE)
    }

    fn sized_symbol(&self, address: u64) -> Option<&'a Symbol> {
        self.image.elf()?.function_at(ElfAddress(address))
    }

    /// The function around `address`, by its symbol or else its unwind entry.
    pub fn extent(&self, address: ElfAddress) -> Option<Range<u64>> {
        let by_symbol = self.sized_symbol(address.0).map(|s| s.address.0..s.address.0.saturating_add(s.size));
        by_symbol.or_else(|| self.image.frames().around(address))
    }

    /// Code without symbols, from its start to its end.
    pub fn all_of(&self, range: Range<u64>) -> Listing {
        let mut listing = Listing::default();
        listing.instructions.reserve(range.end.saturating_sub(range.start).min(1 << 16) as usize / 3);
        let mut decoder = self.decoder_at(range.start);
        // Copying an instruction that has just been decoded takes as long as decoding it.
        while decoder.ip() < range.end && decoder.can_decode() {
            let position = listing.instructions.len();
            listing.instructions.push(Instruction::default());
            decode_into(&mut decoder, &mut listing.instructions[position]);
        }
        self.find_tables(&mut listing, |target| range.contains(&target));
        listing
    }

    /// The function at `start`, with its cold parts. A label without a size is followed to its returns.
    pub fn function(&self, start: ElfAddress) -> Listing {
        let Some(body) = self.extent(start).filter(|extent| extent.start == start.0) else {
            return self.follow(start.0);
        };
        let mut listing = Listing { instructions: self.sweep(body.clone()).collect(), ..Listing::default() };
        let named = self.sized_symbol(start.0).and_then(|symbol| self.cold_parts.get(symbol.name.as_str()));
        // Static functions of several files can share a name; then only the jumps tell whose part it is.
        let only_named =
            named.filter(|parts| parts.len() == 1).and_then(|parts| self.cold_part(parts[0].address.0, &body));
        let mut parts = vec![body.clone()];
        let mut next = only_named;
        loop {
            if let Some(part) = next.take() {
                listing.instructions.extend(self.sweep(part.clone()));
                parts.push(part);
            }
            let is_listed = |target: u64| parts.iter().any(|part| part.contains(&target));
            self.find_tables(&mut listing, |target| is_listed(target) || self.cold_part(target, &body).is_some());
            let pads = self.image.elf().map(|elf| self.image.frames().handlers(elf, start)).unwrap_or_default();
            let targets = listing.jump_targets().chain(pads.iter().map(|handler| handler.landing_pad.0));
            next = targets.filter(|target| !is_listed(*target)).find_map(|target| self.cold_part(target, &body));
            if next.is_none() {
                return listing;
            }
        }
    }

    /// The cold part around `target`, where a jump from `body` to it is not a tail call.
    fn cold_part(&self, target: u64, body: &Range<u64>) -> Option<Range<u64>> {
        let part = self
            .extent(ElfAddress(target))
            .filter(|part| part != body && self.image.code_at(ElfAddress(target)).is_some())?;
        let is_cold = match self.sized_symbol(target) {
            Some(symbol) => cold_parent(&symbol.name).is_some(),
            None if self.image.is_plt(ElfAddress(target)) => false,
            None => {
                let jumps_back = |i: Instruction| jump_target(&i).is_some_and(|to| to > body.start && to < body.end);
                let (frames, start) = (self.image.frames(), ElfAddress(part.start));
                // The compiler writes a cold part after its function, and the linker moves it ahead of all the rest.
                part.start < body.start && frames.are_consecutive(ElfAddress(body.start), start)
                    || frames.is_frameless(start) == Some(false)
                    || self.sweep(part.clone()).any(jumps_back)
            }
        };
        is_cold.then_some(part)
    }

    /// Everything that can be reached from `start` without a call, or a jump into another function.
    fn follow(&self, start: u64) -> Listing {
        let home = self.extent(ElfAddress(start));
        let is_own = |address: u64| {
            let extent = self.extent(ElfAddress(address));
            self.image.code_at(ElfAddress(address)).is_some() && (extent.is_none() || extent == home)
        };
        let (mut found, mut pending, mut listing) = (BTreeMap::new(), vec![start], Listing::default());
        while !pending.is_empty() {
            while let Some(address) = pending.pop() {
                if !found.contains_key(&address)
                    && is_own(address)
                    && let Some(instruction) = self.sweep(address..u64::MAX).next()
                {
                    pending.extend(listing.successors(&instruction));
                    found.insert(address, instruction);
                }
            }
            listing.instructions = found.values().copied().collect();
            self.find_tables(&mut listing, is_own);
            pending.extend(listing.jump_tables.values().flatten().filter(|target| !found.contains_key(target)));
        }
        listing
    }

    /// From the first `begin` to the last `end`, and the blocks elsewhere that lie on the way between them.
    pub fn region(&self, region: &Region) -> Listing {
        let (Some(first), Some(last)) = (region.begins.iter().min(), region.ends.iter().max()) else {
            return Listing::default();
        };
        let mut listing = self.all_of(first.0..last.0);
        let mut listed: FxHashSet<u64> = listing.instructions.iter().map(Instruction::ip).collect();
        for begin in &region.begins {
            let function = self.function(self.extent(*begin).map_or(*begin, |extent| ElfAddress(extent.start)));
            let between = on_the_way(&function, begin.0, &region.ends);
            listing
                .instructions
                .extend(function.instructions.iter().filter(|i| between.contains(&i.ip()) && listed.insert(i.ip())));
            listing.jump_tables.extend(function.jump_tables);
        }
        listing
    }

    /// Reads the table behind each indirect jump: offsets from its own start, or addresses.
    fn find_tables(&self, listing: &mut Listing, is_own: impl Fn(u64) -> bool) {
        let is_computed = |i: &Instruction| i.is_jmp_near_indirect() && !i.is_ip_rel_memory_operand();
        if !listing.instructions.iter().any(is_computed) {
            return;
        }
        let table_of = |i: &Instruction| match i.mnemonic() {
            Mnemonic::Lea if i.is_ip_rel_memory_operand() => Some(i.memory_displacement64()),
            _ => (i.memory_base() == Register::None && i.memory_index_scale() == 8).then(|| i.memory_displacement64()),
        };
        let starts: FxHashSet<u64> = listing.instructions.iter().filter_map(table_of).collect();
        let read = |table: u64| {
            let entries = |size: u64| (0..MAX_TABLE_ENTRIES).map(move |at| table.wrapping_add(at * size));
            let own = |size| entries(size).take_while(|at| *at == table || !starts.contains(at)).map(ElfAddress);
            let absolute = own(8).map_while(|at| self.image.pointer_at(at).map(|to| to.0).filter(|to| is_own(*to)));
            let relative = own(4).map_while(|at| {
                let (offset, _) = self.image.read(at, 4).filter(|(offset, _)| *offset != 0)?;
                Some(table.wrapping_add(offset as i32 as u64)).filter(|to| is_own(*to))
            });
            Some(absolute.collect::<Vec<u64>>())
                .filter(|targets| !targets.is_empty())
                .unwrap_or_else(|| relative.collect())
        };
        let mut nearest: Vec<u64> = Vec::new();
        for instruction in &listing.instructions {
            if let Some(targets) = table_of(instruction).map(read).filter(|targets| !targets.is_empty()) {
                nearest.extend(targets);
            }
            // Tables whose address is loaded ahead of a loop all go to the first jump after them.
            if is_computed(instruction) && !nearest.is_empty() {
                listing.jump_tables.insert(instruction.ip(), std::mem::take(&mut nearest));
            }
        }
        if let Some(last) = listing.instructions.iter().rfind(|i| is_computed(i)).filter(|_| !nearest.is_empty()) {
            listing.jump_tables.entry(last.ip()).or_default().extend(nearest);
        }
    }
}

/// The instructions that `begin` reaches before any of `ends`, and that go on to reach one.
fn on_the_way(function: &Listing, begin: u64, ends: &[ElfAddress]) -> FxHashSet<u64> {
    let by_address: FxHashMap<u64, &Instruction> = function.instructions.iter().map(|i| (i.ip(), i)).collect();
    let (mut predecessors, mut pending) = (FxHashMap::<u64, Vec<u64>>::default(), vec![begin]);
    let mut reached = FxHashSet::default();
    while let Some(address) = pending.pop() {
        if !ends.contains(&ElfAddress(address))
            && reached.insert(address)
            && let Some(instruction) = by_address.get(&address)
        {
            for next in function.successors(instruction) {
                predecessors.entry(next).or_default().push(address);
                pending.push(next);
            }
        }
    }
    let (mut between, mut pending) = (FxHashSet::default(), ends.iter().map(|end| end.0).collect::<Vec<_>>());
    while let Some(address) = pending.pop() {
        pending.extend(predecessors.get(&address).into_iter().flatten().filter(|before| between.insert(**before)));
    }
    between
}
