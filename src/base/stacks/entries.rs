//! From the entries of stack columns to numbered functions. Every frame of every sample comes through here.

use std::hash::{Hash, Hasher};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, StringViewArray, StructArray, UInt64Array};
use arrow::buffer::Buffer;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use rustc_hash::FxHashMap;

use super::functions::{Function, Functions, dso_name};
use super::{Detail, FunctionId, Result, integers, texts};

/// The fields of all the frames of a batch, one after another.
#[derive(Default)]
pub struct Entries {
    symbols: Option<StringViewArray>,
    files: Option<StringViewArray>,
    build_ids: Option<StringViewArray>,
    source_files: Option<StringViewArray>,
    addresses: Option<UInt64Array>,
    lines: Option<Int64Array>,
    inlined: Option<BooleanArray>,
}

/// A column of nothing but NULLs is as good as none, and quicker.
fn with_values(column: Option<&ArrayRef>) -> Option<&ArrayRef> {
    column.filter(|column| column.logical_null_count() < column.len())
}

impl Entries {
    pub fn of_symbols(symbols: &ArrayRef, files: Option<&ArrayRef>, build_ids: Option<&ArrayRef>) -> Result<Self> {
        Ok(Self {
            symbols: Some(texts(symbols)?),
            files: with_values(files).map(texts).transpose()?,
            build_ids: with_values(build_ids).map(texts).transpose()?,
            ..Self::default()
        })
    }

    pub fn of_frames(frames: &StructArray, detail: Detail) -> Result<Self> {
        let field = |name: &str| with_values(frames.column_by_name(name));
        let Some(symbols) = frames.column_by_name("symbol") else {
            return Err(ArrowError::SchemaError("the frames have no field 'symbol'".into()));
        };
        let mut entries = Self::of_symbols(symbols, field("file"), field("build_id"))?;
        if let Some(addresses) = field("function_address") {
            entries.addresses = Some(cast(addresses, &DataType::UInt64)?.as_primitive().clone());
        }
        entries.inlined = field("inlined").and_then(|inlined| inlined.as_boolean_opt()).cloned();
        if detail.lines {
            entries.source_files = field("source_file").map(texts).transpose()?;
            entries.lines = field("line").map(integers).transpose()?;
        } else {
            entries.source_files = field("function_file").map(texts).transpose()?;
        }
        Ok(entries)
    }

    pub fn has_inlined(&self) -> bool {
        self.inlined.as_ref().is_some_and(|inlined| inlined.true_count() > 0)
    }

    pub fn is_inlined(&self, entry: usize) -> bool {
        self.inlined.as_ref().is_some_and(|inlined| inlined.is_valid(entry) && inlined.value(entry))
    }

    fn text_columns(&self) -> [Option<&StringViewArray>; 4] {
        [&self.symbols, &self.files, &self.build_ids, &self.source_files].map(Option::as_ref)
    }

    fn function(&self, entry: usize, detail: Detail, functions: &mut Functions) -> FunctionId {
        let [symbol, file, build_id, source_file] = self
            .text_columns()
            .map(|column| column.filter(|column| column.is_valid(entry)).map(|column| column.value(entry)));
        let file = file.map(|file| if detail.paths { file.into() } else { dso_name(file) });
        let start = self.addresses.as_ref().filter(|column| column.is_valid(entry)).map(|column| column.value(entry));
        let line = self.lines.as_ref().filter(|column| column.is_valid(entry)).map(|column| column.value(entry));
        // A function and its inlined copies are one, and only their source says so.
        let is_known_by_source = detail.inline && source_file.is_some();
        let function = Function {
            symbol: functions.text_id(symbol),
            file: functions.text_id(file.as_deref()),
            build_id: functions.text_id(build_id),
            source_file: functions.text_id(source_file),
            address: if is_known_by_source { None } else { start },
            line: line.and_then(|line| line.try_into().ok()),
            is_inlined: detail.lines && self.is_inlined(entry),
        };
        let id = functions.id(function);
        functions.note_start(id, start);
        id
    }
}

/// An entry's fields as Arrow stores them. Equal views into the same buffers are equal texts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct RawEntry {
    /// In the order of [`Entries::text_columns`].
    views: [u128; 4],
    address: u64,
    line: i64,
    is_inlined: bool,
}

impl RawEntry {
    /// No text has these views, no function this address, and no frame this line.
    const ALL_NULL: Self = Self { views: [u128::MAX; 4], address: u64::MAX, line: -1, is_inlined: false };
}

impl Hash for RawEntry {
    /// Short names differ in the top bytes of a word, which the table's own hash would leave out of the bucket number.
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        const ODD_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
        let symbol = self.views[0];
        let upper = (symbol >> 64) as u64 ^ self.address ^ (self.line as u64) << 32;
        let word = symbol as u64 ^ upper.wrapping_mul(ODD_MULTIPLIER);
        state.write_u64(word ^ word >> 32);
    }
}

/// Remembers the function of each distinct entry, so that most are numbered without reading their text.
#[derive(Debug, Default)]
pub struct EntryCache {
    known: FxHashMap<RawEntry, FunctionId>,
    /// Those that `known` refers to, for each text column. Holding them keeps their addresses from being used again.
    buffers: [Vec<Buffer>; 4],
}

impl EntryCache {
    pub fn numbers(&mut self, entries: &Entries, detail: Detail, functions: &mut Functions) -> Vec<FunctionId> {
        self.follow_buffers(entries);
        let count = entries.symbols.as_ref().map_or(0, Array::len);
        let columns = entries.text_columns().map(|column| column.map(|column| (&column.views()[..], column.nulls())));
        let addresses = entries.addresses.as_ref().map(|column| (&column.values()[..], column.nulls()));
        let lines = entries.lines.as_ref().map(|column| (&column.values()[..], column.nulls()));
        let mut numbers = Vec::with_capacity(count);
        for entry in 0..count {
            let mut raw = RawEntry::ALL_NULL;
            for (view, column) in raw.views.iter_mut().zip(columns) {
                copy_value(column, entry, view);
            }
            copy_value(addresses, entry, &mut raw.address);
            copy_value(lines, entry, &mut raw.line);
            raw.is_inlined = detail.lines && entries.is_inlined(entry);
            numbers.push(match self.known.get(&raw) {
                Some(&id) => id,
                None => *self.known.entry(raw).or_insert(entries.function(entry, detail, functions)),
            });
        }
        numbers
    }

    /// Forgets everything unless the new batch's text buffers only add to the last one's.
    fn follow_buffers(&mut self, entries: &Entries) {
        for (old, column) in self.buffers.iter_mut().zip(entries.text_columns()) {
            let Some(column) = column else { continue };
            let new = column.data_buffers();
            let is_kept = |(old, new): (&Buffer, &Buffer)| old.ptr_eq(new) || new.starts_with(old);
            if old.len() > new.len() || !old.iter().zip(new.iter()).all(is_kept) {
                self.known.clear();
            }
            *old = new.to_vec();
        }
    }

    pub fn size(&self) -> usize {
        self.known.capacity() * size_of::<(RawEntry, FunctionId)>()
    }
}

/// Leaves `target` as it is where the column is absent, or NULL at `entry`.
#[inline(always)]
fn copy_value<T: Copy>(column: Option<(&[T], Option<&arrow::buffer::NullBuffer>)>, entry: usize, target: &mut T) {
    if let Some((values, nulls)) = column
        && nulls.is_none_or(|nulls| nulls.is_valid(entry))
    {
        *target = values[entry];
    }
}
