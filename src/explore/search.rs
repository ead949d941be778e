//! The search: runs one path to its end, then takes up the fork most likely to reach new code.

use std::time::{Duration, Instant};

use iced_x86::{Decoder, DecoderOptions, Instruction, Register};
use perfql_binary::Image;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::machine::{Decision, Fork, Machine, Step};
use crate::memory::{ENTRY_STACK_POINTER, IMPORTS};
use crate::solver::Answer;
use crate::state::Event;
use crate::term::{Term, Terms};
use crate::{ARGUMENT_REGISTERS, Exploration, Pin, Request, Routine};

/// The return address of the target, and of the routines around it.
pub const EXIT: u64 = 0x7ffe_0000_0000;
/// Where the machine code of a routine is put.
const ROUTINES: u64 = 0x7ffe_1000_0000;
const ROUTINE_SPACING: u64 = 0x100_0000;
const SETUP: usize = 0;
const TARGET: usize = 1;
const TEARDOWN: usize = 2;
/// Runs can repeat a path, or miss the region, so more of them are allowed than paths.
const RUNS_PER_PATH: usize = 4;
const MAX_TIME: Duration = Duration::from_secs(24 * 3600);
const MAX_TERMS: usize = 2_000_000;
const MAX_FORKS: usize = 4096;
const MAX_UNDECIDED: usize = 16;
/// What asking the solver about one branch counts for in `Budget::work`.
const WORK_OF_SOLVING: u64 = 500;

struct Search<'a> {
    machine: Machine<'a>,
    request: &'a Request,
    /// The argument registers before any code has run.
    inputs: [Term; 6],
    vector_inputs: [[Term; 2]; 16],
    decoded: FxHashMap<u64, Instruction>,
    deadline: Instant,
    work_done: u64,
    is_cancelled: &'a dyn Fn() -> bool,
}

/// Finds inputs for the paths through a piece of code.
pub fn explore(image: &Image, request: &Request, is_cancelled: &dyn Fn() -> bool) -> Exploration {
    let (terms, budget) = (Terms::default(), &request.budget);
    let deadline = Instant::now() + budget.time.min(MAX_TIME);
    let mut machine = Machine::new(&terms, image, budget, deadline);
    machine.initial_globals = request.initial_globals;
    request.pins.iter().for_each(|pin| machine.pin(pin));
    let inputs = ARGUMENT_REGISTERS.map(|register| machine.state.registers[register.number()]);
    let vector_inputs = machine.state.vectors;
    let mut search = Search {
        machine,
        request,
        inputs,
        vector_inputs,
        decoded: FxHashMap::default(),
        deadline,
        work_done: 0,
        is_cancelled,
    };
    search.enter(if request.setup.is_some() { SETUP } else { TARGET });

    let (mut found, mut seen) = (Exploration::default(), FxHashSet::default());
    for runs_left in (0..budget.paths.saturating_mul(RUNS_PER_PATH)).rev() {
        if let Err(cut) = search.run() {
            search.machine.spoil(&cut.0);
        }
        let (path, selections) = search.machine.report();
        // A path that ends well without entering the region is none of its paths.
        let counts = !path.addresses.is_empty() || path.reason.is_some();
        if counts && seen.insert((path.addresses.clone(), selections, path.reason.is_some())) {
            found.paths.push(path);
        }
        // A fork that will not be run stays among the others, where it shows that the search was bounded.
        if found.paths.len() >= budget.paths || runs_left == 0 || !search.resume_fork(&mut found.undecided) {
            break;
        }
    }
    found.bounded = search.machine.bounded || !search.machine.forks.is_empty();
    for (at, register) in ARGUMENT_REGISTERS.iter().enumerate() {
        if search.machine.registers_read & 1 << register.number() == 0 {
            found.paths.iter_mut().for_each(|path| path.arguments[at] = None);
        }
    }
    found
}

