//! What the probes read: the time-stamp counter, and then a counter for each event that the machine can count.

use perfql_base::event_set::{EventSet, report_missing, report_narrowing};
use perfql_base::{Job, Result, fail, failure};
use perfql_inject::process::PAGE;
use perfql_linux::counter::{Attr, Counter, attr_bytes, bindings};
use perfql_linux::events::{Accepted, Encoding, Event, EventKind, explain_refusal};
use perfql_linux::tracee::copy_descriptor;
use perfql_linux::{Errno, Pid, placement, tsc};

use super::ring::{DESCRIPTORS, MAX_COUNTERS, MISSING, PAGES, SCRATCH, Slot};

/// Counters take descriptors from here up, so that the program's own get the numbers that they would have got.
const FIRST_DESCRIPTOR: u64 = 700;

struct Counted {
    name: String,
    attr: Attr,
    /// The counter that leads its group, if another does.
    leader: Option<usize>,
    by_rdpmc: bool,
}

pub struct Channels {
    counters: Vec<Counted>,
    /// For each of `EventSet::counted`: its channel, and what to multiply that by.
    sources: Vec<Option<(usize, f64)>>,
    /// The CPUs that the counters count on, if not all.
    pub cpus: Option<Vec<usize>>,
    pub nanoseconds_per_tick: f64,
}

/// One thread's counters: their descriptors and pages in its process, and perfql's own copies.
#[derive(Default)]
pub struct Opened {
    descriptors: Vec<Option<u64>>,
    pages: Vec<u64>,
    copies: Vec<Option<Counter>>,
}

/// Makes a system call in the thread.
pub type SystemCall<'a> = dyn FnMut(i64, &[u64]) -> Result<u64, Errno> + 'a;

impl Channels {
    /// `probe` is `Event::probe`, but in tests.
    pub fn choose(
        events: &EventSet,
        probe: fn(&Event, &Encoding) -> Result<Accepted, String>,
        job: &Job,
    ) -> Result<Self> {
        let nanoseconds_per_tick =
            1e9 / tsc::frequency().ok_or_else(|| failure!("cannot read the time-stamp counter"))?;
        let is_time = |event: &Event| event.kind == EventKind::Tool && event.name.starts_with("duration_time");
        let sources = events.counted.iter().map(|event| is_time(event).then_some((0, nanoseconds_per_tick))).collect();
        let cpus =
            events.counted.iter().flat_map(|event| &event.encodings).find_map(|e| e.cpus.clone().filter(|_| e.on_core));
        let mut channels = Self { counters: Vec::new(), sources, cpus, nanoseconds_per_tick };
        let is_unknown =
            |event: &&Event| event.encodings.is_empty() && event.kind != EventKind::Topdown && !is_time(event);
        let cause = |event: &Event| event.missing.clone().unwrap_or("it is not counted for single calls".into());
        let mut missing: Vec<_> = events.counted.iter().filter(is_unknown).map(|event| (event, cause(event))).collect();
        for group in events.groups() {
            // Once a group has a metric, each read of it starts `slots` again, so only the kernel can read any of it.
            let has_metrics = group.iter().any(|(_, encoding)| encoding.is_metric());
            let on_core = group.iter().any(|(_, encoding)| encoding.on_core);
            let mut leader = None;
            for (position, encoding) in group {
                let event = &events.counted[position];
                if encoding.on_core && encoding.cpus.is_some() && encoding.cpus != channels.cpus {
                    if position < events.shown.len() && event.encodings.len() == 1 {
                        missing.push((event, "the program is kept on another kind of core".into()));
                    }
                    continue;
                }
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
                channels.counters.push(Counted { name: event.name.clone(), attr, leader, by_rdpmc });
                channels.sources[position] = Some((channels.counters.len(), event.scale));
                leader = leader.or(Some(channels.counters.len() - 1));
            }
        }
        report_missing(job, missing);
        if channels.counters.len() > MAX_COUNTERS {
            fail!("at most {MAX_COUNTERS} events can be counted besides duration_time");
        }
        if let Some(cpus) = &channels.cpus {
            job.notice(format!("the program is kept on CPUs {cpus:?}, whose counters these are"));
        }
        Ok(channels)
    }

    pub fn counters(&self) -> usize {
        self.counters.len()
    }

    /// Keeps the calling thread, and what it starts, where the counters count.
    pub fn confine(&self) -> Result<()> {
        let confined = self.cpus.iter().try_for_each(|cpus| placement::set_cpus(Pid::from_raw(0), cpus));
        confined.map_err(|errno| failure!("cannot run on the CPUs that count these events: {}", errno.desc()))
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
    pub fn open(&self, process: Pid, slot: Slot, call: &mut SystemCall, job: &Job) -> Opened {
        let mut opened = Opened::default();
        for (at, counter) in (0..).zip(&self.counters) {
            slot.write_bytes(SCRATCH, attr_bytes(&counter.attr));
            let leader = counter.leader.and_then(|leader| opened.descriptors[leader]).unwrap_or(u64::MAX);
            let arguments = [slot.address + SCRATCH, 0, u64::MAX, leader, bindings::PERF_FLAG_FD_CLOEXEC.into()];
            let descriptor = call(libc::SYS_perf_event_open, &arguments).map(|low| {
                let moved = call(libc::SYS_fcntl, &[low, libc::F_DUPFD_CLOEXEC as u64, FIRST_DESCRIPTOR]);
                moved.inspect(|_| _ = call(libc::SYS_close, &[low])).unwrap_or(low)
            });
            if let Err(errno) = descriptor
                && errno != Errno::ESRCH
            {
                job.notice(format!(
                    "{} is NULL in some threads: {}",
                    counter.name,
                    explain_refusal(errno, &counter.attr)
                ));
            }
            let map = |descriptor| {
                call(libc::SYS_mmap, &[0, PAGE, libc::PROT_READ as u64, libc::MAP_SHARED as u64, descriptor, 0]).ok()
            };
            let page = descriptor.ok().filter(|_| counter.by_rdpmc).and_then(map);
            slot.write(DESCRIPTORS + 8 * at, descriptor.unwrap_or(u64::MAX));
            slot.write(PAGES + 8 * at, page.unwrap_or(0));
            opened.pages.extend(page);
            opened.descriptors.push(descriptor.ok());
            opened
                .copies
                .push(descriptor.and_then(|descriptor| copy_descriptor(process, descriptor)).ok().map(Counter::from));
        }
        opened
    }
}

impl Opened {
    /// Every channel, read from outside for a thread that has stopped for good.
    pub fn last_readings(&mut self) -> Vec<u64> {
        let read =
            |copy: Option<Counter>| copy.and_then(|counter| counter.read().ok()?.first().copied()).unwrap_or(MISSING);
        [tsc::now().unwrap_or(MISSING)].into_iter().chain(self.copies.drain(..).map(read)).collect()
    }

    /// A thread that ends cannot close its counters, so a later thread of its process does.
    pub fn close(self, call: &mut SystemCall) {
        self.pages.into_iter().for_each(|page| _ = call(libc::SYS_munmap, &[page, PAGE]));
        self.descriptors.into_iter().flatten().for_each(|descriptor| _ = call(libc::SYS_close, &[descriptor]));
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
        Channels::choose(&set, accept, &Job::default()).unwrap()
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
