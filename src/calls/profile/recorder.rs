//! The machine code that probes call, which adds a record to the thread's ring.
//!
//! A record counts once the head has moved, which takes one instruction. If a signal comes before that, perfql sends the
//! thread back to the start of the record, so a handler can have probes too, and need never return.

use std::ops::Range;

use iced_x86::code_asm::*;
use perfql_base::Result;
use perfql_binary::patch::{Probe, RED_ZONE, Recorder, probe_code};
use perfql_inject::emitter::{Emitter, emit};

use crate::channels::emit_read_counter;
use crate::ring::{CAPACITY, CHUNK, HEAD, ORIGIN, OWN_VARIABLES, RECORDS, TAIL, emit_nap, own};

// The routine's variables in a slot.
/// When the head gets here, the thread checks for room.
pub const LIMIT: u64 = OWN_VARIABLES;
/// The highest stack pointer at which a call has left for code without probes, until that has returned; or 0.
const PENDING: u64 = OWN_VARIABLES + 8;
/// The ticks for which perfql has held the thread since its last stall record.
pub const HELD: u64 = OWN_VARIABLES + 16;

/// A record starts with the probe's number and the low half of the word on top of the stack, and then the stack pointer.
/// A reading of each channel follows, the time-stamp counter first.
pub const HEADER_WORDS: usize = 2;
/// The number of a record whose readings are what the thread spent waiting, and whose second word is `HELD`.
pub const STALL: u32 = Probe::UNUSED_NUMBERS;
/// The pairs of probes in one turn of the calibration loop.
pub const PAIRS_PER_TURN: usize = 16;

pub struct Routine {
    pub recorder: Recorder,
    /// The offsets at which a record is half written.
    pub restartable: Range<u64>,
}

pub fn record_words(counters: usize) -> usize {
    HEADER_WORDS + 1 + counters
}

/// A word of the record that `rbx` selects.
fn field(word: usize) -> AsmMemoryOperand {
    qword_ptr(rbx + (RECORDS + word as u64 * 8)).gs()
}

/// Leaves a channel's reading in `rax`. A counter clobbers `rcx`, `rsi`, `rdi`, `r11` and the word on top of the stack.
fn emit_reading(code: &mut Emitter, channel: usize) -> Result<()> {
    match channel.checked_sub(1) {
        Some(counter) => emit_read_counter(code, counter)?,
        None => emit!(code; rdtsc(); shl(rdx, 32); or(rax, rdx)),
    }
    Ok(())
}

/// Turns the record's number in `rbx` into its offset.
fn emit_selection(code: &mut Emitter, counters: usize) -> Result<()> {
    emit!(code; and(ebx, CAPACITY as i32 - 1); imul_3(ebx, ebx, record_words(counters) as i32 * 8));
    Ok(())
}

/// Waits for room for a chunk, touches its pages, and records what that cost. Signals wait meanwhile.
fn emit_refill(code: &mut Emitter, counters: usize) -> Result<()> {
    // The frame: a spare word, the signal masks, and the readings at the start.
    let (everything, old_mask, before) = (8, 16, 24);
    let (channels, saved) = (0..=counters, [rcx, rsi, rdi, r10, r11]);
    let frame = before + 8 * (counters as i32 + 1);
    saved.iter().try_for_each(|register| code.push(*register))?;
    emit!(code;
        sub(rsp, frame);
        mov(qword_ptr(rsp + everything), -1);
        lea(rsi, ptr(rsp + everything));
        lea(rdx, ptr(rsp + old_mask));
        mov(edi, libc::SIG_SETMASK);
        mov(r10d, 8);
        mov(eax, libc::SYS_rt_sigprocmask as i32);
        syscall();
    );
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
    );
    emit_nap(code)?;
    emit!(code; jmp(check));
    code.set_label(&mut has_room)?;
    emit!(code; mov(rcx, own(HEAD)); lea(rdx, ptr(rcx + CHUNK - 1)); mov(own(LIMIT), rdx));
    // Otherwise the first use of each page would be a fault inside some call.
    code.set_label(&mut touch)?;
    code.mov(rbx, rdx)?;
    emit_selection(code, counters)?;
    emit!(code; mov(field(0), 0); sub(rdx, 4096 / 8 / record_words(counters) as i32); cmp(rdx, rcx); jg(touch); mov(rbx, rcx));
    emit_selection(code, counters)?;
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
    Ok(code.ret()?)
}

