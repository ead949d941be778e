//! Rows as files in `key=value` folders, with bounded memory and one open file, however many values there are.

use std::collections::hash_map::{Entry, HashMap};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{cast, partition, take_record_batch};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use perfql_base::folders::folder_name;

use super::{Encoder, NewEncoder};

/// Of rows that one writer holds. Past it, the folder with the most has them written.
const HELD_BYTES: usize = 64 << 20;

/// One thread's share of the rows. It writes a file for each folder, all of them into a staging folder.
pub struct FolderWriter {
    staging: PathBuf,
    /// The columns that name the folders.
    keys: Vec<String>,
    /// Whether the files have those columns too.
    keeps_keys: bool,
    extension: String,
    new_encoder: NewEncoder,
    /// By the folders that they belong in.
    parts: HashMap<PathBuf, Part>,
    held_bytes: usize,
}

struct Part {
    encoder: Box<dyn Encoder>,
    file: Appending,
    held: Vec<RecordBatch>,
    held_bytes: usize,
}

/// A file that is open only while it is written to.
struct Appending(PathBuf);

impl Write for Appending {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        File::options().create(true).append(true).open(&self.0)?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Part {
    /// Gives the bytes that it freed.
    fn write_held(&mut self) -> io::Result<usize> {
        for batch in self.held.drain(..) {
            self.encoder.write(&batch, &mut self.file)?;
        }
        self.encoder.flush(&mut self.file)?;
        Ok(std::mem::take(&mut self.held_bytes))
    }
}

impl FolderWriter {
    pub fn new(staging: &Path, keys: &[String], keeps_keys: bool, extension: &str, new_encoder: NewEncoder) -> Self {
        let (staging, keys, extension) = (staging.into(), keys.into(), extension.into());
        Self { staging, keys, keeps_keys, extension, new_encoder, parts: HashMap::new(), held_bytes: 0 }
    }

    pub fn add(&mut self, batch: &RecordBatch) -> io::Result<()> {
        for (folder, rows, bytes) in self.split(batch).map_err(io::Error::other)? {
            let part = self.part(folder, &rows)?;
            part.held.push(rows);
            part.held_bytes += bytes;
            self.held_bytes += bytes;
        }
        while self.held_bytes > HELD_BYTES
            && let Some(largest) = self.parts.values_mut().max_by_key(|part| part.held_bytes)
        {
            self.held_bytes -= largest.write_held()?;
        }
        Ok(())
    }

    /// Each folder with its rows, and their share of the batch's memory.
    fn split(&self, batch: &RecordBatch) -> Result<Vec<(PathBuf, RecordBatch, usize)>, ArrowError> {
        let (mut rest, mut values) = (batch.clone(), Vec::new());
        for key in &self.keys {
            let position = rest.schema().index_of(key)?;
            values.push(cast(rest.column(position), &DataType::Utf8View)?);
            if !self.keeps_keys {
                rest.remove_column(position);
            }
        }
        let bytes = rest.get_array_memory_size();
        if self.keys.is_empty() {
            return Ok(vec![(PathBuf::new(), rest, bytes)]);
        }
        let mut parts = Vec::new();
        for (folder, rows) in self.rows_by_folder(&values)? {
            let share = bytes * rows.len() / rest.num_rows();
            let is_all = rows.len() == rest.num_rows();
            let rows = if is_all { rest.clone() } else { take_record_batch(&rest, &UInt32Array::from(rows))? };
            parts.push((folder, rows, share));
        }
        Ok(parts)
    }

    fn rows_by_folder(&self, values: &[ArrayRef]) -> Result<HashMap<PathBuf, Vec<u32>>, ArrowError> {
        let mut rows = HashMap::<_, Vec<u32>>::new();
        for alike in partition(values)?.ranges() {
            let name = |(key, values): (&String, &ArrayRef)| {
                let row = alike.start;
                folder_name(key, values.is_valid(row).then(|| values.as_string_view().value(row)))
            };
            let folder = self.keys.iter().zip(values).map(name).collect();
            rows.entry(folder).or_default().extend(alike.map(|row| row as u32));
        }
        Ok(rows)
    }

    fn part(&mut self, folder: PathBuf, like: &RecordBatch) -> io::Result<&mut Part> {
        Ok(match self.parts.entry(folder) {
            Entry::Occupied(part) => part.into_mut(),
            Entry::Vacant(place) => {
                let file = Appending(self.staging.join(format!("{}.{}", uuid::Uuid::new_v4(), self.extension)));
                let encoder = (self.new_encoder)(like.schema_ref())?;
                place.insert(Part { encoder, file, held: Vec::new(), held_bytes: 0 })
            }
        })
    }

    /// Completes its files, and gives each with the folder that it belongs in.
    pub fn finish(self) -> io::Result<Vec<(PathBuf, PathBuf)>> {
        let mut files = Vec::new();
        for (folder, mut part) in self.parts {
            part.write_held()?;
            part.encoder.finish(&mut part.file)?;
            files.push((part.file.0, folder));
        }
        Ok(files)
    }
}
