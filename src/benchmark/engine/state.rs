//! The code that puts the caches, the TLBs and the target's memory in the state that was asked for, before a window.

use std::ops::Range;

use iced_x86::code_asm::*;
use perfql_base::{Result, fail, failure};
use perfql_inject::emitter::{Emitter, emit};
use perfql_inject::process::{PAGE, Process};
use perfql_linux::topology::{Caches, Model};

use super::memory::{LINE, merged};
use crate::{Level, State, Temperature};

const HUGE_PAGE: u64 = 2 << 20;
/// Twice the entries of the largest second-level TLB so far.
const TLB_PAGES: u64 = 8192;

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
struct Lines(u64);

impl Lines {
    fn new(process: &mut Process, ranges: &[Range<u64>]) -> Result<Self> {
        let lines = Self(process.variable(8)?);
        lines.set(process, ranges)?;
        Ok(lines)
    }

    fn set(self, process: &mut Process, ranges: &[Range<u64>]) -> Result<()> {
        let whole = ranges
            .iter()
            .filter(|range| !range.is_empty())
            .map(|r| r.start & !(LINE - 1)..r.end.next_multiple_of(LINE));
        let pairs =
            merged(whole.collect()).into_iter().flat_map(|range| [range.start, (range.end - range.start) / LINE]);
        let list: Vec<u8> = pairs.chain([0, 0]).flat_map(u64::to_le_bytes).collect();
        let address = process.allocate(list.len() as u64)?;
        process.tracee.write(address, &list)?;
        Ok(process.tracee.write(self.0, &address.to_le_bytes())?)
    }

    /// Runs `body` with each line's address in `rdi`.
    fn emit_each(self, code: &mut Emitter, body: impl FnOnce(&mut Emitter) -> Result<(), IcedError>) -> Result<()> {
        let [mut range, mut line, mut done] = [(); 3].map(|()| code.create_label());
        emit!(code; mov(rsi, qword_ptr(self.0)));
        code.set_label(&mut range)?;
        emit!(code; mov(rdi, qword_ptr(rsi)); mov(rcx, qword_ptr(rsi + 8)); add(rsi, 16); test(rcx, rcx); jz(done));
        code.set_label(&mut line)?;
        body(code)?;
        emit!(code; add(rdi, LINE as i32); dec(rcx); jnz(line); jmp(range));
        code.set_label(&mut done)?;
        Ok(code.mfence()?)
    }
}

