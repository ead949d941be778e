//! Reads recordings in parallel partitions, each of which decodes its share on the thread that asks for a batch.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use perfql_base::entry::{Batches, Entry};
use perfql_base::{Job, Result, lock};
use perfql_perfdata::{ChunkReader, Recording};

use super::decoder::Decoder;
use super::imported::Import;
use super::input::{self, Input, Opened};
use super::lives::{self, Lives};
use super::locations::Depth;
use super::names::Names;
use super::quality::{MixedEvents, Quality, report_unknown_time};
use super::schema::Selection;

/// A filter may drop every sample of a long chunk, and Ctrl-C must still be heard.
const SAMPLES_BETWEEN_CHECKS: usize = 1 << 16;

/// A recording that is being read. Partitions take its chunks in turn, and the last to let go of it reports on it.
struct Reading {
    opened: Box<Opened>,
    next_chunk: AtomicUsize,
    quality: Mutex<Quality>,
}

#[derive(Default)]
enum Slot {
    #[default]
    Unopened,
    Open(Arc<Reading>),
    Done,
}

/// One execution of a query over recordings. Only a few of them are open at a time.
pub struct Scan {
    selection: Selection,
    names: Arc<Names>,
    job: Job,
    files: Vec<(Entry, Mutex<Slot>)>,
    next_file: AtomicUsize,
    prefetches_begun: AtomicUsize,
    prefetches_ended: AtomicUsize,
    unfinished_files: AtomicUsize,
    /// `None` where the query tells events apart, or only counts samples.
    mixed_events: Option<MixedEvents>,
}

impl Scan {
    /// Opens nothing yet.
    pub fn new(files: &[Entry], selection: Selection, names: Names, mixed: MixedEvents, job: Job) -> Self {
        Self {
            mixed_events: selection.mixes_events().then_some(mixed),
            selection,
            names: Arc::new(names),
            job,
            next_file: AtomicUsize::new(0),
            prefetches_begun: AtomicUsize::new(0),
            prefetches_ended: AtomicUsize::new(0),
            unfinished_files: AtomicUsize::new(files.len()),
            files: files.iter().map(|file| (file.clone(), Mutex::default())).collect(),
        }
    }

    /// Together they give each sample once, in batches that come with the position of their file.
    pub fn partitions(self, count: usize) -> Vec<Batches<(usize, RecordBatch)>> {
        let scan = Arc::new(self);
        (0..count).map(|_| Box::new(Partition { scan: scan.clone(), current: None, next_to_join: 0 }) as _).collect()
    }

    /// Reads the binaries of the only file ahead, for as long as the partition would otherwise wait. `is_waiting` is
    /// told how many it has read.
    fn prefetch(&self, path: &Path, is_waiting: impl Fn(usize) -> bool) {
        if self.files.len() > 1 || self.selection.depth() < Depth::Symbol || !is_waiting(0) {
            return;
        }
        let binaries = input::sampled_binaries(path, self.names.access());
        for _ in (0..).take_while(|&own| is_waiting(own) && !self.job.cancel.is_requested()) {
            let next = binaries.get(self.prefetches_begun.fetch_add(1, Ordering::Relaxed));
            next.inspect(|(path, build_id)| self.names.prefetch(path, build_id, &self.selection));
            self.prefetches_ended.fetch_add(1, Ordering::Relaxed);
            if next.is_none() {
                break;
            }
        }
    }

    /// Samples would soon have to wait for a binary that another partition is reading, so this reads others meanwhile.
    fn prefetch_beside_another(&self, path: &Path) {
        let ended = || self.prefetches_ended.load(Ordering::Relaxed);
        let ended_before = ended();
        if self.prefetches_begun.load(Ordering::Relaxed) > ended_before {
            self.prefetch(path, |own| ended() == ended_before + own);
        }
    }

    /// A part in reading a file, if there is any left.
    fn join(&self, position: usize) -> Result<Option<Share>> {
        let (file, slot) = &self.files[position];
        // Another partition makes the first pass over the file, and then meets the binaries in its first chunk.
        self.prefetch(&file.path, |_| match slot.try_lock().as_deref() {
            Ok(Slot::Open(reading)) => reading.next_chunk.load(Ordering::Relaxed) <= 1,
            Ok(Slot::Unopened | Slot::Done) => false,
            Err(_) => true,
        });
        let mut slot = lock(slot);
        if let Slot::Unopened = *slot {
            *slot = Slot::Done;
            let opened = match Input::open(file, self.names.access(), &self.job)? {
                Input::PerfData(opened) if self.selection.is_wall_clock => {
                    let decoder = self.decoder_of(&opened);
                    return Ok(Some(Share::Lives(Box::new(Lives::new(opened, decoder, &self.job)?))));
                }
                Input::PerfData(opened) => opened,
                Input::Imported(_) if self.selection.is_wall_clock => {
                    return Err(lives::refusal(&file.name, "only a perf.data file has switch records"));
                }
                Input::Imported(import) => return Ok(Some(Share::Whole(import))),
            };
            let quality = Mutex::new(Quality::new(&opened.recording.events));
            *slot = Slot::Open(Arc::new(Reading { opened, next_chunk: AtomicUsize::new(0), quality }));
        }
        let Slot::Open(reading) = &*slot else { return Ok(None) };
        let reading = Arc::clone(reading);
        drop(slot);
        self.prefetch_beside_another(&file.path);
        let decoder = self.decoder_of(&reading.opened);
        Ok(Some(Share::Chunks(Box::new(Chunks { reading, decoder, chunk: None }))))
    }

