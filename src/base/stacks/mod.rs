//! The one reader of stack columns, for `functions`, `call_tree`, `diff`, `callers` and the pictures.
//!
//! It turns each row's stack into a list of numbered functions. Of the columns that rows may have, `frames` tells the
//! most and is read first, then `stack`, then `symbol`.

mod entries;
mod functions;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, ListArray, StringViewArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, Schema, UInt32Type};
use arrow::error::ArrowError;
use entries::{Entries, EntryCache};
pub use functions::{Function, Functions, Matching, TextId, dso_name};
pub use perfql_udf::stacks::FunctionId;

type Result<T> = std::result::Result<T, ArrowError>;

pub fn texts(column: &ArrayRef) -> Result<StringViewArray> {
    Ok(cast(column, &DataType::Utf8View)?.as_string_view().clone())
}

pub fn integers(column: &ArrayRef) -> Result<Int64Array> {
    Ok(cast(column, &DataType::Int64)?.as_primitive::<Int64Type>().clone())
}

/// Whether a column is a list of names, or of structs that have a `symbol`.
pub fn holds_stacks(data_type: &DataType) -> bool {
    let (DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _)) = data_type else {
        return false;
    };
    match item.data_type() {
        DataType::Struct(fields) => fields.find("symbol").is_some(),
        other => !other.is_nested(),
    }
}

/// Those of `frames` and `stack` that a table has, in that order.
pub fn stack_columns(schema: &Schema) -> Vec<&'static str> {
    let has = |name: &&str| schema.field_with_name(name).is_ok_and(|field| holds_stacks(field.data_type()));
    ["frames", "stack"].into_iter().filter(has).collect()
}

/// What the reader takes from `frames`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Detail {
    /// Inlined calls are functions too. Otherwise they count towards the function that holds them.
    pub inline: bool,
    /// Each line of a function gets a number of its own.
    pub lines: bool,
    /// Binaries keep their whole paths.
    pub paths: bool,
}

/// The columns of one batch. Any may be absent.
#[derive(Clone, Copy, Default)]
pub struct StackColumns<'a> {
    pub frames: Option<&'a ArrayRef>,
    pub stack: Option<&'a ArrayRef>,
    /// The sampled function alone, for rows without stacks.
    pub symbol: Option<&'a ArrayRef>,
    /// The path or name of the binary of `symbol`.
    pub file: Option<&'a ArrayRef>,
    pub build_id: Option<&'a ArrayRef>,
}

/// The stacks of one batch.
pub struct Stacks {
    functions: Vec<FunctionId>,
    /// Row `n` has `functions[bounds[n]..bounds[n + 1]]`.
    bounds: Vec<usize>,
    unknown: [FunctionId; 1],
}

impl Stacks {
    /// Leaf first. A row without frames still weighs something, so it gets one function that has no name.
    #[inline]
    pub fn get(&self, row: usize) -> &[FunctionId] {
        match &self.functions[self.bounds[row]..self.bounds[row + 1]] {
            [] => &self.unknown,
            stack => stack,
        }
    }
}

#[derive(Debug, Default)]
pub struct StackReader {
    pub functions: Functions,
    /// One for each column, since each has its own text buffers.
    of_frames: EntryCache,
    of_names: EntryCache,
}

impl StackReader {
    /// `detail` must be the same for all batches.
    pub fn read(&mut self, columns: StackColumns, detail: Detail) -> Result<Stacks> {
        match (columns.frames, columns.stack, columns.symbol) {
            (Some(frames), Some(stack), _) => self.read_both(&lists(frames)?, &lists(stack)?, detail),
            (Some(column), None, _) | (None, Some(column), _) => self.read_lists(&lists(column)?, detail),
            (None, None, Some(symbols)) => {
                let entries = Entries::of_symbols(symbols, columns.file, columns.build_id)?;
                let functions = self.of_names.numbers(&entries, detail, &mut self.functions);
                Ok(self.stacks(functions, (0..=symbols.len()).collect()))
            }
            (None, None, None) => Err(ArrowError::SchemaError("the rows have no frames, stack or symbol".into())),
        }
    }

    fn stacks(&mut self, functions: Vec<FunctionId>, bounds: Vec<usize>) -> Stacks {
        Stacks { functions, bounds, unknown: [self.functions.id(Function::default())] }
    }

    fn read_lists(&mut self, lists: &ListArray, detail: Detail) -> Result<Stacks> {
        // A slice of a list column still holds the entries of all the rows.
        let offsets = lists.value_offsets();
        let first = offsets[0] as usize;
        let values = lists.values().slice(first, offsets[lists.len()] as usize - first);
        // Recordings give their frames as a dictionary where none is NULL or inlined.
        let dictionary =
            values.as_dictionary_opt::<UInt32Type>().filter(|keyed| keyed.values().data_type().is_nested());
        let distinct = dictionary.map_or(&values, |dictionary| dictionary.values());
        let (entries, cache) = match distinct.as_struct_opt() {
            Some(frames) => (Entries::of_frames(frames, detail)?, &mut self.of_frames),
            None => (Entries::of_symbols(distinct, None, None)?, &mut self.of_names),
        };
        let mut all = cache.numbers(&entries, detail, &mut self.functions);
        if let Some(dictionary) = dictionary {
            all = dictionary.keys().values().iter().map(|&key| all[key as usize]).collect();
        }
        let all_bounds: Vec<usize> = offsets.iter().map(|&offset| offset as usize - first).collect();
        let drops_inlined = !detail.inline && entries.has_inlined();
        if !drops_inlined && lists.null_count() == 0 {
            return Ok(self.stacks(all, all_bounds));
        }
        let (mut functions, mut bounds) = (Vec::with_capacity(all.len()), vec![0]);
        for (row, ends) in all_bounds.windows(2).enumerate() {
            if lists.is_valid(row) {
                let kept = (ends[0]..ends[1]).filter(|&entry| !(drops_inlined && entries.is_inlined(entry)));
                functions.extend(kept.map(|entry| all[entry]));
            }
            bounds.push(functions.len());
        }
        Ok(self.stacks(functions, bounds))
    }

    /// Where a row's `stack` is not the names of its `frames`, someone has edited it, and it is what they mean.
    fn read_both(&mut self, frames: &ListArray, stack: &ListArray, detail: Detail) -> Result<Stacks> {
        let by_frames = self.read_lists(frames, detail)?;
        if detail.inline {
            return Ok(by_frames);
        }
        let by_names = self.read_lists(stack, detail)?;
        let (mut functions, mut bounds) = (Vec::new(), vec![0]);
        let symbol = |id: &FunctionId| self.functions[*id].symbol;
        for row in 0..frames.len() {
            let (of_frames, of_names) = (by_frames.get(row), by_names.get(row));
            let is_edited = stack.is_valid(row) && of_frames.iter().map(symbol).ne(of_names.iter().map(symbol));
            functions.extend(if is_edited { of_names } else { of_frames });
            bounds.push(functions.len());
        }
        Ok(self.stacks(functions, bounds))
    }

    /// Roughly, in bytes.
    pub fn size(&self) -> usize {
        self.functions.size() + self.of_frames.size() + self.of_names.size()
    }
}

fn lists(column: &ArrayRef) -> Result<ListArray> {
    match column.data_type() {
        DataType::List(_) => Ok(column.as_list().clone()),
        DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            Ok(cast(column, &DataType::List(Arc::clone(item)))?.as_list().clone())
        }
        other => Err(ArrowError::SchemaError(format!("a stack must be a list, not {other}"))),
    }
}
