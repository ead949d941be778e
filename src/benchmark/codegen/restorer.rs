//! The code that undoes what a call has changed in its process.

use std::ops::Range;

use iced_x86::code_asm::*;
use perfql_base::Result;
use perfql_binary::RuntimeAddress;
use perfql_inject::emitter::{Emitter, emit};
use perfql_inject::{Process, Remote};

/// Memory is copied from one process to another in pieces of this size, so that perfql never holds much of it.
const PIECE: u64 = 1 << 20;

/// A system call's number and arguments.
pub type SystemCall = (i64, Vec<u64>);

/// What it takes to put a process back as it was.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Undo {
    /// These put the address space back, and come first.
    pub system_calls: Vec<SystemCall>,
    /// The memory whose contents must then be put back.
    pub ranges: Vec<Range<u64>>,
}

pub struct Restorer {
    system_calls: Vec<SystemCall>,
    /// Triples of destination, source and length, ending in zeros.
    list: RuntimeAddress,
}

/// Copies the contents of `range` in one process to `destination` in another, or in the same.
pub fn copy(source: &Remote, range: &Range<u64>, process: &Remote, destination: RuntimeAddress) -> Result<()> {
    for start in range.clone().step_by(PIECE as usize) {
        let bytes = source.read(RuntimeAddress(start), (range.end - start).min(PIECE) as usize)?;
        process.write(destination + (start - range.start), &bytes)?;
    }
    Ok(())
}

impl Restorer {
    /// Keeps a copy, in `process`, of the contents that `source` has now.
    pub fn new(process: &Process, undo: &Undo, source: &Remote) -> Result<Self> {
        let list_size = 24 * (undo.ranges.len() as u64 + 1);
        let list =
            process.allocate(list_size + undo.ranges.iter().map(|range| range.end - range.start).sum::<u64>())?;
        let (mut triples, mut saved) = (Vec::new(), list + list_size);
        for range in &undo.ranges {
            copy(source, range, process, saved)?;
            triples.extend([range.start, saved.0, range.end - range.start]);
            saved = saved + (range.end - range.start);
        }
        process.write_words(list, &triples)?;
        Ok(Self { system_calls: undo.system_calls.clone(), list })
    }

    /// It uses no stack, since that may be among what it puts back.
    pub fn emit(&self, code: &mut Emitter) -> Result<()> {
        for (number, arguments) in &self.system_calls {
            for (register, argument) in [rdi, rsi, rdx, r10, r8, r9].into_iter().zip(arguments) {
                emit!(code; mov(register, *argument));
            }
            emit!(code; mov(eax, *number as i32); syscall());
        }
        let mut next = code.create_label();
        emit!(code; mov(rdx, self.list.0));
        code.set_label(&mut next)?;
        emit!(code; mov(rdi, qword_ptr(rdx)); mov(rsi, qword_ptr(rdx + 8)); mov(rcx, qword_ptr(rdx + 16)));
        code.rep().movsb()?;
        emit!(code; add(rdx, 24); test(rdi, rdi); jnz(next); mfence());
        Ok(())
    }
}
