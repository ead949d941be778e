//! Who calls a function: the table `callers`, and the scalar functions over stacks.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int32Array, ListArray, RecordBatch, StructArray};
use arrow::datatypes::{DataType, Field, Int64Type};
use arrow::error::ArrowError;
use perfql_base::columns::Columns;
use perfql_base::stacks::{FunctionId, texts};
use perfql_base::{fail, nearest_names};
use perfql_udf::stacks::{caller_position, is_named};

use super::{PerEvent, Result, Summary, argument, field, values};

/// For each stack, the function that called `name`.
pub fn callers_of(stacks: &ArrayRef, names: &ArrayRef) -> Result<ArrayRef> {
    let not_a_stack = || ArrowError::InvalidArgumentError("caller_of takes a stack: a list of function names".into());
    let stacks = stacks.as_list_opt::<i32>().ok_or_else(not_a_stack)?;
    let (symbols, names) = (texts(stacks.values())?, texts(names)?);
    let caller = |(ends, name): (&[i32], Option<&str>)| {
        let name = name?;
        let is_it = |entry: i32| symbols.is_valid(entry as usize) && is_named(symbols.value(entry as usize), name);
        Some(ends[0] + caller_position((ends[0]..ends[1]).map(is_it))? as i32)
    };
    let positions: Int32Array = stacks.value_offsets().windows(2).zip(&names).map(caller).collect();
    arrow::compute::take(&symbols, &positions, None)
}

/// For each row of `frames`, the names of its functions, inlined ones included.
pub fn stacks_of(frames: &ArrayRef) -> Result<ArrayRef> {
    let not_frames = || ArrowError::InvalidArgumentError("stack_of takes frames".into());
    let (_, offsets, entries, nulls) = frames.as_list_opt::<i32>().ok_or_else(not_frames)?.clone().into_parts();
    let symbols =
        entries.as_struct_opt().and_then(|entries| entries.column_by_name("symbol")).ok_or_else(not_frames)?;
    let item = Arc::new(Field::new_list_field(DataType::Utf8View, true));
    Ok(Arc::new(ListArray::try_new(item, offsets, Arc::new(texts(symbols)?), nulls)?))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Calls {
    /// `None` if some row does not say how many it stands for.
    samples: Option<i64>,
    cost: i64,
}

impl Default for Calls {
    fn default() -> Self {
        Self { samples: Some(0), cost: 0 }
    }
}

impl Calls {
    fn absorb(&mut self, other: Self) {
        self.samples = self.samples.zip(other.samples).map(|(ours, theirs)| ours.saturating_add(theirs));
        self.cost = self.cost.saturating_add(other.cost);
    }
}

/// The samples in which each function is the caller of the one that was asked for.
pub type CallerSummary = PerEvent<BTreeMap<FunctionId, Calls>>;

impl Summary for CallerSummary {
    fn add(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        let names = argument(arguments, "function").map(texts).transpose()?;
        let Some(name) = names.as_ref().and_then(|names| names.iter().next()?) else { return Ok(()) };
        let mut is_callee: Vec<bool> = Vec::new();
        self.for_each_sample(arguments, |callers, sample, reader| {
            if is_callee.is_empty() {
                let matches = |id| reader.functions.symbol(id).is_some_and(|symbol| is_named(symbol, name));
                is_callee = reader.functions.ids().map(matches).collect();
            }
            if let Some(position) = caller_position(sample.stack.iter().map(|&id| is_callee[id as usize])) {
                let calls = Calls { samples: sample.count, cost: sample.period };
                callers.entry(sample.stack[position]).or_default().absorb(calls);
            }
        })
    }

    fn merge(&mut self, state: &StructArray) -> Result<()> {
        let (samples, costs) =
            (field(state, "samples")?.as_primitive::<Int64Type>(), values::<Int64Type>(state, "cost")?);
        for (((event, function), samples), &cost) in self.keys_of(state)?.into_iter().zip(samples).zip(costs) {
            let calls = Calls { samples, cost };
            if calls != Calls::default() {
                self.parts[event].1.entry(function).or_default().absorb(calls);
            }
        }
        Ok(())
    }

    /// It lists the other functions too, without samples, so that a misspelt name can be told from one with no callers.
    fn state(&self) -> ArrayRef {
        let mut rows: Vec<_> = self.reader.functions.ids().map(|id| (None, id, Calls::default())).collect();
        for (event, callers) in self.by_event() {
            rows.extend(callers.iter().map(|(&function, &calls)| (event, function, calls)));
        }
        self.state_of(&rows).column("samples", |row| row.2.samples).column("cost", |row| row.2.cost).into_struct()
    }

    fn size(&self) -> usize {
        self.reader.size() + self.parts.iter().map(|(_, callers)| callers.len() * 32).sum::<usize>()
    }
}

impl CallerSummary {
    /// Fails where an empty table would read as "nothing calls it", and the samples do not say that.
    pub fn check(&self, name: &str, inline: bool) -> perfql_base::Result<()> {
        let functions = &self.reader.functions;
        let symbols = || functions.ids().filter_map(|id| functions.symbol(id));
        if !symbols().any(|symbol| is_named(symbol, name)) {
            let nearest = nearest_names(name, symbols());
            let hint = nearest.first().map(|nearest| format!(" (did you mean {nearest}?)")).unwrap_or_default();
            let inlined = ". If it was inlined, pass inline => true, or to the report --set inline=true";
            fail!("no sample has the function {name} on its stack{hint}{}", if inline { "" } else { inlined });
        }
        if self.parts.iter().all(|(_, callers)| callers.is_empty()) {
            fail!("no sample has a caller of {name}. Record call stacks, with perf record -g or call_graph => 'fp'");
        }
        Ok(())
    }

    pub fn table(&self) -> perfql_base::Result<RecordBatch> {
        let mut by_name = BTreeMap::<_, Calls>::new();
        for (event, callers) in self.by_event() {
            for (&function, &calls) in callers {
                by_name.entry((event, self.reader.functions.symbol(function))).or_default().absorb(calls);
            }
        }
        let mut rows: Vec<_> = by_name.into_iter().collect();
        rows.sort_by_key(|((event, _), calls)| (*event, Reverse(calls.cost)));
        Columns::of(&rows)
            .column("event", |((event, _), _)| *event)
            .column("caller", |((_, caller), _)| *caller)
            .column("samples", |(_, calls)| calls.samples)
            .column("cost", |(_, calls)| calls.cost)
            .into_batch()
    }
}
