//! A whole result as cells of text, for the formats that people read.

use std::io::{self, Write};

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use perfql::{EventTotals, Units};
use perfql_base::columns::flat_columns;
use perfql_base::units::Unit;

use super::{Encoder, Format, Look, Screen, costs, flat_names, values};

pub struct Grid {
    pub columns: Vec<Column>,
    /// How many rows the columns hold, and how many the result has.
    pub shown: usize,
    pub total: usize,
    pub screen: Option<Screen>,
}

pub struct Column {
    pub name: String,
    pub is_number: bool,
    pub cells: Vec<String>,
    /// On a page, the exact values behind the rounded cells.
    pub exact: Vec<String>,
    /// Every row of the result, shown or not, has one value.
    pub is_constant: bool,
}

pub type Layout = fn(&Grid, &mut dyn Write) -> io::Result<()>;

struct Gathered {
    name: String,
    unit: Option<Unit>,
    /// A struct's field is hidden until it has a value.
    is_visible: bool,
    is_constant: bool,
    chunks: Vec<ArrayRef>,
}

pub struct Gatherer {
    columns: Vec<Gathered>,
    total: usize,
    event_totals: EventTotals,
    is_page: bool,
    screen: Option<Screen>,
    layout: Layout,
}

impl Gatherer {
    pub fn new(schema: &SchemaRef, units: &Units, totals: &EventTotals, look: Look, layout: Layout) -> Self {
        let column = |name: String| {
            let is_field = schema.column_with_name(&name).is_none();
            let unit = Unit::spelled_in(&name).or(units.get(&name).copied());
            Gathered { name, unit, is_visible: !is_field, is_constant: true, chunks: Vec::new() }
        };
        let is_page = look.format == Format::Html;
        let screen = look.screen.filter(|_| !is_page);
        Self {
            columns: flat_names(schema).into_iter().map(column).collect(),
            total: 0,
            event_totals: totals.clone(),
            is_page,
            screen,
            layout,
        }
    }

    /// The event of each row that is shown, where that is known.
    fn events(&self) -> Result<Vec<Option<String>>, ArrowError> {
        let Some(column) = self.columns.iter().find(|column| column.name == "event") else {
            return Ok(vec![self.event_totals.only_event(); self.total.min(self.limit())]);
        };
        Ok(values::exact(&column.chunks, &column.name)?.into_iter().map(Some).collect())
    }

    fn limit(&self) -> usize {
        self.screen.map_or(usize::MAX, |screen| screen.rows)
    }
}

impl Encoder for Gatherer {
    fn write(&mut self, batch: &RecordBatch, _: &mut dyn Write) -> io::Result<()> {
        let room = self.limit().saturating_sub(self.total).min(batch.num_rows());
        for (column, (_, array)) in self.columns.iter_mut().zip(flat_columns(batch).map_err(io::Error::other)?) {
            column.is_visible |= array.logical_null_count() < array.len();
            column.chunks.extend((room > 0).then(|| array.slice(0, room)));
            if let Some(first) = column.chunks.first().filter(|_| column.is_constant && self.screen.is_some()) {
                let first = arrow::array::Scalar::new(first.slice(0, 1));
                let differs = arrow::compute::kernels::cmp::distinct(&array, &first);
                column.is_constant = differs.is_ok_and(|differs| differs.true_count() == 0);
            }
        }
        self.total += batch.num_rows();
        Ok(())
    }

    fn finish(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let shows_all = self.total == 0 || self.columns.iter().all(|column| !column.is_visible);
        let column = |Gathered { name, unit, chunks, is_constant, .. }: &Gathered| {
            let is_number = chunks.first().is_some_and(|array| array.data_type().is_numeric());
            let exact = if self.is_page && is_number { values::exact(chunks, name)? } else { Vec::new() };
            let cells = match self.is_page || self.screen.is_some() {
                true if *unit == Some(Unit::Periods) => costs::readable(chunks, &self.events()?, &self.event_totals)?,
                true => values::readable(chunks, name, *unit)?,
                false => values::exact(chunks, name)?,
            };
            Ok(Column { name: name.clone(), is_number, cells, exact, is_constant: *is_constant })
        };
        let columns: Result<_, ArrowError> =
            self.columns.iter().filter(|column| column.is_visible || shows_all).map(column).collect();
        let (shown, total) = (self.total.min(self.limit()), self.total);
        (self.layout)(&Grid { columns: columns.map_err(io::Error::other)?, shown, total, screen: self.screen }, out)
    }
}

impl Grid {
    /// Says so if rows were left out.
    pub fn row_note(&self) -> Option<String> {
        let Self { shown, total, .. } = self;
        (shown < total)
            .then(|| format!("The first {shown} of {total} rows. .rows N shows more; a file or pipe gets all."))
    }
}
