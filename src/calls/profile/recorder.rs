//! The machine code that probes call, which adds a record to the thread's ring.
//!
//! A probe waits for the instructions before it, and those after it wait for the probe. So it adds the same time wherever
//! it is, and that time is measured again whenever the thread *pauses* to check for room in its ring.
//!
//! A record counts once the head has moved, which takes one instruction. If a signal comes before that, perfql sends the
//! thread back to the start of the record, so a handler can have probes too, and need never return.

use std::ops::Range;

use iced_x86::code_asm::*;
use perfql_base::Result;
use perfql_binary::RuntimeAddress;
use perfql_binary::patch::{Probe, RED_ZONE, Recorder, probe_code};
use perfql_inject::PAGE;
use perfql_inject::emitter::{Emitter, emit};
use perfql_method::multiplies::BASELINE_MULTIPLIES;

use crate::channels::emit_read_counter;
use crate::ring::{CAPACITY, CHUNK, HEAD, ORIGIN, OWN_VARIABLES, READ_AT, RECORDS, TAIL, emit_nap, own};

// The routine's variables in a slot.
/// When the head gets here, the thread pauses.
pub const LIMIT: u64 = OWN_VARIABLES;
/// The highest stack pointer at which a call has left for code without probes, until that has returned; or 0.
const PENDING: u64 = OWN_VARIABLES + 8;
/// The ticks for which perfql has held the thread so far, plus `ONE_SPAWN` for each thread or process that it has started.
pub const HELD: u64 = OWN_VARIABLES + 16;
pub const ONE_SPAWN: u64 = 1 << 48;
/// Not 0 once the thread's probes do nothing: from its next pause on. It is one of the two values below.
pub const MUTED: u64 = OWN_VARIABLES + 24;
pub const BY_PERFQL: u64 = 1;
pub const BY_FULL_RING: u64 = 2;
/// For an open call that stores a pointer through its first argument: that argument, and the call's stack pointer, or 0.
const STORES_TO: u64 = OWN_VARIABLES + 32;
const STORING_CALL: u64 = OWN_VARIABLES + 40;
/// How many signals the thread has stopped for.
pub const SIGNALS: u64 = OWN_VARIABLES + 48;

/// A record starts with the probe's number and the low half of the word on top of the stack, and then the stack pointer.
/// A reading of each channel follows, the time-stamp counter first, and then perhaps the [`value`]s.
pub const HEADER_WORDS: usize = 2;

/// The words of a record that has the registers.
pub mod value {
    /// The word on top of the stack.
    pub const CALLER: usize = 0;
    /// The first of six.
    pub const ARGUMENTS: usize = 1;
    pub const RESULT: usize = 7;
    /// What a call stored through its first argument, or 0.
    pub const STORED: usize = 8;
    pub const WORDS: usize = 9;
}

// The numbers of the routine's own records. The time after one is never the program's.
/// It has `SIGNALS` in place of the word on top of the stack, and `HELD` in place of the stack pointer.
pub const PAUSE: u32 = Probe::UNUSED_NUMBERS;
/// These come after a chain of multiplies, short or long. The last of a pause is `CALIBRATED`.
pub const AFTER_SHORT_CHAIN: u32 = PAUSE + 1;
pub const AFTER_LONG_CHAIN: u32 = PAUSE + 2;
pub const CALIBRATED: u32 = PAUSE + 3;
pub const LONG_CHAIN_MULTIPLIES: u32 = 210;
/// The short chains of one pause.
pub const SHORT_CHAINS: usize = 24;

/// How far ahead of the head the ring is fetched, so that no probe waits for the reader's cache.
const PREFETCH_BYTES: u64 = 512;

/// What the probes record, and what a thread does when its ring is full.
#[derive(Clone, Default)]
pub struct Design {
    pub counters: usize,
    pub has_values: bool,
    /// The functions that store a pointer through their first argument, when they return 0.
    pub storing_sites: Vec<u32>,
    /// The thread stops recording once the reader has been away for so many ticks. Otherwise it waits for ever.
    pub patience: Option<i32>,
    /// Whether it must wait without a system call.
    pub spins: bool,
    /// Whether addresses in the stubs will be translated: those of samples, or of the threads of a running process.
    pub wants_stand_ins: bool,
}

