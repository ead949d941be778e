//! Where the stopped threads of a process will go on from: at once, and when their signal handlers return.

use perfql_base::Result;
use perfql_binary::RuntimeAddress;
use perfql_inject::Remote;
use perfql_linux::tracee::{Registers, Task};
use rustc_hash::FxHashMap;

/// Signal frames are looked for this far up each stack.
const STACK_BYTES: u64 = 256 << 10;
/// In a signal frame, the instruction pointer is followed by the flags, and then by these selectors for code and stack.
const SELECTORS: u64 = 0x002b_0000_0000_0033;

/// A thread that will go on from a place where it should not be.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stray {
    /// A signal frame says so, but that may be left over from a handler that has returned.
    Possible,
    Sure,
}

/// Moves each such place that is a key of `to`, and looks for others that are forbidden.
pub fn redirect(
    remote: &Remote,
    tasks: &[Task],
    to: &FxHashMap<u64, u64>,
    is_forbidden: impl Fn(u64) -> bool,
) -> Result<Option<Stray>> {
    let (mappings, mut stray) = (remote.mappings()?, None);
    for task in tasks {
        // That fails only if the thread has just been killed.
        let Ok(registers) = task.registers() else { continue };
        match to.get(&registers.rip) {
            Some(&rip) => _ = task.set_registers(Registers { rip, ..registers }),
            None if is_forbidden(registers.rip) => stray = Some(Stray::Sure),
            None => {}
        }

        let top = RuntimeAddress(registers.rsp).align_down(8);
        let Some(stack) = mappings.iter().find(|mapping| mapping.range.contains(&top.0)) else { continue };
        let bytes = remote.read_some(top, STACK_BYTES.min(stack.range.end - top.0) as usize);
        for (position, [rip, _, selectors]) in (0..).zip(bytes.as_chunks::<8>().0.array_windows()) {
            if *selectors != SELECTORS.to_le_bytes() {
                continue;
            }
            let rip = u64::from_le_bytes(*rip);
            match to.get(&rip) {
                Some(&moved) => remote.write_words(top + 8 * position, &[moved])?,
                None if is_forbidden(rip) => stray = stray.max(Some(Stray::Possible)),
                None => {}
            }
        }
    }
    Ok(stray)
}
