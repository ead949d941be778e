//! The source lines of addresses, read from as few compilation units as possible.
//!
//! `addr2line` starts by parsing the head of every unit, which takes 60 ms for glibc. Where `.debug_aranges` says which
//! unit has an address, it is given that unit alone.

use std::ops::Range;
use std::sync::Arc;

use addr2line::Context;
use gimli::{DebugInfoOffset, Dwarf, LittleEndian, Section};
use rustc_hash::FxHashMap;

use crate::SourceLine;
use crate::debug_info::Slice;

/// A search of a line table costs as much as reading its rows for this much code.
const BLOCK_BYTES: u64 = 256;

/// Some addresses, and their line.
type Row = (Range<u64>, Option<SourceLine>);

struct UnitRange {
    addresses: Range<u64>,
    unit: DebugInfoOffset,
    /// The highest end among the ranges before it.
    earlier_end: u64,
}

pub(crate) struct LineTables<'a> {
    dwarf: Arc<Dwarf<Slice<'a>>>,
    /// In order of address.
    ranges: Vec<UnitRange>,
    units: FxHashMap<DebugInfoOffset, Option<Context<Slice<'a>>>>,
    /// By the start of each block that was asked about, and its unit if that is known.
    blocks: FxHashMap<(u64, Option<DebugInfoOffset>), Vec<Row>>,
}

impl<'a> LineTables<'a> {
    pub fn new(dwarf: Arc<Dwarf<Slice<'a>>>) -> Self {
        // Each unit by itself would parse all of a shared file again.
        let ranges = if dwarf.sup().is_none() { unit_ranges(&dwarf).unwrap_or_default() } else { Vec::new() };
        Self { dwarf, ranges, units: FxHashMap::default(), blocks: FxHashMap::default() }
    }

    /// The line of an address, with the addresses around it that have that line. `whole` gives all the units.
    pub fn find<'c>(
        &mut self,
        address: u64,
        whole: impl FnOnce() -> Option<&'c Context<Slice<'a>>>,
    ) -> Option<(SourceLine, Range<u64>)>
    where
        'a: 'c,
    {
        let (block, unit) = (address / BLOCK_BYTES * BLOCK_BYTES, self.only_unit_at(address));
        let rows = self.blocks.entry((block, unit)).or_insert_with(|| {
            let own = unit.and_then(|unit| self.units.entry(unit).or_insert_with(|| alone(&self.dwarf, unit)).as_ref());
            let context = if own.is_some() { own } else { whole() };
            context.map(|context| rows_from(context, block)).unwrap_or_default()
        });
        let (addresses, line) = rows.iter().find(|(addresses, _)| addresses.contains(&address))?;
        Some((line.clone()?, addresses.clone()))
    }

    fn only_unit_at(&self, address: u64) -> Option<DebugInfoOffset> {
        let range = self.ranges[..self.ranges.partition_point(|range| range.addresses.start <= address)].last()?;
        (range.earlier_end..range.addresses.end).contains(&address).then_some(range.unit)
    }
}

fn unit_ranges(dwarf: &Dwarf<Slice>) -> gimli::Result<Vec<UnitRange>> {
    let (mut ranges, mut headers) = (Vec::new(), dwarf.debug_aranges.headers());
    while let Some(header) = headers.next()? {
        let mut entries = header.entries();
        while let Some(gimli::Range { begin, end }) = entries.next()?.map(|entry| entry.range()) {
            ranges.push(UnitRange { addresses: begin..end, unit: header.debug_info_offset(), earlier_end: 0 });
        }
    }
    ranges.sort_unstable_by_key(|range| range.addresses.start);
    let mut end = 0;
    for range in &mut ranges {
        range.earlier_end = end;
        end = end.max(range.addresses.end);
    }
    Ok(ranges)
}

/// A context for one unit. Its references to other units lead nowhere, but lines need none.
fn alone<'a>(dwarf: &Dwarf<Slice<'a>>, unit: DebugInfoOffset) -> Option<Context<Slice<'a>>> {
    let length = dwarf.debug_info.header_from_offset(unit).ok()?.length_including_self();
    let bytes = dwarf.debug_info.reader().slice().get(unit.0..)?.get(..length)?;
    Context::from_dwarf(Dwarf {
        debug_info: gimli::DebugInfo::new(bytes, LittleEndian),
        debug_abbrev: dwarf.debug_abbrev,
        debug_addr: dwarf.debug_addr,
        debug_line: dwarf.debug_line,
        debug_line_str: dwarf.debug_line_str,
        debug_str: dwarf.debug_str,
        debug_str_offsets: dwarf.debug_str_offsets,
        ranges: dwarf.ranges,
        ..Dwarf::default()
    })
    .ok()
}

fn rows_from(context: &Context<Slice>, block: u64) -> Vec<Row> {
    let (mut rows, mut last_file) = (Vec::new(), None::<Arc<str>>);
    let found = context.find_location_range(block, block.saturating_add(BLOCK_BYTES));
    for (start, size, location) in found.into_iter().flatten() {
        let line = location.file.map(|file| {
            last_file.take_if(|last| **last != *file);
            SourceLine { file: Arc::clone(last_file.get_or_insert_with(|| file.into())), line: location.line }
        });
        rows.push((start..start.saturating_add(size), line));
    }
    rows
}
