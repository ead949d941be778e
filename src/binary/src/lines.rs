//! Source lines, from DWARF.

use crate::{DebugInfo, Elf, ElfAddress};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceLine {
    pub file: String,
    pub line: Option<u32>,
}

impl Elf {
    /// The source line of each address, where the file has debug information for it.
    pub fn source_lines(&self, addresses: &[ElfAddress]) -> Vec<Option<SourceLine>> {
        let debug_info = DebugInfo::new(self, None);
        addresses.iter().map(|&address| debug_info.as_ref()?.line(address)).collect()
    }
}
