//! Names for ranges of addresses that come from outside an ELF symbol table: kallsyms, and PLT entries.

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

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The name at an address, and where what it names starts.
    pub fn find(&self, address: u64) -> Option<(&str, u64)> {
        let started = &self.entries[..self.entries.partition_point(|entry| entry.addresses.start <= address)];
        let candidates = started.iter().rev().take_while(|entry| entry.reach > address);
        let newest = candidates.filter(|entry| address < entry.addresses.end).max_by_key(|entry| entry.name.start)?;
        Some((&self.text[newest.name.clone()], newest.addresses.start))
    }
}

/// The text of `/proc/kallsyms`.
pub struct Kallsyms {
    /// Each reaches to the next symbol. There are none if the file hides addresses.
    pub functions: SymbolMap,
    /// The kernel's own image. Modules and BPF programs lie outside it, and elsewhere after each boot.
    pub image: Range<u64>,
}

impl Kallsyms {
    pub fn parse(text: &str) -> Self {
        // The last function of a module is followed by a gap of unknown size.
        const MAX_FUNCTION_BYTES: u64 = 1 << 18;
        let mut symbols: Vec<KernelSymbol> = text.lines().filter_map(KernelSymbol::parse).collect();
        symbols.retain(|symbol| symbol.address != 0);
        symbols.sort_by_key(|symbol| symbol.address);
        let places = || symbols.chunk_by(|a, b| a.address == b.address);
        let ends = places().skip(1).map(|aliases| aliases[0].address).chain([u64::MAX]);
        let mut image: Option<Range<u64>> = None;
        let functions = SymbolMap::new(places().zip(ends).filter_map(|(aliases, next)| {
            let best = aliases.iter().filter(|symbol| symbol.is_function()).max_by_key(|symbol| symbol.rank())?;
            let addresses = best.address..next.min(best.address.saturating_add(MAX_FUNCTION_BYTES));
            if !best.is_in_module {
                image.get_or_insert(addresses.clone()).end = addresses.end;
            }
            Some((addresses, best.name))
        }));
        Self { functions, image: image.unwrap_or_default() }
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
    is_in_module: bool,
}

impl<'a> KernelSymbol<'a> {
    /// `ADDRESS KIND name`, then a tab and the module if it is in one.
    fn parse(line: &'a str) -> Option<Self> {
        let digits = line.bytes().position(|byte| byte == b' ')?;
        let name = line.get(digits + 3..)?;
        let is_in_module = name.ends_with(']');
        let name = if is_in_module { name.split('\t').next()? } else { name };
        let address = u64::from_str_radix(&line[..digits], 16).ok()?;
        Some(Self { address, kind: line.as_bytes()[digits + 1], name, is_in_module })
    }

    fn is_function(&self) -> bool {
        matches!(self.kind, b't' | b'T' | b'w' | b'W') && !matches!(self.name, "_etext" | "_einittext")
    }

    /// Among aliases perf prefers strong, then global, then fewer underscores, then longer names. A system call's
    /// entry for 32-bit programs comes last, since few programs are.
    fn rank(&self) -> impl Ord + use<> {
        let underscores = self.name.bytes().take_while(|&byte| byte == b'_').count();
        let is_for_32_bits = self.name.starts_with("__ia32_");
        (!is_for_32_bits, self.kind != b'W', self.kind == b'T', std::cmp::Reverse(underscores), self.name.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_function_reaches_to_the_next_symbol() {
        let text = "1000 T _text\n1000 T startup\n9000 t probe\t[module]\n1040 t helper\n1080 D data\n";
        let kallsyms = Kallsyms::parse(text);
        let names = [0x103f, 0x1040, 0x1080, 0x9001].map(|address| kallsyms.functions.find(address));
        assert_eq!(names, [Some(("startup", 0x1000)), Some(("helper", 0x1040)), None, Some(("probe", 0x9000))]);
        assert_eq!((kallsyms_address(text, "_text"), kallsyms.image), (Some(0x1000), 0x1000..0x1080));
        assert!(Kallsyms::parse("0000 T _text\n0000 t hidden\n").functions.is_empty());
    }

    #[test]
    fn a_system_call_is_not_named_by_its_32_bit_alias() {
        let text = "1000 t __do_sys_getpid\n1000 T __ia32_sys_getpid\n1000 T __x64_sys_getpid\n";
        assert_eq!(Kallsyms::parse(text).functions.find(0x1000), Some(("__x64_sys_getpid", 0x1000)));
    }
}
