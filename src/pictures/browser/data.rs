//! The JSON that the page shows. script/types.js describes it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use perfql_base::stacks::{FunctionId, Functions};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::Queries;
use super::collected::{Activity, Collected, Numbering, View};
use super::costs::{FunctionCost, Profile};
use super::listings::{Listing, Listings};
use super::sources::Sources;
use crate::columns::unknown_in;
use crate::text::{brief, printable};
use crate::units::Unit;

const MAX_NAME_CHARACTERS: usize = 2000;

/// How much a page holds of a large profile. All its views share these.
#[derive(Clone, Copy)]
pub struct Limits {
    functions: usize,
    spans: usize,
    instructions: usize,
    source_lines: usize,
}

impl Limits {
    pub const FULL: Self = Self { functions: 24_000, spans: 160_000, instructions: 90_000, source_lines: 80_000 };

    pub fn halved(self) -> Option<Self> {
        const FEWEST_FUNCTIONS: usize = 100;
        let Self { functions, spans, instructions, source_lines } = self;
        let half = Self {
            functions: functions / 2,
            spans: spans / 2,
            instructions: instructions / 2,
            source_lines: source_lines / 2,
        };
        (half.functions >= FEWEST_FUNCTIONS).then_some(half)
    }
}

/// What kind of code a binary holds, by the name that `dso` gives it.
fn kind_of(dso: Option<&str>) -> &'static str {
    match dso {
        None => "unknown",
        Some("[vdso]" | "[vsyscall]" | "[uprobes]") => "library",
        Some(dso) if ["[heap", "[stack", "[anon"].iter().any(|memory| dso.starts_with(memory)) => "unknown",
        Some(dso) if dso.starts_with('[') || dso.starts_with("vmlinux") => "kernel",
        Some(dso) if dso.starts_with("perf-") && dso.ends_with(".map") || dso.starts_with("jitted-") => "jit",
        Some(dso) if dso.ends_with(".so") || dso.contains(".so.") => "library",
        Some(_) => "program",
    }
}

struct Builder<'a> {
    collected: &'a Collected,
    /// Names and paths, which the rest refers to by number.
    texts: Numbering<String>,
    /// For each profile and function that the page has: its share of the profile, and its costs.
    shown: Vec<(f64, &'a FunctionCost)>,
}

pub fn json(
    collected: &Collected,
    profiles: &[Vec<Profile>],
    listings: &Listings,
    queries: &Queries,
    limits: Limits,
) -> Value {
    let mut builder = Builder { collected, texts: Numbering::default(), shown: Vec::new() };
    let count = profiles.iter().map(Vec::len).sum::<usize>();
    let each = Limits { functions: limits.functions.div_ceil(count), spans: limits.spans.div_ceil(count), ..limits };
    let mut views = Vec::new();
    for (view, profiles) in collected.views.iter().zip(profiles) {
        let (label, condition) = describe(view, &collected.views);
        let unit = Unit::of_event(&view.event);
        let profiles: Vec<Value> = profiles.iter().map(|profile| builder.profile(profile, each)).collect();
        views
            .push(json!({"label": label, "condition": condition, "multiples": unit.multiples(), "profiles": profiles}));
    }
    builder.shown.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (sources, listings) = (builder.sources(limits.source_lines), builder.listings(listings, limits.instructions));
    json!({
        "definitions": queries.definitions,
        "samples": queries.samples,
        "views": views,
        "sources": sources,
        "listings": listings,
        "texts": builder.texts.values,
    })
}

/// What the page calls a view, and the SQL that selects its samples.
fn describe(view: &View, all: &[View]) -> (String, String) {
    let event = printable(&view.event);
    let of_event = format!("event = '{}'", view.event.replace('\'', "''"));
    let has_states = all.iter().any(|other| other.event == view.event && other.activity != Activity::Unknown);
    match view.activity {
        Activity::Running => ("On CPU".into(), format!("{of_event} AND state = 'running'")),
        Activity::Waiting => ("Off CPU".into(), format!("{of_event} AND state <> 'running'")),
        Activity::Unknown if has_states => ("Unknown state".into(), format!("{of_event} AND state IS NULL")),
        Activity::Unknown => (event.into(), of_event),
    }
}

impl<'a> Builder<'a> {
    fn text(&mut self, text: &str) -> u32 {
        self.texts.number(printable(text).chars().take(MAX_NAME_CHARACTERS).collect())
    }

