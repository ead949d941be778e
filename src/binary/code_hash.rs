//! Hashes of functions that stay the same where code or data has only moved.
//!
//! Padding is left out. A jump within the function counts by the position of its target among the instructions, and any
//! other address by the name of what is there.

use std::hash::{DefaultHasher, Hash, Hasher};

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Disassembler, Elf, ElfAddress, FileKind, Image, Listing, Machine, Relocation, Symbol};

/// A deep hash is given up beyond so many functions, and takes so much of each variable.
const MAX_FUNCTIONS: usize = 2000;
const MAX_VARIABLE_BYTES: u64 = 1 << 20;
const MAX_TEXT_BYTES: usize = 256;
/// A number further than this into a variable is more likely a bound or a mask than its address.
const MAX_LIKELY_OFFSET: u64 = 4096;
/// Two builds of a program are taken to share these libraries.
const SYSTEM_LIBRARIES: [&str; 7] =
    ["libc.so", "libm.so", "libstdc++.so", "libgcc_s.so", "libpthread.so", "libdl.so", "ld-linux"];

impl Disassembler<'_> {
    /// Of the instructions of the function at `start`, with its cold parts. `None` unless it is linked x86-64 code.
    pub fn code_hash(&self, start: ElfAddress) -> Option<u64> {
        let mut hash = CodeHash::new(self.image)?;
        hash.add_function(&self.function(start));
        Some(hash.state.finish())
    }

    /// Of a function, all that it calls, and the first values of their variables. `None` where that cannot all be seen,
    /// as past a call through a pointer, or in a table that has no symbol to give its size.
    pub fn deep_code_hash(&self, start: ElfAddress) -> Option<u64> {
        let mut hash = CodeHash::new(self.image)?;
        let (mut seen, mut pending) = (FxHashSet::from_iter([start]), vec![start]);
        while let Some(function) = pending.pop() {
            hash.add_function(&self.function(function));
            if hash.has_unknown_callee || seen.len() > MAX_FUNCTIONS {
                return None;
            }
            for address in std::mem::take(&mut hash.unnamed_data) {
                hash.text_at(address)?.hash(&mut hash.state);
            }
            pending.extend(hash.functions.drain(..).filter(|function| seen.insert(*function)));
            for variable in hash.variables.drain(..).filter(|variable| seen.insert(variable.address)) {
                let bytes = hash.elf.bytes_at(variable.address).unwrap_or_default();
                bytes[..bytes.len().min(variable.size.min(MAX_VARIABLE_BYTES) as usize)].hash(&mut hash.state);
            }
        }
        (!hash.has_imports || needs_only_system_libraries(hash.elf)).then(|| hash.state.finish())
    }
}

fn needs_only_system_libraries(elf: &Elf) -> bool {
    let strings = elf.section(".dynstr").unwrap_or_default();
    let strings = String::from_utf8_lossy(&strings);
    let mut libraries = strings.split('\0').filter(|name| name.contains(".so"));
    libraries.all(|name| SYSTEM_LIBRARIES.iter().any(|system| name.starts_with(system)))
}

struct CodeHash<'a> {
    image: &'a Image<'a>,
    elf: &'a Elf,
    state: DefaultHasher,
    /// For each address in the current function, how many instructions that are not padding come before it.
    positions: FxHashMap<u64, usize>,
    /// What the code so far refers to.
    functions: Vec<ElfAddress>,
    variables: Vec<&'a Symbol>,
    unnamed_data: Vec<ElfAddress>,
    has_imports: bool,
    has_unknown_callee: bool,
}

impl<'a> CodeHash<'a> {
    fn new(image: &'a Image<'a>) -> Option<Self> {
        let elf = image.elf().filter(|elf| elf.machine == Machine::X86_64 && elf.kind != FileKind::Object)?;
        let (state, positions, functions, variables, unnamed_data) = Default::default();
        Some(Self {
            image,
            elf,
            state,
            positions,
            functions,
            variables,
            unnamed_data,
            has_imports: false,
            has_unknown_callee: false,
        })
    }

    fn add(&mut self, value: impl Hash) {
        value.hash(&mut self.state);
    }

