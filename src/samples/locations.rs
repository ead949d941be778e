//! From a sampled address to its binary, function and line. Each distinct address is worked out once.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use perfql_binary::{ElfAddress, InlineFrame, SourceLine, build_id_text};
use perfql_perfdata::{CodeAddress, FrameRule, Image, ImageId, ImageKind, Mapping, Mode, SpaceId, Timeline};
use rustc_hash::FxHashMap;

use super::names::{Code, Names, Origin};
use super::pages::{Key, Pages};
use super::schema::{Column, Selection};
use super::texts::{TextId, Texts};

/// Where linkers put an executable that is not position-independent. The kernel puts nothing else there.
const FIXED_BASE: u64 = 0x40_0000;

/// The functions with which libc, the loader, Go and the kernel start a thread, and `main`.
#[rustfmt::skip]
const THREAD_ENTRIES: &[&str] = &[
    "main", "_start", "__libc_start_main", "__libc_start_call_main", "libc_start_main_stage2", "start_thread",
    "clone", "clone3", "__clone", "__clone3", "__GI___clone", "__GI___clone3", "thread_start", "__start_thread",
    "__libc_init", "__start_context", "_dl_start", "_dl_start_user", "runtime.goexit", "runtime.goexit.abi0",
    "runtime.mstart.abi0", "kthread", "cpu_startup_entry", "start_kernel",
];

/// How much must be known of an address. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    Nothing,
    Mapping,
    Address,
    Symbol,
    Line,
    Inlining,
}

pub type LocationId = u32;
pub const NOWHERE: LocationId = 0;

/// A function at a location. There are several where calls were inlined.
#[derive(Clone, Copy, Default)]
pub struct Frame {
    pub file: TextId,
    pub address: u64,
    pub symbol: TextId,
    pub source_file: TextId,
    pub line: Option<u32>,
    pub inlined: bool,
}

/// What it says of a stack that it ends at a location.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Callee,
    ThreadEntry,
    /// Its binary is missing.
    Unknown,
}

#[derive(Clone, Copy, Default)]
pub struct Location {
    pub file: TextId,
    pub dso: TextId,
    pub build_id: TextId,
    pub symbol: TextId,
    /// Its frames, innermost first, are `first_frame..=last_frame`.
    pub first_frame: u32,
    pub last_frame: u32,
    pub role: Role,
    pub is_code: bool,
}

struct KnownImage {
    code: Code,
    /// What all its locations have in common.
    template: Location,
}

/// Where to look a location's unwinding rule up, and the rule once it has been asked for.
#[derive(Default)]
struct Unwinding {
    image: Option<ImageId>,
    address: u64,
    rule: OnceCell<Option<Box<FrameRule>>>,
}

pub struct Locations {
    names: Arc<Names>,
    origin: Arc<Origin>,
    depth: Depth,
    /// Otherwise neighbouring addresses share a location, as long as they agree in all that is asked for.
    is_exact: bool,
    /// A query can want lines without functions.
    wants_symbols: bool,
    pub texts: Texts,
    pub list: Vec<Location>,
    pub frames: Vec<Frame>,
    /// One for each location.
    rules: Vec<Unwinding>,
    images: FxHashMap<ImageId, KnownImage>,
    pages: Pages,
}

impl Locations {
    pub fn new(names: Arc<Names>, origin: Arc<Origin>, selection: &Selection, unwinds: bool) -> Self {
        Self {
            names,
            origin,
            depth: selection.depth(),
            is_exact: unwinds || selection.has(&[Column::Address]) || selection.depth() == Depth::Inlining,
            wants_symbols: selection
                .columns
                .iter()
                .any(|&column| matches!(selection.depth_of(column), Depth::Symbol | Depth::Inlining)),
            texts: Texts::default(),
            list: vec![Location::default()],
            frames: vec![Frame::default()],
            rules: vec![Unwinding::default()],
            images: FxHashMap::default(),
            pages: Pages::default(),
        }
    }

