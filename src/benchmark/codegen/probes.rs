//! The code that reads the clocks and the counters on either side of a window, and adds up the differences.

use iced_x86::code_asm::*;
use perfql_base::Result;
use perfql_binary::RuntimeAddress;
use perfql_inject::clock::{emit_read_cpu_time, emit_read_ticks};
use perfql_inject::emitter::{Emitter, emit, word};
use perfql_inject::{Process, rdpmc};

// The words of a window's record.
pub const TICKS: usize = 0;
/// How often the clock was started and stopped.
pub const STARTS: usize = 1;
pub const STOPS: usize = 2;
/// The bits that `rdpmc::emit_read` sets.
pub const TROUBLE: usize = 3;
/// Where the window's first input was in the table.
pub const CURSOR: usize = 4;
/// In nanoseconds, if the window read it.
pub const CPU_TIME: usize = 5;
/// A word for each counter follows.
pub const COUNTS: usize = 6;

/// The probes may clobber these, and the flags.
pub const CLOBBERED: [AsmRegister64; 6] = [rax, rcx, rdx, rsi, rdi, r11];
/// The multiplier of the generator of random waits.
const RANDOM_MULTIPLIER: i32 = 0x2545_f491;
/// A thread's CPU time is brought up to date when it stops running. One that has just been joined needs this long.
const SETTLING_NANOSECONDS: u64 = 100_000;

/// A group of counters, as the process holds it.
#[derive(Clone, Debug, Default)]
pub struct OpenGroup {
    pub size: usize,
    /// The leader's descriptor.
    pub leader: u64,
    /// Each counter's mapped page. Without them, the group is read by a system call.
    pub pages: Vec<RuntimeAddress>,
}

/// Whose CPU time a window reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CpuClock {
    None,
    Thread,
    Process,
}

pub struct Probes {
    pub group: OpenGroup,
    pub cpu_clock: CpuClock,
    /// The record of the current window.
    pub totals: RuntimeAddress,
    pub at_start: Readings,
    at_stop: Readings,
    random: RuntimeAddress,
    /// A `timespec` to read a clock into, and then one that holds `SETTLING_NANOSECONDS`.
    times: RuntimeAddress,
}

/// Variables for one reading of everything.
#[derive(Clone, Copy)]
pub struct Readings(RuntimeAddress);

impl Readings {
    fn allocate(process: &mut Process, counters: usize) -> Result<Self> {
        Ok(Self(process.variable(8 * (3 + counters as u64))?))
    }

    pub fn ticks(self) -> RuntimeAddress {
        self.0
    }

    pub fn cpu_time(self) -> RuntimeAddress {
        self.0 + 8
    }

    /// What `read` gives for a group: the number of counters, and then their values.
    fn group(self) -> RuntimeAddress {
        self.0 + 16
    }

    pub fn count(self, slot: usize) -> RuntimeAddress {
        self.group() + 8 * (1 + slot as u64)
    }
}

impl Probes {
    pub fn new(process: &mut Process, group: OpenGroup, seed: u64) -> Result<Self> {
        let (random, times) = (process.variable(8)?, process.variable(32)?);
        process.write_words(random, &[seed])?;
        process.write_words(times, &[0, 0, 0, SETTLING_NANOSECONDS])?;
        Ok(Self {
            totals: process.variable(8 * (COUNTS + group.size) as u64)?,
            at_start: Readings::allocate(process, group.size)?,
            at_stop: Readings::allocate(process, group.size)?,
            cpu_clock: CpuClock::None,
            group,
            random,
            times,
        })
    }

    pub fn record_words(&self) -> usize {
        COUNTS + self.group.size
    }

    pub fn total(&self, index: usize) -> AsmMemoryOperand {
        word(self.totals + 8 * index as u64)
    }

    /// The caller loads the target's registers after this, and ends with an `lfence`.
    pub fn emit_start(&self, code: &mut Emitter) -> Result<()> {
        emit!(code; inc(self.total(STARTS)));
        self.emit_cpu_time(code, self.at_start)?;
        // The TSC moves in steps of up to 10 ns. A random wait spreads the windows over a step, so their mean is finer.
        let mut wait = code.create_label();
        emit!(code; imul_3(rcx, word(self.random), RANDOM_MULTIPLIER); inc(rcx); mov(word(self.random), rcx); shr(rcx, 56));
        code.set_label(&mut wait)?;
        emit!(code; dec(ecx); jns(wait); lfence());
        self.emit_counters(code, self.at_start)?;
        emit_timestamp(code, self.at_start.ticks())
    }

    pub fn emit_stop(&self, code: &mut Emitter) -> Result<()> {
        let (start, stop) = (self.at_start, self.at_stop);
        emit_timestamp(code, stop.ticks())?;
        if self.cpu_clock == CpuClock::Process {
            emit!(code; mov(rdi, (self.times + 16).0); xor(esi, esi); mov(eax, libc::SYS_nanosleep as i32); syscall());
        }
        self.emit_counters(code, stop)?;
        self.emit_cpu_time(code, stop)?;
        let mut differences = vec![(TICKS, start.ticks(), stop.ticks())];
        differences.extend((0..self.group.size).map(|slot| (COUNTS + slot, start.count(slot), stop.count(slot))));
        if self.cpu_clock != CpuClock::None {
            differences.push((CPU_TIME, start.cpu_time(), stop.cpu_time()));
        }
        for (index, before, after) in differences {
            emit!(code; mov(rax, word(after)); sub(rax, word(before)); add(self.total(index), rax));
        }
        emit!(code; inc(self.total(STOPS)));
        Ok(())
    }

    fn emit_cpu_time(&self, code: &mut Emitter, readings: Readings) -> Result<()> {
        if self.cpu_clock != CpuClock::None {
            emit!(code; mov(rsi, self.times.0));
            emit_read_cpu_time(code, self.cpu_clock == CpuClock::Process)?;
            emit!(code; mov(word(readings.cpu_time()), rax));
        }
        Ok(())
    }

    fn emit_counters(&self, code: &mut Emitter, readings: Readings) -> Result<()> {
        for (slot, page) in self.group.pages.iter().enumerate() {
            emit!(code; mov(rsi, page.0));
            rdpmc::emit_read(code, self.total(TROUBLE))?;
            emit!(code; mov(word(readings.count(slot)), rax));
        }
        if self.group.pages.is_empty() && self.group.size > 0 {
            let length = 8 * (self.group.size as u32 + 1);
            // A pinned group that has lost its counters reads as empty.
            emit!(code;
                mov(eax, libc::SYS_read as u32);
                mov(edi, self.group.leader as u32);
                mov(rsi, readings.group().0);
                mov(edx, length);
                syscall();
                xor(ecx, ecx);
                mov(edx, rdpmc::NOT_COUNTING);
                cmp(eax, length);
                cmovne(ecx, edx);
                or(self.total(TROUBLE), rcx);
            );
        }
        Ok(())
    }
}

/// Stores the time-stamp counter, once everything before it is done. It leaves it in `rax` too, and clobbers `rcx`
/// and `rdx`.
pub fn emit_timestamp(code: &mut Emitter, variable: RuntimeAddress) -> Result<()> {
    emit!(code; lfence());
    emit_read_ticks(code)?;
    emit!(code; shl(rdx, 32); or(rax, rdx); mov(word(variable), rax));
    Ok(())
}
