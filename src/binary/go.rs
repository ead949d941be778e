//! The table by which Go's runtime names its own functions and lines, `pclntab`. It survives stripping.
//!
//! It reads the layouts of Go 1.16 and later, and the inlined calls of 1.18 and later.

use std::ops::Range;
use std::sync::Arc;

use gimli::{EndianSlice, LittleEndian, Reader};
use object::{Object, ObjectSection};
use rustc_hash::FxHashMap;

use crate::{Bytes, Elf, ElfAddress, InlineFrame, Machine, SourceLine, Symbol, SymbolKind};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Version {
    Go116,
    Go118,
    Go120,
}

const MAGICS: [(u32, Version); 3] =
    [(0xffff_fffa, Version::Go116), (0xffff_fff0, Version::Go118), (0xffff_fff1, Version::Go120)];

/// The 32-bit fields of a function's record, counted from the one after its entry address.
mod field {
    pub const NAME: usize = 0;
    pub const FRAME_SIZES: usize = 3;
    pub const FILES: usize = 4;
    pub const LINES: usize = 5;
    pub const PC_DATA_COUNT: usize = 6;
    pub const UNIT: usize = 7;
}

/// Which of a function's further tables gives the inlined call at each address, and which lists those calls.
const PC_DATA_INLINED_CALL: usize = 2;
const FUNC_DATA_INLINED_CALLS: usize = 3;
const NO_FUNC_DATA: u32 = u32::MAX;
const MAX_INLINING_DEPTH: usize = 256;
/// Generic functions have long names, but a longer text than this has lost its end.
const MAX_TEXT_BYTES: usize = 16 << 10;
/// In the runtime's `moduledata`, the word that holds the start of the code.
const MODULE_TEXT: u64 = 22;
/// The word that holds the base of the functions' data has moved between versions, but lies among these.
const MODULE_FUNC_DATA: Range<u64> = 38..46;

/// Its positions are offsets in the file.
pub struct GoTable {
    bytes: Bytes,
    machine: Machine,
    version: Version,
    instruction_size: u64,
    word_size: usize,
    function_count: usize,
    /// What the functions' entries are relative to.
    text_start: u64,
    names: usize,
    units: usize,
    file_names: usize,
    pc_tables: usize,
    functions: usize,
    func_data: Option<usize>,
}

struct Function {
    addresses: Range<u64>,
    /// The position of its first [`field`].
    fields: usize,
}

/// The frame of a Go function at one of its addresses.
pub struct GoFrame {
    /// The bytes between the stack pointer and the return address.
    pub size: u64,
    /// Whether the frame pointer points to this frame, and not still or again to its caller's.
    pub is_linked: bool,
}

impl GoTable {
    /// `None` unless it is a Go program with such a table.
    pub fn of(elf: &Elf) -> Option<Self> {
        if !elf.is_go() {
            return None;
        }
        let file = elf.object()?;
        let words = Words::of(elf, &file);
        // An external linker merges it into the data of a position-independent program.
        let sections = [".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro"].map(|name| file.section_by_name(name));
        sections.into_iter().flatten().find_map(|section| {
            let (start, size) = section.file_range()?;
            let size = size.min(elf.bytes().len() as u64);
            let at = |offset: u64| {
                Self::parse(elf, &words, start.checked_add(offset)? as usize, section.address().wrapping_add(offset))
            };
            (0..size).step_by(4).find_map(at)
        })
    }

    fn parse(elf: &Elf, words: &Words, start: usize, address: u64) -> Option<Self> {
        let &[m0, m1, m2, m3, 0, 0, instruction_size @ (1 | 2 | 4), word_size @ (4 | 8)] =
            elf.bytes().get(start..)?.first_chunk()?
        else {
            return None;
        };
        let (_, version) = *MAGICS.iter().find(|(magic, _)| *magic == u32::from_le_bytes([m0, m1, m2, m3]))?;
        let header = |word: u64| words.at(address.wrapping_add(8 + word * u64::from(word_size)));
        // The counts of functions and files come first, and since 1.18 the start of the code.
        let first_offset = if version == Version::Go116 { 2 } else { 3 };
        let part = |number: u64| {
            start.checked_add(header(first_offset + number)? as usize).filter(|at| *at < elf.bytes().len())
        };
        let mut table = Self {
            bytes: Arc::clone(&elf.bytes),
            machine: elf.machine,
            version,
            instruction_size: instruction_size.into(),
            word_size: word_size.into(),
            function_count: Some(header(0)? as usize).filter(|count| *count < elf.bytes().len() / 8)?,
            text_start: 0,
            names: part(0)?,
            units: part(1)?,
            file_names: part(2)?,
            pc_tables: part(3)?,
            functions: part(4)?,
            func_data: None,
        };
        if version >= Version::Go118 {
            let module = words.find_pair(address, address.wrapping_add(header(first_offset)?));
            let of_module = |word: u64| words.at(module?.wrapping_add(word * u64::from(word_size)));
            // Go 1.26 leaves it out of the header.
            table.text_start = of_module(MODULE_TEXT).or(header(2)).filter(|start| *start != 0)?;
            let bases = MODULE_FUNC_DATA.filter_map(of_module).filter_map(|base| elf.offset_of(ElfAddress(base)));
            table.func_data = bases.map(|base| base.0 as usize).find(|&base| table.has_inlined_calls_at(base));
        }
        Some(table)
    }

