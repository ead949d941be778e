//! The file that `.output` names. Like any other output, it replaces an older file only with a whole result.

use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use perfql_linux::cancel::Cancel;
use perfql_linux::files::OutputFile;

use super::messages;

pub struct Redirection {
    path: PathBuf,
    file: File,
    /// `None` once the file is in its place.
    pending: Option<OutputFile>,
    /// The length of the file after the last statement that succeeded. `None` for a pipe or a device.
    good_length: Option<u64>,
    has_failure: bool,
}

impl Redirection {
    pub fn open(path: &Path, cancel: &Cancel) -> io::Result<Self> {
        let output = OutputFile::create(path, cancel)?;
        let (file, good_length) = (output.file().try_clone()?, (!output.is_stream()).then_some(0));
        Ok(Self { path: path.to_owned(), file, pending: Some(output), good_length, has_failure: false })
    }

    pub fn writer(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    /// Keeps what has been written. Someone at the prompt may look at the file at once, so `publishes` puts it there.
    pub fn note_success(&mut self, publishes: bool) -> io::Result<()> {
        let Some(length) = &mut self.good_length else { return Ok(()) };
        *length = self.file.stream_position()?;
        if publishes
            && *length > 0
            && let Some(output) = self.pending.take()
        {
            output.commit()?;
        }
        Ok(())
    }

    /// Takes back the rows of the statement that failed.
    pub fn note_failure(&mut self) -> io::Result<()> {
        self.has_failure = true;
        let Some(length) = self.good_length else { return Ok(()) };
        self.file.set_len(length)?;
        self.file.seek(io::SeekFrom::Start(length)).map(drop)
    }

    pub fn close(mut self) -> io::Result<()> {
        let Some(output) = self.pending.take() else { return Ok(()) };
        if self.has_failure && output.replaces_a_file() {
            messages::say("notice", &format!("{} is left as it was, since a statement failed", self.path.display()));
            return Ok(());
        }
        if self.has_failure && self.file.metadata()?.len() == 0 {
            return Ok(());
        }
        output.commit()
    }
}
