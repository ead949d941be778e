//! `diff`: how each function's own cost changed between two sets of samples.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use arrow::array::{ArrayRef, RecordBatch, StructArray};
use arrow::datatypes::{Float64Type, Int64Type};
use perfql_base::Job;
use perfql_base::columns::Columns;
use perfql_base::stacks::FunctionId;
use perfql_udf::stacks::{Estimate, address_in_name, without_clone_suffix};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{PerEvent, Result, Summary, values};

/// One side of a diff: the cost of each function by itself.
pub type SelfSummary = PerEvent<FxHashMap<FunctionId, Estimate>>;

impl Summary for SelfSummary {
    fn add(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.for_each_sample(arguments, |costs, sample, _| {
            costs.entry(sample.stack[0]).or_default().absorb(Estimate::of_samples(sample.period, sample.count));
        })
    }

    fn merge(&mut self, state: &StructArray) -> Result<()> {
        let (counts, variances) = (values::<Int64Type>(state, "count")?, values::<Float64Type>(state, "variance")?);
        for (row, (event, function)) in self.keys_of(state)?.into_iter().enumerate() {
            let estimate = Estimate { count: counts[row], variance: variances[row] };
            self.parts[event].1.entry(function).or_default().absorb(estimate);
        }
        Ok(())
    }

    fn state(&self) -> ArrayRef {
        let mut rows = Vec::new();
        for (event, costs) in self.by_event() {
            rows.extend(costs.iter().map(|(&function, &estimate)| (event, function, estimate)));
        }
        self.state_of(&rows).column("count", |row| row.2.count).column("variance", |row| row.2.variance).into_struct()
    }

    fn size(&self) -> usize {
        self.reader.size() + self.parts.iter().map(|(_, costs)| costs.capacity() * 32).sum::<usize>()
    }
}

/// A function's cost on one side.
#[derive(Clone, Copy)]
struct Entry<'a> {
    symbol: Option<&'a str>,
    dso: Option<&'a str>,
    build_id: Option<&'a str>,
    estimate: Estimate,
}

impl<'a> Entry<'a> {
    /// Its name, unless it has none or is only called by its address.
    fn real_name(&self) -> Option<&'a str> {
        self.symbol.filter(|symbol| address_in_name(symbol).is_none())
    }
}

/// What matches a function with its counterpart.
#[derive(PartialEq, Eq, Hash)]
enum Key<'a> {
    Name(&'a str),
    /// A function without a name, where both sides ran the very same build.
    Address {
        build_id: &'a str,
        address: u64,
    },
    /// All that cannot be matched is compared as one.
    Unmatched,
}

/// One event's samples on one side.
struct Side<'a> {
    entries: Vec<Entry<'a>>,
    builds: FxHashSet<&'a str>,
    /// The binaries in which most of the cost has no name. That a function is absent there does not mean it was free.
    nameless: FxHashSet<&'a str>,
}

impl<'a> Side<'a> {
    /// `None` if it has no samples of the event.
    fn of(summary: &'a SelfSummary, event: Option<&str>) -> Option<Self> {
        let functions = &summary.reader.functions;
        let (_, costs) = summary.parts.iter().find(|(own, _)| own.as_deref() == event)?;
        let entry = |(&id, &estimate): (&FunctionId, &Estimate)| Entry {
            symbol: functions.symbol(id),
            dso: functions.file(id),
            build_id: functions.text(functions[id].build_id),
            estimate,
        };
        let entries: Vec<Entry> = costs.iter().map(entry).collect();
        let mut named_less_unnamed = FxHashMap::<&str, i128>::default();
        for entry in &entries {
            if let Some(dso) = entry.dso {
                let sign = if entry.real_name().is_some() { 1 } else { -1 };
                *named_less_unnamed.entry(dso).or_default() += sign * i128::from(entry.estimate.count);
            }
        }
        let nameless = named_less_unnamed.into_iter().filter(|(_, balance)| *balance < 0).map(|(dso, _)| dso).collect();
        let builds = entries.iter().filter(|entry| entry.symbol.is_some()).filter_map(|entry| entry.build_id).collect();
        Some(Self { entries, builds, nameless })
    }
}

