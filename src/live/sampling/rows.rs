//! Passes live samples through the decoder that also reads files.
//!
//! A sample in generated code waits until its name is known for good, so that it gets the one that a saved file gives.

use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::time::{Duration, Instant};

use perfql_base::{Job, Output, Result, failure};
use perfql_linux::clocks::monotonic_now;
use perfql_perfdata::{Events, Record, Sample, SampleDecoder, ThreadState, WallClock, kind};
use perfql_samples::Decoder;
use tempfile::SpooledTempFile;

use super::during::During;
use super::rounds::Rounds;

/// Beyond this, waiting samples go to a temporary file.
const WAITING_BYTES_IN_MEMORY: usize = 32 << 20;
/// Waiting samples are tried again after at least this long, and this many times as long as the last try took.
const RETRY_PERIOD: Duration = Duration::from_millis(100);
const RETRY_PAUSE_FACTOR: u32 = 20;
/// After this long with no row but waiting ones, the user is told why.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Rows<'a> {
    pub decoder: Decoder,
    /// With it, the rows go there and not to the output.
    pub during: Option<During<'a>>,
    samples: SampleDecoder,
    waiting: Waiting,
    name_timeout: Option<Duration>,
    next_retry: Instant,
    last_row: Instant,
}

impl<'a> Rows<'a> {
    pub fn new(decoder: Decoder, during: Option<During<'a>>, name_timeout: Option<Duration>) -> Self {
        let now = Instant::now();
        Self {
            decoder,
            during,
            samples: SampleDecoder::default(),
            waiting: Waiting::new(),
            name_timeout,
            next_retry: now,
            last_row: now,
        }
    }

    /// For when `rounds` has advanced.
    pub fn catch_up(&mut self, rounds: &Rounds, output: &mut dyn Output, job: &Job) -> Result<()> {
        self.decoder.catch_up(&rounds.timeline);
        if Instant::now() >= self.next_retry {
            self.retry(rounds, output, job)?;
        }
        if self.waiting.count > 0 && self.last_row.elapsed() > PATIENCE {
            job.notice("samples in generated code are held back until its runtime has named it, or sampling ends");
        }
        Ok(())
    }

    /// `round` is one that `rounds` has given back.
    pub fn decode(&mut self, rounds: &Rounds, round: &[u8], output: &mut dyn Output) -> Result<()> {
        let mut records: Vec<Record> = Record::all(round).filter(|record| record.kind == kind::SAMPLE).collect();
        records.sort_by_cached_key(|record| rounds.events.time_of(*record));
        let mut samples = std::mem::take(&mut self.samples);
        for record in records {
            let mut kept = Ok(());
            samples.decode(&rounds.events, record, None, |sample| self.push(rounds, sample, Some(record), &mut kept));
            self.emit_if_full(kept, output)?;
        }
        self.decoder.quality.undecodable = samples.undecodable;
        self.samples = samples;
        self.emit(output)
    }

    /// Gives the threads' lives as far as they are settled, or with `is_last` to their ends.
    pub fn follow(
        &mut self,
        rounds: &Rounds,
        wall_clock: &mut WallClock,
        is_last: bool,
        output: &mut dyn Output,
    ) -> Result<()> {
        let (until, mut has_more) = (if is_last { u64::MAX } else { rounds.settled }, true);
        while has_more {
            let mut kept = Ok(());
            let push = &mut |sample: &Sample, record: Option<Record>| self.push(rounds, sample, record, &mut kept);
            has_more = wall_clock.step(&rounds.events, until, push);
            if is_last && !has_more {
                wall_clock.finish(&rounds.events, push);
            }
            self.emit_if_full(kept, output)?;
        }
        self.decoder.quality.undecodable = wall_clock.undecodable();
        self.emit(output)
    }

    /// `kept` gets the first failure to hold a sample back. One without a record has no code to wait for.
    fn push(&mut self, rounds: &Rounds, sample: &Sample, record: Option<Record>, kept: &mut io::Result<()>) {
        if self.during.as_mut().is_some_and(|during| during.leaves_out(sample)) {
            return;
        }
        let was_taken = self.decoder.push(&rounds.timeline, sample);
        self.during.iter_mut().for_each(|during| during.add(sample, was_taken));
        if !was_taken && let Some(record) = record.filter(|_| kept.is_ok()) {
            *kept = self.waiting.push(record, sample);
        }
    }

    fn emit_if_full(&mut self, kept: io::Result<()>, output: &mut dyn Output) -> Result<()> {
        kept.map_err(cannot_wait)?;
        if self.decoder.is_full() { self.emit(output) } else { Ok(()) }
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
            let (record, sample) = Waiting::read(&mut file, &mut bytes, &rounds.events).map_err(cannot_wait)?;
            let has_timed_out = |timeout: Duration| {
                sample.time.is_some_and(|time| Duration::from_nanos(monotonic_now().saturating_sub(time)) > timeout)
            };
            let was_taken = match self.name_timeout.is_some_and(has_timed_out) {
                true => self.decoder.push_without_waiting(&rounds.timeline, &sample),
                false => self.decoder.push(&rounds.timeline, &sample),
            };
            self.during.iter_mut().for_each(|during| during.add_again(was_taken));
            if !was_taken {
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
        let Some(during) = &mut self.during else { return output.emit(batch) };
        during.hold(batch);
        Ok(())
    }
}

fn cannot_wait(error: io::Error) -> perfql_base::Error {
    failure!("cannot hold samples of generated code in a temporary file: {error}. TMPDIR can name another folder")
}

/// Each sample is five words, and then its record. They are its event, period, time and state, with 0 for none, and the
/// record's size.
struct Waiting {
    file: BufWriter<SpooledTempFile>,
    count: u64,
}

impl Waiting {
    fn new() -> Self {
        Self { file: BufWriter::new(tempfile::spooled_tempfile(WAITING_BYTES_IN_MEMORY)), count: 0 }
    }

    /// A record may stand for a sample of each counter of a group, or for a stretch of a thread's life, so it does not say all.
    fn push(&mut self, record: Record, sample: &Sample) -> io::Result<()> {
        let state = sample.state.map_or(0, |state| state as u64 + 1);
        let words =
            [sample.event as u64, sample.period.unwrap_or(0), sample.time.unwrap_or(0), state, record.size() as u64];
        let mut bytes = words.map(u64::to_ne_bytes).concat();
        record.append_to(&mut bytes);
        self.count += 1;
        self.file.write_all(&bytes)
    }

    /// The next sample, whose record is put in `bytes`.
    fn read<'a>(
        file: &mut impl Read,
        bytes: &'a mut Vec<u8>,
        events: &'a Events,
    ) -> io::Result<(Record<'a>, Sample<'a>)> {
        let mut words = [[0; 8]; 5];
        file.read_exact(words.as_flattened_mut())?;
        let [event, period, time, state, size] = words.map(u64::from_ne_bytes);
        bytes.resize(size as usize, 0);
        file.read_exact(bytes)?;
        let read = Record::first(bytes).and_then(|record| {
            let mut sample = Sample::of_record(events, record)?;
            (sample.event, sample.period, sample.time) =
                (event as usize, (period > 0).then_some(period), (time > 0).then_some(time));
            sample.state = state.checked_sub(1).map(|state| ThreadState::ALL[state as usize]);
            Some((record, sample))
        });
        read.ok_or_else(|| io::ErrorKind::InvalidData.into())
    }
}
