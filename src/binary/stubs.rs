//! Names for the code that no sized symbol covers: PLT entries, and assembly that does not state its size.

use std::borrow::Cow;

use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget, SectionKind};
use rustc_hash::FxHashMap;

use crate::{Elf, ElfAddress, Machine, Symbol, SymbolKind, SymbolMap};

pub fn is_plt_section(name: &str) -> bool {
    name.starts_with(".plt") || name == ".iplt"
}

impl Elf {
    /// Complements [`Elf::function_at`]. `symbols` is this file, or its debug file. A PLT entry is named `callee@plt`.
    pub fn stubs(&self, symbols: &Elf) -> SymbolMap {
        let mut names = Vec::new();
        let Some(file) = self.object() else { return SymbolMap::default() };
        let code: Vec<&Symbol> = symbols.symbols().iter().filter(|symbol| symbol.is_code()).collect();
        let callees = slot_names(&file, &code);
        for section in file.sections().filter(|section| section.kind() == SectionKind::Text) {
            let (start, end) = (section.address(), section.address().saturating_add(section.size()));
            if section.name().is_ok_and(is_plt_section) {
                let jumps = jumps_through_slots(self.machine, start, section.data().unwrap_or_default());
                let ends = jumps.iter().skip(1).map(|(entry, _)| *entry).chain([end]);
                for ((entry, slot), end) in jumps.iter().zip(ends) {
                    names.extend(callees.get(slot).map(|name| (*entry..end, format!("{}@plt", crate::demangle(name)))));
                }
                continue;
            }
            let inside = &code[code.partition_point(|symbol| symbol.address.0 < start)..];
            let inside = &inside[..inside.partition_point(|symbol| symbol.address.0 < end)];
            // A stripped file has lost the symbols that would end an unsized one.
            for symbol in inside.iter().filter(|symbol| symbol.size == 0 && symbols.has_full_symbols()) {
                let next = inside.get(inside.partition_point(|other| other.address <= symbol.address));
                names.push((symbol.address.0..next.map_or(end, |next| next.address.0), symbol.name.to_string()));
            }
        }
        SymbolMap::new(names)
    }
}

/// The function whose address the loader stores in each slot of the GOT.
fn slot_names<'a>(file: &object::File<'a>, code: &[&'a Symbol]) -> FxHashMap<u64, Cow<'a, str>> {
    let resolvers: FxHashMap<ElfAddress, &str> = (code.iter().rev())
        .filter(|symbol| symbol.kind == SymbolKind::IndirectFunction)
        .map(|symbol| (symbol.address, symbol.name.as_str()))
        .collect();
    let table = file.dynamic_symbol_table();
    let name = |relocation: object::Relocation| match relocation.target() {
        RelocationTarget::Symbol(index) => {
            Some(String::from_utf8_lossy(table.as_ref()?.symbol_by_index(index).ok()?.name_bytes().ok()?))
        }
        _ => resolvers.get(&ElfAddress(relocation.addend() as u64)).map(|&name| name.into()),
    };
    file.dynamic_relocations().into_iter().flatten().filter_map(|(slot, how)| Some((slot, name(how)?))).collect()
}

/// Each entry's address, and the slot that it jumps through. Reading the code fits every linker's layout.
fn jumps_through_slots(machine: Machine, start: u64, code: &[u8]) -> Vec<(u64, u64)> {
    type SlotOf = fn(u64, &[u8]) -> Option<u64>;
    let (step, slot_of): (usize, SlotOf) = match machine {
        Machine::X86_64 => (8, x86_64_slot),
        Machine::Aarch64 => (4, aarch64_slot),
        Machine::Other => return Vec::new(),
    };
    let entry = |offset: usize| {
        let address = start.wrapping_add(offset as u64);
        Some((address, slot_of(address, &code[offset..])?))
    };
    (0..code.len()).step_by(step).filter_map(entry).collect()
}

/// `[endbr64] [bnd] jmp [rip + offset]`
fn x86_64_slot(address: u64, code: &[u8]) -> Option<u64> {
    let rest = code.strip_prefix(b"\xf3\x0f\x1e\xfa").unwrap_or(code);
    let rest = rest.strip_prefix(b"\xf2").unwrap_or(rest);
    let (offset, rest) = rest.strip_prefix(b"\xff\x25")?.split_first_chunk()?;
    Some(address.wrapping_add((code.len() - rest.len()) as u64).wrapping_add_signed(i32::from_le_bytes(*offset).into()))
}

/// `adrp x16, page; ldr x17, [x16, offset]`
fn aarch64_slot(address: u64, code: &[u8]) -> Option<u64> {
    let [adrp, load] = code.as_chunks().0.first_chunk()?.map(u32::from_le_bytes);
    if adrp & 0x9f00_001f != 0x9000_0010 || load & 0xffc0_03ff != 0xf940_0211 {
        return None;
    }
    let pages = (((adrp >> 5 & 0x7ffff) << 2 | adrp >> 29 & 3) << 11) as i32 >> 11;
    Some((address & !0xfff).wrapping_add_signed((i64::from(pages) << 12) + i64::from(load >> 10 & 0xfff) * 8))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_aarch64_entry_names_its_slot() {
        // adrp x16, 0x20000; ldr x17, [x16, #8]; add x16, x16, #8; br x17
        let code = [0x9000_0110u32, 0xf940_0611, 0x9100_2210, 0xd61f_0220].map(u32::to_le_bytes).concat();
        assert_eq!(jumps_through_slots(Machine::Aarch64, 0x600, &code), [(0x600, 0x20008)]);
    }
}
