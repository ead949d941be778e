//! From a sampled address to its binary, function and line. Each distinct address is worked out once.

mod generated;
mod rules;

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use generated::GeneratedLocations;
use perfql_base::stacks::dso_name;
use perfql_binary::{ElfAddress, InlineFrame, demangle};
use perfql_perfdata::{
    Architecture, CodeAddress, FrameRule, Image, ImageId, ImageKind, Mapping, Mode, SpaceId, Timeline, Words,
    is_address,
};
use perfql_udf::stacks::address_name;
use rules::Rules;
use rustc_hash::FxHashMap;

use super::location_table::{Link, Location, LocationId, LocationTable, Marks, NOWHERE, Role, Source};
use super::names::{Binary, Code, Function, Names, Origin, Unwinding};
use super::pages::{Key, Lookup, Pages, View};
use super::returns::Returns;
use super::schema::{Column, FrameDetail, Selection};
use super::texts::{TextId, Texts};

/// Where linkers put an executable that is not position-independent. The kernel puts nothing else there.
const FIXED_BASE: u64 = 0x40_0000;

/// The functions with which libc, the loader, Go and the kernel start a thread, and `main`.
#[rustfmt::skip]
const THREAD_ENTRIES: &[&str] = &[
    "main", "_start", "__libc_start_main", "__libc_start_call_main", "libc_start_main_stage2", "start_thread",
    "clone", "clone3", "__clone", "__clone3", "__GI___clone", "__GI___clone3", "thread_start", "__start_thread",
    "__libc_init", "__start_context", "_dl_start", "_dl_start_user", "runtime.mstart",
    "runtime.mstart.abi0", "runtime.rt0_go", "runtime.rt0_go.abi0", "kthread", "cpu_startup_entry", "start_kernel",
];

/// The first goes from a goroutine's stack to that of its thread. The others are at the base of a goroutine's stack,
/// beyond which lies what its last owner left.
const GO_STACK_BASES: &[&str] = &["runtime.mcall", "runtime.goexit", "runtime.goexit.abi0"];
/// They call a function on the thread's stack, on behalf of a goroutine.
const GO_STACK_BORROWERS: &[&str] =
    &["runtime.systemstack", "runtime.systemstack.abi0", "runtime.morestack", "runtime.morestack.abi0"];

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

const EVERYWHERE: Range<u64> = 0..u64::MAX;

/// The process and moment in which a sample's addresses have their meaning.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub timeline: &'a Timeline,
    pub pid: i32,
    pub space: Option<SpaceId>,
    pub moment: u64,
}

impl Site<'_> {
    #[inline(always)]
    fn space_of(&self, mode: Mode) -> Option<SpaceId> {
        match mode {
            Mode::Kernel => Some(self.timeline.kernel()),
            Mode::User => self.space,
            Mode::Other => None,
        }
    }
}

/// One build of an image.
struct Build {
    code: Code,
    /// What all its locations have in common.
    location: Location,
    marks: Marks,
    /// The functions that were asked about, by their starts and the addresses of their names.
    functions: FxHashMap<(Option<u64>, Option<usize>), Named>,
}

/// What is the same for all the locations in one function.
#[derive(Clone, Copy)]
struct Named {
    symbol: TextId,
    function_file: TextId,
    role: Role,
    first: Option<LocationId>,
}

pub struct Locations {
    names: Arc<Names>,
    origin: Arc<Origin>,
    depth: Depth,
    /// Otherwise neighbouring addresses share a location, as long as they agree in all that is asked for.
    is_exact: bool,
    wants_symbols: bool,
    wants_function_files: bool,
    /// Whether stacks are unwound or checked, for which each location needs its rule.
    unwinds: bool,
    pub table: LocationTable,
    rules: Rules,
    /// The answers of [`Self::frame_pointer_distance`], by location and address.
    frame_pointers: FxHashMap<(LocationId, u64), Option<u64>>,
    builds: Vec<Build>,
    /// The position in `builds` for each image and [`Origin::version`].
    by_version: FxHashMap<(ImageId, u64), usize>,
    /// The same for each image and the address of its [`Binary`], which many versions may turn out to share.
    by_binary: FxHashMap<(ImageId, usize), usize>,
    /// A line has many runs of instructions. They share a location where the query cannot tell them apart.
    by_line: FxHashMap<(Location, Source), LocationId>,
    pages: Pages,
    returns: Returns,
    generated: GeneratedLocations,
    /// Set on meeting generated code whose name may be yet to come.
    pub awaits_name: bool,
    /// While it is set, such code gets the name that it has so far, if any.
    pub is_done_waiting: bool,
}

