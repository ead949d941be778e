//! The `.perf.label` section: entries of an 8-byte address, a name and a NUL, unaligned.

use std::collections::BTreeMap;

use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use rustc_hash::FxHashMap;

use crate::{Elf, ElfAddress, SymbolKind};

pub const LABEL_SECTION: &str = ".perf.label";

/// One copy of a label. The compiler may have made several.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label {
    pub address: ElfAddress,
    pub name: String,
}

/// The region that `x_begin` and `x_end` make.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LabelledRegion {
    /// `x_begin..x_end`.
    pub name: String,
    /// The first copy of `x_begin`.
    pub begin: ElfAddress,
    /// The last copy of `x_end`.
    pub end: ElfAddress,
}

impl Elf {
    /// Every copy of every label, by address.
    pub fn labels(&self) -> &[Label] {
        self.labels.get_or_init(|| self.object().map(|file| read_labels(&file)).unwrap_or_default())
    }

    /// The labels, and the untyped symbols that stand for labels in assembly files, by address.
    pub fn all_labels(&self) -> Vec<Label> {
        let symbols = self.symbols().iter().filter(|symbol| symbol.kind == SymbolKind::CodeLabel);
        let symbols = symbols.map(|symbol| Label { address: symbol.address, name: symbol.name.to_string() });
        let mut all: Vec<Label> = self.labels().iter().cloned().chain(symbols).collect();
        all.sort();
        all.dedup();
        all
    }
}

/// Pairs the labels, which are in address order.
pub fn labelled_regions(labels: &[Label]) -> Vec<LabelledRegion> {
    let ends: BTreeMap<&str, ElfAddress> =
        labels.iter().filter_map(|label| Some((label.name.strip_suffix("_end")?, label.address))).collect();
    let begins: BTreeMap<&str, ElfAddress> =
        labels.iter().rev().filter_map(|label| Some((label.name.strip_suffix("_begin")?, label.address))).collect();
    let region = |(stem, begin)| {
        Some(LabelledRegion { name: format!("{stem}_begin..{stem}_end"), begin, end: *ends.get(stem)? })
    };
    begins.into_iter().filter_map(region).collect()
}

fn read_labels(file: &object::File<'_>) -> Vec<Label> {
    let is_object = file.kind() == object::ObjectKind::Relocatable;
    let mut labels = Vec::new();
    for section in file.sections().filter(|section| section.name() == Ok(LABEL_SECTION)) {
        let Ok(data) = section.uncompressed_data() else { continue };
        let relocated: FxHashMap<u64, u64> = if is_object {
            section.relocations().filter_map(|(at, r)| Some((at, value_of(&r, file.symbol_table())?))).collect()
        } else {
            // A section that is not loaded has the address 0, and its entries are final.
            let loaded = (section.address() != 0).then(|| file.dynamic_relocations()).flatten();
            let relocations = loaded.into_iter().flatten().filter_map(|(at, relocation)| {
                let offset = at.checked_sub(section.address()).filter(|offset| *offset < section.size())?;
                Some((offset, value_of(&relocation, file.dynamic_symbol_table())?))
            });
            relocations.collect()
        };
        for (offset, stored, name) in entries(&data) {
            let address = relocated.get(&offset).copied().unwrap_or(stored);
            // A linker leaves 0 or all ones for code that it dropped.
            if is_object || address != 0 && address < u64::MAX - 1 {
                labels.push(Label { address: ElfAddress(address), name });
            }
        }
    }
    labels.sort();
    labels.dedup();
    labels
}

fn value_of(relocation: &object::Relocation, symbols: Option<object::SymbolTable<'_, '_>>) -> Option<u64> {
    if relocation.has_implicit_addend() {
        return None;
    }
    let base = match relocation.target() {
        RelocationTarget::Symbol(index) => symbols?.symbol_by_index(index).ok()?.address(),
        _ => 0,
    };
    Some(base.wrapping_add_signed(relocation.addend()))
}

/// Each whole entry: its offset, its stored address and its name.
fn entries(data: &[u8]) -> impl Iterator<Item = (u64, u64, String)> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let (address, rest) = data.get(offset..)?.split_first_chunk::<8>()?;
        let name = &rest[..rest.iter().position(|byte| *byte == 0)?];
        let entry = (offset as u64, u64::from_le_bytes(*address), String::from_utf8_lossy(name).into_owned());
        offset += address.len() + name.len() + 1;
        Some(entry)
    })
    .filter(|(_, _, name)| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_unaligned_and_a_cut_one_is_dropped() {
        let data =
            [&7u64.to_le_bytes()[..], b"ab\0", &9u64.to_le_bytes(), b"c\0", &1u64.to_le_bytes(), b"cut"].concat();
        assert_eq!(entries(&data).collect::<Vec<_>>(), [(0, 7, "ab".into()), (11, 9, "c".into())]);
    }

    #[test]
    fn a_region_spans_all_copies_of_its_labels() {
        let labels = [(1, "x_begin"), (2, "x_end"), (3, "x_begin"), (4, "x_end"), (5, "y_begin")]
            .map(|(address, name)| Label { address: ElfAddress(address), name: name.into() });
        let whole = LabelledRegion { name: "x_begin..x_end".into(), begin: ElfAddress(1), end: ElfAddress(4) };
        assert_eq!(labelled_regions(&labels), [whole]);
    }
}
