//! From the cells of some rows to a column of the type that the survey found.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Date32Array, Decimal128Array, Float64Array, Int64Array, NullArray, StringArray,
    TimestampNanosecondArray, UInt64Array,
};
use arrow::compute::kernels::cast_utils::{Parser, string_to_timestamp_nanos};
use arrow::datatypes::{DataType, Date32Type, Field};
use arrow::json::ReaderBuilder;
use perfql_base::{Result, failure};

use super::layout::Layout;
use super::numbers::{Notation, Number, means_missing};
use super::records::Record;
use super::survey::boolean;
use crate::export::unguarded;

/// One column of some rows.
pub struct Cells<'a> {
    pub rows: &'a [Record],
    pub position: usize,
    pub notation: Notation,
    pub layout: &'a Layout,
}

impl Cells<'_> {
    pub fn to_array(&self, data_type: &DataType) -> Result<ArrayRef> {
        let integer = |text: &str| match self.notation.parse(text)? {
            Number::Integer(value) => Some(value),
            Number::Hex(value) => Some(value.into()),
            Number::Float(_) => None,
        };
        let float = |text: &str| match self.notation.parse(text)? {
            Number::Integer(value) => Some(value as f64),
            Number::Hex(value) => Some(value as f64),
            Number::Float(value) => Some(value),
        };
        Ok(match data_type {
            DataType::Null => {
                self.parsed::<(), Vec<_>>(|_| None)?;
                Arc::new(NullArray::new(self.rows.len()))
            }
            DataType::Boolean => Arc::new(self.parsed::<_, BooleanArray>(boolean)?),
            DataType::Int64 => Arc::new(self.parsed::<i64, Int64Array>(|text| integer(text)?.try_into().ok())?),
            DataType::UInt64 => Arc::new(self.parsed::<u64, UInt64Array>(|text| integer(text)?.try_into().ok())?),
            DataType::Decimal128(..) => {
                Arc::new(self.parsed::<_, Decimal128Array>(integer)?.with_data_type(data_type.clone()))
            }
            DataType::Float64 => Arc::new(self.parsed::<_, Float64Array>(float)?),
            DataType::Date32 => Arc::new(self.parsed::<_, Date32Array>(Date32Type::parse)?),
            DataType::Timestamp(..) => {
                Arc::new(self.parsed::<_, TimestampNanosecondArray>(|text| string_to_timestamp_nanos(text).ok())?)
            }
            DataType::List(_) => self.lists(data_type)?,
            _ => Arc::new(self.texts()),
        })
    }

    fn parsed<T, Column: FromIterator<Option<T>>>(&self, parse: impl Fn(&str) -> Option<T>) -> Result<Column> {
        let value = |row: &Record| {
            let text = row.cell(self.position).text.trim();
            if text.is_empty() || means_missing(text) {
                return Ok(None);
            }
            let changed = || failure!("line {} has changed since the statement or view was planned", row.line);
            parse(text).map(Some).ok_or_else(changed)
        };
        // Some arrays can be collected only from an iterator that knows its length.
        Ok(self.rows.iter().map(value).collect::<Result<Vec<_>>>()?.into_iter().collect())
    }

    /// An empty cell is NULL, and `""` is empty text.
    fn texts(&self) -> StringArray {
        let texts = self.rows.iter().map(|row| {
            let cell = row.cell(self.position);
            let text = if self.layout.has_spaces { cell.text.trim() } else { cell.text };
            let is_null = text.is_empty() && (!cell.is_quoted || self.layout.has_quoted_names || row.is_all_null());
            if is_null { None } else { Some(unguarded(text)) }
        });
        texts.collect()
    }

    /// Each cell is a JSON array.
    fn lists(&self, data_type: &DataType) -> Result<ArrayRef> {
        let builder = ReaderBuilder::new_with_field(Field::new("", data_type.clone(), true));
        let mut decoder = builder.with_batch_size(self.rows.len()).build_decoder()?;
        for row in self.rows {
            let text = row.cell(self.position).text.trim();
            decoder.decode(if text.is_empty() { b"null" } else { text.as_bytes() })?;
            decoder.decode(b"\n")?;
        }
        let lists = decoder.flush()?.ok_or_else(|| failure!("there are no rows to decode"))?;
        Ok(Arc::clone(lists.column(0)))
    }
}
