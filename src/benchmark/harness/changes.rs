//! Ranges of a process's memory: which are resident, and which have changed since some moment.
//!
//! A snapshot is a stopped fork. The two processes share every page until one of them writes to it, and the page map
//! shows which are no longer shared. So nothing is copied, and only those pages have to be compared.

use std::ops::Range;

use perfql_base::{Result, failure, refuse};
use perfql_binary::RuntimeAddress;
use perfql_inject::{PAGE, Process, Remote};
use perfql_linux::maps::Mapping;
use perfql_linux::page_map::{OF_A_FILE, PRESENT, PageMap, SWAPPED, UNSHARED};

use crate::codegen::restorer::SystemCall;
use crate::ranges::{Ranges, merged, within, without};

/// Changes are found in units of this many bytes, so that variables that share a cache line are told apart.
const UNIT: usize = 4;
/// Larger mappings are reservations, as sanitizers and collectors make.
const MAX_MAPPING: u64 = 64 << 30;
/// The page map is read for this many bytes of memory at a time, and memory is compared in pieces of the second size.
const PAGE_MAP_PIECE: u64 = 256 << 20;
const MEMORY_PIECE: u64 = 1 << 20;

fn page_entries(process: &Remote, pages: &Range<u64>) -> Result<Vec<u64>> {
    let entries = PageMap::of(process.task.0).and_then(|map| map.entries(pages));
    entries.map_err(|error| failure!("cannot read the program's page map: {error}"))
}

fn pieces(ranges: Ranges, size: u64) -> impl Iterator<Item = Range<u64>> {
    ranges.into_iter().flat_map(move |range| {
        range.clone().step_by(size as usize).map(move |start| start..range.end.min(start + size))
    })
}

/// The pages of `range` whose flag is true.
fn flagged(range: &Range<u64>, flags: impl Iterator<Item = bool>) -> Ranges {
    let pages = range.clone().step_by(PAGE as usize).zip(flags);
    merged(pages.filter(|(_, is_flagged)| *is_flagged).map(|(page, _)| page..page + PAGE).collect())
}

/// The resident pages of the program's own mappings that `wanted` picks. The stack and the harness are left out.
pub fn resident(process: &Process, wanted: impl Fn(&Mapping) -> bool) -> Result<Ranges> {
    let is_ordinary = |mapping: &Mapping| {
        let is_special =
            mapping.name.starts_with("[v") || mapping.name == "[stack]" || mapping.name.starts_with("anon_inode:");
        mapping.readable && !is_special && mapping.range.end - mapping.range.start <= MAX_MAPPING
    };
    let mappings = process.mappings()?.into_iter().filter(|mapping| is_ordinary(mapping) && wanted(mapping));
    let ranges =
        without(&mappings.map(|mapping| mapping.range).collect::<Vec<_>>(), std::slice::from_ref(&process.near));
    let mut pages = Vec::new();
    for piece in pieces(ranges, PAGE_MAP_PIECE) {
        pages.extend(flagged(&piece, page_entries(process, &piece)?.into_iter().map(|entry| entry & PRESENT != 0)));
    }
    Ok(merged(pages))
}

/// The parts of `scope` in which `process` differs from `snapshot`, which is a fork of it or its original. No later fork
/// of `process` may be alive, since that would share the pages that have changed.
pub fn changes(process: &Remote, snapshot: &Remote, scope: &[Range<u64>]) -> Result<Ranges> {
    let may_differ = |(now, before): (u64, u64)| {
        let is_own_copy =
            |entry: u64| entry & SWAPPED != 0 || entry & (PRESENT | UNSHARED | OF_A_FILE) == PRESENT | UNSHARED;
        let was_discarded = before & (PRESENT | OF_A_FILE) == PRESENT && now & PRESENT == 0;
        is_own_copy(now) || is_own_copy(before) || was_discarded
    };
    let mut candidates = Vec::new();
    for piece in pieces(crate::ranges::widened(scope, PAGE), PAGE_MAP_PIECE) {
        let entries = page_entries(process, &piece)?.into_iter().zip(page_entries(snapshot, &piece)?);
        candidates.extend(flagged(&piece, entries.map(may_differ)));
    }
    let mut changed: Ranges = Vec::new();
    for piece in pieces(merged(candidates), MEMORY_PIECE) {
        let [now, before] = [process, snapshot]
            .map(|side| side.read_some(RuntimeAddress(piece.start), (piece.end - piece.start) as usize));
        let pages =
            (piece.start..).step_by(PAGE as usize).zip(now.chunks(PAGE as usize).zip(before.chunks(PAGE as usize)));
        for (page, (now, before)) in pages.filter(|(_, (now, before))| now != before) {
            let units = (page..).step_by(UNIT).zip(now.as_chunks::<UNIT>().0.iter().zip(before.as_chunks::<UNIT>().0));
            for (address, _) in units.filter(|(_, (now, before))| now != before) {
                match changed.last_mut() {
                    Some(last) if last.end == address => last.end += UNIT as u64,
                    _ => changed.push(address..address + UNIT as u64),
                }
            }
        }
    }
    Ok(within(&changed, scope))
}

