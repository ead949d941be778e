//! `save => 'x.data'`: the live records as a perf.data file.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use perfql_base::{Cancel, Error, Result, failure};
use perfql_linux::counter::attr_bytes;
use perfql_linux::files::OutputFile;
use perfql_perfdata::{Metadata, Tracepoint, Writer, tracing_data};
use perfql_samples::names::Listing;

use super::recorder::Sampled;

/// perf refuses an attribute that is longer than its own, so the file has the shortest that holds what is set.
const SHORTEST_ATTR: usize = 96;

pub struct Saver {
    path: PathBuf,
    output: OutputFile,
    writer: Writer<BufWriter<File>>,
    tracing_data: Option<Vec<u8>>,
}

fn failed(path: &Path, error: io::Error) -> Error {
    failure!("cannot save {}: {error}", path.display())
}

impl Saver {
    /// Nothing appears at `path`, or is moved, until `finish`.
    pub fn new(path: &Path, events: &[Sampled], cancel: &Cancel) -> Result<Self> {
        Self::create(path, events, cancel).map_err(|error| failed(path, error))
    }

    fn create(path: &Path, events: &[Sampled], cancel: &Cancel) -> io::Result<Self> {
        let output = OutputFile::create_recording(path, cancel)?;
        let used =
            |event: &Sampled| attr_bytes(&event.attr).iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let size = events.iter().map(used).fold(SHORTEST_ATTR, usize::max).next_multiple_of(8);
        let attrs: Vec<_> =
            events.iter().map(|event| perfql_linux::counter::Attr { size: size as u32, ..event.attr }).collect();
        let described: Vec<_> = events
            .iter()
            .zip(&attrs)
            .map(|(event, attr)| (&*event.name, &attr_bytes(attr)[..size], &*event.ids))
            .collect();
        let writer = Writer::new(BufWriter::new(output.file().try_clone()?), &described)?;
        Ok(Self { path: path.to_owned(), output, writer, tracing_data: describe_tracepoints(events)? })
    }

    pub fn write(&mut self, round: &[u8]) -> Result<()> {
        if round.is_empty() {
            return Ok(());
        }
        self.writer
            .write_records(round)
            .and_then(|()| self.writer.end_round())
            .map_err(|error| failed(&self.path, error))
    }

    pub fn finish(self, metadata: &Metadata, listing: &Listing) -> Result<()> {
        let Self { path, output, writer, tracing_data } = self;
        let publish = || {
            writer.finish(metadata, &listing.build_ids, &listing.kept_files, tracing_data)?;
            output.commit()
        };
        publish().map_err(|error| failed(&path, error))
    }
}

fn describe_tracepoints(events: &[Sampled]) -> io::Result<Option<Vec<u8>>> {
    let mut tracepoints = Vec::new();
    for folder in events.iter().filter_map(|event| event.trace_folder.as_ref()) {
        let system = folder.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into_owned();
        tracepoints.push(Tracepoint { system, format: fs::read(folder.join("format"))? });
    }
    let Some(folder) = events.iter().find_map(|event| event.trace_folder.as_ref()?.parent()?.parent()) else {
        return Ok(None);
    };
    let headers = [fs::read(folder.join("header_page"))?, fs::read(folder.join("header_event"))?];
    Ok(Some(tracing_data(perfql_linux::ring::page_size(), headers, &tracepoints)))
}
