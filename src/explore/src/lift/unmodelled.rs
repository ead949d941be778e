//! Instructions and library calls that have no model: whatever they may change becomes unknown.

use iced_x86::{Instruction, InstructionInfoFactory, OpAccess, OpKind, Register};
use perfql_binary::never_returns;

use super::flags::Recipe;
use crate::ARGUMENT_REGISTERS;
use crate::machine::{Cut, Machine, Step};
use crate::memory::{IMPORT_SPACING, IMPORTS};

/// Stands for the target of a function pointer that is an input, or unknown.
pub const UNKNOWN_CODE: u64 = IMPORTS.end - IMPORT_SPACING;
const CALLER_SAVED: [Register; 3] = [Register::RAX, Register::R10, Register::R11];
/// `exit`, `exit_group`, `rt_sigreturn` and `execve`.
const FINAL_SYSTEM_CALLS: [u128; 4] = [60, 231, 15, 59];

pub fn described(instruction: &Instruction) -> String {
    format!("instruction {:?}", instruction.mnemonic()).to_lowercase()
}

/// For well-known functions: their arguments (`p` for a pointer), and whether they write to the caller's memory.
fn signature(name: &str) -> Option<(&'static str, bool)> {
    Some(match name {
        "strlen" | "puts" | "printf" | "atoi" | "atol" | "strdup" => ("p", false),
        "strcmp" | "strcasecmp" | "strstr" | "strspn" | "strcspn" | "strpbrk" => ("pp", false),
        "strncmp" | "strncasecmp" | "memcmp" | "bcmp" => ("ppn", false),
        "strchr" | "strrchr" | "strnlen" => ("pn", false),
        "memchr" => ("pnn", false),
        "putchar" | "malloc" | "free" | "_Znwm" | "_Znam" | "_ZdlPv" | "_ZdlPvm" | "_ZdaPv" => ("n", false),
        "__printf_chk" | "__errno_location" | "__tls_get_addr" | "fprintf" | "fwrite" | "fputs" | "rand" => ("", false),
        "strcpy" | "strcat" | "stpcpy" => ("pp", true),
        "memcpy" | "memmove" | "strncpy" => ("ppn", true),
        "memset" => ("pnn", true),
        _ => return None,
    })
}

impl Machine<'_> {
    pub fn unmodelled(&mut self, i: &Instruction) -> Step {
        let (t, mut factory) = (self.terms, InstructionInfoFactory::new());
        let info = factory.info(i);
        let writes =
            |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::None | OpAccess::NoMemAccess);
        self.spoil(&described(i));
        let has_operand = (0..i.op_count()).any(|at| i.op_kind(at) == OpKind::Memory) && !i.is_vsib();
        for memory in info.used_memory().iter().filter(|memory| memory.access() != OpAccess::NoMemAccess) {
            let size = memory.memory_size().size() as u32;
            if !has_operand || size == 0 || size > 64 || info.used_memory().len() > 1 {
                if writes(memory.access()) {
                    self.let_escape(self.state.registers[Register::RSP.number()]);
                    self.clobber_memory();
                }
                continue;
            }
            // Reading it lays out the pointer, so that the inputs do not fault here.
            for (offset, width) in (0..size).step_by(8).map(|offset| (offset, (size - offset).min(8) * 8)) {
                match writes(memory.access()) {
                    true => self.store_operand(i, offset, t.unknown(width))?,
                    false => drop(self.load_operand(i, offset, width)?),
                }
            }
        }
        for used in
            info.used_registers().iter().filter(|used| used.register().is_gpr() && used.access() != OpAccess::Write)
        {
            self.register(used.register());
        }
        for register in info.used_registers().iter().filter(|used| writes(used.access())).map(|used| used.register()) {
            if register.is_gpr() {
                self.set_register(register, t.unknown(register.size() as u32 * 8));
            } else if register.is_vector_register() && register.number() < 16 {
                self.state.vectors[register.number()] = [t.unknown(128), t.unknown(128)];
            }
        }
        if i.is_save_restore_instruction() {
            self.forget_vectors();
        }
        if i.rflags_modified() != 0 {
            self.set_flags(Recipe::Undefined);
        }
        Ok(())
    }

    fn forget_vectors(&mut self) {
        self.state.vectors = std::array::from_fn(|_| [self.terms.unknown(128), self.terms.unknown(128)]);
    }

    fn forget_registers(&mut self, registers: &[Register]) {
        registers.iter().for_each(|register| self.set_register(*register, self.terms.unknown(64)));
    }

    fn expose_arguments(&mut self) {
        for register in ARGUMENT_REGISTERS.into_iter().chain([Register::R10]) {
            self.let_escape(self.state.registers[register.number()]);
        }
        self.clobber_memory();
    }

    pub fn system_call(&mut self) -> Step {
        self.spoil("instruction syscall");
        let number = self.register(Register::EAX);
        if self.terms.value(number).is_none_or(|number| FINAL_SYSTEM_CALLS.contains(&number)) {
            return Err("instruction syscall".into());
        }
        self.expose_arguments();
        self.forget_registers(&[Register::RAX, Register::RCX, Register::R11]);
        Ok(())
    }

    /// Stands in for the function of another binary that `pc` has reached, and returns from it.
    pub fn library_call(&mut self) -> Step {
        let name = self.image.import(((self.state.pc - IMPORTS.start) / IMPORT_SPACING) as u32);
        let reason = name.map_or("call through a function pointer".into(), |name| format!("call to {name}"));
        self.spoil(&reason);
        if name.is_some_and(never_returns) {
            return Err(Cut(reason.into()));
        }
        let (arguments, writes) = name.and_then(signature).unwrap_or(("", true));
        for (kind, register) in arguments.chars().zip(ARGUMENT_REGISTERS) {
            let value = self.register(register);
            if kind == 'p' && !self.terms.is_unknown(value) {
                self.lay_out(value)?;
            }
        }
        if writes {
            self.expose_arguments();
        }
        self.state.pc = self.return_address()?;
        self.forget_registers(&ARGUMENT_REGISTERS);
        self.forget_registers(&CALLER_SAVED);
        self.forget_vectors();
        self.set_flags(Recipe::Undefined);
        // A call that is the last thing in its function does not come back.
        if self.image.is_function_end(self.elf_address(self.state.pc)) { Err(Cut(reason.into())) } else { Ok(()) }
    }
}
