//! The memory that the program shares with perfql: a slot for each thread, which the thread reaches through `gs`.
//!
//! A slot is a page of variables, and then a ring of records that the thread writes and perfql reads.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use iced_x86::code_asm::*;
use perfql_base::{Result, failure};
use perfql_binary::RuntimeAddress;
use perfql_inject::emitter::{Emitter, emit};
use perfql_inject::{PAGE, Remote};
use perfql_linux::shared::SharedWords;
use perfql_linux::tsc;

// The variables of a slot, as offsets in bytes.
/// How many records have been written.
pub const HEAD: u64 = 0;
/// The variables from here to `TAIL` belong to the routine that the probes call. They start as zero.
pub const OWN_VARIABLES: u64 = 8;
/// How many records have been read. It has a cache line of its own, since the reader writes it.
pub const TAIL: u64 = 192;
/// The time-stamp counter when the reader last came by.
pub const READ_AT: u64 = 200;
/// The address of the slot itself.
pub const SLOT_ADDRESS: u64 = 256;
/// A word for each counter: its descriptor, and the address of its page or 0.
pub const DESCRIPTORS: u64 = 384;
pub const PAGES: u64 = 512;
/// A word for each counter, which the routine may use as it likes.
pub const SAVED_COUNTS: u64 = 768;
/// Room for the arguments of system calls.
pub const SCRATCH: u64 = 1024;
/// The variables from here on are never reset. Those of the first slot serve the whole program.
pub const SHARED_VARIABLES: u64 = 2048;
pub const RECORDS: u64 = 4096;

/// What /proc calls the memory of the slots.
pub const MEMORY_NAME: &str = "perfql";

pub const MAX_COUNTERS: usize = 15;
/// The records that a ring holds.
pub const CAPACITY: u64 = 1 << 16;
/// The most records that are read at once.
pub const CHUNK: u64 = 2048;
/// The reading of a counter that could not be read.
pub const MISSING: u64 = i64::MIN as u64;

/// The threads that can be alive at once, where the address space allows.
const MAX_THREADS: u64 = 4096;
const MIN_THREADS: u64 = 8;

/// How long a thread sleeps while its ring is full.
const NAP_NANOSECONDS: i32 = 50_000;
/// Where a routine is assembled. It runs anywhere, but the assembler takes small addresses for its labels.
pub const ORIGIN: RuntimeAddress = RuntimeAddress(1 << 20);

/// A variable of the running thread's slot, as an operand.
pub fn own(offset: u64) -> AsmMemoryOperand {
    qword_ptr(offset).gs()
}

/// Sleeps for a moment, to let the reader catch up. It clobbers `rax`, `rcx`, `rsi`, `rdi`, `r11` and the flags.
pub fn emit_nap(code: &mut Emitter) -> Result<()> {
    emit!(code;
        push(NAP_NANOSECONDS);
        push(0);
        mov(rdi, rsp);
        xor(esi, esi);
        mov(eax, libc::SYS_nanosleep as i32);
        syscall();
        add(rsp, 16);
    );
    Ok(())
}

pub struct Slots {
    memory: SharedWords,
    record_words: usize,
    /// Where the program has them.
    pub address: RuntimeAddress,
}

#[derive(Clone, Copy)]
pub struct Slot<'a> {
    words: &'a [AtomicU64],
    record_words: usize,
    pub address: RuntimeAddress,
}

fn slot_bytes(record_words: usize) -> u64 {
    RECORDS + CAPACITY * record_words as u64 * 8
}

impl Slots {
    /// Maps the slots in both processes.
    pub fn share(remote: &Remote, record_words: usize) -> Result<Self> {
        let name = remote.allocate(PAGE)?;
        remote.write(name, MEMORY_NAME.as_bytes())?;
        let descriptor = remote.require("create shared memory", libc::SYS_memfd_create, &[name.0, 0]);
        remote.unmap(name.0..name.0 + PAGE)?;
        let slots = Self::map(remote, descriptor.clone()?, record_words);
        remote.require("close a file", libc::SYS_close, &[descriptor?])?;
        slots
    }

    fn map(remote: &Remote, descriptor: u64, record_words: usize) -> Result<Self> {
        let file = File::options().read(true).write(true).open(format!("/proc/{}/fd/{descriptor}", remote.task.0));
        let file = file.map_err(|error| failure!("cannot share memory with the program: {error}"))?;
        let map = |threads: u64| -> Result<Self> {
            let size = threads * slot_bytes(record_words);
            let memory = SharedWords::map(&file, size).map_err(|error| failure!("cannot map the buffers: {error}"))?;
            let address = remote.map_shared(descriptor, size, libc::PROT_READ | libc::PROT_WRITE);
            let address =
                address.map_err(|errno| failure!("cannot map the buffers in the program: {}", errno.desc()))?;
            Ok(Self { memory, record_words, address })
        };
        let mut threads = MAX_THREADS;
        loop {
            match map(threads) {
                Err(_) if threads > MIN_THREADS => threads /= 8,
                mapped => return mapped,
            }
        }
    }

    fn size(&self) -> u64 {
        self.memory.words().len() as u64 * 8
    }

    /// Those of all the slots, in the program.
    pub fn addresses(&self) -> Range<u64> {
        self.address.0..self.address.0 + self.size()
    }

    pub fn count(&self) -> usize {
        (self.size() / slot_bytes(self.record_words)) as usize
    }

    pub fn get(&self, index: usize) -> Slot<'_> {
        let bytes = slot_bytes(self.record_words) as usize;
        let words = &self.memory.words()[index * bytes / 8..][..bytes / 8];
        Slot { words, record_words: self.record_words, address: self.address + (index * bytes) as u64 }
    }
}

impl<'a> Slot<'a> {
    pub fn read(&self, offset: u64) -> u64 {
        self.words[offset as usize / 8].load(Ordering::Acquire)
    }

    pub fn write(&self, offset: u64, value: u64) {
        self.words[offset as usize / 8].store(value, Ordering::Release);
    }

    /// Adds to a variable that the slot's thread is not changing meanwhile.
    pub fn add(&self, offset: u64, amount: u64) {
        self.write(offset, self.read(offset).wrapping_add(amount));
    }

    /// Makes it ready for a new thread.
    pub fn reset(&self) {
        (HEAD..=TAIL).step_by(8).for_each(|offset| self.write(offset, 0));
        self.write(SLOT_ADDRESS, self.address.0);
        self.write(READ_AT, tsc::now().unwrap_or_default());
    }

    /// Up to a chunk of the records that have not been read. `consume` frees their room.
    pub fn unread(&self) -> std::slice::ChunksExact<'a, AtomicU64> {
        let tail = self.read(TAIL);
        let count = self.read(HEAD).saturating_sub(tail).min(CAPACITY - tail % CAPACITY).min(CHUNK);
        let first = RECORDS as usize / 8 + (tail % CAPACITY) as usize * self.record_words;
        self.words[first..][..count as usize * self.record_words].chunks_exact(self.record_words)
    }

    pub fn consume(&self, records: usize) {
        self.add(TAIL, records as u64);
    }
}
