//! The first pass over a recording, and the chunks into which it cuts the second.

use std::ops::{ControlFlow, Range, RangeInclusive};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::attr::{self, Attr, field};
use crate::brief::Brief;
use crate::cursor::{Cursor, Words};
use crate::error::{Error, Result};
use crate::events::Events;
use crate::features::{Features, Metadata, feature};
use crate::header::{Header, section};
use crate::image::KERNEL_NAME;
use crate::kept::KeptFile;
use crate::losses::Losses;
use crate::record::{Record, kind};
use crate::sample::{CounterKey, SUMMARY_TIME, Sample, SampleDecoder};
use crate::sideband::Change;
use crate::stream::{Ending, Place, Records, Source};
use crate::timeline::Timeline;
use crate::tracepoints::TraceField;

const CHUNK_BYTES: u64 = 2 << 20;
/// So many fit the L1 cache, and their lookups' cache misses can overlap.
const BRIEFS_IN_GROUP: usize = 128;
/// The first pass reads the time of only one sample in so many.
const SAMPLES_FOR_EACH_TIME: u64 = 16;
/// Records other than samples are kept in memory, and a real one never compresses to under two bytes.
/// So a file may have this many, and one more for every two of its bytes.
const FREE_KEPT_RECORDS: u64 = 1 << 16;

/// A run of whole records that can be decoded without those before it.
struct Chunk {
    source: Arc<dyn Source>,
    range: Range<u64>,
    first_position: u64,
    /// What the counters that its samples read stood at before it.
    totals: FxHashMap<CounterKey, u64>,
}

pub struct Recording {
    pub metadata: Metadata,
    pub events: Events,
    pub timeline: Timeline,
    pub losses: Losses,
    pub ending: Ending,
    pub sample_records: u64,
    /// The build ids that the recorder listed for each path. perf reads them from the files when it ends.
    pub listed_build_ids: FxHashMap<String, Vec<Vec<u8>>>,
    pub kept_files: Vec<KeptFile>,
    /// About when its first and last records were written. `None` where records have no times.
    pub times: Option<RangeInclusive<u64>>,
    chunks: Vec<Chunk>,
}

impl Recording {
    /// `data_files` are the headerless files that `perf record --threads` writes beside `main`.
    pub fn open(main: Arc<dyn Source>, data_files: Vec<Arc<dyn Source>>, cancelled: &dyn Fn() -> bool) -> Result<Self> {
        let Header { events, features, records, mut ending } = Header::read(&*main)?;
        let mut survey = Survey { events, features, allowance: FREE_KEPT_RECORDS, ..Survey::default() };
        let whole_files = data_files.into_iter().map(|file| (0..file.size(), file));
        for (range, source) in std::iter::once((records, main)).chain(whole_files) {
            ending = ending.max(survey.walk(source, range, cancelled)?);
        }
        let Survey { mut events, mut features, changes, losses, sample_records, chunks, times, .. } = survey;
        features.describe_events(&mut events);
        let timed = events.are_timed();
        let mut timeline = Timeline::default();
        timeline
            .extend(changes.into_iter().map(|(time, at, change)| (if timed { time } else { at }, change)).collect());
        timeline.add_build_ids(&features.build_ids);
        let Features { metadata, build_ids: listed_build_ids, kept_files, .. } = features;
        let times = if timed { times } else { None };
        Ok(Self {
            metadata,
            events,
            timeline,
            losses,
            ending,
            sample_records,
            listed_build_ids,
            kept_files,
            times,
            chunks,
        })
    }

    /// The binaries that perf found samples in, by path and build id, the kernel first. It reads only the header.
    pub fn sampled_binaries(main: &dyn Source) -> Vec<(String, Vec<u8>)> {
        let mut binaries = Vec::new();
        for (path, ids) in Header::read(main).map(|header| header.features.build_ids).unwrap_or_default() {
            binaries.extend(ids.into_iter().map(|id| (path.clone(), id)));
        }
        binaries.sort_by(|a, b| b.cmp(a));
        binaries.sort_by_key(|(path, _)| path != KERNEL_NAME);
        binaries
    }

