//! Internal to perfql: symbolic exploration of x86-64 code.
//!
//! Instructions are lifted to bit-vector terms. Each path carries concrete inputs that take it; at a branch it follows
//! them, and a SAT solver looks for inputs that go the other way. Nothing is ever run.

mod float;
mod lift;
mod machine;
mod memory;
mod report;
mod search;
mod solver;
mod state;
mod term;

use std::time::Duration;

use iced_x86::Register;
use perfql_binary::{ElfAddress, Region};

pub use memory::{CELL_BLOCK, CELLS};
pub use search::explore;

pub const ARGUMENT_REGISTERS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

/// Floating-point arguments are in the low 64 bits of this many vector registers.
const FLOAT_ARGUMENTS: usize = 8;

/// How often one path forks at one branch.
pub const LOOP_BOUND: u32 = 32;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub paths: usize,
    /// Instructions on one path.
    pub steps: u32,
    /// The solver's effort on one branch. Unlike time, it gives the same paths on every machine.
    pub conflicts: u64,
    /// The work of the whole search, in instructions and their like. Unlike time, it is the same on every machine.
    pub work: u64,
    pub time: Duration,
}

impl Default for Budget {
    fn default() -> Self {
        Self { paths: 256, steps: 20_000, conflicts: 1_000, work: u64::MAX, time: Duration::from_secs(2) }
    }
}

/// Code that runs before or after the target.
#[derive(Clone, Debug)]
pub enum Routine {
    Function(ElfAddress),
    /// Machine code, which ends by running off its end. What it leaves in registers stays there.
    Code(Vec<u8>),
}

/// An input that is given, not chosen.
#[derive(Clone, Debug)]
pub enum Pin {
    Register(Register, u64),
    /// The low half, and the high.
    Vector(Register, [u128; 2]),
    /// A register that points to these bytes.
    Buffer(Register, Vec<u8>),
    Memory(u64, Vec<u8>),
    Global(ElfAddress, Vec<u8>),
    /// The 8-byte argument at this index among those on the stack.
    Stack(u64, u64),
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub entry: ElfAddress,
    /// The part to report, if not all. A path ends where the region does.
    pub region: Option<Region>,
    pub setup: Option<Routine>,
    pub teardown: Option<Routine>,
    pub pins: Vec<Pin>,
    /// Whether global variables hold what the file gives them. If not, they are inputs.
    pub initial_globals: bool,
    pub budget: Budget,
}

/// A read or write of up to 8 bytes outside the target's own stack frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// An ELF address if it is in the binary.
    pub address: u64,
    pub size: u8,
    pub written: bool,
    /// Extended by its sign, unless it is one byte.
    pub value: Option<i64>,
}

#[derive(Clone, Debug)]
pub struct Path {
    /// The value of each of `ARGUMENT_REGISTERS` that the target reads on some path.
    pub arguments: [Option<i64>; 6],
    /// The floating-point arguments that the path depends on, as registers and their bits.
    pub floats: Vec<(Register, u64)>,
    /// The memory that the path needs, as addresses and bytes.
    pub cells: Vec<(u64, Vec<u8>)>,
    pub addresses: Vec<ElfAddress>,
    /// In order, each with its instruction.
    pub accesses: Vec<(ElfAddress, Access)>,
    /// What made the path incomplete, if anything did.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Exploration {
    pub paths: Vec<Path>,
    /// Whether a bound on loops, paths or time left branches untried.
    pub bounded: bool,
    /// The branches for which the solver neither found inputs nor proved that there are none.
    pub undecided: usize,
}
