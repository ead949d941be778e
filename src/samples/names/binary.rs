//! One ELF file, with its separate debug file, ready to name addresses.

use std::borrow::Cow;
use std::fs::Metadata;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use perfql_binary::{DebugInfo, Elf, ElfAddress, FileOffset, SourceLine, SymbolMap, demangle};
use perfql_perfdata::{CallFrames, FrameRule, Mapping, Section};

use super::places::Places;

/// Each part is read when it is first asked for, once, whichever thread asks.
pub struct Binary {
    elf: Arc<Elf>,
    path: PathBuf,
    pub file: Option<Metadata>,
    places: Places,
    separate: OnceLock<Option<Arc<Elf>>>,
    symbols: OnceLock<Arc<Elf>>,
    stubs: OnceLock<SymbolMap>,
    debug_info: OnceLock<Option<DebugInfo>>,
    call_frames: OnceLock<CallFrames>,
}

impl Binary {
    pub fn open(path: &Path, places: Places) -> Result<Self, String> {
        let (elf, file) = places.read_elf(path)?;
        Ok(Self { file: Some(file), ..Self::new(elf, path, places) })
    }

    pub fn new(elf: Elf, path: &Path, places: Places) -> Self {
        Self {
            elf: Arc::new(elf),
            path: path.to_owned(),
            file: None,
            places,
            separate: OnceLock::new(),
            symbols: OnceLock::new(),
            stubs: OnceLock::new(),
            debug_info: OnceLock::new(),
            call_frames: OnceLock::new(),
        }
    }

    pub fn build_id(&self) -> Option<&str> {
        self.elf.build_id.as_deref()
    }

    pub fn size(&self) -> u64 {
        self.elf.bytes().len() as u64
    }

    /// Whether it, or its debug file, names local functions too.
    pub fn has_full_symbols(&self) -> bool {
        self.symbols().has_full_symbols()
    }

    pub fn address_of(&self, mapping: &Mapping, ip: u64) -> Option<ElfAddress> {
        let distance = ip.wrapping_sub(mapping.start);
        self.elf.address_of(FileOffset(mapping.offset.wrapping_add(distance))).or_else(|| {
            // A debug file keeps the addresses of segments, but not their offsets.
            const PAGE: u64 = 4096;
            let mut code = self.elf.segments.iter().filter(|segment| segment.executable);
            let segment = code.find(|segment| {
                let pages = (segment.address.0 % PAGE).saturating_add(segment.size).div_ceil(PAGE);
                segment.file_size < segment.size && pages == (mapping.end - mapping.start) / PAGE
            })?;
            Some(ElfAddress((segment.address.0 / PAGE * PAGE).wrapping_add(distance)))
        })
    }

    fn separate(&self) -> Option<&Arc<Elf>> {
        let find = || {
            let candidates = self.places.debug_files(&self.path, &self.elf);
            let mut files = candidates.iter().filter_map(|path| Some(self.places.read_elf(path).ok()?.0));
            let is_richer =
                |file: &Elf| file.has_debug_info() || file.has_full_symbols() && !self.elf.has_full_symbols();
            files.find(|file| is_richer(file) && self.elf.is_described_by(file)).map(Arc::new)
        };
        self.separate.get_or_init(find).as_ref()
    }

    /// The binary if it has what is wanted, or else its debug file.
    fn file_with(&self, has: impl Fn(&Elf) -> bool) -> &Arc<Elf> {
        if has(&self.elf) { &self.elf } else { self.separate().filter(|file| has(file)).unwrap_or(&self.elf) }
    }

    fn symbols(&self) -> &Elf {
        self.symbols.get_or_init(|| self.file_with(Elf::has_full_symbols).clone())
    }

    pub fn name(&self, address: ElfAddress) -> Option<Cow<'_, str>> {
        match self.symbols().function_at(address) {
            Some(symbol) => Some(symbol.readable_name()),
            None => self.stubs.get_or_init(|| self.elf.stubs(self.symbols())).name_at(address.0).map(demangle),
        }
    }

    /// Addresses around this one that certainly have its name.
    pub fn extent_of_name(&self, address: ElfAddress) -> Option<Range<u64>> {
        let symbols = self.symbols().symbols();
        let (before, after) = symbols.split_at(symbols.partition_point(|symbol| symbol.address <= address));
        let aliases = before.chunk_by(|a, b| a.address == b.address).next_back()?;
        let size =
            aliases.iter().filter(|symbol| symbol.is_code() && symbol.size > 0).map(|symbol| symbol.size).min()?;
        let (start, next) = (aliases[0].address.0, after.first().map_or(u64::MAX, |next| next.address.0));
        Some(start..start.saturating_add(size).min(next)).filter(|extent| extent.contains(&address.0))
    }

    /// Whether an unnamed address is in the code of a stripped glibc that calls `main` or a thread's function.
    /// Each lies just before an exported function.
    pub fn starts_threads_at(&self, address: ElfAddress) -> bool {
        let symbols = self.symbols().symbols();
        let later = &symbols[symbols.partition_point(|symbol| symbol.address <= address)..];
        let next = later.chunk_by(|a, b| a.address == b.address).next().unwrap_or_default();
        next.iter().any(|symbol| matches!(&*symbol.name, "__libc_start_main" | "pthread_create"))
    }

    pub fn debug_info(&self) -> Option<&DebugInfo> {
        let load = || {
            let main = self.file_with(Elf::has_debug_info);
            let shared = main.shared_debug_link().and_then(|(link, build_id)| {
                let candidates = self.places.shared_debug_files(&self.path, &link, &build_id);
                let mut files = candidates.iter().filter_map(|path| Some(self.places.read_elf(path).ok()?.0));
                files.find(|file| file.build_id.as_ref() == Some(&build_id))
            });
            DebugInfo::new(main, shared)
        };
        self.debug_info.get_or_init(load).as_ref()
    }

    pub fn frame_rule(&self, address: ElfAddress) -> Option<FrameRule> {
        let section = |elf: &Elf, name| Section {
            address: elf.section_address(name).unwrap_or_default().0,
            bytes: elf.section(name).unwrap_or_default().into_owned(),
        };
        let load = || {
            let debug_file = self.file_with(|elf| elf.section_address(".debug_frame").is_some());
            CallFrames::new(section(&self.elf, ".eh_frame"), section(debug_file, ".debug_frame"))
        };
        self.call_frames.get_or_init(load).rule(address.0)
    }
}

/// For a program of this machine: from its own debug information, or else from a separate file of it.
pub fn source_lines(
    path: &Path,
    addresses: impl Iterator<Item = ElfAddress>,
) -> perfql_base::Result<Vec<Option<SourceLine>>> {
    let binary = Binary::open(path, Places::default()).ok();
    let debug_info = binary.as_ref().and_then(Binary::debug_info);
    let lines = addresses.map(|address| debug_info?.line(address)).collect();
    perfql_linux::contents::check_mapped_files().map(|()| lines).map_err(|error| perfql_base::failure!("{error}"))
}
