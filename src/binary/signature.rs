//! A function's parameters from its DWARF, and the registers in which x86-64 passes them.

use std::convert::Infallible;

use gimli::{AttributeValue, DwarfSections, EndianSlice, LittleEndian, Operation, SectionId, UnitOffset};
use iced_x86::Register;
use rustc_hash::FxHashMap;

use crate::{Elf, ElfAddress};

type Bytes<'a> = EndianSlice<'a, LittleEndian>;
type Unit<'a, 'b> = gimli::UnitRef<'a, Bytes<'b>>;
type Entry<'b> = gimli::DebuggingInformationEntry<Bytes<'b>>;

const GENERAL_ARGUMENTS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];
/// The general registers, in the order of their DWARF numbers. `xmm0` and up follow after the return address.
const BY_DWARF_NUMBER: [Register; 16] = {
    use Register::*;
    [RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15]
};
const DWARF_XMM0: u16 = 17;
/// A larger value is passed and returned in memory.
const LARGEST_IN_REGISTERS: u64 = 16;
/// References between entries are followed this far, so that a damaged file cannot make a cycle of them.
const MAX_DEPTH: u32 = 16;

struct Parameter {
    name: String,
    kind: Type,
    /// At the function's first instruction. A slice, say, takes two.
    registers: Vec<Register>,
}

#[derive(Default)]
struct Type {
    name: String,
    size: u64,
    class: Class,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Class {
    Signed,
    /// Pointers too.
    Unsigned,
    Float,
    /// A struct, or anything else.
    #[default]
    Other,
}

/// What part of a general register holds a value. The bits above that may be anything.
#[derive(Clone, Copy)]
pub struct Integer {
    bytes: u64,
    is_signed: bool,
}

impl Integer {
    pub const WHOLE_REGISTER: Self = Self { bytes: 8, is_signed: true };

    pub fn in_register(self, register: u64) -> i64 {
        let unused = 64 - 8 * self.bytes;
        if self.is_signed { (register << unused) as i64 >> unused } else { (register << unused >> unused) as i64 }
    }
}

impl Type {
    fn integer(&self) -> Option<Integer> {
        let is_integer = matches!(self.class, Class::Signed | Class::Unsigned) && (1..=8).contains(&self.size);
        is_integer.then_some(Integer { bytes: self.size, is_signed: self.class == Class::Signed })
    }
}

pub struct Signature {
    parameters: Vec<Parameter>,
    /// `None` for `void`.
    result: Option<Type>,
    is_variadic: bool,
    /// The result is stored through a pointer, which the caller passes before the first argument.
    pub has_result_pointer: bool,
}

impl Signature {
    /// `None` if the file has no DWARF for a function at this address, or only lines.
    pub fn of(elf: &Elf, entry: ElfAddress) -> Option<Self> {
        Self::of_each(elf, &[entry]).remove(&entry)
    }

    /// The same for many functions, whose addresses are in order.
    pub fn of_each(elf: &Elf, entries: &[ElfAddress]) -> FxHashMap<ElfAddress, Self> {
        let Ok(sections) =
            DwarfSections::load(|id: SectionId| Ok::<_, Infallible>(elf.section(id.name()).unwrap_or_default()));
        let dwarf = sections.borrow(|bytes| EndianSlice::new(bytes, LittleEndian));
        let (mut headers, mut found) = (dwarf.units(), FxHashMap::default());
        while found.len() < entries.len()
            && let Ok(Some(header)) = headers.next()
            && let Ok(unit) = dwarf.unit(header)
        {
            let unit = unit.unit_ref(&dwarf);
            if unit.unit_ranges().is_ok_and(|ranges| held_by(ranges, entries).next().is_some()) {
                let functions = functions_in(unit, entries).unwrap_or_default().into_iter();
                found.extend(functions.filter_map(|(entry, offset)| Some((entry, Self::read(unit, offset, entry)?))));
            }
        }
        found
    }