    /// The fields of all its tracepoints. It reads only the header, or the start of a pipe.
    pub fn trace_fields(main: Arc<dyn Source>) -> Result<Vec<TraceField>> {
        let has_tracepoints = |events: &Events| events.list().iter().any(|event| event.attr.is_tracepoint());
        let Header { events, features, records, .. } = Header::read_with(&*main, has_tracepoints)?;
        let mut survey = Survey { events, features, allowance: FREE_KEPT_RECORDS, ..Survey::default() };
        if survey.events.list().is_empty() {
            let mut records = Records::new(main.clone(), records);
            // perf's own records, which describe the events, come before the kernel's.
            while let Some(record) = records.advance()?.map(|place| records.get(place))
                && record.kind >= kind::ATTR
            {
                survey.note(record)?;
            }
            survey.read_tracing_data(&*main, &records)?;
        }
        survey.features.describe_events(&mut survey.events);
        Ok(survey.events.list().iter().flat_map(|event| event.fields.clone()).collect())
    }

    pub fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    pub fn read_chunk(&self, index: usize) -> ChunkReader {
        let chunk = &self.chunks[index];
        ChunkReader {
            records: Records::new(chunk.source.clone(), chunk.range.clone()),
            position: (!self.events.are_timed()).then_some(chunk.first_position),
            decoder: SampleDecoder { totals: chunk.totals.clone(), undecodable: 0 },
        }
    }
}

pub struct ChunkReader {
    records: Records,
    position: Option<u64>,
    decoder: SampleDecoder,
}

impl ChunkReader {
    /// Visits samples until `visit` asks for a break, or the chunk ends. True if there may be more.
    #[inline]
    pub fn read(&mut self, events: &Events, mut visit: impl FnMut(&Sample) -> ControlFlow<()>) -> Result<bool> {
        let mut pause = false;
        while !pause && let Some(first) = self.next_sample()? {
            self.records.visit_samples(
                first,
                #[inline(always)]
                |record| {
                    self.position = self.position.map(|position| position + 1);
                    self.decoder.decode(
                        events,
                        record,
                        self.position,
                        #[inline(always)]
                        |sample| pause |= visit(sample).is_break(),
                    );
                    !pause
                },
            );
        }
        Ok(pause)
    }

    /// The next few samples of events that [`Events::have_brief_samples`]. `None` at the end of the chunk.
    pub fn read_briefs(&mut self, events: &Events) -> Result<Option<Vec<Brief<'_>>>> {
        let Some(first) = self.next_sample()? else { return Ok(None) };
        let (mut group, mut room) = (Vec::with_capacity(BRIEFS_IN_GROUP), BRIEFS_IN_GROUP);
        self.records.visit_samples(first, |record| {
            match Brief::parse(events, record) {
                Some(brief) => group.push(brief),
                None => self.decoder.undecodable += 1,
            }
            room -= 1;
            room > 0
        });
        Ok(Some(group))
    }

    fn next_sample(&mut self) -> Result<Option<Place>> {
        while let Some(place) = self.records.advance()? {
            if self.records.get(place.clone()).kind == kind::SAMPLE {
                return Ok(Some(place));
            }
            self.position = self.position.map(|position| position + 1);
        }
        Ok(None)
    }

    /// Appends whole records of every kind, until there are `size` bytes or the chunk ends. True if there may be more.
    pub fn copy_records(&mut self, bytes: &mut Vec<u8>, size: usize) -> Result<bool> {
        while bytes.len() < size {
            let Some(place) = self.records.advance()? else { return Ok(false) };
            self.records.get(place).append_to(bytes);
        }
        Ok(true)
    }

    /// How many sample records so far fitted none of the events.
    pub fn undecodable(&self) -> u64 {
        self.decoder.undecodable
    }
}

#[derive(Default)]
struct Survey {
    events: Events,
    features: Features,
    /// With the time and the position of each.
    changes: Vec<(u64, u64, Change)>,
    losses: Losses,
    sample_records: u64,
    chunks: Vec<Chunk>,
    position: u64,
    reads_counters: bool,
    totals: FxHashMap<CounterKey, u64>,
    allowance: u64,
    times: Option<RangeInclusive<u64>>,
}

