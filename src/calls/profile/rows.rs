//! Calls as rows: one for each, or one for each site.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use perfql_base::columns::{Cell, Columns, Provenance};
use perfql_base::event_set::EventSet;
use perfql_base::{Output, Result};

use super::call_stack::{Call, Ending, Sink};
use super::install::Site;
use crate::channels::Channels;

/// What a table of calls is built from.
pub struct Table<'a> {
    pub events: &'a EventSet,
    /// `None` while only the schema is wanted.
    pub channels: Option<&'a Channels>,
    pub sites: &'a [Site],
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

    fn with_values<Row>(
        &self,
        columns: Wanted<'a, Row>,
        inclusive: fn(&Row) -> &[f64],
        exclusive: fn(&Row) -> &[f64],
    ) -> Columns<'a, Row> {
        let mut columns = self.event_columns(columns, inclusive).0;
        if (self.wants)("exclusive") {
            columns = columns.nested("exclusive", |fields| self.event_columns(Wanted(fields, &|_| true), exclusive).0);
        }
        let has_provenance = Provenance::COLUMNS.into_iter().any(self.wants);
        if has_provenance { columns.provenance(self.provenance) } else { columns }
    }

    fn of_calls<const N: usize>(&self, rows: &'a [Ended<N>]) -> Columns<'a, Ended<N>> {
        let nanoseconds_per_tick = self.channels.map_or(0.0, |channels| channels.nanoseconds_per_tick);
        let columns = self
            .site_columns(rows, |row| row.call.site)
            .column("pid", |row| i64::from(row.thread.0))
            .column("tid", |row| i64::from(row.thread.1))
            .column("call_id", |row| row.call.id)
            .column("parent_id", |row| Some(row.call.parent).filter(|parent| *parent != 0))
            .column("depth", |row| i64::from(row.call.depth))
            .column("start", |row| {
                (row.call.start.saturating_sub(self.launched_at) as f64 * nanoseconds_per_tick) as i64
            })
            .column("ended_by", |row| match row.ending {
                Ending::Return => "return",
                Ending::Unwind => "unwind",
                Ending::Jump => "jump",
                Ending::Exit => "exit",
            });
        self.with_values(columns, |row| &row.call.inclusive, |row| &row.call.exclusive)
    }

    fn of_totals<const N: usize>(&self, rows: &'a [Total<N>]) -> Columns<'a, Total<N>> {
        let columns = self.site_columns(rows, |row| row.site).column("calls", |row| row.calls);
        self.with_values(columns, |row| &row.inclusive, |row| &row.exclusive)
    }
}

pub fn schema(events: &EventSet, summary: bool) -> SchemaRef {
    let table = Table {
        events,
        channels: None,
        sites: &[],
        provenance: &Provenance::default(),
        launched_at: 0,
        wants: &|_| true,
    };
    if summary { table.of_totals::<1>(&[]).schema() } else { table.of_calls::<1>(&[]).schema() }
}

struct Ended<const N: usize> {
    call: Call<N>,
    ending: Ending,
    thread: (i32, i32),
}

#[derive(Clone, Copy)]
struct Total<const N: usize> {
    site: u32,
    calls: i64,
    inclusive: [f64; N],
    exclusive: [f64; N],
}

/// The calls that have ended and have yet to be emitted.
pub struct Collected<const N: usize> {
    calls: Vec<Ended<N>>,
    /// By site, for a summary.
    totals: Option<Vec<Total<N>>>,
    /// By site: whether a call was measured only up to a tail call.
    pub cut_short: Vec<bool>,
}

impl<const N: usize> Sink<N> for Collected<N> {
    #[inline(always)]
    fn call(&mut self, call: &Call<N>, ending: Ending, thread: (i32, i32)) {
        if ending == Ending::Jump {
            self.cut_short[call.site as usize] = true;
        }
        let Some(totals) = &mut self.totals else { return self.calls.push(Ended { call: *call, ending, thread }) };
        let total = &mut totals[call.site as usize];
        total.calls += 1;
        for channel in 0..N {
            total.exclusive[channel] += call.exclusive[channel];
            total.inclusive[channel] += if call.is_recursive { 0.0 } else { call.inclusive[channel] };
        }
    }
}

impl<const N: usize> Collected<N> {
    pub fn new(sites: usize, summary: bool) -> Self {
        let totals = (0..sites as u32).map(|site| Total { site, calls: 0, inclusive: [0.0; N], exclusive: [0.0; N] });
        Self { calls: Vec::new(), totals: summary.then(|| totals.collect()), cut_short: vec![false; sites] }
    }

    pub fn waiting(&self) -> usize {
        self.calls.len()
    }

    pub fn emit_calls(&mut self, table: &Table, output: &mut dyn Output) -> Result<()> {
        if !self.calls.is_empty() {
            output.emit(table.of_calls(&self.calls).into_batch()?)?;
        }
        self.calls.clear();
        Ok(())
    }

    /// The costliest first.
    pub fn summary(&self, table: &Table) -> Result<Option<RecordBatch>> {
        let Some(totals) = &self.totals else { return Ok(None) };
        let mut called: Vec<Total<N>> = totals.iter().filter(|total| total.calls > 0).copied().collect();
        called.sort_by(|a, b| b.exclusive[0].max(0.0).total_cmp(&a.exclusive[0].max(0.0)));
        table.of_totals(&called).into_batch().map(Some)
    }
}
