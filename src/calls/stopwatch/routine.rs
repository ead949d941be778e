//! The machine code that the stopwatch's probes call.
//!
//! A thread has at most one timed call open. Its start notes the stack pointer, so that the probes of nested calls,
//! which are lower on the stack, can be skipped by a compare and a jump. Its end writes one record.
//!
//! Between calls, the thread now and then takes a *checkpoint*. That records its CPU time, which shows time spent off
//! the CPU, and times two chains of multiplies with the very same code: a short one for the cost of the probes, and a
//! long one for the clock rate.

use iced_x86::code_asm::*;
use perfql_base::Result;
use perfql_binary::RuntimeAddress;
use perfql_binary::patch::{Probe, RED_ZONE, Recorder, probe_code};
use perfql_inject::clock::{emit_read_cpu_time, emit_read_ticks};
use perfql_inject::emitter::{Emitter, OpenJump, emit};
use perfql_method::multiplies::{BASELINE_MULTIPLIES, REFERENCE_MULTIPLIES};

use crate::channels::emit_read_counter;
use crate::ring::{
    CAPACITY, HEAD, ORIGIN, OWN_VARIABLES, RECORDS, SAVED_COUNTS, SCRATCH, SHARED_VARIABLES, SLOT_ADDRESS, TAIL,
    emit_nap, own,
};

// The routine's variables in a slot.
/// The stack pointer at the start of the open call, or 0.
pub const OPEN_AT: u64 = OWN_VARIABLES;
/// The same, but all ones if no call is open. It starts as 0, until the thread's first probe corrects that.
const CLOSE_AT: u64 = OWN_VARIABLES + 8;
/// The calls that have started inside the open one.
pub const NESTED: u64 = OWN_VARIABLES + 16;
/// The time-stamp counter at the start and at the end of the call.
pub const STARTED: u64 = OWN_VARIABLES + 24;
const STOPPED: u64 = OWN_VARIABLES + 32;
/// The number of the open call, or one of the tags below.
pub const NUMBER: u64 = OWN_VARIABLES + 40;
/// The return address of the open call, if it has made a tail call to code without probes; or 0.
pub const LEFT_FOR: u64 = OWN_VARIABLES + 48;
/// The CPU time, in nanoseconds, of the threads that the open call started and that have ended. perfql adds to it.
pub const HELPER_TIME: u64 = OWN_VARIABLES + 56;
/// When the next checkpoint is due, and the next long chain.
const CHECKPOINT_DUE: u64 = OWN_VARIABLES + 64;
const REFERENCE_DUE: u64 = OWN_VARIABLES + 72;
/// The calls whose end was never seen.
pub const LOST: u64 = OWN_VARIABLES + 80;
/// How often perfql has stopped the thread. The kernel counts each stop as a voluntary context switch.
pub const TRACER_STOPS: u64 = OWN_VARIABLES + 88;
/// How many checkpoints have come before calls.
const CHECKPOINTS: u64 = OWN_VARIABLES + 96;

// The whole program's variables, in the first slot.
/// How many calls have started.
pub const CALLS: u64 = SHARED_VARIABLES;
/// A call with this number or a higher one stops for perfql before it starts.
pub const NEXT_TRAP: u64 = SHARED_VARIABLES + 64;

/// The words of a record. For a call, the first is its number, and a difference for each counter follows the last.
pub mod word {
    pub const TAG: usize = 0;
    pub const STARTED: usize = 1;
    pub const STOPPED: usize = 2;
    pub const NESTED: usize = 3;
    pub const LEFT_FOR: usize = 4;
    pub const HELPER_TIME: usize = 5;
    /// The number of the probe that ended the call.
    pub const ENDED_BY: usize = 6;
    pub const COUNTS: usize = 7;
    // In a record of the clocks, `STARTED` is followed by these.
    pub const CPU_TIME: usize = 2;
    pub const TIMES_BLOCKED: usize = 3;
}

/// The tags of the records that are not calls.
pub const CLOCKS: i32 = -1;
pub const BASELINE: i32 = -2;
pub const REFERENCE: i32 = -3;

/// The first baseline of a checkpoint warms the code up, and is not recorded as one.
pub const WARM_UP: i32 = -4;
const BASELINES_PER_CHECKPOINT: usize = 3;
/// The first baselines of a thread are slow, since their code is new to the CPU. After so many checkpoints the reader
/// has forgotten those.
const FIRST_CHECKPOINTS: i32 = 24;

