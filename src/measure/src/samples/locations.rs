//! From a sampled address to its binary, function and line. Each distinct address is worked out once.

use std::cell::OnceCell;
use std::sync::Arc;

use perfql_binary::{ElfAddress, InlineFrame, SourceLine, build_id_text};
use perfql_perfdata::{CodeAddress, During, FrameRule, Image, ImageId, ImageKind, Mapping, Mode, SpaceId, Timeline};
use rustc_hash::FxHashMap;

use super::names::{Code, Names, Origin};
use super::texts::{TextId, Texts};

/// Short-lived processes each bring new addresses, so the cache of run-time addresses starts afresh at this size.
const MAX_CACHED_ADDRESSES: usize = 1 << 19;
/// Where linkers put an executable that is not position-independent. The kernel puts nothing else there.
const FIXED_BASE: u64 = 0x40_0000;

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
    pub texts: Texts,
    pub list: Vec<Location>,
    pub frames: Vec<Frame>,
    /// One for each location.
    rules: Vec<Unwinding>,
    images: FxHashMap<ImageId, KnownImage>,
    by_runtime_address: FxHashMap<(u64, SpaceId, bool), During<LocationId>>,
    by_image_address: FxHashMap<(u64, ImageId, bool), LocationId>,
}

impl Locations {
    pub fn new(names: Arc<Names>, origin: Arc<Origin>, depth: Depth) -> Self {
        Self {
            names,
            origin,
            depth,
            texts: Texts::default(),
            list: vec![Location::default()],
            frames: vec![Frame::default()],
            rules: vec![Unwinding::default()],
            images: FxHashMap::default(),
            by_runtime_address: FxHashMap::default(),
            by_image_address: FxHashMap::default(),
        }
    }

    pub fn machine(&self) -> Option<&str> {
        self.origin.metadata.architecture.as_deref()
    }

    /// For when the timeline has grown.
    pub fn forget_mappings(&mut self) {
        self.by_runtime_address.clear();
    }

    /// For while a program runs, and may generate more code.
    pub fn forget_generated_code(&mut self, timeline: &Timeline) {
        let is_generated = |image: ImageId| timeline.images()[image as usize].kind == ImageKind::Jit;
        if self.images.extract_if(|&image, _| is_generated(image)).count() > 0 {
            self.by_image_address.retain(|key, id| !is_generated(key.1) || !self.list[*id as usize].symbol.is_null());
            self.forget_mappings();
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
        match self.by_runtime_address.get(&(at.address, space, at.is_return)) {
            Some(known) if known.covers(moment) => known.value,
            _ => self.find_anew(timeline, space, moment, at),
        }
    }

    #[cold]
    fn find_anew(&mut self, timeline: &Timeline, space: SpaceId, moment: u64, at: CodeAddress) -> LocationId {
        let During { value: mapping, first, last } = timeline.mapping(space, moment, at.address);
        let value = mapping.map_or(NOWHERE, |mapping| self.in_mapping(timeline, &mapping, at));
        if self.by_runtime_address.len() >= MAX_CACHED_ADDRESSES {
            self.forget_mappings();
        }
        self.by_runtime_address.insert((at.address, space, at.is_return), During { value, first, last });
        value
    }

    fn in_mapping(&mut self, timeline: &Timeline, mapping: &Mapping, at: CodeAddress) -> LocationId {
        let image = &timeline.images()[mapping.image as usize];
        let known = self.images.entry(mapping.image).or_insert_with(|| {
            let wanted = self.depth >= Depth::Symbol || self.depth == Depth::Address && is_elf(image);
            let code = if wanted { self.names.code(&self.origin, image, timeline.images()) } else { Code::Nameless };
            KnownImage { template: template(image, &code, &mut self.texts), code }
        });
        let elf_address = known.code.binary().and_then(|binary| binary.address_of(mapping, at.address));
        let address = match elf_address {
            Some(ElfAddress(address)) => address,
            // No column will show it, so one location serves the whole image.
            None if self.depth < Depth::Address => 0,
            None if !is_elf(image) || mapping.start.wrapping_sub(mapping.offset) == FIXED_BASE => at.address,
            None => mapping.offset.wrapping_add(at.address - mapping.start),
        };
        *self.by_image_address.entry((address, mapping.image, at.is_return)).or_insert_with(|| {
            let inside = address.wrapping_sub(at.is_return.into());
            let is_nameable = self.depth >= Depth::Symbol && (elf_address.is_some() || !is_elf(image));
            let code = if is_nameable { &known.code } else { &Code::Nameless };
            let mut location = known.template;
            // A signal handler "returns" to the very start of a function that no call precedes.
            let trampoline =
                || code.name(address).filter(|name| name == "__restore_rt" || name.ends_with("_rt_sigreturn"));
            let name = code.name(inside).or_else(trampoline);
            let is_entry = match &name {
                Some(name) => is_thread_entry(name),
                None => {
                    at.is_return && code.binary().is_some_and(|binary| binary.starts_threads_at(ElfAddress(inside)))
                }
            };
            if is_entry {
                location.role = Role::ThreadEntry;
            }
            location.symbol = self.texts.optional_id(name);
            location.first_frame = self.frames.len() as u32;
            let outer = Frame { file: location.file, address, symbol: location.symbol, ..Frame::default() };
            let depth = if at.is_return && self.depth == Depth::Line { Depth::Symbol } else { self.depth };
            add_frames(&mut self.frames, &mut self.texts, outer, inline_frames(code, ElfAddress(inside), depth));
            location.last_frame = self.frames.len() as u32 - 1;
            self.list.push(location);
            self.rules.push(Unwinding {
                image: is_nameable.then_some(mapping.image),
                address: inside,
                rule: OnceCell::new(),
            });
            self.list.len() as LocationId - 1
        })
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

fn inline_frames(code: &Code, address: ElfAddress, depth: Depth) -> Vec<InlineFrame> {
    match code.binary().filter(|_| depth >= Depth::Line).and_then(|binary| binary.debug_info()) {
        Some(debug_info) if depth == Depth::Inlining => debug_info.frames(address),
        Some(debug_info) => vec![InlineFrame { function: None, line: debug_info.line(address) }],
        None => Vec::new(),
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

/// The functions with which libc, the loader, Go and the kernel start a thread, and `main`.
fn is_thread_entry(name: &str) -> bool {
    const NAMES: &str = "main _start __libc_start_main __libc_start_call_main libc_start_main_stage2 start_thread \
        clone clone3 __clone __clone3 __GI___clone __GI___clone3 thread_start __start_thread __libc_init __start_context \
        _dl_start _dl_start_user runtime.goexit runtime.goexit.abi0 runtime.mstart.abi0 \
        kthread cpu_startup_entry start_kernel";
    NAMES.split(' ').any(|entry| entry == name)
}
