//! Single-steps one call, to count its instructions and see what it touches.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, Register};
use perfql_base::Result;
use perfql_binary::RuntimeAddress;
use perfql_binary::patch::RED_ZONE;
use perfql_inject::Process;
use perfql_inject::relocate::Function;
use perfql_linux::tracee::Registers;
use perfql_method::reduce::Counts;

use crate::codegen::{Body, CACHE_LINE};
use crate::ranges::merged;

/// The stack arguments, and the nearest part of the caller's frame.
const STACK_ABOVE_CALL: u64 = 512;
const MAX_STACK: u64 = 8 << 20;

#[derive(Debug, Default, PartialEq)]
pub struct Trace {
    pub counts: Counts,
    data_lines: BTreeSet<u64>,
    code_lines: BTreeSet<u64>,
    /// It used an instruction whose addresses cannot be told from the general registers.
    pub is_partial: bool,
}

impl Trace {
    pub fn data(&self) -> Vec<Range<u64>> {
        merged(self.data_lines.iter().map(|line| *line..line + CACHE_LINE).collect())
    }

    pub fn code(&self) -> Vec<Range<u64>> {
        merged(self.code_lines.iter().map(|line| *line..line + CACHE_LINE).collect())
    }
}

pub struct Stepper<'a> {
    process: &'a mut Process,
    /// The target's own frames are below this, and stay hot.
    stack: RuntimeAddress,
    /// Steps left.
    budget: &'a mut u64,
    decoded: HashMap<u64, Instruction>,
    factory: InstructionInfoFactory,
    trace: Trace,
}

impl<'a> Stepper<'a> {
    pub fn new(process: &'a mut Process, stack: RuntimeAddress, budget: &'a mut u64) -> Self {
        Self {
            process,
            stack,
            budget,
            decoded: HashMap::new(),
            factory: InstructionInfoFactory::new(),
            trace: Trace::default(),
        }
    }

    /// From just before `body` to `after`. If the budget runs out it gives `None`, and the call is left half done.
    pub fn run(mut self, body: &Body, after: RuntimeAddress) -> Result<Option<Trace>> {
        let mut registers = self.process.registers()?;
        if let Body::Region { function, begins, ends } = body {
            return self.run_passes(registers, function, [begins, ends], after);
        } else if let Body::Call(_) = body {
            registers = self.process.step()?;
        }
        Ok(self.step_until(registers, |at| at.ip() == after.0)?.map(|_| self.trace))
    }

    /// Runs a function at full speed, and steps only through its region.
    fn run_passes(
        mut self,
        mut registers: Registers,
        function: &Function,
        [begins, ends]: [&[u64]; 2],
        after: RuntimeAddress,
    ) -> Result<Option<Trace>> {
        let stops: Vec<RuntimeAddress> = begins.iter().copied().map(RuntimeAddress).chain([after]).collect();
        loop {
            if !begins.contains(&registers.rip) {
                registers = self.process.run_to(&stops)?;
            }
            if registers.rip == after.0 {
                return Ok(Some(self.trace));
            }
            let (mut depth, mut is_first) = (0, true);
            let is_over = |at: &Instruction| {
                let is_conditional = at.flow_control() == FlowControl::ConditionalBranch;
                let is_bound = !is_first && ends.contains(&at.ip()) || function.is_exit(at) && !is_conditional;
                let is_over = depth == 0 && (is_bound || !function.holds(at.ip()));
                depth += i32::from(at.is_call_near() || at.is_call_near_indirect())
                    - i32::from(at.mnemonic() == Mnemonic::Ret);
                is_first = false;
                is_over
            };
            let before = self.trace.counts.instructions;
            let Some(reached) = self.step_until(registers, is_over)? else { return Ok(None) };
            // A region that starts with the function's exit is empty, and must not be entered again.
            registers = if self.trace.counts.instructions == before { self.process.step()? } else { reached };
        }
    }

    fn step_until(
        &mut self,
        mut registers: Registers,
        mut is_over: impl FnMut(&Instruction) -> bool,
    ) -> Result<Option<Registers>> {
        self.trace.counts.passes += 1.0;
        loop {
            let instruction = *self
                .decoded
                .entry(registers.rip)
                .or_insert_with(|| self.process.instruction_at(RuntimeAddress(registers.rip)));
            let is_exit_call =
                instruction.mnemonic() == Mnemonic::Syscall && registers.rax == libc::SYS_exit_group as u64;
            if is_over(&instruction) || is_exit_call {
                return Ok(Some(registers));
            }
            let Some(left) = self.budget.checked_sub(1) else { return Ok(None) };
            *self.budget = left;
            self.note(&instruction, &registers);
            // A `rep` is one instruction, but would trap once for each element.
            let repeats =
                instruction.is_string_instruction() && (instruction.has_rep_prefix() || instruction.has_repne_prefix());
            self.trace.is_partial |= repeats;
            registers = if repeats {
                self.process.run_to(&[RuntimeAddress(instruction.next_ip())])?
            } else {
                self.process.step()?
            };
        }
    }

    fn note(&mut self, instruction: &Instruction, registers: &Registers) {
        // A replayed region runs on another stack than the one that it is called on.
        let top = if self.stack.0.wrapping_sub(registers.rsp) < MAX_STACK { self.stack.0 } else { registers.rsp };
        let own_frames = registers.rsp - u64::from(RED_ZONE)..top + STACK_ABOVE_CALL;
        let line_of = |address: u64| address & !(CACHE_LINE - 1);
        let is_branch = instruction.flow_control() != FlowControl::Next && instruction.mnemonic() != Mnemonic::Syscall;
        self.trace.counts.instructions += 1.0;
        self.trace.counts.branches += f64::from(is_branch);
        self.trace.code_lines.extend([instruction.ip(), instruction.next_ip() - 1].map(line_of));
        for memory in self.factory.info(instruction).used_memory() {
            match memory.virtual_address(0, |register, _, _| value_of(register, registers)) {
                Some(address) if own_frames.contains(&address) => {}
                Some(address) => {
                    // A masked access need not touch its whole width, which may end in a page that is not there.
                    let last = address.saturating_add(memory.memory_size().size().max(1) as u64 - 1);
                    let lines = [address, last].map(line_of).into_iter();
                    let is_mapped = |line: &u64| !self.process.read_some(RuntimeAddress(*line), 1).is_empty();
                    let new: Vec<u64> =
                        lines.filter(|line| !self.trace.data_lines.contains(line) && is_mapped(line)).collect();
                    self.trace.data_lines.extend(new);
                }
                None => self.trace.is_partial = true,
            }
        }
    }
}

/// The general registers, in the order of their numbers.
pub fn general_registers(r: &mut Registers) -> [&mut u64; 16] {
    [
        &mut r.rax, &mut r.rcx, &mut r.rdx, &mut r.rbx, &mut r.rsp, &mut r.rbp, &mut r.rsi, &mut r.rdi, &mut r.r8,
        &mut r.r9, &mut r.r10, &mut r.r11, &mut r.r12, &mut r.r13, &mut r.r14, &mut r.r15,
    ]
}

/// The value of a general register, or the base of a segment.
pub fn value_of(register: Register, registers: &Registers) -> Option<u64> {
    match register {
        Register::FS => Some(registers.fs_base),
        Register::GS => Some(registers.gs_base),
        _ if register.is_segment_register() => Some(0),
        _ if register.is_gpr() => Some(
            *general_registers(&mut { *registers })[register.full_register().number()]
                & u64::MAX >> (64 - 8 * register.size()),
        ),
        _ => None,
    }
}