pub fn routine(counters: usize) -> Result<Routine> {
    let mut code = Emitter::at(ORIGIN)?;
    emit_refill(&mut code, counters)?;
    // With counters, the last is only a spare word.
    let saved: &[AsmRegister64] = if counters == 0 { &[rbx, rdx] } else { &[rbx, rdx, rcx, rsi, rdi, r11, rax] };
    // Above those: the flags, `rax`, and the return address.
    let number = 8 * (saved.len() as i32 + 3);
    let (program_stack, arguments) = (number + 8 + i32::from(RED_ZONE), 8 + i32::from(RED_ZONE));
    // `lahf` and `seto` keep the arithmetic flags, several times faster than `pushf`.
    let save = |code: &mut Emitter| -> Result<()> {
        emit!(code; push(rax); lahf(); seto(al); push(rax));
        Ok(saved.iter().try_for_each(|register| code.push(*register))?)
    };

    let refill = code.here()?;
    code.call(ORIGIN.0)?;
    let back = code.open_jump()?;
    let plain = code.pad_to(64, 0)?;
    save(&mut code)?;
    let restart = code.here()?;
    code.close_jump(back, restart);
    emit!(code; mov(rbx, own(HEAD)); cmp(rbx, own(LIMIT)); jae(refill.0));
    emit_selection(&mut code, counters)?;
    emit!(code;
        lea(rdx, ptr(rsp + program_stack));
        mov(field(1), rdx);
        mov(eax, dword_ptr(rdx));
        shl(rax, 32);
        or(rax, qword_ptr(rsp + number));
        mov(field(0), rax);
    );
    for channel in 0..=counters {
        emit_reading(&mut code, channel)?;
        code.mov(field(HEADER_WORDS + channel), rax)?;
    }
    code.inc(own(HEAD))?;
    let committed = code.here()?;
    saved.iter().rev().try_for_each(|register| code.pop(*register))?;
    emit!(code; pop(rax); add(al, 127); sahf(); pop(rax); ret_1(arguments));

    let leave = code.here()?;
    save(&mut code)?;
    emit!(code; lea(rdx, ptr(rsp + program_stack)); cmp(rdx, own(PENDING)); jbe(restart.0); mov(own(PENDING), rdx); jmp(restart.0));

    let nothing_pending = code.here()?;
    emit!(code; pop(rcx); ret_1(arguments));
    let rejoin = code.here()?;
    emit!(code; push(rcx); mov(rcx, own(PENDING)); jrcxz(nothing_pending.0); pop(rcx));
    save(&mut code)?;
    emit!(code; lea(rdx, ptr(rsp + program_stack)); cmp(rdx, own(PENDING)); jbe(restart.0); mov(own(PENDING), 0); jmp(restart.0));

    let [leave, rejoin, plain, restart, committed] =
        [leave, rejoin, plain, restart, committed].map(|at| at.0 - ORIGIN.0);
    let mut entries = [plain; Probe::KINDS];
    (entries[Probe::Leave.kind()], entries[Probe::Rejoin.kind()]) = (leave, rejoin);
    let recorder = Recorder { code: code.finish()?.1, entries, guards: Default::default() };
    Ok(Routine { recorder, restartable: restart..committed })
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
        code.raw(
            &probe_code(here.0, 0, ORIGIN.0 + routine.recorder.entries[Probe::Return.kind()]).collect::<Vec<u8>>(),
        )?;
    }
    emit!(code; dec(r12); jnz(ORIGIN.0 + start); int3());
    Ok(code.finish()?.1)
}
