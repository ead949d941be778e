//! Rewrites x86-64 code so that it calls a recorder at the entries and exits of functions and regions.
//!
//! No return address is ever changed, so exceptions, `longjmp` and backtraces work as before. Instead each `ret` gets a
//! probe of its own. An instruction with a probe is *displaced*: a copy of it runs in a stub, and its bytes make room
//! for the jump there.

mod bits;
mod code;
mod edits;
mod emit;
mod pieces;
mod probes;
mod room;
mod scope;

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::{Disassembler, ElfAddress, Image, LoadBias, Region};
use code::Code;
use pieces::Role;
use probes::{Memo, Probes};
use room::Layout;

#[derive(Clone, Debug)]
pub enum Tracked {
    Function(ElfAddress),
    Region(Region),
    /// The copies of a label that bounds no region.
    Label(Vec<ElfAddress>),
    /// The places in this binary at which a call of some function, which may be in another binary, can be seen to end
    /// without its `ret`: where an exception or a `longjmp` arrives, and where a tail call of its returns.
    Callers {
        /// The names under which the function may be imported. It is empty if the function makes no tail call.
        imports: Vec<String>,
        /// Whether any call through a pointer may lead to it, and so to such a tail call.
        by_pointer: bool,
    },
    /// Functions that have probes in some binary. A tail call to one by way of the loader ends at that one's `ret`.
    Imports(Arc<FxHashSet<String>>),
}

/// What a probe reports. Those with a number name what is tracked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    Enter(u32),
    Begin(u32),
    End(u32),
    Pass(u32),
    Return,
    /// A tail call to code that has no probes.
    Leave,
    /// The same to `memset` or one of its kin, whose result is their first argument.
    LeaveForCopy,
    /// The place that such a call returns to.
    Rejoin,
    /// The place where an exception or a `longjmp` arrives.
    Land,
}

impl Probe {
    /// Numbers from here on belong to no probe.
    pub const UNUSED_NUMBERS: u32 = 1 << 30;

    pub const KINDS: usize = 8;

    /// Which variant it is, as an index. Both ways to leave have the same.
    pub fn kind(self) -> usize {
        self.number() as usize % Self::KINDS
    }

    #[inline]
    pub fn number(self) -> u32 {
        match self {
            Self::Enter(id) => id << 3,
            Self::Begin(id) => id << 3 | 1,
            Self::End(id) => id << 3 | 2,
            Self::Pass(id) => id << 3 | 3,
            Self::Return => 4,
            Self::Leave => 5,
            Self::LeaveForCopy => 1 << 3 | 5,
            Self::Rejoin => 6,
            Self::Land => 7,
        }
    }

    #[inline]
    pub fn from_number(number: u32) -> Self {
        match (number & 7, number >> 3) {
            (0, id) => Self::Enter(id),
            (1, id) => Self::Begin(id),
            (2, id) => Self::End(id),
            (3, id) => Self::Pass(id),
            (4, _) => Self::Return,
            (5, 0) => Self::Leave,
            (5, _) => Self::LeaveForCopy,
            (6, _) => Self::Rejoin,
            _ => Self::Land,
        }
    }
}

/// Position-independent code that probes call. It finds the probe's number above its return address, and above that the
/// program's red zone; it removes both, and keeps every register and flag.
pub struct Recorder {
    pub code: Vec<u8>,
    /// For each `Probe::kind`, the offset of its entry.
    pub entries: [u64; Probe::KINDS],
    /// For each kind, code that goes before the probe, or nothing. It ends with the opcode of a short conditional jump,
    /// which skips the probe. It may change the flags only where no code needs them: at a call's start and end.
    pub guards: [Vec<u8>; Probe::KINDS],
    /// Whether [`Rewrite::stand_ins`] and [`Rewrite::moved`] must be whole. For a large binary they take 200 MB.
    pub wants_stand_ins: bool,
}

pub use emit::{RED_ZONE, probe_code, space_near};

/// Everything is at run-time addresses.
#[derive(Default)]
pub struct Rewrite {
    /// New executable memory, in whole pages.
    pub mappings: Vec<(u64, Vec<u8>)>,
    /// Changes to the binary's code.
    pub edits: Vec<(u64, Vec<u8>)>,
    /// Where the recorder is.
    pub recorder: u64,
    /// The return addresses that have a `Rejoin` probe.
    pub rejoins: Vec<u64>,
    /// For each `Enter` and `Begin` probe: where the recorder returns to, and the instruction that the probe precedes.
    pub starts: Vec<(u64, u64)>,
    /// Each new instruction at which a thread's registers and stack are the program's own, and the address that it stands for.
    pub stand_ins: Vec<(u64, u64)>,
    /// Each displaced instruction that no longer works where it was, and where it has gone.
    pub moved: Vec<(u64, u64)>,
    /// Whether a tracked call can end in a tail call to code without probes.
    pub has_tail_calls: bool,
    /// Whether the address of such a function is stored or computed somewhere.
    pub has_tail_calls_by_pointer: bool,
    /// What could not be tracked safely, and was left alone.
    pub skipped: Vec<u32>,
}

/// Plans the changes to a loaded binary. New memory is taken from `free`; there is no plan if none is within reach, or
/// if the work is cancelled.
pub fn rewrite(
    image: &Image,
    bias: LoadBias,
    tracked: &[(u32, Tracked)],
    recorder: &Recorder,
    free: &[Range<u64>],
    is_cancelled: &dyn Fn() -> bool,
) -> Option<Rewrite> {
    let (disassembler, mut pieces) = (Disassembler::new(image), pieces::pieces(image));
    scope::narrow(image, &disassembler, &mut pieces, tracked);
    let mut code = Code::read(&disassembler, &pieces, is_cancelled)?;
    let mut memo = Memo::default();
    // Each round that fails rules out some instruction for good, so this ends.
    while !is_cancelled() {
        let probes = Probes::place(&code, tracked, &mut memo);
        // Then any call through a pointer needs a probe where it returns.
        if memo.has_tail_calls_by_pointer && !code.is_whole {
            pieces.iter_mut().for_each(|piece| piece.role = Role::Patchable);
            (code, memo) = (Code::read(&disassembler, &pieces, is_cancelled)?, Memo::default());
            continue;
        }
        let stuck = match Layout::make(&code, &probes) {
            Ok(layout) => match emit::emit(&code, &layout, &probes, bias, recorder, free)? {
                Ok(rewrite) => {
                    let Memo { skipped, has_tail_calls, has_tail_calls_by_pointer, .. } = memo;
                    let skipped = skipped.into_iter().collect();
                    return Some(Rewrite { skipped, has_tail_calls, has_tail_calls_by_pointer, ..rewrite });
                }
                Err(stuck) => stuck,
            },
            Err(stuck) => stuck,
        };
        stuck.into_iter().for_each(|at| code.slots[at].pinned = true);
    }
    None
}
