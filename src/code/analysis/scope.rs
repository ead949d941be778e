//! From a target, or a whole file, to the pieces of code to list and explore.

use std::sync::Arc;

use perfql_base::{Job, Result, fail};
use perfql_binary::{Disassembler, Elf, ElfAddress, Image, Listing, Machine, Region, SymbolKind, cold_parent};
use perfql_explore::{Exploration, Request, explore};
use rustc_hash::FxHashSet;

use super::{Exploring, pins};
use crate::target::{BinaryFile, Code, Target, functions_holding, locate, routine};

/// What is analyzed: one target, or all the code of a file.
pub enum Scope {
    Target(Target),
    File(Arc<BinaryFile>),
}

/// A function, a region or a snippet.
pub struct Piece {
    pub name: String,
    pub listing: Listing,
    /// Where a call starts.
    pub entry: ElfAddress,
    pub region: Option<Region>,
}

impl Scope {
    pub fn resolve(text: &str, job: &Job) -> Result<Self> {
        let is_file =
            perfql_base::expand_home(text).is_file() || !text.contains([':', ' ', ';']) && text.contains(['/', '.']);
        let scope = match is_file {
            true => Self::File(Arc::new(Self::open_whole(text, job)?)),
            false => Self::Target(Target::resolve(text, job)?),
        };
        if let Some(binary) = scope.binary().filter(|binary| binary.elf.machine != Machine::X86_64) {
            fail!("{} does not hold x86-64 code, which is the only kind that perfql disassembles", binary.path_text());
        }
        if let Self::Target(Target { name, code: Code::Function(_, symbol) }) = &scope
            && symbol.kind == SymbolKind::IndirectFunction
        {
            job.notice(format!(
                "{name} is an indirect function: this is the code that picks its implementation. Name that by its own \
                 symbol or address"
            ));
        }
        Ok(scope)
    }

    fn open_whole(file: &str, job: &Job) -> Result<BinaryFile> {
        let path = locate(file)?;
        if path.extension().is_some_and(|extension| extension == "a" || extension == "rlib") {
            fail!("{file} is an archive; name one function, as in '{file}:FUNCTION'");
        }
        BinaryFile::open_linked(file, "", job)
    }

    pub fn binary(&self) -> Option<&Arc<BinaryFile>> {
        match self {
            Self::Target(target) => target.binary(),
            Self::File(binary) => Some(binary),
        }
    }

    pub fn elf(&self) -> Option<&Elf> {
        self.binary().map(|binary| &binary.elf)
    }

    pub fn is_whole_file(&self) -> bool {
        matches!(self, Self::File(_))
    }

    pub fn image(&self) -> Image<'_> {
        match self {
            Self::Target(target) => image_of(target),
            Self::File(binary) => Image::of(&binary.elf),
        }
    }

    pub fn pieces<'a>(&'a self, disassembler: &'a Disassembler<'a>) -> Box<dyn Iterator<Item = Piece> + 'a> {
        match self {
            Self::Target(target) => Box::new([piece_of(target, disassembler)].into_iter()),
            Self::File(binary) => Box::new(functions_of(binary, disassembler)),
        }
    }

    /// One request for each combination of the pinned inputs, with its entry and region left open.
    pub fn requests(&self, exploring: &Exploring) -> Result<Vec<Request>> {
        let binary = self.binary().map(Arc::as_ref);
        let routine = |what, text: &Option<String>| text.as_ref().map(|text| routine(what, text, binary)).transpose();
        let (setup, teardown) = (routine("setup", &exploring.setup)?, routine("teardown", &exploring.teardown)?);
        let request = Request { setup, teardown, budget: exploring.budget(self.is_whole_file()), ..Request::default() };
        Ok(pins::combinations(exploring.data.as_ref(), self.elf())?
            .into_iter()
            .map(|pins| Request { pins, ..request.clone() })
            .collect())
    }
}

pub fn image_of(target: &Target) -> Image<'_> {
    match &target.code {
        Code::Function(binary, _) | Code::Region(binary, _) => Image::of(&binary.elf),
        Code::Snippet(code) => Image::of_code(code),
    }
}

