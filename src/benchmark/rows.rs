//! The rows of `benchmark`.

use arrow::array::ArrayRef;
use perfql_base::Value;
use perfql_base::columns::{Cell, Columns, Provenance};
use perfql_code::inputs::{ARGUMENT_REGISTERS, Slot};

use super::request::{Request, Setting};

/// The samples of one target in one setting.
#[derive(Clone, Debug)]
pub struct Series {
    pub file: Option<String>,
    pub build_id: Option<String>,
    pub name: String,
    /// The target's position in the call's list.
    pub position: usize,
    pub setting: Setting,
    pub inputs: Option<String>,
    pub method: &'static str,
    pub shape: Shape,
    pub seed: i64,
    pub event_passes: usize,
    pub rejected: usize,
    /// The share of the canary's slowdown that the target showed too, if the canary varied enough to tell.
    pub sensitivity: Option<f64>,
    /// For each event.
    pub sources: Vec<Option<&'static str>>,
    pub samples: Vec<Sample>,
}

/// How many calls make a sample. It is the mean of `windows` timings, each of `trips` times `copies` calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub copies: u64,
    pub trips: u64,
    pub windows: u64,
}

impl Shape {
    pub const ONE_CALL: Self = Self { copies: 1, trips: 1, windows: 1 };

    pub fn calls(&self) -> u64 {
        self.copies * self.trips
    }
}

#[derive(Clone, Debug)]
pub struct Sample {
    pub run: usize,
    pub cpu: usize,
    pub operations: u64,
    pub windows: u64,
    pub ghz: f64,
    /// Cycles for each of the canary's adds.
    pub canary: Option<f64>,
    /// For each event.
    pub values: Vec<Option<f64>>,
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
            request.iterations.unwrap_or(row.series.shape.trips * row.series.shape.windows) as i64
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
                .column("cpu", |row| row.sample.cpu as i64)
                .column("backend", |row| state(row).backend.name())
                .column("method", |row| row.series.method)
                .column("copies", |row| row.series.shape.copies as i64)
                .column("trips", |row| row.series.shape.trips as i64)
                .column("windows", |row| row.sample.windows as i64)
                .column("passes", |row| row.series.event_passes as i64)
                .column("seed", |row| row.series.seed)
                .column("position", |row| row.series.position as i64)
                .column("ghz", |row| row.sample.ghz)
                .column("canary", |row| row.sample.canary)
                .column("sensitivity", |row| row.series.sensitivity)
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
    table.provenance(provenance)
}

/// The six argument registers, then each key that is not spelled as one of them.
fn data_fields<'a>(request: &Request, rows: &'a [Row<'a>], mut fields: Columns<'a, Row<'a>>) -> Columns<'a, Row<'a>> {
    let keys = request.data.as_ref().map_or(&[][..], |data| &data.keys);
    let column = |index: usize| {
        let example = request.data.as_ref().map_or(&Value::Null, |data| &data.values[index][0]);
        value_array(example, rows.iter().map(|row| &row.series.setting.data[index].1))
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

fn value_array<'a>(example: &Value, values: impl Iterator<Item = &'a Value>) -> ArrayRef {
    fn array<'a, T: Cell>(values: impl Iterator<Item = &'a Value>, cell: fn(&'a Value) -> T) -> ArrayRef {
        T::array(values.map(cell).collect())
    }
    match example {
        Value::Text(_) => array(values, |value| if let Value::Text(text) = value { Some(text.as_str()) } else { None }),
        Value::Bytes(_) => array(values, |value| if let Value::Bytes(bytes) = value { Some(&bytes[..]) } else { None }),
        Value::Double(_) | Value::Float(_) => array(values, |value| match *value {
            Value::Double(number) => Some(number),
            Value::Float(number) => Some(f64::from(number)),
            _ => None,
        }),
        _ => array(values, |value| if let Value::Integer(number) = value { Some(*number as i64) } else { None }),
    }
}