/// A call this long may have lost the CPU, so a checkpoint follows it.
const LONG_CALL_NANOSECONDS: f64 = 10_000.0;
/// A checkpoint precedes a call if the last one is this old. After a long call the limit is lower: the next one is
/// probably long too, and time off the CPU before it must not be taken for its own.
const CHECKPOINT_NANOSECONDS: f64 = 200_000.0;
const CHECKPOINT_AFTER_LONG_NANOSECONDS: f64 = 2_000.0;
const REFERENCE_NANOSECONDS: f64 = 1_000_000.0;

/// Saved before the clock is read, and after it with the flags. The last is only a spare word.
const SAVED_FIRST: [AsmRegister64; 3] = [rax, rcx, rdx];
const SAVED_LATER: [AsmRegister64; 5] = [rbx, rsi, rdi, r11, rax];
/// With everything saved, the offsets from `rsp` of the probe's number, and of the program's own stack.
const PROBE_NUMBER: i32 = 8 * (SAVED_FIRST.len() + 1 + SAVED_LATER.len() + 1) as i32;
const PROGRAM_STACK: i32 = PROBE_NUMBER + PROBE_ARGUMENTS;
/// What a probe puts on the stack above its return address.
pub const PROBE_ARGUMENTS: i32 = 8 + RED_ZONE as i32;

/// The opcodes of `jb` and `jbe` with a one-byte displacement.
const JUMP_IF_BELOW: u8 = 0x72;
const JUMP_IF_BELOW_OR_EQUAL: u8 = 0x76;

pub struct Routine {
    pub recorder: Recorder,
    /// The offset at which a thread is after the trap of `NEXT_TRAP`. It has the program's registers then, and on
    /// its stack only the probe's return address and arguments.
    pub after_trap: u64,
}

pub fn record_words(counters: usize) -> usize {
    word::COUNTS + counters
}

/// A word of the record that `rbx` selects.
fn field(word: usize) -> AsmMemoryOperand {
    qword_ptr(rbx + (RECORDS + word as u64 * 8)).gs()
}

struct Writer {
    code: Emitter,
    counters: usize,
    ticks_per_nanosecond: f64,
}

/// `first_slot` is where the program has the slots.
pub fn routine(counters: usize, first_slot: RuntimeAddress, ticks_per_nanosecond: f64) -> Result<Routine> {
    let mut writer = Writer { code: Emitter::at(ORIGIN)?, counters, ticks_per_nanosecond };
    let (save_and_start_clock, start_clock) = writer.start_clock()?;
    let (stop, checkpoint_jump) = writer.stop()?;
    let checkpoint = writer.checkpoint(save_and_start_clock, stop)?;
    writer.code.close_jump(checkpoint_jump, checkpoint);
    let (start, after_trap) = writer.start(first_slot, checkpoint, save_and_start_clock, start_clock)?;
    let leave = writer.leave()?;

    let mut entries = [stop; Probe::KINDS];
    (entries[Probe::Enter(0).kind()], entries[Probe::Begin(0).kind()]) = (start, start);
    entries[Probe::Leave.kind()] = leave;
    let mut guards: [Vec<u8>; Probe::KINDS] = Default::default();
    guards[Probe::Enter(0).kind()] = entry_guard()?;
    guards[Probe::Return.kind()] = exit_guard(JUMP_IF_BELOW)?;
    // These run after the return address has been popped.
    guards[Probe::Rejoin.kind()] = exit_guard(JUMP_IF_BELOW_OR_EQUAL)?;
    guards[Probe::Land.kind()] = exit_guard(JUMP_IF_BELOW_OR_EQUAL)?;
    let recorder = Recorder {
        code: writer.code.finish()?.1,
        entries: entries.map(|entry| entry.0 - ORIGIN.0),
        guards,
        wants_stand_ins: false,
    };
    Ok(Routine { recorder, after_trap: after_trap.0 - ORIGIN.0 })
}

/// Skips the probe of a call that starts inside the open one.
fn entry_guard() -> Result<Vec<u8>> {
    let mut code = Emitter::at(ORIGIN)?;
    emit!(code; inc(own(NESTED)); cmp(rsp, own(OPEN_AT)));
    code.raw(&[JUMP_IF_BELOW_OR_EQUAL])?;
    Ok(code.finish()?.1)
}

/// Skips the probe unless the stack has shrunk to where the open call started.
fn exit_guard(jump: u8) -> Result<Vec<u8>> {
    let mut code = Emitter::at(ORIGIN)?;
    emit!(code; cmp(rsp, own(CLOSE_AT)));
    code.raw(&[jump])?;
    Ok(code.finish()?.1)
}

