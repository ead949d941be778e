//! A binary's call frame information: for each address, how to recover the caller's registers.

use std::cell::RefCell;
use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EndianSlice, LittleEndian, RegisterRule, UnwindContext,
    UnwindContextStorage, UnwindExpression, UnwindSection, UnwindTableRow, Vendor,
};

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// DWARF numbers the general registers of x86-64 and arm64 below this.
pub const REGISTER_COUNT: usize = 32;

/// gimli copies the room for a row's rules at each lookup, and by default leaves room for 192. No frame of x86-64 or
/// arm64 saves more than its general and vector registers.
const MAX_SAVED_REGISTERS: usize = 72;
/// As gimli has by default.
const MAX_REMEMBERED_ROWS: usize = 4;

struct Storage;

impl UnwindContextStorage<usize> for Storage {
    type Rules = [(gimli::Register, RegisterRule<usize>); MAX_SAVED_REGISTERS];
    type Stack = [UnwindTableRow<usize, Self>; MAX_REMEMBERED_ROWS];
}

type Context = UnwindContext<usize, Storage>;

#[derive(Default)]
pub struct Section {
    pub address: u64,
    pub bytes: Vec<u8>,
}

/// A value in terms of the callee's registers and the CFA, which is the stack pointer before the call.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Value {
    Unknown,
    Register(u16, i64),
    Cfa(i64),
    AtCfa(i64),
    Expression(Box<[u8]>),
    AtExpression(Box<[u8]>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct FrameRule {
    /// The ELF addresses for which it holds.
    pub addresses: Range<u64>,
    pub(crate) cfa: Value,
    /// Registers that are not listed keep their values.
    pub(crate) registers: Vec<(u16, Value)>,
    pub(crate) return_register: u16,
    /// The "caller" was interrupted, so its address is not a return address.
    pub(crate) is_signal_frame: bool,
}

struct Function {
    start: u64,
    end: u64,
    offset: usize,
}

pub struct CallFrames {
    bases: BaseAddresses,
    eh_frame: (Vec<u8>, Vec<Function>),
    debug_frame: (Vec<u8>, Vec<Function>),
}

fn eh_frame(bytes: &[u8]) -> EhFrame<Slice<'_>> {
    let mut section = EhFrame::new(bytes, LittleEndian);
    section.set_address_size(8);
    // This admits arm64's instruction for signed return addresses, whose code x86-64 does not use.
    section.set_vendor(Vendor::AArch64);
    section
}

fn debug_frame(bytes: &[u8]) -> DebugFrame<Slice<'_>> {
    let mut section = DebugFrame::new(bytes, LittleEndian);
    section.set_address_size(8);
    section.set_vendor(Vendor::AArch64);
    section
}

impl CallFrames {
    /// Takes `.eh_frame` and `.debug_frame` of a 64-bit binary. Either may be empty.
    pub fn new(eh: Section, debug: Section) -> Self {
        let bases = BaseAddresses::default().set_eh_frame(eh.address);
        let eh_functions = index(&eh_frame(&eh.bytes), &bases);
        let debug_functions = index(&debug_frame(&debug.bytes), &bases);
        Self { bases, eh_frame: (eh.bytes, eh_functions), debug_frame: (debug.bytes, debug_functions) }
    }

    /// Where the function starts that holds an ELF address. The tables tell even in a stripped binary.
    pub fn function_start(&self, address: u64) -> Option<u64> {
        Some(self.function_extent(address)?.start)
    }

    /// The same, with its end.
    pub fn function_extent(&self, address: u64) -> Option<Range<u64>> {
        let function = function_at(&self.eh_frame.1, address).or_else(|| function_at(&self.debug_frame.1, address))?;
        Some(function.start..function.end)
    }

    /// The rule at an ELF address.
    pub fn rule(&self, address: u64) -> Option<FrameRule> {
        // It is several kilobytes, and takes longer to make than a rule does.
        thread_local!(static CONTEXT: RefCell<Box<Context>> = RefCell::default());
        CONTEXT.with_borrow_mut(|context| {
            rule(&eh_frame(&self.eh_frame.0), &self.eh_frame.1, &self.bases, context, address)
                .or_else(|| rule(&debug_frame(&self.debug_frame.0), &self.debug_frame.1, &self.bases, context, address))
        })
    }
}

fn index<'a, S: UnwindSection<Slice<'a>>>(section: &S, bases: &BaseAddresses) -> Vec<Function> {
    let mut functions = Vec::new();
    let mut entries = section.entries(bases);
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(entry) = partial.parse(S::cie_from_offset)
        {
            functions.push(Function {
                start: entry.initial_address(),
                end: entry.end_address(),
                offset: entry.offset(),
            });
        }
    }
    functions.sort_unstable_by_key(|function| (function.start, function.end));
    functions
}

fn function_at(functions: &[Function], address: u64) -> Option<&Function> {
    let started = &functions[..functions.partition_point(|function| function.start <= address)];
    started.last().filter(|function| address < function.end)
}

fn rule<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    functions: &[Function],
    bases: &BaseAddresses,
    context: &mut Context,
    address: u64,
) -> Option<FrameRule> {
    let function = function_at(functions, address)?;
    let entry = section.fde_from_offset(bases, function.offset.into(), S::cie_from_offset).ok()?;
    let row = entry.unwind_info_for_address(section, bases, context, address).ok()?;
    let code = |expression: &UnwindExpression<usize>| Some(expression.get(section).ok()?.0.slice().into());
    let cfa = match row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => Value::Register(register.0, *offset),
        CfaRule::Expression(expression) => Value::Expression(code(expression)?),
    };
    let mut registers = Vec::new();
    for (register, rule) in row.registers().filter(|(register, _)| usize::from(register.0) < REGISTER_COUNT) {
        let value = match rule {
            RegisterRule::SameValue => continue,
            RegisterRule::Offset(offset) => Value::AtCfa(*offset),
            RegisterRule::ValOffset(offset) => Value::Cfa(*offset),
            RegisterRule::Register(other) => Value::Register(other.0, 0),
            RegisterRule::Expression(expression) => Value::AtExpression(code(expression)?),
            RegisterRule::ValExpression(expression) => Value::Expression(code(expression)?),
            _ => Value::Unknown,
        };
        registers.push((register.0, value));
    }
    let return_register = entry.cie().return_address_register().0;
    let addresses = row.start_address()..row.end_address();
    Some(FrameRule { addresses, cfa, registers, return_register, is_signal_frame: entry.is_signal_trampoline() })
}