impl Survey {
    fn walk(&mut self, source: Arc<dyn Source>, range: Range<u64>, cancelled: &dyn Fn() -> bool) -> Result<Ending> {
        self.allowance += source.size() / 2;
        self.reads_counters = self.events.list().iter().any(|event| event.attr.has(field::READ));
        let mut records = Records::new(source.clone(), range.clone());
        let chunk_from = |start, first_position| Chunk {
            source: source.clone(),
            range: start..range.end,
            first_position,
            totals: FxHashMap::default(),
        };
        let mut chunk = chunk_from(range.start, self.position);
        while let Some(place) = records.advance()? {
            let record = records.get(place.clone());
            if record.kind != kind::SAMPLE {
                self.position += 1;
                self.note(record)?;
            } else if self.reads_counters {
                self.count_sample(record);
                self.follow_counters(record, &mut chunk)?;
            } else {
                records.visit_samples(place, |record| {
                    self.count_sample(record);
                    true
                });
            }
            if let Some(offset) = records.resumable_offset().filter(|offset| offset - chunk.range.start >= CHUNK_BYTES)
            {
                chunk.range.end = offset;
                self.chunks.push(std::mem::replace(&mut chunk, chunk_from(offset, self.position)));
            }
            if cancelled() {
                return Err(Error::Cancelled);
            }
        }
        self.chunks.push(chunk);
        self.read_tracing_data(&*source, &records)?;
        Ok(records.ending)
    }

    #[inline(always)]
    fn count_sample(&mut self, record: Record) {
        if self.sample_records.is_multiple_of(SAMPLES_FOR_EACH_TIME) {
            self.note_time(record);
        }
        self.sample_records += 1;
        self.position += 1;
    }

    fn read_tracing_data(&mut self, source: &dyn Source, records: &Records) -> Result<()> {
        if let Some((offset, size)) = records.tracing_data {
            self.features.add(feature::TRACING_DATA, &section(source, offset, size)?.unwrap_or_default());
        }
        Ok(())
    }

    /// Gives the record's time, or 0.
    fn note_time(&mut self, record: Record) -> u64 {
        let time = if record.kind < kind::ATTR { self.events.time_of(record).unwrap_or(0) } else { 0 };
        if time > 0 && time < SUMMARY_TIME {
            let (first, last) = self.times.clone().map_or((time, time), RangeInclusive::into_inner);
            self.times = Some(first.min(time)..=last.max(time));
        }
        time
    }

    fn follow_counters(&mut self, record: Record, chunk: &mut Chunk) -> Result<()> {
        let Some((sample, Some(counters))) = Sample::parse(&self.events, record) else { return Ok(()) };
        for (key, total) in counters.readings(&sample) {
            let before = self.totals.insert(key, total);
            chunk.totals.entry(key).or_insert(before.unwrap_or(0));
        }
        if self.totals.len() as u64 > self.allowance { Err(Error::Expansion) } else { Ok(()) }
    }

    fn note(&mut self, record: Record) -> Result<()> {
        let mut cursor = Cursor(record.body);
        let kept = match record.kind {
            kind::ATTR => self.add_event(record),
            kind::FEATURE => cursor.u64().and_then(|feature| self.features.add(feature, cursor.0)),
            kind::BUILD_ID => self.features.add_build_id(record),
            kind::EVENT_UPDATE => self.features.add_event_update(record),
            kind::EVENT_TYPE => self.features.add_event_type(record),
            _ => {
                self.losses.add(&self.events, record);
                let time = self.note_time(record);
                Change::parse(record).map(|change| self.changes.push((time, self.position, change)))
            }
        };
        if kept.is_some() {
            // A long record weighs as much as several ordinary ones.
            let weight = 1 + record.size() as u64 / 256;
            self.allowance = self.allowance.checked_sub(weight).ok_or(Error::Expansion)?;
        }
        Ok(())
    }

    /// In a pipe, each event is a record: its attr, then its ids.
    fn add_event(&mut self, record: Record) -> Option<()> {
        let size = (Words::new(record.body).get(0)? >> 32) as usize;
        let (attr, ids) = record.body.split_at_checked(size.max(attr::MIN_SIZE))?;
        let attr = Attr::parse(attr);
        self.reads_counters |= attr.has(field::READ);
        self.events.add(attr, None, Words::new(ids).iter());
        Some(())
    }
}