    fn read(unit: Unit, function: UnitOffset, entry: ElfAddress) -> Option<Self> {
        let mut tree = unit.entries_tree(Some(function)).ok()?;
        let root = tree.root().ok()?;
        let has_result = attribute(unit, root.entry(), gimli::DW_AT_type, 0).is_some();
        let result = has_result.then(|| type_of(unit, root.entry(), 0).unwrap_or_default());
        let has_result_pointer = result.as_ref().is_some_and(|result| result.size > LARGEST_IN_REGISTERS);
        let mut signature = Self { parameters: Vec::new(), result, is_variadic: false, has_result_pointer };
        let mut children = root.children();
        while let Some(child) = children.next().ok()? {
            let child = child.entry();
            signature.is_variadic |= child.tag() == gimli::DW_TAG_unspecified_parameters;
            if child.tag() == gimli::DW_TAG_formal_parameter {
                signature.parameters.push(Parameter {
                    name: name_of(unit, child).unwrap_or_default(),
                    kind: type_of(unit, child, 0).unwrap_or_default(),
                    registers: registers_at(unit, child, entry).unwrap_or_default(),
                });
            }
        }
        if signature.parameters.iter().all(|parameter| parameter.registers.is_empty()) {
            signature.assign_by_convention();
        }
        Some(signature)
    }

    /// Unoptimized code is described only where it has stored its arguments, so the calling convention must tell.
    fn assign_by_convention(&mut self) {
        let mut general = GENERAL_ARGUMENTS.into_iter().skip(usize::from(self.has_result_pointer));
        let mut vectors = (0u32..8).map(|number| Register::XMM0 + number);
        for parameter in &mut self.parameters {
            parameter.registers = match parameter.kind.size {
                // Where a larger one goes depends on the language, and so do the registers of those after it.
                size if size > LARGEST_IN_REGISTERS => return,
                _ if parameter.kind.class == Class::Float => vectors.next().into_iter().collect(),
                size => general.by_ref().take(size.div_ceil(8) as usize).collect(),
            };
        }
    }

    /// What the six argument registers hold, and then `rax` at the return. An unused one is `None`. There is no answer for
    /// a function that takes or gives a struct, or whose arguments the compiler has rearranged.
    pub fn integers(&self) -> Option<[Option<Integer>; 7]> {
        let unused = self.is_variadic.then_some(Integer::WHOLE_REGISTER);
        let mut all = [unused; 7];
        let general = self.parameters.iter().filter(|parameter| parameter.kind.class != Class::Float);
        for ((parameter, register), integer) in general.zip(GENERAL_ARGUMENTS).zip(&mut all) {
            if parameter.registers.iter().any(|own| *own != register) {
                return None;
            }
            *integer = Some(parameter.kind.integer()?);
        }
        all[6] = match &self.result {
            Some(result) if result.class != Class::Float => Some(result.integer()?),
            _ => None,
        };
        Some(all)
    }

    /// Whether the function takes nothing at all.
    pub fn is_empty(&self) -> bool {
        self.parameters.is_empty() && !self.is_variadic && !self.has_result_pointer
    }

    /// What is passed in a register, such as ``the second word of `bytes`, of type `&[u8]` ``.
    pub fn describe(&self, register: Register) -> Option<String> {
        if self.has_result_pointer && register == Register::RDI {
            return Some("the pointer to its result".into());
        }
        let Parameter { name, kind, registers } =
            self.parameters.iter().find(|parameter| parameter.registers.contains(&register))?;
        let is_slice = kind.name.starts_with('&') || kind.name.starts_with("[]") || kind.name == "string";
        let part = match registers.iter().position(|own| *own == register)? {
            _ if registers.len() == 1 && kind.size <= 8 => "",
            1 if is_slice => "the length of ",
            _ => "a part of ",
        };
        Some(format!("{part}`{name}`, of type `{}`", kind.name))
    }
}

/// Those of `addresses`, which are in order, that lie in any of `ranges`.
fn held_by(mut ranges: gimli::RangeIter<Bytes>, addresses: &[ElfAddress]) -> impl Iterator<Item = ElfAddress> {
    std::iter::from_fn(move || ranges.next().ok()?).flat_map(|range| {
        let later = &addresses[addresses.partition_point(|address| address.0 < range.begin)..];
        later.iter().copied().take_while(move |address| address.0 < range.end)
    })
}

/// The innermost function of a unit around each of `addresses`, which are in order.
fn functions_in(unit: Unit, addresses: &[ElfAddress]) -> Option<FxHashMap<ElfAddress, UnitOffset>> {
    let (mut entries, mut functions, mut has_types) = (unit.entries(), FxHashMap::default(), false);
    while let Some(entry) = entries.next_dfs().ok()? {
        has_types |= entry.tag() == gimli::DW_TAG_base_type;
        if entry.tag() == gimli::DW_TAG_subprogram {
            functions.extend(held_by(unit.die_ranges(entry).ok()?, addresses).map(|at| (at, entry.offset())));
        }
    }
    // Debug information of lines only has functions too, but never their parameters.
    has_types.then_some(functions)
}

/// An attribute of an entry, or of the declaration or the abstract instance that it completes.
fn attribute<'b>(
    unit: Unit<'_, 'b>,
    entry: &Entry<'b>,
    name: gimli::DwAt,
    depth: u32,
) -> Option<AttributeValue<Bytes<'b>>> {
    entry.attr_value(name).or_else(|| {
        let origin = entry.attr_value(gimli::DW_AT_abstract_origin).or(entry.attr_value(gimli::DW_AT_specification))?;
        attribute(unit, &referred(unit, origin, depth)?, name, depth + 1)
    })
}

