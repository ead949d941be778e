//! Recognizes calls that print numbers or the program's own text. Their work hardly depends on what they print, though
//! their code is full of branches that do.

use iced_x86::Register;
use perfql_binary::RuntimeAddress;
use perfql_code::inputs::ARGUMENT_REGISTERS;
use perfql_inject::Process;

use super::coverage::ARGUMENTS;
use super::taint::Location;
use super::walk::Step;
use crate::harness::stepping::value_of;

const LONGEST_FORMAT: usize = 1024;

/// What a printing function takes, in the order of its arguments.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    /// A number or a character to print, which may be anything.
    Value,
    Text,
    /// A stream, a buffer, a length or a width.
    Fixed,
    /// A format, which says what follows.
    Format,
}

fn parts_of(symbol: &str) -> Option<&'static [Part]> {
    use Part::*;
    Some(match symbol.trim_start_matches("_IO_").trim_end_matches("_unlocked") {
        "putchar" => &[Value],
        "putc" | "fputc" => &[Value, Fixed],
        "puts" => &[Text],
        "fputs" => &[Text, Fixed],
        "fwrite" => &[Text, Fixed, Fixed, Fixed],
        "printf" => &[Format],
        "fprintf" | "sprintf" | "dprintf" | "__printf_chk" => &[Fixed, Format],
        "snprintf" | "__fprintf_chk" => &[Fixed, Fixed, Format],
        "__sprintf_chk" => &[Fixed, Fixed, Fixed, Format],
        "__snprintf_chk" => &[Fixed, Fixed, Fixed, Fixed, Format],
        // The `<<` and `put` of a C++ `ostream`.
        name if ["_ZNSolsE", "_ZNSo9_M_insert", "_ZNSo3put"].iter().any(|start| name.starts_with(start)) => {
            &[Fixed, Value]
        }
        name if name.starts_with("_ZSt16__ostream_insert") => &[Fixed, Text, Fixed],
        name if name.starts_with("_ZStlsISt11char_traits") => &[Fixed, Text],
        _ => return None,
    })
}

/// What the conversions of a format take from the general registers.
fn conversions(format: &[u8]) -> Vec<Part> {
    let (mut parts, mut is_in_conversion) = (Vec::new(), false);
    for byte in format.iter().take_while(|byte| **byte != 0) {
        match (is_in_conversion, byte) {
            (_, b'%') => is_in_conversion = !is_in_conversion,
            (true, b'*') => parts.push(Part::Fixed),
            (true, b's' | b'c' | b'd' | b'i' | b'u' | b'o' | b'x' | b'X' | b'p') => {
                parts.push(if *byte == b's' { Part::Text } else { Part::Value });
                is_in_conversion = false;
            }
            (true, b'e' | b'E' | b'f' | b'F' | b'g' | b'G' | b'a' | b'A' | b'm') => is_in_conversion = false,
            _ => {}
        }
    }
    parts
}

/// Whether the call of `symbol` that `step` is about to make prints nothing whose length is an input.
pub fn is_plain_print(symbol: &str, process: &Process, step: &Step) -> bool {
    let value = |register: Register| value_of(register, step.registers).unwrap_or_default();
    let Some(parts) = parts_of(symbol) else {
        return is_plain_rust_print(symbol, step);
    };
    let mut parts = parts.to_vec();
    if parts.last() == Some(&Part::Format) {
        parts.extend(conversions(
            &process.read_some(RuntimeAddress(value(ARGUMENT_REGISTERS[parts.len() - 1])), LONGEST_FORMAT),
        ));
    }
    let is_own = |register| process.module.as_ref().is_some_and(|module| module.extent().contains(&value(register)));
    let is_plain = |(part, register): (&Part, Register)| match part {
        Part::Value => true,
        // An input may choose among the program's own texts. The stream may be one of its variables.
        _ if step.taint.of_register(register) & ARGUMENTS == 0 => true,
        Part::Text | Part::Format => is_own(register),
        Part::Fixed => false,
    };
    parts.len() <= ARGUMENT_REGISTERS.len() && parts.iter().zip(ARGUMENT_REGISTERS).all(is_plain)
}

/// Rust passes what it prints in memory. A slice or a string would have put two arguments of the target there.
fn is_plain_rust_print(symbol: &str, step: &Step) -> bool {
    let is_in_frame = |location: &Location| matches!(location, Location::Memory(at) if (step.registers.rsp..step.frame_end).contains(at));
    let in_frame = step.taint.labels.iter().filter(|(location, _)| is_in_frame(location));
    ["std::io::stdio::_print", "std::io::stdio::_eprint"].contains(&&*perfql_base::demangle(symbol))
        && in_frame.fold(0, |all, (_, labels)| all | labels & ARGUMENTS).count_ones() <= 1
}
