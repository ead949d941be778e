//! Opens the sampled events, with one ring buffer for each CPU, and empties the rings.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use perfql_base::event_set::{EventSet, Member, report_narrowing};
use perfql_base::{Job, Result, fail, failure};
use perfql_linux::counter::{Attr, Counter, attr_bytes, bindings};
use perfql_linux::events::{Event, EventKind};
use perfql_linux::ring::{Ring, page_size};
use perfql_linux::{Errno, Pid, topology};
use perfql_perfdata::{Events, Synthesizer, TraceField, fields_in_format};

use super::{CallGraph, Request, attrs, wall_clock};
use crate::subject::{Ready, Running, dummy_attr};

/// What an ordinary user may lock for each CPU without touching `ulimit -l`.
const RING_BYTES: usize = 512 << 10;
/// A quarter of a second of DWARF stacks at the default rate, or of a busy CPU's switches or system calls.
const LARGE_RING_BYTES: usize = 8 << 20;
const LARGEST_RECORD_BYTES: usize = u16::MAX as usize;
const MAX_TOTAL_RING_BYTES: usize = 256 << 20;

/// One event as the recording lists it.
pub struct Sampled {
    pub name: String,
    pub attr: Attr,
    pub ids: Vec<u64>,
    /// A tracepoint's folder in tracefs.
    pub trace_folder: Option<PathBuf>,
}

struct Open {
    /// Its position among the `Sampled`.
    event: usize,
    thread: Option<Pid>,
    counter: Counter,
}

struct Cpu {
    number: usize,
    opened: Vec<Open>,
    ring: Option<Ring>,
    /// Any of its events can wake us, but only while its thread lives. Those before this one have hung up.
    polled: usize,
    /// Whether its ring was about full when it last had records.
    was_full: bool,
}

pub struct Recorder {
    pub events: Vec<Sampled>,
    cpus: Vec<Cpu>,
    /// The kernel does not sample the threads of a wall-clock profile as they leave the CPU.
    pub lacks_wait_stacks: bool,
}

struct Plan<'a> {
    request: &'a Request,
    set: &'a EventSet,
    ready: &'a Ready<'a>,
    job: &'a Job,
    ring_bytes: usize,
}

impl Recorder {
    /// Starts with generous rings, and halves them until the kernel lets us lock them.
    pub fn open(request: &Request, set: &EventSet, ready: &Ready, job: &Job) -> Result<Self> {
        let cpus = topology::online_cpus();
        let large = (MAX_TOTAL_RING_BYTES / cpus.len().next_power_of_two()).clamp(RING_BYTES, LARGE_RING_BYTES);
        let has_bursts =
            set.shown.iter().any(|event| event.kind == EventKind::Tracepoint || event.is_about_scheduling());
        let (wanted, enough, least) = match request.call_graph.and_then(CallGraph::stack_bytes) {
            Some(bytes) => {
                (large, large.min(2 * RING_BYTES), (2 * bytes as usize).next_power_of_two().max(page_size()))
            }
            None => (if has_bursts { large } else { RING_BYTES }, RING_BYTES, page_size()),
        };
        let mut plan = Plan { request, set, ready, job, ring_bytes: wanted };
        while plan.ring_bytes >= least {
            let mut recorder = plan.open_events(&cpus)?;
            match recorder.map_rings(plan.ring_bytes) {
                Ok(()) if plan.ring_bytes >= enough => return Ok(recorder),
                Ok(()) => {
                    job.notice(format!(
                        "the sample buffers were shrunk to {} KiB a CPU, to fit the limit on locked memory. If samples are \
                         lost, raise `ulimit -l` or kernel.perf_event_mlock_kb",
                        plan.ring_bytes >> 10
                    ));
                    return Ok(recorder);
                }
                Err(Errno::EPERM | Errno::ENOMEM) => plan.ring_bytes /= 2,
                Err(errno) => fail!("cannot set up the sample buffers: {}", errno.desc()),
            }
        }
        fail!(
            "the limit on locked memory leaves no room for the sample buffers. Raise `ulimit -l` or \
             kernel.perf_event_mlock_kb, or stop this user's other profilers"
        )
    }

    fn map_rings(&mut self, bytes: usize) -> Result<(), Errno> {
        for cpu in &mut self.cpus {
            let Some((owner, others)) = cpu.opened.split_first() else { continue };
            cpu.ring = Some(
                Ring::new(&owner.counter, bytes).map_err(|error| Errno::try_from(error).unwrap_or(Errno::EINVAL))?,
            );
            others.iter().try_for_each(|other| other.counter.share_ring_of(&owner.counter))?;
        }
        Ok(())
    }

    fn leaders(&self) -> impl Iterator<Item = &Counter> {
        let opened = self.cpus.iter().flat_map(|cpu| &cpu.opened);
        opened.filter(|open| self.events[open.event].attr.disabled() == 1).map(|open| &open.counter)
    }

    pub fn enable(&self) -> Result<()> {
        self.leaders()
            .try_for_each(Counter::enable)
            .map_err(|errno| failure!("cannot start sampling: {}", errno.desc()))
    }

