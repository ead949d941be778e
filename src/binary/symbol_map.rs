//! Names for ranges of addresses that come from outside an ELF symbol table: kallsyms, and JIT compilers' map files.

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

    /// Lines of `START SIZE name`, in hex, as in `/tmp/perf-PID.map`.
    pub fn from_jit_map(text: &str) -> Self {
        let hex = |digits: &str| u64::from_str_radix(digits.trim_start_matches("0x"), 16).ok();
        Self::new(text.lines().filter_map(|line| {
            let (start, rest) = line.trim().split_once(' ')?;
            let (size, name) = rest.trim_start().split_once(' ')?;
            let start = hex(start)?;
            Some((start..start.checked_add(hex(size)?)?, name.trim_start()))
        }))
    }

    /// The functions in `/proc/kallsyms`, each reaching to the next symbol. Empty if it hides addresses.
    pub fn from_kallsyms(text: &str) -> Self {
        let mut symbols: Vec<KernelSymbol> = text.lines().filter_map(KernelSymbol::parse).collect();
        symbols.retain(|symbol| symbol.address != 0);
        symbols.sort_by_key(|symbol| symbol.address);
        let places = || symbols.chunk_by(|a, b| a.address == b.address);
        let ends = places().skip(1).map(|aliases| Some(aliases[0].address)).chain([None]);
        Self::new(places().zip(ends).filter_map(|(aliases, end)| {
            let functions = aliases.iter().filter(|symbol| symbol.is_function());
            let best = functions.max_by_key(|symbol| symbol.rank())?;
            // The last function of a module is followed by a gap of unknown size.
            let limit = best.address.saturating_add(1 << 18);
            Some((best.address..end.unwrap_or(limit).min(limit), best.name))
        }))
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn name_at(&self, address: u64) -> Option<&str> {
        let started = &self.entries[..self.entries.partition_point(|entry| entry.addresses.start <= address)];
        let candidates = started.iter().rev().take_while(|entry| entry.reach > address);
        let newest = candidates.filter(|entry| address < entry.addresses.end).max_by_key(|entry| entry.name.start)?;
        Some(&self.text[newest.name.clone()])
    }
}

/// The address of one symbol in the text of `/proc/kallsyms`.
pub fn kallsyms_address(text: &str, name: &str) -> Option<u64> {
    text.lines().filter_map(KernelSymbol::parse).find(|symbol| symbol.name == name).map(|symbol| symbol.address)
}

struct KernelSymbol<'a> {
    address: u64,
    kind: u8,
    name: &'a str,
}

impl<'a> KernelSymbol<'a> {
    /// `ADDRESS KIND name`, then a tab and the module if it is in one.
    fn parse(line: &'a str) -> Option<Self> {
        let digits = line.bytes().position(|byte| byte == b' ')?;
        let name = line.get(digits + 3..)?;
        let name = if name.ends_with(']') { name.split('\t').next()? } else { name };
        Some(Self { address: u64::from_str_radix(&line[..digits], 16).ok()?, kind: line.as_bytes()[digits + 1], name })
    }

    fn is_function(&self) -> bool {
        matches!(self.kind, b't' | b'T' | b'w' | b'W') && !matches!(self.name, "_etext" | "_einittext")
    }

    /// Among aliases perf prefers strong, then global, then fewer underscores, then longer names.
    fn rank(&self) -> impl Ord + use<> {
        let underscores = self.name.bytes().take_while(|&byte| byte == b'_').count();
        (self.kind != b'W', self.kind == b'T', std::cmp::Reverse(underscores), self.name.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn newer_jit_code_replaces_older() {
        let map = SymbolMap::from_jit_map("1010 10 old\n0x1000 0x100 new one\nnonsense\n1080 8 newest\r\n");
        let names = [0xfff, 0x1014, 0x1084, 0x1090, 0x1100].map(|address| map.name_at(address));
        assert_eq!(names, [None, Some("new one"), Some("newest"), Some("new one"), None]);
    }

    #[test]
    fn a_kernel_function_reaches_to_the_next_symbol() {
        let text = "1000 T _text\n1000 T startup\n9000 t probe\t[module]\n1040 t helper\n1080 D data\n";
        let map = SymbolMap::from_kallsyms(text);
        let names = [0x103f, 0x1040, 0x1080, 0x9001].map(|address| map.name_at(address));
        assert_eq!(names, [Some("startup"), Some("helper"), None, Some("probe")]);
        assert_eq!(kallsyms_address(text, "_text"), Some(0x1000));
        assert!(SymbolMap::from_kallsyms("0000 T _text\n0000 t hidden\n").is_empty());
    }
}