struct Row<'a> {
    event: Option<&'a str>,
    symbol: Option<&'a str>,
    /// `None` where a side has no sample of the event at all: it was not measured there, and its counts are not 0.
    estimates: [Option<Estimate>; 2],
}

impl Row<'_> {
    fn change(&self) -> Option<(i64, Option<[f64; 2]>)> {
        Some(self.estimates[0]?.change_to(self.estimates[1]?))
    }
}

fn rows_of<'a>(event: Option<&'a str>, sides: &[Option<Side<'a>>; 2], job: &Job) -> Vec<Row<'a>> {
    let entries = |side: usize| sides[side].iter().flat_map(|side| &side.entries);
    let symbols: FxHashSet<&str> = entries(0).chain(entries(1)).filter_map(|entry| entry.symbol).collect();
    let plain_name = |name| without_clone_suffix(name, |stem| symbols.contains(stem));
    let names = [0, 1].map(|side| entries(side).filter_map(Entry::real_name).map(plain_name).collect::<FxHashSet<_>>());

    let mut rows = FxHashMap::default();
    for (side, other) in [(0, 1), (1, 0)] {
        for entry in entries(side) {
            let name = entry.symbol.map(plain_name);
            let counterpart = sides[other].as_ref();
            let key = match (name, entry.symbol.and_then(address_in_name)) {
                (None, _) => Key::Unmatched,
                (Some(_), Some(address)) => match entry.build_id {
                    Some(build_id) if counterpart.is_some_and(|other| other.builds.contains(build_id)) => {
                        Key::Address { build_id, address }
                    }
                    _ => Key::Unmatched,
                },
                (Some(name), None) => match (entry.dso, counterpart) {
                    (Some(dso), Some(counterpart))
                        if counterpart.nameless.contains(dso) && !names[other].contains(name) =>
                    {
                        job.notice(format!(
                            "diff: one side lacks the names of {dso}, so its functions are compared together, in the \
                             row whose symbol is NULL"
                        ));
                        Key::Unmatched
                    }
                    _ => Key::Name(name),
                },
            };
            let symbol = if key == Key::Unmatched { None } else { name };
            let estimates = sides.each_ref().map(|side| side.as_ref().map(|_| Estimate::default()));
            let row = rows.entry(key).or_insert(Row { event, symbol, estimates });
            row.estimates[side].get_or_insert_default().absorb(entry.estimate);
        }
    }
    rows.into_values().collect()
}

pub fn diff_table(before: &SelfSummary, after: &SelfSummary, job: &Job) -> perfql_base::Result<RecordBatch> {
    let events: BTreeSet<_> = before.parts.iter().chain(&after.parts).map(|(event, _)| event.as_deref()).collect();
    let mut rows = Vec::new();
    for event in events {
        let sides = [before, after].map(|summary| Side::of(summary, event));
        if sides.iter().any(Option::is_none) {
            job.notice(format!(
                "diff: only one side has samples of {}, so it has no delta; record both with the same events",
                event.unwrap_or("NULL")
            ));
        }
        rows.extend(rows_of(event, &sides, job));
    }
    if rows.iter().any(|row| matches!(row.change(), Some((_, None)))) {
        job.notice(
            "diff: some changes have no interval, since their rows do not say how many samples they add up (merged is \
             NULL). Have the profiler write counts of samples",
        );
    }
    rows.sort_by_cached_key(|row| {
        (row.event, Reverse(row.change().map(|(delta, _)| delta.unsigned_abs())), row.symbol)
    });
    Columns::of(&rows)
        .column("event", |row| row.event)
        .column("symbol", |row| row.symbol)
        .column("before", |row| row.estimates[0].map(|before| before.count))
        .column("after", |row| row.estimates[1].map(|after| after.count))
        .column("delta", |row| row.change().map(|(delta, _)| delta))
        .column("ci_low", |row| row.change()?.1.map(|[low, _]| low))
        .column("ci_high", |row| row.change()?.1.map(|[_, high]| high))
        .into_batch()
}
