//! A binary as the loader leaves it in memory: its code, its data and the words that are relocated.

use std::ops::Range;
use std::sync::{LazyLock, OnceLock};

use iced_x86::{Decoder, DecoderOptions, Instruction, OpKind};
use object::read::elf::{ElfFile64, ProgramHeader, Rela, SectionHeader};
use object::{
    LittleEndian as LE, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, SectionKind, SymbolIndex, elf,
};
use rustc_hash::FxHashSet;

use crate::frames::Frames;
use crate::labels::LABEL_SECTION;
use crate::stubs::is_plt_section;
use crate::{Elf, ElfAddress};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relocation {
    /// An address in the same binary.
    Address(ElfAddress),
    /// The address of something that the loader looks up; `Image::import` names it.
    Import(u32),
    /// The distance from the thread pointer of what lies at this offset among the binary's thread-local variables.
    ThreadLocal(u64),
    /// The same for a thread-local variable of another binary; `Image::import` names it.
    ThreadLocalImport(u32),
    /// Something else that only the loader knows.
    Opaque,
}

/// What each thread's variables start as.
#[derive(Clone, Copy, Default)]
pub struct ThreadLocals {
    /// Where the initial values are, and their length. The rest is zeros.
    pub template: ElfAddress,
    pub initialized: u64,
    /// With the padding that, in a program, makes them end at the thread pointer.
    pub size: u64,
}

#[derive(Default)]
struct Loading {
    thread_locals: ThreadLocals,
    /// Each with its address and size, in order.
    relocations: Vec<(u64, u64, Relocation)>,
    imports: Vec<String>,
    /// Writable only until it is relocated.
    sealed: Range<u64>,
}

pub struct Image<'a> {
    elf: Option<&'a Elf>,
    /// The executable sections, or the bare code.
    code: Vec<(u64, &'a [u8])>,
    /// The sections of stubs through which other binaries are called.
    stubs: Vec<Range<u64>>,
    loading: OnceLock<Loading>,
    frames: Frames<'a>,
}

impl<'a> Image<'a> {
    pub fn of(elf: &'a Elf) -> Self {
        let (mut ranges, mut stubs) = (Vec::new(), Vec::new());
        for section in elf.object().iter().flat_map(|file| file.sections()).filter(|s| s.kind() == SectionKind::Text) {
            ranges.push((section.address(), section.size()));
            if section.name().is_ok_and(is_plt_section) {
                stubs.push(section.address()..section.address().saturating_add(section.size()));
            }
        }
        if ranges.is_empty() {
            ranges.extend(elf.segments.iter().filter(|s| s.executable).map(|s| (s.address.0, s.file_size)));
        }
        let code = ranges
            .into_iter()
            .filter_map(|(start, size)| Some((start, elf.bytes_at(ElfAddress(start))?.get(..size as usize)?)));
        Self { elf: Some(elf), code: code.collect(), stubs, loading: OnceLock::new(), frames: Frames::of(elf) }
    }

    /// Machine code alone, at address 0.
    pub fn of_code(code: &'a [u8]) -> Self {
        Self {
            elf: None,
            code: vec![(0, code)],
            stubs: Vec::new(),
            loading: OnceLock::new(),
            frames: Frames::default(),
        }
    }

