//! DWARF, kept parsed between questions: the source line of an address, and the calls that were inlined there.

use std::borrow::Cow;
use std::cell::{OnceCell, RefCell};
use std::convert::Infallible;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use addr2line::{LookupContinuation, LookupResult, SplitDwarfLoad};
use gimli::{Dwarf, DwarfFileType, DwarfPackage, EndianSlice, LittleEndian, SectionId};
use typed_arena::Arena;

use crate::declarations::Declarations;
use crate::line_tables::LineTables;
use crate::signatures::Outlines;
use crate::{Elf, ElfAddress, FileKind, demangle};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceLine {
    pub file: Arc<str>,
    pub line: Option<u32>,
}

/// One of the functions that an instruction belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InlineFrame {
    /// Demangled.
    pub function: Option<String>,
    /// The source file that defines the function.
    pub function_file: Option<String>,
    /// The instruction's line in the innermost frame, and the line of the call in the others.
    pub line: Option<SourceLine>,
}

/// Finds the files into which `-gsplit-dwarf` put most of a binary's DWARF. The caller checks that they fit.
pub trait SplitFiles: Send {
    /// The `.dwp` files that may hold all of it.
    fn packages(&self) -> Vec<Elf>;
    /// The files that may be the `.dwo` which the compiler wrote to `path`.
    fn units(&self, path: &Path) -> Vec<Elf>;
}

pub(crate) type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// All that the parsed DWARF borrows from.
struct Storage {
    files: Arena<Elf>,
    /// The sections that had to be decompressed.
    buffers: Arena<Vec<u8>>,
    split_files: Option<Box<dyn SplitFiles>>,
}

struct Reader<'a> {
    dwarf: Arc<Dwarf<Slice<'a>>>,
    /// That of all the units. `None` if they are damaged.
    context: OnceCell<Option<addr2line::Context<Slice<'a>>>>,
    lines: RefCell<LineTables<'a>>,
    declarations: Declarations<'a>,
    outlines: Outlines,
    packages: OnceCell<Vec<DwarfPackage<Slice<'a>>>>,
}

self_cell::self_cell!(
    struct Parsed {
        owner: Storage,
        #[not_covariant]
        dependent: Reader,
    }
);

/// Each compilation unit is parsed when an address first falls in it.
pub struct DebugInfo(Mutex<Parsed>);

impl DebugInfo {
    /// `shared` is the file that [`Elf::shared_debug_link`] names. `None` if there is no DWARF.
    pub fn new(main: &Elf, shared: Option<Elf>) -> Option<Self> {
        Self::with_split_files(main, shared, None)
    }

    pub fn with_split_files(main: &Elf, shared: Option<Elf>, split_files: Option<Box<dyn SplitFiles>>) -> Option<Self> {
        // An object file's DWARF means nothing until it is relocated.
        if main.kind == FileKind::Object || !main.has_debug_info() {
            return None;
        }
        let main = Elf::parse(Arc::clone(&main.bytes)).ok()?;
        let storage = Storage { files: Arena::new(), buffers: Arena::new(), split_files };
        let parsed = Parsed::new(storage, |storage| {
            let mut dwarf = storage.dwarf(main, DwarfFileType::Main);
            if let Some(shared) = shared {
                dwarf.set_sup(storage.dwarf(shared, DwarfFileType::Main));
            }
            let dwarf = Arc::new(dwarf);
            Reader {
                context: OnceCell::new(),
                lines: LineTables::new(Arc::clone(&dwarf)).into(),
                declarations: Declarations::new(Arc::clone(&dwarf)),
                outlines: Outlines::default(),
                packages: OnceCell::new(),
                dwarf,
            }
        });
        Some(Self(Mutex::new(parsed)))
    }

    pub fn line(&self, address: ElfAddress) -> Option<SourceLine> {
        Some(self.line_and_extent(address)?.0)
    }

    /// The same, with the addresses around it that have that line.
    pub fn line_and_extent(&self, address: ElfAddress) -> Option<(SourceLine, Range<u64>)> {
        let parsed = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        parsed.with_dependent(|_, reader| reader.lines.borrow_mut().find(address.0, || reader.context()))
    }

    /// Innermost first. The last is the function that was not inlined. Empty where DWARF does not cover the address.
    pub fn frames(&self, address: ElfAddress) -> Vec<InlineFrame> {
        let parsed = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        parsed.with_dependent(|storage, reader| {
            let Some(context) = reader.context() else { return Vec::new() };
            let Ok(mut found) = reader.finish(context.find_frames(address.0), storage) else {
                return Vec::new();
            };
            let unit = reader.finish(context.find_dwarf_and_unit(address.0), storage);
            let mut frames = Vec::new();
            while let Ok(Some(frame)) = found.next() {
                let line = frame.location.and_then(source_line);
                let entry = unit.zip(frame.dw_die_offset);
                let declared = entry.and_then(|(unit, entry)| reader.declarations.file(unit, entry));
                let function = frame.function.and_then(|function| {
                    let name = function.raw_name().ok()?;
                    let unmangled = entry.filter(|_| is_cpp(function.language) && !name.starts_with("_Z"));
                    let full = unmangled
                        .and_then(|(unit, entry)| reader.outlines.full_name(&reader.declarations, unit, entry));
                    Some(full.unwrap_or_else(|| demangle(&name).into_owned()))
                });
                frames.push(InlineFrame {
                    function,
                    function_file: declared.or_else(|| Some(line.as_ref()?.file.to_string())),
                    line,
                });
            }
            frames
        })
    }
}

