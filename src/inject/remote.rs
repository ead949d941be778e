//! A stopped thread of another process: its registers and memory, and system calls made on its behalf.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction};
use perfql_base::{Error, Result, failure};
use perfql_binary::RuntimeAddress;
use perfql_linux::Errno;
use perfql_linux::maps::{self, Mapping};
use perfql_linux::tracee::{Memory, Registers, Task};

use crate::home::Home;

pub const PAGE: u64 = 4096;
/// Where perfql's own memory goes if it need not be near a binary. There it leaves the program's own layout alone.
const FAR_AWAY: u64 = 0x2000_0000_0000;
const FAR_AWAY_SIZE: u64 = 1 << 42;
const LOWEST_MAPPABLE: u64 = 0x10_0000;
/// The room that is left for the heap to grow into.
const HEAP_ROOM: u64 = 256 << 20;
const LONGEST_INSTRUCTION: usize = 15;

pub struct Remote {
    pub task: Task,
    memory: Memory,
    home: Home,
}

fn lost(error: impl std::fmt::Display) -> Error {
    failure!("cannot control the program: {error}")
}

impl Remote {
    /// A thread of a process that has its home at `home`, or of a fork of one.
    pub fn of(task: Task, home: Home) -> Result<Self> {
        Ok(Self { task, memory: Memory::of(task.0).map_err(lost)?, home })
    }

    pub fn home(&self) -> Home {
        self.home
    }

    pub fn registers(&self) -> Result<Registers> {
        self.task.registers().map_err(lost)
    }

    pub fn set_registers(&self, registers: Registers) -> Result<()> {
        self.task.set_registers(registers).map_err(lost)
    }

    pub fn read(&self, address: RuntimeAddress, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.memory.read(address.0, &mut bytes).map_err(lost)?;
        Ok(bytes)
    }

    /// Up to `length` bytes: as many as are mapped.
    pub fn read_some(&self, address: RuntimeAddress, length: usize) -> Vec<u8> {
        self.memory.read_some(address.0, length)
    }

    pub fn read_word(&self, address: RuntimeAddress) -> Result<u64> {
        Ok(self.read_words(address, 1)?[0])
    }

    pub fn read_words(&self, address: RuntimeAddress, count: usize) -> Result<Vec<u64>> {
        let bytes = self.read(address, 8 * count)?;
        Ok(bytes.as_chunks::<8>().0.iter().map(|word| u64::from_le_bytes(*word)).collect())
    }

    /// Writes to read-only memory too. The file behind it stays as it is.
    pub fn write(&self, address: RuntimeAddress, bytes: &[u8]) -> Result<()> {
        self.memory.write(address.0, bytes).map_err(lost)
    }

    pub fn write_words(&self, address: RuntimeAddress, words: &[u64]) -> Result<()> {
        self.write(address, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>())
    }

    pub fn instruction_at(&self, address: RuntimeAddress) -> Instruction {
        Decoder::with_ip(64, &self.read_some(address, LONGEST_INSTRUCTION), address.0, DecoderOptions::NONE).decode()
    }

    pub fn mappings(&self) -> Result<Vec<Mapping>> {
        maps::mappings(self.task.0).map_err(|error| failure!("cannot read the program's mappings: {error}"))
    }

    pub fn system_call(&self, number: i64, arguments: &[u64]) -> Result<u64, Errno> {
        self.home.system_call(self, number, arguments)
    }

    /// A system call that must succeed. `purpose` completes "cannot ... in the program".
    pub fn require(&self, purpose: &str, number: i64, arguments: &[u64]) -> Result<u64> {
        self.system_call(number, arguments)
            .map_err(|errno| failure!("cannot {purpose} in the program: {}", errno.desc()))
    }

    /// Maps a descriptor of the program's, shared with whoever else has it.
    pub fn map_shared(&self, descriptor: u64, size: u64, protection: i32) -> Result<RuntimeAddress, Errno> {
        let flags = (libc::MAP_SHARED | libc::MAP_NORESERVE) as u64;
        let arguments = [self.far_away(size), size, protection as u64, flags, descriptor];
        self.system_call(libc::SYS_mmap, &arguments).map(RuntimeAddress)
    }

    /// New private memory: at exactly `address` if that is given and free, and otherwise far from the program's own.
    pub fn map(&self, address: Option<RuntimeAddress>, size: u64, protection: i32) -> Result<RuntimeAddress, Errno> {
        let (wanted, fixed) = match address {
            Some(address) => (address.0, libc::MAP_FIXED_NOREPLACE),
            None => (self.far_away(size), 0),
        };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | fixed;
        let mapped = self.system_call(libc::SYS_mmap, &[wanted, size, protection as u64, flags as u64, u64::MAX])?;
        // A kernel before 4.17 takes the address for a hint.
        if address.is_some() && mapped != wanted { Err(Errno::EEXIST) } else { Ok(RuntimeAddress(mapped)) }
    }

    pub fn unmap(&self, addresses: Range<u64>) -> Result<()> {
        self.require("unmap memory", libc::SYS_munmap, &[addresses.start, addresses.end - addresses.start]).map(drop)
    }

    /// Zeroed memory, far from the program's own.
    pub fn allocate(&self, size: u64) -> Result<RuntimeAddress> {
        let mapped = self.map(None, size, libc::PROT_READ | libc::PROT_WRITE);
        mapped.map_err(|errno| failure!("cannot map {size} bytes in the program: {}", errno.desc()))
    }

    pub fn map_code(&self, address: Option<RuntimeAddress>, code: &[u8]) -> Result<RuntimeAddress> {
        let mapped = self.map(address, code.len() as u64, libc::PROT_READ | libc::PROT_EXEC);
        let mapped = mapped.map_err(|errno| failure!("cannot map code in the program: {}", errno.desc()))?;
        self.write(mapped, code)?;
        Ok(mapped)
    }

    /// Whether an address is where perfql puts memory that need not be near a binary.
    pub fn is_far_away(address: u64) -> bool {
        (FAR_AWAY..FAR_AWAY + FAR_AWAY_SIZE).contains(&address)
    }

    /// The first free address from `FAR_AWAY` on that has room for `size` bytes and a page on either side. The pages
    /// keep the kernel from joining neighbours into one mapping.
    fn far_away(&self, size: u64) -> u64 {
        let mut start = FAR_AWAY;
        for mapping in self.mappings().unwrap_or_default() {
            if mapping.range.end + PAGE > start && mapping.range.start < start.saturating_add(size) + 2 * PAGE {
                start = mapping.range.end + PAGE;
            }
        }
        start
    }

    /// The gaps between the program's mappings, but for the room that its heap and its stack grow into.
    pub fn free_space(&self) -> Result<Vec<Range<u64>>> {
        let mappings = self.mappings()?;
        let heap_end = maps::heap_end(self.task.0, &mappings).unwrap_or_default().next_multiple_of(PAGE);
        let (mut free, mut start) = (Vec::new(), LOWEST_MAPPABLE);
        for mapping in mappings.iter().take_while(|mapping| mapping.name != "[stack]") {
            if (start..=mapping.range.start).contains(&heap_end) {
                start = heap_end + HEAP_ROOM;
            }
            if start < mapping.range.start {
                free.push(start..mapping.range.start);
            }
            start = mapping.range.end;
        }
        Ok(free)
    }
}
