//! Copies of a function: one at a chosen alignment, or a pair that times a region.
//!
//! The pair is the function as it runs outside the region, and as it runs inside. Reaching a `begin` outside starts the
//! clock and goes to the same place inside; reaching an `end` or an exit inside stops it and goes back. So nothing is
//! patched, a region may be of any size, and a loop may branch to its first instruction.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use iced_x86::code_asm::*;
use iced_x86::{Code, FlowControl, Instruction, Register};
use perfql_base::Result;
use perfql_binary::{Listing, jump_target};
use perfql_inject::emitter::{Emitter, emit};
use perfql_inject::process::Process;

use super::probes::{CLOBBERED, Probes};
use super::state::StateCode;

const RED_ZONE: i32 = 128;
/// Tags that make an address name one of its copies, and in that, the check for a label or the instruction itself.
const INSIDE: u64 = 1 << 62;
const OUTSIDE: u64 = 1 << 61;
const BODY: u64 = 1 << 60;

/// A function at its run-time addresses.
#[derive(Clone)]
pub struct Function {
    pub entry: u64,
    pub instructions: Vec<Instruction>,
    /// Its indirect jumps that go through a table, and where those may lead.
    switches: BTreeSet<u64>,
    cases: BTreeSet<u64>,
}

/// A jump table, and the copy that the copied code reads.
struct Table {
    original: u64,
    copy: u64,
    /// 4 for offsets from the table, 8 for addresses.
    entry_size: u64,
    cases: Vec<u64>,
}

/// Moves instructions from ELF addresses to run-time addresses.
pub fn biased(instructions: &[Instruction], bias: u64) -> Vec<Instruction> {
    let moved = |mut instruction: Instruction| {
        if instruction.op0_kind() == iced_x86::OpKind::NearBranch64 {
            instruction.set_near_branch64(instruction.near_branch64().wrapping_add(bias));
        }
        if instruction.is_ip_rel_memory_operand() {
            instruction.set_memory_displacement64(instruction.memory_displacement64().wrapping_add(bias));
        }
        instruction.set_ip(instruction.ip().wrapping_add(bias));
        instruction
    };
    instructions.iter().copied().map(moved).collect()
}

impl Function {
    pub fn new(listing: &Listing, entry: u64, bias: u64) -> Self {
        let instructions: Vec<Instruction> = listing.instructions.iter().copied().filter(|i| !i.is_invalid()).collect();
        Self {
            entry,
            instructions: biased(&instructions, bias),
            switches: listing.jump_tables.keys().map(|jump| jump.wrapping_add(bias)).collect(),
            cases: listing.jump_tables.values().flatten().map(|case| case.wrapping_add(bias)).collect(),
        }
    }

    pub fn of_straight_code(instructions: Vec<Instruction>) -> Self {
        Self { entry: instructions[0].ip(), instructions, switches: BTreeSet::new(), cases: BTreeSet::new() }
    }

    /// Whether the function is left by this instruction. For a conditional jump, by taking it.
    pub fn is_exit(&self, instruction: &Instruction) -> bool {
        match instruction.flow_control() {
            FlowControl::Return => true,
            FlowControl::IndirectBranch => !self.switches.contains(&instruction.ip()),
            _ => jump_target(instruction).is_some_and(|target| !self.holds(target)),
        }
    }

    pub fn holds(&self, address: u64) -> bool {
        self.instructions.iter().any(|instruction| instruction.ip() == address)
    }

    /// Whatever the code refers to that begins with cases. To read too far is harmless, since only a copy is changed.
    fn tables(&self, process: &mut Process, copies: u64) -> Result<Vec<Table>> {
        let mut tables = Vec::new();
        let referred: BTreeSet<u64> =
            self.instructions.iter().filter_map(table_operand).filter(|_| !self.cases.is_empty()).collect();
        for original in referred {
            let bytes = process.tracee.read_some(original, 1 << 18);
            let offsets = bytes
                .as_chunks::<4>()
                .0
                .iter()
                .map(|entry| original.wrapping_add_signed(i32::from_le_bytes(*entry).into()));
            let addresses = bytes.as_chunks::<8>().0.iter().map(|entry| u64::from_le_bytes(*entry));
            let readings: [(u64, Vec<u64>); 2] = [
                (4, offsets.take_while(|case| self.cases.contains(case)).collect()),
                (8, addresses.take_while(|case| self.cases.contains(case)).collect()),
            ];
            if let Some((entry_size, cases)) = readings.into_iter().find(|(_, cases)| !cases.is_empty()) {
                tables.push(Table {
                    original,
                    copy: process.variable(copies * entry_size * cases.len() as u64)?,
                    entry_size,
                    cases,
                });
            }
        }
        Ok(tables)
    }

