//! DWARF, kept parsed between questions: the source line of an address, and the calls that were inlined there.

use std::borrow::Cow;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use gimli::{DwarfSections, EndianSlice, LittleEndian, SectionId};

use crate::{Elf, ElfAddress, FileKind, demangle};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceLine {
    pub file: String,
    pub line: Option<u32>,
}

/// One of the functions that an instruction belongs to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InlineFrame {
    /// Demangled.
    pub function: Option<String>,
    /// The instruction's line in the innermost frame, and the line of the call in the others.
    pub line: Option<SourceLine>,
}

struct Files {
    main: Elf,
    shared: Option<Elf>,
}

type Sections<'a> = (DwarfSections<Cow<'a, [u8]>>, Option<DwarfSections<Cow<'a, [u8]>>>);
type Context<'a> = addr2line::Context<EndianSlice<'a, LittleEndian>>;

// Sections borrow from the files unless they were compressed, and the context borrows from the sections.
self_cell::self_cell!(
    struct Loaded {
        owner: Files,
        #[covariant]
        dependent: Sections,
    }
);

self_cell::self_cell!(
    struct Parsed {
        owner: Loaded,
        #[not_covariant]
        dependent: Context,
    }
);

/// Each compilation unit is parsed when an address first falls in it.
pub struct DebugInfo(Mutex<Parsed>);

impl DebugInfo {
    /// `shared` is the file that [`Elf::shared_debug_link`] names. `None` if there is no usable DWARF.
    pub fn new(main: &Elf, shared: Option<Elf>) -> Option<Self> {
        // An object file's DWARF means nothing until it is relocated.
        if main.kind == FileKind::Object || !main.has_debug_info() {
            return None;
        }
        let main = Elf::parse(Arc::clone(&main.bytes)).ok()?;
        let loaded = Loaded::new(Files { main, shared }, |files| (load(&files.main), files.shared.as_ref().map(load)));
        let parsed = Parsed::try_new(loaded, |loaded| {
            let (main, shared) = loaded.borrow_dependent();
            Context::from_dwarf(main.borrow_with_sup(shared.as_ref(), |bytes| EndianSlice::new(bytes, LittleEndian)))
        });
        Some(Self(Mutex::new(parsed.ok()?)))
    }

    pub fn line(&self, address: ElfAddress) -> Option<SourceLine> {
        Some(self.line_and_extent(address)?.0)
    }

    /// The same, with the addresses around it that have that line.
    pub fn line_and_extent(&self, address: ElfAddress) -> Option<(SourceLine, Range<u64>)> {
        let parsed = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        parsed.with_dependent(|_, context| {
            let mut rows = context.find_location_range(address.0, address.0.checked_add(1)?).ok()?;
            let (start, size, location) = rows.find(|(start, size, _)| address.0.wrapping_sub(*start) < *size)?;
            Some((source_line(location)?, start..start.saturating_add(size)))
        })
    }

    /// Innermost first. The last is the function that was not inlined. Empty where DWARF does not cover the address.
    pub fn frames(&self, address: ElfAddress) -> Vec<InlineFrame> {
        let parsed = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        parsed.with_dependent(|_, context| {
            let Ok(mut frames) = context.find_frames(address.0).skip_all_loads() else { return Vec::new() };
            let convert = |frame: addr2line::Frame<_>| InlineFrame {
                function: frame.function.and_then(|name| Some(demangle(&name.raw_name().ok()?).into_owned())),
                line: frame.location.and_then(source_line),
            };
            std::iter::from_fn(|| frames.next().ok()?).map(convert).collect()
        })
    }
}

impl Elf {
    /// The source line of each address, where this file itself has the DWARF for it.
    pub fn source_lines(&self, addresses: impl Iterator<Item = ElfAddress>) -> Vec<Option<SourceLine>> {
        let debug_info = DebugInfo::new(self, None);
        addresses.map(|address| debug_info.as_ref()?.line(address)).collect()
    }
}

fn source_line(location: addr2line::Location) -> Option<SourceLine> {
    Some(SourceLine { file: location.file?.to_owned(), line: location.line })
}

fn load(elf: &Elf) -> DwarfSections<Cow<'_, [u8]>> {
    use SectionId::*;
    let section = |id: SectionId| {
        // These can be large and compressed, and say nothing of lines or calls.
        let is_unused = matches!(id, DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames | DebugTypes);
        Ok::<_, Infallible>(if is_unused { None } else { elf.section(id.name()) }.unwrap_or_default())
    };
    let Ok(sections) = DwarfSections::load(section);
    sections
}
