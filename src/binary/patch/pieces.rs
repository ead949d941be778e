//! Cuts a binary's code into functions and the gaps between them.

use std::ops::Range;

use crate::{ElfAddress, Image, SymbolKind};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Unread,
    /// It is read, to find its ways into other pieces, but stays as it is.
    Context,
    Patchable,
}

pub struct Piece {
    pub range: Range<u64>,
    /// A function or a part of one, and not a gap.
    pub is_function: bool,
    pub role: Role,
}

/// All the code but the PLT, in order of address. Every piece is patchable.
pub fn pieces(image: &Image) -> Vec<Piece> {
    let symbols = image.elf().map(|elf| elf.symbols()).unwrap_or_default().iter().filter(|symbol| symbol.is_code());
    let functions = symbols.filter(|symbol| symbol.kind != SymbolKind::CodeLabel || symbol.size > 0);
    let mut extents: Vec<Range<u64>> = functions.map(|s| s.address.0..s.address.0.saturating_add(s.size)).collect();
    extents.extend(image.frames().ranges());
    // Both halves are in order already, which the stable sort makes use of.
    extents.sort_by_key(|extent| extent.start);
    let mut sections: Vec<Range<u64>> =
        image.code_ranges().filter(|range| !image.is_plt(ElfAddress(range.start))).collect();
    sections.sort_unstable_by_key(|section| section.start);

    let mut pieces = Vec::new();
    let mut add = |range: Range<u64>, is_function: bool| {
        if !range.is_empty() {
            pieces.push(Piece { range, is_function, role: Role::Patchable });
        }
    };
    for section in sections {
        let first = extents.partition_point(|extent| extent.start < section.start);
        let inside = &extents[first..extents.partition_point(|extent| extent.start < section.end).max(first)];
        let (mut at, mut known_until) = (section.start, section.start);
        let mut groups = inside.chunk_by(|a, b| a.start == b.start).peekable();
        while let Some(group) = groups.next() {
            let (start, next) = (group[0].start, groups.peek().map_or(section.end, |group| group[0].start));
            add(at..start, false);
            let stated = group.iter().map(|extent| extent.end).max().unwrap_or(start);
            known_until = known_until.max(if stated == start { next } else { stated });
            at = known_until.min(next);
            add(start..at, true);
        }
        add(at..section.end, false);
    }
    pieces
}

/// The position of the piece that holds an address.
pub fn piece_at(pieces: &[Piece], address: u64) -> Option<usize> {
    let position = pieces.partition_point(|piece| piece.range.end <= address);
    pieces.get(position)?.range.contains(&address).then_some(position)
}
