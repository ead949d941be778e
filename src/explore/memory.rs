//! The address space of a path: the binary, the stack, and the cells laid out behind pointers.

use std::ops::Range;

use iced_x86::{Instruction, Register};
use perfql_binary::{ElfAddress, Relocation};

use crate::machine::{Decision, Machine, Step};
use crate::state::Event;
use crate::term::{Op, Shape, Term, mask};

/// The memory behind pointers that exploration has laid out. Each pointer has a block to itself.
pub const CELLS: Range<u64> = 0x500_0000_0000..0x500_4000_0000;
pub const CELL_BLOCK: u64 = 0x10_0000;
/// The room before a pointer's target, for code that steps backwards.
const BLOCK_MARGIN: u64 = 0x1000;
/// The bytes between two pointers that bound a range, until a path needs another length.
const SHORT_RANGE: u64 = 48;
pub const STACK: Range<u64> = 0x7ffd_0000_0000..0x7ffd_0080_0000;
/// Where the target's return address is. Arguments that are passed on the stack follow it.
pub const ENTRY_STACK_POINTER: u64 = STACK.end - 0x1_0008;
/// Stand-ins for the addresses of what other binaries define.
pub const IMPORTS: Range<u64> = 0x6000_0000_0000..0x7000_0000_0000;
pub const IMPORT_SPACING: u64 = 0x10_0000;
const USER_SPACE: Range<u64> = 0x1_0000..0x8000_0000_0000;
/// Stands for `fs`. The binary's thread-local variables end here, and the C library's record of the thread begins.
const THREAD_POINTER: u64 = 0x7ffc_0000_0000;
pub const THREAD: Range<u64> = THREAD_POINTER - 0x4000_0000..THREAD_POINTER + 0x900;
/// The words of that record that hold its own address, and the stack's canary.
const THREAD_SELF: [u64; 2] = [THREAD_POINTER, THREAD_POINTER + 0x10];
const CANARY: u64 = THREAD_POINTER + 0x28;
/// How far a 32-bit index can lead.
const INDEX_REACH: u64 = 1 << 37;
const MAX_CELLS: u32 = 1024;
const MAX_TABLE_ENTRIES: usize = 256;
const RANGE_DEPTH: u32 = 12;

/// The values `low, low + 2^shift, ...` up to `high`.
#[derive(Clone, Copy)]
struct Span {
    low: u128,
    high: u128,
    shift: u32,
}