/// It clobbers only what the probes do.
pub struct StateCode {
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
        state: &State,
        cpu: usize,
        footprint: &Footprint,
        stack: u64,
    ) -> Result<Self> {
        let caches = Caches::of(cpu);
        let swept_size = match (state.dcache, caches.l1d, caches.l2, caches.l3) {
            (Level::Hot | Level::Cold, ..) => None,
            (Level::Warm, Some(l1), Some(_), _) => Some(2 * l1),
            (Level::Cool, _, Some(l2), Some(l3)) => Some((4 * l2).min(l2 + l3 / 2)),
            (level, ..) => {
                fail!("config.dcache cannot be '{}': this machine does not report that cache; see cpus()", level.name())
            }
        };
        let mut always_kept = if footprint.is_exact { footprint.code.clone() } else { Vec::new() };
        always_kept.push(stack - 4 * LINE..stack + 4 * LINE);
        if footprint.is_exact && state.dcache == Level::Cool && state.dtlb == Temperature::Hot {
            always_kept.extend(lines_in_the_same_pages(&footprint.data));
        }
        Ok(Self {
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
        self.flushed_code.iter().try_for_each(|lines| lines.set(process, &[&self.code[..], regions].concat()))?;
        let pages =
            self.code.iter().chain(regions).map(|range| range.start & !(PAGE - 1)..range.end.next_multiple_of(PAGE));
        self.toggled.iter().try_for_each(|lines| lines.set(process, &pages.clone().collect::<Vec<_>>()))?;
        let ranges = [&self.always_kept[..], &[harness, process.variables()]].concat();
        self.kept.set(process, &ranges)
    }

    pub fn emit(&self, code: &mut Emitter) -> Result<()> {
        let flush = |code: &mut Emitter| match Model::get().has("clflushopt") {
            true => code.clflushopt(byte_ptr(rdi)),
            false => code.clflush(byte_ptr(rdi)),
        };
        self.toggled.iter().try_for_each(|pages| emit_toggles(code, *pages))?;
        if let Some(lines) = self.flushed_data {
            lines.emit_each(code, flush)?;
        }
        if let Some(buffer) = &self.swept {
            emit_reads(code, buffer.start, (buffer.end - buffer.start) / LINE, LINE)?;
        }
        if let Some(pages) = self.walked {
            emit_reads(code, pages, TLB_PAGES, PAGE)?;
        }
        self.kept.emit_each(code, |code| code.mov(eax, dword_ptr(rdi)))?;
        self.flushed_code.map_or(Ok(()), |lines| lines.emit_each(code, flush))
    }
}

/// The pages stay executable throughout, since a region shares its last one with the harness.
fn emit_toggles(code: &mut Emitter, pages: Lines) -> Result<()> {
    let [mut range, mut done] = [(); 2].map(|()| code.create_label());
    emit!(code; mov(rax, qword_ptr(pages.0)); lea(rsp, ptr(rsp - 256)));
    code.set_label(&mut range)?;
    emit!(code; mov(rdi, qword_ptr(rax)); imul_3(rsi, qword_ptr(rax + 8), LINE as i32); test(rsi, rsi); jz(done); push(rax));
    for protection in [libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC, libc::PROT_READ | libc::PROT_EXEC] {
        emit!(code; mov(eax, libc::SYS_mprotect as u32); mov(edx, protection); syscall());
    }
    emit!(code; pop(rax); add(rax, 16); jmp(range));
    code.set_label(&mut done)?;
    Ok(code.lea(rsp, ptr(rsp + 256))?)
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
        data.iter().any(|range| (range.start.saturating_sub(8 * LINE)..range.end + 8 * LINE).contains(line))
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
    let start = process.allocate(whole + HUGE_PAGE)?.next_multiple_of(HUGE_PAGE);
    let _ = process.system_call(libc::SYS_madvise, &[start, whole, libc::MADV_HUGEPAGE as u64])?;
    // Distinct contents, so that a host cannot merge the pages.
    for page in (start..start + size).step_by(PAGE as usize) {
        process.tracee.write(page, &page.to_le_bytes())?;
    }
    Ok(start..start + size)
}

fn small_pages(process: &mut Process) -> Result<u64> {
    let mapped = process.map(None, TLB_PAGES * PAGE, libc::PROT_READ)?;
    let start = mapped.map_err(|errno| failure!("cannot map the pages for config.dtlb: {}", errno.desc()))?;
    let _ = process.system_call(libc::SYS_madvise, &[start, TLB_PAGES * PAGE, libc::MADV_NOHUGEPAGE as u64])?;
    Ok(start)
}

/// Copies saved bytes back over what the target changes.
pub struct Restorer {
    /// Triples of destination, source and length, ending in zeros.
    list: u64,
}

impl Restorer {
    pub fn new(process: &mut Process, pieces: &[(u64, &[u8])]) -> Result<Self> {
        let list_size = 24 * (pieces.len() as u64 + 1);
        let list = process.allocate(list_size + pieces.iter().map(|(_, bytes)| bytes.len() as u64).sum::<u64>())?;
        let (mut triples, mut contents) = (Vec::new(), Vec::new());
        for (address, bytes) in pieces {
            triples.extend(
                [*address, list + list_size + contents.len() as u64, bytes.len() as u64].map(u64::to_le_bytes).concat(),
            );
            contents.extend_from_slice(bytes);
        }
        process.tracee.write(list, &triples)?;
        process.tracee.write(list + list_size, &contents)?;
        Ok(Self { list })
    }

    pub fn emit(&self, code: &mut Emitter) -> Result<()> {
        let mut next = code.create_label();
        emit!(code; mov(rdx, self.list));
        code.set_label(&mut next)?;
        emit!(code; mov(rdi, qword_ptr(rdx)); mov(rsi, qword_ptr(rdx + 8)); mov(rcx, qword_ptr(rdx + 16)));
        code.rep().movsb()?;
        emit!(code; add(rdx, 24); test(rdi, rdi); jnz(next); mfence());
        Ok(())
    }
}