    pub fn machine(&self) -> Option<&str> {
        self.origin.metadata.architecture.as_deref()
    }

    /// For when the timeline has grown.
    pub fn forget_mappings(&mut self) {
        self.pages.forget_processes();
    }

    /// For while a program runs, and may generate more code.
    pub fn forget_generated_code(&mut self, timeline: &Timeline) {
        let is_generated = |image: ImageId| timeline.images()[image as usize].kind == ImageKind::Jit;
        for (image, _) in self.images.extract_if(|&image, _| is_generated(image)) {
            self.pages.forget_locations(image, |location| self.list[location as usize].symbol.is_null());
        }
    }

    /// `process` is the address space that the sampled thread had at `moment`.
    #[inline]
    pub fn find(&mut self, timeline: &Timeline, process: Option<SpaceId>, moment: u64, at: CodeAddress) -> LocationId {
        let space = match (at.mode, process) {
            (Mode::Kernel, _) => timeline.kernel(),
            (Mode::User, Some(space)) => space,
            _ => return NOWHERE,
        };
        let key = Key { space, address: at.address.wrapping_sub(at.is_return.into()), is_return: at.is_return };
        match self.pages.get(key, moment) {
            Some(location) => location.unwrap_or(NOWHERE),
            None => self.find_anew(timeline, key, moment),
        }
    }

    #[cold]
    fn find_anew(&mut self, timeline: &Timeline, key: Key, moment: u64) -> LocationId {
        let found = timeline.mapping(key.space, moment, key.address);
        self.pages
            .map(key, &found, |mapping, ip| plain_address(&timeline.images()[mapping.image as usize], mapping, ip));
        // Another process may have been here before.
        match (found.value, self.pages.get(key, moment)) {
            (_, Some(Some(location))) => location,
            (Some(mapping), _) => self.add(timeline, &mapping, key),
            (None, _) => NOWHERE,
        }
    }

    fn add(&mut self, timeline: &Timeline, mapping: &Mapping, key: Key) -> LocationId {
        let image = &timeline.images()[mapping.image as usize];
        let known = self.images.entry(mapping.image).or_insert_with(|| {
            let wanted = self.depth >= Depth::Symbol || self.depth == Depth::Address && is_elf(image);
            let code = if wanted { self.names.code(&self.origin, image, timeline.images()) } else { Code::Nameless };
            KnownImage { template: template(image, &code, &mut self.texts), code }
        });
        let elf_address = known.code.binary().and_then(|binary| binary.address_of(mapping, key.address));
        let inside = elf_address.map_or_else(|| plain_address(image, mapping, key.address), |address| address.0);
        let address = inside.wrapping_add(key.is_return.into());
        let is_nameable = self.depth >= Depth::Symbol && (elf_address.is_some() || !is_elf(image));
        let code = if is_nameable { &known.code } else { &Code::Nameless };

        let mut location = known.template;
        // A signal handler "returns" to the very start of a function that no call precedes.
        let trampoline = || code.name(address).filter(|name| name == "__restore_rt" || name.ends_with("_rt_sigreturn"));
        let name = if self.wants_symbols { code.name(inside).or_else(trampoline) } else { None };
        let is_entry = match &name {
            Some(name) => THREAD_ENTRIES.contains(&&**name),
            None => key.is_return && code.binary().is_some_and(|binary| binary.starts_threads_at(ElfAddress(inside))),
        };
        if is_entry {
            location.role = Role::ThreadEntry;
        }
        location.symbol = self.texts.optional_id(name);

        // A caller's line shows only in `frames`.
        let depth = if key.is_return && self.depth == Depth::Line { Depth::Symbol } else { self.depth };
        let (from_dwarf, same_lines) = inline_frames(code, ElfAddress(inside), depth);
        let outer = Frame { file: location.file, address, symbol: location.symbol, ..Frame::default() };
        location.first_frame = self.frames.len() as u32;
        add_frames(&mut self.frames, &mut self.texts, outer, from_dwarf);
        location.last_frame = self.frames.len() as u32 - 1;

        let alike = match &known.code {
            _ if self.is_exact => None,
            Code::Nameless | Code::Unavailable | Code::Function(_) => Some(0..u64::MAX),
            Code::Binary(_) if is_nameable && !self.wants_symbols => Some(0..u64::MAX),
            Code::Binary(binary) if is_nameable => binary.extent_of_name(ElfAddress(inside)),
            _ => None,
        };
        let distance =
            |address: u64| (i128::from(address) - i128::from(inside)).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        let around = alike
            .zip(same_lines)
            .map_or(0..=0, |(a, b)| distance(a.start.max(b.start))..=distance(a.end.min(b.end) - 1).max(0));
        let id = self.list.len() as LocationId;
        self.pages.insert(key, around, id);
        self.list.push(location);
        self.rules.push(Unwinding {
            image: is_nameable.then_some(mapping.image),
            address: inside,
            rule: OnceCell::new(),
        });
        id
    }

