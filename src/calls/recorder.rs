//! The machine code that probes call, which adds a record to the thread's ring.
//!
//! A record counts once the head has moved, which takes one instruction. If a signal comes before that, perfql sends the
//! thread back to the start of the record, so a handler can have probes too, and need never return.

use std::ops::Range;

use iced_x86::code_asm::*;
use perfql_base::Result;
use perfql_binary::patch::{RED_ZONE, Recorder, probe_code};
use perfql_inject::emitter::{Emitter, emit};
use perfql_inject::rdpmc;

use super::ring::{
    CAPACITY, CHUNK, DESCRIPTORS, HEAD, HEADER_WORDS, HELD, LIMIT, MISSING, PAGES, PENDING, RECORDS, STALL, Shape, TAIL,
};

/// The code runs anywhere, but the assembler takes small addresses for its labels.
const ORIGIN: u64 = 1 << 20;
/// How long a thread sleeps while its ring is full.
const NAP_NS: i32 = 50_000;
/// The pairs of probes in one turn of the calibration loop.
pub const PAIRS_PER_TURN: usize = 16;

pub struct Routine {
    pub recorder: Recorder,
    /// The offsets at which a record is half written.
    pub restartable: Range<u64>,
    /// The offset of a `syscall` instruction.
    pub system_call: u64,
}

fn own(offset: u64) -> AsmMemoryOperand {
    qword_ptr(offset).gs()
}

/// A word of the record that `rbx` selects.
fn field(word: usize) -> AsmMemoryOperand {
    qword_ptr(rbx + (RECORDS + word as u64 * 8)).gs()
}

/// Leaves a channel's reading in `rax`. A counter clobbers `rcx`, `rsi`, `rdi`, `r11` and the word on top of the stack.
fn emit_reading(code: &mut Emitter, channel: usize) -> Result<()> {
    let Some(counter) = (channel as u64).checked_sub(1) else {
        emit!(code; rdtsc(); shl(rdx, 32); or(rax, rdx));
        return Ok(());
    };
    let [mut by_system_call, mut done] = [(); 2].map(|()| code.create_label());
    emit!(code; mov(rsi, own(PAGES + 8 * counter)); test(rsi, rsi); jz(by_system_call));
    emit!(code; test(byte_ptr(rsi + rdpmc::CAPABILITIES), rdpmc::MAY_RDPMC as i32); jz(by_system_call); mov(qword_ptr(rsp), 0));
    rdpmc::emit_read(code, qword_ptr(rsp))?;
    emit!(code; test(qword_ptr(rsp), rdpmc::NOT_COUNTING); jz(done));
    code.set_label(&mut by_system_call)?;
    emit!(code;
        mov(rax, MISSING);
        mov(qword_ptr(rsp), rax);
        mov(rdi, own(DESCRIPTORS + 8 * counter));
        mov(rsi, rsp);
        mov(edx, 8);
        mov(eax, libc::SYS_read as i32);
        syscall();
        mov(rax, qword_ptr(rsp));
    );
    code.set_label(&mut done)?;
    Ok(code.nop()?)
}

/// Turns the record's number in `rbx` into its offset.
fn emit_selection(code: &mut Emitter, shape: Shape) -> Result<()> {
    emit!(code; and(ebx, CAPACITY as i32 - 1); imul_3(ebx, ebx, shape.record_words() as i32 * 8));
    Ok(())
}

/// Waits for room for a chunk, touches its pages, and records what that cost. Signals wait meanwhile.
/// It gives the address of one of its `syscall` instructions.
fn emit_refill(code: &mut Emitter, shape: Shape) -> Result<u64> {
    // The frame: a spare word, the signal masks, a time to sleep, and the readings at the start.
    let (everything, old_mask, nap, before) = (8, 16, 24, 40);
    let (channels, saved) = (0..=shape.counters, [rcx, rsi, rdi, r10, r11]);
    let frame = before + 8 * (shape.counters as i32 + 1);
    saved.iter().try_for_each(|register| code.push(*register))?;
    emit!(code;
        sub(rsp, frame);
        mov(qword_ptr(rsp + everything), -1);
        lea(rsi, ptr(rsp + everything));
        lea(rdx, ptr(rsp + old_mask));
        mov(edi, libc::SIG_SETMASK);
        mov(r10d, 8);
        mov(eax, libc::SYS_rt_sigprocmask as i32);
    );
    let system_call = code.here()?;
    code.syscall()?;
    for channel in channels.clone() {
        emit_reading(code, channel)?;
        code.mov(qword_ptr(rsp + before + 8 * channel as i32), rax)?;
    }
    let [mut check, mut has_room, mut touch] = [(); 3].map(|()| code.create_label());
    code.set_label(&mut check)?;
    emit!(code;
        mov(rax, own(HEAD));
        sub(rax, own(TAIL));
        cmp(rax, (CAPACITY - CHUNK) as i32);
        jl(has_room);
        mov(qword_ptr(rsp + nap), 0);
        mov(qword_ptr(rsp + nap + 8), NAP_NS);
        lea(rdi, ptr(rsp + nap));
        xor(esi, esi);
        mov(eax, libc::SYS_nanosleep as i32);
        syscall();
        jmp(check);
    );
    code.set_label(&mut has_room)?;
    emit!(code; mov(rcx, own(HEAD)); lea(rdx, ptr(rcx + CHUNK - 1)); mov(own(LIMIT), rdx));
    // Otherwise the first use of each page would be a fault inside some call.
    code.set_label(&mut touch)?;
    code.mov(rbx, rdx)?;
    emit_selection(code, shape)?;
    emit!(code; mov(field(0), 0); sub(rdx, 4096 / 8 / shape.record_words() as i32); cmp(rdx, rcx); jg(touch); mov(rbx, rcx));
    emit_selection(code, shape)?;
    emit!(code; mov(field(0), STALL as i32); mov(rax, own(HELD)); mov(field(1), rax); mov(own(HELD), 0));
    for channel in channels {
        emit_reading(code, channel)?;
        emit!(code; sub(rax, qword_ptr(rsp + before + 8 * channel as i32)); mov(field(HEADER_WORDS + channel), rax));
    }
    emit!(code;
        inc(own(HEAD));
        lea(rsi, ptr(rsp + old_mask));
        xor(edx, edx);
        mov(edi, libc::SIG_SETMASK);
        mov(eax, libc::SYS_rt_sigprocmask as i32);
        syscall();
        add(rsp, frame);
    );
    saved.iter().rev().try_for_each(|register| code.pop(*register))?;
    code.ret()?;
    Ok(system_call)
}