    pub fn elf(&self) -> Option<&'a Elf> {
        self.elf
    }

    pub fn is_position_independent(&self) -> bool {
        self.elf.and_then(|elf| elf.segments.first()).is_none_or(|first| first.address.0 == 0)
    }

    pub fn contains(&self, address: ElfAddress) -> bool {
        self.elf.map_or_else(|| self.code_at(address).is_some(), |elf| elf.segment_at(address).is_some())
    }

    pub fn is_plt(&self, address: ElfAddress) -> bool {
        self.stubs.iter().any(|section| section.contains(&address.0))
    }

    /// The executable sections.
    pub(crate) fn code_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.code.iter().map(|(start, bytes)| *start..start.saturating_add(bytes.len() as u64))
    }

    /// The code from `address` to the end of its section.
    pub fn code_at(&self, address: ElfAddress) -> Option<&'a [u8]> {
        let within =
            |(start, bytes): &(u64, &'a [u8])| bytes.get(usize::try_from(address.0.checked_sub(*start)?).ok()?..);
        self.code.iter().filter_map(within).find(|rest| !rest.is_empty())
    }

    /// Up to 8 bytes as a number, before relocation, and whether the program can write them.
    pub fn read(&self, address: ElfAddress, size: u64) -> Option<(u64, bool)> {
        let (bytes, writable) = match self.elf {
            Some(elf) => {
                let writable = elf.segment_at(address)?.writable && !self.loading().sealed.contains(&address.0);
                (elf.bytes_at(address).unwrap_or_default(), writable)
            }
            None => (self.code_at(address)?, false),
        };
        Some((bytes.iter().take(size as usize).rev().fold(0, |value, byte| value << 8 | u64::from(*byte)), writable))
    }

    /// The relocation that overlaps these bytes, and where it starts.
    pub fn relocation_over(&self, address: ElfAddress, size: u64) -> Option<(ElfAddress, &Relocation)> {
        let relocations = &self.loading().relocations;
        let before_end = relocations.partition_point(|(start, ..)| *start < address.0.saturating_add(size));
        let (start, length, relocation) = relocations[..before_end].last()?;
        (start.saturating_add(*length) > address.0).then_some((ElfAddress(*start), relocation))
    }

    /// The address in this binary that the word at `address` holds once it is loaded.
    pub(crate) fn pointer_at(&self, address: ElfAddress) -> Option<ElfAddress> {
        match self.relocation_over(address, 8) {
            Some((start, Relocation::Address(target))) if start == address => Some(*target),
            None if !self.is_position_independent() => Some(ElfAddress(self.read(address, 8)?.0)),
            _ => None,
        }
    }

    /// Every address in this binary that its data may hold. Those of its labels do not count: nothing jumps through them.
    pub fn stored_pointers(&self) -> Vec<ElfAddress> {
        let (mut data, mut labels) = (Vec::new(), 0..0);
        for section in self.elf.and_then(Elf::object).iter().flat_map(|file| file.sections()) {
            let range = section.address()..section.address().saturating_add(section.size());
            if section.name() == Ok(LABEL_SECTION) {
                labels = range;
            } else if range.start != 0 && section.kind() != SectionKind::Text && section.file_range().is_some() {
                // A damaged header may claim far more than the file holds.
                let held = self.elf.and_then(|elf| elf.bytes_at(ElfAddress(range.start))).unwrap_or_default().len();
                data.push(range.start..range.end.min(range.start.saturating_add(held as u64)));
            }
        }
        let relocated = self.loading().relocations.iter().map(|(at, ..)| *at).filter(|at| !labels.contains(at));
        let plain = data.into_iter().filter(|_| !self.is_position_independent());
        let words = plain.flat_map(|range| (range.start.saturating_add(7) / 8 * 8..range.end).step_by(8));
        relocated.chain(words).filter_map(|at| self.pointer_at(ElfAddress(at))).collect()
    }

    pub fn thread_locals(&self) -> ThreadLocals {
        self.loading().thread_locals
    }

    pub fn imports(&self) -> impl Iterator<Item = &str> {
        self.loading().imports.iter().map(String::as_str)
    }

    pub fn import(&self, index: u32) -> Option<&str> {
        self.loading().imports.get(index as usize).map(String::as_str)
    }

    /// The word in a table of addresses that a branch goes through, itself or by way of a PLT stub.
    fn slot_behind(&self, branch: &Instruction) -> Option<ElfAddress> {
        let through = |i: &Instruction| i.is_ip_rel_memory_operand().then(|| ElfAddress(i.memory_displacement64()));
        let stub = Some(ElfAddress(branch.near_branch_target())).filter(|target| self.is_plt(*target));
        let Some(stub) = stub else {
            return through(branch).filter(|_| branch.is_call_near_indirect() || branch.is_jmp_near_indirect());
        };
        through(
            &Decoder::with_ip(64, self.code_at(stub)?, stub.0, DecoderOptions::NONE)
                .iter()
                .take(2)
                .find(Instruction::is_jmp_near_indirect)?,
        )
    }

    /// Where a call or jump goes, if it is direct, or goes through a constant that points into this binary.
    pub fn branch_target(&self, branch: &Instruction) -> Option<ElfAddress> {
        if branch.op0_kind() == OpKind::NearBranch64 {
            return Some(ElfAddress(branch.near_branch_target()));
        }
        self.pointer_at(
            self.slot_behind(branch).filter(|slot| self.read(*slot, 8).is_some_and(|(_, writable)| !writable))?,
        )
    }

    /// The name of the function that a call or jump reaches with the loader's help.
    pub fn imported_callee(&self, branch: &Instruction) -> Option<&str> {
        match self.relocation_over(self.slot_behind(branch)?, 8)?.1 {
            Relocation::Import(index) => self.import(*index),
            Relocation::Address(target) if branch.op0_kind() == OpKind::NearBranch64 => {
                Some(&self.elf?.function_at(*target)?.name)
            }
            _ => None,
        }
    }

    pub fn frames(&self) -> &Frames<'a> {
        &self.frames
    }

    pub fn is_function_end(&self, address: ElfAddress) -> bool {
        let before = ElfAddress(address.0.wrapping_sub(1));
        self.frames().around(before).is_some_and(|frame| frame.end == address.0)
    }

    fn loading(&self) -> &Loading {
        self.loading.get_or_init(|| self.elf.and_then(Loading::of).unwrap_or_default())
    }
}