pub struct Routine {
    pub recorder: Recorder,
    /// The offsets at which a record is half written, and the one from which that is started again.
    pub half_written: [Range<u64>; 3],
    pub restart: u64,
}

impl Design {
    pub fn record_words(&self) -> usize {
        self.first_value() + if self.has_values { value::WORDS } else { 0 }
    }

    pub fn first_value(&self) -> usize {
        HEADER_WORDS + 1 + self.counters
    }
}

/// A word of the record that `rbx` selects.
fn field(word: usize) -> AsmMemoryOperand {
    qword_ptr(rbx + (RECORDS + word as u64 * 8)).gs()
}

struct Writer<'a> {
    code: Emitter,
    design: &'a Design,
    /// The registers that a probe saves, after `rax` and the flags. With counters, the last is only a spare word.
    saved: &'a [AsmRegister64],
}

/// What a probe puts on the stack above its return address.
const PROBE_ARGUMENTS: i32 = 8 + RED_ZONE as i32;

impl Writer<'_> {
    /// With everything saved, the program's value of one of `saved`.
    fn original(&self, register: AsmRegister64) -> AsmMemoryOperand {
        qword_ptr(rsp + 8 * self.saved.iter().rev().take_while(|saved| **saved != register).count() as i32)
    }

    /// With everything saved, the offset from `rsp` of the program's `rax`. Above it is the probe's return address.
    fn original_rax(&self) -> i32 {
        8 * (self.saved.len() as i32 + 1)
    }

    fn number(&self) -> AsmMemoryOperand {
        qword_ptr(rsp + self.original_rax() + 16)
    }

    fn program_stack(&self) -> AsmMemoryOperand {
        ptr(rsp + self.original_rax() + 16 + PROBE_ARGUMENTS)
    }

    fn save(&mut self) -> Result<()> {
        // `lahf` and `seto` keep the arithmetic flags, several times faster than `pushf`.
        emit!(self.code; push(rax); lahf(); seto(al); push(rax));
        Ok(self.saved.iter().try_for_each(|register| self.code.push(*register))?)
    }

    fn restore_and_return(&mut self) -> Result<()> {
        self.saved.iter().rev().try_for_each(|register| self.code.pop(*register))?;
        emit!(self.code; pop(rax); add(al, 127); sahf(); pop(rax); lfence(); ret_1(PROBE_ARGUMENTS));
        Ok(())
    }

    /// Turns the record's number in `rbx` into its offset.
    fn select(&mut self) -> Result<()> {
        emit!(self.code; and(ebx, CAPACITY as i32 - 1); imul_3(ebx, ebx, self.design.record_words() as i32 * 8));
        Ok(())
    }

    /// Selects the record whose number is in `rbx`, and writes the time in `edx:eax` and each counter to it.
    fn write_readings(&mut self) -> Result<()> {
        self.select()?;
        let half = |offset: u64| dword_ptr(rbx + (RECORDS + 8 * HEADER_WORDS as u64 + offset)).gs();
        emit!(self.code; mov(half(0), eax); mov(half(4), edx));
        if self.design.counters > 0 {
            self.code.lfence()?;
        }
        for counter in 0..self.design.counters {
            emit_read_counter(&mut self.code, counter)?;
            self.code.mov(field(HEADER_WORDS + 1 + counter), rax)?;
        }
        Ok(())
    }

    /// `rdx` must be the program's stack pointer, and stays so.
    fn write_values(&mut self) -> Result<()> {
        let word = |position: usize| field(self.design.first_value() + position);
        let (number, result) = (self.number(), qword_ptr(rsp + self.original_rax()));
        let in_memory = [rdi, rsi, rdx, rcx].map(|register| self.original(register));
        let arguments = (value::ARGUMENTS..).zip(in_memory);
        for (position, source) in arguments.chain([(value::CALLER, qword_ptr(rdx)), (value::RESULT, result)]) {
            emit!(self.code; mov(rax, source); mov(word(position), rax));
        }
        emit!(self.code; mov(word(value::ARGUMENTS + 4), r8); mov(word(value::ARGUMENTS + 5), r9));

        let [mut enters, mut done] = [(); 2].map(|()| self.code.create_label());
        self.code.mov(word(value::STORED), 0)?;
        for site in &self.design.storing_sites {
            emit!(self.code; cmp(number, Probe::Enter(*site).number() as i32); je(enters));
        }
        emit!(self.code;
            cmp(rdx, own(STORING_CALL));
            jne(done);
            cmp(number, Probe::Return.number() as i32);
            jne(done);
            cmp(eax, 0);
            jne(done);
            mov(rax, own(STORES_TO));
            mov(rax, qword_ptr(rax));
            mov(word(value::STORED), rax);
            jmp(done);
        );
        self.code.set_label(&mut enters)?;
        emit!(self.code; mov(rax, in_memory[0]); mov(own(STORES_TO), rax); mov(own(STORING_CALL), rdx));
        self.code.set_label(&mut done)?;
        Ok(self.code.nop()?)
    }

    /// After a record: forgets a storing call that has ended, whose pointer may soon lead nowhere.
    fn forget_storing_call(&mut self) -> Result<()> {
        let (mut done, number) = (self.code.create_label(), self.number());
        emit!(self.code; cmp(rdx, own(STORING_CALL)); jb(done); test(number, Probe::KINDS as i32 - 1); jz(done));
        self.code.mov(own(STORING_CALL), 0)?;
        self.code.set_label(&mut done)?;
        Ok(self.code.nop()?)
    }

    /// Waits for room for a chunk, and jumps to `give_up` if the thread is muted meanwhile.
    fn wait_for_room(&mut self, give_up: RuntimeAddress) -> Result<()> {
        let [mut check, mut has_room, mut goes_on] = [(); 3].map(|()| self.code.create_label());
        self.code.set_label(&mut check)?;
        emit!(self.code;
            cmp(own(MUTED), 0);
            jne(give_up.0);
            mov(rax, own(HEAD));
            sub(rax, own(TAIL));
            // The second chunk is for the records of pauses.
            cmp(rax, (CAPACITY - 2 * CHUNK) as i32);
            jl(has_room);
        );
        if let Some(patience) = self.design.patience {
            emit!(self.code; rdtsc(); shl(rdx, 32); or(rax, rdx); sub(rax, own(READ_AT)); cmp(rax, patience); jl(goes_on));
            self.code.mov(own(MUTED), BY_FULL_RING as i32)?;
        }
        self.code.set_label(&mut goes_on)?;
        if self.design.spins {
            self.code.pause()?;
        } else {
            emit!(self.code; push(rsi); push(rdi); push(r11));
            emit_nap(&mut self.code)?;
            emit!(self.code; pop(r11); pop(rdi); pop(rsi));
        }
        self.code.jmp(check)?;
        self.code.set_label(&mut has_room)?;
        emit!(self.code; mov(rcx, own(HEAD)); lea(rdx, ptr(rcx + CHUNK - 1)); mov(own(LIMIT), rdx));
        Ok(())
    }

    /// Touches the records from `rcx` to `rdx`. Otherwise the first use of each page would be a fault inside some call.
    fn touch_pages(&mut self) -> Result<()> {
        let records_per_page = (PAGE as usize / 8 / self.design.record_words()) as i32;
        self.code.add(rdx, records_per_page)?;
        let touch = self.code.here()?;
        self.code.mov(rbx, rcx)?;
        self.select()?;
        emit!(self.code; or(field(0), 0); add(rcx, records_per_page); cmp(rcx, rdx); jle(touch.0));
        Ok(())
    }

    fn chain_and_probe(&mut self, multiplies: u32, number: u32, entry: RuntimeAddress) -> Result<()> {
        (0..multiplies).try_for_each(|_| self.code.imul_2(ebx, ebx))?;
        let here = self.code.here()?;
        self.code.raw(&probe_code(here.0, number, entry.0).collect::<Vec<u8>>())
    }

    /// Runs probes with chains of multiplies between them. Their branches stand for the jumps into and out of real stubs.
    fn calibrate(&mut self, entry: RuntimeAddress) -> Result<()> {
        self.code.mov(ecx, SHORT_CHAINS as i32 / 2)?;
        let top = self.code.here()?;
        self.chain_and_probe(BASELINE_MULTIPLIES, AFTER_SHORT_CHAIN, entry)?;
        let jump = self.code.open_jump()?;
        let next = self.code.pad_to(32, 0)?;
        self.code.close_jump(jump, next);
        self.chain_and_probe(BASELINE_MULTIPLIES, AFTER_SHORT_CHAIN, entry)?;
        emit!(self.code; dec(ecx); jnz(top.0); mov(ecx, 2));
        // Twice, since the first may miss the cache.
        let top = self.code.here()?;
        self.chain_and_probe(LONG_CHAIN_MULTIPLIES, AFTER_LONG_CHAIN, entry)?;
        emit!(self.code; dec(ecx); jnz(top.0));
        self.chain_and_probe(0, CALIBRATED, entry)
    }
}