    fn decoder_of(&self, Opened { name, recording, origin }: &Opened) -> Decoder {
        Decoder::new(&self.selection, Some(name), &recording.events, self.names.clone(), origin.clone())
    }

    fn leave(&self, position: usize, share: Share) {
        *lock(&self.files[position].1) = Slot::Done;
        match share {
            Share::Whole(import) => {
                import.report(&self.selection, &self.job);
                self.finish_file(import.totals().map(|(event, _)| event));
            }
            Share::Lives(lives) => {
                lives.decoder.quality.report(&self.job, &lives.opened.name);
                report_unknown_time(&self.job, &lives.opened.name, &lives.wall_clock);
                self.finish_file(lives.decoder.quality.sampled_events());
            }
            Share::Chunks(chunks) => {
                lock(&chunks.reading.quality).add(&chunks.decoder.quality);
                if let Some(Reading { opened, quality, .. }) = Arc::into_inner(chunks.reading) {
                    let quality = lock(&quality);
                    quality.report(&self.job, &opened.name);
                    self.finish_file(quality.sampled_events());
                }
            }
        }
    }

    /// `events` are those that gave rows.
    fn finish_file<'a>(&self, events: impl Iterator<Item = &'a str>) {
        let Some(mixed_events) = &self.mixed_events else { return };
        mixed_events.add(events);
        if self.unfinished_files.fetch_sub(1, Ordering::Relaxed) == 1 {
            // Through the job of the names, which leaves no notice out.
            mixed_events.notice().inspect(|notice| self.names.job.notice(notice));
        }
    }
}

/// A partition's part in reading one file.
enum Share {
    /// Another profiler's file is read by the partition that opened it.
    Whole(Box<Import>),
    /// So is a recording that must be read in order of time.
    Lives(Box<Lives>),
    Chunks(Box<Chunks>),
}

/// Decodes the chunks of a recording that no other partition has taken.
struct Chunks {
    reading: Arc<Reading>,
    decoder: Decoder,
    chunk: Option<ChunkReader>,
}

impl Chunks {
    fn next_batch(&mut self, job: &Job) -> Result<Option<RecordBatch>> {
        let Opened { name, recording, .. } = &*self.reading.opened;
        while !self.decoder.is_full() {
            job.check_cancelled()?;
            let chunk = match &mut self.chunk {
                Some(chunk) => chunk,
                none => match self.reading.next_chunk.fetch_add(1, Ordering::Relaxed) {
                    index if index < recording.chunk_count() => none.insert(recording.read_chunk(index)),
                    _ => break,
                },
            };
            let read = if self.decoder.takes_briefs(&recording.events) { read_briefs } else { read_samples };
            let has_more = read(chunk, recording, &mut self.decoder);
            if !has_more.map_err(|error| input::unreadable(name, error))? {
                self.decoder.quality.undecodable += chunk.undecodable();
                self.chunk = None;
            }
        }
        self.decoder.finish()
    }
}

/// Gives the decoder samples until it is full, or for a while. True if the chunk may have more.
fn read_samples(
    chunk: &mut ChunkReader,
    recording: &Recording,
    decoder: &mut Decoder,
) -> perfql_perfdata::Result<bool> {
    let mut budget = SAMPLES_BETWEEN_CHECKS;
    chunk.read(
        &recording.events,
        #[inline(always)]
        |sample| {
            decoder.push(&recording.timeline, sample);
            budget = budget.saturating_sub(1);
            if decoder.is_full() || budget == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        },
    )
}

/// The same, for a decoder that takes briefs.
fn read_briefs(chunk: &mut ChunkReader, recording: &Recording, decoder: &mut Decoder) -> perfql_perfdata::Result<bool> {
    let mut count = 0;
    while count < SAMPLES_BETWEEN_CHECKS && !decoder.is_full() {
        let Some(group) = chunk.read_briefs(&recording.events)? else { return Ok(false) };
        decoder.push_briefs(recording, &group);
        count += group.len().max(1);
    }
    Ok(true)
}

struct Partition {
    scan: Arc<Scan>,
    /// With the position of its file.
    current: Option<(usize, Share)>,
    next_to_join: usize,
}

impl Partition {
    /// Takes a file that no one has begun. When there is none, helps with those that others are reading.
    fn next_share(&mut self) -> Result<Option<(usize, Share)>> {
        let scan = &self.scan;
        while self.next_to_join < scan.files.len() {
            let mut file = scan.next_file.fetch_add(1, Ordering::Relaxed);
            if file >= scan.files.len() {
                file = self.next_to_join;
                self.next_to_join += 1;
            }
            if let Some(share) = scan.join(file)? {
                return Ok(Some((file, share)));
            }
        }
        Ok(None)
    }

    fn next_batch(&mut self) -> Result<Option<(usize, RecordBatch)>> {
        if self.current.is_none() {
            self.current = self.next_share()?;
        }
        let Some((file, mut share)) = self.current.take() else { return Ok(None) };
        let batch = match &mut share {
            Share::Whole(import) => import.next_batch(&self.scan.selection, &self.scan.job)?,
            Share::Lives(lives) => lives.next_batch(&self.scan.job)?,
            Share::Chunks(chunks) => chunks.next_batch(&self.scan.job)?,
        };
        match batch {
            Some(_) => self.current = Some((file, share)),
            None => self.scan.leave(file, share),
        }
        // An empty batch ends each file, so that a reader can stop even if a filter drops every sample.
        Ok(Some((file, batch.unwrap_or_else(|| RecordBatch::new_empty(self.scan.selection.schema())))))
    }
}

impl Iterator for Partition {
    type Item = Result<(usize, RecordBatch)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_batch().transpose()
    }
}
