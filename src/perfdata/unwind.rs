//! Walks the copy of a user stack that a sample holds.
//!
//! It follows every general register and signal frames, and tells a stack that ended from one that broke off.

use std::cell::Cell;

use gimli::{Encoding, EndianSlice, EvaluationResult, Expression, Format, LittleEndian, Location};

use crate::call_frames::{FrameRule, REGISTER_COUNT, Value};
use crate::cursor::Cursor;
use crate::frames::CodeAddress;
use crate::record::Mode;
use crate::sample::Details;

/// A copy holds at most 64 KiB, and a frame takes at least 8 bytes of it.
const MAX_FRAMES: u32 = 8192;
/// perf and DWARF have the same number for it.
const ARM64_LINK_REGISTER: u16 = 30;
/// DWARF's number for the return address, and for the instruction pointer.
const X86_64_RETURN_ADDRESS: u16 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Architecture {
    X86_64,
    Arm64,
}

impl Architecture {
    /// From the name that `uname -m` gives.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "x86_64" => Some(Self::X86_64),
            "aarch64" | "arm64" => Some(Self::Arm64),
            _ => None,
        }
    }

    /// The `sample_regs_user` that unwinding needs.
    pub fn register_mask(self) -> u64 {
        match self {
            Self::X86_64 => 0xff_0fff,
            Self::Arm64 => (1 << 33) - 1,
        }
    }

    /// The stack pointer and then the program counter, as a `sample_regs_user`.
    pub fn position_mask(self) -> u64 {
        0b11 << (self.program_counter() - 1)
    }

    /// The register that holds a function's return address when it is entered, as a `sample_regs_user`.
    pub fn link_register_mask(self) -> Option<u64> {
        match self {
            Self::X86_64 => None,
            Self::Arm64 => Some(1 << ARM64_LINK_REGISTER),
        }
    }

    /// For a recording that does not name its machine, as an unfinished one does not.
    fn guess(register_mask: u64) -> Option<Self> {
        [Self::Arm64, Self::X86_64]
            .into_iter()
            .find(|guess| register_mask & guess.register_mask() == guess.register_mask())
    }

    /// perf's number for the program counter.
    fn program_counter(self) -> u32 {
        match self {
            Self::X86_64 => 8,
            Self::Arm64 => 32,
        }
    }

    fn dwarf_number(self, perf_number: u32) -> Option<u16> {
        match (self, perf_number) {
            (Self::X86_64, 0..=8) => Some([0, 3, 2, 1, 4, 5, 6, 7, 16][perf_number as usize]),
            (Self::X86_64, 16..=23) => Some(perf_number as u16 - 8),
            (Self::Arm64, 0..=31) => Some(perf_number as u16),
            _ => None,
        }
    }

    /// DWARF's numbers for the stack pointer and the frame pointer.
    fn pointers(self) -> (u16, u16) {
        match self {
            Self::X86_64 => (7, 6),
            Self::Arm64 => (31, 29),
        }
    }
}

impl FrameRule {
    /// For x86-64 code without call frame information, whose return address lies `size` bytes above the stack pointer.
    /// If the frame `is_linked`, the caller's frame pointer lies just below that. Otherwise it is still in its register.
    pub fn of_frame_size(address: u64, size: u64, is_linked: bool) -> Self {
        const RETURN_ADDRESS_BYTES: i64 = 8;
        let (stack_pointer, frame_pointer) = Architecture::X86_64.pointers();
        let mut registers = vec![(X86_64_RETURN_ADDRESS, Value::AtCfa(-RETURN_ADDRESS_BYTES))];
        if is_linked {
            registers.push((frame_pointer, Value::AtCfa(-2 * RETURN_ADDRESS_BYTES)));
        }
        Self {
            addresses: address..address.saturating_add(1),
            cfa: Value::Register(stack_pointer, (size as i64).wrapping_add(RETURN_ADDRESS_BYTES)),
            registers,
            return_register: X86_64_RETURN_ADDRESS,
            is_signal_frame: false,
        }
    }

    /// Whether the frame pointer points to this function's own frame. If not, a chain of them skips its caller.
    pub fn is_linked(&self, architecture: Architecture) -> bool {
        let frame_pointer = architecture.pointers().1;
        let is_saved = |register| self.registers.iter().any(|(number, _)| *number == register);
        match (architecture, &self.cfa) {
            _ if self.is_signal_frame => false,
            // GCC goes on describing the frame by the stack pointer there, even once it has linked it.
            (Architecture::Arm64, _) => is_saved(frame_pointer) && is_saved(ARM64_LINK_REGISTER),
            (Architecture::X86_64, Value::Register(base, _)) => *base == frame_pointer,
            // A function that aligns its stack finds its frame through the frame pointer.
            (Architecture::X86_64, Value::Expression(code)) => code
                .first()
                .is_some_and(|&operation| u16::from(operation) == u16::from(gimli::DW_OP_breg0.0) + frame_pointer),
            (Architecture::X86_64, _) => false,
        }
    }
}