    #[inline]
    pub fn frame_rule(&self, location: LocationId) -> Option<&FrameRule> {
        let Unwinding { image, address, rule } = &self.rules[location as usize];
        let find = || self.images.get(image.as_ref()?)?.code.binary()?.frame_rule(ElfAddress(*address)).map(Box::new);
        rule.get_or_init(find).as_deref()
    }
}

fn is_elf(image: &Image) -> bool {
    matches!(image.kind, ImageKind::File | ImageKind::Vdso)
}

fn template(image: &Image, code: &Code, texts: &mut Texts) -> Location {
    let recorded_id = image.build_id.as_deref().map(build_id_text);
    Location {
        file: texts.id(image.file()),
        dso: texts.id(&Image::short_name(image.file())),
        build_id: texts.optional_id(recorded_id.as_deref().or_else(|| code.binary()?.build_id())),
        role: if matches!(code, Code::Unavailable) { Role::Unknown } else { Role::Callee },
        is_code: image.kind != ImageKind::Other,
        ..Location::default()
    }
}

/// An address as far as it can be told without the binary.
fn plain_address(image: &Image, mapping: &Mapping, ip: u64) -> u64 {
    let base = mapping.start.wrapping_sub(mapping.offset);
    if !is_elf(image) || base == FIXED_BASE { ip } else { ip.wrapping_sub(base) }
}

/// With the addresses that are known to give the same.
fn inline_frames(code: &Code, address: ElfAddress, depth: Depth) -> (Vec<InlineFrame>, Option<Range<u64>>) {
    match code.binary().filter(|_| depth >= Depth::Line).and_then(|binary| binary.debug_info()) {
        Some(debug_info) if depth == Depth::Inlining => (debug_info.frames(address), None),
        Some(debug_info) => {
            let (line, extent) = debug_info.line_and_extent(address).unzip();
            (vec![InlineFrame { function: None, line }], extent)
        }
        None => (Vec::new(), Some(0..u64::MAX)),
    }
}

/// The outermost frame keeps the name of its ELF symbol, which is what `symbol` and `stack` show.
fn add_frames(frames: &mut Vec<Frame>, texts: &mut Texts, outer: Frame, mut from_dwarf: Vec<InlineFrame>) {
    let outer_line = from_dwarf.pop().and_then(|frame| frame.line);
    let at_line = |texts: &mut Texts, frame: Frame, line: Option<SourceLine>| match line {
        Some(SourceLine { file, line }) => Frame { source_file: texts.id(&file), line, ..frame },
        None => frame,
    };
    for InlineFrame { function, line } in from_dwarf {
        let frame = Frame { symbol: texts.optional_id(function), inlined: true, ..outer };
        frames.push(at_line(texts, frame, line));
    }
    frames.push(at_line(texts, outer, outer_line));
}
