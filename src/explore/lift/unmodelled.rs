//! Instructions that have no model: whatever they may change becomes unknown.

use iced_x86::{Instruction, InstructionInfoFactory, OpAccess, OpKind, Register};

use super::flags::Recipe;
use crate::ARGUMENT_REGISTERS;
use crate::machine::{Machine, Step};

/// `exit`, `exit_group`, `rt_sigreturn` and `execve`.
const FINAL_SYSTEM_CALLS: [u128; 4] = [60, 231, 15, 59];

pub fn described(instruction: &Instruction) -> String {
    format!("instruction {:?}", instruction.mnemonic()).to_lowercase()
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

    pub fn forget_vectors(&mut self) {
        self.state.vectors = std::array::from_fn(|_| [self.terms.unknown(128), self.terms.unknown(128)]);
    }

    pub fn forget_registers(&mut self, registers: &[Register]) {
        registers.iter().for_each(|register| self.set_register(*register, self.terms.unknown(64)));
    }

    pub fn expose_arguments(&mut self) {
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
}
