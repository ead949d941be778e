//! Labels for perfql. SPDX-License-Identifier: MIT OR Apache-2.0
//!
//! Copy this file into a crate, and declare it with `#[macro_use] mod perf;`. Then `perf_label!(hot_begin);` and
//! `perf_label!(hot_end);` mark the region `program:hot_begin..hot_end`.

/// Emits no instruction, only an entry in the section `.perf.label`: the 8-byte address, the name and a NUL.
///
/// Memory accesses stay on their side of it. `std::hint::black_box` holds arithmetic in place too.
#[macro_export]
macro_rules! perf_label {
    ($name:ident) => {
        // SAFETY: it runs nothing. "R" keeps the entry through --gc-sections.
        unsafe {
            ::core::arch::asm!(
                "902:",
                ".pushsection .perf.label, \"awR?\", @progbits",
                ".quad 902b",
                concat!(".asciz \"", stringify!($name), "\""),
                ".popsection",
                options(nostack, preserves_flags),
            )
        }
    };
}