    /// Installs a copy whose entry is at a multiple of `alignment` but not of twice that, and gives the entry.
    pub fn install_aligned(&self, process: &mut Process, alignment: u64) -> Result<u64> {
        let tables = self.tables(process, 1)?;
        let mut code = process.emitter()?;
        code.pad_to(2 * alignment, alignment)?;
        let instructions: Vec<Instruction> =
            self.instructions.iter().map(|instruction| with_tables(*instruction, &tables)).collect();
        let placed = placed(&instructions, &mut code)?;
        for table in &tables {
            table.write(process, 0, |case| placed.get(&case).copied())?;
        }
        process.install(code)?;
        Ok(placed.get(&self.entry).copied().unwrap_or(self.entry))
    }
}

/// The new address of each `ip`. The encoder cannot tell it for a branch that it had to rewrite.
fn placed(instructions: &[Instruction], code: &mut Emitter) -> Result<HashMap<u64, u64>> {
    let (addresses, end) = (code.relocated(instructions)?, code.here()?);
    Ok(instructions.iter().map(Instruction::ip).zip(addresses).filter(|(_, address)| *address < end).collect())
}

fn table_operand(instruction: &Instruction) -> Option<u64> {
    let is_indexed = instruction.memory_base() == Register::None && instruction.memory_index() != Register::None;
    (instruction.is_ip_rel_memory_operand() || is_indexed).then(|| instruction.memory_displacement64())
}

fn with_tables(mut instruction: Instruction, tables: &[Table]) -> Instruction {
    if let Some(table) = tables.iter().find(|table| table_operand(&instruction) == Some(table.original)) {
        instruction.set_memory_displacement64(table.copy);
    }
    instruction
}

impl Table {
    fn size(&self) -> u64 {
        self.entry_size * self.cases.len() as u64
    }

    /// Writes the n-th version of the copy. The code reads the first.
    fn write(&self, process: &Process, version: u64, moved: impl Fn(u64) -> Option<u64>) -> Result<()> {
        let base = if self.entry_size == 4 { self.copy } else { 0 };
        let entry = |case: &u64| {
            moved(*case).unwrap_or(*case).wrapping_sub(base).to_le_bytes().into_iter().take(self.entry_size as usize)
        };
        Ok(process
            .tracee
            .write(self.copy + version * self.size(), &self.cases.iter().flat_map(entry).collect::<Vec<u8>>())?)
    }

    /// A table's address may have been loaded before the region, so its contents change instead.
    fn emit_switch_to(&self, code: &mut Emitter, version: u64) -> Result<()> {
        emit!(code; mov(rdi, self.copy); mov(rsi, self.copy + version * self.size()); mov(rcx, self.size()));
        Ok(code.rep().movsb()?)
    }
}

pub struct TimedRegion<'a> {
    pub function: &'a Function,
    pub begins: &'a [u64],
    pub ends: &'a [u64],
    pub probes: &'a Probes,
    pub state: Option<&'a StateCode>,
    pub alignment: Option<u64>,
}

