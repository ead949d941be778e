//! One ELF file, with its separate debug file, ready to name addresses.

use std::fs::Metadata;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use perfql_binary::{
    DebugInfo, Elf, ElfAddress, FileOffset, GoTable, InlineFrame, Machine, SourceLine, SplitFiles, Symbol, SymbolMap,
    build_id_text, function_among,
};
use perfql_perfdata::{Architecture, CacheKey, CallFrames, FrameRule, Mapping, Section};

use super::debuginfod::Artifact;
use super::places::Places;

/// Each part is read when it is first asked for, once, whichever thread asks.
pub struct Binary {
    pub elf: Arc<Elf>,
    /// Beside which its debug files may be.
    path: PathBuf,
    /// Of the file that was read. The vdso has none.
    pub(super) file: Option<Metadata>,
    places: Places,
    digest: OnceLock<String>,
    separate: OnceLock<Option<Arc<Elf>>>,
    fetched: OnceLock<Option<Arc<Elf>>>,
    symbols: OnceLock<Symbols>,
    stubs: OnceLock<SymbolMap>,
    go: OnceLock<Option<GoTable>>,
    debug_info: OnceLock<Option<DebugInfo>>,
    call_frames: OnceLock<CallFrames>,
}

struct Symbols {
    /// The binary, or its debug file.
    file: Arc<Elf>,
    /// Where that is stripped: its symbols together with those of MiniDebugInfo and of Go's table, by address.
    restored: Option<Vec<Symbol>>,
}

/// The function at an address.
pub struct Function<'a> {
    /// As the linker spells it. `None` where only the unwind tables know of it.
    pub name: Option<&'a str>,
    pub start: Option<u64>,
    /// Addresses around the one that was asked for, which certainly give the same.
    pub extent: Option<Range<u64>>,
}

/// How to get from a frame to its caller.
pub struct Unwinding {
    pub rule: FrameRule,
    /// Whether a chain of frame pointers has the caller. `None` where that cannot be told.
    pub is_linked: Option<bool>,
}

pub fn digest_of(bytes: &[u8]) -> String {
    /// As long as a build id, for which perf's cache is laid out.
    const DIGEST_BYTES: usize = 20;
    build_id_text(&ring::digest::digest(&ring::digest::SHA256, bytes).as_ref()[..DIGEST_BYTES])
}

impl Binary {
    /// `path` is where the binary belongs, which is not `source` if that leads into a process.
    pub fn open(source: &Path, path: &Path, places: Places) -> Result<Self, String> {
        let (elf, file) = places.read_elf(source)?;
        Ok(Self { file: Some(file), ..Self::new(elf, path, places) })
    }

    /// A file of this machine, whose debug files are in the usual places.
    pub fn open_here(path: &Path) -> Option<Self> {
        Self::open(path, path, Places::default()).ok()
    }

    pub fn new(elf: Elf, path: &Path, places: Places) -> Self {
        Self {
            elf: Arc::new(elf),
            path: path.to_owned(),
            file: None,
            places,
            digest: OnceLock::new(),
            separate: OnceLock::new(),
            fetched: OnceLock::new(),
            symbols: OnceLock::new(),
            stubs: OnceLock::new(),
            go: OnceLock::new(),
            debug_info: OnceLock::new(),
            call_frames: OnceLock::new(),
        }
    }

    pub fn build_id(&self) -> Option<&str> {
        self.elf.build_id.as_deref()
    }

    pub fn key(&self) -> CacheKey {
        match self.build_id() {
            Some(build_id) => CacheKey::BuildId(build_id.to_owned()),
            None => CacheKey::Digest(self.digest.get_or_init(|| digest_of(self.elf.bytes())).clone()),
        }
    }

    pub fn size(&self) -> u64 {
        self.elf.bytes().len() as u64
    }

    pub fn architecture(&self) -> Option<Architecture> {
        match self.elf.machine {
            Machine::X86_64 => Some(Architecture::X86_64),
            Machine::Aarch64 => Some(Architecture::Arm64),
            Machine::Other => None,
        }
    }

