//! An input's value as bytes, and the place in a process where they belong.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use iced_x86::Register;
use perfql_base::{Result, Value, expand_home, fail, failure};
use perfql_binary::RuntimeAddress;
use perfql_code::inputs::{
    Contents, Key, STACK_ARGUMENTS, Slot, file_of, is_buffer, register_contents, variable_contents,
};
use perfql_inject::{PAGE, Process};

use super::CACHE_LINE;
use crate::inputs::Pool;

/// A frame holds the general registers, the vector registers and the stack arguments, from these offsets on.
pub const VECTORS_AT: u64 = 16 * 8;
pub const STACK_AT: u64 = VECTORS_AT + 16 * 32;
pub const FRAME_SIZE: u64 = STACK_AT + 8 * STACK_ARGUMENTS as u64;
/// A file is copied into the process in pieces of this size.
const PIECE: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// An offset in the frame.
    Frame(u64),
    Memory(RuntimeAddress),
}

/// Memory that an input is in, or points to.
#[derive(Clone)]
pub struct GivenMemory {
    /// The key of the input, as it was spelled.
    pub key: String,
    pub range: Range<u64>,
}

pub fn offset_of(register: Register) -> u64 {
    if register.is_gpr() {
        8 * register.full_register().number() as u64
    } else {
        VECTORS_AT + 32 * register.number() as u64
    }
}

pub fn encode(process: &Process, key: &Key, value: &Arc<Value>, buffers: &mut Buffers) -> Result<(Place, Vec<u8>)> {
    let mut pointer = || buffers.pointer(process, key, value).map(|address| address.0.to_le_bytes().to_vec());
    Ok(match &key.slot {
        Slot::Register(register) if is_buffer(value) && register.is_gpr() => {
            (Place::Frame(offset_of(*register)), pointer()?)
        }
        Slot::Register(register) => (Place::Frame(offset_of(*register)), register_contents(*register, value)),
        Slot::Stack(number) => {
            let mut word = if is_buffer(value) { pointer()? } else { value.bytes() };
            word.resize(8, 0);
            (Place::Frame(STACK_AT + 8 * *number as u64), word)
        }
        Slot::Address(address) => (Place::Memory(RuntimeAddress(*address)), value.bytes()),
        Slot::Variable(name) => {
            let (address, size) = find_variable(process, name)?;
            let bytes = match variable_contents(name, size, value)? {
                Contents::Bytes(bytes) => bytes,
                Contents::Pointer => pointer()?,
            };
            (Place::Memory(address), bytes)
        }
    })
}

fn find_variable(process: &Process, name: &str) -> Result<(RuntimeAddress, usize)> {
    const KEYS: &str = "An input is arg0 and up, a register, an address such as '0x42000000000', or a global variable";
    let Some(module) = &process.module else { fail!("unknown input '{name}'. {KEYS} of a file") };
    let variable = module.elf().find_variable(name).map_err(|error| failure!("{error}. {KEYS}"))?;
    if !module.elf().segment_at(variable.address).is_some_and(|segment| segment.writable) {
        fail!("{name} cannot be given: it is a constant, whose value the compiler may have built into the code");
    }
    Ok((module.runtime(variable.address), variable.size as usize))
}

/// The text, bytes and files that inputs point to. Each starts a cache line, and is followed by a NUL.
pub struct Buffers {
    next: RuntimeAddress,
    /// By the value's identity. So two keys never share a buffer, even with equal contents: one may be a destination.
    lengths: HashMap<*const Value, u64>,
    placed: HashMap<*const Value, RuntimeAddress>,
    pub given: Vec<GivenMemory>,
}

fn room_for(length: u64) -> u64 {
    (length + 1).next_multiple_of(CACHE_LINE)
}

fn open(path: &str) -> Result<(File, u64)> {
    let unreadable = |error| failure!("cannot read {path}: {error}");
    // Opening a FIFO would wait for its writer.
    if !expand_home(path).metadata().map_err(unreadable)?.is_file() {
        fail!("{path} is not a regular file");
    }
    let file = File::open(expand_home(path)).map_err(unreadable)?;
    let length = file.metadata().map_err(unreadable)?.len();
    Ok((file, length))
}

impl Buffers {
    pub fn allocate(process: &Process, pool: &Pool) -> Result<Self> {
        let mut lengths = HashMap::new();
        for (key, value) in pool.inputs.iter().flatten() {
            if is_buffer(value) && !matches!(key.slot, Slot::Address(_)) && !lengths.contains_key(&Arc::as_ptr(value)) {
                let length = match file_of(value) {
                    Some(path) => open(path)?.1,
                    None => value.contents().len() as u64,
                };
                lengths.insert(Arc::as_ptr(value), length);
            }
        }
        let size: u64 = lengths.values().copied().map(room_for).sum();
        // The spare page is for code that reads ahead.
        let next = if size > 0 { process.allocate(size + PAGE)? } else { RuntimeAddress(0) };
        Ok(Self { next, lengths, placed: HashMap::new(), given: Vec::new() })
    }

    fn pointer(&mut self, process: &Process, key: &Key, value: &Arc<Value>) -> Result<RuntimeAddress> {
        if let Some(address) = self.placed.get(&Arc::as_ptr(value)) {
            return Ok(*address);
        }
        let (address, length) = (self.next, self.lengths[&Arc::as_ptr(value)]);
        if let Some(path) = file_of(value) {
            let (mut file, mut piece) = (open(path)?.0, vec![0; PIECE]);
            for offset in (0..length).step_by(PIECE) {
                let piece = &mut piece[..(length - offset).min(PIECE as u64) as usize];
                file.read_exact(piece).map_err(|error| failure!("cannot read {path}: {error}"))?;
                process.write(address + offset, piece)?;
            }
        } else {
            process.write(address, value.contents())?;
        }
        self.next = address + room_for(length);
        self.placed.insert(Arc::as_ptr(value), address);
        self.given.push(GivenMemory { key: key.spelling.clone(), range: address.0..self.next.0 });
        Ok(address)
    }
}
