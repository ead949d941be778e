//! Ranges of a process's memory: which are resident, and which a call changes.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use perfql_linux::maps::Mapping;

use crate::x86::process::{PAGE, Process};
use crate::{Result, fail, failure};

pub const LINE: u64 = 64;
const MAX_SNAPSHOT: u64 = 1 << 30;
/// Larger mappings are reservations, as sanitizers and collectors make.
const MAX_MAPPING: u64 = 64 << 30;

/// Sorted, with those that touch or overlap joined.
pub fn merged(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let joins = next.start <= kept.end;
        kept.end = if joins { kept.end.max(next.end) } else { kept.end };
        joins
    });
    ranges
}

/// What the two have in common.
pub fn overlaps(some: &[Range<u64>], others: &[Range<u64>]) -> Vec<Range<u64>> {
    let pairs =
        some.iter().flat_map(|one| others.iter().map(|other| one.start.max(other.start)..one.end.min(other.end)));
    pairs.filter(|range| !range.is_empty()).collect()
}

/// The resident pages of the program's own mappings that `wanted` picks. The stack and the harness are left out.
pub fn resident(process: &Process, wanted: impl Fn(&Mapping) -> bool) -> Result<Vec<Range<u64>>> {
    let unreadable = |error| failure!("cannot read the program's page map: {error}");
    let page_map = File::open(format!("/proc/{}/pagemap", process.tracee.pid())).map_err(unreadable)?;
    let is_own = |mapping: &Mapping| {
        let is_special =
            mapping.name.starts_with("[v") || mapping.name == "[stack]" || mapping.name.starts_with("anon_inode:");
        mapping.readable && !is_special && mapping.range.end - mapping.range.start <= MAX_MAPPING
    };
    let mut pages = Vec::new();
    for Mapping { range, .. } in process.mappings()?.into_iter().filter(|mapping| is_own(mapping) && wanted(mapping)) {
        let mut entries = vec![0; ((range.end - range.start) / PAGE * 8) as usize];
        page_map.read_exact_at(&mut entries, range.start / PAGE * 8).map_err(unreadable)?;
        let present = range.step_by(PAGE as usize).zip(entries.chunks(8)).filter(|(_, entry)| entry[7] >> 7 == 1);
        pages.extend(present.map(|(page, _)| page..page + PAGE).filter(|page| !process.near.contains(&page.start)));
    }
    Ok(merged(pages))
}

/// The contents of some memory at one moment.
pub struct Snapshot(Vec<(u64, Vec<u8>)>);

impl Snapshot {
    pub fn of(process: &Process, ranges: &[Range<u64>]) -> Result<Self> {
        if ranges.iter().map(|range| range.end - range.start).sum::<u64>() > MAX_SNAPSHOT {
            fail!(
                "restore cannot keep a copy of more than {} MB; put the memory back in `setup` instead",
                MAX_SNAPSHOT >> 20
            );
        }
        let part = |range: &Range<u64>| {
            (range.start, process.tracee.read_some(range.start, (range.end - range.start) as usize))
        };
        Ok(Self(ranges.iter().map(part).collect()))
    }

    /// All that the program can write, but for its stack and the harness.
    pub fn of_writable(process: &Process) -> Result<Self> {
        let mut ranges = Vec::new();
        for mapping in process.mappings()?.into_iter().filter(|m| m.writable && !m.shared && m.name != "[stack]") {
            // The kernel may have joined the harness's variables to a neighbour.
            let (start, end) = (mapping.range.start, mapping.range.end);
            ranges.extend([start..end.min(process.near.start), start.max(process.near.end)..end]);
        }
        ranges.retain(|range| !range.is_empty());
        Self::of(process, &ranges)
    }

    /// The lines that differ now.
    pub fn changes(&self, process: &Process) -> Vec<Range<u64>> {
        let mut changed = Vec::new();
        for (start, before) in &self.0 {
            let now = process.tracee.read_some(*start, before.len());
            let lines =
                (*start..).step_by(LINE as usize).zip(before.chunks(LINE as usize).zip(now.chunks(LINE as usize)));
            changed.extend(
                lines.filter(|(_, (before, now))| before != now).map(|(at, (before, _))| at..at + before.len() as u64),
            );
        }
        merged(changed)
    }

    /// Its contents within `ranges`, in pieces.
    pub fn pieces(&self, ranges: &[Range<u64>]) -> Vec<(u64, &[u8])> {
        let mut pieces = Vec::new();
        for (start, bytes) in &self.0 {
            let piece =
                |range: Range<u64>| (range.start, &bytes[(range.start - start) as usize..(range.end - start) as usize]);
            pieces.extend(
                overlaps(ranges, std::slice::from_ref(&(*start..start + bytes.len() as u64))).into_iter().map(piece),
            );
        }
        pieces
    }
}
