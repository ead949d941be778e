//! Passes live samples through the decoder that also reads files.
//!
//! A sample in generated code waits until its name is known for good, so that it gets the one that a saved file gives.

use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::time::{Duration, Instant};

use perfql_base::{Job, Output, Result, failure};
use perfql_perfdata::{Record, Sample, SampleDecoder, kind};
use perfql_samples::Decoder;
use tempfile::SpooledTempFile;

use super::rounds::Rounds;

/// Beyond this, waiting samples go to a temporary file.
const WAITING_BYTES_IN_MEMORY: usize = 32 << 20;
/// Waiting samples are tried again after at least this long, and this many times as long as the last try took.
const RETRY_PERIOD: Duration = Duration::from_millis(100);
const RETRY_PAUSE_FACTOR: u32 = 20;
/// After this long with no row but waiting ones, the user is told why.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Rows {
    pub decoder: Decoder,
    samples: SampleDecoder,
    waiting: Waiting,
    next_retry: Instant,
    last_row: Instant,
}

impl Rows {
    pub fn new(decoder: Decoder) -> Self {
        let now = Instant::now();
        Self { decoder, samples: SampleDecoder::default(), waiting: Waiting::new(), next_retry: now, last_row: now }
    }

    /// `round` is one that `rounds` has given back.
    pub fn decode(&mut self, rounds: &Rounds, round: &[u8], output: &mut dyn Output, job: &Job) -> Result<()> {
        let Rounds { events, timeline, .. } = rounds;
        self.decoder.catch_up(timeline);
        if Instant::now() >= self.next_retry {
            self.retry(rounds, output, job)?;
        }
        let mut records: Vec<Record> = Record::all(round).filter(|record| record.kind == kind::SAMPLE).collect();
        records.sort_by_cached_key(|record| events.time_of(*record));
        for record in records {
            let mut kept = Ok(());
            self.samples.decode(events, record, None, |sample| {
                if !self.decoder.push(timeline, sample) && kept.is_ok() {
                    kept = self.waiting.push(record, sample);
                }
            });
            kept.map_err(cannot_wait)?;
            if self.decoder.is_full() {
                self.emit(output)?;
            }
        }
        self.decoder.quality.undecodable = self.samples.undecodable;
        if self.waiting.count > 0 && self.last_row.elapsed() > PATIENCE {
            job.notice("samples in generated code are held back until its runtime has named it, or sampling ends");
        }
        self.emit(output)
    }

    /// Gives the waiting samples whose names have come. Once sampling has ended, that is all of them.
    pub fn retry(&mut self, rounds: &Rounds, output: &mut dyn Output, job: &Job) -> Result<()> {
        if self.waiting.count == 0 {
            return Ok(());
        }
        let started = Instant::now();
        let Waiting { file, count } = std::mem::replace(&mut self.waiting, Waiting::new());
        let mut file = file.into_inner().map_err(|error| cannot_wait(error.into_error()))?;
        file.rewind().map_err(cannot_wait)?;
        let (mut file, mut bytes) = (BufReader::new(file), Vec::new());
        for _ in 0..count {
            let (event, period) = Waiting::read(&mut file, &mut bytes).map_err(cannot_wait)?;
            if let Some(record) = Record::first(&bytes)
                && let Some(sample) = Sample::restore(&rounds.events, record, event, period)
                && !self.decoder.push(&rounds.timeline, &sample)
            {
                self.waiting.push(record, &sample).map_err(cannot_wait)?;
            }
            if self.decoder.is_full() {
                job.check_cancelled()?;
                self.emit(output)?;
            }
        }
        self.next_retry = Instant::now() + RETRY_PERIOD.max(started.elapsed() * RETRY_PAUSE_FACTOR);
        self.emit(output)
    }

    fn emit(&mut self, output: &mut dyn Output) -> Result<()> {
        let Some(batch) = self.decoder.finish()? else { return Ok(()) };
        self.last_row = Instant::now();
        output.emit(batch)
    }
}

fn cannot_wait(error: io::Error) -> perfql_base::Error {
    failure!("cannot hold samples of generated code in a temporary file: {error}. TMPDIR can name another folder")
}

/// Each sample is three words, and then its record. They are its event, its period (0 for none), and the record's size.
struct Waiting {
    file: BufWriter<SpooledTempFile>,
    count: u64,
}

impl Waiting {
    fn new() -> Self {
        Self { file: BufWriter::new(tempfile::spooled_tempfile(WAITING_BYTES_IN_MEMORY)), count: 0 }
    }

    /// A record that reads a group of counters stands for a sample of each, so the event and period are kept too.
    fn push(&mut self, record: Record, sample: &Sample) -> io::Result<()> {
        let words = [sample.event as u64, sample.period.unwrap_or(0), record.size() as u64];
        let mut bytes = words.map(u64::to_ne_bytes).concat();
        record.append_to(&mut bytes);
        self.count += 1;
        self.file.write_all(&bytes)
    }

    /// Puts the next record in `bytes`, and gives its event and period.
    fn read(file: &mut impl Read, bytes: &mut Vec<u8>) -> io::Result<(usize, Option<u64>)> {
        let mut words = [[0; 8]; 3];
        file.read_exact(words.as_flattened_mut())?;
        let [event, period, size] = words.map(u64::from_ne_bytes);
        bytes.resize(size as usize, 0);
        file.read_exact(bytes)?;
        Ok((event as usize, (period > 0).then_some(period)))
    }
}
