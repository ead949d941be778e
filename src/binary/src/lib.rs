//! Internal to perfql: ELF, DWARF, labels and disassembly, read from bytes.

mod address;
mod archive;
mod demangle;
mod elf;
mod labels;
mod lines;
mod lookup;
mod symbols;

pub use address::{ElfAddress, FileOffset, LoadBias, RuntimeAddress};
pub use archive::archive_members;
pub use demangle::{demangle, demangle_without_parameters};
pub use elf::{Bytes, Elf, ElfError, FileKind, Machine, Segment};
pub use labels::{Label, LabelledRegion, labelled_regions};
pub use lines::SourceLine;
pub use lookup::{LookupError, Region, nearest_names};
pub use symbols::{Symbol, SymbolKind};
