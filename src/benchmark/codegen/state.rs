//! The code that puts the caches, the TLBs and the branch predictor in the state that was asked for, before a window.

use std::ops::Range;

use iced_x86::code_asm::*;
use perfql_base::{Result, fail, failure};
use perfql_binary::RuntimeAddress;
use perfql_inject::emitter::{Emitter, emit, word};
use perfql_inject::{PAGE, Process};
use perfql_linux::topology::{Caches, Model};

use super::CACHE_LINE;
use crate::ranges::widened;
use crate::request::Setting;
use crate::{Level, Temperature};

const HUGE_PAGE: u64 = 2 << 20;
/// Twice the entries of the largest second-level TLB so far.
const TLB_PAGES: u64 = 8192;
/// The branch predictor is wiped by this many random branches, in a loop that is small enough to leave the caches alone.
const RANDOM_BRANCHES: u32 = 1 << 17;
const RANDOM_WORDS_IN_LOOP: u32 = 8;
/// The multiplier of Knuth's 64-bit linear congruential generator, whose upper half gives 32 random bits.
const RANDOM_MULTIPLIER: u64 = 6_364_136_223_846_793_005;
const BITS_IN_RANDOM_WORD: u32 = 32;

/// The memory that a target touches.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    pub data: Vec<Range<u64>>,
    pub code: Vec<Range<u64>>,
    /// It was traced, and is not simply all that the program has.
    pub is_exact: bool,
}

/// A variable that points to a list in the process: pairs of an address and a number of lines, ending in zeros.
#[derive(Clone, Copy)]
struct Lines(RuntimeAddress);

impl Lines {
    fn new(process: &mut Process, ranges: &[Range<u64>]) -> Result<Self> {
        let lines = Self(process.variable(8)?);
        lines.set(process, ranges)?;
        Ok(lines)
    }

    fn set(self, process: &mut Process, ranges: &[Range<u64>]) -> Result<()> {
        let pairs = widened(ranges, CACHE_LINE)
            .into_iter()
            .flat_map(|range| [range.start, (range.end - range.start) / CACHE_LINE]);
        let list: Vec<u64> = pairs.chain([0, 0]).collect();
        let address = process.allocate(8 * list.len() as u64)?;
        process.write_words(address, &list)?;
        process.write_words(self.0, &[address.0])
    }

    /// Runs `body` with each line's address in `rdi`.
    fn emit_each(self, code: &mut Emitter, body: impl FnOnce(&mut Emitter) -> Result<(), IcedError>) -> Result<()> {
        let [mut range, mut line, mut done] = [(); 3].map(|()| code.create_label());
        emit!(code; mov(rsi, word(self.0)));
        code.set_label(&mut range)?;
        emit!(code; mov(rdi, qword_ptr(rsi)); mov(rcx, qword_ptr(rsi + 8)); add(rsi, 16); test(rcx, rcx); jz(done));
        code.set_label(&mut line)?;
        body(code)?;
        emit!(code; add(rdi, CACHE_LINE as i32); dec(rcx); jnz(line); jmp(range));
        code.set_label(&mut done)?;
        Ok(code.mfence()?)
    }
}

/// The steps that set a state up, in their order. They clobber only what the probes do.
pub struct StateCode {
    wipes_predictor: bool,
    /// Code pages whose protection is toggled, which drops their translations.
    toggled: Option<Lines>,
    flushed_data: Option<Lines>,
    /// Read to push the target's data out of the nearer caches.
    swept: Option<Range<u64>>,
    /// Read to push its translations out. All are the zero page, so they take no room in the caches.
    walked: Option<u64>,
    /// What the steps above must not cool: the harness, the target's code and its stack.
    kept: Lines,
    always_kept: Vec<Range<u64>>,
    flushed_code: Option<Lines>,
    code: Vec<Range<u64>>,
}