impl<'a> Reader<'a> {
    fn context(&self) -> Option<&addr2line::Context<Slice<'a>>> {
        self.context.get_or_init(|| addr2line::Context::from_arc_dwarf(Arc::clone(&self.dwarf)).ok()).as_ref()
    }

    /// Gives a lookup the split units that it asks for.
    fn finish<L: LookupContinuation<Buf = Slice<'a>>>(
        &self,
        mut lookup: LookupResult<L>,
        storage: &'a Storage,
    ) -> L::Output {
        loop {
            match lookup {
                LookupResult::Output(output) => return output,
                LookupResult::Load { load, continuation } => {
                    lookup = continuation.resume(self.split_unit(&load, storage).map(Arc::new));
                }
            }
        }
    }

    /// Only a unit with the right id is used, so one that was compiled again gives no inlined calls.
    fn split_unit(&self, load: &SplitDwarfLoad<Slice<'a>>, storage: &'a Storage) -> Option<Dwarf<Slice<'a>>> {
        let files = storage.split_files.as_ref()?;
        let packages = self
            .packages
            .get_or_init(|| files.packages().into_iter().filter_map(|file| storage.package(file)).collect());
        if let Some(dwarf) = packages.iter().find_map(|package| package.find_cu(load.dwo_id, &load.parent).ok()?) {
            return Some(dwarf);
        }
        let path: PathBuf =
            load.comp_dir.iter().chain([&load.path?]).map(|part| part.to_string_lossy().into_owned()).collect();
        files.units(&path).into_iter().find_map(|file| {
            let mut dwarf = storage.dwarf(file, DwarfFileType::Dwo);
            dwarf.make_dwo(&load.parent);
            // Type units may come before the compilation unit, and the lookup takes the first.
            let unit = dwarf.unit(dwarf.units().next().ok()??).ok()?;
            (unit.dwo_id == Some(load.dwo_id)).then_some(dwarf)
        })
    }
}

impl Storage {
    fn section<'a>(&'a self, file: &'a Elf, id: SectionId, file_type: DwarfFileType) -> Slice<'a> {
        use SectionId::*;
        let name = match id {
            // These can be large and compressed, and say nothing of lines or calls.
            DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames | DebugTypes => None,
            _ if file_type == DwarfFileType::Dwo => id.dwo_name(),
            _ => Some(id.name()),
        };
        let bytes = match name.and_then(|name| file.section(name)).unwrap_or_default() {
            Cow::Borrowed(bytes) => bytes,
            Cow::Owned(bytes) => self.buffers.alloc(bytes),
        };
        EndianSlice::new(bytes, LittleEndian)
    }

    fn dwarf(&self, file: Elf, file_type: DwarfFileType) -> Dwarf<Slice<'_>> {
        let file = &*self.files.alloc(file);
        let Ok(dwarf) = Dwarf::load(|id| Ok::<_, Infallible>(self.section(file, id, file_type)));
        dwarf
    }

    fn package(&self, file: Elf) -> Option<DwarfPackage<Slice<'_>>> {
        let file = &*self.files.alloc(file);
        let section = |id: SectionId| {
            // A package's index has sizes for these too, which must lie inside them.
            let whole =
                || Some(EndianSlice::new(self.buffers.alloc(file.section(id.dwo_name()?)?.into_owned()), LittleEndian));
            let used = self.section(file, id, DwarfFileType::Dwo);
            Ok::<_, gimli::Error>(if used.is_empty() { whole().unwrap_or(used) } else { used })
        };
        DwarfPackage::load(section, EndianSlice::new(&[], LittleEndian)).ok()
    }
}

impl Elf {
    /// The source line of each address, where this file itself has the DWARF for it.
    pub fn source_lines(&self, addresses: impl Iterator<Item = ElfAddress>) -> Vec<Option<SourceLine>> {
        let debug_info = DebugInfo::new(self, None);
        addresses.map(|address| debug_info.as_ref()?.line(address)).collect()
    }
}

fn is_cpp(language: Option<gimli::DwLang>) -> bool {
    language.and_then(|language| language.static_string()).is_some_and(|name| name.starts_with("DW_LANG_C_plus_plus"))
}

fn source_line(location: addr2line::Location) -> Option<SourceLine> {
    Some(SourceLine { file: location.file?.into(), line: location.line })
}
