//! Folders named `key=value`, as columns.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringViewArray, UInt32Array};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use perfql_base::Result;
use perfql_base::columns::batch_of;

use super::Entry;
use crate::store::united;

/// The columns of some files: those in them, then one for each key of their folders.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub own: Fields,
    pub keys: Vec<String>,
}

impl Layout {
    pub(super) fn new(own: Fields, files: &[Entry]) -> Self {
        let mut layout = Self { own, keys: Vec::new() };
        layout.add_keys(files.iter().flat_map(Entry::folders).map(|(key, _)| key));
        layout
    }

    fn add_keys(&mut self, keys: impl Iterator<Item = String>) {
        for key in keys {
            if !self.keys.contains(&key) {
                self.keys.push(key);
            }
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.own = united(&self.own, &other.own);
        self.add_keys(other.keys.into_iter());
    }

    /// A `host=` folder stands in for the files' own `host`. Any other column of theirs keeps its name.
    fn folder_field(&self, key: &str) -> Field {
        match self.own.find(key) {
            Some((_, own)) if key == "host" && own.data_type().is_string() => Field::clone(own),
            Some(_) => Field::new(format!("{key}_folder"), DataType::Utf8View, true),
            None => Field::new(key, DataType::Utf8View, true),
        }
    }

    /// The columns that are known without opening a file.
    pub fn folder_schema(&self) -> SchemaRef {
        Arc::new(Schema::new(self.keys.iter().map(|key| self.folder_field(key)).collect::<Fields>()))
    }

    pub fn schema(&self) -> SchemaRef {
        let folders = self.folder_schema();
        let added = folders.fields().iter().filter(|field| self.own.find(field.name()).is_none());
        Arc::new(Schema::new(self.own.iter().chain(added).cloned().collect::<Fields>()))
    }

    /// One row of `folder_schema` for each file.
    pub fn folder_values(&self, files: &[Entry]) -> Result<RecordBatch> {
        let column = |key: &String| {
            let values: StringViewArray = files.iter().map(|file| file.folder(key).flatten()).collect();
            cast(&values, self.folder_field(key).data_type())
        };
        let columns = self.keys.iter().map(column).collect::<Result<_, _>>()?;
        Ok(batch_of(self.folder_schema(), columns, files.len())?)
    }

    /// Whether `folder_values` holds for all the file's rows. It does not where the file's own column shows.
    pub fn is_told_by_folders(&self, file: &Entry) -> bool {
        self.keys.iter().all(|key| file.folder(key).is_some() || self.own.find(self.folder_field(key).name()).is_none())
    }

    /// The wanted columns of a file's rows, from those of its own and from its folders.
    pub(super) fn complete(&self, own: RecordBatch, file: &Entry, wanted: &SchemaRef) -> Result<RecordBatch> {
        let column = |field: &Arc<Field>| -> Result<ArrayRef> {
            let key = self.keys.iter().find(|key| self.folder_field(key).name() == field.name());
            Ok(match (key.and_then(|key| file.folder(key)), own.column_by_name(field.name())) {
                (None, Some(column)) => Arc::clone(column),
                (value, _) => {
                    let value = cast(&StringViewArray::from(vec![value.flatten()]), field.data_type())?;
                    take(&value, &UInt32Array::from_value(0, own.num_rows()), None)?
                }
            })
        };
        Ok(batch_of(Arc::clone(wanted), wanted.fields().iter().map(column).collect::<Result<_>>()?, own.num_rows())?)
    }
}
