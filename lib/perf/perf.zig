//! Labels for perfql, for Zig 0.15 with its LLVM backend. SPDX-License-Identifier: MIT OR Apache-2.0
//!
//! After `const perf_label = @import("perf.zig").perf_label;`, the calls `perf_label("hot_begin");` and
//! `perf_label("hot_end");` mark the region `program:hot_begin..hot_end`. Release modes use LLVM; Debug needs `-fllvm`.

/// Emits no instruction, only an entry in the section `.perf.label`: the 8-byte address, the name and a NUL.
pub inline fn perf_label(comptime name: []const u8) void {
    // "R" keeps the entry through --gc-sections.
    asm volatile ("902:\n" ++
            ".pushsection .perf.label, \"awR\", @progbits\n" ++
            ".quad 902b\n" ++
            ".asciz \"" ++ name ++ "\"\n" ++
            ".popsection" ::: .{ .memory = true });
}
