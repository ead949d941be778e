//! Instructions as Intel-syntax text that LLVM's assembler reads back.

use iced_x86::{
    FormatMnemonicOptions, Formatter, Instruction, IntelFormatter, MemorySizeOptions, Mnemonic, OpKind, Register,
};

pub struct Syntax(IntelFormatter);

impl Default for Syntax {
    fn default() -> Self {
        let mut formatter = IntelFormatter::new();
        let options = formatter.options_mut();
        options.set_hex_prefix("0x");
        options.set_hex_suffix("");
        options.set_uppercase_hex(false);
        options.set_space_after_operand_separator(true);
        options.set_memory_size_options(MemorySizeOptions::Always);
        options.set_rip_relative_addresses(true);
        Self(formatter)
    }
}

/// Whether an x87 instruction is written with its one operand that is not the top of the stack.
fn implies_stack_top(instruction: &Instruction) -> bool {
    use Mnemonic::{Fcom, Fcomp, Fld, Fst, Fstp, Fucom, Fucomp, Fxch};
    (0..instruction.op_count()).any(|at| instruction.op_kind(at) == OpKind::Memory)
        || matches!(instruction.mnemonic(), Fld | Fst | Fstp | Fxch | Fcom | Fcomp | Fucom | Fucomp)
}

impl Syntax {
    /// `encoding` is the instruction's bytes. LLVM takes no number as a branch's target, so that is `.L` and the address.
    pub fn assembly(&mut self, instruction: &Instruction, encoding: &[u8]) -> String {
        if instruction.is_invalid() {
            return format!(".byte {:#04x}", encoding.first().unwrap_or(&0));
        }
        let (mut instruction, mut text) = (*instruction, String::new());
        if instruction.op0_kind() == OpKind::NearBranch64 {
            return format!(
                "{} .L{:x}",
                self.mnemonic(&instruction).unwrap_or_default(),
                instruction.near_branch_target()
            );
        }
        // These only pad, or serve MPX, which is gone; LLVM does not take them.
        if instruction.mnemonic() == Mnemonic::Nop {
            instruction.set_segment_prefix(Register::None);
        }
        if instruction.op_code().can_use_bnd_prefix() {
            instruction.set_has_repne_prefix(false);
        }
        self.0.format(&instruction, &mut text);
        if text.starts_with('f') && implies_stack_top(&instruction) {
            return text.trim_end_matches(", st").replacen(" st, ", " ", 1);
        }
        text
    }

    /// Without prefixes, in lower case.
    pub fn mnemonic(&mut self, instruction: &Instruction) -> Option<String> {
        let mut text = String::new();
        self.0.format_mnemonic_options(instruction, &mut text, FormatMnemonicOptions::NO_PREFIXES);
        (!instruction.is_invalid()).then_some(text)
    }
}
