//! The symbols that a file defines.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::sync::Arc;

use object::{Object, ObjectSection, ObjectSymbol};
use rustc_hash::FxBuildHasher;

use crate::{Bytes, Elf, ElfAddress, SymbolName, demangle};

const SYMBOLS_WORTH_A_THREAD: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SymbolKind {
    Function,
    /// Its address is that of a resolver, which returns the implementation for this CPU.
    IndirectFunction,
    /// A symbol in code with no type, as assembly files have.
    CodeLabel,
    Variable,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// As the linker spells it, without a version.
    pub name: SymbolName,
    pub address: ElfAddress,
    /// 0 where the file does not say.
    pub size: u64,
    pub kind: SymbolKind,
    pub global: bool,
    /// An old version, kept for programs that were linked against it.
    pub superseded: bool,
}

impl Symbol {
    pub fn readable_name(&self) -> Cow<'_, str> {
        demangle(&self.name)
    }

    /// Among aliases: the name that callers use (`raise`, not `gsignal`), or else the one that perf would show.
    fn rank(&self) -> impl Ord + use<> {
        let name = self.name.as_bytes();
        let underscores = name.iter().take_while(|byte| **byte == b'_').count();
        let length = if self.global { -(name.len() as isize) } else { name.len() as isize };
        (!self.superseded, self.global, std::cmp::Reverse(underscores), length)
    }

    pub fn is_code(&self) -> bool {
        self.kind != SymbolKind::Variable
    }

    fn contains(&self, address: ElfAddress) -> bool {
        address.0.wrapping_sub(self.address.0) < self.size
    }
}

impl Elf {
    /// The symbols of `.symtab` and `.dynsym`, each once, by address.
    pub fn symbols(&self) -> &[Symbol] {
        self.symbols.get_or_init(|| self.object().map(|file| read_symbols(&file, &self.bytes)).unwrap_or_default())
    }

    /// The function that holds `address`. A symbol without a size holds nothing, even where it marks a function's start.
    pub fn function_at(&self, address: ElfAddress) -> Option<&Symbol> {
        let symbols = self.symbols();
        function_among(&symbols[..symbols.partition_point(|symbol| symbol.address <= address)], address)
    }
}

/// As [`Elf::function_at`], given the symbols up to `address`, in order.
pub fn function_among(before: &[Symbol], address: ElfAddress) -> Option<&Symbol> {
    let nearest = before.iter().rev().find(|symbol| symbol.is_code() && symbol.size > 0)?;
    let aliases = before.iter().rev().skip_while(|s| s.address > nearest.address);
    aliases
        .take_while(|symbol| symbol.address == nearest.address)
        .filter(|symbol| symbol.is_code() && symbol.contains(address))
        .max_by_key(|symbol| symbol.rank())
}

/// `bytes` are those that `file` was parsed from.
fn read_symbols(file: &object::File<'_>, bytes: &Bytes) -> Vec<Symbol> {
    let hidden_versions = match file {
        object::File::Elf64(elf) => elf.elf_section_table().gnu_versym(elf.endian(), elf.data()).ok().flatten(),
        _ => None,
    };
    let is_hidden = |index: object::SymbolIndex| {
        let version = hidden_versions.and_then(|(versions, _)| versions.get(index.0));
        version.is_some_and(|version| version.0.get(file.endianness()).is_hidden())
    };
    let dynamic = || {
        // Two threads would contend for one reference count.
        let bytes: Bytes = Arc::new(SameBytes(Arc::clone(bytes)));
        sorted(file.dynamic_symbols().filter_map(|symbol| convert(file, &bytes, &symbol, is_hidden(symbol.index()))))
    };
    let mut all = std::thread::scope(|scope| {
        let is_large = file.dynamic_symbols().nth(SYMBOLS_WORTH_A_THREAD).is_some();
        let helper = is_large.then(|| std::thread::Builder::new().spawn_scoped(scope, dynamic).ok()).flatten();
        let mut all = sorted(file.symbols().filter_map(|symbol| convert(file, bytes, &symbol, false)));
        all.extend(helper.and_then(|helper| helper.join().ok()).unwrap_or_else(dynamic));
        all
    });
    // A stable sort merges the two tables in one pass.
    all.sort_by_key(order);
    all.dedup_by_key(|(hash, symbol)| (symbol.address, *hash));
    let mut symbols: Vec<Symbol> = all.into_iter().map(|(_, symbol)| symbol).collect();
    for aliases in symbols.chunk_by_mut(|a, b| a.address == b.address) {
        aliases.sort_unstable_by(|a, b| a.name.as_bytes().cmp(b.name.as_bytes()));
    }
    symbols
}

/// With the hashes of their names, since most are in both tables. A name is hashed while it is in the CPU's cache.
fn sorted(symbols: impl Iterator<Item = Symbol>) -> Vec<(u64, Symbol)> {
    let mut hashed: Vec<_> = symbols.map(|symbol| (FxBuildHasher.hash_one(symbol.name.as_bytes()), symbol)).collect();
    hashed.sort_unstable_by_key(order);
    hashed
}

fn order((hash, symbol): &(u64, Symbol)) -> (ElfAddress, u64, bool) {
    (symbol.address, *hash, symbol.superseded)
}

struct SameBytes(Bytes);

impl AsRef<[u8]> for SameBytes {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

fn convert(
    file: &object::File<'_>,
    bytes: &Bytes,
    symbol: &object::Symbol<'_, '_>,
    hidden_version: bool,
) -> Option<Symbol> {
    let object::SymbolFlags::Elf { st_info, .. } = symbol.flags() else { return None };
    let section = symbol.section_index()?;
    let full_name = symbol.name_bytes().ok()?;
    let (name, version) = full_name.split_at(memchr::memchr(b'@', full_name).unwrap_or(full_name.len()));
    let start = name.as_ptr().addr() - (**bytes).as_ref().as_ptr().addr();
    let kind = match st_info.st_type() {
        object::elf::STT_FUNC => SymbolKind::Function,
        object::elf::STT_GNU_IFUNC => SymbolKind::IndirectFunction,
        object::elf::STT_OBJECT => SymbolKind::Variable,
        // On Arm, names that start with `$` only mark where code and data begin.
        object::elf::STT_NOTYPE if !name.starts_with(b"$") => {
            let section = file.section_by_index(section).ok()?;
            let inside = symbol.address().wrapping_sub(section.address()) <= section.size();
            // In a debug file the section has no bytes, and only its flags say that it is code.
            let object::SectionFlags::Elf { sh_flags, .. } = section.flags() else { return None };
            (sh_flags.contains(object::elf::SHF_EXECINSTR) && inside).then_some(SymbolKind::CodeLabel)?
        }
        _ => return None,
    };
    (!name.is_empty()).then(|| Symbol {
        name: SymbolName::within(bytes, start..start + name.len()),
        address: ElfAddress(symbol.address()),
        size: symbol.size(),
        kind,
        global: symbol.is_global(),
        superseded: hidden_version || !version.is_empty() && !version.starts_with(b"@@"),
    })
}