    fn from(&self, position: usize) -> Option<EndianSlice<'_, LittleEndian>> {
        Some(EndianSlice::new((*self.bytes).as_ref().get(position..)?, LittleEndian))
    }

    fn u32_at(&self, position: usize) -> Option<u32> {
        self.from(position)?.read_u32().ok()
    }

    fn text_at(&self, position: usize) -> Option<String> {
        let rest = self.from(position)?.slice();
        let length = rest.iter().take(MAX_TEXT_BYTES).position(|&byte| byte == 0)?;
        (length > 0).then(|| String::from_utf8_lossy(&rest[..length]).into_owned())
    }

    /// The size of an entry address, and of the offset that follows it in the list of functions.
    fn entry_size(&self) -> usize {
        if self.version == Version::Go116 { self.word_size } else { 4 }
    }

    fn list_item(&self, item: usize) -> Option<u64> {
        self.from(self.functions + item * self.entry_size())?.read_address(self.entry_size() as u8).ok()
    }

    fn entry(&self, index: usize) -> Option<u64> {
        Some(self.text_start.wrapping_add(self.list_item(2 * index)?))
    }

    fn function(&self, index: usize) -> Option<Function> {
        let record = self.functions.checked_add(self.list_item(2 * index + 1)? as usize)?;
        self.from(record)?;
        Some(Function { addresses: self.entry(index)?..self.entry(index + 1)?, fields: record + self.entry_size() })
    }

    fn function_at(&self, address: u64) -> Option<Function> {
        let (mut low, mut high) = (0, self.function_count);
        while high - low > 1 {
            let middle = low.midpoint(high);
            if self.entry(middle)? <= address { low = middle } else { high = middle }
        }
        self.function(low).filter(|function| function.addresses.contains(&address))
    }

    fn field(&self, function: &Function, number: usize) -> Option<u32> {
        self.u32_at(function.fields + 4 * number)
    }

    fn name(&self, function: &Function) -> Option<String> {
        self.text_at(self.names + self.field(function, field::NAME)? as usize)
    }

    /// Decodes one of a function's tables: pairs of a signed change of the value, and a distance over which it holds.
    fn value_at(&self, table: u32, function: &Function, address: u64) -> Option<i64> {
        if table == 0 {
            return None;
        }
        let mut pairs = self.from(self.pc_tables + table as usize)?;
        let (mut value, mut end) = (-1_i64, function.addresses.start);
        while end <= address {
            let change = pairs.read_uleb128().ok()?;
            if change == 0 && end != function.addresses.start {
                return None;
            }
            value = value.wrapping_add((change >> 1) as i64 ^ -((change & 1) as i64));
            let distance = pairs.read_uleb128().ok().filter(|distance| *distance > 0)?;
            end = end.checked_add(distance.checked_mul(self.instruction_size)?)?;
        }
        Some(value)
    }

    fn line(&self, function: &Function, address: u64) -> Option<SourceLine> {
        let value = |number| u32::try_from(self.value_at(self.field(function, number)?, function, address)?).ok();
        let slot = self.field(function, field::UNIT)? as usize + value(field::FILES)? as usize;
        let file = self.text_at(self.file_names + self.u32_at(self.units + 4 * slot)? as usize)?;
        Some(SourceLine { file: file.into(), line: value(field::LINES) })
    }

    /// The table of which inlined call is at each address, and the offset of the list of those calls.
    fn inlining(&self, function: &Function) -> Option<(u32, usize)> {
        // After the unit come the first line (since 1.20), and four bytes of which the last counts the function's data.
        let last_field = field::UNIT + if self.version >= Version::Go120 { 2 } else { 1 };
        let pc_data_count = self.field(function, field::PC_DATA_COUNT)? as usize;
        let func_data_count = (self.field(function, last_field)? >> 24) as usize;
        if pc_data_count <= PC_DATA_INLINED_CALL || func_data_count <= FUNC_DATA_INLINED_CALLS {
            return None;
        }
        let table = self.field(function, last_field + 1 + PC_DATA_INLINED_CALL)?;
        let calls = self.field(function, last_field + 1 + pc_data_count + FUNC_DATA_INLINED_CALLS)?;
        (calls != NO_FUNC_DATA).then_some((table, calls as usize))
    }

    /// An inlined call's name, and an address in its caller. `calls` is the position of the function's list of them.
    fn inlined_call(&self, function: &Function, calls: usize, index: usize) -> Option<(String, u64)> {
        let (size, name_at) = if self.version >= Version::Go120 { (16, 4) } else { (20, 12) };
        let call = calls.checked_add(index.checked_mul(size)?)?.checked_add(name_at)?;
        let name = self.names + self.u32_at(call)? as usize;
        let caller = function.addresses.start.wrapping_add(self.u32_at(call + 4)?.into());
        let starts_a_name = name > self.names && name < self.units && self.from(name - 1)?.first() == Some(&0);
        (starts_a_name && function.addresses.contains(&caller)).then_some((self.text_at(name)?, caller))
    }

    /// Whether the first functions that have inlined calls find them, if their data starts at `base`.
    fn has_inlined_calls_at(&self, base: usize) -> bool {
        const FUNCTIONS_TRIED: usize = 32;
        let functions = (0..self.function_count).map_while(|index| self.function(index));
        let mut with_calls =
            functions.filter_map(|function| Some((self.inlining(&function)?.1, function))).take(FUNCTIONS_TRIED);
        with_calls.all(|(calls, function)| self.inlined_call(&function, base + calls, 0).is_some())
    }

    pub fn symbols(&self) -> impl Iterator<Item = Symbol> {
        (0..self.function_count).map_while(|index| {
            let function = self.function(index)?;
            Some(Symbol {
                name: self.name(&function)?.into(),
                address: ElfAddress(function.addresses.start),
                size: function.addresses.end.checked_sub(function.addresses.start)?,
                kind: SymbolKind::Function,
                global: true,
                superseded: false,
            })
        })
    }

    /// As [`crate::DebugInfo::frames`] gives them.
    pub fn frames(&self, address: ElfAddress) -> Vec<InlineFrame> {
        let Some(function) = self.function_at(address.0) else { return Vec::new() };
        let frame = |name, address| {
            let line = self.line(&function, address);
            InlineFrame { function: name, function_file: line.as_ref().map(|line| line.file.to_string()), line }
        };
        let inlined_at = |address| {
            let (table, calls) = self.inlining(&function)?;
            let index = usize::try_from(self.value_at(table, &function, address)?).ok()?;
            self.inlined_call(&function, self.func_data? + calls, index)
        };
        let (mut frames, mut address) = (Vec::new(), address.0);
        while let Some((name, in_caller)) = inlined_at(address)
            && frames.len() < MAX_INLINING_DEPTH
        {
            frames.push(frame(Some(name), address));
            address = in_caller;
        }
        frames.push(frame(self.name(&function), address));
        frames
    }

    /// For x86-64 alone. `code` is that at the address.
    pub fn frame(&self, address: ElfAddress, code: &[u8]) -> Option<GoFrame> {
        if self.machine != Machine::X86_64 {
            return None;
        }
        let function = self.function_at(address.0)?;
        let size =
            u64::try_from(self.value_at(self.field(&function, field::FRAME_SIZES)?, &function, address.0)?).ok()?;
        const RET: u8 = 0xc3;
        let is_in_prologue_or_epilogue = matches!(
            code,
            // mov [rsp + n], rbp or lea rbp, [rsp + n]
            [0x48, 0x89 | 0x8d, 0x2c | 0x6c | 0xac, 0x24, ..]
            // mov rbp, rsp
            | [0x48, 0x89, 0xe5, ..]
            // add or sub rsp, n; ret
            | [0x48, 0x83, 0xc4 | 0xec, _, RET, ..]
            | [0x48, 0x81, 0xc4, _, _, _, _, RET, ..]
        );
        Some(GoFrame { size, is_linked: size > 0 && !is_in_prologue_or_epilogue })
    }
}

