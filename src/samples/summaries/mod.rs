//! `functions`, `call_tree`, `diff`, `callers` and `compare`, as aggregates over samples.
//!
//! Each partition summarizes its own samples and exports its state as one table. Those merge into one summary, which
//! then gives the rows of the result.

mod callers;
mod code_changes;
mod costs;
mod diff;
mod functions;
mod matching;
mod tree;

use std::fmt::Debug;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, StructArray};
use arrow::datatypes::{ArrowPrimitiveType, DataType};
use arrow::error::ArrowError;
pub use callers::{CallerSummary, callers_of, stacks_of};
pub use code_changes::CodeChanges;
pub use costs::{CostSummary, Costs, RunCosts};
pub use diff::diff_table;
pub use functions::FunctionSummary;
pub use matching::{Match, matches};
use perfql_base::columns::Columns;
use perfql_base::stacks::{Detail, FunctionId, StackColumns, StackReader, integers, texts};
pub use tree::TreeSummary;

type Result<T> = std::result::Result<T, ArrowError>;

/// The arguments of every summary, in order. One that the rows lack is passed as NULL. The last two are constants.
pub const ARGUMENTS: [&str; 10] =
    ["event", "period", "merged", "frames", "stack", "symbol", "file", "build_id", "inline", "function"];

pub trait Summary: Debug + Send + Sync {
    /// Takes in a batch of [`ARGUMENTS`].
    fn add(&mut self, arguments: &[ArrayRef]) -> Result<()>;
    /// Takes in the `state` of a summary of other samples.
    fn merge(&mut self, state: &StructArray) -> Result<()>;
    fn state(&self) -> ArrayRef;
    /// Roughly, in bytes.
    fn size(&self) -> usize;
}

fn argument<'a>(arguments: &'a [ArrayRef], name: &str) -> Option<&'a ArrayRef> {
    let position = ARGUMENTS.iter().position(|own| *own == name)?;
    arguments.get(position).filter(|column| *column.data_type() != DataType::Null)
}

/// One row of samples.
struct Sample<'a> {
    /// Leaf first, and never empty.
    stack: &'a [FunctionId],
    period: i64,
    /// How many samples the row stands for, if that is known.
    count: Option<i64>,
}

/// One `T` for each event, since unlike events are never added.
#[derive(Debug, Default)]
pub struct PerEvent<T> {
    reader: StackReader,
    /// Whether its functions have the whole paths of their binaries.
    keeps_paths: bool,
    parts: Vec<(Option<String>, T)>,
}

impl<T: Default> PerEvent<T> {
    /// For each row, the position of its event in `parts`.
    fn positions(&mut self, events: &ArrayRef) -> Result<Vec<usize>> {
        let events = texts(events)?;
        let mut positions = Vec::with_capacity(events.len());
        // Rows come in runs of one event.
        let mut last = None;
        for (row, &view) in events.views().iter().enumerate() {
            let view = events.is_valid(row).then_some(view);
            let position = match last {
                Some((last_view, position)) if last_view == view => position,
                _ => self.position(view.map(|_| events.value(row))),
            };
            last = Some((view, position));
            positions.push(position);
        }
        Ok(positions)
    }

    fn position(&mut self, event: Option<&str>) -> usize {
        self.parts.iter().position(|(known, _)| known.as_deref() == event).unwrap_or_else(|| {
            self.parts.push((event.map(String::from), T::default()));
            self.parts.len() - 1
        })
    }

    /// A sample with no period counts as one event.
    fn for_each_sample(
        &mut self,
        arguments: &[ArrayRef],
        mut visit: impl FnMut(&mut T, Sample, &StackReader),
    ) -> Result<()> {
        let column = |name| argument(arguments, name);
        let inline = column("inline").is_some_and(|inline| inline.as_boolean().true_count() > 0);
        let columns = StackColumns {
            frames: column("frames"),
            stack: column("stack"),
            symbol: column("symbol"),
            file: column("file"),
            build_id: column("build_id"),
        };
        let stacks = self.reader.read(columns, Detail { inline, lines: false, paths: self.keeps_paths })?;
        let (periods, counts) =
            (column("period").map(integers).transpose()?, column("merged").map(integers).transpose()?);
        let value = |column: &Int64Array, row| column.is_valid(row).then(|| column.value(row));
        for (row, position) in self.positions(&arguments[0])?.into_iter().enumerate() {
            let period = periods.as_ref().and_then(|periods| value(periods, row)).unwrap_or(1);
            let count = counts.as_ref().map_or(Some(1), |counts| value(counts, row));
            let sample = Sample { stack: stacks.get(row), period, count };
            visit(&mut self.parts[position].1, sample, &self.reader);
        }
        Ok(())
    }

    /// In order of name.
    fn by_event(&self) -> Vec<(Option<&str>, &T)> {
        let mut parts: Vec<_> = self.parts.iter().map(|(event, part)| (event.as_deref(), part)).collect();
        parts.sort_by_key(|(event, _)| *event);
        parts
    }

    /// The columns with which every state begins. Its rows are an event, a function, and what was summed for the two.
    fn state_of<'a, V>(
        &self,
        rows: &'a [(Option<&'a str>, FunctionId, V)],
    ) -> Columns<'a, (Option<&'a str>, FunctionId, V)> {
        let functions: Vec<FunctionId> = rows.iter().map(|row| row.1).collect();
        Columns::of(rows).column("event", |row| row.0).array("function", self.reader.functions.export(&functions))
    }

    /// For each row of a state, the position of its event in `parts`, and its function.
    fn keys_of(&mut self, state: &StructArray) -> Result<Vec<(usize, FunctionId)>> {
        let functions = self.reader.functions.import(field(state, "function")?.as_struct());
        Ok(self.positions(field(state, "event")?)?.into_iter().zip(functions).collect())
    }
}

fn field<'a>(state: &'a StructArray, name: &str) -> Result<&'a ArrayRef> {
    state.column_by_name(name).ok_or_else(|| ArrowError::SchemaError(format!("a summary has no column '{name}'")))
}

/// A column of a state that has no NULLs.
fn values<'a, T: ArrowPrimitiveType>(state: &'a StructArray, name: &str) -> Result<&'a [T::Native]> {
    Ok(field(state, name)?.as_primitive::<T>().values())
}
