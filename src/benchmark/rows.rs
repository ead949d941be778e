//! The rows of `benchmark`.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryViewArray, StringViewArray, UInt32Array};
use arrow::compute::take;
use perfql_base::Value;
use perfql_base::columns::{Cell, Columns, Provenance};
use perfql_code::inputs::{ARGUMENT_REGISTERS, Slot, file_of};
use perfql_method::Shape;

use crate::request::{Request, Setting};

/// The samples of one target in one setting.
#[derive(Clone, Debug)]
pub struct Series {
    pub file: Option<String>,
    pub build_id: Option<String>,
    pub name: String,
    /// Which function of a suite it is.
    pub symbol: Option<String>,
    pub code_hash: Option<u64>,
    /// The target's position in the call's list.
    pub position: usize,
    pub setting: Setting,
    pub inputs: Option<String>,
    pub method: &'static str,
    /// `None` for calls that were timed in place.
    pub shape: Option<Shape>,
    pub seed: Option<i64>,
    pub event_passes: usize,
    pub rejected: usize,
    /// The share of the canary's slowdown that the target showed too, if the canary varied enough to tell.
    pub sensitivity: Option<f64>,
    /// Whether its slow calls are its own, so that the rows must be judged by their mean.
    pub is_stateful: bool,
    /// For each event.
    pub sources: Vec<Option<&'static str>>,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub run: usize,
    pub cpu: Option<usize>,
    /// The program's thread that made the calls, if they were timed in place.
    pub thread: Option<i32>,
    /// The number of the real call, or of the first of them.
    pub call: Option<u64>,
    pub operations: u64,
    pub windows: u64,
    pub ghz: f64,
    /// Cycles for each of the canary's adds.
    pub canary: Option<f64>,
    /// For each event.
    pub values: Vec<Option<f64>>,
    /// For each event, what a replayed call took in its program. It is empty for any other.
    pub in_place: Vec<Option<f64>>,
}

pub struct Row<'a> {
    series: &'a Series,
    number: usize,
    sample: &'a Sample,
}

impl Series {
    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.samples.iter().enumerate().map(|(number, sample)| Row { series: self, number, sample })
    }
}

pub fn columns<'a>(request: &Request, rows: &'a [Row<'a>], provenance: &Provenance) -> Columns<'a, Row<'a>> {
    let state = |row: &Row| row.series.setting.state;
    let mut table = Columns::of(rows)
        .column("file", |row| row.series.file.as_deref())
        .column("build_id", |row| row.series.build_id.as_deref())
        .column("name", |row| row.series.name.as_str())
        .column("mode", |row| row.series.setting.mode.name())
        .column("iterations", |row| {
            row.series.shape.map(|shape| request.iterations.unwrap_or(shape.trips * shape.windows) as i64)
        })
        .column("samples", |row| row.series.samples.len() as i64)
        .column("operations", |row| row.sample.operations as i64)
        .column("run", |row| row.sample.run as i64)
        .column("sample", |row| row.number as i64)
        .column("rejected", |row| row.series.rejected as i64)
        .nested("config", |config| {
            config
                .column("dcache", |row| state(row).dcache.name())
                .column("icache", |row| state(row).icache.name())
                .column("dtlb", |row| state(row).dtlb.name())
                .column("itlb", |row| state(row).itlb.name())
                .column("branch", |row| state(row).branch.name())
                .column("code", |row| state(row).code.map(|alignment| alignment as i64))
                .column("backend", |row| state(row).backend.name())
                .column("cpu", |row| state(row).cpu.map(|cpu| cpu as i64))
                .column("numa", |row| state(row).numa.map(|node| node as i64))
                .column("priority", |row| state(row).priority.map(i64::from))
                .column("seed", |row| state(row).seed)
        })
        .nested("harness", |harness| {
            harness
                .column("cpu", |row| row.sample.cpu.map(|cpu| cpu as i64))
                .column("backend", |row| state(row).backend.name())
                .column("method", |row| row.series.method)
                .column("copies", |row| row.series.shape.map(|shape| shape.copies as i64))
                .column("trips", |row| row.series.shape.map(|shape| shape.trips as i64))
                .column("windows", |row| row.sample.windows as i64)
                .column("passes", |row| row.series.event_passes as i64)
                .column("seed", |row| row.series.seed)
                .column("position", |row| row.series.position as i64)
                .column("ghz", |row| row.sample.ghz)
                .column("canary", |row| row.sample.canary)
                .column("sensitivity", |row| row.series.sensitivity)
                .column("stateful", |row| row.series.is_stateful)
                .column("tid", |row| row.sample.thread.map(i64::from))
                .column("code_hash", |row| row.series.code_hash.map(|hash| format!("{hash:016x}")))
        })
        .nested("data", |data| data_fields(request, rows, data))
        .column("inputs", |row| row.series.inputs.as_deref())
        .nested("source", |sources| {
            let events = request.events.shown.iter().enumerate();
            events
                .fold(sources, |sources, (index, event)| sources.column(&event.column, |row| row.series.sources[index]))
        });
    for (index, event) in request.events.shown.iter().enumerate() {
        table = table.column(&event.column, |row| row.sample.values[index]);
    }
    table = table.provenance(provenance).column("call", |row| row.sample.call.map(|call| call as i64)).nested(
        "in_place",
        |in_place| {
            let events = request.events.shown.iter().enumerate();
            events.fold(in_place, |fields, (index, event)| {
                fields.column(&event.column, |row| *row.sample.in_place.get(index)?)
            })
        },
    );
    if request.is_suite() { table.column("symbol", |row| row.series.symbol.as_deref()) } else { table }
}

