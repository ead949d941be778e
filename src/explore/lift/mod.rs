//! What each instruction does, in terms.

mod bits;
mod control;
#[cfg(all(test, target_arch = "x86_64"))]
mod cpu_test;
mod flags;
mod float;
mod integer;
mod library;
mod unmodelled;
mod vector;

use iced_x86::{EncodingKind, FlowControl, Instruction, OpKind};

use crate::machine::{Machine, Step};
pub use flags::Flags;

impl Machine<'_> {
    /// Runs the instruction at `pc`, and moves `pc` on.
    pub fn execute(&mut self, instruction: &Instruction) -> Step {
        if instruction.is_string_instruction() {
            return self.string(instruction);
        }
        if instruction.flow_control() != FlowControl::Next {
            return self.transfer(instruction);
        }
        let registers = || {
            let operands = (0..instruction.op_count()).filter(|at| instruction.op_kind(*at) == OpKind::Register);
            operands.map(|at| instruction.op_register(at))
        };
        let is_plain = matches!(instruction.encoding(), EncodingKind::Legacy | EncodingKind::VEX);
        let modelled = match registers().all(|register| register.is_gpr()) {
            true => self.integer(instruction)? || self.bits(instruction)? || is_plain && self.float(instruction)?,
            false => {
                is_plain
                    && registers().all(|r| r.is_gpr() || r.is_xmm() || r.is_ymm())
                    && (self.vector(instruction)? || self.float(instruction)?)
            }
        };
        if !modelled {
            self.unmodelled(instruction)?;
        }
        self.state.pc = instruction.next_ip();
        Ok(())
    }
}
