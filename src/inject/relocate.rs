//! Copies a function to another place in its process, with its jump tables.

use std::collections::{BTreeSet, HashMap};

use iced_x86::{Code, FlowControl, Instruction, OpKind, Register};
use perfql_base::Result;
use perfql_binary::{Listing, LoadBias, RuntimeAddress, jump_target};

use crate::emitter::Emitter;
use crate::{Process, Remote};

/// A jump table is looked for in this many bytes.
const LONGEST_TABLE: usize = 1 << 18;

/// The instructions of a function, at their run-time addresses.
#[derive(Clone)]
pub struct Function {
    pub entry: RuntimeAddress,
    pub instructions: Vec<Instruction>,
    /// Its indirect jumps that go through a table, and where those may lead.
    switches: BTreeSet<u64>,
    cases: BTreeSet<u64>,
}

/// A jump table, and the copy of it that the copied code reads.
pub struct JumpTable {
    original: u64,
    pub copy: RuntimeAddress,
    /// 4 for offsets from the table, 8 for addresses.
    entry_size: u64,
    cases: Vec<u64>,
}

/// Moves instructions from ELF addresses to run-time addresses.
pub fn biased(instructions: &[Instruction], LoadBias(bias): LoadBias) -> Vec<Instruction> {
    let moved = |mut instruction: Instruction| {
        if instruction.op0_kind() == OpKind::NearBranch64 {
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

/// A jump that stands at `ip`, for code that is yet to be placed.
pub fn jump_at(ip: u64, destination: u64) -> Result<Instruction> {
    let mut jump = Instruction::with_branch(Code::Jmp_rel32_64, destination)?;
    jump.set_ip(ip);
    Ok(jump)
}

/// Emits `instructions`, and gives the new address of each `ip`. A branch that the encoder had to rewrite has none.
pub fn place(instructions: &[Instruction], code: &mut Emitter) -> Result<HashMap<u64, RuntimeAddress>> {
    let (addresses, end) = (code.relocated(instructions)?, code.here()?);
    Ok(instructions.iter().map(Instruction::ip).zip(addresses).filter(|(_, address)| *address < end).collect())
}

impl Function {
    pub fn new(listing: &Listing, entry: RuntimeAddress, bias: LoadBias) -> Self {
        let instructions: Vec<Instruction> = listing.instructions.iter().copied().filter(|i| !i.is_invalid()).collect();
        Self {
            entry,
            instructions: biased(&instructions, bias),
            switches: listing.jump_tables.keys().map(|jump| jump.wrapping_add(bias.0)).collect(),
            cases: listing.jump_tables.values().flatten().map(|case| case.wrapping_add(bias.0)).collect(),
        }
    }

    /// `instructions` must not be empty.
    pub fn of_straight_code(instructions: Vec<Instruction>) -> Self {
        let entry = RuntimeAddress(instructions[0].ip());
        Self { entry, instructions, switches: BTreeSet::new(), cases: BTreeSet::new() }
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

    /// Finds its jump tables: whatever the code refers to that begins with cases. To read too far is harmless, since
    /// only a copy is changed. Each copy gets room for `versions` versions.
    pub fn jump_tables(&self, process: &mut Process, versions: u64) -> Result<Vec<JumpTable>> {
        let mut tables = Vec::new();
        if self.cases.is_empty() {
            return Ok(tables);
        }
        for original in self.instructions.iter().filter_map(table_operand).collect::<BTreeSet<u64>>() {
            let bytes = process.read_some(RuntimeAddress(original), LONGEST_TABLE);
            let offsets = bytes.as_chunks::<4>().0.iter().map(|entry| i64::from(i32::from_le_bytes(*entry)));
            let addresses = bytes.as_chunks::<8>().0.iter().map(|entry| u64::from_le_bytes(*entry));
            let is_case = |address: &u64| self.cases.contains(address);
            let readings: [(u64, Vec<u64>); 2] = [
                (4, offsets.map(|offset| original.wrapping_add_signed(offset)).take_while(is_case).collect()),
                (8, addresses.take_while(is_case).collect()),
            ];
            if let Some((entry_size, cases)) = readings.into_iter().find(|(_, cases)| !cases.is_empty()) {
                let copy = process.variable(versions * entry_size * cases.len() as u64)?;
                tables.push(JumpTable { original, copy, entry_size, cases });
            }
        }
        Ok(tables)
    }

    /// Emits a copy that reads the copies of `tables`, which it fills in. It gives the new address of each instruction.
    pub fn emit_copy(
        &self,
        remote: &Remote,
        tables: &[JumpTable],
        code: &mut Emitter,
    ) -> Result<HashMap<u64, RuntimeAddress>> {
        let instructions: Vec<Instruction> = self.instructions.iter().map(|i| with_tables(*i, tables)).collect();
        let placed = place(&instructions, code)?;
        for table in tables {
            table.write(remote, 0, |case| placed.get(&case).copied())?;
        }
        Ok(placed)
    }

    /// Installs a copy whose entry is at a multiple of `alignment` but not of twice that, and gives the entry.
    pub fn install_aligned(&self, process: &mut Process, alignment: u64) -> Result<RuntimeAddress> {
        let tables = self.jump_tables(process, 1)?;
        let mut code = process.emitter()?;
        code.pad_to(2 * alignment, alignment)?;
        let placed = self.emit_copy(process, &tables, &mut code)?;
        process.install(code)?;
        Ok(placed.get(&self.entry.0).copied().unwrap_or(self.entry))
    }
}

fn table_operand(instruction: &Instruction) -> Option<u64> {
    let is_indexed = instruction.memory_base() == Register::None && instruction.memory_index() != Register::None;
    (instruction.is_ip_rel_memory_operand() || is_indexed).then(|| instruction.memory_displacement64())
}

/// The same instruction, but reading the copy of any of `tables` that it refers to.
pub fn with_tables(mut instruction: Instruction, tables: &[JumpTable]) -> Instruction {
    if let Some(table) = tables.iter().find(|table| table_operand(&instruction) == Some(table.original)) {
        instruction.set_memory_displacement64(table.copy.0);
    }
    instruction
}

impl JumpTable {
    pub fn size(&self) -> u64 {
        self.entry_size * self.cases.len() as u64
    }

    /// Writes a version of the copy, whose cases are where `moved` says. The versions lie one after another, and the
    /// code reads version 0.
    pub fn write(&self, remote: &Remote, version: u64, moved: impl Fn(u64) -> Option<RuntimeAddress>) -> Result<()> {
        let base = if self.entry_size == 4 { self.copy.0 } else { 0 };
        let mut bytes = Vec::new();
        for case in &self.cases {
            let destination = moved(*case).map_or(*case, |address| address.0);
            bytes.extend(&destination.wrapping_sub(base).to_le_bytes()[..self.entry_size as usize]);
        }
        remote.write(self.copy + version * self.size(), &bytes)
    }
}