impl Writer {
    fn ticks(&self, nanoseconds: f64) -> i32 {
        (nanoseconds * self.ticks_per_nanosecond) as i32
    }

    fn save_first(&mut self) -> Result<()> {
        Ok(SAVED_FIRST.iter().try_for_each(|register| self.code.push(*register))?)
    }

    fn save_later(&mut self) -> Result<()> {
        // `lahf` and `seto` keep the arithmetic flags, several times faster than `pushf`.
        emit!(self.code; lahf(); seto(al); push(rax));
        Ok(SAVED_LATER.iter().try_for_each(|register| self.code.push(*register))?)
    }

    fn restore_later(&mut self) -> Result<()> {
        SAVED_LATER.iter().rev().try_for_each(|register| self.code.pop(*register))?;
        emit!(self.code; pop(rax); add(al, 127); sahf());
        Ok(())
    }

    fn restore_first(&mut self) -> Result<()> {
        Ok(SAVED_FIRST.iter().rev().try_for_each(|register| self.code.pop(*register))?)
    }

    fn restore_and_return(&mut self) -> Result<()> {
        self.restore_later()?;
        self.restore_first()?;
        Ok(self.code.ret_1(PROBE_ARGUMENTS)?)
    }

    /// Stores the time-stamp counter in a variable of the slot. It keeps the flags.
    fn store_ticks(&mut self, variable: u64) -> Result<()> {
        emit_read_ticks(&mut self.code)?;
        emit!(self.code; mov(dword_ptr(variable).gs(), eax); mov(dword_ptr(variable + 4).gs(), edx));
        Ok(())
    }

    /// Leaves the time-stamp counter in `rax`, without waiting for earlier instructions.
    fn roughly_now(&mut self) -> Result<()> {
        emit!(self.code; rdtsc(); shl(rdx, 32); or(rax, rdx));
        Ok(())
    }

    /// Waits until the ring has room, and selects the next record with `rbx`.
    fn select_record(&mut self) -> Result<()> {
        let [mut check, mut has_room] = [(); 2].map(|()| self.code.create_label());
        self.code.set_label(&mut check)?;
        emit!(self.code; mov(rbx, own(HEAD)); mov(rax, rbx); sub(rax, own(TAIL)); cmp(rax, CAPACITY as i32); jb(has_room));
        emit_nap(&mut self.code)?;
        emit!(self.code; jmp(check));
        self.code.set_label(&mut has_room)?;
        emit!(self.code; and(ebx, CAPACITY as i32 - 1); imul_3(ebx, ebx, 8 * record_words(self.counters) as i32));
        Ok(())
    }

    /// The last thing before a call: it reads the counters and the clock, and returns from the probe. It gives two
    /// entries: for a probe, and for code that has saved the registers already.
    fn start_clock(&mut self) -> Result<(RuntimeAddress, RuntimeAddress)> {
        let from_probe = self.code.here()?;
        self.save_first()?;
        self.save_later()?;
        let when_saved = self.code.here()?;
        for counter in 0..self.counters {
            emit_read_counter(&mut self.code, counter)?;
            emit!(self.code; mov(own(SAVED_COUNTS + 8 * counter as u64), rax));
        }
        self.restore_later()?;
        self.store_ticks(STARTED)?;
        self.restore_first()?;
        emit!(self.code; lfence(); ret_1(PROBE_ARGUMENTS));
        Ok((from_probe, when_saved))
    }

