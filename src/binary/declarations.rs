//! In which source file DWARF says that a function is defined. Its lines do not tell: some are of macros and of calls
//! that were inlined into it.

use std::cell::{OnceCell, RefCell};
use std::path::{Component, PathBuf};
use std::sync::Arc;

use gimli::{
    AttributeValue, DebugInfoOffset, DebuggingInformationEntry, Dwarf, DwoId, Unit, UnitHeader, UnitOffset, UnitRef,
};
use rustc_hash::FxHashMap;

use crate::debug_info::Slice;

/// An inlined call refers to its function, and that to its declaration. A longer chain is damage, or a loop.
const MAX_REFERENCES: usize = 8;

pub struct Declarations<'a> {
    dwarf: Arc<Dwarf<Slice<'a>>>,
    own: Units<'a>,
    /// Those of the file that `dwz` made.
    shared: Units<'a>,
    /// What the binary keeps of each split unit, which includes its list of files.
    skeletons: OnceCell<FxHashMap<DwoId, Unit<Slice<'a>>>>,
}

/// The units of one file that references have led to.
#[derive(Default)]
struct Units<'a> {
    headers: OnceCell<Vec<UnitHeader<Slice<'a>>>>,
    parsed: RefCell<FxHashMap<usize, Arc<Unit<Slice<'a>>>>>,
}

impl<'a> Units<'a> {
    fn headers(&self, dwarf: &Dwarf<Slice<'a>>) -> &[UnitHeader<Slice<'a>>] {
        self.headers.get_or_init(|| {
            let mut headers = dwarf.units();
            std::iter::from_fn(|| headers.next().ok()?).collect()
        })
    }

    fn find(&self, dwarf: &Dwarf<Slice<'a>>, offset: DebugInfoOffset) -> Option<(Arc<Unit<Slice<'a>>>, UnitOffset)> {
        let headers = self.headers(dwarf);
        let position = headers.partition_point(|header| header.offset().0 <= offset.0).checked_sub(1)?;
        let entry = offset.to_unit_offset(&headers[position])?;
        let mut parsed = self.parsed.borrow_mut();
        if let Some(unit) = parsed.get(&position) {
            return Some((Arc::clone(unit), entry));
        }
        let unit = Arc::new(dwarf.unit(headers[position]).ok()?);
        parsed.insert(position, Arc::clone(&unit));
        Some((unit, entry))
    }
}

/// What an inlined call is a copy of, or what a definition was declared as.
pub fn origin_of<'a>(entry: &DebuggingInformationEntry<Slice<'a>>) -> Option<AttributeValue<Slice<'a>>> {
    entry.attr_value(gimli::DW_AT_abstract_origin).or_else(|| entry.attr_value(gimli::DW_AT_specification))
}

impl<'a> Declarations<'a> {
    pub fn new(dwarf: Arc<Dwarf<Slice<'a>>>) -> Self {
        Self { dwarf, own: Units::default(), shared: Units::default(), skeletons: OnceCell::new() }
    }

    /// `entry` is that of a function, or of an inlined call.
    pub fn file(&self, unit: UnitRef<Slice<'a>>, entry: UnitOffset) -> Option<String> {
        self.follow(unit, entry, MAX_REFERENCES)
    }

    fn follow(&self, unit: UnitRef<Slice<'a>>, entry: UnitOffset, references_left: usize) -> Option<String> {
        let entry = unit.entry(entry).ok()?;
        if let Some(AttributeValue::FileIndex(index)) = entry.attr_value(gimli::DW_AT_decl_file) {
            return self.path(unit, index);
        }
        let references_left = references_left.checked_sub(1)?;
        self.at_reference(unit, origin_of(&entry)?, &|unit, entry| self.follow(unit, entry, references_left))
    }

    /// Visits the entry that an attribute refers to, in whichever unit that is.
    pub fn at_reference(
        &self,
        unit: UnitRef<Slice<'a>>,
        reference: AttributeValue<Slice<'a>>,
        visit: &dyn Fn(UnitRef<Slice<'a>>, UnitOffset) -> Option<String>,
    ) -> Option<String> {
        let (units, dwarf, offset) = match reference {
            AttributeValue::UnitRef(entry) => return visit(unit, entry),
            AttributeValue::DebugInfoRef(offset) if std::ptr::eq(unit.dwarf, &*self.dwarf) => {
                (&self.own, unit.dwarf, offset)
            }
            AttributeValue::DebugInfoRef(offset) if std::ptr::eq(unit.dwarf, self.dwarf.sup()?) => {
                (&self.shared, unit.dwarf, offset)
            }
            AttributeValue::DebugInfoRefSup(offset) => (&self.shared, self.dwarf.sup()?, offset),
            _ => return None,
        };
        let (other, entry) = units.find(dwarf, offset)?;
        visit(other.unit_ref(dwarf), entry)
    }

    fn skeleton(&self, id: DwoId) -> Option<UnitRef<'_, Slice<'a>>> {
        let skeletons = self.skeletons.get_or_init(|| {
            let units = self.own.headers(&self.dwarf).iter().filter_map(|header| self.dwarf.unit(*header).ok());
            units.filter_map(|unit| Some((unit.dwo_id?, unit))).collect()
        });
        Some(skeletons.get(&id)?.unit_ref(&self.dwarf))
    }

    /// Without `.` and `..`, since two units may reach one header by different paths.
    fn path(&self, unit: UnitRef<Slice<'a>>, index: u64) -> Option<String> {
        let unit = unit.dwo_id.and_then(|id| self.skeleton(id)).unwrap_or(unit);
        let header = unit.line_program.as_ref()?.header();
        let file = header.file(index)?;
        let text = |value| Some(unit.attr_string(value).ok()?.to_string_lossy().into_owned());
        let mut written: PathBuf = unit.comp_dir.iter().map(|folder| folder.to_string_lossy().into_owned()).collect();
        // Folder 0 is the compiler's own.
        if file.directory_index() != 0 {
            written.extend(file.directory(header).and_then(text));
        }
        written.push(text(file.path_name())?);
        let mut path = PathBuf::new();
        for part in written.components() {
            if part == Component::ParentDir && path.file_name().is_some() {
                path.pop();
            } else {
                path.push(part);
            }
        }
        Some(path.to_string_lossy().into_owned())
    }
}
