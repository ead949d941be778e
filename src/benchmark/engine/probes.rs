//! The code that reads the clock and the counters on either side of a window, and adds up the differences.

use iced_x86::code_asm::*;
use perfql_base::Result;
use perfql_inject::emitter::{Emitter, emit};
use perfql_inject::process::Process;
use perfql_inject::rdpmc;
use perfql_linux::topology::Model;

use super::pmu::OpenGroup;

/// The words of a window's record. One for each counter follows.
pub const TICKS: usize = 0;
pub const STARTS: usize = 1;
pub const STOPS: usize = 2;
pub const TROUBLE: usize = 3;
/// Where the window's first input was in the table.
pub const CURSOR: usize = 4;
pub const COUNTS: usize = 5;

/// The probes may clobber these, and the flags.
pub const CLOBBERED: [AsmRegister64; 6] = [rax, rcx, rdx, rsi, rdi, r11];

pub struct Probes {
    pub group: OpenGroup,
    /// The record of the current window.
    pub totals: u64,
    /// The TSC, then each counter.
    pub at_start: u64,
    at_stop: u64,
    random: u64,
}

impl Probes {
    pub fn new(process: &mut Process, group: OpenGroup, seed: u64) -> Result<Self> {
        let random = process.variable(8)?;
        process.tracee.write(random, &seed.to_le_bytes())?;
        let readings = 8 * (group.size as u64 + 1);
        Ok(Self {
            totals: process.variable(8 * (COUNTS + group.size) as u64)?,
            at_start: process.variable(readings + 8)?,
            at_stop: process.variable(readings + 8)?,
            group,
            random,
        })
    }

    pub fn record_words(&self) -> usize {
        COUNTS + self.group.size
    }

    pub fn total(&self, word: usize) -> AsmMemoryOperand {
        qword_ptr(self.totals + 8 * word as u64)
    }

    /// After the TSC comes the number of counters, as `read` puts it before their values.
    pub fn count_at(readings: u64, slot: usize) -> u64 {
        readings + 16 + 8 * slot as u64
    }

    /// The caller loads the target's registers after this, and ends with an `lfence`.
    pub fn emit_start(&self, code: &mut Emitter) -> Result<()> {
        emit!(code; inc(self.total(STARTS)));
        // The TSC moves in steps of up to 10 ns. A random wait spreads the windows over a step, so their mean is finer.
        let mut wait = code.create_label();
        emit!(code;
            imul_3(rcx, qword_ptr(self.random), 0x2545_f491);
            inc(rcx);
            mov(qword_ptr(self.random), rcx);
            shr(rcx, 56);
        );
        code.set_label(&mut wait)?;
        emit!(code; dec(ecx); jns(wait); lfence());
        self.emit_counters(code, self.at_start)?;
        emit_timestamp(code, self.at_start)
    }

    pub fn emit_stop(&self, code: &mut Emitter) -> Result<()> {
        emit_timestamp(code, self.at_stop)?;
        self.emit_counters(code, self.at_stop)?;
        let counts = (0..self.group.size).map(|slot| (COUNTS + slot, Self::count_at(0, slot)));
        for (word, offset) in counts.chain([(TICKS, 0)]) {
            emit!(code; mov(rax, qword_ptr(self.at_stop + offset)); sub(rax, qword_ptr(self.at_start + offset)); add(self.total(word), rax));
        }
        emit!(code; inc(self.total(STOPS)));
        Ok(())
    }

    fn emit_counters(&self, code: &mut Emitter, readings: u64) -> Result<()> {
        for (slot, page) in self.group.pages.iter().enumerate() {
            emit!(code; mov(rsi, *page));
            rdpmc::emit_read(code, self.total(TROUBLE))?;
            emit!(code; mov(qword_ptr(Self::count_at(readings, slot)), rax));
        }
        if self.group.pages.is_empty() && self.group.size > 0 {
            let length = 8 * (self.group.size as u32 + 1);
            emit!(code;
                mov(eax, libc::SYS_read as u32);
                mov(edi, self.group.leader as u32);
                mov(rsi, readings + 8);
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

/// Stores the TSC, once everything before it is done. It clobbers `rax`, `rcx` and `rdx`.
pub fn emit_timestamp(code: &mut Emitter, variable: u64) -> Result<()> {
    emit!(code; lfence());
    // On Zen 3, `rdtsc` reads up to 8 cycles late, depending on the number of loads before it. `rdtscp` does not.
    if Model::get().has("rdtscp") { code.rdtscp() } else { code.rdtsc() }?;
    emit!(code; shl(rdx, 32); or(rax, rdx); mov(qword_ptr(variable), rax));
    Ok(())
}
