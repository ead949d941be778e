//! Puts live records in order of time, and passes the samples through the decoder that also reads files.
//!
//! A round is one pass over the rings. A record can reach us a round later than a newer one from another CPU, but no
//! later than that. So once a round has been read, all is known up to the newest time of the round before.

use std::time::{Duration, Instant};

use perfql_base::{Output, Result};
use perfql_perfdata::{Change, Events, Losses, Record, SampleDecoder, Timeline, kind};
use perfql_samples::Decoder;

/// How often a JIT compiler's map file is read again.
const JIT_PERIOD: Duration = Duration::from_millis(500);

pub struct Rounds {
    pub events: Events,
    pub timeline: Timeline,
    pub losses: Losses,
    pub decoder: Decoder,
    pub sample_records: u64,
    samples: SampleDecoder,
    /// The last round, whose samples are still to be decoded, and its newest time.
    held: (Vec<u8>, u64),
    changes: Vec<(u64, Change)>,
    jit_maps_read: Instant,
}

impl Rounds {
    pub fn new(events: Events, decoder: Decoder) -> Self {
        Self {
            events,
            timeline: Timeline::default(),
            losses: Losses::default(),
            decoder,
            sample_records: 0,
            samples: SampleDecoder::default(),
            held: (Vec::new(), 0),
            changes: Vec::new(),
            jit_maps_read: Instant::now(),
        }
    }

    /// Takes a round in, and gives back the one before it, for which the timeline is now complete.
    pub fn advance(&mut self, round: Vec<u8>) -> Vec<u8> {
        let (settled, mut newest) = (self.held.1, self.held.1);
        for record in Record::all(&round) {
            let time = self.events.time_of(record).unwrap_or(0);
            newest = newest.max(time);
            if record.kind == kind::SAMPLE {
                self.sample_records += 1;
            } else {
                self.losses.add(&self.events, record);
                self.changes.extend(Change::parse(record).map(|change| (time, change)));
            }
        }
        self.timeline.extend(self.changes.extract_if(.., |(time, _)| *time <= settled).collect());
        std::mem::replace(&mut self.held, (round, newest)).0
    }

    pub fn decode(&mut self, round: &[u8], output: &mut dyn Output) -> Result<()> {
        if self.jit_maps_read.elapsed() > JIT_PERIOD {
            self.decoder.forget_generated_code(&self.timeline);
            self.jit_maps_read = Instant::now();
        }
        self.decoder.catch_up(&self.timeline);
        let mut records: Vec<Record> = Record::all(round).filter(|record| record.kind == kind::SAMPLE).collect();
        records.sort_by_cached_key(|record| self.events.time_of(*record));
        for (position, record) in records.iter().enumerate() {
            self.samples.decode(&self.events, *record, None, |sample| self.decoder.push(&self.timeline, sample));
            if (self.decoder.is_full() || position + 1 == records.len())
                && let Some(batch) = self.decoder.finish()?
            {
                output.emit(batch)?;
            }
        }
        self.decoder.quality.undecodable = self.samples.undecodable;
        Ok(())
    }
}
