//! The full name of a C++ function that has no mangled one in DWARF, spelled as its symbol would be once demangled.
//!
//! GCC leaves that out for functions with internal linkage, so that `Parser::run` and `Writer::run` are both `run`.

use std::cell::RefCell;
use std::sync::Arc;

use gimli::{AttributeValue, DebuggingInformationEntry, DwAt, DwTag, UnitOffset, UnitRef, constants as dw};
use rustc_hash::FxHashMap;

use crate::debug_info::Slice;
use crate::declarations::{Declarations, origin_of};

/// How deep scopes and types may nest. More is damage, or a loop.
const MAX_DEPTH: usize = 24;
/// A name may take so many entries. Types that refer to each other could otherwise take for ever.
const MAX_ENTRIES: usize = 2000;
/// GCC's spelling of the built-in types, and the demangler's. Each comes before those that are part of it.
const SPELLINGS: [(&str, &str); 8] = [
    ("long long unsigned int", "unsigned long long"),
    ("long long int", "long long"),
    ("long unsigned int", "unsigned long"),
    ("long int", "long"),
    ("short unsigned int", "unsigned short"),
    ("short int", "short"),
    ("__int128 unsigned", "unsigned __int128"),
    ("{anonymous}", ANONYMOUS),
];
const ANONYMOUS: &str = "(anonymous namespace)";
const SCOPES: [DwTag; 6] = [
    dw::DW_TAG_namespace,
    dw::DW_TAG_class_type,
    dw::DW_TAG_structure_type,
    dw::DW_TAG_union_type,
    dw::DW_TAG_enumeration_type,
    dw::DW_TAG_subprogram,
];

type Entry<'a> = DebuggingInformationEntry<Slice<'a>>;

/// What only a walk through a whole unit tells.
#[derive(Default)]
struct Outline {
    /// For each of its scopes, the one around it.
    parents: FxHashMap<UnitOffset, UnitOffset>,
    /// For each scope, the lines and columns of its classes that have no name, as those of lambdas do not.
    unnamed: FxHashMap<Option<UnitOffset>, Vec<(u64, u64)>>,
    /// With `-g1` it has none, and no parameters either.
    has_types: bool,
}

impl Outline {
    fn of(unit: UnitRef<Slice>) -> Self {
        let (mut outline, mut entries) = (Self::default(), unit.entries());
        let mut open: Vec<(isize, UnitOffset)> = Vec::new();
        while let Ok(Some(entry)) = entries.next_dfs() {
            outline.has_types |= entry.attr_value(dw::DW_AT_type).is_some();
            open.retain(|(depth, _)| *depth < entry.depth());
            if SCOPES.contains(&entry.tag()) {
                let parent = open.last().map(|(_, parent)| *parent);
                outline.parents.extend(parent.map(|parent| (entry.offset(), parent)));
                let is_class = [dw::DW_TAG_class_type, dw::DW_TAG_structure_type].contains(&entry.tag());
                if is_class && entry.attr_value(dw::DW_AT_name).is_none() {
                    outline.unnamed.entry(parent).or_default().push(place_of(entry));
                }
                open.push((entry.depth(), entry.offset()));
            }
        }
        outline
    }
}

fn place_of(entry: &Entry) -> (u64, u64) {
    let number = |name: DwAt| entry.attr_value(name).and_then(|value| value.udata_value()).unwrap_or(0);
    (number(dw::DW_AT_decl_line), number(dw::DW_AT_decl_column))
}

/// The outlines of the units that have been asked about, by the address of each unit's first byte.
#[derive(Default)]
pub struct Outlines(RefCell<FxHashMap<usize, Arc<Outline>>>);

impl Outlines {
    fn of(&self, unit: UnitRef<Slice>) -> Option<Arc<Outline>> {
        let start = unit.header.range_from(unit.header.root_offset()..).ok()?.slice().as_ptr().addr();
        Some(Arc::clone(self.0.borrow_mut().entry(start).or_insert_with(|| Arc::new(Outline::of(unit)))))
    }

    /// `entry` is that of a function, or of an inlined call. `None` where the plain name is all there is.
    pub fn full_name<'a>(
        &self,
        declarations: &Declarations<'a>,
        unit: UnitRef<Slice<'a>>,
        entry: UnitOffset,
    ) -> Option<String> {
        let speller = Speller { declarations, outlines: self, entries_left: MAX_ENTRIES.into() };
        speller.function(unit, entry, MAX_DEPTH)
    }
}

struct Speller<'a, 'b> {
    declarations: &'b Declarations<'a>,
    outlines: &'b Outlines,
    entries_left: std::cell::Cell<usize>,
}

