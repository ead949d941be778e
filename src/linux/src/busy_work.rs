//! Loops that are the same instructions in every build, for probing the core that perfql itself runs on.

use std::arch::asm;

/// 128 multiplies a round, each waiting for the last. A busy sibling thread barely slows them.
pub fn dependent_multiplies(rounds: u32) {
    for _ in 0..rounds {
        // SAFETY: it changes only the register that it declares.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!(".rept 128", "imul {0:e}, {0:e}", ".endr", out(reg) _, options(nomem, nostack));
            #[cfg(target_arch = "aarch64")]
            asm!(".rept 128", "mul {0:w}, {0:w}, {0:w}", ".endr", out(reg) _, options(nomem, nostack));
        }
    }
}

/// 256 adds a round, in eight chains. They fill the core, so a busy sibling thread slows them.
pub fn independent_adds(rounds: u32) {
    macro_rules! adds {
        ($add:literal) => {
            asm!(
                ".rept 32", ".irp to, {0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}", $add, ".endr", ".endr",
                out(reg) _, out(reg) _, out(reg) _, out(reg) _, out(reg) _, out(reg) _, out(reg) _, out(reg) _,
                options(nomem, nostack),
            )
        };
    }
    for _ in 0..rounds {
        // SAFETY: it changes only the registers that it declares.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            adds!("add \\to, \\to");
            #[cfg(target_arch = "aarch64")]
            adds!("add \\to, \\to, \\to");
        }
    }
}
