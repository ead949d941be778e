//! Sample rows from any table, reduced to numbers: an event, a period and a stack of functions.

use std::hash::{Hash, Hasher};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, StringViewArray, StructArray};
use arrow::buffer::Buffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use arrow::error::ArrowError;
use perfql_perfdata::Image;
use perfql_udf::stacks::Function;
use rustc_hash::FxHashMap;

use super::Result;

pub(super) type Name = Option<Box<str>>;

pub(super) fn texts(column: &ArrayRef) -> Result<StringViewArray> {
    Ok(cast(column, &DataType::Utf8View)?.as_string_view().clone())
}

pub(super) fn integers(column: &ArrayRef) -> Result<Int64Array> {
    Ok(cast(column, &DataType::Int64)?.as_primitive::<Int64Type>().clone())
}

#[derive(Debug, PartialEq, Eq)]
struct View(u128);

impl Hash for View {
    /// Short names differ in the top bytes of a word, which the table's own hash would leave out of the bucket number.
    fn hash<H: Hasher>(&self, state: &mut H) {
        let word = self.0 as u64 ^ ((self.0 >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        state.write_u64(word ^ word >> 32);
    }
}

/// Numbers the distinct values of a text column.
///
/// Equal views of the same buffers are equal strings, so most rows are told apart without reading their text.
#[derive(Debug, Default)]
pub(super) struct Numbering {
    pub names: Vec<Name>,
    by_name: FxHashMap<Box<str>, u32>,
    of_null: Option<u32>,
    by_view: FxHashMap<View, u32>,
    /// Those that `by_view` refers to. Holding them keeps their addresses from being used again.
    buffers: Vec<Buffer>,
    is_for_files: bool,
}

impl Numbering {
    /// Numbers paths by their base names.
    fn of_files() -> Self {
        Self { is_for_files: true, ..Self::default() }
    }

    pub fn name(&self, number: u32) -> Option<&str> {
        self.names[number as usize].as_deref()
    }

    fn add(&mut self, name: Option<&str>) -> u32 {
        self.names.push(name.map(Box::from));
        self.names.len() as u32 - 1
    }

    fn number(&mut self, name: Option<&str>) -> u32 {
        let Some(name) = name else {
            let number = self.of_null.unwrap_or_else(|| self.add(None));
            return *self.of_null.insert(number);
        };
        let name = if self.is_for_files { Image::short_name(name) } else { name.into() };
        self.by_name.get(&*name).copied().unwrap_or_else(|| {
            let number = self.add(Some(&name));
            self.by_name.insert(name.into(), number);
            number
        })
    }

    pub fn numbers(&mut self, column: &ArrayRef) -> Result<Vec<u32>> {
        let column = texts(column)?;
        let still_starts_with = |(old, new): (&Buffer, &Buffer)| old.ptr_eq(new) || new.starts_with(old);
        let buffers = column.data_buffers();
        if self.buffers.len() > buffers.len() || !self.buffers.iter().zip(buffers.iter()).all(still_starts_with) {
            self.by_view.clear();
        }
        self.buffers = buffers.to_vec();
        let mut last = None;
        let number = |(row, &view): (usize, &u128)| match last {
            _ if column.is_null(row) => self.number(None),
            Some((last_view, number)) if last_view == view => number,
            _ => {
                let number = self.by_view.get(&View(view)).copied().unwrap_or_else(|| {
                    let number = self.number(Some(column.value(row)));
                    self.by_view.insert(View(view), number);
                    number
                });
                last.insert((view, number)).1
            }
        };
        Ok(column.views().iter().enumerate().map(number).collect())
    }

    pub fn size(&self) -> usize {
        self.names.len() * 128 + self.by_view.capacity() * 32
    }
}

/// Numbers functions, each of which is a symbol in a binary.
#[derive(Debug)]
pub(super) struct Functions {
    pub dsos: Numbering,
    pub symbols: Numbering,
    /// The numbers of each function's binary and symbol.
    pub list: Vec<(u32, u32)>,
    /// For each symbol, its binary and function when it was last seen. Few symbols are in two binaries.
    recent: Vec<Option<(u32, Function)>>,
    by_parts: FxHashMap<(u32, u32), Function>,
}

impl Default for Functions {
    fn default() -> Self {
        let (dsos, symbols) = (Numbering::of_files(), Numbering::default());
        Self { dsos, symbols, list: Vec::new(), recent: Vec::new(), by_parts: FxHashMap::default() }
    }
}

impl Functions {
    pub fn numbers(&mut self, files: Option<&ArrayRef>, symbols: &ArrayRef) -> Result<Vec<Function>> {
        let symbols = self.symbols.numbers(symbols)?;
        let dsos = match files {
            Some(files) => self.dsos.numbers(files)?,
            None => vec![self.dsos.number(None); symbols.len()],
        };
        self.recent.resize(self.symbols.names.len(), None);
        let function = |(symbol, dso): (u32, u32)| match self.recent[symbol as usize] {
            Some((recent_dso, function)) if recent_dso == dso => function,
            _ => {
                let function = self.function((dso, symbol));
                self.recent[symbol as usize] = Some((dso, function));
                function
            }
        };
        Ok(symbols.into_iter().zip(dsos).map(function).collect())
    }

    fn function(&mut self, parts: (u32, u32)) -> Function {
        *self.by_parts.entry(parts).or_insert_with(|| {
            self.list.push(parts);
            self.list.len() as Function - 1
        })
    }

    pub fn dso(&self, function: Function) -> Option<&str> {
        self.dsos.name(self.list[function as usize].0)
    }

    pub fn symbol(&self, function: Function) -> Option<&str> {
        self.symbols.name(self.list[function as usize].1)
    }

    /// Visits each row's stack, leaf first. `stacks` is a `frames`, `stack` or `symbol` column; `dsos` goes with the last.
    pub fn for_each_stack(
        &mut self,
        stacks: &ArrayRef,
        dsos: Option<&ArrayRef>,
        mut visit: impl FnMut(usize, &[Function]),
    ) -> Result<()> {
        let Some(lists) = stacks.as_list_opt::<i32>() else {
            self.numbers(dsos, stacks)?.chunks(1).enumerate().for_each(|(row, stack)| visit(row, stack));
            return Ok(());
        };
        // A slice of a list column still holds the entries of all the rows.
        let offsets = lists.value_offsets();
        let first = offsets[0] as usize;
        let entries = lists.values().slice(first, offsets[lists.len()] as usize - first);
        let (functions, inlined) = match entries.as_struct_opt() {
            Some(frames) => (self.numbers(frames.column_by_name("file"), field(frames, "symbol")?)?, inlined(frames)),
            None => (self.numbers(None, &entries)?, None),
        };
        let nameless = (self.dsos.number(None), self.symbols.number(None));
        let unknown = [self.function(nameless)];
        let mut physical = Vec::new();
        for (row, ends) in offsets.windows(2).enumerate() {
            let entries = ends[0] as usize - first..ends[1] as usize - first;
            let mut stack = &functions[entries.clone()];
            if let Some(inlined) = inlined {
                physical.clear();
                physical
                    .extend(entries.filter(|&at| inlined.is_null(at) || !inlined.value(at)).map(|at| functions[at]));
                stack = &physical;
            }
            // A sample with no frames still weighs something.
            visit(row, if stack.is_empty() || lists.is_null(row) { &unknown[..] } else { stack });
        }
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.dsos.size() + self.symbols.size() + self.list.len() * 64
    }
}

fn field<'a>(frames: &'a StructArray, name: &str) -> Result<&'a ArrayRef> {
    frames.column_by_name(name).ok_or_else(|| ArrowError::SchemaError(format!("the frames have no field '{name}'")))
}

fn inlined(frames: &StructArray) -> Option<&BooleanArray> {
    frames.column_by_name("inlined")?.as_boolean_opt().filter(|inlined| inlined.true_count() > 0)
}