#[derive(Clone, Copy)]
struct Registers {
    values: [u64; REGISTER_COUNT],
    known: u32,
}

impl Registers {
    const UNKNOWN: Self = Self { values: [0; REGISTER_COUNT], known: 0 };

    fn get(&self, number: u16) -> Option<u64> {
        self.values.get(usize::from(number)).copied().filter(|_| self.known >> number & 1 == 1)
    }

    fn set(&mut self, number: u16, value: Option<u64>) {
        self.values[usize::from(number)] = value.unwrap_or(0);
        self.known = self.known & !(1 << number) | u32::from(value.is_some()) << number;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Caller,
    /// The frame is marked as the thread's first.
    Outermost,
    /// The copy ended, or the rules ran out.
    Lost,
}

pub struct Unwinder<'a> {
    architecture: Architecture,
    registers: Registers,
    frame: CodeAddress,
    stack: &'a [u8],
    stack_start: u64,
    /// The frame pointer at the sample, from which the kernel's chain starts.
    first_link: Option<u64>,
    depth: u32,
    has_read_past_copy: Cell<bool>,
}

impl<'a> Unwinder<'a> {
    /// `None` unless the sample holds the registers and stack of a 64-bit program. `machine` is as `uname -m` names it.
    #[inline(always)]
    pub fn new(machine: Option<&str>, details: &Details<'a>) -> Option<Self> {
        Self::of_copy(machine, details, details.user_stack?)
    }

    fn of_copy(machine: Option<&str>, details: &Details<'a>, stack: &'a [u8]) -> Option<Self> {
        let architecture = machine.map_or_else(|| Architecture::guess(details.register_mask), Architecture::named)?;
        let (registers, address) = Self::registers_of(architecture, details);
        Self::start(architecture, registers, address?, stack)
    }

    /// For the first steps from the sampled `address`, with what a sample has beside its chain of frame pointers: the
    /// top of the stack, or the link register.
    pub fn of_leaf(architecture: Architecture, details: &Details<'a>, address: u64) -> Option<Self> {
        /// The steps go by distances from the stack pointer, so any value will do for it.
        const ANY_STACK_POINTER: u64 = 1 << 32;
        let (mut registers, _) = Self::registers_of(architecture, details);
        if registers.known == 0 && details.user_stack.is_none() {
            return None;
        }
        let stack_pointer = architecture.pointers().0;
        registers.set(stack_pointer, registers.get(stack_pointer).or(Some(ANY_STACK_POINTER)));
        if architecture == Architecture::X86_64 {
            // The rule for a PLT entry depends on it.
            registers.set(X86_64_RETURN_ADDRESS, Some(address));
        }
        Self::start(architecture, registers, address, details.user_stack.unwrap_or_default())
    }

    /// With the program counter.
    fn registers_of(architecture: Architecture, details: &Details) -> (Registers, Option<u64>) {
        let (mut registers, mut address) = (Registers::UNKNOWN, None);
        let numbers = (0..64).filter(|number| details.register_mask >> number & 1 == 1);
        for (value, number) in details.registers.iter().zip(numbers) {
            if number == architecture.program_counter() {
                address = Some(value);
            }
            if let Some(number) = architecture.dwarf_number(number) {
                registers.set(number, Some(value));
            }
        }
        (registers, address)
    }

    fn start(architecture: Architecture, registers: Registers, address: u64, stack: &'a [u8]) -> Option<Self> {
        let frame = CodeAddress { mode: Mode::User, address, is_return: false };
        let stack_start = registers.get(architecture.pointers().0)?;
        Some(Self {
            architecture,
            registers,
            frame,
            stack,
            stack_start,
            first_link: registers.get(architecture.pointers().1),
            depth: 0,
            has_read_past_copy: Cell::new(false),
        })
    }

    /// Whether a larger copy would have let it go on.
    pub fn has_read_past_copy(&self) -> bool {
        self.has_read_past_copy.get()
    }

    /// How many callers the kernel's chain of frame pointers has up to this frame, which must keep a frame pointer.
    /// `None` unless the copy shows that the chain passes through it.
    pub fn position_in_chain(&self) -> Option<usize> {
        let (own, mut link) = (self.registers.get(self.architecture.pointers().1)?, self.first_link?);
        let mut position = 0;
        while link != own {
            let (next, return_address) = (self.read(link)?, self.read(link.checked_add(8)?)?);
            // Only the last link may lead down, as from Go's system stack to a goroutine's.
            if (next <= link && next != own) || return_address == 0 {
                return None;
            }
            (link, position) = (next, position + 1);
        }
        Some(position)
    }

    pub fn frame(&self) -> CodeAddress {
        self.frame
    }

