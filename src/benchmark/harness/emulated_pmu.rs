//! Runs the emitted `rdpmc` code on any machine, against counters that a tracer emulates.
//!
//! Each `rdpmc` traps, and the code near it is single-stepped to count its instructions. The counters are narrow, so
//! they wrap often, and the "kernel" now and then moves one in the middle of a read, as rescheduling does.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use iced_x86::{FlowControl, Mnemonic};
use perfql_base::{Job, Result};
use perfql_binary::RuntimeAddress;
use perfql_inject::rdpmc::{INDEX, LOCK, OFFSET, WIDTH};
use perfql_inject::{PAGE, Process};
use perfql_linux::counter::Attr;
use perfql_linux::rdpmc::Rdpmc;
use perfql_linux::tracee::{Registers, TraceError};

use super::counters::{Counters, Group, Packer};
use super::pmu::Pmu;
use crate::codegen::decode;
use crate::codegen::probes::OpenGroup;
use crate::measure::measure_with;
use crate::rows::Series;
use crate::{Mode, Request, State, resolve_events};

const BITS: u32 = 9;
/// No window of these tests is longer, so after this many steps the next `rdpmc` starts another.
const STEPS_AFTER_READ: u32 = 90;
const CYCLES_PER_INSTRUCTION: u64 = 2;

#[derive(Clone, Copy, PartialEq)]
enum Kernel {
    Calm,
    /// It moves a counter during every n-th read.
    Reschedules(u32),
    /// It never gives the group a counter.
    Withholds,
}

struct EmulatedCounter {
    /// 0 for cycles, 1 for instructions, 4 for branches.
    config: u64,
    page: RuntimeAddress,
    is_on: bool,
    total: u64,
    /// What `rdpmc` gives, and the `ecx` for which it gives it.
    raw: u64,
    index: u32,
    lock: u32,
}

#[derive(Default)]
struct Record {
    counters: Vec<EmulatedCounter>,
    process: i32,
    reads: u32,
    wraps: u32,
    moves: u32,
}

struct Emulated {
    kernel: Kernel,
    record: Rc<RefCell<Record>>,
}

impl EmulatedCounter {
    /// Like the kernel, it starts the register at a negative value, and makes up the difference in the page.
    fn program(&mut self, process: &Process, index: u32, start: i64) {
        (self.raw, self.index, self.lock) = (start as u64 & ((1 << BITS) - 1), index, self.lock + 2);
        let write = |field: usize, bytes: &[u8]| process.write(self.page + field as u64, bytes).unwrap();
        write(LOCK, &self.lock.to_le_bytes());
        write(INDEX, &(if self.is_on { index + 1 } else { 0 }).to_le_bytes());
        write(OFFSET, &(self.total as i64 - if self.is_on { start } else { 0 }).to_le_bytes());
        write(WIDTH, &(BITS as u16).to_le_bytes());
    }
}

impl Emulated {
    fn retire(&self, process: &Process, is_branch: bool) {
        let record = &mut *self.record.borrow_mut();
        for counter in record.counters.iter_mut().filter(|counter| counter.is_on) {
            let events = [CYCLES_PER_INSTRUCTION, 1, 0, 0, u64::from(is_branch)][counter.config as usize];
            record.wraps += u32::from(counter.raw + events >= 1 << BITS);
            (counter.total, counter.raw) = (counter.total + events, (counter.raw + events) % (1 << BITS));
            // The overflow interrupt, which comes late, programs it again.
            if (40..1 << (BITS - 1)).contains(&counter.raw)
                && process.registers().is_ok_and(|r| r.rsi != counter.page.0)
            {
                counter.program(process, counter.index, -200);
            }
        }
    }

    fn rdpmc(&self, process: &Process, registers: &mut Registers) {
        let record = &mut *self.record.borrow_mut();
        record.reads += 1;
        if matches!(self.kernel, Kernel::Reschedules(period) if record.reads.is_multiple_of(period)) {
            record.moves += 1;
            record.counters.iter_mut().for_each(|counter| counter.program(process, counter.index ^ 0x10, -77));
        }
        let counter = record.counters.iter().find(|counter| counter.is_on && u64::from(counter.index) == registers.rcx);
        // Only the counter's own bits mean anything, and a counter that has moved reads as someone else's.
        let value = counter.map_or(0x123, |counter| counter.raw) | 0xabcd << 32;
        (registers.rax, registers.rdx) = (value & 0xffff_ffff, value >> 32);
    }
}

impl Pmu for Emulated {
    fn open(&self, process: &mut Process, group: &Group, _: bool) -> Result<OpenGroup> {
        let record = &mut *self.record.borrow_mut();
        if std::mem::replace(&mut record.process, process.tracee.pid().as_raw()) != process.tracee.pid().as_raw() {
            record.counters.clear();
        }
        let mut pages = Vec::new();
        for (attr, index) in group.attrs.iter().zip(0..) {
            let page = process.allocate(PAGE)?;
            record.counters.push(EmulatedCounter {
                config: attr.config,
                page,
                is_on: false,
                total: 1 << 40,
                raw: 0,
                index,
                lock: 0,
            });
            pages.push(page);
        }
        Ok(OpenGroup { size: pages.len(), leader: 0, pages })
    }

