//! The `data` argument, as inputs that exploration takes as given.

use iced_x86::Register;
use perfql_binary::Elf;
use perfql_explore::{ARGUMENT_REGISTERS, Pin};

use crate::{Result, Value, fail, failure};

const MAX_COMBINATIONS: usize = 1024;

/// Each key, and its value or list of values.
#[derive(Clone, Debug, Default)]
pub struct Pins(pub Vec<(String, Value)>);

impl Pins {
    pub(super) fn combinations(&self, elf: Option<&Elf>) -> Result<Vec<Vec<Pin>>> {
        let mut combinations = vec![Vec::new()];
        for (key, values) in &self.0 {
            let pins = values.items().iter().map(|value| pin(key, value, elf)).collect::<Result<Vec<Pin>>>()?;
            if pins.is_empty() || pins.len() * combinations.len() > MAX_COMBINATIONS {
                fail!("the lists in data must make from 1 to {MAX_COMBINATIONS} combinations");
            }
            let extend = |earlier: &Vec<Pin>| {
                pins.iter().map(|pin| [&earlier[..], std::slice::from_ref(pin)].concat()).collect::<Vec<_>>()
            };
            combinations = combinations.iter().flat_map(extend).collect();
        }
        Ok(combinations)
    }
}

fn pin(key: &str, value: &Value, elf: Option<&Elf>) -> Result<Pin> {
    let (bytes, is_buffer) = match value {
        Value::Integer(number) => (number.to_le_bytes()[..8].to_vec(), false),
        Value::Boolean(truth) => (u64::from(*truth).to_le_bytes().to_vec(), false),
        Value::Double(number) => (number.to_le_bytes().to_vec(), false),
        Value::Float(number) => (number.to_le_bytes().to_vec(), false),
        Value::Text(text) => ([text.as_bytes(), &[0]].concat(), true),
        Value::Bytes(bytes) => (bytes.clone(), true),
        _ => fail!("data.{key} must be a number, text or bytes, not {value}"),
    };
    let number = bytes.iter().take(16).rev().fold(0, |number, byte| number << 8 | u128::from(*byte));
    let argument = key.strip_prefix("arg").and_then(|index| index.parse::<usize>().ok());
    let named = || Register::values().find(|register| format!("{register:?}").eq_ignore_ascii_case(key));
    let register = argument.map_or_else(named, |index| ARGUMENT_REGISTERS.get(index).copied());
    let address = key.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
    Ok(match (register, argument, address) {
        (Some(register), ..) if register.is_xmm() && register.number() < 16 => Pin::Register(register, number),
        (Some(register), ..) if !register.is_gpr() || register.full_register() == Register::RSP => {
            fail!("data cannot set {key}")
        }
        (Some(register), ..) if is_buffer => Pin::Buffer(register, bytes),
        (Some(register), ..) => Pin::Register(register, number),
        (_, Some(_), _) if is_buffer => fail!("data.{key} is passed on the stack, and can only be a number"),
        (_, Some(index), _) => Pin::Stack((index - ARGUMENT_REGISTERS.len()) as u64, number as u64),
        (.., Some(address)) => Pin::Memory(address, bytes),
        _ => {
            let variable = elf.and_then(|elf| elf.find_variable(key).ok()).ok_or_else(|| {
                failure!(
                    "data has the key {key}, which is not argN, a register, a '0x...' address or a variable of the file"
                )
            })?;
            Pin::Global(variable.address, bytes[..bytes.len().min(variable.size.max(1) as usize)].to_vec())
        }
    })
}
