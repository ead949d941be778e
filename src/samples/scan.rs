//! Reads recordings in parallel partitions, each of which decodes its share on the thread that asks for a batch.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use perfql_base::entry::{Batches, Entry};
use perfql_base::{Job, Result, lock};
use perfql_perfdata::ChunkReader;

use super::decoder::Decoder;
use super::input::{self, Opened};
use super::locations::Depth;
use super::names::Names;
use super::quality::{MixedEvents, Quality};
use super::schema::{FrameDetail, Selection};

/// A recording that is being read. Partitions take its chunks in turn, and the last to let go of it reports on it.
struct Reading {
    opened: Opened,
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
    prefetched: AtomicUsize,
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
            prefetched: AtomicUsize::new(0),
            unfinished_files: AtomicUsize::new(files.len()),
            files: files.iter().map(|file| (file.clone(), Mutex::default())).collect(),
        }
    }

    /// Together they give each sample once, in batches that come with the position of their file.
    pub fn partitions(self, count: usize) -> Vec<Batches<(usize, RecordBatch)>> {
        let scan = Arc::new(self);
        (0..count).map(|_| Box::new(Partition { scan: scan.clone(), current: None, next_to_join: 0 }) as _).collect()
    }

    /// Puts to use the time in which another partition makes its first pass over the only file, and then meets the
    /// binaries in its first chunk.
    fn prefetch(&self, path: &Path, is_waiting: impl Fn() -> bool) {
        let depth = self.selection.depth();
        if self.files.len() > 1 || depth < Depth::Symbol || !is_waiting() {
            return;
        }
        let binaries = input::sampled_binaries(path, self.names.access());
        while let Some((path, build_id)) =
            binaries.get(self.prefetched.fetch_add(1, Ordering::Relaxed)).filter(|_| is_waiting())
        {
            self.names.prefetch(
                path,
                build_id,
                depth == Depth::Line || self.selection.frames == FrameDetail::FunctionsAndSources,
            );
        }
    }

    fn join(&self, file: usize) -> Result<Option<Arc<Reading>>> {
        let (file, slot) = &self.files[file];
        self.prefetch(&file.path, || match slot.try_lock().as_deref() {
            Ok(Slot::Open(reading)) => reading.next_chunk.load(Ordering::Relaxed) <= 1,
            Ok(Slot::Unopened | Slot::Done) => false,
            Err(_) => true,
        });
        let mut slot = lock(slot);
        if let Slot::Unopened = *slot {
            *slot = Slot::Done;
            let opened = Opened::new(file, self.names.access(), &self.job)?;
            let quality = Mutex::new(Quality::new(&opened.recording.events));
            *slot = Slot::Open(Arc::new(Reading { opened, next_chunk: AtomicUsize::new(0), quality }));
        }
        Ok(if let Slot::Open(reading) = &*slot { Some(reading.clone()) } else { None })
    }

    fn leave(&self, Share { file, reading, decoder, .. }: Share) {
        *lock(&self.files[file].1) = Slot::Done;
        lock(&reading.quality).add(&decoder.quality);
        let Some(Reading { opened, quality, .. }) = Arc::into_inner(reading) else { return };
        let quality = lock(&quality);
        quality.report(&self.job, &opened.name);
        let Some(mixed_events) = &self.mixed_events else { return };
        mixed_events.add(quality.sampled_events(&opened.recording.events));
        if self.unfinished_files.fetch_sub(1, Ordering::Relaxed) == 1 {
            // Through the job of the names, which leaves no notice out.
            mixed_events.notice().inspect(|notice| self.names.job.notice(notice));
        }
    }
}

/// A partition's part in reading one recording.
struct Share {
    file: usize,
    reading: Arc<Reading>,
    decoder: Decoder,
    chunk: Option<ChunkReader>,
}

impl Share {
    fn next_batch(&mut self, job: &Job) -> Result<Option<RecordBatch>> {
        let Opened { name, recording, .. } = &self.reading.opened;
        while !self.decoder.is_full() {
            job.check_cancelled()?;
            let chunk = match &mut self.chunk {
                Some(chunk) => chunk,
                none => match self.reading.next_chunk.fetch_add(1, Ordering::Relaxed) {
                    index if index < recording.chunk_count() => none.insert(recording.read_chunk(index)),
                    _ => break,
                },
            };
            // A filter may drop every sample of a long chunk, and Ctrl-C must still be heard.
            let mut budget = 1_u32 << 16;
            let has_more = chunk.read(&recording.events, |sample| {
                self.decoder.push(&recording.timeline, sample);
                budget = budget.saturating_sub(1);
                if self.decoder.is_full() || budget == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
            if !has_more.map_err(|error| input::unreadable(name, error))? {
                self.decoder.quality.undecodable += chunk.undecodable();
                self.chunk = None;
            }
        }
        self.decoder.finish()
    }
}

struct Partition {
    scan: Arc<Scan>,
    current: Option<Share>,
    next_to_join: usize,
}

impl Partition {
    /// Takes a file that no one has begun. When there is none, helps with those that others are reading.
    fn next_share(&mut self) -> Result<Option<Share>> {
        let scan = &self.scan;
        while self.next_to_join < scan.files.len() {
            let mut file = scan.next_file.fetch_add(1, Ordering::Relaxed);
            if file >= scan.files.len() {
                file = self.next_to_join;
                self.next_to_join += 1;
            }
            if let Some(reading) = scan.join(file)? {
                let Opened { name, recording, origin } = &reading.opened;
                let decoder =
                    Decoder::new(&scan.selection, Some(name), &recording.events, scan.names.clone(), origin.clone());
                return Ok(Some(Share { file, reading, decoder, chunk: None }));
            }
        }
        Ok(None)
    }

    fn next_batch(&mut self) -> Result<Option<(usize, RecordBatch)>> {
        let Some(mut share) = self.current.take().map_or_else(|| self.next_share(), |share| Ok(Some(share)))? else {
            return Ok(None);
        };
        let (file, batch) = (share.file, share.next_batch(&self.scan.job)?);
        match batch {
            Some(_) => self.current = Some(share),
            None => self.scan.leave(share),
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
