//! The names of system calls, on this machine's architecture.

#[cfg(target_arch = "aarch64")]
use syscalls::arm::Sysno as Compat;
#[cfg(target_arch = "x86_64")]
use syscalls::x86::Sysno as Compat;

/// A 32-bit program numbers its calls differently. This is added to its numbers, to keep the two apart.
pub const COMPAT_BASE: i64 = 1 << 32;

pub fn name(number: i64) -> Option<&'static str> {
    match number {
        COMPAT_BASE.. => Some(Compat::new((number - COMPAT_BASE).try_into().ok()?)?.name()),
        _ => Some(syscalls::Sysno::new(number.try_into().ok()?)?.name()),
    }
}
