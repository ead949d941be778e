//! Lays a pool of inputs out in a process, and emits the code that hands them to the target.
//!
//! Values that every input shares are in a frame of registers, or written to memory once. The others are columns of a
//! table that has a record for each call.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::Register;
use iced_x86::code_asm::*;
use perfql_base::{Result, fail};
use perfql_binary::RuntimeAddress;
use perfql_code::inputs::Slot;
use perfql_inject::emitter::{Emitter, emit, word};
use perfql_inject::{PAGE, Process};

use super::dataflow::{RegisterSet, Snippet};
pub use super::values::GivenMemory;
use super::values::{Buffers, FRAME_SIZE, Place, STACK_AT, VECTORS_AT, encode, offset_of};
use crate::inputs::Pool;
use crate::ranges::{overlap, widened};

/// A snippet's pointers are this far apart, and not a whole number of pages, so that they fall in different cache sets.
const SCRATCH_SPACING: u64 = 4 * PAGE + 128;
/// The room on either side of them, for a pointer that moves on with each copy.
const SCRATCH_MARGIN: u64 = 64 << 20;
/// 1.0000002 as a double, and in its low half 1.0000001 as a float. Some dividers are quicker for exactly 1.
const NEAR_ONE: u64 = 0x3ff0_0000_3f80_0001;
const MAX_RECORD: u64 = 1024;
const MAX_TABLE: u64 = 1 << 30;

/// Something that differs between the inputs, and where it is in their records.
struct Column {
    place: Place,
    offset: u64,
    size: u64,
}

pub struct Arguments {
    /// The registers and stack arguments as given.
    frame: RuntimeAddress,
    /// The same after an assembly `setup`; the target's are loaded from here.
    prepared: RuntimeAddress,
    pub given: RegisterSet,
    /// The general registers that have one value in every call.
    constants: BTreeMap<Register, u64>,
    pub stack_arguments: u64,
    /// Whether vector registers are loaded as `ymm`.
    wide: bool,
    columns: Vec<Column>,
    /// For each input, its columns; and the size of such a record.
    records: Vec<Vec<u8>>,
    pub stride: u64,
    /// The variable that points at the next record.
    pub cursor: RuntimeAddress,
    /// The variables that hold the size in bytes of the table's period, and where that ends.
    period: RuntimeAddress,
    pub table: Range<u64>,
    /// Room for one record outside the table.
    selected: RuntimeAddress,
    /// The memory that the inputs are in, or point to.
    pub memory: Vec<GivenMemory>,
}

pub fn gpr(register: Register) -> AsmRegister64 {
    get_gpr64(register.full_register()).unwrap_or(rax)
}

pub fn xmm(register: Register) -> AsmRegisterXmm {
    get_xmm(Register::XMM0 + register.number() as u32).unwrap_or(xmm0)
}

fn ymm(register: Register) -> AsmRegisterYmm {
    get_ymm(Register::YMM0 + register.number() as u32).unwrap_or(ymm0)
}

