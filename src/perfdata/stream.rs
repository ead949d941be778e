//! Records one at a time, in constant memory, whether they are stored plainly or inside zstd records.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use zstd::stream::raw::{Decoder, Operation};

use crate::cursor::Cursor;
use crate::error::{Error, Result};
use crate::record::{HEADER_SIZE, Record, kind};

/// Holds the largest record several times over, and still fits the L2 cache.
const WINDOW_BYTES: usize = 256 << 10;
/// Reading more at once would push what names the samples out of that cache.
const READ_BYTES: usize = 96 << 10;
/// Decompression may give this much, and `MAX_EXPANSION` times its input on top.
/// Identical 64 KiB stack copies, the best that real recordings offer, shrink about 2,000 times.
const FREE_EXPANSION_BYTES: u64 = 64 << 20;
const MAX_EXPANSION: u64 = 4096;

/// Bytes that can be read at any offset, from any thread.
pub trait Source: Send + Sync {
    fn size(&self) -> u64;
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
}

impl Source for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        io::Read::read_exact(&mut self.get(offset as usize..).unwrap_or_default(), buffer)
    }
}

/// How a recording ends. Each whole record before that point is good.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    #[default]
    Whole,
    /// The records are all there, but not the descriptions after them.
    CutFeatures,
    Cut,
    /// A record near this offset makes no sense, so the next one cannot be found.
    Damaged(u64),
    /// perf was killed, or is still running.
    Unfinished,
}

struct Window {
    bytes: Box<[u8]>,
    unread: Range<usize>,
}

enum Next {
    Record(Range<usize>),
    NeedsMore,
    Nonsense,
}

impl Window {
    fn new() -> Self {
        Self { bytes: vec![0; WINDOW_BYTES].into(), unread: 0..0 }
    }

    #[inline]
    fn take(&mut self) -> Next {
        let unread = &self.bytes[self.unread.clone()];
        let Some(&[_, _, high_kind, highest_kind, _, _, s0, s1]) = unread.first_chunk() else { return Next::NeedsMore };
        let size = usize::from(u16::from_le_bytes([s0, s1]));
        if size < HEADER_SIZE || high_kind | highest_kind != 0 {
            return Next::Nonsense;
        }
        if size > unread.len() {
            return Next::NeedsMore;
        }
        self.unread.start += size;
        Next::Record(self.unread.start - size..self.unread.start)
    }

    /// Moves the unread bytes to the front, and gives the room after them.
    fn room(&mut self) -> &mut [u8] {
        self.bytes.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        &mut self.bytes[self.unread.end..]
    }
}

/// One zstd stream runs through all the compressed records of a file, and a record may straddle two of them.
struct Inflater {
    decoder: Decoder<'static>,
    /// The part of the file's window that is still to be decompressed.
    input: Range<usize>,
    output: Window,
    has_more: bool,
    allowance: u64,
}

pub struct Records {
    source: Arc<dyn Source>,
    /// The part of the file that is not yet in the window.
    remaining: Range<u64>,
    file: Window,
    inflater: Option<Inflater>,
    pub ending: Ending,
    /// The offset and size of the tracepoints' formats, once a pipe has had them.
    pub tracing_data: Option<(u64, u64)>,
}

/// Where [`Records::advance`] left a record.
#[derive(Clone)]
pub struct Place {
    inflated: bool,
    range: Range<usize>,
}

impl Records {
    pub fn new(source: Arc<dyn Source>, range: Range<u64>) -> Self {
        Self {
            source,
            remaining: range,
            file: Window::new(),
            inflater: None,
            ending: Ending::Whole,
            tracing_data: None,
        }
    }

    /// The file offset of the next record, unless compression makes it impossible to start reading there.
    #[inline]
    pub fn resumable_offset(&self) -> Option<u64> {
        self.inflater.is_none().then(|| self.offset())
    }

    #[inline]
    fn offset(&self) -> u64 {
        self.remaining.start - self.file.unread.len() as u64
    }