impl Locations {
    pub fn new(names: Arc<Names>, origin: Arc<Origin>, selection: &Selection, unwinds: bool) -> Self {
        Self {
            names,
            origin,
            depth: selection.depth(),
            is_exact: selection.has(&[Column::Address]) || selection.depth() == Depth::Inlining,
            wants_symbols: selection.wants_symbols(),
            wants_function_files: selection.has(&[Column::Frames]) && selection.frames != FrameDetail::Functions,
            unwinds,
            table: LocationTable::default(),
            rules: Rules::default(),
            frame_pointers: FxHashMap::default(),
            builds: Vec::new(),
            by_version: FxHashMap::default(),
            by_binary: FxHashMap::default(),
            by_line: FxHashMap::default(),
            pages: Pages::default(),
            returns: Returns::default(),
            generated: GeneratedLocations::default(),
            awaits_name: false,
            is_done_waiting: false,
        }
    }

    pub fn machine(&self) -> Option<&str> {
        self.origin.metadata.architecture.as_deref()
    }

    /// For when the timeline has grown.
    pub fn forget_mappings(&mut self) {
        self.pages.forget_processes();
        self.returns = Returns::default();
        self.generated.forget_addresses();
    }

    #[inline(always)]
    pub fn find(&mut self, site: &Site, at: CodeAddress) -> LocationId {
        let Some(space) = site.space_of(at.mode) else { return NOWHERE };
        if !at.is_return {
            return self.find_in_pages(site, Key { space, address: at.address, is_return: false }).0;
        }
        let known = self.returns.get(space, site.moment, at.address);
        known.unwrap_or_else(|| self.find_return(site, space, at.address))
    }

    /// Appends the locations of a chain's return addresses, up to the first entry that is none. Gives their number.
    #[inline(always)]
    pub fn push_callers(&mut self, site: &Site, mode: Mode, entries: Words, stack: &mut Vec<LocationId>) -> usize {
        let Some(space) = site.space_of(mode) else { return 0 };
        let mut count = 0;
        loop {
            count += self.returns.push_known(space, site.moment, Words(&entries.0[count..]), stack);
            let Some(address) = entries.get(count).filter(|entry| is_address(*entry)) else { return count };
            stack.push(self.find_return(site, space, address));
            count += 1;
        }
    }

    #[inline(never)]
    fn find_return(&mut self, site: &Site, space: SpaceId, address: u64) -> LocationId {
        let key = Key { space, address: address.wrapping_sub(1), is_return: true };
        let (location, moments) = self.find_in_pages(site, key);
        moments.into_iter().for_each(|moments| self.returns.insert(space, address, moments, location));
        location
    }

    /// With the moments at which that holds, if it was known before.
    #[inline(always)]
    fn find_in_pages(&mut self, site: &Site, key: Key) -> (LocationId, Option<RangeInclusive<u64>>) {
        match self.pages.get(key, site.moment) {
            Lookup::Found(location, moments) => (location, Some(moments)),
            Lookup::Generated => self.find_generated(site, key),
            Lookup::Unknown => (self.find_anew(site, key), None),
        }
    }

    #[cold]
    fn find_anew(&mut self, site: &Site, key: Key) -> LocationId {
        let found = site.timeline.mapping(key.space, site.moment, key.address);
        let Some(mapping) = found.value else {
            self.pages.map(key, found.with(View::Unmapped));
            return NOWHERE;
        };
        let image = &site.timeline.images()[mapping.image as usize];
        if image.kind == ImageKind::Jit && self.wants_symbols {
            self.pages.map(key, found.with(View::Generated));
            return self.find_generated(site, key).0;
        }
        let build = self.build_of(site.timeline, &mapping);
        self.pages.map(key, found.with(view_of(build, image, &mapping, key)));
        // Another process may have been here before.
        match self.pages.get(key, site.moment) {
            Lookup::Found(location, _) => location,
            _ => self.add(build, image, &mapping, key),
        }
    }

    /// Its position in `builds`.
    fn build_of(&mut self, timeline: &Timeline, mapping: &Mapping) -> usize {
        let image = &timeline.images()[mapping.image as usize];
        let is_wanted = self.depth >= Depth::Address;
        let version = if is_wanted { self.origin.version(image, mapping) } else { 0 };
        if let Some(&build) = self.by_version.get(&(mapping.image, version)) {
            return build;
        }
        let (code, build_id) = if self.wants_symbols || is_wanted && is_elf(image) {
            self.names.code(&self.origin, timeline, mapping)
        } else {
            (Code::Nameless, self.origin.build_id_without_reading(image))
        };
        let next = self.builds.len();
        let build = match code.binary() {
            Some(binary) => *self.by_binary.entry((mapping.image, Arc::as_ptr(binary).addr())).or_insert(next),
            None => next,
        };
        if build == next {
            let (mut location, mut marks) = template(image, &mut self.table.texts);
            location.build_id = self.table.texts.optional_id(build_id);
            if matches!(code, Code::Unavailable) {
                marks.role = Role::Unknown;
            }
            self.builds.push(Build { code, location, marks, functions: FxHashMap::default() });
        }
        self.by_version.insert((mapping.image, version), build);
        build
    }

