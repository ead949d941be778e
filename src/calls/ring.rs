//! The memory that the program shares with perfql: a slot for each thread, which the thread reaches through `gs`.
//!
//! A slot is a page of variables and then a ring of records. A record is the probe's number with the low half of the word
//! on top of the stack; the stack pointer; and a reading of each channel, the time-stamp counter first.

use std::sync::atomic::{AtomicU64, Ordering};

use perfql_binary::patch::Probe;
use perfql_linux::shared::SharedWords;

/// Offsets in a slot, in bytes. `HEAD` and `TAIL` count the records that were written and read.
pub const HEAD: u64 = 0;
/// When the head gets here, the thread checks for room.
pub const LIMIT: u64 = 8;
/// The highest stack pointer at which a call has left for code without probes, until that has returned; or 0.
pub const PENDING: u64 = 16;
/// The ticks for which perfql has held the thread since its last stall record.
pub const HELD: u64 = 24;
/// On a cache line of its own, since the reader writes it.
pub const TAIL: u64 = 128;
/// A word for each counter: its descriptor, and the address of its page or 0.
pub const DESCRIPTORS: u64 = 256;
pub const PAGES: u64 = 512;
/// Room for the arguments of system calls.
pub const SCRATCH: u64 = 1024;
pub const RECORDS: u64 = 4096;

pub const MAX_COUNTERS: usize = 15;
pub const CAPACITY: u64 = 1 << 16;
/// The records that a thread writes between two checks for room.
pub const CHUNK: u64 = 2048;
/// The number of a record whose readings are what the thread spent waiting, and whose second word is `HELD`.
pub const STALL: u32 = Probe::UNUSED_NUMBERS;
/// The reading of a counter that could not be read.
pub const MISSING: u64 = i64::MIN as u64;
pub const HEADER_WORDS: usize = 2;

#[derive(Clone, Copy)]
pub struct Shape {
    pub counters: usize,
}

impl Shape {
    pub fn record_words(self) -> usize {
        HEADER_WORDS + 1 + self.counters
    }

    pub fn slot_bytes(self) -> u64 {
        RECORDS + CAPACITY * self.record_words() as u64 * 8
    }
}

pub struct Slots {
    pub memory: SharedWords,
    pub shape: Shape,
    /// Where the program has them.
    pub address: u64,
}

#[derive(Clone, Copy)]
pub struct Slot<'a> {
    words: &'a [AtomicU64],
    record_words: usize,
    pub address: u64,
}

impl Slots {
    pub fn count(&self) -> usize {
        self.memory.words().len() * 8 / self.shape.slot_bytes() as usize
    }

    pub fn get(&self, index: usize) -> Slot<'_> {
        let bytes = self.shape.slot_bytes() as usize;
        let words = &self.memory.words()[index * bytes / 8..][..bytes / 8];
        Slot { words, record_words: self.shape.record_words(), address: self.address + (index * bytes) as u64 }
    }
}

impl<'a> Slot<'a> {
    pub fn read(&self, offset: u64) -> u64 {
        self.words[offset as usize / 8].load(Ordering::Acquire)
    }

    pub fn write(&self, offset: u64, value: u64) {
        self.words[offset as usize / 8].store(value, Ordering::Release);
    }

    pub fn write_bytes(&self, offset: u64, bytes: &[u8]) {
        for (at, word) in (offset..).step_by(8).zip(bytes.chunks(8)) {
            self.write(at, word.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)));
        }
    }

    pub fn reset(&self) {
        [HEAD, LIMIT, PENDING, HELD, TAIL].into_iter().for_each(|offset| self.write(offset, 0));
    }

    /// Up to a chunk of the records that have not been read. `consume` frees their room.
    pub fn unread(&self) -> std::slice::ChunksExact<'a, AtomicU64> {
        let tail = self.read(TAIL);
        let count = self.read(HEAD).saturating_sub(tail).min(CAPACITY - tail % CAPACITY).min(CHUNK);
        let first = RECORDS as usize / 8 + (tail % CAPACITY) as usize * self.record_words;
        self.words[first..][..count as usize * self.record_words].chunks_exact(self.record_words)
    }

    pub fn consume(&self, records: usize) {
        self.write(TAIL, self.read(TAIL) + records as u64);
    }
}
