//! What to ask of the kernel for each sampled event.

use perfql_base::Job;
use perfql_linux::counter::{Attr, bindings};
use perfql_linux::events::{Encoding, Event, EventKind, Rate};
use perfql_linux::{limits, sysfs};
use perfql_perfdata::{Architecture, field};

use super::{CallGraph, Request};

const DEFAULT_FREQUENCY: u64 = 4000;
/// Between two builds, the noise of a function's cost is mostly that of sampling. Copies of stacks are too large for it.
const COMPARING_FREQUENCY: u64 = 10_000;
/// The kernel runs its clock events no faster than this.
const MIN_CLOCK_PERIOD: u64 = 10_000;
/// Enough for the return addresses of a leaf and of a few small functions above it.
const STACK_TOP_BYTES: u32 = 256;
/// A wait is deeper in the C library than that.
const WAIT_STACK_TOP_BYTES: u32 = 512;
const IDENTITY: u64 = field::IDENTIFIER | field::IP | field::TID | field::TIME | field::CPU;

/// The event's rate, within the kernel's limits.
pub fn allowed_rate(event: &Event, request: &Request, job: &Job) -> Rate {
    let copies_stacks = request.call_graph.and_then(CallGraph::stack_bytes).is_some();
    let rate = match event.rate.or(request.rate) {
        Some(rate) => rate,
        None if event.kind == EventKind::Tracepoint => Rate::Period(1),
        None if request.subject.commands.len() > 1 && !copies_stacks => {
            Rate::Frequency(limits::max_sample_rate().unwrap_or(u64::MAX).min(COMPARING_FREQUENCY))
        }
        None => Rate::Frequency(DEFAULT_FREQUENCY),
    };
    match (rate, limits::max_sample_rate()) {
        (Rate::Frequency(frequency), Some(limit)) if frequency > limit => {
            job.notice(format!(
                "the frequency is lowered from {frequency} to {limit} samples a second, the kernel's limit. To raise \
                 that, run `sysctl kernel.perf_event_max_sample_rate={frequency}`"
            ));
            Rate::Frequency(limit)
        }
        // Otherwise each sample would claim a shorter period than it stands for.
        (Rate::Period(period), _) if period < MIN_CLOCK_PERIOD && event.unit.as_deref() == Some("ns") => {
            job.notice(format!(
                "the period of {} is raised from {period} to {MIN_CLOCK_PERIOD} ns, the kernel's least",
                event.name
            ));
            Rate::Period(MIN_CLOCK_PERIOD)
        }
        _ => rate,
    }
}

/// What every event of a recording has, so that any record can be told apart and put in order.
pub fn identify(attr: &mut Attr) {
    attr.sample_type = IDENTITY;
    attr.read_format = (bindings::PERF_FORMAT_ID | bindings::PERF_FORMAT_LOST).into();
    attr.set_sample_id_all(1);
    // It is the clock of jitdump files, and the one by which the growth of JIT maps is timed.
    attr.set_use_clockid(1);
    attr.clockid = libc::CLOCK_MONOTONIC;
}

/// Makes an event report mappings, names and forks too.
pub fn track(attr: &mut Attr, with_data: bool) {
    attr.set_mmap_data(with_data.into());
    attr.set_mmap(1);
    attr.set_mmap2(1);
    attr.set_build_id(1);
    attr.set_comm(1);
    attr.set_comm_exec(1);
    attr.set_task(1);
}

