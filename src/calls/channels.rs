//! What the probes read: the time-stamp counter, and then a counter for each event that the machine can count.

use iced_x86::code_asm::*;
use perfql_base::event_set::{EventSet, report_missing, report_narrowing};
use perfql_base::{Job, Result, fail, failure};
use perfql_inject::counters::RemoteCounter;
use perfql_inject::emitter::{Emitter, emit};
use perfql_inject::{Remote, rdpmc};
use perfql_linux::counter::{Attr, Counter, bindings};
use perfql_linux::events::{Accepted, Basic, Encoding, Event, EventKind, explain_refusal};
use perfql_linux::tracee::copy_descriptor;
use perfql_linux::{Errno, Pid, placement, tsc};

use crate::ring::{DESCRIPTORS, MAX_COUNTERS, MISSING, PAGES, SCRATCH, Slot, own};

const CONTEXT_SWITCHES: (u32, u64) = (bindings::PERF_TYPE_SOFTWARE, bindings::PERF_COUNT_SW_CONTEXT_SWITCHES as u64);

/// What the reader can give for an event that has no counter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fallback {
    None,
    /// Cycles, from the time and the core's clock rate.
    Cycles,
}

impl Fallback {
    pub fn covers(self, event: &Event) -> bool {
        self == Self::Cycles
            && event.basic == Some(Basic::Cycles)
            && (event.modifiers.user || !event.modifiers.names_a_level())
    }
}

struct Counted {
    name: String,
    attr: Attr,
    /// The counter that leads its group, if another does.
    leader: Option<usize>,
    by_rdpmc: bool,
    is_time: bool,
    counts_switches: bool,
}

pub struct Channels {
    counters: Vec<Counted>,
    /// For each of `EventSet::counted`: its channel, and what to multiply that by.
    sources: Vec<Option<(usize, f64)>>,
    /// The CPUs that the counters count on, if the program could also run on others.
    cpus: Option<Vec<usize>>,
    pub nanoseconds_per_tick: f64,
}

/// One thread's counters. One that could not be opened is `None`.
#[derive(Default)]
pub struct ThreadCounters {
    in_program: Vec<Option<RemoteCounter>>,
    /// perfql's own descriptors for them.
    copies: Vec<Option<Counter>>,
}

impl Channels {
    /// For a program that may run on the `allowed` CPUs. `probe` is `Event::probe`, but in tests.
    pub fn choose(
        events: &EventSet,
        allowed: &[usize],
        fallback: Fallback,
        probe: fn(&Event, &Encoding) -> Result<Accepted, String>,
        job: &Job,
    ) -> Result<Self> {
        let nanoseconds_per_tick =
            1e9 / tsc::frequency().ok_or_else(|| failure!("cannot read the time-stamp counter"))?;
        let is_time = |event: &Event| event.kind == EventKind::Tool && event.name.starts_with("duration_time");
        let sources = events.counted.iter().map(|event| is_time(event).then_some((0, nanoseconds_per_tick))).collect();
        let best_cpus = events.best_core_type(allowed);
        let cpu = best_cpus.as_deref().unwrap_or(allowed).first().copied().unwrap_or_default();
        let cpus = best_cpus.filter(|cpus| cpus != allowed);
        let mut channels = Self { counters: Vec::new(), sources, cpus, nanoseconds_per_tick };
        let is_unknown =
            |event: &&Event| event.encodings.is_empty() && event.kind != EventKind::Topdown && !is_time(event);
        let cause = |event: &Event| event.missing.clone().unwrap_or("it is not counted for single calls".into());
        let mut missing: Vec<_> = events.counted.iter().filter(is_unknown).map(|event| (event, cause(event))).collect();
        let is_elsewhere = |event: &&Event| !event.encodings.is_empty() && event.encoding_on(cpu).is_none();
        let elsewhere = events.shown.iter().filter(is_elsewhere);
        missing.extend(elsewhere.map(|event| (event, "the program runs on another kind of core".into())));
        for group in events.groups_on(cpu) {
            // Once a group has a metric, each read of it starts `slots` again, so only the kernel can read any of it.
            let has_metrics = group.iter().any(|(_, encoding)| encoding.is_metric());
            let on_core = group.iter().any(|(_, encoding)| encoding.on_core);
            let mut leader = None;
            for (position, encoding) in group {
                let event = &events.counted[position];
                let Ok(Accepted { mut attr, narrowed_to_user }) =
                    probe(event, encoding).map_err(|why| missing.push((event, why)))
                else {
                    continue;
                };
                if narrowed_to_user {
                    report_narrowing(job);
                }
                // It must never be multiplexed: a share of the time says nothing about one call.
                attr.set_pinned(u64::from(leader.is_none() && on_core));
                let by_rdpmc = encoding.on_core && !has_metrics;
                let is_time =
                    event.unit.as_deref() == Some("ns") || event.basic == Some(Basic::Cycles) || event.is_clock;
                let counts_switches = (attr.type_, attr.config) == CONTEXT_SWITCHES && attr.exclude_kernel() == 0;
                channels.counters.push(Counted {
                    name: event.name.clone(),
                    attr,
                    leader,
                    by_rdpmc,
                    is_time,
                    counts_switches,
                });
                channels.sources[position] = Some((channels.counters.len(), event.scale));
                leader = leader.or(Some(channels.counters.len() - 1));
            }
        }
        missing.retain(|(event, _)| !fallback.covers(event));
        report_missing(job, missing);
        if channels.counters.len() > MAX_COUNTERS {
            fail!("at most {MAX_COUNTERS} events can be counted besides duration_time");
        }
        Ok(channels)
    }

