//! Generates the harness's machine code: routines that each time one window, and a driver that calls them.

pub mod arguments;
mod calls;
pub mod dataflow;
mod driver;
pub mod probes;
pub mod region;
pub mod restorer;
pub mod state;
mod values;
mod window;

use std::ops::Range;

use iced_x86::code_asm::AsmMemoryOperand;
use iced_x86::{Decoder, DecoderOptions, Instruction, Register};
use perfql_base::Result;
use perfql_binary::RuntimeAddress;
use perfql_code::inputs::ARGUMENT_REGISTERS;
use perfql_explore::Routine;
use perfql_inject::Process;
use perfql_inject::emitter::word;
use perfql_inject::relocate::Function;
use perfql_method::Link;
use perfql_method::Shape;

use self::arguments::Arguments;
pub use self::calls::emit_body;
use self::dataflow::RegisterSet;
pub use self::driver::{CANARY_ADDS, CLOCK_CHECK_WORDS, clock_check};
use self::restorer::Restorer;
use self::state::StateCode;

pub const CACHE_LINE: u64 = 64;

pub fn decode(code: &[u8], address: u64) -> Vec<Instruction> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter().collect()
}

/// The code that a window runs.
pub enum Body {
    Call(RuntimeAddress),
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

impl Body {
    /// Whether it is copied into the harness, and not called.
    pub fn is_inline(&self) -> bool {
        matches!(self, Self::Bytes(_) | Self::Instructions(_))
    }
}

/// What a window times.
#[derive(Clone, Copy, PartialEq)]
enum Work {
    Target,
    /// The baseline's chain of multiplies.
    Chain,
    /// A target that does nothing.
    Empty,
    /// Not even the loop.
    Nothing,
}

/// What all the code for one process is generated from.
pub struct Generator {
    pub body: Body,
    pub arguments: Arguments,
    pub setup: Option<Routine>,
    pub teardown: Option<Routine>,
    pub restorer: Option<Restorer>,
    pub state: Option<StateCode>,
    pub controls: Controls,
    /// The stack pointer before each call.
    pub stack: RuntimeAddress,
    pub usage: Usage,
    /// `config.code`, for inline code and regions.
    pub alignment: Option<u64>,
    /// Whether the target's code is to be cold. Its address is then hidden from the front end until the window starts.
    pub has_cold_code: bool,
}

/// How the target uses registers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// These are loaded for each call.
    pub inputs: RegisterSet,
    /// It neither reads nor changes these, so the harness may use them.
    pub spare: RegisterSet,
    /// Each copy of the snippet may start with the registers that the last one left.
    pub runs_on: bool,
    /// How many results it leaves on the x87 stack.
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

/// The link through a call's result in this register.
pub fn link_through(register: Register) -> Link {
    Link { is_vector: !register.is_gpr(), number: register.number() }
}

fn register_of(link: Link) -> Register {
    (if link.is_vector { Register::XMM0 } else { Register::RAX }) + link.number as u32
}

/// The harness's variables, a word each. perfql sets the first four before it starts a driver.
#[derive(Clone, Copy)]
enum Control {
    Samples,
    Windows,
    Trips,
    /// Where the next record goes.
    Output,
    WindowsLeft,
    TripsLeft,
    /// Where the inputs of this window end in the table.
    TableEnd,
    DriverStack,
    Mxcsr,
    /// What the last single call returned.
    Result,
    /// Two words that stay zero.
    Zero,
    /// Two words for readings of the clocks.
    Scratch = Self::Zero as isize + 2,
}

#[derive(Clone, Copy)]
pub struct Controls(RuntimeAddress);

impl Controls {
    /// `mxcsr` is the floating-point control word with which each call starts.
    pub fn allocate(process: &mut Process, mxcsr: u32) -> Result<Self> {
        let controls = Self(process.variable(8 * (Control::Scratch as u64 + 2))?);
        process.write_words(controls.address(Control::Mxcsr), &[mxcsr.into()])?;
        Ok(controls)
    }

    fn address(self, control: Control) -> RuntimeAddress {
        self.0 + 8 * control as u64
    }

    fn word(self, control: Control) -> AsmMemoryOperand {
        word(self.address(control))
    }

    /// Asks for `samples` samples of a shape, whose records go to `output`.
    pub fn set(self, process: &Process, samples: u64, shape: Shape, output: RuntimeAddress) -> Result<()> {
        process.write_words(self.address(Control::Samples), &[samples, shape.windows, shape.trips, output.0])
    }

    pub fn result(self, process: &Process) -> Result<u64> {
        process.read_word(self.address(Control::Result))
    }
}

/// The entry points for one pass. Each ends in an `int3`.
pub struct Driver {
    /// Takes the samples that the controls ask for.
    pub samples: RuntimeAddress,
    /// The same, with a second baseline window in the target's place.
    pub dry_run: RuntimeAddress,
    /// One window of the target.
    pub target_alone: RuntimeAddress,
    /// The copy of a region that is timed.
    pub region: Option<Range<u64>>,
}

/// Code that makes one call without timing it, and stops so that perfql can watch: just before the target, just after
/// it, and after the teardown.
#[derive(Clone, Copy)]
pub struct WatchedCall {
    pub start: RuntimeAddress,
    /// The `int3` that follows the target.
    pub after: RuntimeAddress,
}
