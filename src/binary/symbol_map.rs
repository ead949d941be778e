//! Names for ranges of addresses that come from outside an ELF symbol table, such as those of PLT entries.

use std::ops::Range;

struct Entry {
    addresses: Range<u64>,
    /// Where it is in `SymbolMap::text`. Names are stored in order, so this also tells which entry is newer.
    name: Range<usize>,
    /// The highest end among this entry and those before it.
    reach: u64,
}

#[derive(Default)]
pub struct SymbolMap {
    text: String,
    entries: Vec<Entry>,
}

impl SymbolMap {
    /// Where ranges overlap, the one listed later wins.
    pub fn new(names: impl IntoIterator<Item = (Range<u64>, impl AsRef<str>)>) -> Self {
        let mut map = Self::default();
        for (addresses, name) in names {
            let start = map.text.len();
            map.text.push_str(name.as_ref());
            map.entries.push(Entry { addresses, name: start..map.text.len(), reach: 0 });
        }
        map.entries.sort_by_key(|entry| entry.addresses.start);
        let mut reach = 0;
        for entry in &mut map.entries {
            reach = entry.addresses.end.max(reach);
            entry.reach = reach;
        }
        map
    }

    /// The name at an address, and where what it names starts.
    pub fn find(&self, address: u64) -> Option<(&str, u64)> {
        let started = &self.entries[..self.entries.partition_point(|entry| entry.addresses.start <= address)];
        let candidates = started.iter().rev().take_while(|entry| entry.reach > address);
        let newest = candidates.filter(|entry| address < entry.addresses.end).max_by_key(|entry| entry.name.start)?;
        Some((&self.text[newest.name.clone()], newest.addresses.start))
    }
}
