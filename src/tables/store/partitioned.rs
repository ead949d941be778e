//! Rows as Parquet files in `key=value` folders, with bounded memory and one open file, however many values there are.

use std::collections::hash_map::{Entry, HashMap};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{cast, partition, take_record_batch};
use arrow::datatypes::DataType;
use parquet::arrow::ArrowWriter;
use parquet::errors::Result;
use perfql_base::folders::folder_name;
use tempfile::TempDir;

/// Of rows that one writer holds. Then the folder with the most gets a row group.
const HELD_BYTES: usize = 64 << 20;

/// One thread's share. Its files stay in a hidden folder until they are published, and go with it otherwise.
pub struct PartitionedWriter {
    folder: PathBuf,
    staging: TempDir,
    keys: Vec<String>,
    /// By their folders, relative to `folder`.
    parts: HashMap<PathBuf, Part>,
    held_bytes: usize,
}

struct Part {
    writer: ArrowWriter<Appending>,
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
    fn write_held(&mut self) -> Result<usize> {
        self.held.drain(..).try_for_each(|batch| self.writer.write(&batch))?;
        self.writer.flush()?;
        Ok(std::mem::take(&mut self.held_bytes))
    }
}

impl PartitionedWriter {
    pub fn new(folder: &Path, keys: &[String]) -> Result<Self> {
        fs::create_dir_all(folder)?;
        let staging = TempDir::with_prefix_in(".partial-", folder)?;
        Ok(Self { folder: folder.into(), staging, keys: keys.into(), parts: HashMap::new(), held_bytes: 0 })
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let (mut rest, mut values) = (batch.clone(), Vec::new());
        for key in &self.keys {
            values.push(cast(&rest.remove_column(rest.schema().index_of(key)?), &DataType::Utf8View)?);
        }
        let bytes = rest.get_array_memory_size();
        for (folder, rows) in self.rows_by_folder(&values)? {
            let share = bytes * rows.len() / rest.num_rows();
            let is_all = rows.len() == rest.num_rows();
            let rows = if is_all { rest.clone() } else { take_record_batch(&rest, &UInt32Array::from(rows))? };
            let part = self.part(folder, &rows)?;
            part.held.push(rows);
            part.held_bytes += share;
            self.held_bytes += share;
        }
        while self.held_bytes > HELD_BYTES
            && let Some(largest) = self.parts.values_mut().max_by_key(|part| part.held_bytes)
        {
            self.held_bytes -= largest.write_held()?;
        }
        Ok(())
    }

    fn rows_by_folder(&self, values: &[ArrayRef]) -> Result<HashMap<PathBuf, Vec<u32>>> {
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

    fn part(&mut self, folder: PathBuf, like: &RecordBatch) -> Result<&mut Part> {
        Ok(match self.parts.entry(folder) {
            Entry::Occupied(part) => part.into_mut(),
            Entry::Vacant(place) => {
                let file = Appending(self.staging.path().join(format!("{}.parquet", uuid::Uuid::new_v4())));
                let properties = super::writer_properties();
                let writer = ArrowWriter::try_new(file, like.schema(), Some(properties.build()))?;
                place.insert(Part { writer, held: Vec::new(), held_bytes: 0 })
            }
        })
    }

    /// Makes its files whole and durable. They are still hidden.
    pub fn finish(self) -> Result<Staged> {
        let mut files = Vec::new();
        for (folder, mut part) in self.parts {
            part.write_held()?;
            let Appending(file) = part.writer.into_inner()?;
            File::open(&file)?.sync_all()?;
            files.push((file, self.folder.join(folder)));
        }
        Ok(Staged { files, _staging: self.staging })
    }
}

pub struct Staged {
    /// Each with the folder that it belongs in.
    files: Vec<(PathBuf, PathBuf)>,
    _staging: TempDir,
}

impl Staged {
    /// Moves the files of all the writers into place. It gives a folder that held files before, if there is one.
    pub fn publish(all: &[Self]) -> io::Result<Option<PathBuf>> {
        let files = || all.iter().flat_map(|staged| &staged.files);
        let is_used = |folder: &&PathBuf| folder.read_dir().is_ok_and(|mut entries| entries.next().is_some());
        let used = files().map(|(_, folder)| folder).filter(is_used).min().cloned();
        files().try_for_each(|(_, folder)| fs::create_dir_all(folder))?;
        files().try_for_each(|(file, folder)| fs::rename(file, folder.join(file.file_name().unwrap_or_default())))?;
        Ok(used)
    }
}