impl TimedRegion<'_> {
    /// Emits the pair. It gives the entry of the outside copy, and the extent of the inside one.
    pub fn emit(&self, process: &mut Process, code: &mut Emitter) -> Result<(u64, Range<u64>)> {
        let function = self.function;
        let tables = function.tables(process, 3)?;
        let saved = process.variable(8 * (CLOBBERED.len() as u64 + 1))?;
        let mut open_jumps = Vec::new();
        let mut stub = |code: &mut Emitter, starts: bool, destination: u64| -> Result<u64> {
            let address = code.pad_to(16, 0)?;
            if !starts {
                emit!(code; lfence());
            }
            emit_save(code, saved)?;
            if !starts {
                self.probes.emit_stop(code)?;
            }
            tables.iter().try_for_each(|table| table.emit_switch_to(code, if starts { 1 } else { 2 }))?;
            if starts {
                self.state.iter().try_for_each(|state| state.emit(code))?;
                self.probes.emit_start(code)?;
            }
            emit_restore(code, saved)?;
            emit!(code; lfence());
            open_jumps.push((code.open_jump()?, destination));
            Ok(address)
        };

        let (mut outside, mut inside) = (Vec::new(), Vec::new());
        for instruction in &function.instructions {
            let at = instruction.ip();
            let is_conditional = instruction.flow_control() == FlowControl::ConditionalBranch;
            let leaves = function.is_exit(instruction);
            for (side, copy) in [(OUTSIDE, &mut outside), (INSIDE, &mut inside)] {
                let crossing = match side {
                    OUTSIDE => self.begins.contains(&at).then(|| stub(code, true, at | INSIDE | BODY)),
                    _ => self.ends.contains(&at).then(|| stub(code, false, at | OUTSIDE)),
                };
                let mut body = with_tables(*instruction, &tables);
                match jump_target(instruction) {
                    _ if side == INSIDE && leaves && !is_conditional => {
                        body = jump(stub(code, false, at | OUTSIDE | BODY)?)?
                    }
                    Some(target) if side == INSIDE && leaves => body.set_near_branch64(stub(code, false, target)?),
                    Some(target) if !leaves => body.set_near_branch64(target | side),
                    _ => {}
                }
                body.set_ip(at | side | if crossing.is_some() { BODY } else { 0 });
                if let Some(crossing) = crossing.transpose()? {
                    let mut check = jump(crossing)?;
                    check.set_ip(at | side);
                    copy.push(check);
                }
                copy.push(body);
            }
        }
        let mut addresses = placed(&outside, code)?;
        let inside_at = self.place_inside(&inside, code)?;
        addresses.extend(placed(&inside, code)?);
        let address_of = |name: u64| addresses.get(&name).or(addresses.get(&(name & !BODY))).copied();
        for (open, destination) in open_jumps {
            code.close_jump(open, address_of(destination).unwrap_or(destination));
        }
        for table in &tables {
            for (version, side) in [(0, OUTSIDE), (1, INSIDE), (2, OUTSIDE)] {
                table.write(process, version, |case| address_of(case | side))?;
            }
        }
        Ok((address_of(function.entry | OUTSIDE).unwrap_or(function.entry), inside_at..code.here()?))
    }

    /// Pads so that the region's first instruction has the alignment that was asked for, or else the one that it had.
    fn place_inside(&self, inside: &[Instruction], code: &mut Emitter) -> Result<u64> {
        let start = code.pad_to(perfql_inject::process::PAGE, 0)?;
        let begin =
            self.begins.iter().copied().find(|begin| self.function.holds(*begin)).unwrap_or(self.function.entry);
        let trial = placed(inside, &mut Emitter::at(start)?)?;
        let offset = trial.get(&(begin | INSIDE)).map_or(0, |address| address - start);
        let (modulus, remainder) = self.alignment.map_or((64, begin % 64), |alignment| (2 * alignment, alignment));
        code.pad_to(modulus, remainder + modulus - offset % modulus)
    }
}

fn jump(destination: u64) -> Result<Instruction> {
    Ok(Instruction::with_branch(Code::Jmp_rel32_64, destination)?)
}

fn emit_save(code: &mut Emitter, saved: u64) -> Result<()> {
    for (slot, register) in (1..).zip(CLOBBERED) {
        emit!(code; mov(qword_ptr(saved + 8 * slot), register));
    }
    emit!(code; lea(rsp, ptr(rsp - RED_ZONE)); pushfq(); pop(qword_ptr(saved)); lea(rsp, ptr(rsp + RED_ZONE)));
    Ok(())
}

fn emit_restore(code: &mut Emitter, saved: u64) -> Result<()> {
    emit!(code; lea(rsp, ptr(rsp - RED_ZONE)); push(qword_ptr(saved)); popfq(); lea(rsp, ptr(rsp + RED_ZONE)));
    for (slot, register) in (1..).zip(CLOBBERED) {
        emit!(code; mov(register, qword_ptr(saved + 8 * slot)));
    }
    Ok(())
}
