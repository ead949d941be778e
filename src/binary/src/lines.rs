//! Source lines, from DWARF.

use std::borrow::Cow;
use std::convert::Infallible;

use gimli::{EndianSlice, LittleEndian};

use crate::{Elf, ElfAddress, FileKind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceLine {
    pub file: String,
    pub line: Option<u32>,
}

impl Elf {
    /// The source line of each address, where the file has debug information for it.
    pub fn source_lines(&self, addresses: &[ElfAddress]) -> Vec<Option<SourceLine>> {
        self.try_source_lines(addresses).unwrap_or_else(|| vec![None; addresses.len()])
    }

    fn try_source_lines(&self, addresses: &[ElfAddress]) -> Option<Vec<Option<SourceLine>>> {
        // An object file's DWARF means nothing until it is relocated.
        if self.kind == FileKind::Object {
            return None;
        }
        let load = |id: gimli::SectionId| Ok::<_, Infallible>(self.section(id.name()).unwrap_or(Cow::Borrowed(&[])));
        let Ok(sections) = gimli::DwarfSections::load(load);
        let context = addr2line::Context::from_dwarf(sections.borrow(|s| EndianSlice::new(s, LittleEndian))).ok()?;
        let line_of = |address: &ElfAddress| {
            let location = context.find_location(address.0).ok()??;
            Some(SourceLine { file: location.file?.to_owned(), line: location.line })
        };
        Some(addresses.iter().map(line_of).collect())
    }
}
