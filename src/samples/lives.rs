//! `wall_clock => true`: a recording's records in order of time, on one thread, as the lives of its threads.

use std::sync::Arc;

use arrow::array::RecordBatch;
use perfql_base::{Job, Result, failure};
use perfql_perfdata::{ChunkReader, Record, Recording, Sample, WallClock};

use super::decoder::Decoder;
use super::input::{self, Opened};

const PIECE_BYTES: usize = 1 << 20;

/// A recording's records, in the order of the file.
#[derive(Default)]
struct Pieces {
    next_chunk: usize,
    chunk: Option<ChunkReader>,
}

impl Pieces {
    fn next(&mut self, Opened { name, recording, .. }: &Opened) -> Result<Option<Vec<u8>>> {
        let Some(chunk) = self.current(recording) else { return Ok(None) };
        let mut bytes = Vec::new();
        if !chunk.copy_records(&mut bytes, PIECE_BYTES).map_err(|error| input::unreadable(name, error))? {
            self.chunk = None;
        }
        Ok(Some(bytes))
    }

    fn current(&mut self, recording: &Recording) -> Option<&mut ChunkReader> {
        if self.chunk.is_none() && self.next_chunk < recording.chunk_count() {
            self.chunk = Some(recording.read_chunk(self.next_chunk));
            self.next_chunk += 1;
        }
        self.chunk.as_mut()
    }
}

pub(super) struct Lives {
    pub opened: Box<Opened>,
    pub decoder: Decoder,
    pub wall_clock: WallClock,
    pieces: Pieces,
    /// For each piece that is still to be added, last first: the earliest time in it or after it.
    earliest: Vec<u64>,
    has_ended: bool,
}

impl Lives {
    /// It reads the file once, so that later only the records that overlap in time need be held.
    pub fn new(opened: Box<Opened>, decoder: Decoder, job: &Job) -> Result<Self> {
        let Recording { events, metadata, .. } = &opened.recording;
        let mut wall_clock = WallClock::new(events, metadata).map_err(|cause| refusal(&opened.name, cause))?;
        let (mut pieces, mut earliest) = (Pieces::default(), Vec::new());
        while let Some(piece) = pieces.next(&opened)? {
            job.check_cancelled()?;
            earliest.push(wall_clock.foresee(events, &piece).unwrap_or(u64::MAX));
        }
        if wall_clock.lacks_some_cpus() {
            return Err(refusal(
                &opened.name,
                "it is of only some CPUs, and a thread that ran on another would seem to wait",
            ));
        }
        earliest.reverse();
        for position in 1..earliest.len() {
            earliest[position] = earliest[position].min(earliest[position - 1]);
        }
        Ok(Self { opened, decoder, wall_clock, pieces: Pieces::default(), earliest, has_ended: false })
    }

    pub fn next_batch(&mut self, job: &Job) -> Result<Option<RecordBatch>> {
        let Recording { events, timeline, .. } = &self.opened.recording;
        while !self.decoder.is_full() && !self.has_ended {
            let until = self.earliest.last().map_or(u64::MAX, |earliest| earliest - 1);
            let push = &mut |sample: &Sample, _: Option<Record>| _ = self.decoder.push(timeline, sample);
            if self.wall_clock.step(events, until, push) {
                continue;
            }
            job.check_cancelled()?;
            match self.pieces.next(&self.opened)? {
                Some(piece) => self.wall_clock.add(events, &Arc::new(piece)),
                None => {
                    self.wall_clock.finish(events, push);
                    self.has_ended = true;
                }
            }
            self.earliest.pop();
        }
        self.decoder.quality.undecodable = self.wall_clock.undecodable();
        self.decoder.finish()
    }
}

pub(super) fn refusal(name: &str, cause: &str) -> perfql_base::Error {
    failure!("cannot read {name} with wall_clock: {cause}")
}
