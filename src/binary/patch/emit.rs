//! Writes the stubs, and the jumps that lead to them.

use std::ops::Range;

use iced_x86::{Code as Opcode, Encoder, Instruction, OpKind, Register};

use super::code::{Code, Kind};
use super::edits::Edits;
use super::probes::Probes;
use super::room::{HOP, JUMP, Layout};
use super::{Probe, Recorder, Rewrite};
use crate::LoadBias;

/// The bytes below the stack pointer that a function may use without moving it.
pub const RED_ZONE: u8 = 128;
const PROBE_SIZE: u64 = 15;
/// At most this much is added to a displaced instruction: a call's emulation, and the jump back.
const GROWTH: u64 = 40;
const CACHE_LINE: u64 = 64;
pub const PAGE: u64 = 4096;
const REACH: u64 = 0x7000_0000;
/// How far above a binary's code its stubs go when there is no space below. The heap starts within the first gigabyte.
const ABOVE: u64 = 0x5060_0000;
pub const INT3: u8 = 0xcc;
pub const JMP: u8 = 0xe9;
const CALL: u8 = 0xe8;
const JMP_SHORT: u8 = 0xeb;
const JCC_SHORT: u8 = 0x70;
/// Each of its tails is a `nop` too.
const LONG_NOP: [u8; 4] = [0x66, 0x66, 0x66, 0x90];
/// `lea rsp, [rsp + byte]`, which leaves the flags alone.
const MOVE_STACK: [u8; 4] = [0x48, 0x8d, 0x64, 0x24];

fn displacement(end: u64, target: u64) -> [u8; 4] {
    (target.wrapping_sub(end) as u32).to_le_bytes()
}

pub fn branch(opcode: u8, at: u64, target: u64) -> [u8; JUMP as usize] {
    let [a, b, c, d] = displacement(at + JUMP, target);
    [opcode, a, b, c, d]
}

/// The code of a probe that is placed at `at`.
pub fn probe_code(at: u64, number: u32, recorder: u64) -> impl Iterator<Item = u8> {
    const PUSH: u8 = 0x68;
    let call = branch(CALL, at + PROBE_SIZE - JUMP, recorder);
    MOVE_STACK.into_iter().chain([RED_ZONE.wrapping_neg(), PUSH]).chain(number.to_le_bytes()).chain(call)
}

struct Stubs<'a> {
    code: &'a Code<'a>,
    probes: &'a Probes,
    recorder: &'a Recorder,
    bias: u64,
    base: u64,
    bytes: Vec<u8>,
    /// For each slot, the offset at which its probes start; 0 unless it is displaced.
    copies: Vec<u32>,
    /// Jumps whose displacement is written last: where each ends, its slot, and its target's ELF address.
    jumps: Vec<(u64, usize, u64)>,
    starts: Vec<(u64, u64)>,
    stand_ins: Vec<(u64, u64)>,
    encoder: Encoder,
}

