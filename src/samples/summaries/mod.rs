//! `functions`, `call_tree` and `diff`, as aggregates whose whole result is one table.
//!
//! That table is also the partial state, so partitions summarize their own samples and merge the tables.

mod callers;
mod input;

use std::fmt::Debug;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::datatypes::Float64Type;
use arrow::error::ArrowError;
pub use callers::callers_of;
use input::{Functions, Numbering, integers};
use perfql_base::columns::Columns;
use perfql_udf::stacks::{CallTree, Cost, Estimate, Function, FunctionCosts, Node};
use rustc_hash::FxHashMap;

type Result<T> = std::result::Result<T, ArrowError>;

pub trait Summary: Debug + Send + Sync {
    /// The columns are `event`, `period`, then `frames`, `stack` or `symbol`, and then what the summary adds to them.
    fn add(&mut self, columns: &[ArrayRef]) -> Result<()>;
    /// Takes in what `table` gave for other samples.
    fn merge(&mut self, table: &[ArrayRef]) -> Result<()>;
    fn table(&self) -> ArrayRef;
    /// Roughly, in bytes.
    fn size(&self) -> usize;
}

/// One `T` for each event, since unlike events are never added.
#[derive(Debug, Default)]
pub struct PerEvent<T> {
    events: Numbering,
    functions: Functions,
    parts: Vec<T>,
}

impl<T: Default> PerEvent<T> {
    fn events_of(&mut self, column: &ArrayRef) -> Result<Vec<u32>> {
        let events = self.events.numbers(column)?;
        self.parts.resize_with(self.events.names.len(), T::default);
        Ok(events)
    }

    /// A sample with no period counts as one event.
    fn for_each_sample(
        &mut self,
        columns: &[ArrayRef],
        dsos: Option<&ArrayRef>,
        mut visit: impl FnMut(&mut T, usize, &[Function], i64),
    ) -> Result<()> {
        let (events, periods) = (self.events_of(&columns[0])?, integers(&columns[1])?);
        self.functions.for_each_stack(&columns[2], dsos, |row, stack| {
            let period = if periods.is_null(row) { 1 } else { periods.value(row) };
            visit(&mut self.parts[events[row] as usize], row, stack, period);
        })
    }

    /// In order of name.
    fn by_event(&self) -> Vec<(Option<&str>, &T)> {
        let mut parts: Vec<_> = self.events.names.iter().map(Option::as_deref).zip(&self.parts).collect();
        parts.sort_by_key(|(event, _)| *event);
        parts
    }
}

fn costs(own: &ArrayRef, total: &ArrayRef) -> Result<Vec<Cost>> {
    let (own, total) = (integers(own)?, integers(total)?);
    Ok(own.values().iter().zip(total.values()).map(|(&own, &total)| Cost { own, total }).collect())
}

/// Takes `dso` as a fourth column, beside a `symbol`.
pub type FunctionSummary = PerEvent<FunctionCosts>;

impl Summary for FunctionSummary {
    fn add(&mut self, columns: &[ArrayRef]) -> Result<()> {
        self.for_each_sample(columns, columns.get(3), |costs, _, stack, period| costs.add(stack, period))
    }

    fn merge(&mut self, table: &[ArrayRef]) -> Result<()> {
        let (events, functions) = (self.events_of(&table[0])?, self.functions.numbers(Some(&table[1]), &table[2])?);
        for (row, cost) in costs(&table[3], &table[4])?.into_iter().enumerate() {
            self.parts[events[row] as usize].absorb(functions[row], cost);
        }
        Ok(())
    }

    fn table(&self) -> ArrayRef {
        let mut rows = Vec::new();
        for (event, costs) in self.by_event() {
            let names = &self.functions;
            rows.extend(
                costs.iter().map(|(function, cost)| (event, names.dso(function), names.symbol(function), cost)),
            );
        }
        rows.sort_unstable_by_key(|&(event, dso, symbol, cost)| {
            (event, std::cmp::Reverse((cost.own, cost.total)), symbol, dso)
        });
        Columns::of(&rows)
            .column("event", |row| row.0)
            .column("dso", |row| row.1)
            .column("symbol", |row| row.2)
            .column("self", |row| row.3.own)
            .column("total", |row| row.3.total)
            .into_struct()
    }

    fn size(&self) -> usize {
        self.functions.size() + self.parts.len() * self.functions.list.len() * 24
    }
}

pub type TreeSummary = PerEvent<CallTree>;

impl Summary for TreeSummary {
    fn add(&mut self, columns: &[ArrayRef]) -> Result<()> {
        self.for_each_sample(columns, None, |tree, _, stack, period| tree.add(stack, period))
    }

