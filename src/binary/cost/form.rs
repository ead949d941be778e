//! The forms of instruction that the scheduling models tell apart. The table's generator shares this file.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

/// What a table entry's name has after iced-x86's name for the opcode: first for its operand kind, then for a special case.
pub fn suffixes(instruction: &Instruction) -> (&'static str, &'static str) {
    let count = instruction.op_count();
    let is_register = |at: u32| instruction.op_kind(at) == OpKind::Register;
    let kind = if (0..count).any(|at| instruction.op_kind(at) == OpKind::Memory) { "@" } else { "" };
    let is_indexed_lea = instruction.mnemonic() == Mnemonic::Lea && instruction.memory_index() != Register::None;
    let special = if instruction.op_mask() != Register::None {
        "{k}"
    } else if is_indexed_lea && instruction.memory_index_scale() > 1 {
        "*"
    } else if is_indexed_lea && instruction.memory_base() != Register::None && instruction.memory_displacement64() != 0
    {
        "+"
    } else if count >= 2
        && is_register(count - 2)
        && is_register(count - 1)
        && instruction.op_register(count - 2) == instruction.op_register(count - 1)
    {
        "="
    } else {
        ""
    };
    (kind, special)
}
