//! Ranges of a process's memory: which are resident, and which a call changes.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use perfql_base::{Result, fail, failure};
use perfql_inject::process::{PAGE, Process};
use perfql_linux::maps::Mapping;

pub const LINE: u64 = 64;
const MAX_SNAPSHOT: u64 = 1 << 30;
/// Larger mappings are reservations, as sanitizers and collectors make.
const MAX_MAPPING: u64 = 64 << 30;

static ZEROS: [u8; PAGE as usize] = [0; PAGE as usize];
/// In the last byte of an entry of /proc/PID/pagemap.
const PRESENT: u8 = 0x80;
const SWAPPED: u8 = 0x40;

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
    let is_own = |mapping: &Mapping| {
        let is_special =
            mapping.name.starts_with("[v") || mapping.name == "[stack]" || mapping.name.starts_with("anon_inode:");
        mapping.readable && !is_special && mapping.range.end - mapping.range.start <= MAX_MAPPING
    };
    let mut pages = Vec::new();
    for Mapping { range, .. } in process.mappings()?.into_iter().filter(|mapping| is_own(mapping) && wanted(mapping)) {
        pages.extend(
            pages_with(process, &range, PRESENT)?.into_iter().filter(|page| !process.near.contains(&page.start)),
        );
    }
    Ok(merged(pages))
}

/// The pages of a mapping whose entries in the page map have one of these flags.
fn pages_with(process: &Process, range: &Range<u64>, flags: u8) -> Result<Vec<Range<u64>>> {
    let unreadable = |error| failure!("cannot read the program's page map: {error}");
    let page_map = File::open(format!("/proc/{}/pagemap", process.tracee.pid())).map_err(unreadable)?;
    let mut entries = vec![0; ((range.end - range.start) / PAGE * 8) as usize];
    page_map.read_exact_at(&mut entries, range.start / PAGE * 8).map_err(unreadable)?;
    let flagged =
        range.clone().step_by(PAGE as usize).zip(entries.chunks(8)).filter(|(_, entry)| entry[7] & flags != 0);
    Ok(flagged.map(|(page, _)| page..page + PAGE).collect())
}

/// The contents of some memory at one moment.
pub struct Snapshot {
    parts: Vec<(u64, Vec<u8>)>,
    /// Anonymous pages that had never been touched, and so were zero. Reading them would make them resident.
    untouched: Vec<Range<u64>>,
}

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
        Ok(Self { parts: ranges.iter().map(part).collect(), untouched: Vec::new() })
    }

    /// All that the program can write, but for its stack and the harness.
    pub fn of_writable(process: &Process) -> Result<Self> {
        let (mut ranges, mut untouched) = (Vec::new(), Vec::new());
        for mapping in process.mappings()?.into_iter().filter(|m| m.writable && !m.shared && m.name != "[stack]") {
            // The kernel may have joined the harness's variables to a neighbour.
            let (start, end) = (mapping.range.start, mapping.range.end);
            let own = [start..end.min(process.near.start), start.max(process.near.end)..end];
            for range in own.into_iter().filter(|range| !range.is_empty()) {
                if !mapping.name.is_empty() || range.end - range.start > MAX_MAPPING {
                    ranges.push(range);
                    continue;
                }
                let touched = merged(pages_with(process, &range, PRESENT | SWAPPED)?);
                let starts = [range.start].into_iter().chain(touched.iter().map(|part| part.end));
                let gaps = starts.zip(touched.iter().map(|part| part.start).chain([range.end]));
                untouched.extend(gaps.map(|(start, end)| start..end).filter(|gap| !gap.is_empty()));
                ranges.extend(touched);
            }
        }
        Ok(Self { untouched, ..Self::of(process, &ranges)? })
    }

    /// The lines that differ now.
    pub fn changes(&self, process: &Process) -> Vec<Range<u64>> {
        let touched_since =
            self.untouched.iter().flat_map(|range| pages_with(process, range, PRESENT | SWAPPED).unwrap_or_default());
        let parts = self.parts.iter().map(|(start, bytes)| (*start, &bytes[..]));
        let mut changed = Vec::new();
        for (start, before) in parts.chain(touched_since.map(|page| (page.start, &ZEROS[..]))) {
            let now = process.tracee.read_some(start, before.len());
            if now == before {
                continue;
            }
            let lines =
                (start..).step_by(LINE as usize).zip(before.chunks(LINE as usize).zip(now.chunks(LINE as usize)));
            changed.extend(
                lines.filter(|(_, (before, now))| before != now).map(|(at, (before, _))| at..at + before.len() as u64),
            );
        }
        merged(changed)
    }

    /// Its contents within `ranges`, in pieces.
    pub fn pieces(&self, ranges: &[Range<u64>]) -> Vec<(u64, &[u8])> {
        let mut pieces = Vec::new();
        for (start, bytes) in &self.parts {
            let piece =
                |range: Range<u64>| (range.start, &bytes[(range.start - start) as usize..(range.end - start) as usize]);
            pieces.extend(
                overlaps(ranges, std::slice::from_ref(&(*start..start + bytes.len() as u64))).into_iter().map(piece),
            );
        }
        for range in overlaps(ranges, &self.untouched) {
            let starts = range.clone().step_by(PAGE as usize);
            pieces.extend(starts.map(|start| (start, &ZEROS[..(range.end - start).min(PAGE) as usize])));
        }
        pieces
    }
}