impl StateCode {
    pub fn prepare(
        process: &mut Process,
        setting: &Setting,
        cpu: usize,
        footprint: &Footprint,
        RuntimeAddress(stack): RuntimeAddress,
    ) -> Result<Self> {
        let (state, caches) = (&setting.state, Caches::of(cpu));
        let swept_size = match (state.dcache, caches.l1d, caches.l2, caches.l3) {
            (Level::Hot | Level::Cold, ..) => None,
            (Level::Warm, Some(l1), Some(_), _) => Some(2 * l1),
            (Level::Cool, _, Some(l2), Some(l3)) => Some((4 * l2).min(l2 + l3 / 2)),
            (level, ..) => {
                fail!("config.dcache cannot be '{}': this machine does not report that cache; see cpus()", level.name())
            }
        };
        let mut always_kept = if footprint.is_exact { footprint.code.clone() } else { Vec::new() };
        always_kept.push(stack - 4 * CACHE_LINE..stack + 4 * CACHE_LINE);
        if footprint.is_exact && state.dcache == Level::Cool && state.dtlb == Temperature::Hot {
            always_kept.extend(lines_in_the_same_pages(&footprint.data));
        }
        Ok(Self {
            wipes_predictor: setting.wipes_predictor(),
            code: footprint.code.clone(),
            toggled: (state.itlb == Temperature::Cold).then(|| Lines::new(process, &[])).transpose()?,
            flushed_data: (state.dcache == Level::Cold).then(|| Lines::new(process, &footprint.data)).transpose()?,
            swept: swept_size.map(|size| sweep_buffer(process, size)).transpose()?,
            walked: (state.dtlb == Temperature::Cold).then(|| small_pages(process)).transpose()?,
            kept: Lines::new(process, &[])?,
            always_kept,
            flushed_code: (state.icache == Temperature::Cold).then(|| Lines::new(process, &[])).transpose()?,
        })
    }

    /// Names the harness's code once it is installed, and the parts of it that are copies of a region.
    pub fn set_harness(&self, process: &mut Process, harness: Range<u64>, regions: &[Range<u64>]) -> Result<()> {
        let code = [&self.code[..], regions].concat();
        if let Some(lines) = self.flushed_code {
            lines.set(process, &code)?;
        }
        if let Some(pages) = self.toggled {
            pages.set(process, &widened(&code, PAGE))?;
        }
        let ranges = [&self.always_kept[..], &[harness, process.variables()]].concat();
        self.kept.set(process, &ranges)
    }

    pub fn emit(&self, code: &mut Emitter) -> Result<()> {
        let flush = |code: &mut Emitter| {
            if Model::get().has("clflushopt") { code.clflushopt(byte_ptr(rdi)) } else { code.clflush(byte_ptr(rdi)) }
        };
        if self.wipes_predictor {
            emit_random_branches(code)?;
        }
        if let Some(pages) = self.toggled {
            emit_toggles(code, pages)?;
        }
        if let Some(lines) = self.flushed_data {
            lines.emit_each(code, flush)?;
        }
        if let Some(buffer) = &self.swept {
            emit_reads(code, buffer.start, (buffer.end - buffer.start) / CACHE_LINE, CACHE_LINE)?;
        }
        if let Some(pages) = self.walked {
            emit_reads(code, pages, TLB_PAGES, PAGE)?;
        }
        self.kept.emit_each(code, |code| code.mov(eax, dword_ptr(rdi)))?;
        self.flushed_code.map_or(Ok(()), |lines| lines.emit_each(code, flush))
    }
}

