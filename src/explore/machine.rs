//! Runs one path under its model, and notes each place where other inputs would go another way.
//!
//! A fork runs its instruction again, so an instruction makes its decisions before it changes anything.

use std::rc::Rc;
use std::time::Instant;

use iced_x86::{Instruction, OpKind, Register};
use perfql_binary::{ElfAddress, Image};
use rustc_hash::FxHashMap;

use crate::lift::Flags;
use crate::memory::STACK;
use crate::solver::{Answer, Evaluator, Model, Solver};
use crate::state::{Event, History, Memory, State};
use crate::term::{Term, Terms};
use crate::{ARGUMENT_REGISTERS, Budget, FLOAT_ARGUMENTS, LOOP_BOUND};

/// Where a position-independent binary is put, so that its addresses cannot be mistaken for small numbers.
const LOAD_BIAS: u64 = 0x5555_0000_0000;
const MAX_FACTS: usize = 1024;

/// Why a path cannot go on.
pub struct Cut(pub Rc<str>);

impl From<&str> for Cut {
    fn from(reason: &str) -> Self {
        Self(reason.into())
    }
}

pub type Step<T = ()> = Result<T, Cut>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Decision {
    Branch,
    /// A conditional move, or another use of a flag as a number.
    Selection,
    /// One of the targets of an indirect jump.
    Target,
    /// One of the values of an index.
    Index,
}

impl Decision {
    /// How often one path forks at one instruction.
    fn bound(self) -> u32 {
        match self {
            Self::Branch => LOOP_BOUND,
            Self::Selection => 1,
            Self::Target => 256,
            Self::Index => 8,
        }
    }
}

/// An instruction, and a way to go there.
pub type Way = (u64, Decision, bool);

/// A state whose last fact has yet to be satisfied.
pub struct Fork {
    pub state: State,
    pub way: Way,
}

pub struct Machine<'a> {
    pub terms: &'a Terms,
    pub image: &'a Image<'a>,
    pub bias: u64,
    pub state: State,
    pub history: History,
    pub forks: Vec<Fork>,
    pub taken: FxHashMap<Way, u32>,
    pub solver: Solver<'a>,
    evaluator: Evaluator,
    /// The input that stands for each (address, size) of memory, on every path.
    pub cells: FxHashMap<(u64, u64), Term>,
    pub floats: [Term; FLOAT_ARGUMENTS],
    pub canary: Term,
    /// Whether global variables hold what the file gives them, instead of being inputs.
    pub initial_globals: bool,
    /// A bit for each register whose value at entry was read on some path.
    pub registers_read: u16,
    /// Whether a bound kept a fork from being made.
    pub bounded: bool,
}

impl<'a> Machine<'a> {
    pub fn new(terms: &'a Terms, image: &'a Image<'a>, budget: &Budget, deadline: Instant) -> Self {
        let mut registers: [Term; 16] = std::array::from_fn(|_| terms.unknown(64));
        let arguments = ARGUMENT_REGISTERS.map(|_| terms.input(64, 1));
        for (register, input) in ARGUMENT_REGISTERS.iter().zip(arguments) {
            registers[register.number()] = input;
        }
        let floats = std::array::from_fn(|_| terms.input(64, 0));
        let low_word = |at: usize| floats.get(at).copied().unwrap_or_else(|| terms.unknown(64));
        let state = State {
            pc: 0,
            registers,
            vectors: std::array::from_fn(|at| [terms.concat(terms.unknown(64), low_word(at)), terms.unknown(128)]),
            flags: Flags::default(),
            memory: Memory::default(),
            facts: Vec::new(),
            model: Model::default(),
            fixed: FxHashMap::default(),
            stage: 0,
            recording: false,
            arguments,
            unwritten: 0,
            return_addresses: Vec::new(),
            repeating: false,
            scanned: 0,
            last_event: None,
            steps: 0,
            forks_at: FxHashMap::default(),
            pointers: 0,
            cells: 0,
            escaped: STACK.end,
            clobbered: false,
            reason: None,
        };
        Self {
            terms,
            image,
            bias: if image.is_position_independent() { LOAD_BIAS } else { 0 },
            state,
            history: History::default(),
            forks: Vec::new(),
            taken: FxHashMap::default(),
            solver: Solver::new(terms, budget.conflicts, deadline),
            evaluator: Evaluator::default(),
            cells: FxHashMap::default(),
            floats,
            canary: terms.unknown(64),
            initial_globals: false,
            registers_read: 0,
            bounded: false,
        }
    }

    pub fn elf_address(&self, address: u64) -> ElfAddress {
        ElfAddress(address.wrapping_sub(self.bias))
    }

    pub fn adopt(&mut self, model: Model) {
        self.state.model = model;
        self.evaluator.forget();
    }

    pub fn evaluate(&mut self, term: Term) -> u128 {
        self.evaluator.evaluate(self.terms, &self.state.model, term)
    }

    pub fn record(&mut self, event: Event) {
        if self.state.recording || matches!(event, Event::Cell { .. }) {
            self.history.add(&mut self.state.last_event, event);
        }
    }

    /// Marks the path as incomplete, and lets it go on.
    pub fn spoil(&mut self, reason: &str) {
        self.state.reason.get_or_insert_with(|| reason.into());
    }

    fn known(&self, condition: Term) -> Option<bool> {
        let opposite = self.terms.not(condition);
        let stated = || self.state.facts.iter().rev().find(|fact| [condition, opposite].contains(fact));
        self.terms.value(condition).map(|value| value == 1).or_else(|| stated().map(|fact| *fact == condition))
    }

