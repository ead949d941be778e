//! An input's value as bytes, and the place in a process where they belong.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::Register;
use perfql_base::{Result, Value, fail, failure};
use perfql_code::inputs::{Contents, STACK_ARGUMENTS, register_contents, variable_contents};
use perfql_inject::process::{PAGE, Process};

use super::pool::Pool;
use crate::{Key, Slot};

/// A frame holds the general registers, the vector registers and the stack arguments.
pub const VECTORS_AT: u64 = 16 * 8;
pub const STACK_AT: u64 = VECTORS_AT + 16 * 32;
pub const FRAME_SIZE: u64 = STACK_AT + 8 * STACK_ARGUMENTS as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// An offset in the frame.
    Frame(u64),
    Memory(u64),
}

pub fn offset_of(register: Register) -> u64 {
    if register.is_gpr() {
        8 * register.full_register().number() as u64
    } else {
        VECTORS_AT + 32 * register.number() as u64
    }
}

pub fn encode(process: &Process, key: &Key, value: &Value, buffers: &mut Buffers) -> Result<(Place, Vec<u8>)> {
    let is_buffer = matches!(value, Value::Text(_) | Value::Bytes(_));
    let mut pointer = || buffers.pointer(process, key, value);
    Ok(match &key.slot {
        Slot::Register(register) if is_buffer && register.is_gpr() => (Place::Frame(offset_of(*register)), pointer()?),
        Slot::Register(register) => (Place::Frame(offset_of(*register)), register_contents(*register, value)),
        Slot::Stack(number) => {
            let mut word = if is_buffer { pointer()? } else { value.bytes() };
            word.resize(8, 0);
            (Place::Frame(STACK_AT + 8 * *number as u64), word)
        }
        Slot::Address(address) => (Place::Memory(*address), value.bytes()),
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

fn find_variable(process: &Process, name: &str) -> Result<(u64, usize)> {
    const KEYS: &str = "An input is arg0 and up, a register, an address such as '0x42000000000', or a global variable";
    let Some(binary) = &process.binary else { fail!("unknown input '{name}'. {KEYS} of a file") };
    let variable = binary.elf.find_variable(name).map_err(|error| failure!("{error}. {KEYS}"))?;
    if !binary.elf.segment_at(variable.address).is_some_and(|segment| segment.writable) {
        fail!("{name} cannot be given: it is a constant, whose value the compiler may have built into the code");
    }
    Ok((process.runtime(variable.address), variable.size as usize))
}

/// The text and bytes that inputs point to. Each starts a cache line, and is followed by a NUL.
pub struct Buffers {
    pub range: Option<Range<u64>>,
    next: u64,
    placed: BTreeMap<(String, Vec<u8>), u64>,
}

impl Buffers {
    pub fn allocate(process: &mut Process, pool: &Pool) -> Result<Self> {
        let room = |(key, value): &(Key, Value)| match (&key.slot, value) {
            (Slot::Address(_), _) => 0,
            (_, Value::Text(_) | Value::Bytes(_)) => Self::room(value.bytes().len()),
            _ => 0,
        };
        let size: u64 = pool.inputs.iter().flatten().map(room).sum();
        // The spare page is for code that reads ahead.
        let start = if size > 0 { process.allocate(size + PAGE)? } else { 0 };
        Ok(Self { range: (size > 0).then_some(start..start + size), next: start, placed: BTreeMap::new() })
    }

    fn room(length: usize) -> u64 {
        (length as u64 + 1).next_multiple_of(64)
    }

    /// Two keys never share a buffer, even with equal contents: one may be a destination.
    fn pointer(&mut self, process: &Process, key: &Key, value: &Value) -> Result<Vec<u8>> {
        let bytes = value.bytes();
        let address = *self.placed.entry((key.spelling.clone(), bytes.clone())).or_insert(self.next);
        if address == self.next {
            process.tracee.write(address, &bytes)?;
            self.next += Self::room(bytes.len());
        }
        Ok(address.to_le_bytes().into())
    }
}
