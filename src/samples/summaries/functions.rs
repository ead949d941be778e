//! `functions`: each function's cost by itself and with its callees.

use std::cmp::Reverse;

use arrow::array::{ArrayRef, RecordBatch, StructArray};
use arrow::datatypes::Int64Type;
use perfql_base::columns::Columns;
use perfql_base::stacks::{FunctionId, Functions, Matching};
use perfql_udf::stacks::{Cost, FunctionCosts};
use rustc_hash::FxHashMap;

use super::{PerEvent, Result, Summary, values};

pub type FunctionSummary = PerEvent<FunctionCosts>;

impl Summary for FunctionSummary {
    fn add(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.for_each_sample(arguments, |costs, sample, _| costs.add(sample.stack, sample.period))
    }

    fn merge(&mut self, state: &StructArray) -> Result<()> {
        let (own, total) = (values::<Int64Type>(state, "self")?, values::<Int64Type>(state, "total")?);
        for (row, (event, function)) in self.keys_of(state)?.into_iter().enumerate() {
            self.parts[event].1.absorb(function, Cost { own: own[row], total: total[row] });
        }
        Ok(())
    }

    fn state(&self) -> ArrayRef {
        let mut rows = Vec::new();
        for (event, costs) in self.by_event() {
            rows.extend(costs.iter().map(|(function, cost)| (event, function, cost)));
        }
        self.state_of(&rows).column("self", |row| row.2.own).column("total", |row| row.2.total).into_struct()
    }

    fn size(&self) -> usize {
        self.reader.size() + self.parts.len() * self.reader.functions.ids().len() * 24
    }
}

struct Row<'a> {
    event: Option<&'a str>,
    /// The function in each build that has it. The first stands for all.
    copies: Vec<FunctionId>,
    cost: Cost<i64>,
}

impl Row<'_> {
    /// What its copies agree on, leaving aside those that do not know.
    fn common<T: PartialEq>(&self, part: impl Fn(FunctionId) -> Option<T>) -> Option<T> {
        let mut known = self.copies.iter().filter_map(|&id| part(id));
        let first = known.next()?;
        known.all(|other| other == first).then_some(first)
    }
}

impl FunctionSummary {
    pub fn table(&self) -> perfql_base::Result<RecordBatch> {
        let functions: &Functions = &self.reader.functions;
        let matches = functions.matched(Matching::SameBinary);
        let mut rows = Vec::new();
        for (event, costs) in self.by_event() {
            let mut by_match = FxHashMap::default();
            for (function, cost) in costs.iter() {
                let first = matches[function as usize];
                let row = by_match.entry(first).or_insert(Row { event, copies: vec![first], cost: Cost::default() });
                row.copies.push(function);
                row.cost.absorb(cost);
            }
            rows.extend(by_match.into_values());
        }
        rows.sort_by_cached_key(|row| {
            (row.event, Reverse((row.cost.own, row.cost.total)), functions.sort_key(row.copies[0]))
        });
        Columns::of(&rows)
            .column("event", |row| row.event)
            .column("dso", |row| row.common(|id| functions.file(id)))
            .column("symbol", |row| functions.symbol(row.copies[0]))
            .column("self", |row| row.cost.own)
            .column("total", |row| row.cost.total)
            .column("address", |row| row.common(|id| functions.start(id)))
            .column("source_file", |row| row.common(|id| functions.source_file(id)))
            .into_batch()
    }
}