/// A program's words as the loader leaves them, if it is loaded at address 0.
struct Words<'a> {
    elf: &'a Elf,
    size: usize,
    relocated: FxHashMap<u64, u64>,
}

impl<'a> Words<'a> {
    fn of(elf: &'a Elf, file: &object::File) -> Self {
        let relocations = file.dynamic_relocations().into_iter().flatten();
        let with_addends = relocations.filter(|(_, relocation)| !relocation.has_implicit_addend());
        let relocated = with_addends.map(|(place, relocation)| (place, relocation.addend() as u64)).collect();
        Self { elf, size: if file.is_64() { 8 } else { 4 }, relocated }
    }

    fn at(&self, address: u64) -> Option<u64> {
        let stored = || {
            EndianSlice::new(self.elf.bytes_at(ElfAddress(address))?, LittleEndian).read_address(self.size as u8).ok()
        };
        self.relocated.get(&address).copied().or_else(stored)
    }

    /// Where in the writable data these two words follow each other.
    fn find_pair(&self, first: u64, second: u64) -> Option<u64> {
        let mut segments = self.elf.segments.iter().rev().filter(|segment| segment.writable);
        segments.find_map(|segment| {
            let size = self.elf.bytes_at(segment.address)?.len() as u64;
            let mut addresses = (segment.address.0..segment.address.0.saturating_add(size)).step_by(self.size);
            addresses
                .find(|&at| self.at(at) == Some(first) && self.at(at.wrapping_add(self.size as u64)) == Some(second))
        })
    }
}