impl Machine<'_> {
    fn pin(&mut self, pin: &Pin) {
        let t = self.terms;
        let (address, bytes) = match pin {
            Pin::Register(register, value) => {
                return self.set_register(register.full_register(), t.constant(*value, 64));
            }
            Pin::Vector(register, halves) => {
                if let Some(vector) = self.state.vectors.get_mut(register.number()) {
                    *vector = halves.map(|half| t.constant(half, 128));
                }
                return;
            }
            Pin::Stack(index, value) => {
                return self.state.memory.set(ENTRY_STACK_POINTER + 8 * (index + 1), t.constant(*value, 64), 8);
            }
            Pin::Buffer(register, bytes) => {
                let block = self.new_block();
                self.pin(&Pin::Register(*register, block));
                (block, bytes)
            }
            Pin::Memory(address, bytes) => (*address, bytes),
            Pin::Global(address, bytes) => (address.0.wrapping_add(self.bias), bytes),
        };
        for (offset, byte) in (0..).zip(bytes) {
            self.state.memory.set(address.wrapping_add(offset), t.constant(*byte, 8), 1);
        }
    }
}

impl Search<'_> {
    fn routine(&self, stage: usize) -> Option<&Routine> {
        match stage {
            SETUP => self.request.setup.as_ref(),
            TEARDOWN => self.request.teardown.as_ref(),
            _ => None,
        }
    }

    fn enter(&mut self, stage: usize) {
        let (t, bias) = (self.machine.terms, self.machine.bias);
        let pc = match self.routine(stage) {
            Some(Routine::Code(_)) => ROUTINES + stage as u64 * ROUTINE_SPACING,
            Some(Routine::Function(address)) => address.0.wrapping_add(bias),
            None => self.request.entry.0.wrapping_add(bias),
        };
        let keeps_registers = stage == TARGET && matches!(self.request.setup, Some(Routine::Code(_)));
        let state = &mut self.machine.state;
        (state.pc, state.stage, state.return_addresses) = (pc, stage, vec![EXIT]);
        state.registers[Register::RSP.number()] = t.constant(ENTRY_STACK_POINTER, 64);
        state.memory.set(ENTRY_STACK_POINTER, t.constant(EXIT, 64), 8);
        if !keeps_registers {
            state.vectors = self.vector_inputs;
            ARGUMENT_REGISTERS
                .iter()
                .zip(self.inputs)
                .for_each(|(register, input)| state.registers[register.number()] = input);
        }
        state.recording = stage == TARGET && self.request.region.is_none();
        state.unwritten = u16::MAX;
        if stage == TARGET {
            state.arguments = ARGUMENT_REGISTERS.map(|register| state.registers[register.number()]);
        }
    }

    fn stage_is_over(&mut self) -> bool {
        let (pc, stage) = (self.machine.state.pc, self.machine.state.stage);
        if let (TARGET, Some(region)) = (stage, &self.request.region) {
            let address = self.machine.elf_address(pc);
            if self.machine.state.recording && region.ends.contains(&address) {
                return true;
            }
            self.machine.state.recording |= region.begins.contains(&address);
        }
        let ends_here = |code: &[u8]| pc == ROUTINES + stage as u64 * ROUTINE_SPACING + code.len() as u64;
        pc == EXIT || matches!(self.routine(stage), Some(Routine::Code(code)) if ends_here(code))
    }

    fn fetch(&mut self) -> Step<Instruction> {
        let (pc, stage) = (self.machine.state.pc, self.machine.state.stage);
        if let Some(instruction) = self.decoded.get(&pc) {
            return Ok(*instruction);
        }
        let own = match self.routine(stage) {
            Some(Routine::Code(code)) => {
                code.get(pc.wrapping_sub(ROUTINES + stage as u64 * ROUTINE_SPACING) as usize..)
            }
            _ => None,
        };
        let bytes =
            own.or_else(|| self.machine.image.code_at(self.machine.elf_address(pc))).ok_or("jump out of the code")?;
        let instruction = Decoder::with_ip(64, bytes, pc, DecoderOptions::NONE).decode();
        if instruction.is_invalid() {
            return Err("invalid instruction".into());
        }
        self.decoded.insert(pc, instruction);
        Ok(instruction)
    }

    fn is_exhausted(&self) -> bool {
        self.work_done > self.request.budget.work
            || Instant::now() > self.deadline
            || self.machine.terms.count() > MAX_TERMS
            || (self.is_cancelled)()
    }

    /// Runs the current path to its end.
    fn run(&mut self) -> Step {
        loop {
            if self.stage_is_over() {
                match self.machine.state.stage + 1 {
                    next if next == TARGET || self.routine(next).is_some() => self.enter(next),
                    _ => return Ok(()),
                }
                continue;
            }
            self.machine.state.steps += 1;
            self.work_done += 1;
            if self.machine.state.steps > self.request.budget.steps {
                return Err("instruction bound".into());
            }
            if self.machine.state.steps.is_multiple_of(64) && self.is_exhausted() {
                return Err("time bound".into());
            }
            if IMPORTS.contains(&self.machine.state.pc) {
                self.machine.state.repeating = false;
                self.machine.library_call()?;
                continue;
            }
            let instruction = self.fetch()?;
            if !std::mem::take(&mut self.machine.state.repeating) {
                self.machine.record(Event::Instruction(instruction.ip()));
            }
            self.machine.execute(&instruction)?;
        }
    }

    /// The lower, the sooner: ways never taken come first, and those of the target before those of its callees.
    fn rank(&self, fork: &Fork) -> u32 {
        let taken = self.machine.taken.get(&fork.way).copied().unwrap_or(0);
        let in_callee = u32::from(fork.state.return_addresses.len() > 1);
        in_callee
            + match fork.way.1 {
                Decision::Branch => 2 * taken,
                Decision::Selection => 2 * taken + 1,
                Decision::Target => taken / 64,
                Decision::Index => 2 * taken + 4,
            }
    }

    /// Makes the next feasible fork the current path, if there is one and the budget allows.
    fn resume_fork(&mut self, undecided: &mut usize) -> bool {
        if self.machine.forks.len() > MAX_FORKS {
            let mut forks = std::mem::take(&mut self.machine.forks);
            forks.sort_by_cached_key(|fork| self.rank(fork));
            forks.truncate(MAX_FORKS / 2);
            (self.machine.forks, self.machine.bounded) = (forks, true);
        }
        while !self.is_exhausted() {
            let forks = &self.machine.forks;
            let Some(next) = (0..forks.len()).min_by_key(|at| self.rank(&forks[*at])) else { break };
            let Fork { state, way } = self.machine.forks.remove(next);
            // Even a failure counts, so that one hopeless branch does not starve the others.
            *self.machine.taken.entry(way).or_default() += 1;
            self.work_done += WORK_OF_SOLVING;
            match self.machine.solver.solve(&state.facts, &state.model) {
                Answer::Found(model) => {
                    self.machine.state = state;
                    self.machine.adopt(model);
                    return true;
                }
                Answer::Impossible => {}
                Answer::Undecided => {
                    *undecided += 1;
                    if *undecided == MAX_UNDECIDED {
                        self.machine.solver.lose_patience();
                    }
                }
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use perfql_binary::{ElfAddress, Region};

    use super::*;
    use crate::Budget;

    #[test]
    fn a_search_that_runs_out_of_runs_is_bounded() {
        // `cmp edi, n; je` to the `ret`, for n from 1 to 4. Only a fifth run reaches the region, the first `nop`.
        let exits = (1..=4).flat_map(|n| [0x83, 0xff, n, 0x74, 22 - 5 * n]);
        let code: Vec<u8> = exits.chain([0x90, 0x90, 0xc3]).collect();
        let found = |paths| {
            let region = Some(Region { begins: vec![ElfAddress(20)], ends: vec![ElfAddress(21)] });
            let budget = Budget { paths, time: MAX_TIME, ..Budget::default() };
            let found = explore(&Image::of_code(&code), &Request { region, budget, ..Request::default() }, &|| false);
            (found.paths.len(), found.bounded)
        };
        assert_eq!([found(1), found(2)], [(0, true), (1, false)]);
    }
}