    pub fn counters(&self) -> usize {
        self.counters.len()
    }

    /// Whether a channel counts time or cycles.
    pub fn is_time(&self, channel: usize) -> bool {
        channel == 0 || self.counters.get(channel - 1).is_some_and(|counter| counter.is_time)
    }

    /// Whether a channel counts context switches. They happen in the kernel, so it must see that.
    pub fn counts_switches(&self, channel: usize) -> bool {
        channel.checked_sub(1).and_then(|at| self.counters.get(at)).is_some_and(|counter| counter.counts_switches)
    }

    /// Keeps the calling thread, and what it starts, where the counters count.
    pub fn confine(&self, job: &Job) -> Result<()> {
        let Some(cpus) = &self.cpus else { return Ok(()) };
        job.notice(format!("the program is kept on CPUs {}, whose counters these are", cpu_list(cpus)));
        placement::set_cpus(placement::THIS_THREAD, cpus)
            .map_err(|errno| failure!("cannot run on the CPUs that count these events: {}", errno.desc()))
    }

    /// Refuses a running process that may move to a kind of core on which the counters stand still.
    pub fn check_confined(&self, pid: i32) -> Result<()> {
        let Some(cpus) = &self.cpus else { return Ok(()) };
        fail!(
            "process {pid} may run on two kinds of core, and a counter counts on only one. Keep it on one with \
             `taskset -acp {} {pid}`, or count only duration_time",
            cpu_list(cpus)
        )
    }

    /// The channel that counts one of `EventSet::counted`. Channel 0 is the time-stamp counter.
    pub fn channel_of(&self, event: usize) -> Option<usize> {
        self.sources[event].map(|(channel, _)| channel)
    }

    /// The value of one of `EventSet::counted`, from those of the channels.
    pub fn value(&self, event: usize, channels: &[f64]) -> Option<f64> {
        let (channel, scale) = self.sources[event]?;
        // Where a pinned group finds no room, only its leader says so. The others stand still.
        let leader =
            channel.checked_sub(1).and_then(|counter| self.counters[counter].leader).map_or(channel, |at| at + 1);
        Some(channels[channel] * scale).filter(|value| !value.is_nan() && !channels[leader].is_nan())
    }

    /// Opens the counters in a thread, and tells its slot. One that fails reads as missing.
    pub fn open(&self, remote: &Remote, process: Pid, slot: Slot, job: &Job) -> ThreadCounters {
        let mut all = ThreadCounters::default();
        self.leave_unopened(slot);
        for (position, counter) in (0..).zip(&self.counters) {
            let leader = counter.leader.and_then(|leader| all.in_program[leader]);
            let opened = RemoteCounter::open(remote, &counter.attr, leader, counter.by_rdpmc, slot.address + SCRATCH);
            match opened {
                Ok(RemoteCounter { descriptor, page }) => {
                    slot.write(DESCRIPTORS + 8 * position, descriptor);
                    slot.write(PAGES + 8 * position, page.unwrap_or_default().0);
                }
                // The thread has been killed.
                Err(Errno::ESRCH) => {}
                Err(errno) => {
                    job.notice(format!(
                        "{} is NULL in some threads: {}",
                        counter.name,
                        explain_refusal(errno, &counter.attr)
                    ));
                }
            }
            all.in_program.push(opened.ok());
            all.copies
                .push(opened.and_then(|opened| copy_descriptor(process, opened.descriptor)).ok().map(Counter::from));
        }
        all
    }

    /// Makes every counter of a slot read as missing.
    pub fn leave_unopened(&self, slot: Slot) {
        for position in 0..self.counters.len() as u64 {
            slot.write(DESCRIPTORS + 8 * position, u64::MAX);
            slot.write(PAGES + 8 * position, 0);
        }
    }
}