/// Each misprediction takes an entry in the predictor's tables of history, and so pushes out one of the target's.
fn emit_random_branches(code: &mut Emitter) -> Result<()> {
    /// `jc` over a `nop`.
    const BRANCH_ON_CARRY: [u8; 3] = [0x72, 0x01, 0x90];
    let trips = RANDOM_BRANCHES / (RANDOM_WORDS_IN_LOOP * BITS_IN_RANDOM_WORD);
    emit!(code; rdtsc(); mov(rsi, rax); mov(rdi, RANDOM_MULTIPLIER); mov(ecx, trips));
    let top = code.here()?;
    for _ in 0..RANDOM_WORDS_IN_LOOP {
        emit!(code; imul_2(rsi, rdi); inc(rsi); mov(rax, rsi));
        for _ in 0..BITS_IN_RANDOM_WORD {
            emit!(code; add(rax, rax));
            code.raw(&BRANCH_ON_CARRY)?;
        }
    }
    emit!(code; dec(ecx); jnz(top.0));
    Ok(())
}

/// As an argument that `mprotect` ignores, it tells the sandbox that the call is the harness's. Any rare number would do.
pub const OWN_CALL_MARK: u32 = 0x7066_716c;

/// Makes pages writable and then read-only again. They stay executable throughout, since a region shares its last one with the harness.
fn emit_toggles(code: &mut Emitter, pages: Lines) -> Result<()> {
    let [mut range, mut done] = [(); 2].map(|()| code.create_label());
    emit!(code; mov(rax, word(pages.0)); lea(rsp, ptr(rsp - 256)); push(r10); mov(r10d, OWN_CALL_MARK));
    code.set_label(&mut range)?;
    emit!(code; mov(rdi, qword_ptr(rax)); imul_3(rsi, qword_ptr(rax + 8), CACHE_LINE as i32); test(rsi, rsi); jz(done); push(rax));
    for protection in [libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC, libc::PROT_READ | libc::PROT_EXEC] {
        emit!(code; mov(eax, libc::SYS_mprotect as u32); mov(edx, protection); syscall());
    }
    emit!(code; pop(rax); add(rax, 16); jmp(range));
    code.set_label(&mut done)?;
    emit!(code; pop(r10); lea(rsp, ptr(rsp + 256)));
    Ok(())
}

fn emit_reads(code: &mut Emitter, start: u64, count: u64, stride: u64) -> Result<()> {
    let mut next = code.create_label();
    emit!(code; mov(rdi, start); mov(rcx, count));
    code.set_label(&mut next)?;
    emit!(code; mov(eax, dword_ptr(rdi)); add(rdi, stride as i32); dec(rcx); jnz(next); lfence());
    Ok(())
}

/// For each page, a line that the target does not use, far from one that it does. Reading it brings the translation back.
fn lines_in_the_same_pages(data: &[Range<u64>]) -> Vec<Range<u64>> {
    let is_near_data = |line: &u64| {
        data.iter().any(|range| (range.start.saturating_sub(8 * CACHE_LINE)..range.end + 8 * CACHE_LINE).contains(line))
    };
    data.iter()
        .map(|range| range.start ^ (PAGE / 2))
        .filter(|line| !is_near_data(line))
        .map(|line| line..line + 1)
        .collect()
}

/// In huge pages where the kernel grants them, so that sweeping it leaves the TLB alone.
fn sweep_buffer(process: &mut Process, size: u64) -> Result<Range<u64>> {
    let whole = size.next_multiple_of(HUGE_PAGE);
    let start = process.allocate(whole + HUGE_PAGE)?.0.next_multiple_of(HUGE_PAGE);
    let _ = process.system_call(libc::SYS_madvise, &[start, whole, libc::MADV_HUGEPAGE as u64]);
    // Distinct contents, so that a host cannot merge the pages.
    for page in (start..start + size).step_by(PAGE as usize) {
        process.write_words(RuntimeAddress(page), &[page])?;
    }
    Ok(start..start + size)
}

fn small_pages(process: &mut Process) -> Result<u64> {
    let mapped = process.map(None, TLB_PAGES * PAGE, libc::PROT_READ);
    let start = mapped.map_err(|errno| failure!("cannot map the pages for config.dtlb: {}", errno.desc()))?.0;
    let _ = process.system_call(libc::SYS_madvise, &[start, TLB_PAGES * PAGE, libc::MADV_NOHUGEPAGE as u64]);
    Ok(start)
}