impl Arguments {
    pub fn lay_out(process: &mut Process, pool: &Pool, snippet: &Snippet, has_assembly_setup: bool) -> Result<Self> {
        let slots = || pool.inputs.iter().flatten().map(|(key, _)| &key.slot);
        let registers =
            || slots().filter_map(|slot| if let Slot::Register(register) = slot { Some(*register) } else { None });
        let frame = process.variable(FRAME_SIZE)?;
        let mut arguments = Self {
            frame,
            prepared: if has_assembly_setup { process.variable(FRAME_SIZE)? } else { frame },
            given: RegisterSet::of(registers()),
            constants: BTreeMap::new(),
            stack_arguments: slots()
                .map(|slot| if let Slot::Stack(n) = slot { *n as u64 + 1 } else { 0 })
                .max()
                .unwrap_or(0),
            wide: snippet.uses_wide_vectors || registers().any(|register| register.is_ymm()),
            columns: Vec::new(),
            records: vec![Vec::new(); pool.inputs.len()],
            stride: 0,
            cursor: process.variable(8)?,
            period: process.variable(16)?,
            table: 0..0,
            selected: RuntimeAddress(0),
            memory: Vec::new(),
        };
        map_addresses(process, pool)?;
        let lanes = if snippet.uses_singles { NEAR_ONE as u32 as u64 * 0x1_0000_0001 } else { NEAR_ONE };
        let mut defaults = [vec![0; VECTORS_AT as usize], lanes.to_le_bytes().repeat(64)].concat();
        // A variadic function reads the number of vector arguments from `al`.
        if snippet.used.is_empty() {
            defaults[0] = (arguments.given & RegisterSet::arguments()).vectors().count() as u8;
        }
        process.write(frame, &defaults)?;
        arguments.point_to_scratch(process, snippet)?;

        let mut buffers = Buffers::allocate(process, pool)?;
        // For each place: the key that names it, and what each input has there.
        type Contents = Vec<Option<Vec<u8>>>;
        let mut places: BTreeMap<Place, (&str, Contents)> = BTreeMap::new();
        for (index, input) in pool.inputs.iter().enumerate() {
            for (key, value) in input {
                let (place, bytes) = encode(process, key, value, &mut buffers)?;
                places.entry(place).or_insert_with(|| (&key.spelling, vec![None; pool.inputs.len()])).1[index] =
                    Some(bytes);
            }
        }
        arguments.memory = buffers.given;
        for (place, (key, values)) in places {
            arguments.add(process, key, place, &values)?;
        }
        arguments.selected = process.variable(arguments.stride.max(8))?;
        process.write(arguments.prepared, &process.read(frame, FRAME_SIZE as usize)?)?;
        // An assembly setup may change any register.
        if !has_assembly_setup {
            let frame = process.read_words(frame, VECTORS_AT as usize / 8)?;
            for register in RegisterSet::ALL.general() {
                if arguments.columns.iter().all(|column| column.place != Place::Frame(offset_of(register))) {
                    arguments.constants.insert(register, frame[register.number()]);
                }
            }
        }
        Ok(arguments)
    }

    pub fn set_register(&mut self, process: &Process, register: Register, value: u64) -> Result<()> {
        self.given |= RegisterSet::of([register]);
        self.constants.remove(&register);
        process.write_words(self.frame + offset_of(register), &[value])
    }

    /// Gives each pointer of a snippet zeroed memory. For a pointer chase, every word holds its own address instead.
    fn point_to_scratch(&self, process: &Process, snippet: &Snippet) -> Result<()> {
        let pointers: Vec<Register> = (snippet.pointers & !self.given).general().collect();
        if pointers.is_empty() {
            return Ok(());
        }
        let size = SCRATCH_SPACING * (pointers.len() as u64 + 1);
        let start = process.allocate(size + 2 * SCRATCH_MARGIN)? + SCRATCH_MARGIN;
        let contents = (start.0..start.0 + size).step_by(8).map(|address| if snippet.chases { address } else { 0 });
        process.write_words(start, &contents.collect::<Vec<u64>>())?;
        for (number, register) in (1..).zip(pointers) {
            process.write_words(self.frame + offset_of(register), &[start.0 + number * SCRATCH_SPACING])?;
        }
        Ok(())
    }

    fn address_of(&self, place: Place) -> RuntimeAddress {
        match place {
            Place::Frame(offset) => self.frame + offset,
            Place::Memory(address) => address,
        }
    }

    /// An input that does not mention a register has 0 there; one that does not mention memory does not read it.
    fn add(&mut self, process: &Process, key: &str, place: Place, values: &[Option<Vec<u8>>]) -> Result<()> {
        let present: Vec<&Vec<u8>> = values.iter().flatten().collect();
        let size = present.iter().map(|bytes| bytes.len()).max().unwrap_or(0);
        let address = self.address_of(place);
        process.write(address, present[0])?;
        if let Place::Memory(_) = place {
            self.memory.push(GivenMemory { key: key.into(), range: address.0..address.0 + size as u64 });
        }
        if present.iter().all(|bytes| *bytes == present[0])
            && (present.len() == values.len() || matches!(place, Place::Memory(_)))
        {
            return Ok(());
        }
        self.columns.push(Column { place, offset: self.stride, size: size as u64 });
        self.stride += size.next_multiple_of(8) as u64;
        if self.stride > MAX_RECORD {
            fail!(
                "the inputs differ in more than {MAX_RECORD} bytes, which would be copied for each call; pass them by pointer"
            );
        }
        for (record, value) in self.records.iter_mut().zip(values) {
            record.extend(value.iter().flatten());
            record.resize(self.stride as usize, 0);
        }
        Ok(())
    }