    /// The string literal at an address, if that is what is there.
    fn text_at(&self, address: ElfAddress) -> Option<&'a [u8]> {
        let text = self.elf.bytes_at(address)?.split(|byte| *byte == 0).next()?;
        let is_text = text.len() > 1 && text.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace());
        is_text.then(|| &text[..text.len().min(MAX_TEXT_BYTES)])
    }

    /// Whether the first entry there, as a distance or as an address, leads into the current function.
    fn is_jump_table(&self, address: ElfAddress) -> bool {
        let Some(entry) = self.elf.bytes_at(address).and_then(<[u8]>::first_chunk) else { return false };
        let entry = i32::from_le_bytes(*entry).into();
        [address.0.wrapping_add_signed(entry), entry as u64].iter().any(|case| self.positions.contains_key(case))
    }

    fn add_function(&mut self, listing: &Listing) {
        let is_padding = |instruction: &Instruction| instruction.mnemonic() == Mnemonic::Nop;
        self.positions.clear();
        let mut position = 0;
        for instruction in &listing.instructions {
            self.positions.insert(instruction.ip(), position);
            position += usize::from(!is_padding(instruction));
        }
        for instruction in listing.instructions.iter().filter(|instruction| !is_padding(instruction)) {
            let cases = listing.jump_tables.get(&instruction.ip());
            cases.into_iter().flatten().for_each(|case| self.add_address(*case));
            self.add_instruction(instruction, cases.is_some());
        }
    }

    fn add_instruction(&mut self, instruction: &Instruction, is_switch: bool) {
        self.add((instruction.mnemonic(), instruction.op_mask(), instruction.rounding_control()));
        self.add((instruction.has_lock_prefix(), instruction.has_rep_prefix(), instruction.has_repne_prefix()));
        self.add((instruction.zeroing_masking(), instruction.is_broadcast()));
        let image = self.image;
        if let Some(name) = image.imported_callee(instruction) {
            self.has_imports = true;
            return self.add(name);
        } else if let Some(target) = image.branch_target(instruction) {
            self.has_unknown_callee |= image.is_plt(target);
            self.add_address(target.0);
            // A callee may have no symbol.
            self.functions.extend(Some(target).filter(|target| !self.positions.contains_key(&target.0)));
            return;
        }
        self.has_unknown_callee |=
            matches!(instruction.flow_control(), FlowControl::IndirectCall | FlowControl::IndirectBranch) && !is_switch;
        for operand in 0..instruction.op_count() {
            match (instruction.op_kind(operand), instruction.try_immediate(operand)) {
                (OpKind::Register, _) => self.add(instruction.op_register(operand)),
                (OpKind::Memory, _) => self.add_memory(instruction),
                (_, Ok(number)) if self.is_deep_in_variable(ElfAddress(number)) => self.add(number),
                (_, Ok(number)) => self.add_number(number),
                (kind, _) => self.add(kind),
            }
        }
    }

    fn add_memory(&mut self, instruction: &Instruction) {
        self.add((instruction.memory_base(), instruction.memory_index(), instruction.memory_index_scale()));
        self.add((instruction.memory_size(), instruction.memory_segment()));
        let displacement = instruction.memory_displacement64();
        if instruction.is_ip_rel_memory_operand() {
            match instruction.memory_size().size() {
                0 => self.add_pointer(displacement),
                size => {
                    self.add_address(displacement);
                    self.add_constant(ElfAddress(displacement), size);
                }
            }
        } else if instruction.memory_segment() != Register::FS {
            // In that segment it would be the place of a thread's variable.
            self.add_number(displacement);
        }
    }

    /// What an instruction reads, if that is fixed: a floating-point constant, or an address in the loader's table.
    fn add_constant(&mut self, address: ElfAddress, size: usize) {
        let (image, elf) = (self.image, self.elf);
        match image.relocation_over(address, size as u64) {
            Some((_, Relocation::Address(target))) => self.add_address(target.0),
            Some((_, Relocation::Import(import) | Relocation::ThreadLocalImport(import))) => {
                self.add(image.import(*import))
            }
            None if elf.segment_at(address).is_some_and(|segment| !segment.writable) => {
                self.add(elf.bytes_at(address).and_then(|bytes| bytes.get(..size)));
            }
            _ => {}
        }
    }

    /// In a program that is loaded at a fixed place, a number may be an address.
    fn add_number(&mut self, number: u64) {
        let address = ElfAddress(number);
        let is_data = self.elf.segment_at(address).is_some() && self.image.code_at(address).is_none();
        let is_function = || self.elf.function_at(address).is_some_and(|function| function.address == address);
        if !self.image.is_position_independent() && (is_data || is_function()) {
            self.add_pointer(number);
        } else {
            self.add(number);
        }
    }

    fn is_deep_in_variable(&self, address: ElfAddress) -> bool {
        let is_deep = |variable: &Symbol| address.0 - variable.address.0 > MAX_LIKELY_OFFSET;
        self.elf.segment_at(address).is_some() && self.variable_at(address).is_some_and(is_deep)
    }

    fn variable_at(&self, address: ElfAddress) -> Option<&'a Symbol> {
        let symbols = self.elf.symbols();
        let before = &symbols[..symbols.partition_point(|symbol| symbol.address <= address)];
        let last_variable = before.iter().rfind(|symbol| !symbol.is_code() && symbol.size > 0);
        last_variable.filter(|variable| address.0 - variable.address.0 < variable.size)
    }

    /// An address from which any amount may be read.
    fn add_pointer(&mut self, address: u64) {
        self.add_address(address);
        let address = ElfAddress(address);
        let is_constant = self.elf.segment_at(address).is_some_and(|segment| !segment.writable);
        if is_constant
            && self.image.code_at(address).is_none()
            && self.variable_at(address).is_none()
            && !self.is_jump_table(address)
        {
            self.unnamed_data.push(address);
        }
    }

    fn add_address(&mut self, address: u64) {
        if let Some(&position) = self.positions.get(&address) {
            return self.add(position);
        }
        let (elf, address) = (self.elf, ElfAddress(address));
        if let Some(function) = elf.function_at(address) {
            self.functions.push(function.address);
            return self.add(without_serial_numbers(&function.readable_name()));
        }
        if let Some(variable) = self.variable_at(address) {
            self.variables.push(variable);
            self.add((without_serial_numbers(&variable.readable_name()), address.0 - variable.address.0));
        }
    }
}

/// A compiler numbers its clones and static variables through a whole file, as in `count.3` and `f.isra.0`.
fn without_serial_numbers(name: &str) -> Vec<&str> {
    name.split('.').map(|part| part.trim_start_matches(|letter: char| letter.is_ascii_digit())).collect()
}