impl Loading {
    fn of(binary: &Elf) -> Option<Self> {
        let file = ElfFile64::<LE>::parse(binary.bytes()).ok()?;
        let mut loading = Self::default();
        if let Some(header) = file.elf_program_headers().iter().find(|header| header.p_type(LE) == elf::PT_GNU_RELRO) {
            loading.sealed = header.p_vaddr(LE)..header.p_vaddr(LE).saturating_add(header.p_memsz(LE));
        }
        if let Some(header) = file.elf_program_headers().iter().find(|header| header.p_type(LE) == elf::PT_TLS) {
            loading.thread_locals = ThreadLocals {
                template: ElfAddress(header.p_vaddr(LE)),
                initialized: header.p_filesz(LE),
                size: header.p_memsz(LE).checked_next_multiple_of(header.p_align(LE).max(1)).unwrap_or(0),
            };
        }
        for section in file.elf_section_table().iter().filter(|section| section.sh_addr(LE) != 0) {
            for address in section.relr(LE, file.data()).ok().flatten().into_iter().flatten() {
                let stored = binary.bytes_at(ElfAddress(address)).and_then(|bytes| bytes.first_chunk());
                let target = stored.map(|word| ElfAddress(u64::from_le_bytes(*word)));
                loading.relocations.push((address, 8, target.map_or(Relocation::Opaque, Relocation::Address)));
            }
            for entry in section.rela(LE, file.data()).ok().flatten().map(|(entries, _)| entries).unwrap_or_default() {
                let (size, relocation) = loading.interpret(binary, &file, entry);
                loading.relocations.push((entry.r_offset(LE), size, relocation));
            }
        }
        loading.relocations.sort_unstable_by_key(|(address, ..)| *address);
        Some(loading)
    }

    fn interpret(&mut self, binary: &Elf, file: &ElfFile64<LE>, entry: &elf::Rela64<LE>) -> (u64, Relocation) {
        let addend = entry.r_addend(LE) as u64;
        let index = SymbolIndex(entry.r_sym(LE, false) as usize);
        let symbol = file.dynamic_symbol_table().and_then(|table| table.symbol_by_index(index).ok());
        let mut import = |name: &str| {
            self.imports.push(name.to_owned());
            self.imports.len() as u32 - 1
        };
        let relocation = match (entry.r_type(LE, false), symbol) {
            (elf::R_X86_64_RELATIVE, _) => Relocation::Address(ElfAddress(addend)),
            (elf::R_X86_64_IRELATIVE, _) => {
                let resolver = binary.function_at(ElfAddress(addend));
                Relocation::Import(import(resolver.map_or("an indirect function", |resolver| &resolver.name)))
            }
            (elf::R_X86_64_TPOFF64, Some(symbol)) if symbol.is_undefined() => {
                Relocation::ThreadLocalImport(import(symbol.name().unwrap_or_default()))
            }
            (elf::R_X86_64_TPOFF64, symbol) => {
                Relocation::ThreadLocal(symbol.map_or(0, |symbol| symbol.address()).wrapping_add(addend))
            }
            (elf::R_X86_64_COPY, Some(symbol)) => return (symbol.size(), Relocation::Opaque),
            (kind @ (elf::R_X86_64_64 | elf::R_X86_64_GLOB_DAT | elf::R_X86_64_JUMP_SLOT), Some(symbol)) => {
                if !symbol.is_undefined() && symbol.elf_symbol().st_type() != elf::STT_GNU_IFUNC {
                    Relocation::Address(ElfAddress(symbol.address().wrapping_add(addend)))
                } else if symbol.is_undefined() && symbol.is_weak() && kind != elf::R_X86_64_JUMP_SLOT {
                    Relocation::Opaque
                } else {
                    Relocation::Import(import(symbol.name().unwrap_or_default()))
                }
            }
            _ => Relocation::Opaque,
        };
        (8, relocation)
    }
}

/// Whether a library function of this name is known never to return.
pub fn never_returns(name: &str) -> bool {
    const NAMES: &str = "abort exit _exit _Exit quick_exit pthread_exit err errx verr verrx longjmp _longjmp siglongjmp \
        __longjmp_chk __assert_fail __stack_chk_fail __chk_fail __cxa_throw __cxa_rethrow __cxa_bad_cast __cxa_bad_typeid \
        __cxa_throw_bad_array_new_length _Unwind_Resume _ZSt9terminatev __libc_start_main";
    static KNOWN: LazyLock<FxHashSet<&str>> = LazyLock::new(|| NAMES.split_whitespace().collect());
    KNOWN.contains(name) || name.starts_with("_ZSt") && name.contains("__throw_")
}