    /// Writes the records in `order`, with enough repeated after them that a window of `calls` never has to wrap.
    pub fn write_table(&mut self, process: &Process, order: &[u32], calls: u64) -> Result<()> {
        if self.stride == 0 {
            return Ok(());
        }
        let period = calls.next_multiple_of(order.len() as u64) * self.stride;
        let size = period + calls * self.stride;
        if size > MAX_TABLE {
            fail!("{calls} calls for each sample need too large a table of inputs; use fewer operations");
        }
        let mut table = Vec::with_capacity(size as usize);
        for input in order.iter().cycle().take((size / self.stride) as usize) {
            table.extend_from_slice(&self.records[*input as usize]);
        }
        let start = process.allocate(size)?;
        self.table = start.0..start.0 + size;
        process.write(start, &table)?;
        process.write_words(self.cursor, &[start.0])?;
        process.write_words(self.period, &[period, start.0 + period])
    }

    /// Points the cursor at one input, for a call that is not timed.
    pub fn select(&self, process: &Process, input: usize) -> Result<()> {
        process.write(self.selected, &self.records[input])?;
        process.write_words(self.cursor, &[self.selected.0])
    }

    /// Moves the cursor on by the number of bytes in `rax`.
    pub fn emit_advance(&self, code: &mut Emitter) -> Result<()> {
        emit!(code;
            add(rax, word(self.cursor));
            mov(rcx, rax);
            sub(rcx, word(self.period));
            cmp(rax, word(self.period + 8));
            cmovae(rax, rcx);
            mov(word(self.cursor), rax);
        );
        Ok(())
    }

    /// Makes the cursor's record the current input, in the frame and in memory.
    pub fn emit_take_record(&self, code: &mut Emitter) -> Result<()> {
        emit!(code; mov(rsi, word(self.cursor)));
        for column in &self.columns {
            emit_copy(code, rsi + column.offset, self.address_of(column.place), column.size)?;
        }
        Ok(())
    }

    /// Loads registers from the frame as it was given, for `setup` and `teardown`.
    pub fn emit_load_given(&self, code: &mut Emitter) -> Result<()> {
        self.emit_load(code, RegisterSet::ALL, |offset| ptr((self.frame + offset).0))
    }

    /// Keeps the registers as an assembly `setup` left them.
    pub fn emit_keep_prepared(&self, code: &mut Emitter) -> Result<()> {
        for register in RegisterSet::ALL.general() {
            emit!(code; mov(word(self.prepared + offset_of(register)), gpr(register)));
        }
        for register in RegisterSet::ALL.vectors() {
            let slot = ptr((self.prepared + offset_of(register)).0);
            if self.wide { emit!(code; vmovups(slot, ymm(register))) } else { emit!(code; movups(slot, xmm(register))) }
        }
        Ok(())
    }

    /// Sets up one call: memory, stack arguments and `registers`. `record` is where this call's record is, in a batch.
    pub fn emit_call_inputs(
        &self,
        code: &mut Emitter,
        registers: RegisterSet,
        record: Option<AsmMemoryOperand>,
    ) -> Result<()> {
        let source = |offset: u64| {
            let column = self.columns.iter().find(|column| column.place == Place::Frame(offset));
            let frame = if offset < STACK_AT { self.prepared } else { self.frame };
            record.zip(column).map_or(ptr((frame + offset).0), |(record, column)| record + column.offset)
        };
        for column in &self.columns {
            if let (Some(record), Place::Memory(address)) = (record, column.place) {
                emit_copy(code, record + column.offset, address, column.size)?;
            }
        }
        for argument in 0..self.stack_arguments {
            emit!(code; mov(rax, qword_ptr(source(STACK_AT + 8 * argument))); mov(qword_ptr(rsp + 8 * argument), rax));
        }
        self.emit_load(code, registers, source)
    }