    /// Whether it, or its debug file, names local functions too.
    pub fn has_full_symbols(&self) -> bool {
        self.symbol_table().file.has_full_symbols()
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

    /// The addresses around this one that lie as far from their offsets in the file.
    pub fn segment_around(&self, address: ElfAddress) -> Option<Range<u64>> {
        let segment = self.elf.segment_at(address)?;
        let is_in_file = address.0 - segment.address.0 < segment.file_size;
        let size = if is_in_file { segment.file_size } else { segment.size };
        Some(segment.address.0..segment.address.0.saturating_add(size))
    }

    /// Its debug file, if this machine has one that adds something.
    pub(super) fn separate(&self) -> Option<&Arc<Elf>> {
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
    fn local_file_with(&self, has: impl Fn(&Elf) -> bool) -> Option<&Arc<Elf>> {
        if has(&self.elf) { Some(&self.elf) } else { self.separate().filter(|file| has(file)) }
    }

    /// The same, with a debug file from a server as the last resort.
    fn file_with(&self, has: impl Fn(&Elf) -> bool) -> &Arc<Elf> {
        let fetch = || Some(Arc::new(self.places.fetch(self.build_id()?, Artifact::DebugInfo)?));
        let fetched = || self.fetched.get_or_init(fetch).as_ref().filter(|file| has(file));
        self.local_file_with(&has).or_else(fetched).unwrap_or(&self.elf)
    }

    fn go(&self) -> Option<&GoTable> {
        self.go.get_or_init(|| GoTable::of(&self.elf)).as_ref()
    }

    fn symbol_table(&self) -> &Symbols {
        self.symbols.get_or_init(|| {
            let file = self.file_with(Elf::has_full_symbols).clone();
            let mut more = Vec::new();
            if !file.has_full_symbols() {
                more.extend(file.mini_debug_info().iter().flat_map(Elf::symbols).cloned());
                more.extend(self.go().into_iter().flat_map(GoTable::symbols));
            }
            let restored = (!more.is_empty()).then(|| {
                more.extend_from_slice(file.symbols());
                more.sort_by_key(|symbol| symbol.address);
                more
            });
            Symbols { file, restored }
        })
    }

    /// In order of address.
    pub fn symbols(&self) -> &[Symbol] {
        let table = self.symbol_table();
        table.restored.as_deref().unwrap_or_else(|| table.file.symbols())
    }

    pub fn function_at(&self, address: ElfAddress) -> Option<Function<'_>> {
        let symbols = self.symbols();
        let (before, after) = symbols.split_at(symbols.partition_point(|symbol| symbol.address <= address));
        if let Some(symbol) = function_among(before, address) {
            let extent = extent_of_name(before, after, address);
            return Some(Function { name: Some(&symbol.name), start: Some(symbol.address.0), extent });
        }
        let stubs = self.stubs.get_or_init(|| self.elf.stubs(&self.symbol_table().file));
        if let Some((name, start)) = stubs.find(address.0) {
            return Some(Function { name: Some(name), start: Some(start), extent: None });
        }
        let start = self.call_frames().function_start(address.0)?;
        // Assembly may export a function without stating its size.
        let from_start = &symbols[symbols.partition_point(|symbol| symbol.address.0 < start)..];
        let mut at_start = from_start.iter().take_while(|symbol| symbol.address.0 == start);
        let name = at_start.find(|symbol| symbol.is_code() && symbol.size == 0).map(|symbol| &*symbol.name);
        Some(Function { name, start: Some(start), extent: None })
    }

    /// Whether an unnamed address is in the code of a stripped glibc that calls `main` or a thread's function.
    /// Each lies just before an exported function.
    pub fn starts_threads_at(&self, address: ElfAddress) -> bool {
        let symbols = self.symbols();
        let later = &symbols[symbols.partition_point(|symbol| symbol.address <= address)..];
        let next = later.chunk_by(|a, b| a.address == b.address).next().unwrap_or_default();
        next.iter().any(|symbol| matches!(&*symbol.name, "__libc_start_main" | "pthread_create"))
    }

    pub(super) fn debug_info(&self) -> Option<&DebugInfo> {
        let load = || {
            let main = self.file_with(Elf::has_debug_info);
            let shared = main.shared_debug_link().and_then(|(link, build_id)| {
                let candidates = self.places.shared_debug_files(&self.path, &link, &build_id);
                let mut files = candidates.iter().filter_map(|path| Some(self.places.read_elf(path).ok()?.0));
                let local = files.find(|file| file.build_id.as_ref() == Some(&build_id));
                local.or_else(|| self.places.fetch(&build_id, Artifact::DebugInfo))
            });
            let split_files = SplitDwarf { binary: self.path.clone(), places: self.places.clone() };
            DebugInfo::with_split_files(main, shared, Some(Box::new(split_files)))
        };
        self.debug_info.get_or_init(load).as_ref()
    }

    /// The instruction's own line, with the addresses around it that are known to give the same.
    pub fn line(&self, address: ElfAddress) -> (Option<SourceLine>, Option<Range<u64>>) {
        if let Some((line, extent)) = self.debug_info().and_then(|debug_info| debug_info.line_and_extent(address)) {
            return (Some(line), Some(extent));
        }
        match self.go() {
            Some(go) => (go.frames(address).into_iter().next().and_then(|frame| frame.line), None),
            None if self.debug_info().is_some() => (None, None),
            None => (None, Some(0..u64::MAX)),
        }
    }

    /// Innermost first. The last is the function that was not inlined.
    pub fn frames(&self, address: ElfAddress) -> Vec<InlineFrame> {
        let frames = self.debug_info().map(|debug_info| debug_info.frames(address)).unwrap_or_default();
        match self.go() {
            Some(go) if frames.is_empty() => go.frames(address),
            _ => frames,
        }
    }

    fn call_frames(&self) -> &CallFrames {
        let section = |elf: &Elf, name| Section {
            address: elf.section_address(name).unwrap_or_default().0,
            bytes: elf.section(name).unwrap_or_default().into_owned(),
        };
        self.call_frames.get_or_init(|| {
            let debug_file = self.local_file_with(|elf| elf.section_address(".debug_frame").is_some());
            let debug_frame = debug_file.map(|file| section(file, ".debug_frame")).unwrap_or_default();
            CallFrames::new(section(&self.elf, ".eh_frame"), debug_frame)
        })
    }

    /// How far the frame pointer is above the stack pointer at an address.
    pub fn frame_pointer_distance(&self, address: ElfAddress) -> Option<u64> {
        let function = self.call_frames().function_extent(address.0)?;
        let code = self.elf.bytes_at(ElfAddress(function.start))?.get(..(function.end - function.start) as usize)?;
        let is_readable = self.architecture() == Some(Architecture::X86_64);
        is_readable.then(|| perfql_binary::frame_pointer_distance(code, address.0 - function.start))?
    }

    pub fn unwinding(&self, address: ElfAddress) -> Option<Unwinding> {
        // Go's call frame information does not mention the frame pointers that it keeps.
        if let Some(frame) = self.go().and_then(|go| go.frame(address, self.elf.bytes_at(address)?)) {
            let rule = FrameRule::of_frame_size(address.0, frame.size, frame.is_linked);
            return Some(Unwinding { rule, is_linked: Some(frame.is_linked) });
        }
        let (rule, architecture) = (self.call_frames().rule(address.0)?, self.architecture()?);
        let is_go_on_arm = architecture == Architecture::Arm64 && self.go().is_some();
        Some(Unwinding { is_linked: (!is_go_on_arm).then(|| rule.is_linked(architecture)), rule })
    }
}

/// Addresses around this one that certainly have its symbol, given the symbols up to it and past it.
fn extent_of_name(before: &[Symbol], after: &[Symbol], address: ElfAddress) -> Option<Range<u64>> {
    let aliases = before.chunk_by(|a, b| a.address == b.address).next_back()?;
    let size = aliases.iter().filter(|symbol| symbol.is_code() && symbol.size > 0).map(|symbol| symbol.size).min()?;
    let (start, next) = (aliases[0].address.0, after.first().map_or(u64::MAX, |next| next.address.0));
    Some(start..start.saturating_add(size).min(next)).filter(|extent| extent.contains(&address.0))
}

struct SplitDwarf {
    binary: PathBuf,
    places: Places,
}

impl SplitDwarf {
    fn read_all(&self, paths: impl IntoIterator<Item = PathBuf>) -> Vec<Elf> {
        let candidates = paths.into_iter().flat_map(|path| self.places.everywhere(&path));
        candidates.filter_map(|path| Some(self.places.read_elf(&path).ok()?.0)).collect()
    }
}

impl SplitFiles for SplitDwarf {
    fn packages(&self) -> Vec<Elf> {
        self.read_all([self.binary.with_added_extension("dwp")])
    }

    /// They may have been moved together with the binary.
    fn units(&self, path: &Path) -> Vec<Elf> {
        let beside = path.file_name().map(|name| self.binary.with_file_name(name)).filter(|beside| beside != path);
        self.read_all([path.to_owned()].into_iter().chain(beside))
    }
}

/// For a program of this machine: from its own debug information, or else from a separate file of it.
pub fn source_lines(
    path: &Path,
    addresses: impl Iterator<Item = ElfAddress>,
) -> perfql_base::Result<Vec<Option<SourceLine>>> {
    let binary = Binary::open_here(path);
    let lines = addresses.map(|address| binary.as_ref()?.line(address).0).collect();
    perfql_base::check_mapped_files().map(|()| lines)
}
