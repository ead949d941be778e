//! What a binary says of its debug information, which may be in other files.

use std::io::Read;
use std::sync::Arc;

use object::elf::{ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID};
use object::read::elf::NoteIterator;
use object::{NativeEndian, Object, ObjectSection};

use crate::elf::{FREE_EXPANSION_BYTES, MAX_EXPANSION};
use crate::{Elf, ElfAddress};

impl Elf {
    pub fn has_debug_info(&self) -> bool {
        self.section_address(".debug_info").is_some()
    }

    /// Whether it names its local functions too. A stripped file names only those that it exports.
    pub fn has_full_symbols(&self) -> bool {
        self.section_address(".symtab").is_some()
    }

    pub fn is_go(&self) -> bool {
        self.section_address(".go.buildinfo").is_some() || self.section_address(".gopclntab").is_some()
    }

    pub fn section_address(&self, name: &str) -> Option<ElfAddress> {
        Some(ElfAddress(self.object()?.section_by_name(name)?.address()))
    }

    /// MiniDebugInfo: a compressed ELF file inside this one, with the function symbols that stripping took out.
    pub fn mini_debug_info(&self) -> Option<Elf> {
        let compressed = self.section(".gnu_debugdata")?;
        let limit = FREE_EXPANSION_BYTES + MAX_EXPANSION * compressed.len() as u64;
        let mut bytes = Vec::new();
        lzma_rust2::XzReader::new(&*compressed, false).take(limit).read_to_end(&mut bytes).ok()?;
        Elf::parse(Arc::new(bytes)).ok()
    }

    /// The base name of the separate debug file.
    pub fn debug_link(&self) -> Option<String> {
        Some(String::from_utf8_lossy(self.object()?.gnu_debuglink().ok()??.0).into_owned())
    }

    /// Whether `other` was split from this very build.
    pub fn is_described_by(&self, other: &Elf) -> bool {
        match (&self.build_id, &other.build_id) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => {
                let link = self.object().and_then(|file| file.gnu_debuglink().ok()?);
                link.is_some_and(|(_, checksum)| checksum == crc32fast::hash(other.bytes()))
            }
        }
    }

    /// The path and build id of the DWARF that `dwz` moved out, to share it among several binaries.
    pub fn shared_debug_link(&self) -> Option<(String, String)> {
        let (path, build_id) = self.object()?.gnu_debugaltlink().ok()??;
        Some((String::from_utf8_lossy(path).into_owned(), build_id_text(build_id)))
    }
}

/// The build id among bare ELF notes of this machine, as the kernel shows its own.
pub fn build_id_in_notes(notes: &[u8]) -> Option<&[u8]> {
    const ALIGNMENT: u64 = 4;
    let mut notes = NoteIterator::<FileHeader64<NativeEndian>>::new(NativeEndian, ALIGNMENT, notes).ok()?;
    while let Some(note) = notes.next().ok()? {
        if note.name() == ELF_NOTE_GNU && note.n_type(NativeEndian) == NT_GNU_BUILD_ID {
            return Some(note.desc());
        }
    }
    None
}

pub fn build_id_text(build_id: &[u8]) -> String {
    build_id.iter().map(|byte| format!("{byte:02x}")).collect()
}