/// As `taskset` takes it.
fn cpu_list(cpus: &[usize]) -> String {
    cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}

/// Leaves the count of one of the running thread's counters in `rax`: by `rdpmc` if it can, and otherwise by `read`.
/// It clobbers `rcx`, `rdx`, `rsi`, `rdi`, `r11`, the flags, and the word on top of the stack.
pub fn emit_read_counter(code: &mut Emitter, counter: usize) -> Result<()> {
    let offset = 8 * counter as u64;
    let [mut by_system_call, mut done] = [(); 2].map(|()| code.create_label());
    emit!(code;
        mov(rsi, own(PAGES + offset));
        test(rsi, rsi);
        jz(by_system_call);
        test(byte_ptr(rsi + rdpmc::CAPABILITIES), rdpmc::MAY_RDPMC as i32);
        jz(by_system_call);
        mov(qword_ptr(rsp), 0);
    );
    rdpmc::emit_read(code, qword_ptr(rsp))?;
    emit!(code; test(qword_ptr(rsp), rdpmc::NOT_COUNTING); jz(done));
    code.set_label(&mut by_system_call)?;
    emit!(code;
        mov(rax, MISSING);
        mov(qword_ptr(rsp), rax);
        mov(rdi, own(DESCRIPTORS + offset));
        mov(rsi, rsp);
        mov(edx, 8);
        mov(eax, libc::SYS_read as i32);
        syscall();
        mov(rax, qword_ptr(rsp));
    );
    code.set_label(&mut done)?;
    Ok(code.nop()?)
}

impl ThreadCounters {
    /// Every channel, read from outside for a thread that has stopped for good.
    pub fn last_readings(&mut self) -> Vec<u64> {
        let read =
            |copy: Option<Counter>| copy.and_then(|counter| counter.read().ok()?.first().copied()).unwrap_or(MISSING);
        [tsc::now().unwrap_or(MISSING)].into_iter().chain(self.copies.drain(..).map(read)).collect()
    }

    /// A thread that ends cannot close its counters, so a later thread of its process does.
    pub fn close(self, remote: &Remote) {
        self.in_program.into_iter().flatten().for_each(|counter| counter.close(remote));
    }
}

#[cfg(test)]
mod tests {
    use perfql_linux::events::Catalog;
    use perfql_linux::topology::Model;

    use super::*;

    /// On an Intel core with the metrics register, whose kernel accepts every event.
    fn channels(events: &str) -> Channels {
        let root = tempfile::tempdir().unwrap();
        let pmu = root.path().join("bus/event_source/devices/cpu");
        std::fs::create_dir_all(pmu.join("events")).and_then(|()| std::fs::write(pmu.join("type"), "4")).unwrap();
        let names = ["slots", "topdown-retiring", "topdown-bad-spec", "topdown-fe-bound", "topdown-be-bound"];
        for (name, config) in names.iter().zip([0x400, 0x8000, 0x8100, 0x8200, 0x8300]) {
            std::fs::write(pmu.join("events").join(name), format!("config={config}")).unwrap();
        }
        let set = EventSet::resolve(&Catalog::of_cpu(root.path(), &Model::default()), &[events]).unwrap();
        let accept =
            |event: &Event, encoding: &Encoding| Ok(Accepted { attr: event.attr(encoding), narrowed_to_user: false });
        Channels::choose(&set, &[0], Fallback::None, accept, &Job::default()).unwrap()
    }

    fn plan(events: &str) -> Vec<(u64, Option<usize>, u64, bool)> {
        channels(events).counters.iter().map(|it| (it.attr.config, it.leader, it.attr.pinned(), it.by_rdpmc)).collect()
    }

    #[test]
    fn top_down_is_one_pinned_group_that_the_kernel_reads() {
        let metrics = [0x8000, 0x8100, 0x8200, 0x8300].map(|config| (config, Some(1), 0, false));
        assert_eq!(plan("cycles,topdown-*"), [&[(0, None, 1, true), (0x400, None, 1, false)], &metrics[..]].concat());
    }

    #[test]
    fn a_group_is_pinned_whatever_leads_it_and_is_null_with_its_leader() {
        assert_eq!(plan("{page-faults,instructions}"), [(2, None, 1, false), (1, Some(0), 0, true)]);
        let pair = channels("{cycles,instructions}");
        assert_eq!((pair.value(1, &[9.0, 5.0, 7.0]), pair.value(1, &[9.0, f64::NAN, 0.0])), (Some(7.0), None));
    }
}