impl Stubs<'_> {
    fn here(&self) -> u64 {
        self.base + self.bytes.len() as u64
    }

    /// Notes that the next instruction stands for the one at an ELF address.
    fn stand_in_for(&mut self, address: u64) {
        if self.recorder.wants_stand_ins {
            self.stand_ins.push((self.here(), address.wrapping_add(self.bias)));
        }
    }

    fn copy_of(&self, at: usize) -> Option<u64> {
        (self.copies[at] != 0).then(|| self.base + u64::from(self.copies[at]))
    }

    /// The bytes that a probe takes, with its guard.
    fn size_of(&self, probe: Probe) -> u64 {
        match self.recorder.guards[probe.kind()].len() as u64 {
            0 => PROBE_SIZE,
            guard => guard + 1 + PROBE_SIZE,
        }
    }

    fn probe(&mut self, probe: Probe, at: usize) {
        let guard = &self.recorder.guards[probe.kind()];
        if !guard.is_empty() {
            self.bytes.extend(guard.iter().chain(&[PROBE_SIZE as u8]));
        }
        self.bytes.extend(probe_code(self.here(), probe.number(), self.base + self.recorder.entries[probe.kind()]));
        if matches!(probe, Probe::Enter(_) | Probe::Begin(_)) {
            self.starts.push((self.here(), self.code.slots[at].address.wrapping_add(self.bias)));
        }
    }

    fn jump(&mut self, opcode: &[u8], source: usize, target: u64) {
        self.bytes.extend(opcode.iter().chain(&[0; 4]));
        self.jumps.push((self.here(), source, target));
    }

    /// Where a jump from slot `source` to an ELF address now goes.
    fn resolve(&self, source: usize, target: u64) -> u64 {
        let Some((at, copy)) = self.code.at(target).and_then(|at| Some((at, self.copy_of(at)?))) else {
            return target.wrapping_add(self.bias);
        };
        let placed = self.probes.before(at);
        let bypassed =
            placed.iter().rposition(|placed| placed.bypassed_by.contains(&source)).map_or(0, |last| last + 1);
        copy + placed[..bypassed].iter().map(|placed| self.size_of(placed.probe)).sum::<u64>()
    }

    fn relocated(&mut self, mut instruction: Instruction) -> Option<()> {
        if instruction.is_ip_rel_memory_operand() {
            instruction.set_memory_displacement64(instruction.memory_displacement64().wrapping_add(self.bias));
        }
        let result = self.encoder.encode(&instruction, self.here());
        self.bytes.extend(self.encoder.take_buffer());
        result.ok().map(drop)
    }

    /// A call that still returns to its old place, which unwinders know. The inner `call` keeps the CPU's stack of
    /// predicted returns in step, so only this one return is mispredicted.
    fn call(&mut self, mut call: Instruction) -> Option<()> {
        const PUSH_RELATIVE: [u8; 2] = [0xff, 0x35];
        let stored = self.here() + JUMP;
        self.bytes.extend(branch(CALL, self.here(), stored + 8));
        self.bytes.extend(call.next_ip().wrapping_add(self.bias).to_le_bytes());
        self.bytes.extend(MOVE_STACK.iter().chain(&[8]).chain(&PUSH_RELATIVE));
        self.bytes.extend(displacement(self.here() + 4, stored));
        if call.op0_kind() == OpKind::NearBranch64 {
            self.bytes.extend(branch(JMP, self.here(), call.near_branch_target().wrapping_add(self.bias)));
            return Some(());
        }
        if call.op0_kind() == OpKind::Memory && call.memory_base() == Register::RSP {
            call.set_memory_displacement64(call.memory_displacement64().wrapping_add(8));
            call.set_memory_displ_size(8);
        }
        call.set_code(Opcode::Jmp_rm64);
        self.relocated(call)
    }

    /// Gives the first instruction of a loop the place in a cache line that it had, on which the loop's speed depends.
    fn align_as(&mut self, at: usize) {
        let mut padding = (self.code.slots[at].address.wrapping_sub(self.here()) % CACHE_LINE) as usize;
        while padding > 0 {
            let length = padding.min(LONG_NOP.len());
            self.stand_in_for(self.code.slots[at].address);
            self.bytes.extend(&LONG_NOP[LONG_NOP.len() - length..]);
            padding -= length;
        }
    }

    fn copy(&mut self, at: usize, is_last_of_run: bool) -> Option<()> {
        if self.code.starts_loop(at) {
            self.align_as(at);
        }
        let (slot, instruction, probes) = (self.code.slots[at], self.code.instruction(at), self.probes);
        let placed = probes.before(at);
        let leaves_if_taken =
            slot.falls_through && placed.last().is_some_and(|last| last.probe.kind() == Probe::Leave.kind());
        self.copies[at] = self.bytes.len() as u32;
        for placed in &placed[..placed.len() - usize::from(leaves_if_taken)] {
            self.stand_in_for(slot.address);
            self.probe(placed.probe, at);
        }
        if slot.kind != Kind::Padding {
            self.stand_in_for(slot.address);
        }
        // iced numbers the conditions from 1, in the order of their encoding.
        let condition = (instruction.condition_code() as u8).wrapping_sub(1);
        // A loop keeps its size, if its jump back to the copy of its start can stay short.
        let way_back = (slot.is_in_loop && slot.kind == Kind::ShortJump)
            .then(|| self.resolve(at, instruction.near_branch_target()).wrapping_sub(self.here() + HOP) as i64)
            .and_then(|distance| i8::try_from(distance).ok());
        match slot.kind {
            Kind::Padding => {}
            Kind::Call => return self.call(instruction),
            Kind::ShortJump | Kind::NearJump if leaves_if_taken => {
                self.bytes.extend([JCC_SHORT | condition ^ 1, (self.size_of(Probe::Leave) + JUMP) as u8]);
                self.probe(placed[placed.len() - 1].probe, at);
                self.jump(&[JMP], at, instruction.near_branch_target());
            }
            Kind::ShortJump if way_back.is_some() => {
                self.bytes.push(if slot.falls_through { JCC_SHORT | condition } else { JMP_SHORT });
                self.bytes.extend(way_back.map(i8::cast_unsigned));
            }
            Kind::ShortJump | Kind::NearJump if slot.falls_through => {
                self.jump(&[0x0f, 0x80 | condition], at, instruction.near_branch_target())
            }
            Kind::ShortJump | Kind::NearJump => self.jump(&[JMP], at, instruction.near_branch_target()),
            _ if instruction.is_ip_rel_memory_operand() => self.relocated(instruction)?,
            _ => self.bytes.extend(self.code.bytes(at)),
        }
        if slot.falls_through && is_last_of_run {
            self.stand_in_for(slot.end());
            self.bytes.extend(branch(JMP, self.here(), slot.end().wrapping_add(self.bias)));
        }
        Some(())
    }
}

/// The start of `size` bytes of `free` pages, within a jump's reach of all the addresses in `binary`.
pub fn space_near(binary: Range<u64>, size: u64, free: &[Range<u64>]) -> Option<u64> {
    let low = binary.start / PAGE * PAGE;
    // A binary that is not position-independent has little room below it.
    let wanted = if low < ABOVE { low + ABOVE } else { low };
    let roomy = free.iter().filter(|gap| gap.end - gap.start >= size);
    roomy
        .map(|gap| wanted.clamp(gap.start, gap.end - size))
        .filter(|start| binary.end.max(start + size) - low.min(*start) < REACH)
        .min_by_key(|start| start.abs_diff(wanted))
}