fn referred<'b>(unit: Unit<'_, 'b>, reference: AttributeValue<Bytes<'b>>, depth: u32) -> Option<Entry<'b>> {
    let offset: UnitOffset = match reference {
        _ if depth > MAX_DEPTH => return None,
        AttributeValue::UnitRef(offset) => offset,
        AttributeValue::DebugInfoRef(offset) => offset.to_unit_offset(&unit.header)?,
        _ => return None,
    };
    unit.entry(offset).ok()
}

fn name_of<'b>(unit: Unit<'_, 'b>, entry: &Entry<'b>) -> Option<String> {
    Some(unit.attr_string(attribute(unit, entry, gimli::DW_AT_name, 0)?).ok()?.to_string_lossy().into_owned())
}

/// The type of a parameter, of a function's result, or that another type is made from.
fn type_of<'b>(unit: Unit<'_, 'b>, entry: &Entry<'b>, depth: u32) -> Option<Type> {
    let kind = referred(unit, attribute(unit, entry, gimli::DW_AT_type, 0)?, depth)?;
    let (name, inner) = (name_of(unit, &kind), || {
        type_of(unit, &kind, depth + 1).unwrap_or(Type { name: "void".into(), ..Type::default() })
    });
    let pointer = |mark: &str| Type {
        name: name.clone().unwrap_or_else(|| format!("{} {mark}", inner().name)),
        size: 8,
        class: Class::Unsigned,
    };
    Some(match kind.tag() {
        gimli::DW_TAG_pointer_type => pointer("*"),
        gimli::DW_TAG_reference_type | gimli::DW_TAG_rvalue_reference_type => pointer("&"),
        gimli::DW_TAG_const_type => Type { name: format!("const {}", inner().name), ..inner() },
        gimli::DW_TAG_typedef => Type { name: name?, ..inner() },
        gimli::DW_TAG_volatile_type | gimli::DW_TAG_restrict_type => inner(),
        _ => Type {
            name: name.unwrap_or_else(|| "unnamed".into()),
            size: kind.attr_value(gimli::DW_AT_byte_size).and_then(|size| size.udata_value()).unwrap_or(0),
            class: match kind.attr_value(gimli::DW_AT_encoding) {
                Some(AttributeValue::Encoding(gimli::DW_ATE_float)) => Class::Float,
                Some(AttributeValue::Encoding(gimli::DW_ATE_signed | gimli::DW_ATE_signed_char)) => Class::Signed,
                Some(AttributeValue::Encoding(
                    gimli::DW_ATE_unsigned | gimli::DW_ATE_unsigned_char | gimli::DW_ATE_boolean | gimli::DW_ATE_UTF,
                )) => Class::Unsigned,
                _ if kind.tag() == gimli::DW_TAG_enumeration_type => inner().class,
                _ => Class::Other,
            },
        },
    })
}

/// The registers that the location of a parameter names at an address.
fn registers_at<'b>(unit: Unit<'_, 'b>, parameter: &Entry<'b>, address: ElfAddress) -> Option<Vec<Register>> {
    let expression = match parameter.attr_value(gimli::DW_AT_location)? {
        AttributeValue::Exprloc(expression) => expression,
        list => {
            let mut locations = unit.attr_locations(list).ok()??;
            let mut all = std::iter::from_fn(|| locations.next().ok()?);
            all.find(|location| (location.range.begin..location.range.end).contains(&address.0))?.data
        }
    };
    let mut operations = expression.operations(unit.encoding());
    let register = |operation| match operation {
        Operation::Register { register: gimli::Register(number) } => match number.checked_sub(DWARF_XMM0) {
            Some(vector) => (vector < 16).then(|| Register::XMM0 + u32::from(vector)),
            None => BY_DWARF_NUMBER.get(usize::from(number)).copied(),
        },
        _ => None,
    };
    Some(std::iter::from_fn(|| operations.next().ok()?).filter_map(register).collect())
}
