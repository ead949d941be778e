//! Samples as distinct stacks of numbered frames, each with its weight.

use std::hash::Hash;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StructArray, UInt64Array};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use perfql_base::stacks::{Detail, FunctionId, Functions, StackColumns, StackReader, TextId, integers, texts};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Result;

/// The kernel has the upper half of the addresses.
const KERNEL_START: u64 = 1 << 63;

/// Gives each distinct value a number, from 0.
pub struct Numbering<T> {
    pub values: Vec<T>,
    numbers: FxHashMap<T, u32>,
}

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self { values: Vec::new(), numbers: FxHashMap::default() }
    }
}

impl<T: Clone + Eq + Hash> Numbering<T> {
    pub fn number(&mut self, value: T) -> u32 {
        *self.numbers.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() as u32 - 1
        })
    }
}

/// Whether inlined calls count towards the function that holds them, or are functions too.
#[derive(Clone, Copy, PartialEq)]
pub enum Inlining {
    Folded,
    Shown,
}

/// A function's machine code in one build. Its texts are those of [`Collected::places`].
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Code {
    pub file: TextId,
    pub build_id: Option<TextId>,
    pub symbol: Option<TextId>,
    pub start: u64,
}

/// One entry of `frames`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Frame {
    /// Its function where inlined calls are folded, which an inlined call lacks; and where they are shown.
    pub folded: Option<FunctionId>,
    pub shown: FunctionId,
    /// Its binary and source line, in [`Collected::places`].
    pub place: FunctionId,
    /// The code that holds it, unless that is the kernel's or was generated.
    pub code: Option<Code>,
    pub address: Option<u64>,
    /// Whether `address` is where a call returns to, and not where the thread was interrupted.
    pub is_return: bool,
}

impl Frame {
    pub fn function(&self, inlining: Inlining) -> Option<FunctionId> {
        match inlining {
            Inlining::Folded => self.folded,
            Inlining::Shown => Some(self.shown),
        }
    }
}

/// What a thread of a wall-clock profile was doing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Running,
    Waiting,
    /// As in all other profiles.
    Unknown,
}

/// The samples whose periods may be added up.
pub struct View {
    pub event: String,
    pub activity: Activity,
    /// The numbers of each stack's frames, leaf first, with the sum of its periods.
    pub stacks: FxHashMap<Vec<u32>, i64>,
}

#[derive(Default)]
pub struct Collected {
    folded: StackReader,
    shown: StackReader,
    places: StackReader,
    pub frames: Numbering<Frame>,
    /// In order of activity, then of event.
    pub views: Vec<View>,
    pub recordings: FxHashSet<String>,
}

fn addresses(entries: &StructArray, name: &str) -> Result<UInt64Array> {
    match entries.column_by_name(name) {
        Some(column) => Ok(cast(column, &DataType::UInt64)?.as_primitive().clone()),
        None => Ok(UInt64Array::new_null(entries.len())),
    }
}

impl Collected {
    pub fn functions(&self, inlining: Inlining) -> &Functions {
        match inlining {
            Inlining::Folded => &self.folded.functions,
            Inlining::Shown => &self.shown.functions,
        }
    }

    pub fn places(&self) -> &Functions {
        &self.places.functions
    }

    pub fn frame(&self, number: u32) -> &Frame {
        &self.frames.values[number as usize]
    }

    pub fn add(&mut self, samples: &RecordBatch) -> Result<()> {
        let column = |name: &str| -> Result<&ArrayRef> { Ok(samples.column(samples.schema_ref().index_of(name)?)) };
        let (events, states) = (texts(column("event")?)?, texts(column("state")?)?);
        let (periods, frames) = (integers(column("period")?)?, column("frames")?);
        let lists = frames.as_list_opt::<i32>();
        let Some((lists, entries)) = lists.and_then(|lists| Some((lists, lists.values().as_struct_opt()?))) else {
            fail!("the column frames must be that of samples or sampling")
        };
        let (starts, addresses) = (addresses(entries, "function_address")?, addresses(entries, "address")?);
        let value = |column: &UInt64Array, entry: usize| column.is_valid(entry).then(|| column.value(entry));
        for recording in texts(column("recording")?)?.iter().flatten() {
            if !self.recordings.contains(recording) {
                self.recordings.insert(recording.into());
            }
        }

        let columns = StackColumns { frames: Some(frames), ..StackColumns::default() };
        let folded = self.folded.read(columns, Detail::default())?;
        let shown = self.shown.read(columns, Detail { inline: true, ..Detail::default() })?;
        let places = self.places.read(columns, Detail { inline: true, lines: true, paths: true })?;
        for (row, ((event, state), period)) in events.iter().zip(&states).zip(&periods).enumerate() {
            let first = lists.value_offsets()[row] as usize;
            let has_frames = lists.is_valid(row) && lists.value_length(row) > 0;
            let (mut stack, mut holders) = (Vec::new(), folded.get(row).iter());
            let mut was_in_kernel = None;
            // Each run of inlined calls ends with the function that holds them, and they share its address.
            for calls in places.get(row).split_inclusive(|place| !self.places.functions[*place].is_inlined) {
                let (holder, entry) =
                    (self.places.functions[calls[calls.len() - 1]], first + stack.len() + calls.len() - 1);
                let (address, start) =
                    if has_frames { (value(&addresses, entry), value(&starts, entry)) } else { (None, None) };
                let is_in_kernel = address.is_some_and(|address| address >= KERNEL_START);
                let code = match (holder.file, start) {
                    (Some(file), Some(start)) if !is_in_kernel => {
                        Some(Code { file, build_id: holder.build_id, symbol: holder.symbol, start })
                    }
                    _ => None,
                };
                let is_return = was_in_kernel.replace(is_in_kernel) == Some(is_in_kernel);
                for &place in calls {
                    let folded = if self.places.functions[place].is_inlined { None } else { holders.next().copied() };
                    let shown = shown.get(row)[stack.len()];
                    stack.push(self.frames.number(Frame { folded, shown, place, code, address, is_return }));
                }
            }
            let weight = self.view(event.unwrap_or_default(), state).stacks.entry(stack).or_default();
            *weight = weight.saturating_add(period.unwrap_or(1));
        }
        Ok(())
    }

    fn view(&mut self, event: &str, state: Option<&str>) -> &mut View {
        let activity = match state {
            Some("running") => Activity::Running,
            Some(_) => Activity::Waiting,
            None => Activity::Unknown,
        };
        let position = match self.views.binary_search_by_key(&(activity, event), |view| (view.activity, &view.event)) {
            Ok(position) => position,
            Err(position) => {
                self.views.insert(position, View { event: event.into(), activity, stacks: FxHashMap::default() });
                position
            }
        };
        &mut self.views[position]
    }
}
