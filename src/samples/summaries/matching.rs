//! Which function of one set of samples is which of another, whatever their binaries are called.

use std::borrow::Cow;
use std::collections::BTreeSet;

use perfql_base::Job;
use perfql_base::stacks::{FunctionId, dso_name};
use perfql_perfdata::KERNEL_NAME;
use perfql_udf::stacks::{address_in_name, without_clone_suffix};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{CostSummary, Costs};

/// A function's cost on one side.
struct Entry<'a> {
    id: FunctionId,
    symbol: Option<&'a str>,
    dso: Option<Cow<'a, str>>,
    build_id: Option<&'a str>,
    start: Option<u64>,
    costs: Costs,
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
    /// A function that has no name on some side, where both sides ran the very same build.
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
    /// The builds and starts of the functions that are only called by their addresses.
    unnamed: FxHashSet<(&'a str, u64)>,
    /// The binaries in which most of the cost has no name. That a function is absent there does not mean it was free.
    nameless: FxHashSet<Cow<'a, str>>,
}

impl<'a> Side<'a> {
    /// `None` if it has no samples of the event.
    fn of(summary: &'a CostSummary, event: Option<&str>) -> Option<Self> {
        let functions = &summary.reader.functions;
        let (_, costs) = summary.parts.iter().find(|(own, _)| own.as_deref() == event)?;
        let entry = |(&id, &costs): (&FunctionId, &Costs)| Entry {
            id,
            symbol: functions.symbol(id),
            dso: functions.file(id).map(dso_name),
            build_id: functions.text(functions[id].build_id),
            start: functions.start(id),
            costs,
        };
        let entries: Vec<Entry> = costs.by_function.iter().map(entry).collect();
        let mut named_less_unnamed = FxHashMap::<Cow<str>, i128>::default();
        for entry in &entries {
            if let Some(dso) = entry.dso.clone() {
                let sign = if entry.real_name().is_some() { 1 } else { -1 };
                *named_less_unnamed.entry(dso).or_default() += sign * i128::from(entry.costs.own.count);
            }
        }
        let nameless = named_less_unnamed.into_iter().filter(|(_, balance)| *balance < 0).map(|(dso, _)| dso).collect();
        let builds = entries.iter().filter(|entry| entry.symbol.is_some()).filter_map(|entry| entry.build_id).collect();
        let place = |entry: &Entry<'a>| Some((entry.build_id?, address_in_name(entry.symbol?)?));
        Some(Self { unnamed: entries.iter().filter_map(place).collect(), entries, builds, nameless })
    }

    /// The key of a function of the other side, whose name this side does not have.
    fn key_of_absent(&self, entry: &Entry<'a>, name: &'a str, job: &Job) -> Key<'a> {
        let in_same_build = entry.build_id.filter(|build_id| self.builds.contains(build_id)).zip(entry.start);
        match (in_same_build, &entry.dso) {
            (Some(place @ (build_id, address)), _) if self.unnamed.contains(&place) => {
                Key::Address { build_id, address }
            }
            (None, Some(dso)) if self.nameless.contains(dso) => {
                job.notice(format!(
                    "one side lacks the names of {dso}, so its functions are compared together, in the row whose \
                     symbol is NULL"
                ));
                Key::Unmatched
            }
            _ => Key::Name(name),
        }
    }
}

/// One function, with its clones, on both sides.
pub struct Match<'a> {
    pub event: Option<&'a str>,
    /// `None` for all that cannot be matched.
    pub symbol: Option<&'a str>,
    /// Its numbers in each side's summary.
    pub copies: [Vec<FunctionId>; 2],
    /// `None` where a side has no sample of the event at all: it was not measured there, and its counts are not 0.
    pub costs: [Option<Costs>; 2],
}

impl Match<'_> {
    /// `summaries` are those that it was matched in.
    pub fn is_in_kernel(&self, summaries: [&CostSummary; 2]) -> bool {
        let mut sides = summaries.iter().zip(&self.copies);
        sides.all(|(summary, copies)| copies.iter().all(|id| summary.reader.functions.file(*id) == Some(KERNEL_NAME)))
    }
}

/// The functions of all the events, in no order.
pub fn matches<'a>(summaries: [&'a CostSummary; 2], job: &Job) -> Vec<Match<'a>> {
    let parts = summaries.iter().flat_map(|summary| &summary.parts);
    let mut all = Vec::new();
    for event in parts.map(|(event, _)| event.as_deref()).collect::<BTreeSet<_>>() {
        let sides = summaries.map(|summary| Side::of(summary, event));
        if sides.iter().any(Option::is_none) {
            job.notice(format!(
                "only one side has samples of {}, so it has no change; record both with the same events",
                event.unwrap_or("NULL")
            ));
        }
        all.extend(matches_of(event, &sides, job));
    }
    all
}

/// Before Go 1.21, the table of a stripped program has `main.sum[...]` for `main.sum[go.shape.int_0]` and its like.
fn without_go_shapes(name: &str) -> Option<String> {
    let (start, end) = (name.find("[go.shape.")?, name.rfind(']')?);
    Some(format!("{}[...{}", &name[..start], &name[end..]))
}

fn matches_of<'a>(event: Option<&'a str>, sides: &[Option<Side<'a>>; 2], job: &Job) -> Vec<Match<'a>> {
    let entries = |side: usize| sides[side].iter().flat_map(|side| &side.entries);
    let symbols: FxHashSet<&str> = entries(0).chain(entries(1)).filter_map(|entry| entry.symbol).collect();
    let plain_name = |name| {
        let name = without_clone_suffix(name, |stem| symbols.contains(stem));
        without_go_shapes(name).and_then(|generic| symbols.get(&*generic).copied()).unwrap_or(name)
    };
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
                (Some(name), None) => match counterpart.filter(|_| !names[other].contains(name)) {
                    Some(counterpart) => counterpart.key_of_absent(entry, name, job),
                    None => Key::Name(name),
                },
            };
            let symbol = if key == Key::Unmatched { None } else { name };
            let costs = sides.each_ref().map(|side| side.as_ref().map(|_| Costs::default()));
            let row = rows.entry(key).or_insert(Match { event, symbol, copies: Default::default(), costs });
            if entry.real_name().is_some() {
                row.symbol = symbol;
            }
            row.copies[side].push(entry.id);
            row.costs[side].get_or_insert_default().absorb(entry.costs);
        }
    }
    rows.into_values().collect()
}