    fn switch(&self, process: &mut Process, group: &OpenGroup, on: bool) -> Result<()> {
        for counter in
            self.record.borrow_mut().counters.iter_mut().filter(|counter| group.pages.contains(&counter.page))
        {
            counter.is_on = on && self.kernel != Kernel::Withholds;
            counter.program(process, counter.index, -200);
        }
        Ok(())
    }

    fn resume(&self, process: &mut Process) -> Result<Registers, TraceError> {
        // An `int3` makes it trap where the machine would allow it, too.
        let code = process.read(RuntimeAddress(process.near.start), 1 << 17).unwrap();
        let sites = code.windows(2).enumerate().filter(|(_, bytes)| *bytes == [0x0f, 0x33]);
        let reads: HashSet<u64> = sites
            .map(|(at, _)| process.near.start + at as u64)
            .filter(|at| {
                let [shift] = &decode(&code[(at - process.near.start) as usize + 2..][..4], 0)[..] else {
                    return false;
                };
                shift.mnemonic() == Mnemonic::Shl
            })
            .collect();
        reads.iter().for_each(|at| process.write(RuntimeAddress(*at), &[0xcc]).unwrap());
        let (mut registers, mut steps) = (process.task.registers()?, 0);
        loop {
            let instruction = process.instruction_at(RuntimeAddress(registers.rip));
            let runs_freely = steps == 0 || instruction.mnemonic() == Mnemonic::Int3;
            if runs_freely {
                registers = process.tracee.resume()?;
                if !reads.contains(&(registers.rip - 1)) {
                    reads.iter().for_each(|at| process.write(RuntimeAddress(*at), &[0x0f]).unwrap());
                    return Ok(registers);
                }
                self.rdpmc(process, &mut registers);
                registers.rip += 1;
                process.task.set_registers(registers)?;
                steps = STEPS_AFTER_READ;
            } else {
                registers = process.tracee.step()?;
                steps -= 1;
            }
            self.retire(process, !runs_freely && instruction.flow_control() != FlowControl::Next);
        }
    }
}

/// Four copies of the target for each sample, on a PMU with two counters.
fn measure(target: &str, kernel: Kernel) -> (Series, Record) {
    let request = Request {
        targets: vec![target.into()],
        modes: vec![Mode::Throughput],
        events: resolve_events(&["instructions,cycles,branches".into()]).unwrap(),
        states: vec![State::default()],
        samples: Some(12),
        runs: Some(2),
        operations: Some(4),
        ..Request::default()
    };
    let record = Rc::new(RefCell::new(Record::default()));
    let new_counters = |cpus| {
        let mut packer = Packer::new(|attrs: &[Attr]| attrs.len() <= 2);
        let sources =
            [1, 0, 4].map(|config| packer.add(Attr { config, ..Attr::default() }, None, true, Rdpmc::Fast).unwrap());
        let pmu = Box::new(Emulated { kernel, record: Rc::clone(&record) });
        Ok(Counters { sources: sources.into(), passes: packer.finish(), cpus, pmu })
    };
    let series = measure_with(&request, &Job::default(), &new_counters).unwrap().remove(0);
    (series, record.take())
}

fn per_operation(series: &Series, event: usize) -> Vec<f64> {
    series.samples.iter().map(|sample| sample.values[event].unwrap() / sample.operations as f64).collect()
}

#[test]
fn counts_are_exact_over_two_passes_while_the_counters_wrap() {
    let (series, record) = measure("imul rax, rax; jmp 1f; 1: add rbx, rcx", Kernel::Calm);
    assert!(record.wraps > 10 && record.moves == 0);
    assert_eq!(series.event_passes, 2);
    assert_eq!(per_operation(&series, 0), [3.0; 12]);
    assert_eq!(per_operation(&series, 2), [1.0; 12]);
    // Back to back, the harness's loads of the three inputs are part of the time.
    assert_eq!(per_operation(&series, 1), [6.0 * CYCLES_PER_INSTRUCTION as f64; 12]);
}

#[test]
fn a_called_target_has_its_return_counted_and_not_the_call() {
    let (series, _) = measure("nop; nop; ret", Kernel::Calm);
    assert_eq!((per_operation(&series, 0), per_operation(&series, 2)), (vec![3.0; 12], vec![1.0; 12]));
}

#[test]
fn a_counter_that_moves_in_mid_read_is_read_again_and_the_sample_dropped() {
    let (series, record) = measure("imul rax, rax", Kernel::Reschedules(101));
    assert!(record.moves > 0);
    assert_eq!(per_operation(&series, 0), [1.0; 12]);
}

#[test]
fn a_group_that_gets_no_counter_is_null() {
    let (series, _) = measure("imul rax, rax", Kernel::Withholds);
    assert!(series.samples.iter().all(|sample| sample.values == [None; 3]));
    assert_eq!(series.sources, [None; 3]);
}