pub fn piece_of(target: &Target, disassembler: &Disassembler) -> Piece {
    let name = target.name.clone();
    match &target.code {
        Code::Function(_, symbol) => {
            Piece { name, listing: disassembler.function(symbol.address), entry: symbol.address, region: None }
        }
        Code::Region(binary, region) => {
            let holders = functions_holding(region, &binary.elf, disassembler);
            let entry = holders.first().map_or(region.begins[0], |(entry, _)| *entry);
            Piece { name, listing: copies_of(region, disassembler), entry, region: Some(region.clone()) }
        }
        Code::Snippet(code) => {
            let (entry, end) = (ElfAddress(0), code.len() as u64);
            Piece {
                name,
                listing: disassembler.all_of(0..end),
                entry,
                region: Some(Region { begins: vec![entry], ends: vec![ElfAddress(end)] }),
            }
        }
    }
}

/// The region's code in each function that has a copy of it, without the functions that lie between those.
fn copies_of(region: &Region, disassembler: &Disassembler) -> Listing {
    let (mut all, mut listed) = (Listing::default(), FxHashSet::default());
    for begins in region.begins.chunk_by(|a, b| disassembler.extent(*a) == disassembler.extent(*b)) {
        let limit = disassembler.extent(begins[0]).map_or(u64::MAX, |function| function.end);
        let has_own_end = region.ends.iter().any(|end| (begins[0].0..=limit).contains(&end.0));
        let ends = region.ends.iter().copied().filter(|end| !has_own_end || end.0 <= limit).collect();
        let copy = disassembler.region(&Region { begins: begins.to_vec(), ends });
        all.instructions.extend(copy.instructions.into_iter().filter(|instruction| listed.insert(instruction.ip())));
        all.jump_tables.extend(copy.jump_tables);
    }
    all
}

/// The symbols of a file that had to be linked, without those that the linker added.
fn own_symbols(binary: &BinaryFile) -> Option<FxHashSet<String>> {
    let objects = (binary.loadable_path() != binary.path).then(|| BinaryFile::read_unlinked(&binary.path).ok())??;
    Some(objects.iter().flat_map(Elf::symbols).map(|symbol| symbol.name.to_string()).collect())
}

/// Every function, named or known only by its unwind entry. No instruction is listed twice, so that joins count right.
fn functions_of<'a>(binary: &'a BinaryFile, disassembler: &'a Disassembler<'a>) -> impl Iterator<Item = Piece> {
    let (elf, image) = (&binary.elf, disassembler.image);
    let own = own_symbols(binary);
    let symbols =
        elf.symbols().iter().filter(|s| s.is_code() && own.as_ref().is_none_or(|own| own.contains(s.name.as_str())));
    let rank = |kind, name| if cold_parent(name).is_some() { 3 } else { u8::from(kind == SymbolKind::CodeLabel) };
    let mut starts: Vec<(u8, u64, Option<&str>)> =
        symbols.map(|s| (rank(s.kind, &s.name), s.address.0, Some(&*s.name))).collect();
    // A part with a frame at its start belongs to some function, which should get it first.
    let unnamed =
        image.frames().ranges().filter(|range| own.is_none() && elf.function_at(ElfAddress(range.start)).is_none());
    let is_part = |start| image.frames().is_frameless(ElfAddress(start)) != Some(true);
    starts.extend(unnamed.map(|range| (2 + u8::from(is_part(range.start)), range.start, None)));
    starts.sort_unstable();
    let mut listed = FxHashSet::default();
    starts.into_iter().filter_map(move |(_, address, name)| {
        let entry = ElfAddress(address);
        let mut listing = (!listed.contains(&address)).then(|| disassembler.function(entry))?;
        listing.instructions.retain(|instruction| listed.insert(instruction.ip()));
        let name = elf.function_at(entry).filter(|symbol| symbol.address == entry).map(|symbol| &*symbol.name).or(name);
        let name = name.map_or_else(|| entry.to_string(), |name| perfql_base::demangle(name).into_owned());
        (!listing.instructions.is_empty()).then_some(Piece { name, listing, entry, region: None })
    })
}

impl Piece {
    pub fn explore(&self, image: &Image, requests: &[Request], job: &Job) -> Exploration {
        let mut all = Exploration::default();
        for request in requests {
            let found =
                explore(image, &Request { entry: self.entry, region: self.region.clone(), ..request.clone() }, &|| {
                    job.cancel.is_requested()
                });
            all.paths.extend(found.paths);
            all.bounded |= found.bounded;
            all.undecided += found.undecided;
        }
        all
    }
}
