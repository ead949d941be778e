//! Copies of a function that time a region of it, or that run just that region.

use std::collections::HashMap;
use std::ops::Range;

use iced_x86::code_asm::*;
use iced_x86::{FlowControl, Instruction};
use perfql_base::{Result, refuse};
use perfql_binary::patch::RED_ZONE;
use perfql_binary::{RuntimeAddress, jump_target};
use perfql_inject::emitter::{Emitter, OpenJump, emit, word};
use perfql_inject::relocate::{Function, JumpTable, jump_at, place, with_tables};
use perfql_inject::{PAGE, Process};

use super::CACHE_LINE;
use super::probes::{CLOBBERED, Probes};
use super::state::StateCode;

// Until the copies are placed, an instruction is named by its original address with these tags.
const INSIDE: u64 = 1 << 62;
const OUTSIDE: u64 = 1 << 61;
/// Where a bound of the region precedes an instruction, this names the instruction itself, and not the bound.
const PAST_BOUND: u64 = 1 << 60;

/// The versions of a jump table: the one that the code reads, and those that are copied over it at the bounds.
const CURRENT_TABLE: u64 = 0;
const INSIDE_TABLE: u64 = 1;
const OUTSIDE_TABLE: u64 = 2;
const TABLE_VERSIONS: u64 = 3;

/// The instructions that `install_resumed` adds to a region, and how many of them are branches.
pub const RESUMING_INSTRUCTIONS: f64 = 6.0;
pub const RESUMING_BRANCHES: f64 = 3.0;

/// A function as two copies: as it runs outside the region, and as it runs inside.
///
/// Reaching a `begin` outside starts the clock and goes to the same place inside. Reaching an `end` or an exit inside
/// stops it and goes back. So nothing is patched, a region may be of any size, and a loop may branch to its first
/// instruction.
pub struct TimedRegion<'a> {
    pub function: &'a Function,
    pub begins: &'a [u64],
    pub ends: &'a [u64],
    pub probes: &'a Probes,
    pub state: Option<&'a StateCode>,
    pub alignment: Option<u64>,
}

/// The code at the bounds, which starts or stops the clock and crosses to the other copy.
struct Crossings<'a> {
    region: &'a TimedRegion<'a>,
    tables: &'a [JumpTable],
    /// Room for the flags and the registers that the probes clobber.
    saved: RuntimeAddress,
    /// Each crossing's jump, and the tagged address that it must lead to.
    jumps: Vec<(OpenJump, u64)>,
}

impl Crossings<'_> {
    fn emit(&mut self, code: &mut Emitter, enters: bool, destination: u64) -> Result<u64> {
        let address = code.pad_to(16, 0)?;
        if !enters {
            emit!(code; lfence());
        }
        emit_save(code, self.saved)?;
        if !enters {
            self.region.probes.emit_stop(code)?;
        }
        // A table's address may have been loaded before the region, so its contents change instead.
        for table in self.tables {
            let version = table.copy + if enters { INSIDE_TABLE } else { OUTSIDE_TABLE } * table.size();
            emit!(code; mov(rdi, table.copy.0); mov(rsi, version.0); mov(rcx, table.size()));
            code.rep().movsb()?;
        }
        if enters {
            if let Some(state) = self.region.state {
                state.emit(code)?;
            }
            self.region.probes.emit_start(code)?;
        }
        emit_restore(code, self.saved)?;
        emit!(code; lfence());
        self.jumps.push((code.open_jump()?, destination));
        Ok(address.0)
    }

    /// What stands for an instruction in the copy with the tag `side`.
    fn copy_of(&mut self, code: &mut Emitter, instruction: &Instruction, side: u64) -> Result<Vec<Instruction>> {
        let (region, at) = (self.region, instruction.ip());
        let mut copy = Vec::new();
        if side == OUTSIDE && region.begins.contains(&at) {
            copy.push(jump_at(at | side, self.emit(code, true, at | INSIDE | PAST_BOUND)?)?);
        } else if side == INSIDE && region.ends.contains(&at) {
            copy.push(jump_at(at | side, self.emit(code, false, at | OUTSIDE)?)?);
        }
        let is_exit = region.function.is_exit(instruction);
        let is_conditional = instruction.flow_control() == FlowControl::ConditionalBranch;
        let mut body = with_tables(*instruction, self.tables);
        match jump_target(instruction) {
            _ if side == INSIDE && is_exit && !is_conditional => {
                body = jump_at(at, self.emit(code, false, at | OUTSIDE | PAST_BOUND)?)?
            }
            Some(target) if side == INSIDE && is_exit => body.set_near_branch64(self.emit(code, false, target)?),
            Some(target) if !is_exit => body.set_near_branch64(target | side),
            _ => {}
        }
        body.set_ip(at | side | if copy.is_empty() { 0 } else { PAST_BOUND });
        copy.push(body);
        Ok(copy)
    }
}

