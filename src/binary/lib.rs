//! Internal to perfql: ELF, DWARF, labels and disassembly, read from bytes.

mod address;
mod archive;
mod cost;
mod debug_info;
mod debug_link;
mod demangle;
mod elf;
mod frames;
mod image;
mod labels;
mod listing;
mod lookup;
pub mod patch;
mod signature;
mod stubs;
mod symbol_map;
mod symbols;
mod syntax;

pub use address::{ElfAddress, FileOffset, LoadBias, RuntimeAddress};
pub use archive::archive_members;
pub use cost::{Cost, CostModel, cpu_name};
pub use debug_info::{DebugInfo, InlineFrame, SourceLine};
pub use debug_link::build_id_text;
pub use demangle::{demangle, demangle_without_parameters};
pub use elf::{Bytes, Elf, ElfError, FileKind, Machine, Segment};
pub use frames::{Frames, Handler};
pub use image::{Image, Relocation, ThreadLocals, never_returns};
pub use labels::{Label, LabelledRegion, labelled_regions};
pub use listing::{Disassembler, Listing, cold_parent, falls_through, jump_target};
pub use lookup::{LookupError, Region, nearest_names};
pub use signature::Signature;
pub use symbol_map::{SymbolMap, kallsyms_address};
pub use symbols::{Symbol, SymbolKind};
pub use syntax::Syntax;
