//! Puts probes into the code of a stopped process, and takes them out again.

use std::ops::Range;
use std::time::{Duration, Instant};

use perfql_base::{Cancel, Error, Result, fail, failure, refuse};
use perfql_binary::patch::{self, Recorder, Rewrite, Tracked};
use perfql_binary::{Image, Machine, RuntimeAddress};
use perfql_inject::{Module, PAGE, Remote};

/// New bytes for some addresses, in order.
pub type Edits = Vec<(u64, Vec<u8>)>;

/// When to give up preparing a program, which takes seconds for a large one.
#[derive(Clone, Copy)]
pub struct Limit<'a> {
    cancel: &'a Cancel,
    deadline: Option<Instant>,
}

impl<'a> Limit<'a> {
    pub fn new(cancel: &'a Cancel, timeout: Option<Duration>) -> Self {
        Self { cancel, deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)) }
    }

    pub fn is_reached(&self) -> bool {
        self.cancel.is_requested() || self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    pub fn check(&self) -> Result<()> {
        if self.cancel.is_requested() {
            return Err(Error::Cancelled);
        } else if self.is_reached() {
            fail!("the timeout came while the program was being patched; raise it, or track fewer functions");
        }
        Ok(())
    }
}

/// Refuses a program that would not survive being patched.
pub fn check_patchable(executable: &Module) -> Result<()> {
    let path = executable.binary.path.display();
    if executable.elf().machine != Machine::X86_64 {
        fail!("{path} is not an x86-64 program");
    } else if executable.binary.is_go() {
        refuse!("{path} is a Go program, whose stacks are too small for probes, and move. sampling() works on it");
    }
    Ok(())
}

/// Plans the probes for one binary, with their stubs in `free` memory.
pub fn plan(
    module: &Module,
    tracked: &[(u32, Tracked)],
    recorder: &Recorder,
    free: &[Range<u64>],
    limit: Limit,
) -> Result<Rewrite> {
    let rewrite =
        patch::rewrite(&Image::of(module.elf()), module.bias, tracked, recorder, free, &|| limit.is_reached());
    limit.check()?;
    perfql_base::check_mapped_files()?;
    rewrite.ok_or_else(|| failure!("there is no free memory within a jump's reach of {}", module.binary.path.display()))
}

pub fn stub_memory(rewrite: &Rewrite) -> impl Iterator<Item = Range<u64>> {
    rewrite.mappings.iter().map(|(address, code)| *address..address + code.len() as u64)
}

/// Maps the code that probes run. The binary itself changes only with `apply`.
pub fn map_stubs(remote: &Remote, rewrite: &Rewrite) -> Result<()> {
    let map = |(address, code): &(u64, Vec<u8>)| remote.map_code(Some(RuntimeAddress(*address)), code).map(drop);
    rewrite.mappings.iter().try_for_each(map)
}

/// Edits that are close together, and can be read or written at once, with the addresses that they span.
fn groups(edits: &[(u64, Vec<u8>)]) -> impl Iterator<Item = (&[(u64, Vec<u8>)], Range<u64>)> {
    edits.chunk_by(|(first, _), (second, _)| second - first < PAGE).map(|group| {
        let start = group[0].0;
        (group, start..group.iter().map(|(address, bytes)| address + bytes.len() as u64).max().unwrap_or(start))
    })
}

/// Whether a process's memory is as these edits would leave it.
pub fn holds(remote: &Remote, edits: &[(u64, Vec<u8>)]) -> bool {
    groups(edits).all(|(group, Range { start, end })| {
        let code = remote.read(RuntimeAddress(start), (end - start) as usize);
        code.is_ok_and(|code| {
            group.iter().all(|(address, bytes)| code[(address - start) as usize..].starts_with(bytes))
        })
    })
}

/// Changes code, given the new bytes in order of address. It gives the edits that would change it back.
pub fn apply(remote: &Remote, edits: &[(u64, Vec<u8>)]) -> Result<Edits> {
    let mut originals = Vec::new();
    for (group, Range { start, end }) in groups(edits) {
        let original = remote.read(RuntimeAddress(start), (end - start) as usize)?;
        let mut code = original.clone();
        for (address, bytes) in group {
            code[(address - start) as usize..][..bytes.len()].copy_from_slice(bytes);
        }
        remote.write(RuntimeAddress(start), &code)?;
        originals.push((start, original));
    }
    Ok(originals)
}