    #[inline]
    pub fn get(&self, place: Place) -> Record<'_> {
        let window = self.inflater.as_ref().filter(|_| place.inflated).map_or(&self.file, |inflater| &inflater.output);
        Record::first(&window.bytes[place.range]).expect("a place holds a whole record")
    }

    /// Visits the sample at `first` and those that follow it in memory, for as long as `visit` gives true.
    #[inline(always)]
    pub fn visit_samples<'a>(&'a mut self, first: Place, mut visit: impl FnMut(Record<'a>) -> bool) {
        let inflater = self.inflater.as_mut().filter(|_| first.inflated);
        let window = inflater.map_or(&mut self.file, |inflater| &mut inflater.output);
        let mut unread = &window.bytes[first.range.start..window.unread.end];
        while let Some(record) = Record::first(unread).filter(|record| record.kind == kind::SAMPLE) {
            unread = &unread[record.size()..];
            if !visit(record) {
                break;
            }
        }
        window.unread.start = window.unread.end - unread.len();
    }

    pub fn advance(&mut self) -> Result<Option<Place>> {
        while self.ending == Ending::Whole {
            if let Some(inflater) = &mut self.inflater {
                match inflater.output.take() {
                    Next::Record(range) => return Ok(Some(Place { inflated: true, range })),
                    Next::Nonsense => {
                        self.ending = Ending::Damaged(self.offset());
                        continue;
                    }
                    Next::NeedsMore if inflater.has_more => {
                        if !inflater.inflate(&self.file.bytes)? {
                            self.ending = Ending::Damaged(self.offset());
                        }
                        continue;
                    }
                    Next::NeedsMore => {}
                }
            }
            match self.file.take() {
                Next::Record(range) if self.unwrap_container(range.clone())? => {}
                Next::Record(range) => return Ok(Some(Place { inflated: false, range })),
                Next::Nonsense => self.ending = Ending::Damaged(self.offset()),
                Next::NeedsMore if !self.remaining.is_empty() => self.refill()?,
                Next::NeedsMore => {
                    let inflated_rest = self.inflater.as_ref().map_or(0, |inflater| inflater.output.unread.len());
                    if self.file.unread.len() + inflated_rest > 0 {
                        self.ending = Ending::Cut;
                    }
                    break;
                }
            }
        }
        Ok(None)
    }

    fn refill(&mut self) -> Result<()> {
        let room = self.file.room();
        let count = (self.remaining.end - self.remaining.start).min(room.len().min(READ_BYTES) as u64) as usize;
        self.source.read_exact_at(&mut room[..count], self.remaining.start)?;
        self.remaining.start += count as u64;
        self.file.unread.end += count;
        Ok(())
    }

    /// Deals with a record that only holds or announces other bytes. False for any other record.
    fn unwrap_container(&mut self, range: Range<usize>) -> Result<bool> {
        let Some(record) = Record::first(&self.file.bytes[range.clone()]) else { return Ok(false) };
        let mut body = Cursor(record.body);
        let body_start = range.start + HEADER_SIZE;
        match record.kind {
            kind::AUXTRACE => {
                let size = body.u64().unwrap_or(0);
                self.skip(size);
            }
            kind::TRACING_DATA => {
                let size = body.u32().unwrap_or(0).into();
                self.tracing_data = Some((self.offset(), size));
                self.skip(size);
            }
            kind::COMPRESSED => self.start_inflating(body_start..range.end)?,
            // This framing gives the exact size, and pads the rest.
            kind::COMPRESSED2 => match body.u64().and_then(|size| body.bytes(size)).map(<[u8]>::len) {
                Some(size) => self.start_inflating(body_start + 8..body_start + 8 + size)?,
                None => self.ending = Ending::Damaged(self.offset()),
            },
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn skip(&mut self, count: u64) {
        let buffered = count.min(self.file.unread.len() as u64);
        self.file.unread.start += buffered as usize;
        match self.remaining.start.checked_add(count - buffered).filter(|&start| start <= self.remaining.end) {
            Some(start) => self.remaining.start = start,
            None => self.ending = Ending::Cut,
        }
    }

    fn start_inflating(&mut self, input: Range<usize>) -> Result<()> {
        let inflater = match &mut self.inflater {
            Some(inflater) => inflater,
            empty => empty.insert(Inflater {
                decoder: Decoder::new()?,
                input: 0..0,
                output: Window::new(),
                has_more: false,
                allowance: FREE_EXPANSION_BYTES,
            }),
        };
        inflater.allowance = inflater.allowance.saturating_add(input.len() as u64 * MAX_EXPANSION);
        inflater.input = input;
        inflater.has_more = true;
        Ok(())
    }
}

impl Inflater {
    /// False if the input is not valid zstd.
    fn inflate(&mut self, file: &[u8]) -> Result<bool> {
        let room = self.output.room();
        let capacity = room.len();
        let Ok(status) = self.decoder.run_on_buffers(&file[self.input.clone()], room) else { return Ok(false) };
        self.allowance = self.allowance.checked_sub(status.bytes_written as u64).ok_or(Error::Expansion)?;
        self.input.start += status.bytes_read;
        self.output.unread.end += status.bytes_written;
        self.has_more = !self.input.is_empty() || status.bytes_written == capacity;
        Ok(status.bytes_read + status.bytes_written > 0 || self.input.is_empty())
    }
}
