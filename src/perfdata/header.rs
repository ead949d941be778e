//! The start of a perf.data file, which says where its events, records and features are.

use std::ops::Range;

use crate::attr::{self, Attr};
use crate::cursor::Words;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::features::Features;
use crate::stream::{Ending, Source};

pub const MAGIC: &[u8; 8] = b"PERFILE2";
const BIG_ENDIAN_MAGIC: &[u8; 8] = b"2ELIFREP";
const OBSOLETE_MAGIC: &[u8; 8] = b"PERFFILE";
const PIPE_HEADER_SIZE: u64 = 16;
pub const FILE_HEADER_SIZE: u64 = 104;
/// An offset and a size.
pub const SECTION_SIZE: u64 = 16;
/// Far above any real table of events, ids or build ids.
const MAX_SECTION_BYTES: u64 = 64 << 20;

/// Whether a file that starts with these bytes is a recording, even one of a kind that is refused.
pub fn has_magic(start: &[u8]) -> bool {
    [MAGIC, BIG_ENDIAN_MAGIC, OBSOLETE_MAGIC].iter().any(|magic| start.starts_with(*magic))
}

#[derive(Default)]
pub struct Header {
    pub events: Events,
    pub features: Features,
    pub records: Range<u64>,
    pub ending: Ending,
}

impl Header {
    pub fn read(source: &dyn Source) -> Result<Self> {
        Self::read_with(source, |_| true)
    }

    /// The features are left out unless the events call for them.
    pub fn read_with(source: &dyn Source, wants_features: impl Fn(&Events) -> bool) -> Result<Self> {
        let start = section(source, 0, source.size().min(FILE_HEADER_SIZE))?.unwrap_or_default();
        match start.first_chunk() {
            Some(MAGIC) => {}
            Some(BIG_ENDIAN_MAGIC) => return Err(Error::BigEndian),
            Some(OBSOLETE_MAGIC) => return Err(Error::Obsolete),
            _ if start.is_empty() => return Err(Error::Empty),
            _ => return Err(Error::NotPerfData),
        }
        let word = |index| Words::new(&start).get(index).ok_or(Error::CutHeader);
        if word(1)? == PIPE_HEADER_SIZE {
            return Ok(Self { records: PIPE_HEADER_SIZE..source.size(), ..Self::default() });
        }
        let feature_bits = [word(9)?, word(10)?, word(11)?, word(12)?];
        let events = read_events(source, word(2)?, word(3)?, word(4)?)?;
        let (records_start, records_size) = (word(5)?, word(6)?);
        if records_start < FILE_HEADER_SIZE {
            return Err(Error::DamagedHeader("the records overlap it"));
        }
        let records_end = records_start.saturating_add(records_size);
        let mut header = Self { events, records: records_start.min(source.size())..source.size(), ..Self::default() };
        if records_size == 0 {
            // perf writes the size, and the features, only when it ends in good order.
            header.ending = Ending::Unfinished;
        } else if records_end > source.size() {
            header.ending = Ending::Cut;
        } else {
            header.records.end = records_end;
            if wants_features(&header.events) {
                header.read_features(source, feature_bits)?;
            }
        }
        Ok(header)
    }

    fn read_features(&mut self, source: &dyn Source, bits: [u64; 4]) -> Result<()> {
        let present = (0..256).filter(|&feature| bits[feature as usize / 64] >> (feature % 64) & 1 == 1);
        for (position, feature) in (0..).zip(present) {
            let entry = section(source, self.records.end + position * SECTION_SIZE, SECTION_SIZE)?;
            let place = entry.and_then(|entry| Words::new(&entry).get(0).zip(Words::new(&entry).get(1)));
            match place.filter(|&(offset, size)| offset.saturating_add(size) <= source.size()) {
                None => self.ending = Ending::CutFeatures,
                Some((offset, size)) if Features::is_used(feature) => {
                    self.features.add(feature, &section(source, offset, size)?.unwrap_or_default());
                }
                Some(_) => {}
            }
        }
        Ok(())
    }
}

fn read_events(source: &dyn Source, entry_size: u64, offset: u64, size: u64) -> Result<Events> {
    if !(attr::MIN_SIZE as u64 + SECTION_SIZE..=4096).contains(&entry_size) {
        return Err(Error::DamagedHeader("an event's description has an impossible size"));
    }
    let mut events = Events::default();
    let mut id_bytes = 0;
    for entry in section(source, offset, size)?.ok_or(Error::CutHeader)?.chunks_exact(entry_size as usize) {
        let (attr, place) = entry.split_at(entry.len() - SECTION_SIZE as usize);
        let word = |index| Words::new(place).get(index).unwrap_or(0);
        let ids = section(source, word(0), word(1))?.ok_or(Error::CutHeader)?;
        id_bytes += ids.len() as u64;
        if id_bytes > source.size().min(MAX_SECTION_BYTES) {
            return Err(Error::DamagedHeader("its lists of event ids overlap"));
        }
        events.add(Attr::parse(attr), None, Words::new(&ids).iter());
    }
    Ok(events)
}

/// `None` where the file does not hold those bytes.
pub fn section(source: &dyn Source, offset: u64, size: u64) -> Result<Option<Vec<u8>>> {
    if size > MAX_SECTION_BYTES || offset.saturating_add(size) > source.size() {
        return Ok(None);
    }
    let mut bytes = vec![0; size as usize];
    source.read_exact_at(&mut bytes, offset)?;
    Ok(Some(bytes))
}