pub fn sampling_attr(event: &Event, encoding: &Encoding, rate: Rate, request: &Request) -> Attr {
    let call_graph = request.call_graph;
    let mut attr = event.attr(encoding);
    identify(&mut attr);
    match rate {
        Rate::Frequency(frequency) => {
            attr.set_freq(1);
            attr.sample_freq = frequency;
            attr.sample_type |= field::PERIOD;
        }
        // Some tracepoints count more than one at a hit, as the nanoseconds that a thread has run.
        Rate::Period(1) if event.kind == EventKind::Tracepoint => {
            attr.sample_period = 1;
            attr.sample_type |= field::PERIOD;
        }
        // With a period field, the kernel would sample every occurrence of a software event.
        Rate::Period(period) => attr.sample_period = period,
    }
    attr.set_precise_ip(if event.modifiers.most_precise { 3 } else { event.modifiers.precise.into() });
    let faults = [
        bindings::PERF_COUNT_SW_PAGE_FAULTS,
        bindings::PERF_COUNT_SW_PAGE_FAULTS_MIN,
        bindings::PERF_COUNT_SW_PAGE_FAULTS_MAJ,
    ];
    if event.kind == EventKind::Software && faults.map(u64::from).contains(&attr.config) {
        attr.sample_type |= field::ADDR;
    }
    if attr.precise_ip() > 0 && event.kind == EventKind::Pmu {
        attr.sample_type |= field::ADDR | field::WEIGHT;
    }
    if event.kind == EventKind::Tracepoint {
        attr.sample_type |= field::RAW;
    }
    if event.modifiers.sample_read {
        attr.sample_type |= field::READ;
        attr.read_format |= u64::from(bindings::PERF_FORMAT_GROUP);
    }
    if call_graph.is_some() {
        attr.sample_type |= field::CALLCHAIN;
    }
    match (call_graph, Architecture::named(std::env::consts::ARCH)) {
        (Some(CallGraph::Dwarf { bytes }), Some(machine)) => copy_stack(&mut attr, machine, bytes),
        (Some(CallGraph::Auto), Some(machine)) => {
            // A busy server switches too often for larger copies.
            let is_frequent = event.is_about_scheduling();
            let bytes = if is_frequent { CallGraph::DEFAULT_STACK_BYTES } else { CallGraph::AUTO_STACK_BYTES };
            copy_stack(&mut attr, machine, bytes);
            // Given both a chain and a copy of the stack, perf would show each caller twice.
            attr.set_exclude_callchain_user(request.save.is_some().into());
        }
        // For the caller of a leaf that keeps no frame pointer. Given both fields, perf would unwind a second time.
        (Some(CallGraph::FramePointers), Some(machine)) => match machine.link_register_mask() {
            Some(link_register) => {
                attr.sample_type |= field::REGS_USER;
                attr.sample_regs_user = link_register;
            }
            None => {
                attr.sample_type |= field::STACK_USER;
                attr.sample_stack_user =
                    if event.is_about_scheduling() { WAIT_STACK_TOP_BYTES } else { STACK_TOP_BYTES };
            }
        },
        _ => {}
    }
    attr
}

fn copy_stack(attr: &mut Attr, machine: Architecture, bytes: u32) {
    attr.sample_type |= field::REGS_USER | field::STACK_USER;
    (attr.sample_regs_user, attr.sample_stack_user) = (machine.register_mask(), bytes);
    attr.set_exclude_callchain_user(1);
}

/// Whether it asks for counts in the samples of inherited events, which this kernel cannot give.
pub fn is_too_new(attr: &Attr) -> bool {
    attr.inherit() == 1 && attr.sample_type & field::READ != 0 && sysfs::is_kernel_before(6, 12)
}

/// The next thing to give up when the kernel refuses an attribute. False if there is nothing.
pub fn ask_for_less(attr: &mut Attr, may_be_less_precise: bool) -> bool {
    let lost = u64::from(bindings::PERF_FORMAT_LOST);
    if may_be_less_precise && attr.precise_ip() > 0 {
        attr.set_precise_ip(attr.precise_ip() - 1);
    } else if attr.read_format & lost != 0 {
        // It came with Linux 6.0.
        attr.read_format &= !lost;
        attr.set_precise_ip(if may_be_less_precise { 3 } else { attr.precise_ip() });
    } else if attr.build_id() == 1 {
        // It came with Linux 5.12.
        attr.set_build_id(0);
        attr.set_precise_ip(if may_be_less_precise { 3 } else { attr.precise_ip() });
    } else {
        return false;
    }
    true
}
