//! Reads a counter from user space, by the protocol of `perf_event_mmap_page`.

use std::mem::offset_of;

use iced_x86::code_asm::*;
use perfql_base::Result;
use perfql_linux::counter::bindings::perf_event_mmap_page as Page;
pub use perfql_linux::rdpmc::MAY_RDPMC;

use crate::emitter::{Emitter, emit};

pub const LOCK: usize = offset_of!(Page, lock);
pub const INDEX: usize = offset_of!(Page, index);
pub const OFFSET: usize = offset_of!(Page, offset);
pub const WIDTH: usize = offset_of!(Page, pmc_width);
pub const CAPABILITIES: usize = offset_of!(Page, __bindgen_anon_1);

/// Bits that the code sets in its `trouble` word.
pub const RETRIED: i32 = 1;
pub const NOT_COUNTING: i32 = 2;

/// Leaves the event's count in `rax`, given its page in `rsi`. It clobbers `rcx`, `rdx`, `rdi` and the flags.
pub fn emit_read(code: &mut Emitter, trouble: AsmMemoryOperand) -> Result<()> {
    let [mut again, mut stopped, mut check, mut done] = [(); 4].map(|()| code.create_label());
    code.set_label(&mut again)?;
    emit!(code;
        mov(edi, dword_ptr(rsi + LOCK));
        mov(ecx, dword_ptr(rsi + INDEX));
        sub(ecx, 1);
        jb(stopped);
        rdpmc();
        shl(rdx, 32);
        or(rax, rdx);
        // The counter is a signed number of `pmc_width` bits.
        movzx(ecx, word_ptr(rsi + WIDTH));
        neg(ecx);
        shl(rax, cl);
        sar(rax, cl);
    );
    code.set_label(&mut check)?;
    emit!(code;
        add(rax, qword_ptr(rsi + OFFSET));
        cmp(edi, dword_ptr(rsi + LOCK));
        je(done);
        or(trouble, RETRIED);
        jmp(again);
    );
    code.set_label(&mut stopped)?;
    emit!(code; or(trouble, NOT_COUNTING); xor(eax, eax); jmp(check));
    code.set_label(&mut done)?;
    Ok(code.zero_bytes()?)
}
