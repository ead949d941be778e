//! Reads recordings in parallel partitions, each of which decodes its share on the thread that asks for a batch.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrow::array::RecordBatch;
use perfql_perfdata::ChunkReader;

use super::decoder::Decoder;
use super::input::{self, Opened};
use super::locations::Depth;
use super::names::Names;
use super::quality::{self, Quality};
use super::schema::Selection;
use crate::{Job, Result, fail};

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
    files: Vec<(PathBuf, Mutex<Slot>)>,
    next_file: AtomicUsize,
    prefetched: AtomicUsize,
    unfinished_files: AtomicUsize,
    sampled_events: Mutex<BTreeSet<String>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Scan {
    /// Expands globs, and opens nothing yet.
    pub fn new(patterns: &[String], symfs: Option<PathBuf>, selection: Selection, job: Job) -> Result<Self> {
        if let Some(symfs) = symfs.as_ref().filter(|symfs| !symfs.is_dir()) {
            fail!("symfs {} is not a folder", symfs.display());
        }
        let files: Vec<_> = input::expand(patterns)?.into_iter().map(|path| (path, Mutex::default())).collect();
        Ok(Self {
            selection,
            names: Arc::new(Names::new(symfs, job.clone())),
            job,
            next_file: AtomicUsize::new(0),
            prefetched: AtomicUsize::new(0),
            unfinished_files: AtomicUsize::new(files.len()),
            files,
            sampled_events: Mutex::default(),
        })
    }

    pub fn useful_partitions(&self, threads: usize) -> usize {
        // A small recording is not worth a second thread, and then its rows keep their order.
        let is_small = |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.len() < 2 << 20);
        if matches!(&self.files[..], [(path, _)] if is_small(path)) { 1 } else { threads }
    }

    /// Together, the partitions give each sample once, however many there are.
    pub fn partition(self: &Arc<Self>) -> Partition {
        Partition { scan: self.clone(), current: None, next_to_join: 0 }
    }

    /// Puts to use the time in which another partition makes its first pass over the only file, and then meets the
    /// binaries in its first chunk.
    fn prefetch(&self, path: &Path, is_waiting: impl Fn() -> bool) {
        let depth = self.selection.depth();
        if self.files.len() > 1 || depth < Depth::Symbol || !is_waiting() {
            return;
        }
        let binaries = input::sampled_binaries(path);
        while let Some((path, build_id)) =
            binaries.get(self.prefetched.fetch_add(1, Ordering::Relaxed)).filter(|_| is_waiting())
        {
            self.names.prefetch(path, build_id, depth == Depth::Line);
        }
    }

    fn join(&self, file: usize) -> Result<Option<Arc<Reading>>> {
        let (path, slot) = &self.files[file];
        self.prefetch(path, || match slot.try_lock().as_deref() {
            Ok(Slot::Open(reading)) => reading.next_chunk.load(Ordering::Relaxed) <= 1,
            Ok(Slot::Unopened | Slot::Done) => false,
            Err(_) => true,
        });
        let mut slot = lock(slot);
        if let Slot::Unopened = *slot {
            *slot = Slot::Done;
            let opened = Opened::new(path, &self.job)?;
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
        let mut sampled_events = lock(&self.sampled_events);
        sampled_events.extend(quality.sampled_events(&opened.recording.events).map(str::to_owned));
        if self.unfinished_files.fetch_sub(1, Ordering::Relaxed) == 1 {
            quality::report_mixed_events(&self.job, &self.selection, &sampled_events);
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

pub struct Partition {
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

    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            let Some(mut share) = self.current.take().map_or_else(|| self.next_share(), |share| Ok(Some(share)))?
            else {
                return Ok(None);
            };
            if let Some(batch) = share.next_batch(&self.scan.job)? {
                self.current = Some(share);
                return Ok(Some(batch));
            }
            self.scan.leave(share);
        }
    }
}

impl Iterator for Partition {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_batch().transpose()
    }
}