/// A process's mappings at one moment, without perfql's own.
pub struct AddressSpace {
    mappings: Vec<Mapping>,
    heap_end: u64,
}

fn protection(mapping: &Mapping) -> u64 {
    let bit = |is_set: bool, bit: i32| if is_set { bit as u64 } else { 0 };
    bit(mapping.readable, libc::PROT_READ)
        | bit(mapping.writable, libc::PROT_WRITE)
        | bit(mapping.executable, libc::PROT_EXEC)
}

impl AddressSpace {
    pub fn of(process: &Process) -> Result<Self> {
        let mut mappings = process.mappings()?;
        mappings.retain(|mapping| {
            !Remote::is_far_away(mapping.range.start) && !process.near.contains(&mapping.range.start)
        });
        Ok(Self { mappings, heap_end: process.require("find the heap", libc::SYS_brk, &[0])? })
    }

    fn ranges(&self, wanted: impl Fn(&Mapping) -> bool) -> Ranges {
        merged(self.mappings.iter().filter(|mapping| wanted(mapping)).map(|mapping| mapping.range.clone()).collect())
    }

    /// The memory that the program can write, with or without the first thread's stack.
    pub fn writable(&self, with_stack: bool) -> Ranges {
        self.ranges(|mapping| {
            let is_reservation = mapping.range.end - mapping.range.start > MAX_MAPPING;
            mapping.writable && !mapping.shared && !is_reservation && (with_stack || mapping.name != "[stack]")
        })
    }

    pub fn has_writable_shared_memory(&self) -> bool {
        self.mappings.iter().any(|mapping| mapping.writable && mapping.shared)
    }

    /// The system calls that make `later` the same as this again, but for the contents.
    pub fn undo(&self, later: &Self) -> Result<Vec<SystemCall>> {
        // The kernel sees to the heap's mapping, and the stack may stay as large as it has grown.
        let is_managed = |mapping: &Mapping| !matches!(&*mapping.name, "[heap]" | "[stack]");
        let mut calls = Vec::new();
        if later.heap_end != self.heap_end {
            calls.push((libc::SYS_brk, vec![self.heap_end]));
        }
        let now = later.ranges(|_| true);
        for added in without(&later.ranges(is_managed), &self.ranges(|_| true)) {
            calls.push((libc::SYS_munmap, vec![added.start, added.end - added.start]));
        }
        for mapping in self.mappings.iter().filter(|mapping| is_managed(mapping) && !later.mappings.contains(mapping)) {
            let range = std::slice::from_ref(&mapping.range);
            for removed in without(range, &now) {
                if mapping.inode != 0 {
                    refuse!("it unmaps {}, which cannot be undone", mapping.name);
                }
                let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED) as u64;
                calls.push((
                    libc::SYS_mmap,
                    vec![removed.start, removed.end - removed.start, protection(mapping), flags, u64::MAX, 0],
                ));
            }
            for altered in within(range, &later.ranges(|other| protection(other) != protection(mapping))) {
                calls.push((libc::SYS_mprotect, vec![altered.start, altered.end - altered.start, protection(mapping)]));
            }
        }
        Ok(calls)
    }
}
