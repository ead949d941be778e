//! The `data` argument, as inputs that exploration takes as given.

use perfql_binary::Elf;
use perfql_explore::Pin;

use crate::inputs::{Key, Slot, Sweep};
use crate::{Result, Value, fail, failure};

const MAX_COMBINATIONS: usize = 1024;

/// The pins of each exploration.
pub fn combinations(data: Option<&Sweep>, elf: Option<&Elf>) -> Result<Vec<Vec<Pin>>> {
    let Some(data) = data else { return Ok(vec![Vec::new()]) };
    if data.count() > MAX_COMBINATIONS {
        fail!("the lists in data make {} combinations; at most {MAX_COMBINATIONS} are explored", data.count());
    }
    data.combinations()
        .iter()
        .map(|assignment| assignment.iter().map(|(key, value)| pin(key, value, elf)).collect())
        .collect()
}

fn pin(key: &Key, value: &Value, elf: Option<&Elf>) -> Result<Pin> {
    let (mut bytes, is_buffer) = (value.bytes(), matches!(value, Value::Text(_) | Value::Bytes(_)));
    if bytes.is_empty() && !is_buffer {
        fail!("{} must be a number, text or bytes, not {value}", key.spelling);
    }
    let number = bytes.iter().take(16).rev().fold(0, |number, byte| number << 8 | u128::from(*byte));
    Ok(match &key.slot {
        Slot::Register(register) if is_buffer && register.is_gpr() => Pin::Buffer(*register, bytes),
        Slot::Register(_) if bytes.len() > 16 => fail!("only the first 16 bytes of {} can be given here", key.spelling),
        Slot::Register(register) => Pin::Register(*register, number),
        Slot::Stack(_) if is_buffer => fail!("{} is passed on the stack, and can only be a number here", key.spelling),
        Slot::Stack(index) => Pin::Stack(*index as u64, number as u64),
        Slot::Address(address) => Pin::Memory(*address, bytes),
        Slot::Variable(name) => {
            let elf = elf.ok_or_else(|| {
                failure!("data has the key {name}, which is not a register, and assembly has no variables")
            })?;
            let variable = elf.find_variable(name).map_err(|error| failure!("in data, {error}"))?;
            bytes.truncate(variable.size.max(1) as usize);
            Pin::Global(variable.address, bytes)
        }
    })
}