pub fn routine(design: &Design) -> Result<Routine> {
    let saves_all = design.counters > 0 || design.has_values;
    let saved: &[AsmRegister64] = if saves_all { &[rbx, rcx, rdx, rsi, rdi, r11, rax] } else { &[rbx, rcx, rdx] };
    let mut writer = Writer { code: Emitter::at(ORIGIN)?, design, saved };
    let (number, program_stack) = (writer.number(), writer.program_stack());

    let to_pause = writer.code.open_jump()?;
    let plain = writer.code.pad_to(64, 0)?;
    writer.save()?;
    let restart = writer.code.here()?;
    // On Zen 5 this is 3 ns quicker than `rdtscp`, and all up to the second fence runs in the shadow of `rdtsc`.
    emit!(writer.code; lfence(); rdtsc(); mov(rbx, own(HEAD)); cmp(rbx, own(LIMIT)); jae(ORIGIN.0));
    let has_room = writer.code.here()?;
    writer.write_readings()?;
    emit!(writer.code;
        lea(rdx, program_stack);
        mov(field(1), rdx);
        mov(rax, number);
        mov(field(0), rax);
        mov(eax, dword_ptr(rdx));
        mov(dword_ptr(rbx + (RECORDS + 4)).gs(), eax);
        prefetchw(byte_ptr(rbx + (RECORDS + PREFETCH_BYTES)).gs());
    );
    if design.has_values {
        writer.write_values()?;
    }
    writer.code.inc(own(HEAD))?;
    let committed = writer.code.here()?;
    if design.has_values {
        writer.forget_storing_call()?;
    }
    let done = writer.code.here()?;
    writer.restore_and_return()?;

    let pause = writer.code.here()?;
    writer.code.close_jump(to_pause, pause);
    emit!(writer.code; cmp(own(MUTED), 0); jne(done.0); cmp(number, PAUSE as i32); jae(has_room.0));
    writer.write_readings()?;
    emit!(writer.code;
        mov(rax, own(SIGNALS));
        shl(rax, 32);
        or(rax, PAUSE as i32);
        mov(field(0), rax);
        mov(rax, own(HELD));
        mov(field(1), rax);
        inc(own(HEAD));
    );
    let paused = writer.code.here()?;
    writer.wait_for_room(done)?;
    writer.touch_pages()?;
    writer.calibrate(plain)?;
    writer.code.jmp(restart.0)?;

    let leave = writer.code.here()?;
    writer.save()?;
    emit!(writer.code; lea(rdx, program_stack); cmp(rdx, own(PENDING)); jbe(restart.0); mov(own(PENDING), rdx); jmp(restart.0));

    let nothing_pending = writer.code.here()?;
    emit!(writer.code; pop(rcx); ret_1(PROBE_ARGUMENTS));
    let rejoin = writer.code.here()?;
    emit!(writer.code; push(rcx); mov(rcx, own(PENDING)); jrcxz(nothing_pending.0); pop(rcx));
    writer.save()?;
    emit!(writer.code; lea(rdx, program_stack); cmp(rdx, own(PENDING)); jbe(restart.0); mov(own(PENDING), 0); jmp(restart.0));

    let offset = |address: RuntimeAddress| address.0 - ORIGIN.0;
    let mut entries = [offset(plain); Probe::KINDS];
    (entries[Probe::Leave.kind()], entries[Probe::Rejoin.kind()]) = (offset(leave), offset(rejoin));
    let recorder = Recorder {
        code: writer.code.finish()?.1,
        entries,
        guards: Default::default(),
        wants_stand_ins: design.wants_stand_ins,
    };
    let half_written =
        [(ORIGIN, ORIGIN + 1), (restart, committed), (pause, paused)].map(|(from, to)| offset(from)..offset(to));
    Ok(Routine { recorder, half_written, restart: offset(restart) })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering;

    use perfql_base::Job;
    use perfql_inject::Process;
    use perfql_inject::rdpmc::{CAPABILITIES, INDEX, MAY_RDPMC, OFFSET, WIDTH};
    use perfql_linux::launch::Program;
    use perfql_linux::tracee::Registers;

    use super::*;
    use crate::ring::{DESCRIPTORS, MISSING, PAGES, SCRATCH, Slots};

    /// The time and the count in each record of one probe, given the counter's page. `rdtsc` stands in for `rdpmc`.
    fn probes(page: &[(usize, u64)]) -> Vec<[u64; 2]> {
        let mut process = Process::launch(&Program::new("/bin/true"), None, &Job::default().cancel).unwrap();
        let design = Design { counters: 1, ..Design::default() };
        let Recorder { mut code, entries, .. } = routine(&design).unwrap().recorder;
        let reads: Vec<usize> =
            (0..code.len()).filter(|at| code[*at..].starts_with(&[0x0f, 0x33, 0x48, 0xc1])).collect();
        assert_eq!(reads.len(), 2);
        reads.into_iter().for_each(|at| code[at + 1] = 0x31);
        let probe = code.len() as u64;
        code.extend(probe_code(probe, 0, entries[0]).chain([0xcc]));
        let slots = Slots::share(&process, design.record_words()).unwrap();
        let (slot, start) = (slots.get(0), process.map_code(None, &code).unwrap() + probe);
        for (field, value) in page {
            process.write_words(slot.address + SCRATCH + *field as u64, &[*value]).unwrap();
        }
        slot.write(PAGES, slot.address.0 + SCRATCH);
        slot.write(DESCRIPTORS, u64::MAX);
        process.run_aside(Registers { gs_base: slot.address.0, ..process.registers_at(start) }).unwrap();
        assert!(slot.unread().len() > SHORT_CHAINS);
        slot.unread().map(|record| [0, 1].map(|at| record[HEADER_WORDS + at].load(Ordering::Relaxed))).collect()
    }

    #[test]
    fn probes_read_a_counter_through_its_page() {
        let readings = probes(&[(INDEX, 1), (OFFSET, 1 << 50), (CAPABILITIES, MAY_RDPMC), (WIDTH, 40)]);
        for [[time, count], [next_time, _]] in readings.array_windows() {
            let raw = count.wrapping_sub(1 << 50) as i64;
            assert!((-1 << 39..1 << 39).contains(&raw), "{raw:x} is not a signed number of 40 bits");
            assert!((raw as u64).wrapping_sub(*time) % (1 << 40) <= next_time - time);
        }
    }

    #[test]
    fn a_counter_that_is_off_or_may_not_be_read_falls_back_on_its_descriptor() {
        for page in [[(INDEX, 0), (CAPABILITIES, MAY_RDPMC), (WIDTH, 48)], [(INDEX, 1), (CAPABILITIES, 0), (WIDTH, 48)]]
        {
            assert!(probes(&page).iter().all(|[_, count]| *count == MISSING));
        }
    }
}