    pub fn disable(&self) {
        // An event that cannot be stopped is closed a moment later.
        self.leaders().for_each(|leader| _ = leader.disable());
    }

    /// Sleeps until a ring is filling up, or for a moment, or for `longest`.
    pub fn wait(&mut self, running: &mut Running, longest: Option<Duration>, job: &Job) -> Result<()> {
        let polled = self
            .cpus
            .iter()
            .enumerate()
            .filter_map(|(at, cpu)| Some((at, cpu.opened.get(cpu.polled)?.counter.as_fd())));
        let (cpus, descriptors): (Vec<_>, Vec<_>) = polled.unzip();
        for position in running.wait(job, &descriptors, longest.map(|longest| running.elapsed() + longest))? {
            self.cpus[cpus[position]].polled += 1;
        }
        Ok(())
    }

    /// The records of every CPU since the last call.
    pub fn drain(&mut self) -> Vec<u8> {
        let mut records = Vec::new();
        for cpu in &mut self.cpus {
            let (Some(ring), before) = (&mut cpu.ring, records.len()) else { continue };
            ring.drain_into(&mut records);
            if records.len() > before {
                cpu.was_full = records.len() - before + LARGEST_RECORD_BYTES.min(ring.capacity() / 2) > ring.capacity();
            }
        }
        records
    }

    /// The CPUs whose last records may have been lost.
    pub fn full_cpus(&self) -> impl Iterator<Item = usize> {
        self.cpus.iter().filter(|cpu| cpu.was_full).map(|cpu| cpu.number)
    }

    /// The events, as the records refer to them.
    pub fn described(&self) -> Events {
        let mut events = Events::default();
        for event in &self.events {
            let attr = perfql_perfdata::Attr::parse(attr_bytes(&event.attr));
            events.add(attr, Some(event.name.clone()), event.ids.iter().copied());
        }
        events.describe_tracepoints(|id| {
            let is_it = |event: &&Sampled| event.attr.config == id && event.trace_folder.is_some();
            trace_fields(self.events.iter().find(is_it).and_then(|event| event.trace_folder.as_deref()))
        });
        events
    }

    pub fn synthesizer(&self) -> Synthesizer {
        Synthesizer::new(&perfql_perfdata::Attr::parse(attr_bytes(&self.events[0].attr)))
    }

    /// For each event that lost samples, one of its ids and how many. A ring's own note of that comes only with its next record.
    pub fn lost(&self) -> Vec<(u64, u64)> {
        let mut lost = vec![0; self.events.len()];
        for Open { event, counter, .. } in self.cpus.iter().flat_map(|cpu| &cpu.opened) {
            if self.events[*event].attr.read_format == u64::from(bindings::PERF_FORMAT_ID | bindings::PERF_FORMAT_LOST)
            {
                lost[*event] += counter.read().ok().and_then(|words| words.last().copied()).unwrap_or(0);
            }
        }
        self.events.iter().zip(lost).filter(|(_, lost)| *lost > 0).map(|(event, lost)| (event.ids[0], lost)).collect()
    }
}

/// Those of the tracepoint with this folder in tracefs.
pub fn trace_fields(folder: Option<&Path>) -> Vec<TraceField> {
    fields_in_format(&folder.and_then(|folder| std::fs::read(folder.join("format")).ok()).unwrap_or_default())
}