impl TimedRegion<'_> {
    /// Emits the two copies. It gives the entry of the outside one, and the extent of the inside one.
    pub fn emit(&self, process: &mut Process, code: &mut Emitter) -> Result<(RuntimeAddress, Range<u64>)> {
        let function = self.function;
        let tables = function.jump_tables(process, TABLE_VERSIONS)?;
        let saved = process.variable(8 * (CLOBBERED.len() as u64 + 1))?;
        let mut crossings = Crossings { region: self, tables: &tables, saved, jumps: Vec::new() };
        let (mut outside, mut inside) = (Vec::new(), Vec::new());
        for instruction in &function.instructions {
            outside.extend(crossings.copy_of(code, instruction, OUTSIDE)?);
            inside.extend(crossings.copy_of(code, instruction, INSIDE)?);
        }
        let mut addresses: HashMap<u64, RuntimeAddress> = place(&outside, code)?;
        let begin = self.begins.iter().copied().find(|begin| function.holds(*begin)).unwrap_or(function.entry.0);
        let inside_start = pad_for(code, &inside, begin | INSIDE, self.alignment)?;
        addresses.extend(place(&inside, code)?);
        let address_of = |name: u64| addresses.get(&name).or(addresses.get(&(name & !PAST_BOUND))).copied();
        for (jump, destination) in crossings.jumps {
            code.close_jump(jump, address_of(destination).unwrap_or(RuntimeAddress(destination)));
        }
        for table in &tables {
            for (version, side) in [(CURRENT_TABLE, OUTSIDE), (INSIDE_TABLE, INSIDE), (OUTSIDE_TABLE, OUTSIDE)] {
                table.write(process, version, |case| address_of(case | side))?;
            }
        }
        Ok((address_of(function.entry.0 | OUTSIDE).unwrap_or(function.entry), inside_start.0..code.here()?.0))
    }
}

/// Starts a new page, and pads it so that the instruction named `begin` will have the alignment that was asked for,
/// or else the place in its cache line that it had.
fn pad_for(
    code: &mut Emitter,
    instructions: &[Instruction],
    begin: u64,
    alignment: Option<u64>,
) -> Result<RuntimeAddress> {
    let start = code.pad_to(PAGE, 0)?;
    let offset = place(instructions, &mut Emitter::at(start)?)?.get(&begin).map_or(0, |address| address.0 - start.0);
    let (modulus, remainder) =
        alignment.map_or((CACHE_LINE, begin % CACHE_LINE), |alignment| (2 * alignment, alignment));
    code.pad_to(modulus, remainder + modulus - offset % modulus)
}

/// Installs a function that runs one pass through a region, and gives its address. The pass starts at `begin` with
/// the caller's registers, on the stack that the program had there.
pub fn install_resumed(
    process: &mut Process,
    function: &Function,
    (begin, stack): (RuntimeAddress, RuntimeAddress),
    ends: &[u64],
    alignment: Option<u64>,
) -> Result<RuntimeAddress> {
    let from_begin = function.instructions.iter().skip_while(|instruction| instruction.ip() != begin.0);
    let first_use =
        from_begin.into_iter().find(|instruction| instruction.rflags_read() | instruction.rflags_modified() != 0);
    if first_use.is_some_and(|instruction| instruction.rflags_read() != 0) {
        refuse!("the region starts between a comparison and its use, so it cannot be replayed; start it earlier");
    }
    let (caller_stack, tables) = (process.variable(8)?, function.jump_tables(process, 1)?);
    let mut code = process.emitter()?;
    let entry = code.here()?;
    emit!(code; mov(word(caller_stack), rsp); mov(rsp, stack.0));
    let to_begin = code.open_jump()?;
    let leave = code.here()?;
    emit!(code; mov(rsp, word(caller_stack)); ret());

    let mut copy = function.clone();
    for instruction in &mut copy.instructions {
        let (is_exit, is_conditional) =
            (function.is_exit(instruction), instruction.flow_control() == FlowControl::ConditionalBranch);
        if ends.contains(&instruction.ip()) || is_exit && !is_conditional {
            *instruction = jump_at(instruction.ip(), leave.0)?;
        } else if is_exit {
            instruction.set_near_branch64(leave.0);
        }
    }
    pad_for(&mut code, &copy.instructions, begin.0, alignment)?;
    let Some(start) = copy.emit_copy(process, &tables, &mut code)?.get(&begin.0).copied() else {
        refuse!("the region starts with a branch that cannot be moved, so it cannot be replayed; start it earlier")
    };
    code.close_jump(to_begin, start);
    process.install(code)?;
    Ok(entry)
}

fn emit_save(code: &mut Emitter, saved: RuntimeAddress) -> Result<()> {
    let red_zone = i32::from(RED_ZONE);
    for (slot, register) in (1..).zip(CLOBBERED) {
        emit!(code; mov(word(saved + 8 * slot), register));
    }
    emit!(code; lea(rsp, ptr(rsp - red_zone)); pushfq(); pop(word(saved)); lea(rsp, ptr(rsp + red_zone)));
    Ok(())
}

fn emit_restore(code: &mut Emitter, saved: RuntimeAddress) -> Result<()> {
    let red_zone = i32::from(RED_ZONE);
    emit!(code; lea(rsp, ptr(rsp - red_zone)); push(word(saved)); popfq(); lea(rsp, ptr(rsp + red_zone)));
    for (slot, register) in (1..).zip(CLOBBERED) {
        emit!(code; mov(register, word(saved + 8 * slot)));
    }
    Ok(())
}
