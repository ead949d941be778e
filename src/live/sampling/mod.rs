//! `sampling`: the job of `perf record`.
//!
//! One thread does nothing but empty the kernel's rings, so that neither naming addresses nor a slow query loses samples.

mod attrs;
mod decoding;
mod during;
mod existing;
mod keeper;
mod reading;
mod recorder;
mod repeated;
mod rounds;
mod rows;
mod save;
pub(crate) mod this_thread;
mod wall_clock;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use decoding::Decoding;
use during::During;
use keeper::Keeper;
use perfql_base::event_set::{EventSet, find_events};
use perfql_base::repetition::Player;
use perfql_base::{Error, Job, Measurement, Output, Result, fail, failure};
use perfql_calls::Tracked;
pub use perfql_linux::events::Rate;
use perfql_linux::events::{Catalog, Event, EventKind};
use perfql_linux::limits::MoreFiles;
use perfql_linux::threads::{all_processes, threads_of};
use perfql_linux::{Pid, clocks, sysfs, topology};
use perfql_perfdata::{Metadata, WALL_CLOCK, WallClock};
use perfql_samples::names::{Names, Origin};
use perfql_samples::{Decoder, Selection};
use recorder::Recorder;
use rounds::Round;
use save::Saver;
use wall_clock::Sleepers;

use crate::subject::{Outcome, Ready, Subject};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallGraph {
    FramePointers,
    /// With this much of the stack copied into each sample.
    Dwarf {
        bytes: u32,
    },
    /// A large copy of the stack, and for a stack that is deeper than that the frame pointers too.
    Auto,
}

impl CallGraph {
    pub const DEFAULT_STACK_BYTES: u32 = 8 << 10;
    const AUTO_STACK_BYTES: u32 = 32 << 10;