impl Machine<'_> {
    pub fn split_offset(&self, address: Term) -> (Term, u64) {
        let t = self.terms;
        match t.shape(address) {
            Shape::Constant(offset) => (t.zero(64), offset as u64),
            Shape::Binary(Op::Add, base, offset) => {
                t.value(offset).map_or((address, 0), |offset| (base, offset as u64))
            }
            _ => (address, 0),
        }
    }

    pub fn in_image(&self, address: u64) -> bool {
        self.image.contains(self.elf_address(address))
    }

    fn is_laid_out(&self, address: u64) -> bool {
        (CELLS.start..CELLS.start + self.state.pointers * CELL_BLOCK).contains(&address)
            || STACK.contains(&address)
            || THREAD.contains(&address)
            || self.in_image(address)
            || self.state.memory.get(address).is_some()
    }

    pub fn new_block(&mut self) -> u64 {
        self.state.pointers += 1;
        CELLS.start + (self.state.pointers - 1) * CELL_BLOCK + BLOCK_MARGIN
    }

    /// The input that `address` is an offset from: a loaded value rather than an argument, or else the first argument.
    fn pointer_in(&mut self, address: Term, depth: u32) -> Option<Term> {
        let depth = depth.checked_sub(1)?;
        match self.terms.shape(address) {
            Shape::Input { .. } => Some(address).filter(|input| !self.state.fixed.contains_key(input)),
            Shape::Binary(Op::Sub | Op::And | Op::Or, base, _) => self.pointer_in(base, depth),
            Shape::Binary(Op::Add, a, b) => [self.pointer_in(a, depth), self.pointer_in(b, depth)]
                .into_iter()
                .flatten()
                .min_by_key(|input| (self.state.arguments.contains(input), *input)),
            Shape::Select(condition, yes, no) => {
                let chosen = if self.evaluate(condition) == 1 { yes } else { no };
                self.pointer_in(chosen, depth)
            }
            _ => None,
        }
    }

    /// The free inputs that the path has measured `pointer` against: most likely the other end of a range.
    fn compared_with(&self, pointer: Term) -> Vec<Term> {
        let t = self.terms;
        let other = |part| match t.shape(part) {
            Shape::Binary(Op::Eq | Op::Ult | Op::Sub, a, b) if a == pointer => Some(b),
            Shape::Binary(Op::Eq | Op::Ult | Op::Sub, a, b) if b == pointer => Some(a),
            _ => None,
        };
        let is_free =
            |term: &Term| matches!(t.shape(*term), Shape::Input { .. }) && !self.state.fixed.contains_key(term);
        let recent = &self.state.facts[self.state.facts.len().saturating_sub(8)..];
        t.parts(recent).into_iter().filter_map(other).filter(is_free).collect()
    }

    /// Gives memory of its own to the input that `address` comes from, unless it already points somewhere.
    pub fn lay_out(&mut self, address: Term) -> Step {
        let (t, (_, offset)) = (self.terms, self.split_offset(address));
        let value = self.evaluate(address) as u64;
        if self.is_laid_out(value) || t.value(address).is_some() {
            return Ok(());
        }
        if self.is_laid_out(offset) || offset > u64::from(u32::MAX) && USER_SPACE.contains(&offset) {
            let is_near = t.ult(t.sub(address, t.constant(offset, 64)), t.constant(CELL_BLOCK / 2, 64));
            return if self.require(is_near, &[]) { Ok(()) } else { Err("index out of bounds".into()) };
        }
        let pointer = self.pointer_in(address, RANGE_DEPTH).ok_or("address that no pointer explains")?;
        let block = self.new_block();
        let distance = t.sub(pointer, t.constant(block, 64));
        let ends = self.compared_with(pointer).into_iter().map(|end| (end, block + SHORT_RANGE));
        let hints: Vec<(Term, u64)> = ends.chain([(pointer, block)]).collect();
        // The path may have found that the pointer is not aligned.
        let placed = self.require(t.is_zero(distance), &hints)
            || self.require(t.ult(distance, t.constant(BLOCK_MARGIN, 64)), &[(pointer, block + value % BLOCK_MARGIN)]);
        if !placed {
            return Err("invalid address".into());
        }
        let value = self.evaluate(pointer) as u64;
        self.require(t.eq(pointer, t.constant(value, 64)), &[]);
        self.state.fixed.insert(pointer, value);
        Ok(())
    }

    /// One address for a term that is not unknown.
    fn locate(&mut self, address: Term) -> Step<u64> {
        let (base, offset) = self.split_offset(address);
        if self.terms.value(self.settled(base)).is_none() {
            self.lay_out(address)?;
        }
        let located = self.choose(self.settled(base), Decision::Index)?.wrapping_add(offset);
        // What lies far past a block, the binary or the stack is not the same from one run to the next.
        let homes = [CELLS.start, STACK.start, self.bias].into_iter().filter(|home| *home != 0);
        let is_astray = homes.map(|home| located.abs_diff(home)).any(|distance| distance < INDEX_REACH);
        if is_astray && !CELLS.contains(&located) && !self.is_laid_out(located) {
            return Err("index out of bounds".into());
        }
        if USER_SPACE.contains(&located) { Ok(located) } else { Err("invalid address".into()) }
    }

    /// The values that `term` can have, as far as its shape and the path's range checks show.
    fn span(&self, term: Term, depth: u32) -> Span {
        let t = self.terms;
        let up_to = |high| Span { low: 0, high, shift: 0 };
        let any = up_to(mask(t.width(term).min(64)));
        let of =
            |operand| if depth == 0 { up_to(mask(t.width(operand).min(64))) } else { self.span(operand, depth - 1) };
        let span = match t.shape(term) {
            _ if t.width(term) > 64 => return up_to(u128::MAX >> 1),
            Shape::Constant(value) => return Span { low: value, high: value, shift: 64 },
            Shape::ZeroExtend(a) | Shape::Extract { of: a, low: 0 } => of(a),
            Shape::SignExtend(a) => Some(of(a)).filter(|span| span.high <= mask(t.width(a)) >> 1).unwrap_or(any),
            Shape::Binary(op, a, b) => match (op, of(a), t.value(b)) {
                (Op::Add, a, _) => {
                    let b = of(b);
                    Span { low: a.low + b.low, high: a.high + b.high, shift: a.shift.min(b.shift) }
                }
                (Op::Shl, a, Some(by @ ..32)) => {
                    Span { low: a.low << by, high: a.high << by, shift: (a.shift + by as u32).min(64) }
                }
                (Op::Lshr, a, Some(by @ ..64)) => up_to(a.high >> by),
                (Op::And, _, Some(bits)) => Span { low: 0, high: bits, shift: bits.trailing_zeros().min(64) },
                (Op::Urem, _, Some(divisor @ 1..)) => up_to(divisor - 1),
                _ => any,
            },
            _ => any,
        };
        let span = if span.high > any.high { any } else { span };
        let limit = |fact: &Term| match t.shape(*fact) {
            Shape::Binary(Op::Ult, a, b) if a == term => t.value(b)?.checked_sub(1),
            Shape::Not(inner) => match t.shape(inner) {
                Shape::Binary(Op::Ult, a, b) if b == term => t.value(a),
                _ => None,
            },
            _ => None,
        };
        let checked = self.state.facts.iter().rev().take(8).filter_map(limit);
        Span { high: checked.fold(span.high, u128::min).max(span.low), ..span }
    }

    /// A load from the start of a constant table, as one term for every index. Later entries are left to a fork.
    fn load_from_table(&mut self, address: Term, size: u64) -> Step<Option<Term>> {
        let (t, (index, table)) = (self.terms, self.split_offset(address));
        if !self.in_image(table) || t.value(self.settled(index)).is_some() {
            return Ok(None);
        }
        let Span { low, high, shift } = self.span(index, RANGE_DEPTH);
        let offsets = (0..=(high - low) >> shift).take(MAX_TABLE_ENTRIES).map(|entry| (low + (entry << shift)) as u64);
        let entry = |offset: u64| {
            let at = table.wrapping_add(offset);
            let (value, writable) = self.initial(at, size)?;
            (!t.is_unknown(value) && (!writable || self.is_pristine(at, size))).then(|| (t.constant(offset, 64), value))
        };
        let entries: Vec<(Term, Term)> = offsets.map_while(entry).collect();
        let Some(((last, value), others)) = entries.split_last() else { return Ok(None) };
        if entries.len() as u128 <= (high - low) >> shift
            && !self.decide(t.not(t.ult(*last, index)), Decision::Index)?
        {
            return Ok(None);
        }
        Ok(Some(others.iter().rfold(*value, |rest, (offset, entry)| t.select(t.eq(index, *offset), *entry, rest))))
    }

    fn is_pristine(&self, address: u64, size: u64) -> bool {
        self.initial_globals
            && !self.state.clobbered
            && (0..size).all(|at| self.state.memory.get(address + at).is_none())
    }

    /// What the loader leaves at `address`, and whether the program can change it.
    fn initial(&self, address: u64, size: u64) -> Option<(Term, bool)> {
        if !THREAD.contains(&address) {
            return self.in_file(self.elf_address(address), size);
        }
        let (t, width, locals) = (self.terms, size as u32 * 8, self.image.thread_locals());
        let offset = address.wrapping_sub(THREAD_POINTER.wrapping_sub(locals.size));
        let touches = |word: &u64| address < word + 8 && *word < address + size;
        Some(match address {
            CANARY if size == 8 => (self.canary, false),
            _ if size == 8 && THREAD_SELF.contains(&address) => (t.constant(THREAD_POINTER, 64), false),
            _ if touches(&CANARY) || THREAD_SELF.iter().any(touches) => (t.unknown(width), false),
            THREAD_POINTER.. => (t.unknown(width), true),
            // Another binary's.
            _ if offset >= locals.size => (t.unknown(width), false),
            _ if offset >= locals.initialized => (t.zero(width), true),
            _ => {
                let at = ElfAddress(locals.template.0.wrapping_add(offset));
                (self.in_file(at, size)?.0, self.image.relocation_over(at, size).is_none())
            }
        })
    }

    fn in_file(&self, at: ElfAddress, size: u64) -> Option<(Term, bool)> {
        let (t, width) = (self.terms, size as u32 * 8);
        let import = |index: &u32| IMPORTS.start + u64::from(*index) * IMPORT_SPACING;
        let (stored, writable) = self.image.read(at, size)?;
        let Some((start, relocation)) = self.image.relocation_over(at, size) else {
            return Some((t.constant(stored, width), writable));
        };
        let value = match relocation {
            _ if start != at || size != 8 => t.unknown(width),
            Relocation::Address(target) => t.constant(target.0.wrapping_add(self.bias), 64),
            Relocation::Import(index) => t.constant(import(index), 64),
            Relocation::ThreadLocal(offset) => t.constant(offset.wrapping_sub(self.image.thread_locals().size), 64),
            Relocation::ThreadLocalImport(index) => t.constant(import(index).wrapping_sub(THREAD_POINTER), 64),
            Relocation::Opaque => t.unknown(64),
        };
        Some((value, false))
    }

    /// The value of memory that the path has not touched.
    fn untouched(&mut self, address: u64, size: u64) -> Step<Term> {
        let (t, width) = (self.terms, size as u32 * 8);
        let initial = self.initial(address, size);
        let is_own_frame = (STACK.start..ENTRY_STACK_POINTER + 8).contains(&address);
        let value = match initial {
            Some((value, false)) => return Ok(value),
            _ if is_own_frame || self.state.clobbered || IMPORTS.contains(&address) => t.unknown(width),
            Some((value, true)) if self.initial_globals => value,
            _ if self.state.cells >= MAX_CELLS => return Err("memory bound".into()),
            _ => {
                let default = initial.and_then(|(value, _)| t.value(value)).unwrap_or(0) as u64;
                let value = *self.cells.entry((address, size)).or_insert_with(|| t.input(width, default));
                self.state.cells += 1;
                self.record(Event::Cell { address, value });
                value
            }
        };
        self.state.memory.set(address, value, size);
        Ok(value)
    }

    /// Reads up to 8 bytes.
    fn load_word(&mut self, address: u64, size: u64) -> Step<Term> {
        let t = self.terms;
        let (mut parts, mut done) = (Vec::new(), 0);
        while done < size {
            let first = self.state.memory.get(address + done);
            let continues = |at: &u64| {
                self.state.memory.get(address + done + at) == first.map(|(of, index)| (of, index + *at as u8))
            };
            let length = 1 + (1..size - done).take_while(continues).count() as u64;
            parts.push(match first {
                Some((of, index)) => t.extract(of, u32::from(index) * 8, length as u32 * 8),
                None => self.untouched(address + done, length)?,
            });
            done += length;
        }
        Ok(self.settled(t.join(parts)))
    }

    fn record_access(&mut self, address: u64, written: bool, value: Term) {
        let relocation = self.image.relocation_over(self.elf_address(address), 1);
        let is_loaders_choice =
            matches!(relocation, Some((_, Relocation::ThreadLocal(_) | Relocation::ThreadLocalImport(_))))
                || IMPORTS.contains(&address)
                || address == CANARY
                || THREAD_SELF.contains(&address);
        if !(STACK.start..ENTRY_STACK_POINTER + 8).contains(&address) && !is_loaders_choice {
            self.record(Event::Access { address, written, value });
        }
    }

    pub fn load(&mut self, address: Term, width: u32) -> Step<Term> {
        let (t, size) = (self.terms, u64::from(width / 8));
        if t.is_unknown(address) {
            self.spoil("access through an unknown pointer");
            return Ok(t.unknown(width));
        }
        if size <= 8
            && let Some(value) = self.load_from_table(address, size)?
        {
            self.record(Event::TableAccess { address, value });
            return Ok(value);
        }
        let start = self.locate(address)?;
        let mut words = Vec::new();
        for offset in (0..size).step_by(8) {
            let word = self.load_word(start + offset, (size - offset).min(8))?;
            self.record_access(start + offset, false, word);
            words.push(word);
        }
        Ok(t.join(words))
    }

    pub fn store(&mut self, address: Term, value: Term) -> Step {
        let (t, width) = (self.terms, self.terms.width(value));
        if t.is_unknown(address) {
            self.spoil("access through an unknown pointer");
            self.clobber_memory();
            return Ok(());
        }
        let start = self.locate(address)?;
        if self.image.read(self.elf_address(start), 1).is_some_and(|(_, writable)| !writable) {
            return Err("write to constant memory".into());
        }
        for low in (0..width).step_by(64) {
            let (at, word) = (start + u64::from(low / 8), t.extract(value, low, (width - low).min(64)));
            self.state.memory.set(at, word, u64::from(t.width(word) / 8));
            self.record_access(at, true, word);
        }
        Ok(())
    }

    /// The address of the byte at `offset` in the memory operand.
    fn operand_address(&mut self, instruction: &Instruction, offset: u32) -> Term {
        let t = self.terms;
        let address = t.add(self.address(instruction), t.constant(offset, 64));
        match instruction.memory_segment() {
            Register::FS => t.add(address, t.constant(THREAD_POINTER, 64)),
            Register::GS => t.unknown(64),
            _ => address,
        }
    }

    pub fn load_operand(&mut self, instruction: &Instruction, offset: u32, width: u32) -> Step<Term> {
        let address = self.operand_address(instruction, offset);
        self.load(address, width)
    }

    pub fn store_operand(&mut self, instruction: &Instruction, offset: u32, value: Term) -> Step {
        let address = self.operand_address(instruction, offset);
        for low in (0..self.terms.width(value) / 64).map(|word| word * 64) {
            self.let_escape(self.terms.extract(value, low, 64));
        }
        self.store(address, value)
    }

    /// Notes that unmodelled code may learn `value`, which matters if it points into the stack.
    pub fn let_escape(&mut self, value: Term) {
        let (_, address) = self.split_offset(value);
        if STACK.contains(&address) {
            self.state.escaped = self.state.escaped.min(address);
        }
    }

    /// Forgets all memory that unmodelled code can reach.
    pub fn clobber_memory(&mut self) {
        self.state.memory.keep_only(STACK.start..self.state.escaped);
        self.state.clobbered = true;
    }
}
