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

/// Four instructions a round, of which one is a branch.
#[inline(never)]
pub fn counted_loop(rounds: u32) {
    // SAFETY: it changes only the register that it declares, and the flags.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("2: nop", "nop", "dec {0:e}", "jnz 2b", inout(reg) rounds.max(1) => _, options(nomem, nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("2: nop", "nop", "subs {0:w}, {0:w}, 1", "b.ne 2b", inout(reg) rounds.max(1) => _, options(nomem, nostack));
    }
}

/// One page fault a round.
pub fn touch_fresh_pages(rounds: u32) {
    let page = crate::ring::page_size();
    let Ok(mut pages) = memmap2::MmapMut::map_anon(rounds as usize * page) else { return };
    // A kernel that refuses this has no huge pages.
    let _ = pages.advise(memmap2::Advice::NoHugePage);
    pages.iter_mut().step_by(page).for_each(|byte| *byte = 1);
    std::hint::black_box(&mut pages);
}
