//! Opens recordings and other profilers' files: regular files, pipes, `perf record --threads` folders and standard input.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::Fields;
use perfql_base::access::Access;
use perfql_base::entry::{Entry, STANDARD_INPUT};
use perfql_base::{Error, Job, Result, failure};
use perfql_linux::contents::Snapshot;
use perfql_perfdata::{Recording, Source};

use super::detection::{HEADER_FILE, Kind};
use super::imported::{Contents, FORMATS, Fit, HEAD_BYTES, Import};
use super::names::{FileTimes, Origin};
use super::quality;
use super::trace_fields::united_fields;

/// Read by offset, not mapped: a mapped file that shrinks raises SIGBUS, and its pages would count as our memory.
struct OpenFile(Snapshot, FileTimes);

impl Source for OpenFile {
    fn size(&self) -> u64 {
        self.0.size
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_exact_at(buffer, offset)
    }
}

impl OpenFile {
    fn new(file: File) -> io::Result<Arc<Self>> {
        let metadata = file.metadata()?;
        let times = FileTimes { created: metadata.created().ok(), modified: metadata.modified().ok() };
        Ok(Arc::new(Self(Snapshot::of(file)?, times)))
    }

    fn open(path: &Path, access: &Access) -> io::Result<Arc<Self>> {
        if path == Path::new(STANDARD_INPUT) {
            // It can be read only once, but every statement may ask for it.
            static COPY: OnceLock<io::Result<Arc<OpenFile>>> = OnceLock::new();
            if io::stdin().is_terminal() {
                return Err(io::Error::other("standard input is a terminal; pipe `perf record -o -` into perfql -c"));
            }
            let copy = COPY.get_or_init(|| Self::copy_of(io::stdin().lock()));
            return copy.as_ref().cloned().map_err(|error| io::Error::other(error.to_string()));
        }
        let file = access.open(path)?;
        if file.metadata()?.is_file() { Self::new(file) } else { Self::copy_of(file) }
    }

    /// A recording is read twice, so a pipe is first copied to a file that has no name.
    fn copy_of(mut pipe: impl Read) -> io::Result<Arc<Self>> {
        let (mut copy, mut start) = (tempfile::tempfile()?, Vec::new());
        let kind = Kind::detect(&mut pipe, Fit::Possible, &mut start)?;
        io::Write::write_all(&mut copy, &start)?;
        // Anything else is refused by its start, and may have no end.
        if kind.is_some() {
            io::copy(&mut pipe, &mut copy)?;
        }
        Self::new(copy)
    }

    fn kind(&self) -> io::Result<Option<Kind>> {
        let mut head = vec![0; self.size().min(HEAD_BYTES) as usize];
        self.read_exact_at(&mut head, 0)?;
        Kind::detect(&head[..], Fit::Possible, &mut Vec::new())
    }
}

/// Empty where that cannot be told without consuming the input.
pub(super) fn sampled_binaries(path: &Path, access: &Access) -> Vec<(String, Vec<u8>)> {
    let file =
        (path.is_file() && path != Path::new(STANDARD_INPUT)).then(|| OpenFile::open(path, access).ok()).flatten();
    file.map(|file| Recording::sampled_binaries(&*file)).unwrap_or_default()
}

/// The members of `fields` for some files. A named pipe can be read only once, so it is left for the query, as is
/// whatever cannot be read.
pub fn recorded_fields(files: &[Entry], access: &Access) -> Fields {
    let fields_of = |file: &Entry| {
        let path = if file.path.is_dir() { file.path.join(HEADER_FILE) } else { file.path.clone() };
        let can_be_read_twice = path.is_file() || path == Path::new(STANDARD_INPUT);
        Recording::trace_fields(can_be_read_twice.then(|| OpenFile::open(&path, access).ok())??).ok()
    };
    united_fields(files.iter().filter_map(fields_of).flatten())
}

/// A file that is ready for its samples to be read.
pub(super) enum Input {
    PerfData(Box<Opened>),
    Imported(Box<Import>),
}

impl Input {
    pub fn open(entry: &Entry, access: &Access, job: &Job) -> Result<Self> {
        let (name, path) = (&entry.name, &entry.path);
        let failed = |error: io::Error| unreadable(name, error.into());
        let first_pass = if path.is_dir() {
            read_folder(path, access, job)
        } else {
            let file = OpenFile::open(path, access).map_err(failed)?;
            if let Some(Kind::Imported(format)) = file.kind().map_err(failed)?.or_else(|| Kind::by_name(entry)) {
                return Ok(Self::Imported(Box::new(Import::open(name, FORMATS[format], &Contents(file), job)?)));
            }
            read_file(file, path, access, job)
        };
        let (recording, times) = first_pass.map_err(|error| unreadable(name, error))?;
        quality::report_ending(job, name, recording.ending);
        quality::report_losses(job, name, &recording.losses, &recording.events, recording.sample_records);
        quality::report_hidden_programs(job, name, &recording.timeline, &recording.losses);
        let origin = Arc::new(Origin::of(&recording, times));
        Ok(Self::PerfData(Box::new(Opened { name: name.clone(), recording, origin })))
    }
}

/// A recording, after the first pass over it.
pub(super) struct Opened {
    pub name: String,
    pub recording: Recording,
    pub origin: Arc<Origin>,
}

pub(super) fn unreadable(name: &str, error: perfql_perfdata::Error) -> Error {
    match error {
        perfql_perfdata::Error::Cancelled => Error::Cancelled,
        perfql_perfdata::Error::NotPerfData => {
            failure!(
                "cannot read {name}: it is not a perf.data file, nor pprof, folded stacks or the text of perf script"
            )
        }
        error => failure!("cannot read {name}: {error}"),
    }
}

type FirstPass = perfql_perfdata::Result<(Recording, FileTimes)>;

fn read_file(file: Arc<OpenFile>, path: &Path, access: &Access, job: &Job) -> FirstPass {
    let recording = Recording::open(file.clone(), Vec::new(), &|| job.cancel.is_requested())?;
    // Someone who names the header of a folder means the folder, and must not silently get no samples.
    if recording.metadata.is_folder_header
        && path.ends_with(HEADER_FILE)
        && let Some(folder) = path.parent()
    {
        return read_folder(&Path::new(".").join(folder), access, job);
    }
    Ok((recording, file.1))
}

fn read_folder(path: &Path, access: &Access, job: &Job) -> FirstPass {
    let is_cancelled = || job.cancel.is_requested();
    let mut numbered = Vec::new();
    for entry in fs::read_dir(path)? {
        let path = entry?.path();
        let number = path.file_name().and_then(|name| name.to_str()?.strip_prefix("data.")?.parse::<u32>().ok());
        numbered.extend(number.map(|number| (number, path)));
    }
    numbered.sort();
    let data_files = numbered.iter().map(|(_, path)| OpenFile::open(path, access).map(|file| file as Arc<dyn Source>));
    let header = OpenFile::open(&path.join(HEADER_FILE), access)?;
    Ok((Recording::open(header.clone(), data_files.collect::<io::Result<_>>()?, &is_cancelled)?, header.1))
}
