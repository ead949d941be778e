//! Single-steps one call and follows its taint. A loop that has stopped showing anything new runs at full speed.

use std::collections::{HashMap, HashSet};

use iced_x86::{FlowControl, Instruction, Register};
use perfql_base::Result;
use perfql_binary::RuntimeAddress;
use perfql_code::inputs::{ARGUMENT_REGISTERS, STACK_ARGUMENTS};
use perfql_inject::Process;
use perfql_linux::sysfs;
use perfql_linux::tracee::Registers;

use super::taint::{Dependence, Labels, Location, Memory, Taint};
use crate::codegen::dataflow::RegisterSet;
use crate::harness::stepping::value_of;

/// After an instruction has run this often, its loop is run without stepping, up to the first code not yet seen.
const VISITS_BEFORE_SKIPPING: u32 = 8;
/// Go's own calling convention has these in place of the usual six.
const GO_ARGUMENT_REGISTERS: [Register; 9] = {
    use Register::*;
    [RAX, RBX, RCX, RDI, RSI, R8, R9, R10, R11]
};
const VECTOR_ARGUMENTS: u32 = 8;

/// Where an argument may be passed.
#[derive(Clone, Copy, PartialEq)]
pub enum Argument {
    Register(Register),
    /// The n-th word on the stack, from 0.
    Stack(u64),
}

impl Argument {
    /// All of them, in their order. The label of each is the bit of its position.
    pub fn all(is_go: bool) -> Vec<Self> {
        let general = if is_go { &GO_ARGUMENT_REGISTERS[..] } else { &ARGUMENT_REGISTERS };
        let registers = general.iter().copied().chain((0..VECTOR_ARGUMENTS).map(|number| Register::XMM0 + number));
        registers.map(Self::Register).chain((0..STACK_ARGUMENTS as u64).map(Self::Stack)).collect()
    }

    /// `stack` is the stack pointer before the call.
    pub fn mark(self, taint: &mut Taint, stack: RuntimeAddress, labels: Labels) {
        match self {
            Self::Register(register) => taint.set_register(register, labels),
            Self::Stack(word) => taint.set_memory(stack.0 + 8 * word..stack.0 + 8 * (word + 1), labels),
        }
    }
}

/// An instruction that is about to run.
pub struct Step<'a> {
    pub instruction: &'a Instruction,
    pub registers: &'a Registers,
    pub dependence: Dependence,
    pub taint: &'a Taint,
    /// The calls that are open, besides the target's own.
    pub depth: usize,
    /// Where the innermost call returns to.
    pub return_address: u64,
    /// Where the target's own frame ends: the place of its return address.
    pub frame_end: u64,
}

pub enum Next {
    Step,
    /// Run the function that this call or jump leads to without looking at it.
    StepOver,
    Stop,
}

pub trait Visitor: Memory {
    fn visit(&mut self, process: &Process, step: &Step) -> Next;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Walked {
    Returned,
    Stopped,
    /// The steps ran out, or a loop could not be skipped because other threads might meet the breakpoints.
    GaveUp,
}

pub struct Walk<'a> {
    process: &'a mut Process,
    pub taint: Taint,
    /// Whether a value that changed while a loop was skipped may still depend on what it did before.
    keeps_changed_taint: bool,
    /// Each branch that was stepped, with where it went.
    pub edges: HashSet<(u64, u64)>,
    visits: HashMap<u64, (Instruction, u32)>,
    /// For each open call: where its return address is, and that address.
    frames: Vec<(u64, u64)>,
}

impl<'a> Walk<'a> {
    pub fn new(process: &'a mut Process, taint: Taint, keeps_changed_taint: bool) -> Self {
        Self { process, taint, keeps_changed_taint, edges: HashSet::new(), visits: HashMap::new(), frames: Vec::new() }
    }

    /// From the harness's call of the target until that returns to `after`.
    pub fn run(&mut self, after: RuntimeAddress, steps: usize, visitor: &mut dyn Visitor) -> Result<Walked> {
        let mut registers = self.process.step()?;
        self.frames.push((registers.rsp, after.0));
        for _ in 0..steps {
            self.frames.retain(|(slot, _)| *slot >= registers.rsp);
            let Some((_, return_address)) = self.frames.last().copied() else { return Ok(Walked::Returned) };
            let at = RuntimeAddress(registers.rip);
            let (instruction, visits) = self.visits.entry(at.0).or_insert_with(|| (self.process.instruction_at(at), 0));
            *visits += 1;
            let (instruction, is_in_loop) = (*instruction, visits.is_multiple_of(VISITS_BEFORE_SKIPPING));
            let dependence = self.taint.step(&instruction, &registers, visitor);
            let step = Step {
                instruction: &instruction,
                registers: &registers,
                dependence,
                taint: &self.taint,
                depth: self.frames.len() - 1,
                return_address,
                frame_end: self.frames[0].0,
            };
            let is_call = instruction.is_call_near() || instruction.is_call_near_indirect();
            registers = match visitor.visit(self.process, &step) {
                Next::Stop => return Ok(Walked::Stopped),
                Next::StepOver => {
                    let clobbered = RegisterSet::CALLER_SAVED;
                    clobbered
                        .general()
                        .chain(RegisterSet::ALL.vectors())
                        .for_each(|register| self.taint.set_register(register, 0));
                    self.process.run_to(&[RuntimeAddress(if is_call {
                        instruction.next_ip()
                    } else {
                        return_address
                    })])?
                }
                Next::Step if instruction.is_string_instruction() => {
                    self.process.run_to(&[RuntimeAddress(instruction.next_ip())])?
                }
                Next::Step => {
                    let next = self.process.step()?;
                    self.edges.insert((at.0, next.rip));
                    if is_call {
                        self.frames.push((next.rsp, instruction.next_ip()));
                    }
                    if is_in_loop && self.visits.contains_key(&next.rip) {
                        let Some(reached) = self.skip_loop(&next)? else { return Ok(Walked::GaveUp) };
                        reached
                    } else {
                        next
                    }
                }
            };
        }
        Ok(Walked::GaveUp)
    }

    /// Runs until the program leaves the code that has been seen.
    fn skip_loop(&mut self, before: &Registers) -> Result<Option<Registers>> {
        if sysfs::entries(format!("/proc/{}/task", self.process.tracee.pid())).len() > 1 {
            return Ok(None);
        }
        let branches = self
            .visits
            .values()
            .map(|(instruction, _)| instruction)
            .filter(|i| i.flow_control() == FlowControl::ConditionalBranch);
        let exits = branches
            .flat_map(|branch| [branch.near_branch_target(), branch.next_ip()])
            .chain(self.frames.iter().map(|frame| frame.1));
        let unseen: HashSet<RuntimeAddress> =
            exits.filter(|exit| !self.visits.contains_key(exit)).map(RuntimeAddress).collect();
        let value = |process: &Process, registers: &Registers, location: Location| match location {
            Location::Register(register) | Location::LowByte(register) => value_of(register, registers),
            Location::Memory(address) => {
                process.read_some(RuntimeAddress(address), 1).first().map(|byte| u64::from(*byte))
            }
            Location::Flags => None,
        };
        let mut values = Vec::new();
        if !self.keeps_changed_taint {
            values.extend(self.taint.labels.keys().map(|location| (*location, value(self.process, before, *location))));
        }
        let after = self.process.run_to(&Vec::from_iter(unseen))?;
        for (location, old) in values {
            if old.is_none() || old != value(self.process, &after, location) {
                self.taint.labels.remove(&location);
            }
        }
        Ok(Some(after))
    }
}