    fn profile(&mut self, profile: &'a Profile, limits: Limits) -> Value {
        let functions = self.collected.functions(profile.inlining);
        let cutoff = profile.tree.cutoff(limits.spans);
        let spans = profile.tree.spans_above(cutoff, functions);

        // Those in the flame graph, and the costliest by each measure.
        let mut ranked: Vec<(FunctionId, &FunctionCost)> =
            profile.functions.iter().map(|(id, cost)| (*id, cost)).collect();
        let mut kept: BTreeSet<FunctionId> = spans.iter().map(|span| span.function).collect();
        ranked.sort_by_key(|(id, costs)| (Reverse(costs.cost.total), functions.sort_key(*id)));
        kept.extend(ranked.iter().take(limits.functions / 2).map(|(id, _)| *id));
        ranked.sort_by_key(|(_, costs)| Reverse(costs.cost.own));
        kept.extend(ranked.iter().take(limits.functions / 2).map(|(id, _)| *id));
        ranked.retain(|(id, _)| kept.contains(id));

        let positions: FxHashMap<FunctionId, usize> = ranked.iter().map(|(id, _)| *id).zip(0..).collect();
        let rows: Vec<Value> =
            ranked.iter().map(|(id, costs)| self.function(*id, costs, functions, &positions)).collect();
        // Callers matter too, but less than the code that ran.
        let share =
            |costs: &FunctionCost| (costs.cost.own as f64 + costs.cost.total as f64 / 100.0) / profile.whole as f64;
        self.shown.extend(ranked.iter().map(|(_, costs)| (share(costs), *costs)));
        let spans = spans
            .iter()
            .map(|span| json!([positions[&span.function], span.depth, span.total, u8::from(span.is_inlined)]));
        json!({
            "whole": profile.whole,
            "functions": rows,
            "leftOut": profile.functions.len() - ranked.len(),
            "spans": spans.collect::<Vec<_>>(),
            "cutoff": cutoff,
        })
    }

    fn function(
        &mut self,
        id: FunctionId,
        costs: &FunctionCost,
        functions: &Functions,
        positions: &FxHashMap<FunctionId, usize>,
    ) -> Value {
        // The functions that the page leaves out are one row, without a position.
        let neighbours = |sums: &FxHashMap<FunctionId, i64>| {
            let mut rows = BTreeMap::<Option<usize>, i64>::new();
            for (other, sum) in sums {
                let row = rows.entry(positions.get(other).copied()).or_default();
                *row = row.saturating_add(*sum);
            }
            Vec::from_iter(rows)
        };
        let (symbol, dso) = (functions.symbol(id), functions.file(id));
        let name = symbol.map_or_else(|| unknown_in(dso), String::from);
        let mut lines = Vec::new();
        for (&(file, line), cost) in BTreeMap::from_iter(&costs.lines) {
            let file = self.text(self.collected.places().text(Some(file)).unwrap_or_default());
            lines.push(json!([file, line, cost.own, cost.total]));
        }
        let instructions = BTreeMap::from_iter(&costs.instructions).into_iter();
        let instructions =
            instructions.map(|((listing, position), cost)| json!([listing, position, cost.own, cost.total]));
        json!({
            "name": self.text(&name),
            "brief": self.text(&brief(&name)),
            "isNamed": symbol.is_some(),
            "dso": self.text(dso.unwrap_or_default()),
            "kind": kind_of(dso),
            "address": functions[id].address.map(|address| format!("{address:#x}")),
            "definedIn": functions.source_file(id).map(|file| self.text(file)),
            "self": costs.cost.own,
            "total": costs.cost.total,
            "callers": neighbours(&costs.callers),
            "callees": neighbours(&costs.callees),
            "lines": lines,
            "instructions": instructions.collect::<Vec<_>>(),
        })
    }

    /// The costliest functions get their source first.
    fn sources(&self, most_lines: usize) -> Value {
        let (mut sources, places) = (Sources::default(), self.collected.places());
        let mut is_here = FxHashMap::default();
        for &(file, line) in self.shown.iter().flat_map(|(_, costs)| costs.lines.keys()) {
            let path = places.text(Some(file)).unwrap_or_default();
            if sources.line_count < most_lines
                && *is_here.entry(file).or_insert_with(|| std::path::Path::new(path).is_file())
            {
                sources.want(path, line);
            }
        }
        sources.json(self.collected)
    }

    /// By their positions. The costliest functions get theirs first.
    fn listings(&mut self, listings: &Listings, most_instructions: usize) -> BTreeMap<u32, Value> {
        let (mut room, mut kept) = (most_instructions, BTreeMap::new());
        let mut order = Numbering::default();
        for &(listing, _) in self.shown.iter().flat_map(|(_, costs)| costs.instructions.keys()) {
            order.number(listing);
        }
        for number in order.values {
            let listing = &listings.all[number as usize];
            if let Some(left) = room.checked_sub(listing.instructions.len()) {
                room = left;
                kept.insert(number, self.listing(listing));
            }
        }
        kept
    }

    fn listing(&mut self, listing: &Listing) -> Value {
        let mut rows = Vec::new();
        for instruction in &listing.instructions {
            let (file, line) = instruction.line.as_ref().map(|(file, line)| (self.text(file), *line)).unzip();
            let callee = instruction.callee.as_ref().map(|callee| self.text(callee));
            let address = format!("{:x}", instruction.address);
            rows.push(json!([
                instruction.position,
                address,
                instruction.assembly,
                instruction.block,
                file,
                line,
                callee
            ]));
        }
        let start = listing.instructions.first().map_or(0, |first| first.address);
        json!({
            "name": self.text(&listing.name),
            "file": printable(&listing.file),
            "start": format!("{start:#x}"),
            "rows": rows,
        })
    }
}