    /// Like `emit_call_inputs`, but with immediates for constants, as in compiled code. A load in their place makes
    /// calls that overlap about a cycle slower.
    pub fn emit_call_inputs_as_compiled(
        &self,
        code: &mut Emitter,
        registers: RegisterSet,
        record: Option<AsmMemoryOperand>,
    ) -> Result<()> {
        self.emit_call_inputs(code, registers & !RegisterSet::of(self.constants.keys().copied()), record)?;
        for (register, value) in self.constants.iter().filter(|(register, _)| registers.has(**register)) {
            match (get_gpr32(register.full_register32()), u32::try_from(*value)) {
                (Some(low_half), Ok(value)) => emit!(code; mov(low_half, value)),
                _ => emit!(code; mov(gpr(*register), *value)),
            }
        }
        Ok(())
    }

    /// The registers that `emit_call_inputs` uses for itself.
    pub fn temporaries(&self) -> RegisterSet {
        let copies =
            self.stack_arguments > 0 || self.columns.iter().any(|column| matches!(column.place, Place::Memory(_)));
        if copies { RegisterSet::of([Register::RAX, Register::R11]) } else { RegisterSet::default() }
    }

    fn emit_load(
        &self,
        code: &mut Emitter,
        registers: RegisterSet,
        source: impl Fn(u64) -> AsmMemoryOperand,
    ) -> Result<()> {
        for register in registers.general() {
            emit!(code; mov(gpr(register), qword_ptr(source(offset_of(register)))));
        }
        for register in registers.vectors() {
            let slot = source(offset_of(register));
            if self.wide { emit!(code; vmovups(ymm(register), slot)) } else { emit!(code; movups(xmm(register), slot)) }
        }
        Ok(())
    }
}

/// Maps the pages of the inputs that are given by their addresses.
fn map_addresses(process: &Process, pool: &Pool) -> Result<()> {
    let extents = pool.inputs.iter().flatten().filter_map(|(key, value)| match key.slot {
        Slot::Address(address) => Some(address..address.saturating_add(value.bytes().len().max(1) as u64)),
        _ => None,
    });
    for pages in widened(&extents.collect::<Vec<_>>(), PAGE) {
        let start = RuntimeAddress(pages.start);
        if let Err(errno) = process.map(Some(start), pages.end - pages.start, libc::PROT_READ | libc::PROT_WRITE) {
            let reason = match process.mappings()?.iter().find(|mapping| overlap(&mapping.range, &pages)) {
                Some(owner) => {
                    format!("the program owns it ({:#x}-{:#x} {})", owner.range.start, owner.range.end, owner.name)
                }
                None => format!("the kernel will not map it ({})", errno.desc()),
            };
            fail!(
                "memory at {start} cannot be given: {reason}. Name a variable, or use a free address such as 0x42000000000"
            );
        }
    }
    Ok(())
}

/// Copies in the widest pieces that fit, through `rax` and `r11`.
fn emit_copy(code: &mut Emitter, source: AsmMemoryOperand, destination: RuntimeAddress, size: u64) -> Result<()> {
    emit!(code; mov(r11, destination.0));
    let mut done = 0;
    while done < size {
        let piece = 1 << (size - done).min(8).ilog2();
        match piece {
            8 => emit!(code; mov(rax, qword_ptr(source + done)); mov(qword_ptr(r11 + done), rax)),
            4 => emit!(code; mov(eax, dword_ptr(source + done)); mov(dword_ptr(r11 + done), eax)),
            2 => emit!(code; movzx(eax, word_ptr(source + done)); mov(word_ptr(r11 + done), ax)),
            _ => emit!(code; movzx(eax, byte_ptr(source + done)); mov(byte_ptr(r11 + done), al)),
        }
        done += piece;
    }
    Ok(())
}