    /// The entry for the end of a call. It gives that, and a jump that must be pointed at the checkpoint.
    fn stop(&mut self) -> Result<(RuntimeAddress, OpenJump)> {
        let to_checkpoint = self.code.here()?;
        let checkpoint_jump = self.code.open_jump()?;
        let entry = self.code.pad_to(64, 0)?;
        self.save_first()?;
        self.store_ticks(STOPPED)?;
        self.save_later()?;
        let [mut ends, mut closes, mut done] = [(); 3].map(|()| self.code.create_label());
        // The end of a region has no guard. Its stack may be lower than at its start, unless that is by recursion.
        emit!(self.code;
            cmp(own(OPEN_AT), 0);
            je(closes);
            cmp(qword_ptr(rsp + PROBE_NUMBER), Probe::End(0).number() as i32);
            jne(ends);
            cmp(own(NESTED), 0);
            je(ends);
            lea(rax, ptr(rsp + PROGRAM_STACK));
            cmp(rax, own(OPEN_AT));
            jb(done);
        );
        self.code.set_label(&mut ends)?;
        // Two labels cannot share an instruction.
        self.code.zero_bytes()?;
        for counter in 0..self.counters {
            emit_read_counter(&mut self.code, counter)?;
            emit!(self.code; sub(rax, own(SAVED_COUNTS + 8 * counter as u64)); mov(own(SAVED_COUNTS + 8 * counter as u64), rax));
        }
        self.select_record()?;
        let variables = [
            (word::TAG, NUMBER),
            (word::STARTED, STARTED),
            (word::STOPPED, STOPPED),
            (word::NESTED, NESTED),
            (word::LEFT_FOR, LEFT_FOR),
            (word::HELPER_TIME, HELPER_TIME),
        ];
        let counts = (0..self.counters).map(|counter| (word::COUNTS + counter, SAVED_COUNTS + 8 * counter as u64));
        for (word, variable) in variables.into_iter().chain(counts) {
            emit!(self.code; mov(rax, own(variable)); mov(field(word), rax));
        }
        let (long_call, soon) = (self.ticks(LONG_CALL_NANOSECONDS), self.ticks(CHECKPOINT_AFTER_LONG_NANOSECONDS));
        emit!(self.code;
            mov(rax, qword_ptr(rsp + PROBE_NUMBER));
            mov(field(word::ENDED_BY), rax);
            inc(own(HEAD));
            // A checkpoint's own chains end here.
            cmp(own(NUMBER), 0);
            jl(done);
            mov(rax, own(STOPPED));
            sub(rax, own(STARTED));
            cmp(rax, long_call);
            jb(closes);
            call(to_checkpoint.0);
        );
        self.roughly_now()?;
        emit!(self.code; add(rax, soon); mov(own(CHECKPOINT_DUE), rax));
        self.code.set_label(&mut closes)?;
        emit!(self.code; mov(own(CLOSE_AT), -1); mov(own(OPEN_AT), 0));
        self.code.set_label(&mut done)?;
        self.restore_and_return()?;
        Ok((entry, checkpoint_jump))
    }

    /// Times a chain of multiplies as if it were a call, with the jumps that lead out of and into real probes.
    fn time_chain(&mut self, tag: i32, multiplies: u32, start: RuntimeAddress, stop: RuntimeAddress) -> Result<()> {
        const UNROLLED: u32 = 32;
        emit!(self.code; mov(own(NUMBER), tag); mov(ecx, multiplies / UNROLLED));
        self.probe(start)?;
        self.jump_to_next()?;
        let top = self.code.here()?;
        (0..multiplies.min(UNROLLED)).try_for_each(|_| self.code.imul_2(ebx, ebx))?;
        if multiplies > UNROLLED {
            emit!(self.code; dec(ecx); jnz(top.0));
        }
        self.jump_to_next()?;
        self.probe(stop)
    }

    fn probe(&mut self, entry: RuntimeAddress) -> Result<()> {
        let here = self.code.here()?;
        self.code.raw(&probe_code(here.0, Probe::Return.number(), entry.0).collect::<Vec<u8>>())
    }

    fn jump_to_next(&mut self) -> Result<()> {
        let jump = self.code.open_jump()?;
        let next = self.code.pad_to(16, 0)?;
        self.code.close_jump(jump, next);
        Ok(())
    }

    /// A subroutine that clobbers only what has been saved. `OPEN_AT` must be set, so that a signal handler's calls
    /// count as nested.
    fn checkpoint(&mut self, start: RuntimeAddress, stop: RuntimeAddress) -> Result<RuntimeAddress> {
        let entry = self.code.here()?;
        self.select_record()?;
        emit!(self.code;
            mov(field(word::TAG), CLOCKS);
            mov(rsi, own(SLOT_ADDRESS));
            add(rsi, SCRATCH as i32);
            mov(edi, libc::RUSAGE_THREAD);
            mov(eax, libc::SYS_getrusage as i32);
            syscall();
            mov(rax, qword_ptr(rsi + std::mem::offset_of!(libc::rusage, ru_nvcsw)));
            sub(rax, own(TRACER_STOPS));
            mov(field(word::TIMES_BLOCKED), rax);
        );
        // The kernel may preempt the thread on its way back from the call, so the time is taken before it.
        self.roughly_now()?;
        emit!(self.code; mov(field(word::STARTED), rax));
        emit_read_cpu_time(&mut self.code, false)?;
        emit!(self.code; mov(field(word::CPU_TIME), rax); inc(own(HEAD)));

        self.time_chain(WARM_UP, BASELINE_MULTIPLIES, start, stop)?;
        for _ in 0..BASELINES_PER_CHECKPOINT {
            self.time_chain(BASELINE, BASELINE_MULTIPLIES, start, stop)?;
        }
        let (period, reference_period) = (self.ticks(CHECKPOINT_NANOSECONDS), self.ticks(REFERENCE_NANOSECONDS));
        let mut is_due = self.code.create_label();
        self.roughly_now()?;
        emit!(self.code; lea(rdx, ptr(rax + period)); mov(own(CHECKPOINT_DUE), rdx); cmp(rax, own(REFERENCE_DUE)); jae(is_due); ret());
        self.code.set_label(&mut is_due)?;
        emit!(self.code; add(rax, reference_period); mov(own(REFERENCE_DUE), rax));
        self.time_chain(REFERENCE, REFERENCE_MULTIPLIES, start, stop)?;
        emit!(self.code; ret());
        Ok(entry)
    }