/// The six argument registers, then each key that is not spelled as one of them.
fn data_fields<'a>(request: &Request, rows: &'a [Row<'a>], mut fields: Columns<'a, Row<'a>>) -> Columns<'a, Row<'a>> {
    let keys = request.data.as_ref().map_or(&[][..], |data| &data.keys);
    let column = |index: usize| {
        let values = request.data.as_ref().map_or(&[][..], |data| &data.values[index]);
        value_array(values, rows.iter().map(|row| &row.series.setting.data[index].1))
    };
    let names = ARGUMENT_REGISTERS.map(|register| format!("{register:?}").to_lowercase());
    for (register, name) in ARGUMENT_REGISTERS.iter().zip(&names) {
        fields = match keys.iter().position(|key| key.slot.overlaps(&Slot::Register(*register))) {
            Some(index) => fields.array(name, column(index)),
            None => fields.column(name, |_| None::<i64>),
        };
    }
    let others = keys.iter().enumerate().filter(|(_, key)| !names.contains(&key.spelling));
    others.fold(fields, |fields, (index, key)| fields.array(&key.spelling, column(index)))
}

/// Above this many bytes, a value is not copied into each row. The rows are then views of one copy.
const LONGEST_COPIED: usize = 4096;

/// The column of one key. `all` are the values that it takes, which have one type, and `rows` has one of them each.
fn value_array<'a>(all: &'a [Arc<Value>], rows: impl Iterator<Item = &'a Arc<Value>>) -> ArrayRef {
    let text =
        |value: &'a Arc<Value>| if let Value::Text(text) = &**value { Some(text.as_str()) } else { file_of(value) };
    let is_long = all.iter().any(|value| value.contents().len() > LONGEST_COPIED);
    let distinct: ArrayRef = match all.first().map(Arc::as_ref) {
        Some(Value::Text(_)) if is_long => Arc::new(all.iter().map(text).collect::<StringViewArray>()),
        Some(Value::Bytes(_)) if is_long => {
            Arc::new(BinaryViewArray::from_iter_values(all.iter().map(|value| value.contents())))
        }
        Some(Value::Text(_) | Value::Struct(_)) => Cell::array(all.iter().map(text).collect()),
        Some(Value::Bytes(_)) => Cell::array(all.iter().map(|value| value.contents()).collect()),
        Some(Value::Double(_) | Value::Float(_)) => {
            let number = |value: &Arc<Value>| match **value {
                Value::Double(number) => Some(number),
                Value::Float(number) => Some(f64::from(number)),
                _ => None,
            };
            Cell::array(all.iter().map(number).collect())
        }
        _ => {
            let number =
                |value: &Arc<Value>| if let Value::Integer(number) = **value { Some(number as i64) } else { None };
            Cell::array(all.iter().map(number).collect())
        }
    };
    let positions: HashMap<*const Value, u32> = all.iter().map(Arc::as_ptr).zip(0..).collect();
    let indices: UInt32Array = rows.map(|value| positions.get(&Arc::as_ptr(value)).copied()).collect();
    take(&distinct, &indices, None)
        .unwrap_or_else(|_| arrow::array::new_null_array(distinct.data_type(), indices.len()))
}
