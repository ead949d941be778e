//! One side of `diff` or `compare`: the cost of each function, with the noise that sampling gives it.

use arrow::array::{ArrayRef, StructArray};
use arrow::datatypes::{Float64Type, Int64Type};
use perfql_base::stacks::{FunctionId, Functions};
use perfql_udf::stacks::{Estimate, without_clone_suffix};
use rustc_hash::FxHashMap;

use super::{PerEvent, Result, Sample, Summary, values};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Costs {
    pub own: Estimate,
    /// Among the functions of one name, clones included, a sample counts once. So their totals can be added up.
    pub total: Estimate,
}

impl Costs {
    pub fn absorb(&mut self, other: Self) {
        self.own.absorb(other.own);
        self.total.absorb(other.total);
    }
}

pub type CostSummary = PerEvent<EventCosts>;

#[derive(Debug, Default)]
pub struct EventCosts {
    pub(super) by_function: FxHashMap<FunctionId, Costs>,
    /// For each function, the first that was met of its name.
    namesakes: Vec<FunctionId>,
    by_name: FxHashMap<Option<Box<str>>, FunctionId>,
    /// For each of those, the number of the last sample that had it on its stack.
    last_samples: Vec<u64>,
    samples: u64,
}

impl EventCosts {
    fn add(&mut self, sample: &Sample, functions: &Functions) {
        for function in functions.ids().skip(self.namesakes.len()) {
            let name = functions.symbol(function).map(|symbol| without_clone_suffix(symbol, |_| true).into());
            self.namesakes.push(*self.by_name.entry(name).or_insert(function));
            self.last_samples.push(0);
        }
        self.samples += 1;
        let total = Estimate::of_samples(sample.period, sample.count);
        let mut own = total;
        for &function in sample.stack {
            let last_sample = &mut self.last_samples[self.namesakes[function as usize] as usize];
            if std::mem::replace(last_sample, self.samples) != self.samples {
                self.by_function.entry(function).or_default().absorb(Costs { own: std::mem::take(&mut own), total });
            }
        }
    }
}

/// The costs in one state, by the numbers that a [`CostSummary`] has for its events and functions.
pub struct RunCosts(FxHashMap<(usize, FunctionId), Costs>);

impl CostSummary {
    /// Merges a state, and gives its own part of the sums.
    pub fn add_run(&mut self, state: &StructArray) -> Result<RunCosts> {
        let estimates = |count, variance| -> Result<Vec<Estimate>> {
            let both = values::<Int64Type>(state, count)?.iter().zip(values::<Float64Type>(state, variance)?);
            Ok(both.map(|(&count, &variance)| Estimate { count, variance }).collect())
        };
        let (own, total) = (estimates("self", "self_variance")?, estimates("total", "total_variance")?);
        let mut run = FxHashMap::<_, Costs>::default();
        for (row, (event, function)) in self.keys_of(state)?.into_iter().enumerate() {
            let costs = Costs { own: own[row], total: total[row] };
            self.parts[event].1.by_function.entry(function).or_default().absorb(costs);
            run.entry((event, function)).or_default().absorb(costs);
        }
        Ok(RunCosts(run))
    }

    /// What some functions cost together in one of its runs.
    pub fn in_run(&self, run: &RunCosts, event: Option<&str>, functions: &[FunctionId]) -> Costs {
        let event = self.parts.iter().position(|(own, _)| own.as_deref() == event);
        let mut sum = Costs::default();
        functions.iter().filter_map(|function| run.0.get(&(event?, *function))).for_each(|costs| sum.absorb(*costs));
        sum
    }
}

impl Summary for CostSummary {
    fn add(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.keeps_paths = true;
        self.for_each_sample(arguments, |costs, sample, reader| costs.add(&sample, &reader.functions))
    }

    fn merge(&mut self, state: &StructArray) -> Result<()> {
        self.add_run(state).map(drop)
    }

    fn state(&self) -> ArrayRef {
        let mut rows = Vec::new();
        for (event, costs) in self.by_event() {
            rows.extend(costs.by_function.iter().map(|(&function, &costs)| (event, function, costs)));
        }
        self.state_of(&rows)
            .column("self", |row| row.2.own.count)
            .column("self_variance", |row| row.2.own.variance)
            .column("total", |row| row.2.total.count)
            .column("total_variance", |row| row.2.total.variance)
            .into_struct()
    }

    fn size(&self) -> usize {
        const BYTES_FOR_EACH_FUNCTION: usize = 128;
        self.reader.size() + self.parts.len() * self.reader.functions.ids().len() * BYTES_FOR_EACH_FUNCTION
    }
}