    fn add(&mut self, build: usize, image: &Image, mapping: &Mapping, key: Key) -> LocationId {
        let Build { ref code, mut location, mut marks, ref mut functions } = self.builds[build];
        let texts = &mut self.table.texts;
        let elf_address = code.binary().and_then(|binary| binary.address_of(mapping, key.address));
        let inside = elf_address.map_or_else(|| plain_address(image, mapping, key.address), |address| address.0);
        // The addresses around this one that agree with it in all that is asked for. `None` is this one alone.
        let mut alike = match (code.binary(), elf_address) {
            _ if self.is_exact => None,
            (Some(binary), Some(address)) => binary.segment_around(address),
            (Some(_), None) => None,
            (None, _) => Some(EVERYWHERE),
        };
        let code = if elf_address.is_some() || !is_elf(image) { code } else { &Code::Nameless };
        let (binary, address) = (code.binary(), ElfAddress(inside));

        let mut first_of_function = None;
        if self.wants_symbols && !matches!(code, Code::Nameless | Code::Unavailable) {
            let function = function_at(code, inside, key.is_return);
            narrow(&mut alike, function.as_ref().and_then(|function| function.extent.clone()));
            let (name, start) = function.map_or((None, None), |function| (function.name, function.start));
            let named = functions.entry((start, name.map(|name| name.as_ptr().addr()))).or_insert_with(|| {
                let unnamed = || Some(address_name(&dso_name(image.file()), start?).into());
                let source = binary.filter(|_| self.wants_function_files).zip(start);
                let outermost = source.and_then(|(binary, start)| binary.frames(ElfAddress(start)).pop());
                Named {
                    symbol: texts.optional_id(name.map(demangle).or_else(unnamed)),
                    function_file: texts.optional_id(outermost.and_then(|frame| frame.function_file)),
                    role: name.map_or(Role::Callee, role_of),
                    first: None,
                }
            });
            (location.symbol, location.function_address) = (named.symbol, start);
            location.function_file = named.function_file;
            let starts_threads = || binary.is_some_and(|binary| binary.starts_threads_at(address));
            marks.role = match named.role {
                Role::BorrowedStack if !key.is_return => Role::Callee,
                _ if name.is_none() && key.is_return && starts_threads() => Role::ThreadEntry,
                role => role,
            };
            first_of_function = Some(&mut named.first);
        }

        // A caller's line shows only in `frames`.
        let depth = if key.is_return && self.depth == Depth::Line { Depth::Symbol } else { self.depth };
        let (sources, same_lines) = sources_at(binary.map(|binary| &**binary), address, depth, texts);
        narrow(&mut alike, same_lines);

        let mut rule = None;
        if self.unwinds && is_elf(image) {
            let unwinding = binary.and_then(|binary| binary.unwinding(address));
            marks.link = match unwinding.as_ref().and_then(|unwinding| unwinding.is_linked) {
                Some(true) => Link::ToCaller,
                Some(false) => Link::SkipsCaller,
                None => Link::Unknown,
            };
            rule = unwinding.map(|Unwinding { rule, .. }| rule).zip(binary.and_then(|binary| binary.architecture()));
            if binary.is_some() {
                narrow(&mut alike, rule.as_ref().map(|(rule, _)| rule.addresses.clone()));
            }
        }

        let mut add = || self.table.add(location, Some(inside.wrapping_add(key.is_return.into())), &sources);
        let id = match sources[..] {
            [line] if !self.is_exact && !self.unwinds => *self.by_line.entry((location, line)).or_insert_with(add),
            _ => add(),
        };
        self.table.mark(id, marks);
        self.table.first_of_functions[id as usize] = first_of_function.map_or(id, |first| *first.get_or_insert(id));
        rule.into_iter().for_each(|(rule, architecture)| self.rules.insert(id, rule, architecture));
        let distance =
            |address: u64| (i128::from(address) - i128::from(inside)).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        let around =
            alike.map_or(0..=0, |alike| distance(alike.start).min(0)..=distance(alike.end.saturating_sub(1)).max(0));
        self.pages.insert(key, around, id);
        id
    }