fn find_space(code: &Code, bias: u64, size: u64, free: &[Range<u64>]) -> Option<u64> {
    let segments = &code.image.elf()?.segments;
    let low = segments.iter().map(|segment| segment.address.0).min()?;
    let high = segments.iter().map(|segment| segment.address.0 + segment.size).max()?;
    space_near(low.wrapping_add(bias)..high.wrapping_add(bias), size, free)
}

/// `None` if there is no space for the stubs; an error with the slots that must stay in place.
pub fn emit(
    code: &Code,
    layout: &Layout,
    probes: &Probes,
    LoadBias(bias): LoadBias,
    recorder: &Recorder,
    free: &[Range<u64>],
) -> Option<Result<Rewrite, Vec<usize>>> {
    let displaced = || layout.displaced.iter();
    let growth = |at: usize| if code.starts_loop(at) { GROWTH + CACHE_LINE } else { GROWTH };
    let copied: u64 = displaced().map(|at| u64::from(code.slots[at].length) + growth(at)).sum();
    let longest_guard = recorder.guards.iter().map(Vec::len).max().unwrap_or(0) as u64 + 1;
    let probed = probes.all().len() as u64 * (longest_guard + PROBE_SIZE);
    let size = (recorder.code.len() as u64 + copied + probed).next_multiple_of(PAGE);
    let base = find_space(code, bias, size, free)?;
    let (bytes, copies, encoder) = (recorder.code.clone(), vec![0; code.slots.len()], Encoder::new(64));
    let (jumps, starts, stand_ins) = Default::default();
    let mut stubs = Stubs { code, probes, recorder, bias, base, bytes, copies, jumps, starts, stand_ins, encoder };
    let is_last_of_run = |at: usize| !(code.adjoins(at + 1) && layout.displaced.contains(at + 1));
    let mut stuck: Vec<usize> = displaced().filter(|at| stubs.copy(*at, is_last_of_run(*at)).is_none()).collect();
    for (end, source, target) in std::mem::take(&mut stubs.jumps) {
        let relative = displacement(end, stubs.resolve(source, target));
        stubs.bytes[(end - base) as usize - 4..][..4].copy_from_slice(&relative);
    }

    let mut edits = Edits::new(code.image, bias, free, base..base + size);
    let copy_of = |at: usize| base + u64::from(stubs.copies[at]);
    let jump_to = |from: u64, at: usize| branch(JMP, from.wrapping_add(bias), copy_of(at)).to_vec();
    for &(target, source) in code.jumps.iter().filter(|(target, _)| layout.displaced.contains(*target)) {
        if !layout.displaced.contains(source) && code.slots[source].kind == Kind::NearJump {
            let end = code.slots[source].end();
            edits.changed.insert(
                end - 4,
                displacement(end.wrapping_add(bias), stubs.resolve(source, code.slots[target].address)).into(),
            );
        }
    }
    edits.changed.extend(layout.hops.iter().map(|(entrance, hole)| (*hole, jump_to(*hole, *entrance))));
    let (mut cramped, mut moved) = (Vec::new(), Vec::new());
    let original = |at: usize| code.slots[at].address.wrapping_add(bias);
    for at in displaced() {
        if !layout.is_entrance(at) {
            moved.extend(recorder.wants_stand_ins.then(|| (original(at), copy_of(at))));
            continue;
        }
        let (address, room) = (code.slots[at].address, layout.room(at));
        match layout.hops.get(&at) {
            _ if room == JUMP => _ = edits.changed.insert(address, jump_to(address, at)),
            Some(hole) => _ = edits.changed.insert(address, vec![JMP_SHORT, hole.wrapping_sub(address + HOP) as u8]),
            None => cramped.push(at),
        }
    }
    // From the top down, so that the bytes after a pun are final.
    stuck.extend(
        cramped.into_iter().rev().filter(|at| !edits.pun(code.slots[*at].address, layout.room(*at), copy_of(*at))),
    );
    if !stuck.is_empty() {
        return Some(Err(stuck));
    }

    let pages = edits.island_pages();
    stubs.stand_ins.extend(layout.hops.iter().map(|(entrance, hole)| (hole.wrapping_add(bias), original(*entrance))));
    stubs.bytes.resize(stubs.bytes.len().next_multiple_of(PAGE as usize), INT3);
    let rejoins = probes.all().iter().filter(|placed| placed.probe == Probe::Rejoin);
    Some(Ok(Rewrite {
        mappings: [(base, stubs.bytes)].into_iter().chain(pages).collect(),
        edits: edits.changed.into_iter().map(|(address, bytes)| (address.wrapping_add(bias), bytes)).collect(),
        recorder: base,
        rejoins: rejoins.map(|placed| original(placed.at)).collect(),
        starts: stubs.starts,
        stand_ins: stubs.stand_ins,
        moved,
        ..Rewrite::default()
    }))
}