impl<'a> Speller<'a, '_> {
    /// With the depth that is left below it.
    fn enter(&self, unit: UnitRef<Slice<'a>>, offset: UnitOffset, depth: usize) -> Option<(Entry<'a>, usize)> {
        self.entries_left.set(self.entries_left.get().checked_sub(1)?);
        Some((unit.entry(offset).ok()?, depth.checked_sub(1)?))
    }

    fn function(&self, unit: UnitRef<Slice<'a>>, offset: UnitOffset, depth: usize) -> Option<String> {
        let (entry, depth) = self.enter(unit, offset, depth)?;
        if let Some(origin) = origin_of(&entry) {
            return self.declarations.at_reference(unit, origin, &|unit, origin| self.function(unit, origin, depth));
        }
        if let Some(mangled) = text_of(unit, &entry, dw::DW_AT_linkage_name) {
            return Some(crate::demangle(&mangled).into_owned());
        }
        let (name, outline) = (name_of(unit, &entry)?, self.outlines.of(unit)?);
        let is_global = !outline.parents.contains_key(&offset);
        // `main`, and functions with C linkage.
        if !outline.has_types || is_global && entry.attr_value(dw::DW_AT_external).is_some() {
            return Some(name);
        }
        let (parameters, is_const) = self.parameters(unit, offset, depth)?;
        let is_template = name.ends_with('>') && !name.starts_with("operator");
        let result = if is_template { self.type_of(unit, &entry, depth)? + " " } else { String::new() };
        let scope = self.scope(unit, offset, &parameters, depth)?;
        Some(format!("{result}{scope}{name}({parameters}){}", if is_const { " const" } else { "" }))
    }

    /// The types of the parameters, and whether the object is const.
    fn parameters(&self, unit: UnitRef<Slice<'a>>, function: UnitOffset, depth: usize) -> Option<(String, bool)> {
        let (mut types, mut is_const) = (Vec::new(), false);
        let mut tree = unit.entries_tree(Some(function)).ok()?;
        let mut children = tree.root().ok()?.children();
        while let Some(child) = children.next().ok()? {
            let entry = child.entry();
            match entry.tag() {
                dw::DW_TAG_formal_parameter if entry.attr_value(dw::DW_AT_artificial).is_some() => {
                    is_const |= self.type_of(unit, entry, depth).is_some_and(|object| object.contains(" const*"));
                }
                dw::DW_TAG_formal_parameter => {
                    types.push(self.type_of(unit, entry, depth)?.trim_end_matches(" const").to_owned());
                }
                dw::DW_TAG_unspecified_parameters => types.push("...".into()),
                _ => {}
            }
        }
        Some((types.join(", "), is_const))
    }

    /// What is around an entry, with `::` after it. A lambda is known by the `parameters` of its call.
    fn scope(&self, unit: UnitRef<Slice<'a>>, inner: UnitOffset, parameters: &str, depth: usize) -> Option<String> {
        match self.outlines.of(unit)?.parents.get(&inner) {
            Some(&parent) => Some(self.qualified(unit, parent, parameters, depth)? + "::"),
            None => Some(String::new()),
        }
    }

    /// The name of a scope.
    fn qualified(
        &self,
        unit: UnitRef<Slice<'a>>,
        offset: UnitOffset,
        parameters: &str,
        depth: usize,
    ) -> Option<String> {
        let (entry, depth) = self.enter(unit, offset, depth)?;
        if entry.tag() == dw::DW_TAG_subprogram {
            return self.function(unit, offset, depth);
        } else if let Some(origin) = origin_of(&entry) {
            return self
                .declarations
                .at_reference(unit, origin, &|unit, at| self.qualified(unit, at, parameters, depth));
        }
        let name = match name_of(unit, &entry) {
            Some(name) => name,
            None if entry.tag() == dw::DW_TAG_namespace => ANONYMOUS.into(),
            None => {
                let outline = self.outlines.of(unit)?;
                let siblings = outline.unnamed.get(&outline.parents.get(&offset).copied()).into_iter().flatten();
                let earlier = siblings.filter(|place| **place < place_of(&entry)).count();
                format!("{{lambda({parameters})#{}}}", earlier + 1)
            }
        };
        Some(self.scope(unit, offset, "", depth)? + &name)
    }

    fn type_of(&self, unit: UnitRef<Slice<'a>>, user: &Entry<'a>, depth: usize) -> Option<String> {
        match user.attr_value(dw::DW_AT_type) {
            None => Some("void".into()),
            // It is in a type unit, and those are not read.
            Some(AttributeValue::DebugTypesRef(_)) => Some("?".into()),
            Some(reference) => {
                self.declarations.at_reference(unit, reference, &|unit, offset| self.type_name(unit, offset, depth))
            }
        }
    }

    fn type_name(&self, unit: UnitRef<Slice<'a>>, offset: UnitOffset, depth: usize) -> Option<String> {
        let (entry, depth) = self.enter(unit, offset, depth)?;
        let suffix = match entry.tag() {
            dw::DW_TAG_base_type | dw::DW_TAG_unspecified_type => return name_of(unit, &entry),
            tag if SCOPES.contains(&tag) => return self.qualified(unit, offset, "", depth),
            dw::DW_TAG_subroutine_type => &format!(" ({})", self.parameters(unit, offset, depth)?.0),
            dw::DW_TAG_pointer_type | dw::DW_TAG_ptr_to_member_type => "*",
            dw::DW_TAG_reference_type => "&",
            dw::DW_TAG_rvalue_reference_type => "&&",
            dw::DW_TAG_const_type => " const",
            dw::DW_TAG_volatile_type => " volatile",
            dw::DW_TAG_array_type => " []",
            _ => "",
        };
        Some(self.type_of(unit, &entry, depth)? + suffix)
    }
}

fn text_of<'a>(unit: UnitRef<Slice<'a>>, entry: &Entry<'a>, attribute: DwAt) -> Option<String> {
    Some(unit.attr_string(entry.attr_value(attribute)?).ok()?.to_string_lossy().into_owned())
}

fn name_of<'a>(unit: UnitRef<Slice<'a>>, entry: &Entry<'a>) -> Option<String> {
    let name = text_of(unit, entry, dw::DW_AT_name)?;
    Some(SPELLINGS.iter().fold(name, |name, (theirs, ours)| name.replace(theirs, ours)))
}