    /// How far the frame pointer is above the stack pointer in a frame of user space, which is at `location`.
    #[cold]
    pub fn frame_pointer_distance(&mut self, site: &Site, location: LocationId, frame: CodeAddress) -> Option<u64> {
        let address = frame.address.wrapping_sub(frame.is_return.into());
        if let Some(known) = self.frame_pointers.get(&(location, address)) {
            return *known;
        }
        let mapping = site.timeline.mapping(site.space?, site.moment, address).value?;
        let build = self.build_of(site.timeline, &mapping);
        let binary = self.builds[build].code.binary()?;
        let distance = binary.frame_pointer_distance(binary.address_of(&mapping, address)?);
        self.frame_pointers.insert((location, address), distance);
        distance
    }

    /// How to find the caller of a location, and what kind of CPU its binary is for.
    #[inline]
    pub fn frame_rule(&self, location: LocationId) -> Option<(&FrameRule, Architecture)> {
        self.rules.get(location)
    }
}

fn role_of(function: &str) -> Role {
    let roles = [
        (THREAD_ENTRIES, Role::ThreadEntry),
        (GO_STACK_BASES, Role::StackSwitch),
        (GO_STACK_BORROWERS, Role::BorrowedStack),
    ];
    roles.into_iter().find(|(names, _)| names.contains(&function)).map_or(Role::Callee, |(_, role)| role)
}

fn is_elf(image: &Image) -> bool {
    matches!(image.kind, ImageKind::File | ImageKind::Vdso)
}

fn template(image: &Image, texts: &mut Texts) -> (Location, Marks) {
    let location =
        Location { file: texts.id(image.file()), dso: texts.id(&dso_name(image.file())), ..Location::default() };
    (location, Marks { is_code: !matches!(image.kind, ImageKind::Other | ImageKind::JitDump), ..Marks::default() })
}

/// Two addresses have the same view exactly if all that goes into their locations is the same, in whichever process.
fn view_of(build: usize, image: &Image, mapping: &Mapping, key: Key) -> View {
    if !is_elf(image) {
        return View::Code { build, layout: [0; 3], position: key.address };
    }
    let is_fixed = mapping.start.wrapping_sub(mapping.offset) == FIXED_BASE;
    let layout = [mapping.offset, mapping.end - mapping.start, is_fixed.into()];
    View::Code { build, layout, position: key.address.wrapping_sub(mapping.start) }
}

/// An address as far as it can be told without the binary.
fn plain_address(image: &Image, mapping: &Mapping, ip: u64) -> u64 {
    let base = mapping.start.wrapping_sub(mapping.offset);
    if !is_elf(image) || base == FIXED_BASE { ip } else { ip.wrapping_sub(base) }
}

fn narrow(range: &mut Option<Range<u64>>, other: Option<Range<u64>>) {
    *range = range.take().zip(other).map(|(a, b)| a.start.max(b.start)..a.end.min(b.end));
}

/// A return address is given less 1.
fn function_at(code: &Code, address: u64, is_return: bool) -> Option<Function<'_>> {
    let function = code.function_at(address);
    // The padding after a function is a part of it only in Go.
    let is_certain = |name: &str| !name.starts_with("runtime.");
    if !is_return || function.as_ref().is_some_and(|function| function.name.is_some_and(is_certain)) {
        return function;
    }
    // A signal handler "returns" to the very start of a function that no call precedes.
    let is_trampoline =
        |name: &str| name == "__restore_rt" || name.ends_with("_rt_sigreturn") || name.starts_with("runtime.sigreturn");
    let next = code.function_at(address.wrapping_add(1)).filter(|next| next.name.is_some_and(is_trampoline));
    next.map(|trampoline| Function { extent: None, ..trampoline }).or(function)
}

/// The lines and inlined calls at an address, with the addresses that are known to give the same.
fn sources_at(
    binary: Option<&Binary>,
    address: ElfAddress,
    depth: Depth,
    texts: &mut Texts,
) -> (Vec<Source>, Option<Range<u64>>) {
    let (frames, extent) = match (binary, depth) {
        (Some(binary), Depth::Inlining) => (binary.frames(address), None),
        (Some(binary), Depth::Line) => {
            let (line, extent) = binary.line(address);
            (vec![InlineFrame { line, ..InlineFrame::default() }], extent)
        }
        _ => (Vec::new(), Some(EVERYWHERE)),
    };
    let source = |InlineFrame { function, function_file, line }| Source {
        symbol: texts.optional_id(function),
        function_file: texts.optional_id(function_file),
        source_file: texts.optional_id(line.as_ref().map(|line| &line.file)),
        line: line.and_then(|line| line.line),
    };
    (frames.into_iter().map(source).collect(), extent)
}
