//! A target of the call, resolved into what the harness needs to know before any process starts.

use std::sync::Arc;

use iced_x86::Instruction;
use perfql_base::{Job, Result, fail, failure};
use perfql_binary::{Disassembler, Elf, ElfAddress, FileKind, Image, Listing, Region, SymbolKind};
use perfql_code::target::{self as code, BinaryFile, Code, TargetSpelling, functions_holding, routine};
use perfql_explore::Routine;

use crate::Request;
use crate::codegen::decode;

pub struct Target {
    /// What its rows call it.
    pub name: String,
    /// Its position in the call's list.
    pub position: usize,
    pub code: code::Target,
    /// The ways to run it, the likeliest first. Only a region whose labels are in several functions has more than one.
    pub forms: Vec<Form>,
    pub setup: Option<Routine>,
    pub teardown: Option<Routine>,
    /// In a list, of all that decides how much work it does, if that can be seen. `compare` allows for a mere move.
    pub code_hash: Option<u64>,
}

pub enum Form {
    Function {
        address: ElfAddress,
        is_indirect: bool,
    },
    /// The `main` of a stripped program, which shows only once that has started.
    Main,
    /// Instructions to copy into the harness. Their `ip`s are ELF addresses.
    Inline(Vec<Instruction>, Vec<u8>),
    Region {
        function: ElfAddress,
        listing: Listing,
        bounds: Region,
    },
}

impl Form {
    /// The function that gets the inputs.
    pub fn function(&self) -> Option<ElfAddress> {
        match self {
            Self::Function { address: function, .. } | Self::Region { function, .. } => Some(*function),
            Self::Main | Self::Inline(..) => None,
        }
    }
}

impl Target {
    pub fn resolve_all(request: &Request, job: &Job) -> Result<Vec<Self>> {
        let codes = request.targets.iter().map(|text| resolve(text, job)).collect::<Result<Vec<_>>>()?;
        let names = request.names.clone().unwrap_or_else(|| unique_names(&request.targets, &codes));
        let target = |(position, (code, name)): (usize, (code::Target, String))| {
            let binary = code.binary().map(Arc::as_ref);
            let routine =
                |what, text: &Option<String>| text.as_ref().map(|text| routine(what, text, binary)).transpose();
            let (setup, teardown) = (routine("setup", &request.setup)?, routine("teardown", &request.teardown)?);
            let forms = forms(&code)?;
            // A real call and a setup work on memory that other code has prepared.
            let is_self_contained = request.calls.is_none() && setup.is_none();
            let code_hash = match (binary, &forms[0]) {
                (Some(binary), Form::Function { address, is_indirect: false })
                    if is_self_contained && request.targets.len() > 1 =>
                {
                    Disassembler::new(&Image::of(&binary.elf)).deep_code_hash(*address)
                }
                _ => None,
            };
            Ok(Self { name, position, forms, setup, teardown, code_hash, code })
        };
        codes.into_iter().zip(names).enumerate().map(target).collect()
    }
}

/// A stripped program's `main` resolves to the entry point, under that name.
fn resolve(text: &str, job: &Job) -> Result<code::Target> {
    code::Target::resolve(text, job).or_else(|unknown| {
        let Ok(TargetSpelling::InFile { file, name: "main" }) = TargetSpelling::parse(text) else {
            return Err(unknown);
        };
        let binary = Arc::new(BinaryFile::open_linked(file, "main", job)?);
        if binary.elf.kind != FileKind::Executable {
            return Err(unknown);
        }
        let entry = binary.elf.find_function(&binary.elf.entry.to_string()).ok();
        Ok(code::Target { name: "main".into(), code: Code::Function(binary, entry.ok_or(unknown)?) })
    })
}

/// The target's name; where that is shared, the whole text; where that is too, a number as well.
fn unique_names(texts: &[String], targets: &[code::Target]) -> Vec<String> {
    let name = |(position, target): (usize, &code::Target)| {
        let text = &texts[position];
        match texts[..position].iter().filter(|earlier| *earlier == text).count() {
            _ if targets.iter().filter(|other| other.name == target.name).count() == 1 => target.name.clone(),
            0 => text.clone(),
            earlier => format!("{text}#{}", earlier + 1),
        }
    };
    targets.iter().enumerate().map(name).collect()
}

fn forms(target: &code::Target) -> Result<Vec<Form>> {
    match &target.code {
        Code::Snippet(code) => Ok(vec![Form::Inline(decode(code, 0), code.clone())]),
        Code::Function(binary, symbol) if target.name == "main" && symbol.address == binary.elf.entry => {
            Ok(vec![Form::Main])
        }
        Code::Function(_, symbol) => Ok(vec![Form::Function {
            address: symbol.address,
            is_indirect: symbol.kind == SymbolKind::IndirectFunction,
        }]),
        Code::Region(binary, region) => region_forms(&target.name, &binary.elf, region),
    }
}

fn region_forms(name: &str, elf: &Elf, region: &Region) -> Result<Vec<Form>> {
    if region.begins.iter().all(|begin| region.ends.contains(begin)) {
        fail!("the region {name} is empty: the compiler removed its code, or moved it past a label");
    }
    let image = Image::of(elf);
    let disassembler = Disassembler::new(&image);
    let mut listings = functions_holding(region, elf, &disassembler);
    if listings.is_empty() {
        let (begin, end) = (region.begins[0], region.ends[region.ends.len() - 1]);
        let code = end.0.checked_sub(begin.0).and_then(|size| image.code_at(begin)?.get(..size as usize));
        let code = code.ok_or_else(|| failure!("the region {name} ends before it begins"))?;
        return Ok(vec![Form::Inline(decode(code, begin.0), code.to_vec())]);
    }
    for place in region.begins.iter().chain(&region.ends) {
        let splits = |instruction: &Instruction| instruction.ip() < place.0 && place.0 < instruction.next_ip();
        if let Some(split) = listings.iter().flat_map(|(_, listing)| &listing.instructions).find(|i| splits(i)) {
            fail!("{place} is inside the instruction at {:#x}; analyze() lists their addresses", split.ip());
        }
    }
    let holds_end = |listing: &Listing| {
        listing.instructions.iter().any(|i| region.ends.iter().any(|end| [i.ip(), i.next_ip()].contains(&end.0)))
    };
    listings.retain(|(_, listing)| holds_end(listing));
    if listings.is_empty() {
        fail!("the region {name} begins in one function and ends in another; benchmark the function that calls both");
    }
    Ok(listings
        .into_iter()
        .map(|(function, listing)| Form::Region { function, listing, bounds: region.clone() })
        .collect())
}
