//! The system calls with which a forked child ends, made from a table.
//!
//! The first of them drop nearly all of the child's memory. After that no compiled function can be called, since even a
//! call reads the program's table of addresses, so a few instructions of assembly make the rest.

use std::arch::asm;
use std::ops::Range;
use std::os::fd::RawFd;

/// The status of a child that could not run its program.
const FAILED: usize = 127;

/// The assembly below depends on this layout.
#[repr(C)]
pub(crate) struct SystemCall {
    number: libc::c_long,
    arguments: [usize; 4],
    /// A result below this is a failure.
    least_result: isize,
    /// What a failure reports: the caller's number for this step, and then the errno.
    report: [i32; 2],
}

impl SystemCall {
    /// One that may fail.
    pub fn new(number: libc::c_long, given: &[usize]) -> Self {
        let mut arguments = [0; 4];
        arguments[..given.len()].copy_from_slice(given);
        Self { number, arguments, least_result: isize::MIN, report: [0; 2] }
    }

    pub fn must_give(self, least_result: isize, step: i32) -> Self {
        Self { least_result, report: [step, 0], ..self }
    }
}

pub(crate) fn addresses_of<T>(items: &[T]) -> Range<usize> {
    items.as_ptr().addr()..items.as_ptr().addr() + size_of_val(items)
}

/// Makes the calls in turn until one fails, writes that one's report to `report`, and exits.
///
/// # Safety
///
/// Only a forked child may call it. The last call must be an `execve` that must succeed, and no call may drop the table
/// or what a later call points to.
pub(crate) unsafe fn make(calls: &mut [SystemCall], report: RawFd) -> ! {
    // SAFETY: the code touches only the table, never goes past its last entry, and does not return.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "2: mov rax, [r12]",
            "mov rdi, [r12 + 8]", "mov rsi, [r12 + 16]", "mov rdx, [r12 + 24]", "mov r10, [r12 + 32]",
            "syscall",
            "add r12, {size}",
            "cmp rax, [r12 - 16]",
            "jge 2b",
            "neg eax", "mov [r12 - 4], eax",
            "mov edi, r13d", "lea rsi, [r12 - 8]", "mov edx, 8", "mov eax, {write}", "syscall",
            "mov edi, {failed}", "mov eax, {exit}", "syscall",
            size = const size_of::<SystemCall>(), write = const libc::SYS_write, exit = const libc::SYS_exit_group,
            failed = const FAILED, in("r12") calls.as_mut_ptr(), in("r13") report, options(noreturn, nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "2: ldr x8, [x20]",
            "ldp x0, x1, [x20, 8]", "ldp x2, x3, [x20, 24]",
            "svc 0",
            "add x20, x20, {size}",
            "ldur x1, [x20, -16]", "cmp x0, x1",
            "b.ge 2b",
            "neg w0, w0", "stur w0, [x20, -4]",
            "mov w0, w21", "sub x1, x20, 8", "mov x2, 8", "mov x8, {write}", "svc 0",
            "mov x0, {failed}", "mov x8, {exit}", "svc 0",
            size = const size_of::<SystemCall>(), write = const libc::SYS_write, exit = const libc::SYS_exit_group,
            failed = const FAILED, in("x20") calls.as_mut_ptr(), in("x21") report, options(noreturn, nostack),
        );
    }
}
