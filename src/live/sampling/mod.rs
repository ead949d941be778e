//! `sampling`: the job of `perf record`.
//!
//! One thread does nothing but empty the kernel's rings, so that neither naming addresses nor a slow query loses samples.

mod attrs;
mod decoding;
mod existing;
mod keeper;
mod recorder;
mod repeated;
mod rounds;
mod rows;
mod save;

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use arrow::datatypes::SchemaRef;
use decoding::Decoding;
use keeper::Keeper;
use perfql_base::event_set::{EventSet, find_events};
use perfql_base::repetition::Player;
use perfql_base::{Error, Job, Measurement, Output, Result, fail};
use perfql_linux::counter::attr_bytes;
use perfql_linux::events::{Catalog, Event, EventKind};
use perfql_linux::limits::MoreFiles;
use perfql_linux::{sysfs, topology};
use perfql_perfdata::{Attr, Events, Metadata, Synthesizer};
use perfql_samples::names::{Names, Origin};
use perfql_samples::{Decoder, Selection};
use recorder::Recorder;
use rounds::Round;
use save::Saver;

use crate::subject::{Outcome, Ready, Running, Subject, process_of};

/// Beyond this much that is read but not yet decoded, the rings are left to fill, and the kernel counts the loss.
const MAX_BACKLOG_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    /// Samples a second.
    Frequency(u64),
    /// Events for each sample.
    Period(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallGraph {
    FramePointers,
    /// With this much of the stack copied into each sample.
    Dwarf {
        bytes: u32,
    },
}

#[derive(Clone, Debug)]
pub struct Request {
    pub subject: Subject,
    pub events: Option<Vec<String>>,
    pub rate: Option<Rate>,
    pub call_graph: Option<CallGraph>,
    pub save: Option<PathBuf>,
    pub runs: Option<u64>,
    /// Whether the commands were given as a list, even of one.
    pub is_list: bool,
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
}

impl Sampling {
    pub fn new(request: Request) -> Result<Self> {
        request.subject.check()?;
        let (catalog, lists) = (Catalog::system(), request.events.clone().unwrap_or_else(|| vec!["cycles".into()]));
        let is_derived = |kind| matches!(kind, EventKind::Tool | EventKind::Topdown);
        if let Some(event) = find_events(&catalog, &lists)?.iter().find(|event| is_derived(event.kind)) {
            fail!("{} can be counted but not sampled; use counting, or sample cycles or cpu-clock", event.name);
        }
        let sampling = Self { names: request.subject.names()?, events: EventSet::resolve(&catalog, &lists)?, request };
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
            cpu_model: topology::Model::get().name.clone(),
            command_line: vec!["perfql".into(), "sampling".into(), name.into()],
            is_folder_header: false,
        };
        Origin::live(metadata)
    }

    /// After the events are enabled, so that a mapping is either listed here or reported by the kernel.
    fn describe_existing(&self, recorder: &Recorder) -> Vec<u8> {
        let mut records = synthesizer(recorder);
        if recorder.events.iter().any(|event| event.attr.exclude_kernel() == 0) {
            existing::kernel(&mut records);
        }
        match self.request.subject.pid.and_then(process_of) {
            Some(pid) => existing::process(&mut records, pid, self.request.maps_data()),
            None if self.request.subject.all_cpus => existing::all_processes(&mut records, self.request.maps_data()),
            None => {}
        }
        records.records
    }
}

/// What one run of one subject is given.
struct Run<'a> {
    name: &'a str,
    selection: &'a Selection,
    names: &'a Arc<Names>,
    job: &'a Job,
}

impl Sampling {
    /// Records until the subject ends. What has not gone to `output` by then comes with [`Decoding::finish`].
    fn sample(
        &self,
        &Run { name, selection, names, job }: &Run,
        ready: Ready,
        player: Option<&Player>,
        output: &mut dyn Output,
    ) -> Result<(Decoding, Option<Outcome>)> {
        let save = &self.request.save;
        // After the fork, so that the program keeps the limit that the user set.
        let _more_files = MoreFiles::allow();
        let recorder = self.open(&ready, job)?;
        let mut saver = save.as_ref().map(|path| Saver::new(path, &recorder.events, &job.cancel)).transpose()?;
        let mut events = Events::default();
        for event in &recorder.events {
            events.add(Attr::parse(attr_bytes(&event.attr)), Some(event.name.clone()), event.ids.iter().copied());
        }
        let origin = Arc::new(self.origin(name));
        let path = save.as_ref().map(|path| path.to_string_lossy());
        let decoder = Decoder::new(selection, path.as_deref(), &events, names.clone(), origin.clone());
        let mut keeper =
            (save.is_some() || selection.reads_binaries()).then(|| Keeper::new(events.clone(), names, &origin));
        let mut decoding = Decoding::new(events, decoder, self.request.is_repeated());
        if !ready.starts_at_exec() {
            recorder.enable()?;
        }
        let existing = self.describe_existing(&recorder);
        let mut running = ready.start(player)?;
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
                record(recorder, &mut running, recording, backlog, send)?;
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

fn synthesizer(recorder: &Recorder) -> Synthesizer {
    Synthesizer::new(&Attr::parse(attr_bytes(&recorder.events[0].attr)))
}

/// Empties the rings until the subject ends.
fn record(
    mut recorder: Recorder,
    running: &mut Running,
    job: &Job,
    backlog: &AtomicUsize,
    send: impl Fn(Vec<u8>),
) -> Result<()> {
    while !running.has_ended() {
        recorder.wait(running, job)?;
        if backlog.load(Ordering::Relaxed) < MAX_BACKLOG_BYTES {
            send(recorder.drain());
        }
    }
    recorder.disable();
    let mut losses = synthesizer(&recorder);
    recorder.lost().into_iter().for_each(|(id, count)| losses.lost(id, count));
    send([recorder.drain(), losses.records].concat());
    // An empty round shows that nothing older is to come.
    send(Vec::new());
    Ok(())
}

impl Measurement for Sampling {
    fn schema(&self) -> SchemaRef {
        let falls_back = self.request.events.is_none() && !self.events.shown.iter().all(Event::can_be_sampled);
        let names = self
            .events
            .shown
            .iter()
            .map(|event| if falls_back { "cpu-clock" } else { event.name.trim_end_matches(":S") });
        let samples = Selection::everything().schema();
        let schema = if self.request.is_repeated() { repeated::with_labels(&samples) } else { samples };
        perfql_samples::declaring_events(&schema, names)
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        if self.request.is_repeated() {
            return self.run_repeatedly(job, output);
        }
        let subject = &self.request.subject;
        let ready = Ready::new(subject, subject.programs()?[0].as_ref())?;
        let mut selection = Selection::everything();
        selection.columns.retain(|column| output.wants(column.name()));
        let run = Run { name: &self.names[0], selection: &selection, names: &Arc::new(Names::new(job.clone())), job };
        let (decoding, _) = self.sample(&run, ready, None, output)?;
        decoding.finish(&run, output)
    }
}
