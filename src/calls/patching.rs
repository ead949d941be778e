//! Puts probes into the code of a stopped process, and takes them out again.

use perfql_base::{Job, Result, fail, failure, refuse};
use perfql_binary::patch::{self, Recorder, Rewrite, Tracked};
use perfql_binary::{Image, Machine, RuntimeAddress};
use perfql_inject::{Module, PAGE, Remote};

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

/// Plans the probes for one binary, and maps the code that they run. The binary itself changes only with `apply`.
pub fn prepare(
    remote: &Remote,
    module: &Module,
    tracked: &[(u32, Tracked)],
    recorder: &Recorder,
    job: &Job,
) -> Result<Rewrite> {
    let (image, free) = (Image::of(module.elf()), remote.free_space()?);
    let rewrite = patch::rewrite(&image, module.bias, tracked, recorder, &free, &|| job.cancel.is_requested());
    job.check_cancelled()?;
    let rewrite = rewrite
        .ok_or_else(|| failure!("there is no free memory within a jump's reach of {}", module.binary.path.display()))?;
    for (address, code) in &rewrite.mappings {
        remote.map_code(Some(RuntimeAddress(*address)), code)?;
    }
    Ok(rewrite)
}

/// Changes code, given the new bytes in order of address. It gives the edits that would change it back.
pub fn apply(remote: &Remote, edits: &[(u64, Vec<u8>)]) -> Result<Vec<(u64, Vec<u8>)>> {
    let mut originals = Vec::new();
    // Edits that are close together are written at once.
    for group in edits.chunk_by(|(first, _), (second, _)| second - first < PAGE) {
        let start = group[0].0;
        let end = group.iter().map(|(address, bytes)| address + bytes.len() as u64).max().unwrap_or(start);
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
