//! An ELF file: its header, segments and sections.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, OnceLock};

use object::read::elf::{ElfFile, FileHeader, ProgramHeader};
use object::{Object, ObjectSection, ObjectSegment};

use crate::{ElfAddress, FileOffset, Label, Symbol};

/// The contents of a file, read or mapped.
pub type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum ElfError {
    #[error("it is not an ELF file")]
    NotElf,
    #[error("it is a script, not an ELF file")]
    Script,
    #[error("it is a damaged ELF file ({0})")]
    Damaged(#[from] object::Error),
    #[error(
        "its compressed sections would take {0} MiB, which is over the limit for its size, so it is taken as damaged"
    )]
    Inflated(u64),
}

/// Sections may decompress to this much, and `MAX_EXPANSION` times the file's size on top. DWARF shrinks 3 to 10 times.
pub(crate) const FREE_EXPANSION_BYTES: u64 = 64 << 20;
pub(crate) const MAX_EXPANSION: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// PIE or not, static or not.
    Executable,
    SharedLibrary,
    Object,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    X86_64,
    Aarch64,
    Other,
}

/// A part of the file that the loader maps.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub address: ElfAddress,
    pub size: u64,
    pub offset: FileOffset,
    pub file_size: u64,
    pub writable: bool,
    pub executable: bool,
}

impl Segment {
    pub fn contains(&self, address: ElfAddress) -> bool {
        address.0.wrapping_sub(self.address.0) < self.size
    }
}

/// A parsed ELF file. Symbols and labels are read when first asked for.
pub struct Elf {
    pub(crate) bytes: Bytes,
    pub kind: FileKind,
    pub machine: Machine,
    pub entry: ElfAddress,
    pub segments: Vec<Segment>,
    /// The dynamic loader that it asks for.
    pub interpreter: Option<String>,
    /// In lower-case hex.
    pub build_id: Option<String>,
    pub(crate) symbols: OnceLock<Vec<Symbol>>,
    pub(crate) labels: OnceLock<Vec<Label>>,
}

impl Elf {
    pub fn parse(bytes: Bytes) -> Result<Self, ElfError> {
        let data = (*bytes).as_ref();
        if !data.starts_with(b"\x7fELF") {
            return Err(if data.starts_with(b"#!") { ElfError::Script } else { ElfError::NotElf });
        }
        let file = object::File::parse(data)?;
        let linking = match &file {
            object::File::Elf32(elf) => Linking::of(elf),
            object::File::Elf64(elf) => Linking::of(elf),
            _ => return Err(ElfError::NotElf),
        };
        let ranges = file.sections().filter_map(|section| section.compressed_file_range().ok());
        let compressed = ranges.filter(|range| range.format != object::CompressionFormat::None);
        let inflated = compressed.map(|range| range.uncompressed_size).fold(0, u64::saturating_add);
        if inflated > FREE_EXPANSION_BYTES + MAX_EXPANSION * data.len() as u64 {
            return Err(ElfError::Inflated(inflated >> 20));
        }
        let kind = match file.kind() {
            object::ObjectKind::Executable => FileKind::Executable,
            object::ObjectKind::Dynamic if linking.is_program() => FileKind::Executable,
            object::ObjectKind::Dynamic => FileKind::SharedLibrary,
            object::ObjectKind::Relocatable => FileKind::Object,
            _ => FileKind::Other,
        };
        let machine = match file.architecture() {
            object::Architecture::X86_64 => Machine::X86_64,
            object::Architecture::Aarch64 => Machine::Aarch64,
            _ => Machine::Other,
        };
        let segments = file.segments().map(|segment| Segment {
            address: ElfAddress(segment.address()),
            size: segment.size(),
            offset: FileOffset(segment.file_range().0),
            file_size: segment.file_range().1,
            writable: segment.permissions().writable(),
            executable: segment.permissions().executable(),
        });
        Ok(Self {
            kind,
            machine,
            entry: ElfAddress(file.entry()),
            segments: segments.collect(),
            interpreter: linking.interpreter,
            build_id: file.build_id().ok().flatten().map(crate::build_id_text),
            symbols: OnceLock::new(),
            labels: OnceLock::new(),
            bytes: Arc::clone(&bytes),
        })
    }

    pub fn bytes(&self) -> &[u8] {
        (*self.bytes).as_ref()
    }

    /// The `object` crate's view of the file. It is `None` only if a mapped file has changed since `parse`.
    pub(crate) fn object(&self) -> Option<object::File<'_>> {
        object::File::parse(self.bytes()).ok()
    }

    /// The contents of a section, decompressed.
    pub fn section(&self, name: &str) -> Option<Cow<'_, [u8]>> {
        self.object()?.section_by_name(name)?.uncompressed_data().ok()
    }

    /// Whether an object file's section refers to something that only a linker can supply.
    pub fn section_needs_linking(&self, name: &str) -> bool {
        self.object().is_some_and(|file| file.section_by_name(name).is_some_and(|s| s.relocations().next().is_some()))
    }

    pub fn segment_at(&self, address: ElfAddress) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.contains(address))
    }

    /// The file's bytes from `address` to the end of its segment.
    pub fn bytes_at(&self, address: ElfAddress) -> Option<&[u8]> {
        let segment = self.segment_at(address)?;
        let start = segment.offset.0.checked_add(address.0.wrapping_sub(segment.address.0))?;
        let end = segment.offset.0.checked_add(segment.file_size)?;
        self.bytes().get(usize::try_from(start).ok()?..usize::try_from(end).ok()?)
    }

    pub fn offset_of(&self, address: ElfAddress) -> Option<FileOffset> {
        let segment = self.segment_at(address)?;
        Some(FileOffset(segment.offset.0.wrapping_add(address.0.wrapping_sub(segment.address.0))))
    }

    pub fn address_of(&self, offset: FileOffset) -> Option<ElfAddress> {
        self.segments.iter().find_map(|segment| {
            let distance = offset.0.checked_sub(segment.offset.0).filter(|distance| *distance < segment.file_size)?;
            Some(ElfAddress(segment.address.0.wrapping_add(distance)))
        })
    }
}

impl fmt::Debug for Elf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Elf").field("kind", &self.kind).field("build_id", &self.build_id).finish_non_exhaustive()
    }
}

/// What tells a position-independent program from a library.
struct Linking {
    interpreter: Option<String>,
    marked_pie: bool,
    has_soname: bool,
}

impl Linking {
    fn of<Header: FileHeader>(elf: &ElfFile<'_, Header>) -> Self {
        let headers = elf.elf_program_headers().iter();
        let interpreter = headers.filter_map(|header| header.interpreter(elf.endian(), elf.data()).ok()?).next();
        let entries: Vec<_> = elf.elf_dynamic_table().map(|table| table.iter().collect()).unwrap_or_default();
        Self {
            interpreter: interpreter.map(|path| String::from_utf8_lossy(path).into_owned()),
            marked_pie: entries
                .iter()
                .any(|e| e.tag == object::elf::DT_FLAGS_1 && e.val & object::elf::DF_1_PIE.0 != 0),
            has_soname: entries.iter().any(|entry| entry.tag == object::elf::DT_SONAME),
        }
    }

    /// Old linkers do not mark a PIE, and libc has an interpreter although it is a library.
    fn is_program(&self) -> bool {
        self.marked_pie || self.interpreter.is_some() && !self.has_soname
    }
}
