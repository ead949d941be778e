//! Other profilers' files, whose samples already have their names. Each format is one file that implements [`Format`].

mod folded;
mod lines;
mod perf_script;
mod pprof;
mod rows;
mod weights;

use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;
use perfql_base::{Error, Job, Result, failure};
use perfql_perfdata::Source;
pub(crate) use rows::Import;

use super::location_table::{LocationId, LocationTable};
use super::texts::TextId;

/// How much of a file's start is looked at to detect its format.
pub(crate) const HEAD_BYTES: u64 = 256 << 10;
/// The most frames of one sample, inlined calls included.
const MAX_FRAMES: usize = 1 << 20;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// From the most detailed to the least.
pub(crate) static FORMATS: [&dyn Format; 3] = [&perf_script::PerfScript, &pprof::Pprof, &folded::Folded];

/// How well the start of a file fits a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    No,
    /// It could be read, but so could some files that are no profiles.
    Possible,
    Certain,
}

pub(crate) trait Format: Sync {
    /// For messages, as in "it holds NAME".
    fn name(&self) -> &'static str;

    /// A file whose name ends so is meant to be of this format, whatever it holds.
    fn endings(&self) -> &'static [&'static str];

    /// `head` is the file's start, decompressed.
    fn fit(&self, head: &[u8]) -> Fit;

    /// Reads what must be known before the first sample. Errors leave out the file's name.
    fn open(&self, contents: &Contents, table: &mut LocationTable, job: &Job) -> Result<Box<dyn Reader>>;
}

pub(crate) trait Reader: Send {
    /// The next sample, whose stack it appends to `stack`, leaf first.
    fn next(&mut self, table: &mut LocationTable, stack: &mut Vec<LocationId>, job: &Job) -> Result<Option<Sample>>;

    /// What the user should know, once all is read.
    fn notices(&self) -> Vec<String>;

    fn is_truncated(&self) -> bool {
        false
    }
}

/// One sample, or the sum of several with the same stack.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sample {
    pub event: TextId,
    pub period: Option<i64>,
    /// How many samples it stands for, if that is known.
    pub merged: Option<i64>,
    pub time: Option<u64>,
    pub pid: Option<i32>,
    pub tid: Option<i32>,
    pub comm: TextId,
    pub cpu: Option<u32>,
    pub ip: Option<u64>,
}

/// The position in [`FORMATS`] of the format that fits a file's first [`HEAD_BYTES`] best, if it fits at least so well.
pub(crate) fn detect(head: &[u8], least: Fit) -> Option<usize> {
    let mut decompressed = Vec::new();
    let head = if head.starts_with(GZIP_MAGIC) {
        // The stream is cut where the head ends, and what came before the error is enough.
        _ = MultiGzDecoder::new(head).take(HEAD_BYTES).read_to_end(&mut decompressed);
        &decompressed
    } else {
        head
    };
    let fits: Vec<Fit> = FORMATS.iter().map(|format| format.fit(head)).collect();
    let best = fits.iter().copied().max()?;
    if best < least {
        return None;
    }
    fits.iter().position(|&fit| fit == best)
}

/// A file's bytes, which can be read any number of times.
pub(crate) struct Contents(pub Arc<dyn Source>);

impl Contents {
    /// In bytes, before decompression.
    fn size(&self) -> u64 {
        self.0.size()
    }

    /// From the start, decompressed if the file is gzipped.
    fn read(&self) -> Result<Box<dyn BufRead + Send>> {
        const BUFFER_BYTES: usize = 64 << 10;
        let mut file = BufReader::with_capacity(BUFFER_BYTES, Cursor { source: Arc::clone(&self.0), offset: 0 });
        if file.fill_buf().map_err(read_error)?.starts_with(GZIP_MAGIC) {
            Ok(Box::new(BufReader::with_capacity(BUFFER_BYTES, MultiGzDecoder::new(file))))
        } else {
            Ok(Box::new(file))
        }
    }
}

struct Cursor {
    source: Arc<dyn Source>,
    offset: u64,
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = (self.source.size() - self.offset).min(buffer.len() as u64) as usize;
        let explained = |error| io::Error::other(perfql_perfdata::Error::from(error));
        self.source.read_exact_at(&mut buffer[..length], self.offset).map_err(explained)?;
        self.offset += length as u64;
        Ok(length)
    }
}

/// [`Cursor`] gives only errors of the kind `Other`, so the rest come from decompression.
fn read_error(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::Other => failure!("{error}"),
        _ => failure!("its gzip stream is truncated or damaged ({error}); copy it again"),
    }
}

fn too_deep() -> Error {
    failure!("one of its stacks has more than {MAX_FRAMES} frames, so it is taken to be damaged")
}
