//! The `data` argument, as inputs that exploration takes as given.

use perfql_base::{Result, fail, failure};
use perfql_binary::Elf;
use perfql_explore::{CELL_BLOCK, CELLS, Pin};

use crate::inputs::{Assignment, Contents, Slot, Sweep, file_of, is_buffer, register_contents, variable_contents};

const MAX_COMBINATIONS: usize = 1024;

/// The pins of each exploration.
pub fn combinations(data: Option<&Sweep>, elf: Option<&Elf>) -> Result<Vec<Vec<Pin>>> {
    let Some(data) = data else { return Ok(vec![Vec::new()]) };
    if data.count() > MAX_COMBINATIONS {
        fail!("the lists in data make {} combinations; at most {MAX_COMBINATIONS} are explored", data.count());
    }
    data.combinations().iter().map(|assignment| pins(assignment, elf)).collect()
}

fn pins(assignment: &Assignment, elf: Option<&Elf>) -> Result<Vec<Pin>> {
    // What variables point to takes blocks from the end, since exploration takes its own from the start.
    let (mut pins, mut pointee) = (Vec::new(), CELLS.end);
    for (key, value) in assignment {
        if file_of(value).is_some() {
            fail!("{} is a file, which only benchmark takes; give text or bytes", key.spelling);
        }
        let (bytes, is_buffer) = (value.bytes(), is_buffer(value));
        let pin = match &key.slot {
            Slot::Register(register) if is_buffer && register.is_gpr() => Pin::Buffer(*register, bytes),
            Slot::Register(register) => {
                let contents = register_contents(*register, value);
                match register.is_gpr() {
                    true => Pin::Register(*register, number(&contents) as u64),
                    false => Pin::Vector(*register, [number(&contents[..16]), number(&contents[16..])]),
                }
            }
            Slot::Stack(_) if is_buffer => {
                fail!("{} is passed on the stack, and can only be a number here", key.spelling)
            }
            Slot::Stack(index) => Pin::Stack(*index as u64, number(&bytes) as u64),
            Slot::Address(address) => Pin::Memory(*address, bytes),
            Slot::Variable(name) => {
                let elf = elf.ok_or_else(|| {
                    failure!("data has the key {name}, which is not a register, and assembly has no variables")
                })?;
                let variable = elf.find_variable(name).map_err(|error| failure!("in data, {error}"))?;
                // A number may also go to a label without a size, or to the start of an array.
                let size = if is_buffer { variable.size } else { variable.size.clamp(1, 8) };
                match variable_contents(name, size as usize, value)? {
                    Contents::Bytes(bytes) => Pin::Global(variable.address, bytes),
                    Contents::Pointer => {
                        pointee -= (bytes.len() as u64 + 1).next_multiple_of(CELL_BLOCK);
                        pins.push(Pin::Memory(pointee, bytes));
                        Pin::Global(variable.address, pointee.to_le_bytes().into())
                    }
                }
            }
        };
        pins.push(pin);
    }
    Ok(pins)
}

fn number(little_endian: &[u8]) -> u128 {
    little_endian.iter().rev().fold(0, |number, byte| number << 8 | u128::from(*byte))
}