    fn merge(&mut self, table: &[ArrayRef]) -> Result<()> {
        let (events, functions) = (self.events_of(&table[0])?, self.functions.numbers(None, &table[4])?);
        // An id is a row's position, and a parent comes before its children.
        let mut ours: Vec<u32> = Vec::new();
        for (row, (parent, cost)) in integers(&table[2])?.iter().zip(costs(&table[5], &table[6])?).enumerate() {
            let node = Node { parent: parent.map(|id| ours[id as usize]), function: functions[row], cost };
            ours.push(self.parts[events[row] as usize].absorb(node));
        }
        Ok(())
    }

    fn table(&self) -> ArrayRef {
        let mut rows = Vec::new();
        for (event, tree) in self.by_event() {
            let first_id = rows.len() as i64;
            let nodes = tree.in_order(|function| self.functions.symbol(function));
            rows.extend(nodes.into_iter().map(|(node, depth)| (event, first_id, node, depth)));
        }
        Columns::of(&rows)
            .column("event", |row| row.0)
            .array("id", Arc::new(Int64Array::from_iter_values(0..rows.len() as i64)))
            .column("parent_id", |row| row.2.parent.map(|parent| row.1 + i64::from(parent)))
            .column("depth", |row| i64::from(row.3))
            .column("symbol", |row| self.functions.symbol(row.2.function))
            .column("self", |row| row.2.cost.own)
            .column("total", |row| row.2.cost.total)
            .into_struct()
    }

    fn size(&self) -> usize {
        self.functions.size() + self.parts.iter().map(|tree| tree.node_count() * 64).sum::<usize>()
    }
}

/// Each function's own count before and after.
#[derive(Debug, Default)]
pub struct Sides {
    counts: FxHashMap<Function, [Estimate; 2]>,
    /// Where a side has no sample of the event at all, it was not measured there, and its counts are not 0.
    is_sampled: [bool; 2],
}

impl Sides {
    fn absorb(&mut self, function: Function, side: usize, estimate: Estimate) {
        self.is_sampled[side] = true;
        self.counts.entry(function).or_default()[side].absorb(estimate);
    }
}

/// Takes a fourth column, which is true for the samples of the later recording.
pub type DiffSummary = PerEvent<Sides>;

impl Summary for DiffSummary {
    fn add(&mut self, columns: &[ArrayRef]) -> Result<()> {
        let is_after = columns[3].as_boolean();
        self.for_each_sample(columns, None, |sides, row, stack, period| {
            sides.absorb(stack[0], is_after.value(row).into(), Estimate::of_sample(period));
        })
    }

    fn merge(&mut self, table: &[ArrayRef]) -> Result<()> {
        let (events, functions) = (self.events_of(&table[0])?, self.functions.numbers(None, &table[1])?);
        for side in 0..2 {
            let variances = table[7 + side].as_primitive::<Float64Type>();
            for (row, count) in integers(&table[2 + side])?.iter().enumerate() {
                if let Some(count) = count {
                    let estimate = Estimate { count, variance: variances.value(row) };
                    self.parts[events[row] as usize].absorb(functions[row], side, estimate);
                }
            }
        }
        Ok(())
    }

    fn table(&self) -> ArrayRef {
        let mut rows = Vec::new();
        for (event, sides) in self.by_event() {
            for (&function, counts) in &sides.counts {
                let [before, after] = [0, 1].map(|side| sides.is_sampled[side].then_some(counts[side]));
                let change = before.zip(after).map(|(before, after)| before.change_to(after));
                rows.push((event, self.functions.symbol(function), [before, after], change));
            }
        }
        rows.sort_unstable_by_key(|row| {
            (row.0, std::cmp::Reverse(row.3.map(|(delta, _)| delta.unsigned_abs())), row.1)
        });
        Columns::of(&rows)
            .column("event", |row| row.0)
            .column("symbol", |row| row.1)
            .column("before", |row| row.2[0].map(|before| before.count))
            .column("after", |row| row.2[1].map(|after| after.count))
            .column("delta", |row| row.3.map(|(delta, _)| delta))
            .column("ci_low", |row| row.3.map(|(_, [low, _])| low))
            .column("ci_high", |row| row.3.map(|(_, [_, high])| high))
            // These serve only for merging.
            .column("variance_before", |row| row.2[0].map(|before| before.variance))
            .column("variance_after", |row| row.2[1].map(|after| after.variance))
            .into_struct()
    }

    fn size(&self) -> usize {
        self.functions.size() + self.parts.iter().map(|sides| sides.counts.capacity() * 48).sum::<usize>()
    }
}