    /// The most of the stack that is copied for unwinding.
    fn stack_bytes(self) -> Option<u32> {
        match self {
            Self::FramePointers => None,
            Self::Dwarf { bytes } => Some(bytes),
            Self::Auto => Some(Self::AUTO_STACK_BYTES),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub subject: Subject,
    pub events: Option<Vec<String>>,
    pub rate: Option<Rate>,
    pub call_graph: Option<CallGraph>,
    pub save: Option<PathBuf>,
    pub runs: Option<u64>,
    /// The functions whose calls are tracked.
    pub during: Option<Vec<String>>,
    /// How long a sample in generated code waits for its name. By default it waits to the end.
    pub name_timeout: Option<Duration>,
    /// Whether the commands were given as a list, even of one.
    pub is_list: bool,
    /// [`Sampling::new`] sets it, from `events`.
    pub is_wall_clock: bool,
}

impl Request {
    /// Whether its rows say which program and run they are of.
    fn is_repeated(&self) -> bool {
        self.is_list || self.runs.is_some() || self.subject.names.is_some()
    }

    /// perf finds a binary's unwind tables through its data mappings.
    fn maps_data(&self) -> bool {
        self.save.is_some() && matches!(self.call_graph, Some(CallGraph::Dwarf { .. }))
    }
}

pub struct Sampling {
    request: Request,
    names: Vec<String>,
    events: EventSet,
    /// All the columns of its samples.
    everything: Selection,
    /// Whether each tracked call is a row too.
    wants_calls: bool,
}

/// Takes an event that is not the kernel's out of some lists of events, and says whether it was there.
fn take_event(event: &str, lists: &mut Vec<String>) -> bool {
    let is_it = |name: &&str| name.trim().replace('_', "-").eq_ignore_ascii_case(event);
    let was_there = lists.iter().any(|list| list.split(',').any(|name| is_it(&name)));
    if was_there {
        lists
            .iter_mut()
            .for_each(|list| *list = list.split(',').filter(|name| !is_it(name)).collect::<Vec<_>>().join(","));
        lists.retain(|list| !list.trim().is_empty());
    }
    was_there
}

impl Sampling {
    pub fn new(mut request: Request) -> Result<Self> {
        request.subject.check()?;
        // A saved recording has no chains beside its copies, and Go's stacks need them.
        if request.call_graph == Some(CallGraph::Auto) && request.save.is_some() && request.subject.is_go() {
            request.call_graph = Some(CallGraph::FramePointers);
        }
        let (catalog, mut lists) = (Catalog::system(), request.events.clone().unwrap_or_else(|| vec!["cycles".into()]));
        request.is_wall_clock = take_event(WALL_CLOCK, &mut lists);
        let wants_calls = take_event(during::CALLS, &mut lists);
        during::check(&request, wants_calls)?;
        if wants_calls && lists.is_empty() && !request.is_wall_clock {
            fail!("name an event to sample beside {}; for calls alone, use profile", during::CALLS);
        }
        let is_derived = |kind| matches!(kind, EventKind::Tool | EventKind::Topdown);
        if let Some(event) = find_events(&catalog, &lists)?.iter().find(|event| is_derived(event.kind)) {
            fail!("{} can be counted but not sampled; use counting, or sample cycles or cpu-clock", event.name);
        }
        let events = if request.is_wall_clock {
            // Without its stack, every wait is at one place in the scheduler.
            request.call_graph.get_or_insert(CallGraph::FramePointers);
            wall_clock::events(&catalog, &lists, request.rate)?
        } else {
            EventSet::resolve(&catalog, &lists)?
        };
        // Otherwise a query would fail for want of their fields, and not say why.
        if events.shown.iter().all(|event| event.kind == EventKind::Tracepoint && event.missing.is_some())
            && let Some(Event { name, missing: Some(cause), .. }) = events.shown.first()
        {
            fail!("cannot sample {name}: {cause}");
        }
        let trace_fields = events.shown.iter().flat_map(|event| recorder::trace_fields(event.trace_folder.as_deref()));
        let everything = Selection::everything_of(request.is_wall_clock, perfql_samples::united_fields(trace_fields));
        let sampling = Self { names: request.subject.names()?, events, everything, wants_calls, request };
        sampling.check_repetition()?;
        Ok(sampling)
    }

    fn open(&self, ready: &Ready, job: &Job) -> Result<Recorder> {
        match Recorder::open(&self.request, &self.events, ready, job) {
            Err(Error::Failed(cause)) if self.request.events.is_none() => {
                let recorder =
                    Recorder::open(&self.request, &EventSet::resolve(&Catalog::system(), &["cpu-clock"])?, ready, job)?;
                job.notice(format!("sampling cpu-clock, whose periods are nanoseconds, because it {cause}"));
                Ok(recorder)
            }
            opened => opened,
        }
    }

    fn origin(&self, name: &str) -> Origin {
        let metadata = Metadata {
            host: sysfs::host_name(),
            kernel_release: sysfs::kernel_release(),
            perf_version: Some(concat!("perfql ", env!("CARGO_PKG_VERSION")).into()),
            architecture: Some(std::env::consts::ARCH.into()),
            cpu_count: topology::online_cpus().last().map(|&highest| highest as u32 + 1),
            online_cpu_count: Some(topology::online_cpus().len() as u32),
            cpu_model: topology::Model::get().name.clone(),
            command_line: vec!["perfql".into(), "sampling".into(), name.into()],
            is_folder_header: false,
        };
        Origin::live(metadata)
    }

    /// Enables the events, and describes what is there already. In that order, a mapping is either listed or reported
    /// by the kernel.
    fn begin(&self, recorder: &Recorder, ready: &Ready, sleepers: Option<&mut Sleepers>) -> Result<Vec<u8>> {
        let (start, mut records) = (clocks::monotonic_now(), recorder.synthesizer());
        if !ready.starts_at_exec() {
            recorder.enable()?;
        }
        let processes = if self.request.subject.all_cpus { all_processes() } else { ready.processes.clone() };
        // A command that is tracked waits for perfql, and its life has yet to begin.
        let is_held = self.request.during.is_some() && self.request.subject.pids.is_empty();
        if let Some(sleepers) = sleepers
            && !is_held
        {
            let listed: HashSet<Option<Pid>> = ready.threads.iter().copied().collect();
            let tasks = processes.iter().flat_map(|&pid| threads_of(pid).into_iter().map(move |tid| (pid, tid)));
            let observed = tasks.filter(|(_, tid)| listed.contains(&None) || listed.contains(&Some(*tid)));
            sleepers.describe_start(&mut records, observed.map(|(pid, tid)| (pid, tid.as_raw())), start);
        }
        if recorder.events.iter().any(|event| event.attr.exclude_kernel() == 0) {
            existing::kernel(&mut records);
        }
        processes.into_iter().for_each(|pid| existing::process(&mut records, pid, self.request.maps_data()));
        Ok(records.records)
    }
}

/// What one run of one subject is given.
struct Run<'a> {
    name: &'a str,
    selection: &'a Selection,
    names: &'a Arc<Names>,
    job: &'a Job,
    tracked: Option<&'a Tracked<'a>>,
}

impl Sampling {
    /// Records until the subject ends. What has not gone to `output` by then comes with [`Decoding::finish`].
    fn sample<'a>(
        &self,
        &Run { name, selection, names, job, tracked }: &Run<'a>,
        ready: Ready,
        player: Option<&Player>,
        output: &mut dyn Output,
    ) -> Result<(Decoding<'a>, Option<Outcome>)> {
        let save = &self.request.save;
        // After the fork, so that the program keeps the limit that the user set.
        let _more_files = MoreFiles::allow();
        let mut recorder = self.open(&ready, job)?;
        let mut sleepers = self.request.is_wall_clock.then(|| Sleepers::new(&mut recorder, &self.request, job));
        let mut saver = save.as_ref().map(|path| Saver::new(path, &recorder.events, &job.cancel)).transpose()?;
        let events = recorder.described();
        let origin = Arc::new(self.origin(name));
        let path = save.as_ref().map(|path| path.to_string_lossy());
        let decoder = Decoder::new(selection, path.as_deref(), &events, names.clone(), origin.clone());
        let mut keeper =
            (save.is_some() || selection.reads_binaries()).then(|| Keeper::new(events.clone(), names, &origin));
        let wall_clock = sleepers.as_ref().map(|_| WallClock::new(&events, &Metadata::default())).transpose();
        let wall_clock = wall_clock.map_err(|cause| failure!("cannot sample wall-clock: {cause}"))?;
        let during = tracked.map(|tracked| During::new(tracked, selection.schema()));
        let mut decoding = Decoding::new(events, decoder, wall_clock, during, &self.request);
        let existing = self.begin(&recorder, &ready, sleepers.as_mut())?;
        let mut running = ready.start(player)?;
        if !self.request.is_repeated() {
            running.offer_early_end(job);
        }
        tracked.inspect(|tracked| (tracked.start)());
        let backlog = &AtomicUsize::new(existing.len());
        let ((sender, recorded_rounds), (forwarder, kept_rounds)) = (mpsc::channel(), mpsc::channel());
        let (mut emitted, mut saved) = (Ok(()), Ok(()));
        // A failure here must stop the recorder without passing for the user's own request to stop.
        let recording = Job { cancel: Default::default(), observer: job.observer.clone() };
        let recorded = std::thread::scope(|scope| {
            let recording = &recording;
            let thread = scope.spawn(move || {
                let send = |round: Vec<u8>| {
                    backlog.fetch_add(round.len(), Ordering::Relaxed);
                    _ = sender.send(round);
                    if job.cancel.is_requested() {
                        recording.cancel.request();
                    }
                };
                reading::record(recorder, sleepers, tracked.is_some(), &mut running, recording, backlog, send)?;
                tracked.inspect(|tracked| (tracked.stop)());
                running.finish(job, name)
            });
            let keeper = &mut keeper;
            scope.spawn(move || {
                for round in std::iter::once(existing).chain(recorded_rounds).map(Round::new) {
                    if let Some(keeper) = keeper {
                        keeper.take(Round::clone(&round));
                    }
                    _ = forwarder.send(round);
                }
                keeper.iter().for_each(Keeper::finish);
            });
            for round in kept_rounds {
                backlog.fetch_sub(round.len(), Ordering::Relaxed);
                saved = saved.clone().and_then(|()| saver.as_mut().map_or(Ok(()), |saver| saver.write(&round)));
                emitted = emitted
                    .clone()
                    .and_then(|()| job.check_cancelled())
                    .and_then(|()| decoding.take(round, output, job));
                if emitted.is_err() || saved.is_err() {
                    recording.cancel.request();
                }
            }
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        let outcome = recorded?;
        saved?;
        // What a LIMIT or Ctrl-C cut short is saved too.
        if let (Some(saver), Some(keeper)) = (saver, keeper) {
            saver.finish(&origin.metadata, &keeper.keep())?;
        }
        emitted.inspect_err(|_| decoding.report_losses(name, job))?;
        Ok((decoding, outcome))
    }
}

impl Measurement for Sampling {
    fn schema(&self) -> SchemaRef {
        let falls_back = self.request.events.is_none() && !self.events.shown.iter().all(Event::can_be_sampled);
        let (own, others) = match self.request.is_wall_clock {
            true => (Some(WALL_CLOCK), wall_clock::others_in(&self.events)),
            false => (None, &self.events.shown[..]),
        };
        let others =
            others.iter().map(|event| if falls_back { "cpu-clock" } else { event.name.trim_end_matches(":S") });
        let names = own.into_iter().chain(others).chain(self.wants_calls.then_some(during::CALLS));
        let schema = match self.everything.schema() {
            samples if self.request.is_repeated() => repeated::with_labels(&samples),
            samples if self.request.during.is_some() => during::with_column(&samples),
            samples => samples,
        };
        perfql_samples::declaring_events(&schema, names)
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        if self.request.is_repeated() {
            return self.run_repeatedly(job, output);
        }
        let (subject, mut selection) = (&self.request.subject, self.everything.clone());
        selection.columns.retain(|column| output.wants(column.name()));
        let names = &Arc::new(Names::new(job.clone()));
        let run = Run { name: &self.names[0], selection: &selection, names, job, tracked: None };
        if let Some(functions) = &self.request.during {
            return self.run_during(functions, &run, output);
        }
        let ready = Ready::new(subject, subject.programs()?[0].as_ref())?;
        let (decoding, _) = self.sample(&run, ready, None, output)?;
        decoding.finish(&run, output)
    }
}