pub fn routine(shape: Shape) -> Result<Routine> {
    let mut code = Emitter::at(ORIGIN)?;
    let system_call = emit_refill(&mut code, shape)?;
    // With counters, the last is only a spare word.
    let saved: &[AsmRegister64] = if shape.counters == 0 { &[rbx, rdx] } else { &[rbx, rdx, rcx, rsi, rdi, r11, rax] };
    // Above those: the flags, `rax`, and the return address.
    let number = 8 * (saved.len() as i32 + 3);
    let (program_stack, arguments) = (number + 8 + i32::from(RED_ZONE), 8 + i32::from(RED_ZONE));
    // `lahf` and `seto` keep the arithmetic flags, several times faster than `pushf`.
    let save = |code: &mut Emitter| -> Result<()> {
        emit!(code; push(rax); lahf(); seto(al); push(rax));
        Ok(saved.iter().try_for_each(|register| code.push(*register))?)
    };

    let refill = code.here()?;
    code.call(ORIGIN)?;
    let back = code.open_jump()?;
    let plain = code.pad_to(64, 0)?;
    save(&mut code)?;
    let restart = code.here()?;
    code.close_jump(back, restart);
    emit!(code; mov(rbx, own(HEAD)); cmp(rbx, own(LIMIT)); jae(refill));
    emit_selection(&mut code, shape)?;
    emit!(code;
        lea(rdx, ptr(rsp + program_stack));
        mov(field(1), rdx);
        mov(eax, dword_ptr(rdx));
        shl(rax, 32);
        or(rax, qword_ptr(rsp + number));
        mov(field(0), rax);
    );
    for channel in 0..=shape.counters {
        emit_reading(&mut code, channel)?;
        code.mov(field(HEADER_WORDS + channel), rax)?;
    }
    code.inc(own(HEAD))?;
    let committed = code.here()?;
    saved.iter().rev().try_for_each(|register| code.pop(*register))?;
    emit!(code; pop(rax); add(al, 127); sahf(); pop(rax); ret_1(arguments));

    let leave = code.here()?;
    save(&mut code)?;
    emit!(code; lea(rdx, ptr(rsp + program_stack)); cmp(rdx, own(PENDING)); jbe(restart); mov(own(PENDING), rdx); jmp(restart));

    let nothing_pending = code.here()?;
    emit!(code; pop(rcx); ret_1(arguments));
    let rejoin = code.here()?;
    emit!(code; push(rcx); mov(rcx, own(PENDING)); jrcxz(nothing_pending); pop(rcx));
    save(&mut code)?;
    emit!(code; lea(rdx, ptr(rsp + program_stack)); cmp(rdx, own(PENDING)); jbe(restart); mov(own(PENDING), 0); jmp(restart));

    let [leave, rejoin, plain, restart, committed, system_call] =
        [leave, rejoin, plain, restart, committed, system_call].map(|at| at - ORIGIN);
    Ok(Routine {
        recorder: Recorder { code: code.finish()?.1, leave, rejoin, plain },
        restartable: restart..committed,
        system_call,
    })
}

/// Code for offset `start` after the routine, which runs `r12` turns of probes with nothing between them but the jumps
/// that lead into and out of real ones. It ends in `int3`.
pub fn calibration(routine: &Routine, start: u64) -> Result<Vec<u8>> {
    let mut code = Emitter::at(ORIGIN + start)?;
    for jumps in [1, 2].repeat(PAIRS_PER_TURN) {
        for _ in 0..jumps {
            let jump = code.open_jump()?;
            code.raw(&[0xcc; 11])?;
            let next = code.here()?;
            code.close_jump(jump, next);
        }
        let here = code.here()?;
        code.raw(&probe_code(here, 0, ORIGIN + routine.recorder.plain).collect::<Vec<u8>>())?;
    }
    emit!(code; dec(r12); jnz(ORIGIN + start); int3());
    Ok(code.finish()?.1)
}