    /// Whether this rule needs the frame pointer, and neither the sample nor a callee's frame had it.
    pub fn lacks_frame_pointer(&self, rule: &FrameRule) -> bool {
        let frame_pointer = self.architecture.pointers().1;
        matches!(rule.cfa, Value::Register(base, _) if base == frame_pointer)
            && self.registers.get(frame_pointer).is_none()
    }

    /// Says how far above the stack pointer the frame pointer is.
    pub fn place_frame_pointer(&mut self, distance: u64) {
        let (stack_pointer, frame_pointer) = self.architecture.pointers();
        self.registers.set(frame_pointer, self.registers.get(stack_pointer).map(|top| top.wrapping_add(distance)));
    }

    /// Moves to the caller. Without a rule for this frame, as in JIT code, it tries the frame pointer.
    pub fn step(&mut self, rule: Option<&FrameRule>) -> Step {
        let is_outermost = |rule: &FrameRule| {
            rule.registers
                .iter()
                .any(|(number, value)| *number == rule.return_register && matches!(value, Value::Unknown))
        };
        if rule.is_some_and(is_outermost) {
            return Step::Outermost;
        }
        let caller = rule.map_or_else(|| self.follow_frame_pointer(), |rule| self.follow_rule(rule));
        let Some((registers, mut address)) = caller else { return Step::Lost };
        if self.architecture == Architecture::Arm64 {
            // Pointer authentication signs return addresses in their upper bits.
            address &= (1 << 48) - 1;
        }
        let stack_pointer = self.architecture.pointers().0;
        let is_signal_frame = rule.is_some_and(|rule| rule.is_signal_frame);
        let (before, after) = (self.registers.get(stack_pointer), registers.get(stack_pointer));
        // Only an interrupted function can have left the stack pointer where its caller had it.
        let advanced = after > before || after == before && !self.frame.is_return || is_signal_frame;
        self.depth += 1;
        if address == 0 || !advanced || self.depth > MAX_FRAMES {
            return Step::Lost;
        }
        self.registers = registers;
        self.frame = CodeAddress { mode: Mode::User, address, is_return: !is_signal_frame };
        Step::Caller
    }

    fn follow_rule(&self, rule: &FrameRule) -> Option<(Registers, u64)> {
        let cfa = self.value(&rule.cfa, None)?;
        let mut caller = self.registers;
        caller.set(self.architecture.pointers().0, Some(cfa));
        for (number, value) in &rule.registers {
            // In an epilogue the rule may still name a slot that was popped, and so is not in the copy.
            let is_restored =
                matches!(value, Value::AtCfa(offset) if cfa.wrapping_add_signed(*offset) < self.stack_start);
            if !is_restored {
                caller.set(*number, self.value(value, Some(cfa)));
            }
        }
        Some((caller, caller.get(rule.return_register)?))
    }

    fn follow_frame_pointer(&self) -> Option<(Registers, u64)> {
        let (stack_pointer, frame_pointer) = self.architecture.pointers();
        let frame = self.registers.get(frame_pointer)?;
        let mut caller = Registers::UNKNOWN;
        caller.set(frame_pointer, Some(self.read(frame)?));
        caller.set(stack_pointer, frame.checked_add(16));
        Some((caller, self.read(frame.checked_add(8)?)?))
    }

    fn read(&self, address: u64) -> Option<u64> {
        /// Anything further from the stack pointer is no address in its stack.
        const LARGEST_STACK_BYTES: u64 = 1 << 30;
        let offset = address.checked_sub(self.stack_start).filter(|offset| *offset < LARGEST_STACK_BYTES)?;
        let word = self.stack.get(offset as usize..).and_then(|rest| Cursor(rest).u64());
        self.has_read_past_copy.set(self.has_read_past_copy.get() || word.is_none());
        word
    }

    fn value(&self, value: &Value, cfa: Option<u64>) -> Option<u64> {
        match value {
            Value::Unknown => None,
            Value::Register(number, offset) => Some(self.registers.get(*number)?.wrapping_add_signed(*offset)),
            Value::Cfa(offset) => Some(cfa?.wrapping_add_signed(*offset)),
            Value::AtCfa(offset) => self.read(cfa?.wrapping_add_signed(*offset)),
            Value::Expression(code) => self.evaluate(code, cfa),
            Value::AtExpression(code) => self.read(self.evaluate(code, cfa)?),
        }
    }

    fn evaluate(&self, code: &[u8], cfa: Option<u64>) -> Option<u64> {
        let encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 4 };
        let mut evaluation = Expression(EndianSlice::new(code, LittleEndian)).evaluation(encoding);
        evaluation.set_max_iterations(256);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    evaluation.resume_with_memory(gimli::Value::Generic(self.read(address)?))
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(gimli::Value::Generic(self.registers.get(register.0)?))
                }
                _ => return None,
            };
        }
        match evaluation.as_result().first()?.location {
            Location::Address { address } => Some(address),
            _ => None,
        }
    }
}