impl Plan<'_> {
    fn open_events(&self, cpus: &[usize]) -> Result<Recorder> {
        let cpus = cpus
            .iter()
            .map(|&number| Cpu { number, opened: Vec::new(), ring: None, polled: 0, was_full: false })
            .collect();
        let mut recorder = Recorder { events: Vec::new(), cpus, lacks_wait_stacks: false };
        let missing = self
            .set
            .shown
            .iter()
            .filter_map(|event| Some(format!("cannot sample {}: {}", event.name, event.missing.as_ref()?)));
        let mut refusals: Vec<String> = missing.collect();
        for members in self.set.groups() {
            self.open_group(&mut recorder, &members, &mut refusals)?;
        }
        if recorder.events.is_empty() {
            fail!("{}", refusals.first().map_or("the process has ended", String::as_str));
        }
        refusals.iter().for_each(|refusal| self.job.notice(refusal));
        if !recorder.events.iter().any(|event| event.attr.mmap() == 1) {
            let mut attr = dummy_attr();
            attr.sample_period = 1;
            attrs::identify(&mut attr);
            attrs::track(&mut attr, self.request.maps_data());
            self.prepare(&mut attr, true);
            let tracker = self.open_everywhere(&mut recorder, ("dummy", None), attr, None, None)?;
            tracker.map_err(|cause| failure!("cannot follow mappings: {cause}"))?;
        }
        Ok(recorder)
    }

    fn prepare(&self, attr: &mut Attr, is_leader: bool) {
        self.ready.prepare(attr, is_leader);
        attr.set_watermark(1);
        attr.wakeup_watermark = (self.ring_bytes / 4) as u32;
    }

    fn open_group(&self, recorder: &mut Recorder, members: &[Member], refusals: &mut Vec<String>) -> Result<()> {
        let mut leader = None;
        for &(position, encoding) in members {
            let event = &self.set.counted[position];
            let rate = attrs::allowed_rate(event, self.request, self.job);
            let mut attr = attrs::sampling_attr(event, encoding, rate, self.request);
            self.prepare(&mut attr, leader.is_none());
            if leader.is_some() && event.modifiers.sample_read {
                // The leader's samples read it.
                attr.set_freq(0);
                attr.set_precise_ip(0);
                attr.sample_period = 0;
            }
            if recorder.events.is_empty() && encoding.cpus.is_none() {
                attrs::track(&mut attr, self.request.maps_data());
            }
            let is_for_wall_clock = |own: usize| self.request.is_wall_clock && position == own;
            attr.set_context_switch(is_for_wall_clock(wall_clock::CLOCK).into());
            match self.open_everywhere(recorder, (&event.name, Some(event)), attr, encoding.cpus.as_deref(), leader)? {
                Ok(opened) => leader = leader.or(Some(opened)),
                Err(cause) if is_for_wall_clock(wall_clock::CLOCK) => fail!("cannot sample wall-clock: {cause}"),
                Err(_) if is_for_wall_clock(wall_clock::LEAVING) => recorder.lacks_wait_stacks = true,
                Err(cause) if event.encodings.len() > 1 => {
                    refusals.push(format!("cannot sample {} on {}: {cause}", event.name, encoding.pmu));
                }
                Err(cause) => refusals.push(format!("cannot sample {}: {cause}", event.name)),
            }
        }
        Ok(())
    }

    /// Opens an event for each thread on each CPU that has it. Gives its position, or why it was refused.
    fn open_everywhere(
        &self,
        recorder: &mut Recorder,
        (name, event): (&str, Option<&Event>),
        mut attr: Attr,
        only_on: Option<&[usize]>,
        leader: Option<usize>,
    ) -> Result<Result<usize, String>> {
        let (position, mut ids) = (recorder.events.len(), Vec::new());
        for cpu in recorder.cpus.iter_mut().filter(|cpu| only_on.is_none_or(|cpus| cpus.contains(&cpu.number))) {
            for &thread in &self.ready.threads {
                let leading = cpu.opened.iter().rfind(|open| Some(open.event) == leader && open.thread == thread);
                let open =
                    |attr: &Attr| Counter::open(attr, thread, Some(cpu.number), leading.map(|open| &open.counter));
                let result = if ids.is_empty() { self.negotiate(event, &mut attr, open) } else { open(&attr) };
                match result.and_then(|counter| Ok((counter.id()?, counter))) {
                    Ok((id, counter)) => {
                        ids.push(id);
                        cpu.opened.push(Open { event: position, thread, counter });
                    }
                    // The thread has ended since it was listed.
                    Err(Errno::ESRCH) => {}
                    Err(errno) => {
                        let cause = match errno == Errno::EINVAL && attrs::is_too_new(&attr) {
                            true => "before Linux 6.12, :S goes only with all_cpus".into(),
                            false => self.ready.subject.explain(errno, &attr)?,
                        };
                        return if ids.is_empty() {
                            Ok(Err(cause))
                        } else {
                            fail!("cannot sample {name} on CPU {}: {cause}", cpu.number)
                        };
                    }
                }
            }
        }
        if ids.is_empty() {
            return Ok(Err("the process has ended".into()));
        }
        recorder.events.push(Sampled {
            name: name.trim_end_matches(":S").to_owned(),
            attr,
            ids,
            trace_folder: event.and_then(|event| event.trace_folder.clone()),
        });
        Ok(Ok(position))
    }

    /// Leaves in `attr` what the kernel accepted, or what it was last asked.
    fn negotiate(
        &self,
        event: Option<&Event>,
        attr: &mut Attr,
        open: impl Fn(&Attr) -> Result<Counter, Errno>,
    ) -> Result<Counter, Errno> {
        let mut asked = *attr;
        let may_be_less_precise = asked.precise_ip() > 0 && event.is_some_and(|event| event.modifiers.most_precise);
        let mut open_as_given = |asked: &Attr| {
            *attr = *asked;
            // Newer kernels refuse an ordinary user the kernel's frames even where no sample would have any.
            attr.set_exclude_callchain_kernel(asked.exclude_kernel());
            open(attr)
        };
        // Precision is given up last, once no choice of filters allows it: AMD has it only with guests included.
        loop {
            let (result, is_narrowed) = match event {
                Some(event) => {
                    let (result, accepted) = event.open_with(asked, &mut open_as_given);
                    (result, accepted.narrowed_to_user)
                }
                None => (open_as_given(&asked), false),
            };
            let is_invalid = matches!(result, Err(Errno::EINVAL | Errno::EOPNOTSUPP));
            if is_invalid && attrs::ask_for_less(&mut asked, may_be_less_precise) {
                continue;
            }
            // For a wall-clock profile it costs only some stacks, and that has a notice of its own.
            if result.is_ok() && is_narrowed && asked.context_switch() == 0 {
                report_narrowing(self.job);
            }
            return result;
        }
    }
}
