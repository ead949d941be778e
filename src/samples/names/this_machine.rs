//! The running kernel, for recordings that were made on it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use perfql_binary::{Elf, build_id_in_notes, build_id_text};
use perfql_linux::Pid;
use perfql_linux::maps::mappings;

pub fn kernel_build_id() -> Option<Vec<u8>> {
    build_id_in_notes(&fs::read("/sys/kernel/notes").ok()?).map(Vec::from)
}

pub fn is_this_kernel(build_id: &str) -> bool {
    kernel_build_id().is_some_and(|ours| build_id_text(&ours) == build_id)
}

/// The kernel maps the same one into every 64-bit process, this one included.
pub fn vdso() -> Option<Elf> {
    let vdso = mappings(Pid::this()).ok()?.into_iter().find(|mapping| mapping.name == "[vdso]")?.range;
    let mut bytes = vec![0; (vdso.end - vdso.start) as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, vdso.start).ok()?;
    Elf::parse(Arc::new(bytes)).ok()
}
