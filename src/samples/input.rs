//! Opens recordings: files, `perf record --threads` folders and standard input.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use perfql_base::access::Access;
use perfql_base::entry::{Entry, STANDARD_INPUT};
use perfql_base::{Error, Job, Result, failure};
use perfql_linux::contents::Snapshot;
use perfql_perfdata::{Recording, Source};

use super::names::{FileTimes, Origin};
use super::quality;

/// In a folder, the file with the header. The samples are beside it, in `data.0` and so on.
const HEADER_FILE: &str = "data";

/// Whether `perf record --threads` or `--kcore` wrote it.
pub fn is_folder_recording(path: &Path) -> bool {
    path.join(HEADER_FILE).is_file() && ["data.0", "kcore_dir"].iter().any(|name| path.join(name).exists())
}

/// Whether `FROM 'path'` means `samples('path')`.
pub fn is_recording(file: &Entry, access: &Access) -> bool {
    file.name == STANDARD_INPUT
        || is_folder_recording(&file.path)
        || file.first_bytes(access).is_ok_and(|start| perfql_perfdata::has_magic(&start))
}

/// Drops the other files that were met in folders. One that cannot be read, or is named `*.data`, stays, to fail.
pub fn retain_recordings(files: &mut Vec<Entry>, access: &Access, job: &Job) {
    let is_other = |file: &mut Entry| {
        let is_meant = file.was_named || file.has_extension("data") || file.path.is_dir();
        !is_meant && file.first_bytes(access).is_ok_and(|start| !perfql_perfdata::has_magic(&start))
    };
    let others: Vec<_> = files.extract_if(.., is_other).collect();
    match &others[..] {
        [] => {}
        [one] => job.notice(format!("{} is not a recording, and was passed over", one.name)),
        [first, more @ ..] => {
            job.notice(format!(
                "{} and {} more files are not recordings, and were passed over",
                first.name,
                more.len()
            ));
        }
    }
}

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
        pipe.by_ref().take(8).read_to_end(&mut start)?;
        io::Write::write_all(&mut copy, &start)?;
        if perfql_perfdata::has_magic(&start) {
            io::copy(&mut pipe, &mut copy)?;
        }
        Self::new(copy)
    }
}

/// Empty where that cannot be told without consuming the input.
pub(super) fn sampled_binaries(path: &Path, access: &Access) -> Vec<(String, Vec<u8>)> {
    let file =
        (path.is_file() && path != Path::new(STANDARD_INPUT)).then(|| OpenFile::open(path, access).ok()).flatten();
    file.map(|file| Recording::sampled_binaries(&*file)).unwrap_or_default()
}

pub(super) struct Opened {
    pub name: String,
    pub recording: Recording,
    pub origin: Arc<Origin>,
}

impl Opened {
    /// Makes the first pass over a recording, and says if it is cut or has lost samples.
    pub fn new(file: &Entry, access: &Access, job: &Job) -> Result<Self> {
        let name = file.name.clone();
        let (recording, times) = first_pass(&file.path, access, job).map_err(|error| unreadable(&name, error))?;
        quality::report_ending(job, &name, recording.ending);
        quality::report_losses(job, &name, &recording.losses, recording.sample_records);
        let origin = Arc::new(Origin::of(&recording, times));
        Ok(Self { name, recording, origin })
    }
}

pub(super) fn unreadable(name: &str, error: perfql_perfdata::Error) -> Error {
    match error {
        perfql_perfdata::Error::Cancelled => Error::Cancelled,
        error => failure!("cannot read {name}: {error}"),
    }
}

fn first_pass(path: &Path, access: &Access, job: &Job) -> perfql_perfdata::Result<(Recording, FileTimes)> {
    let is_cancelled = || job.cancel.is_requested();
    if !path.is_dir() {
        let file = OpenFile::open(path, access)?;
        let recording = Recording::open(file.clone(), Vec::new(), &is_cancelled)?;
        // Someone who names the header of a folder means the folder, and must not silently get no samples.
        return match path.parent().filter(|_| recording.metadata.is_folder_header && path.ends_with(HEADER_FILE)) {
            Some(folder) => first_pass(&Path::new(".").join(folder), access, job),
            None => Ok((recording, file.1)),
        };
    }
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
