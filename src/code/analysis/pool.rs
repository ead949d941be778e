//! Inputs for a benchmark that was given none: one for each explored path.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;

use iced_x86::Register;
use perfql_base::Job;
use perfql_binary::{Disassembler, ElfAddress};
use perfql_explore::{Budget, CELL_BLOCK, CELLS, Exploration, Path, Request, Routine};

use super::scope::{Piece, image_of, piece_of};
use crate::target::Target;

/// It has no limit of time, so that every machine and every build of perfql finds the same inputs.
const BUDGET: Budget = Budget { paths: 32, steps: 5_000, conflicts: 300, work: 50_000, time: Duration::MAX };
const CACHE_LINE: u64 = 64;
/// Zeros after each block of an incomplete path, whose code may read further than exploration saw.
const SLACK: u64 = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct ExploredInput {
    /// rdi, rsi, rdx, rcx, r8 and r9; `None` where the target never reads one.
    pub registers: [Option<i64>; 6],
    /// Vector registers and their low 64 bits.
    pub floats: Vec<(Register, u64)>,
    /// Addresses and their bytes. No two inputs share any.
    pub memory: Vec<(u64, Vec<u8>)>,
}

pub struct Explored {
    /// One for each path. Those of complete paths come first.
    pub inputs: Vec<ExploredInput>,
    /// For each instruction that a path went on from, where the paths went next.
    pub successors: HashMap<ElfAddress, BTreeSet<ElfAddress>>,
    /// Whether every branch that a path met was either taken both ways, or shown to go only one.
    pub has_tried_all: bool,
}

/// Explores the function at `entry`, which is the target or holds it.
pub fn explored_inputs(target: &Target, entry: ElfAddress, setup: Option<Routine>, job: &Job) -> Explored {
    let image = image_of(target);
    let piece = Piece { entry, ..piece_of(target, &Disassembler::new(&image)) };
    let request = Request { setup, initial_globals: true, budget: BUDGET, ..Request::default() };
    let Exploration { mut paths, bounded, undecided } = piece.explore(&image, &[request], job);
    paths.retain(|path| !path.addresses.is_empty());
    paths.sort_by_key(|path| path.reason.is_some());
    let mut successors = HashMap::<_, BTreeSet<_>>::new();
    for pair in paths.iter().flat_map(|path| path.addresses.windows(2)) {
        successors.entry(pair[0]).or_default().insert(pair[1]);
    }
    let mut next = CELLS.start;
    Explored {
        inputs: paths.iter().map(|path| pack(path, &mut next)).collect(),
        successors,
        has_tried_all: !bounded && undecided == 0,
    }
}

/// Moves a path's blocks close together, from `next` on. Far apart, they would fight for cache sets and TLB entries.
fn pack(path: &Path, next: &mut u64) -> ExploredInput {
    let word = |bytes: &[u8]| bytes.try_into().ok().map(u64::from_le_bytes);
    let pointers = path
        .arguments
        .iter()
        .flatten()
        .map(|value| *value as u64)
        .chain(path.cells.iter().filter_map(|(_, bytes)| word(bytes)));
    let cells = path.cells.iter().map(|(address, bytes)| (*address, bytes.len() as u64));
    let accesses = path.accesses.iter().map(|(_, access)| (access.address, access.size.into()));
    let mut extents = BTreeMap::<u64, Range<u64>>::new();
    for (address, size) in
        pointers.map(|pointer| (pointer, 1)).chain(cells).chain(accesses).filter(|(at, _)| CELLS.contains(at))
    {
        let extent = extents.entry(address / CELL_BLOCK).or_insert(address..address);
        *extent = extent.start.min(address / CACHE_LINE * CACHE_LINE)..extent.end.max(address + size);
    }
    let slack = if path.reason.is_some() { SLACK } else { 0 };
    let place = |(block, extent): (u64, Range<u64>)| {
        let (start, size) = (*next, (extent.end - extent.start + slack).next_multiple_of(CACHE_LINE));
        *next += size;
        (block, (extent.start, start, vec![0; size as usize]))
    };
    let mut blocks: BTreeMap<u64, (u64, u64, Vec<u8>)> = extents.into_iter().map(place).collect();
    let starts: BTreeMap<u64, (u64, u64)> =
        blocks.iter().map(|(block, (old, new, _))| (*block, (*old, *new))).collect();
    let moved = |value: u64| starts.get(&(value / CELL_BLOCK)).map_or(value, |(old, new)| value - old + new);
    for (address, bytes) in &path.cells {
        if let Some((start, _, contents)) = blocks.get_mut(&(address / CELL_BLOCK)) {
            let bytes = word(bytes).map_or_else(|| bytes.clone(), |value| moved(value).to_le_bytes().to_vec());
            contents[(address - *start) as usize..][..bytes.len()].copy_from_slice(&bytes);
        }
    }
    ExploredInput {
        registers: path.arguments.map(|value| value.map(|value| moved(value as u64) as i64)),
        floats: path.floats.clone(),
        memory: blocks.into_values().map(|(_, start, contents)| (start, contents)).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inputs_are_packed_together_and_their_pointers_follow() {
        let text = "mov rax, [rdi + 8]; test rax, rax; jz 1f; cmp byte ptr [rax], 7; jne 1f; nop; 1: nop";
        let inputs =
            explored_inputs(&Target::resolve(text, &Job::default()).unwrap(), ElfAddress(0), None, &Job::default())
                .inputs;
        let blocks = inputs.iter().flat_map(|input| &input.memory);
        assert!(blocks.clone().map(|(start, _)| *start).eq((0..5).map(|line| CELLS.start + line * CACHE_LINE)));
        let memory: Vec<u8> = blocks.flat_map(|(_, bytes)| bytes.clone()).collect();
        let at = |address: u64| &memory[(address - CELLS.start) as usize..];
        let pointee = |input: &ExploredInput| {
            let pointer = u64::from_le_bytes(*at(input.registers[0].unwrap() as u64 + 8).first_chunk().unwrap());
            (pointer != 0).then(|| at(pointer)[0])
        };
        assert_eq!(inputs.iter().map(pointee).collect::<Vec<_>>(), [None, Some(0), Some(7)]);
    }
}