    /// Follows the model's side of `condition`, and leaves a fork for the other.
    pub fn decide(&mut self, condition: Term, decision: Decision) -> Step<bool> {
        if self.terms.is_unknown(condition) {
            return Err("branch on an unknown value".into());
        }
        if let Some(holds) = self.known(condition) {
            return Ok(holds);
        }
        if self.state.facts.len() >= MAX_FACTS {
            return Err("loop bound".into());
        }
        let (holds, pc) = (self.evaluate(condition) == 1, self.state.pc);
        let fact = if holds { condition } else { self.terms.not(condition) };
        let forks = self.state.forks_at.entry(pc).or_default();
        *forks += 1;
        if *forks <= decision.bound() {
            let mut state = self.state.clone();
            state.facts.push(self.terms.not(fact));
            state.repeating = true;
            self.forks.push(Fork { state, way: (pc, decision, !holds) });
        } else {
            self.bounded = true;
        }
        *self.taken.entry((pc, decision, holds)).or_default() += 1;
        self.state.facts.push(fact);
        Ok(holds)
    }

    /// A flag that is used as a value. Compilers turn branches into these, so each splits the path once.
    pub fn selection(&mut self, condition: Term) -> Step<Term> {
        let has_split = self.state.forks_at.contains_key(&self.state.pc) && self.known(condition).is_none();
        if has_split || self.terms.is_unknown(condition) {
            return Ok(condition);
        }
        let holds = self.decide(condition, Decision::Selection)?;
        self.record(Event::Selected(holds));
        Ok(self.terms.constant(holds, 1))
    }

    /// Fixes `term` at the model's value, and leaves a fork for the others.
    pub fn choose(&mut self, term: Term, decision: Decision) -> Step<u64> {
        let value = self.evaluate(term) as u64;
        self.decide(self.terms.eq(term, self.terms.like(term, value)), decision)?;
        if self.terms.value(term).is_none() {
            self.state.fixed.insert(term, value);
        }
        Ok(value)
    }

    /// Makes `condition` hold, if some inputs allow it. The search starts from `hints`.
    pub fn require(&mut self, condition: Term, hints: &[(Term, u64)]) -> bool {
        if let Some(holds) = self.known(condition) {
            return holds;
        }
        self.state.facts.push(condition);
        if self.evaluate(condition) == 1 {
            return true;
        }
        let mut model = self.state.model.clone();
        model.extend(hints.iter().copied());
        let Answer::Found(model) = self.solver.solve(&self.state.facts, &model) else {
            self.state.facts.pop();
            return false;
        };
        self.adopt(model);
        true
    }

    /// The constant that `term` is known to be, or else `term`.
    pub fn settled(&self, term: Term) -> Term {
        self.state.fixed.get(&term).map_or(term, |value| self.terms.like(term, *value))
    }

    pub fn register(&mut self, register: Register) -> Term {
        let number = register.full_register().number();
        self.registers_read |= self.state.unwritten & 1 << number;
        let whole = self.settled(self.state.registers[number]);
        self.terms.extract(whole, low_bit(register), register.size() as u32 * 8)
    }

    pub fn set_register(&mut self, register: Register, value: Term) {
        let (t, number) = (self.terms, register.full_register().number());
        let old = self.state.registers[number];
        self.state.unwritten &= !(1 << number);
        self.state.registers[number] = match (t.width(value), low_bit(register)) {
            (32.., _) => t.resize(value, 64),
            (width, 0) => t.concat(t.extract(old, width, 64 - width), value),
            _ => t.join([t.extract(old, 0, 8), value, t.extract(old, 16, 48)]),
        };
    }

    /// The address of the memory operand, without its segment.
    pub fn address(&mut self, instruction: &Instruction) -> Term {
        let t = self.terms;
        let mut address = t.constant(instruction.memory_displacement64(), 64);
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let mut variable = t.zero(64);
        for (register, scale) in [(base, 1), (index, instruction.memory_index_scale())] {
            if register.is_gpr() {
                let value = t.mul(t.resize(self.register(register), 64), t.constant(scale, 64));
                let (part, offset) = self.split_offset(value);
                variable = t.add(variable, part);
                address = t.add(address, t.constant(offset, 64));
            }
        }
        let address = t.add(variable, address);
        if base.is_gpr32() || index.is_gpr32() { t.resize(t.resize(address, 32), 64) } else { address }
    }

    pub fn operand_width(&self, instruction: &Instruction, operand: u32) -> u32 {
        match instruction.op_kind(operand) {
            OpKind::Register => instruction.op_register(operand).size() as u32 * 8,
            OpKind::Immediate8 | OpKind::Immediate8_2nd => 8,
            OpKind::Immediate16 | OpKind::Immediate8to16 => 16,
            OpKind::Immediate32 | OpKind::Immediate8to32 => 32,
            OpKind::Immediate64 | OpKind::Immediate8to64 | OpKind::Immediate32to64 => 64,
            _ => instruction.memory_size().size() as u32 * 8,
        }
    }

    /// An integer operand: a general register, an immediate or memory.
    pub fn read(&mut self, instruction: &Instruction, operand: u32) -> Step<Term> {
        let width = self.operand_width(instruction, operand);
        match instruction.op_kind(operand) {
            OpKind::Register => Ok(self.register(instruction.op_register(operand))),
            OpKind::Memory => self.load_operand(instruction, 0, width),
            _ => Ok(self.terms.constant(instruction.immediate(operand), width)),
        }
    }

    pub fn write(&mut self, instruction: &Instruction, operand: u32, value: Term) -> Step {
        if instruction.op_kind(operand) == OpKind::Register {
            self.set_register(instruction.op_register(operand), value);
            return Ok(());
        }
        self.store_operand(instruction, 0, value)
    }
}

fn low_bit(register: Register) -> u32 {
    if (Register::AH..=Register::BH).contains(&register) { 8 } else { 0 }
}
