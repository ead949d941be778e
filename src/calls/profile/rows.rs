//! Calls as rows: one for each, or one for each site.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use perfql_base::columns::{Cell, Columns, Provenance};
use perfql_base::event_set::EventSet;

use super::call::{ARGUMENTS, Call, Ending, Spent};
use super::values::{Caller, Integers};
use crate::Site;
use crate::channels::Channels;

pub struct Ended<const N: usize> {
    pub call: Call<N>,
    pub ending: Ending,
    pub thread: (i32, i32),
    pub caller: Option<Arc<Caller>>,
}

/// All the calls of one site.
#[derive(Clone, Copy)]
pub struct Total<const N: usize> {
    pub site: u32,
    pub calls: u64,
    pub inclusive: Spent<N>,
    pub exclusive: Spent<N>,
}

/// A row of a summary.
pub struct Summed<const N: usize> {
    pub total: Total<N>,
    /// Of the inclusive times, and of the exclusive. A channel that is no time has NaN.
    pub uncertainties: [[f64; N]; 2],
}

/// What a table of calls is built from.
pub struct Table<'a> {
    pub events: &'a EventSet,
    /// `None` while only the schema is wanted.
    pub channels: Option<&'a Channels>,
    pub sites: &'a [Site],
    /// For each site, if the rows have arguments.
    pub integers: Option<&'a [Integers]>,
    pub provenance: &'a Provenance,
    pub launched_at: u64,
    pub wants: &'a dyn Fn(&str) -> bool,
}

/// Adds only the columns that the statement reads.
struct Wanted<'a, Row>(Columns<'a, Row>, &'a dyn Fn(&str) -> bool);

impl<'a, Row> Wanted<'a, Row> {
    fn column<T: Cell>(self, name: &str, cell: impl FnMut(&'a Row) -> T) -> Self {
        if self.1(name) { Self(self.0.column(name, cell), self.1) } else { self }
    }

    fn nested(self, name: &str, build: impl FnOnce(Self) -> Self) -> Self {
        if self.1(name) { Self(self.0.nested(name, |fields| build(Wanted(fields, &|_| true)).0), self.1) } else { self }
    }

    fn with_provenance(self, provenance: &Provenance) -> Columns<'a, Row> {
        if Provenance::COLUMNS.into_iter().any(self.1) { self.0.provenance(provenance) } else { self.0 }
    }
}

impl<'a> Table<'a> {
    fn site_columns<Row>(&self, rows: &'a [Row], site: impl Fn(&Row) -> u32) -> Wanted<'a, Row> {
        let site = |row| &self.sites[site(row) as usize];
        Wanted(Columns::of(rows), self.wants)
            .column("file", |row| &*site(row).file)
            .column("address", |row| site(row).address.0)
            .column("name", |row| site(row).name.as_str())
            .column("symbol", |row| site(row).symbol.as_deref())
    }

    fn event_columns<Row>(&self, mut columns: Wanted<'a, Row>, readings: impl Fn(&Row) -> &[f64]) -> Wanted<'a, Row> {
        let count = |event: usize, row| self.channels?.value(event, readings(row));
        let is_derived = self.events.counted.len() > self.events.shown.len();
        for (at, event) in self.events.shown.iter().enumerate() {
            let derive = |row| {
                self.events.derive(&(0..self.events.counted.len()).map(|event| count(event, row)).collect::<Vec<_>>())
                    [at]
            };
            columns = columns.column(&event.column, |row| if is_derived { derive(row) } else { count(at, row) });
        }
        columns
    }

    fn value_columns<const N: usize>(&self, columns: Wanted<'a, Ended<N>>) -> Wanted<'a, Ended<N>> {
        let Some(integers) = self.integers else { return columns };
        let typed = |row: &Ended<N>, position: usize, register: u64| {
            integers[row.call.site as usize][position].map(|integer| integer.in_register(register))
        };
        let argument = |fields: Wanted<'a, Ended<N>>, position: usize| {
            let name = format!("arg{position}");
            fields.column(&name, |row| typed(row, position, row.call.values.as_ref()?.arguments[position]))
        };
        columns
            .nested("data", |fields| (0..ARGUMENTS).fold(fields, argument))
            .column("result", |row| typed(row, ARGUMENTS, row.call.values.as_ref()?.result?))
            .column("stored", |row| Some(row.call.values.as_ref()?.stored? as i64))
            .nested("caller", |fields| {
                fields
                    .column("file", |row| Some(row.caller.as_ref()?.file.as_str()))
                    .column("address", |row| Some(row.caller.as_ref()?.address.0))
                    .column("symbol", |row| row.caller.as_ref()?.symbol.as_deref())
            })
    }

    pub fn of_calls<const N: usize>(&self, rows: &'a [Ended<N>]) -> Columns<'a, Ended<N>> {
        let nanoseconds_per_tick = self.channels.map_or(0.0, |channels| channels.nanoseconds_per_tick);
        let since_launch = |ticks: u64| (ticks.saturating_sub(self.launched_at) as f64 * nanoseconds_per_tick) as i64;
        let columns = self
            .site_columns(rows, |row| row.call.site)
            .column("pid", |row| i64::from(row.thread.0))
            .column("tid", |row| i64::from(row.thread.1))
            .column("call_id", |row| row.call.id)
            .column("parent_id", |row| Some(row.call.parent).filter(|parent| *parent != 0))
            .column("depth", |row| i64::from(row.call.depth))
            .column("start", |row| since_launch(row.call.start))
            .column("ended_by", |row| match row.ending {
                Ending::Return => "return",
                Ending::Unwind | Ending::UnseenUnwind => "unwind",
                Ending::Jump => "jump",
                Ending::Exit => "exit",
                Ending::Detach => "detach",
            });
        let columns = self
            .event_columns(columns, |row| &row.call.inclusive.channels)
            .nested("exclusive", |fields| self.event_columns(fields, |row| &row.call.exclusive.channels))
            .column("finish", |row| since_launch(row.call.finish));
        self.value_columns(columns).with_provenance(self.provenance)
    }

    pub fn of_totals<const N: usize>(&self, rows: &'a [Summed<N>]) -> Columns<'a, Summed<N>> {
        let columns = self.site_columns(rows, |row| row.total.site).column("calls", |row| row.total.calls as i64);
        self.event_columns(columns, |row| &row.total.inclusive.channels)
            .nested("exclusive", |fields| self.event_columns(fields, |row| &row.total.exclusive.channels))
            .nested("uncertainty", |fields| self.event_columns(fields, |row| &row.uncertainties[0]))
            .nested("exclusive_uncertainty", |fields| self.event_columns(fields, |row| &row.uncertainties[1]))
            .with_provenance(self.provenance)
    }
}

pub fn schema(events: &EventSet, summary: bool, has_arguments: bool) -> SchemaRef {
    let table = Table {
        events,
        channels: None,
        sites: &[],
        integers: has_arguments.then_some(&[]),
        provenance: &Provenance::default(),
        launched_at: 0,
        wants: &|_| true,
    };
    if summary { table.of_totals::<1>(&[]).schema() } else { table.of_calls::<1>(&[]).schema() }
}
