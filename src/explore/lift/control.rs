//! Jumps, calls, returns and the string instructions.

use iced_x86::{FlowControl, Instruction, Mnemonic as M, OpKind, Register};

use super::flags::Recipe;
use super::integer::accumulator;
use super::unmodelled::described;
use crate::machine::{Cut, Decision, Machine, Step};

const MAX_CALL_DEPTH: usize = 64;

impl Machine<'_> {
    pub fn transfer(&mut self, i: &Instruction) -> Step {
        let t = self.terms;
        self.state.pc = match (i.flow_control(), i.mnemonic()) {
            (_, M::Syscall) => {
                self.system_call()?;
                i.next_ip()
            }
            (FlowControl::ConditionalBranch, mnemonic) => {
                let counter = if mnemonic == M::Jecxz { Register::ECX } else { Register::RCX };
                let remaining = t.sub(self.state.registers[1], t.constant(1u8, 64));
                let condition = match mnemonic {
                    M::Jrcxz | M::Jecxz => t.is_zero(self.register(counter)),
                    _ if i.is_jcc_short_or_near() => self.condition(i.condition_code()),
                    _ if i.is_loop() || i.is_loopcc() => {
                        let goes_on = t.not(t.eq(self.register(counter), t.constant(1u8, 64)));
                        t.and(goes_on, self.condition(i.condition_code()))
                    }
                    _ => return Err(Cut(described(i).into())),
                };
                let taken = self.decide(condition, Decision::Branch)?;
                if i.is_loop() || i.is_loopcc() {
                    self.set_register(counter, remaining);
                }
                if taken { i.near_branch_target() } else { i.next_ip() }
            }
            (_, M::Jmp | M::Call) if i.op0_kind() == OpKind::NearBranch64 || self.operand_width(i, 0) == 64 => {
                let target = self.target(i)?;
                if i.mnemonic() == M::Call {
                    if self.state.return_addresses.len() >= MAX_CALL_DEPTH {
                        return Err("recursion bound".into());
                    }
                    self.push(t.constant(i.next_ip(), 64))?;
                    self.state.return_addresses.push(i.next_ip());
                }
                target
            }
            (_, M::Ret) if i.op_count() == 0 => self.return_address()?,
            _ => return Err(Cut(described(i).into())),
        };
        Ok(())
    }

    fn target(&mut self, i: &Instruction) -> Step<u64> {
        if i.op0_kind() == OpKind::NearBranch64 {
            return Ok(i.near_branch_target());
        }
        let target = self.read(i, 0)?;
        let value = self.evaluate(target) as u64;
        let is_known = self.terms.value(target).is_some() || self.in_image(value) && !self.terms.is_unknown(target);
        if is_known { self.choose(target, Decision::Target) } else { Ok(super::library::UNKNOWN_CODE) }
    }

    pub fn return_address(&mut self) -> Step<u64> {
        let (stored, expected) = (self.pop(64)?, self.state.return_addresses.pop());
        match self.terms.value(stored) {
            Some(address) => Ok(address as u64),
            // Unmodelled code may have made the stack unknown, but it does not change return addresses.
            None => Ok(expected.filter(|_| self.state.clobbered).ok_or("return to an unknown address")?),
        }
    }

    /// One round of a string instruction, upwards.
    pub fn string(&mut self, i: &Instruction) -> Step {
        let (t, width) = (self.terms, i.memory_size().size() as u32 * 8);
        let kinds = [i.op0_kind(), i.op1_kind()];
        let is_port = i.op0_register() == Register::DX || i.op1_register() == Register::DX;
        if is_port
            || i.has_segment_prefix()
            || kinds.contains(&OpKind::MemorySegESI)
            || kinds.contains(&OpKind::MemoryESEDI)
        {
            return Err(Cut(described(i).into()));
        }
        let repeats = i.has_rep_prefix() || i.has_repne_prefix();
        let remaining = if repeats { self.register(Register::RCX) } else { t.constant(1u8, 64) };
        if self.decide(t.is_zero(remaining), Decision::Branch)? {
            self.state.pc = i.next_ip();
            return Ok(());
        }
        let pointer = |kind| match kind {
            OpKind::MemorySegRSI => Some(Register::RSI),
            OpKind::MemoryESRDI => Some(Register::RDI),
            _ => None,
        };
        let read = |machine: &mut Self, kind| match pointer(kind) {
            Some(register) => {
                let address = machine.register(register);
                machine.load(address, width)
            }
            None => Ok(machine.register(accumulator(width).0)),
        };
        let (source, mut goes_on) = (read(self, kinds[1])?, repeats);
        if i.rflags_written() != 0 {
            let first = read(self, kinds[0])?;
            goes_on = repeats && self.decide(t.eq(first, source), Decision::Branch)? == i.has_repe_prefix();
            self.set_flags(Recipe::Difference(first, source));
        } else if let Some(register) = pointer(kinds[0]) {
            let address = self.register(register);
            self.store(address, source)?;
        } else {
            self.set_register(accumulator(width).0, source);
        }
        for register in kinds.into_iter().filter_map(pointer) {
            let next = t.add(self.register(register), t.constant(width / 8, 64));
            self.set_register(register, next);
        }
        if repeats {
            self.set_register(Register::RCX, t.sub(remaining, t.constant(1u8, 64)));
        }
        self.state.repeating = goes_on;
        if !goes_on {
            self.state.pc = i.next_ip();
        }
        Ok(())
    }
}
