//! Code that reads the clocks inside the measured process.

use iced_x86::code_asm::*;
use perfql_base::Result;
use perfql_linux::topology::Model;

use crate::emitter::{Emitter, emit};

/// Reads the time-stamp counter into `edx:eax`, once all earlier instructions are done. It clobbers `rcx`, and keeps
/// the flags. Later instructions may start before it, unless an `lfence` follows.
pub fn emit_read_ticks(code: &mut Emitter) -> Result<()> {
    // On Zen 3, `rdtsc` reads up to 8 cycles late, depending on the number of loads before it. `rdtscp` does not.
    if Model::get().has("rdtscp") {
        emit!(code; rdtscp());
    } else {
        emit!(code; lfence(); rdtsc());
    }
    Ok(())
}

/// Leaves the CPU time of the thread, or of its whole process, in `rax`, in nanoseconds. `rsi` must point to 16 spare
/// bytes. It clobbers `rcx`, `rdi`, `r11` and the flags.
pub fn emit_read_cpu_time(code: &mut Emitter, whole_process: bool) -> Result<()> {
    let clock = if whole_process { libc::CLOCK_PROCESS_CPUTIME_ID } else { libc::CLOCK_THREAD_CPUTIME_ID };
    emit!(code;
        mov(edi, clock);
        mov(eax, libc::SYS_clock_gettime as i32);
        syscall();
        imul_3(rax, qword_ptr(rsi), 1_000_000_000);
        add(rax, qword_ptr(rsi + 8));
    );
    Ok(())
}
