//! Generates the harness: routines that each time one window, and a driver that calls them between two gauges.

mod calls;
mod driver;
mod window;

pub use calls::emit_body;
use iced_x86::code_asm::*;
use iced_x86::{Instruction, Register};
use perfql_base::Result;
use perfql_code::inputs::ARGUMENT_REGISTERS;
use perfql_explore::Routine;
use perfql_inject::process::Process;

use super::arguments::Arguments;
use super::copy::Function;
use super::dataflow::RegisterSet;
use super::state::{Restorer, StateCode};

/// Dependent multiplies in a gauge's reference chain, in the anchor, and in a link, which they make longer than a call.
pub const REFERENCE_LINKS: u32 = 64 * 32;
pub const ANCHOR_LINKS: u32 = 10;
const PADDING_LINKS: u32 = 6;
pub const CANARY_ADDS: u32 = 64 * 160;
/// A gauge's record: the times before and after nothing, the reference chain and the canary.
pub const GAUGE_WORDS: usize = 6;

/// How the calls of a window are arranged, and so what is taken off its time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Nothing between the calls. The baseline is the probes alone.
    BackToBack,
    /// An `lfence` before each call. The baseline calls the anchor, whose known latency is added back.
    Fenced,
    /// Each call's inputs wait for this result of the last. The baseline does the same with the anchor, or for a vector
    /// result, with an empty target.
    Linked(Register),
    /// Probes at the region's bounds. The baseline is the anchor as a region.
    Region,
}

impl Method {
    pub fn has_anchor(self) -> bool {
        match self {
            Self::Fenced | Self::Region => true,
            Self::Linked(result) => result.is_gpr(),
            Self::BackToBack => false,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::BackToBack => "back-to-back",
            Self::Fenced => "fenced",
            Self::Linked(_) => "linked",
            Self::Region => "region",
        }
    }
}

pub enum Body {
    Call(u64),
    /// Code that works anywhere.
    Bytes(Vec<u8>),
    /// Code that refers to its file.
    Instructions(Vec<Instruction>),
    Region {
        function: Function,
        begins: Vec<u64>,
        ends: Vec<u64>,
    },
}

/// What a window runs in the target's place.
#[derive(Clone, Copy, PartialEq)]
enum Stand {
    Target,
    Anchor,
    Empty,
    /// Not even the loop.
    Absent,
}

/// What is the same for every harness of one process.
pub struct Stage<'a> {
    pub body: &'a Body,
    pub arguments: &'a Arguments,
    pub setup: Option<&'a Routine>,
    pub teardown: Option<&'a Routine>,
    pub restorer: Option<&'a Restorer>,
    pub controls: Controls,
    pub stack: u64,
    pub usage: Usage,
    /// For inline code and regions.
    pub alignment: Option<u64>,
}

/// How the target uses registers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Loaded for each call.
    pub inputs: RegisterSet,
    /// It leaves these as they are, and does not read them.
    pub spare: RegisterSet,
    /// Its copies may run on from each other's registers.
    pub runs_on: bool,
    /// Results that it leaves on the x87 stack.
    pub x87_results: u32,
}

impl Usage {
    /// The arguments in their order, then the rest. The CPU gets to the first one first.
    fn general_inputs(&self) -> impl Iterator<Item = Register> {
        let arguments = ARGUMENT_REGISTERS.into_iter().filter(|register| self.inputs.has(*register));
        arguments.chain((self.inputs & !RegisterSet::arguments()).general())
    }

    fn first_input(&self) -> Option<Register> {
        self.general_inputs().next()
    }
}

/// Variables by which the parent steers the harness, in this order.
#[derive(Clone, Copy)]
pub struct Controls(pub u64);

impl Controls {
    pub const SIZE: u64 = 128;
    const SAMPLES: u64 = 0;
    const WINDOWS: u64 = 1;
    const TRIPS: u64 = 2;
    const OUTPUT: u64 = 3;
    const WINDOWS_LEFT: u64 = 4;
    const TRIPS_LEFT: u64 = 5;
    const TABLE_END: u64 = 6;
    const DRIVER_STACK: u64 = 7;
    const ZERO: u64 = 8;
    const MXCSR: u64 = 10;
    const RESULT: u64 = 11;
    const TIME: u64 = 12;

    fn word(self, index: u64) -> AsmMemoryOperand {
        qword_ptr(self.0 + 8 * index)
    }

    pub fn set(self, process: &Process, samples: u64, windows: u64, trips: u64, output: u64) -> Result<()> {
        Ok(process.tracee.write(self.0, &[samples, windows, trips, output].map(u64::to_le_bytes).concat())?)
    }

    pub fn set_mxcsr(self, process: &Process, value: u32) -> Result<()> {
        Ok(process.tracee.write(self.0 + 8 * Self::MXCSR, &value.to_le_bytes())?)
    }

    /// What the last single call returned.
    pub fn result(self, process: &Process) -> Result<u64> {
        Ok(process.tracee.read_word(self.0 + 8 * Self::RESULT)?)
    }
}

#[derive(Clone, Copy)]
pub struct Design<'a> {
    pub method: Method,
    pub copies: u64,
    /// Whether the copies are in a loop. Without one, a single copy takes its input before the state is set.
    pub loops: bool,
    pub state: Option<&'a StateCode>,
    /// Hides the target's address from the front end until the window starts, so that cold code is not fetched early.
    pub gated: bool,
    /// The first window of each three runs an empty target, for counts and for the floor of the method.
    pub with_empty: bool,
}

/// Entry points. Each ends in an `int3`.
pub struct Driver {
    /// Takes the samples that the controls ask for.
    pub samples: u64,
    /// The same, with a second baseline window in the target's place.
    pub dry_run: u64,
    /// One window of the target.
    pub target_alone: u64,
    /// The inside copy of a region.
    pub region: Option<std::ops::Range<u64>>,
}

/// Where a call that is not timed stops, so that the parent can watch it.
#[derive(Clone, Copy)]
pub struct Inspection {
    pub start: u64,
    /// The `int3` that follows the target. Another comes just before it, and a third after the teardown.
    pub after: u64,
}