    /// The entry for the start of a call. It gives that, and the address after its trap.
    fn start(
        &mut self,
        first_slot: RuntimeAddress,
        checkpoint: RuntimeAddress,
        save_and_start_clock: RuntimeAddress,
        start_clock: RuntimeAddress,
    ) -> Result<(RuntimeAddress, RuntimeAddress)> {
        let skip = self.code.here()?;
        self.restore_and_return()?;
        let nested = self.code.here()?;
        emit!(self.code; inc(own(NESTED)); jmp(skip.0));

        let entry = self.code.pad_to(64, 0)?;
        self.save_first()?;
        self.save_later()?;
        let [mut none_open, mut again, mut is_recent] = [(); 3].map(|()| self.code.create_label());
        // The start of a region has no guard. A loop's back edge may come by it again, at the same stack pointer.
        emit!(self.code;
            lea(rax, ptr(rsp + PROGRAM_STACK));
            cmp(rax, own(OPEN_AT));
            je(skip.0);
            jb(nested.0);
            cmp(own(OPEN_AT), 0);
            je(none_open);
            inc(own(LOST));
        );
        self.code.set_label(&mut none_open)?;
        emit!(self.code; mov(own(OPEN_AT), rax); mov(own(CLOSE_AT), rax));
        self.roughly_now()?;
        emit!(self.code; cmp(rax, own(CHECKPOINT_DUE)); jb(is_recent));
        self.code.set_label(&mut again)?;
        emit!(self.code; call(checkpoint.0); inc(own(CHECKPOINTS)); cmp(own(CHECKPOINTS), FIRST_CHECKPOINTS); jb(again));
        self.code.set_label(&mut is_recent)?;
        emit!(self.code; mov(own(NESTED), 0); mov(own(LEFT_FOR), 0); mov(own(HELPER_TIME), 0); mov(rdx, first_slot.0); mov(eax, 1));
        self.code.lock().xadd(qword_ptr(rdx + CALLS), rax)?;
        emit!(self.code; inc(rax); mov(own(NUMBER), rax); cmp(rax, qword_ptr(rdx + NEXT_TRAP)); jb(start_clock.0));
        self.restore_later()?;
        self.restore_first()?;
        emit!(self.code; int3());
        let after_trap = self.code.here()?;
        emit!(self.code; jmp(save_and_start_clock.0));
        Ok((entry, after_trap))
    }

    /// The entry for a tail call to code without probes. The call stays open until that returns, where the reader must
    /// find a probe, so the first return address is noted.
    fn leave(&mut self) -> Result<RuntimeAddress> {
        let entry = self.code.pad_to(16, 0)?;
        // Only `rax` and the flags are saved, since the clock is running.
        const PROGRAM_STACK: i32 = 3 * 8 + PROBE_ARGUMENTS;
        let mut done = self.code.create_label();
        emit!(self.code;
            push(rax);
            lahf();
            seto(al);
            push(rax);
            lea(rax, ptr(rsp + PROGRAM_STACK));
            cmp(rax, own(CLOSE_AT));
            jb(done);
            cmp(own(LEFT_FOR), 0);
            jne(done);
            mov(rax, qword_ptr(rax));
            mov(own(LEFT_FOR), rax);
        );
        self.code.set_label(&mut done)?;
        emit!(self.code; pop(rax); add(al, 127); sahf(); pop(rax); ret_1(PROBE_ARGUMENTS));
        Ok(entry)
    }
}
