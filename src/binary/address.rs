//! The kinds of address. They coincide often enough to hide bugs, so each has its own type.

use std::fmt;
use std::ops::{Add, Sub};

/// A virtual address as the ELF file states it, and as `objdump` prints it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ElfAddress(pub u64);

/// An address in a running process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuntimeAddress(pub u64);

/// A position in a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileOffset(pub u64);

/// What the loader added to every address of one binary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LoadBias(pub u64);

impl LoadBias {
    /// The bias of a binary whose `elf` address was seen at `runtime`.
    pub fn between(elf: ElfAddress, runtime: RuntimeAddress) -> Self {
        Self(runtime.0.wrapping_sub(elf.0))
    }

    pub fn to_runtime(self, address: ElfAddress) -> RuntimeAddress {
        RuntimeAddress(address.0.wrapping_add(self.0))
    }

    pub fn to_elf(self, address: RuntimeAddress) -> ElfAddress {
        ElfAddress(address.0.wrapping_sub(self.0))
    }
}

impl RuntimeAddress {
    /// Rounded down to a multiple of `alignment`.
    pub fn align_down(self, alignment: u64) -> Self {
        Self(self.0 / alignment * alignment)
    }
}

impl Add<u64> for RuntimeAddress {
    type Output = Self;

    fn add(self, offset: u64) -> Self {
        Self(self.0.wrapping_add(offset))
    }
}

impl Sub<u64> for RuntimeAddress {
    type Output = Self;

    fn sub(self, offset: u64) -> Self {
        Self(self.0.wrapping_sub(offset))
    }
}

impl fmt::Display for ElfAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Display for RuntimeAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}
