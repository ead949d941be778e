//! Reads rows of `benchmark`, `counting`, `profile` or a user's own table as values for one operation.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Float64Array, RecordBatch, StringArray, StructArray, UInt64Array, new_null_array,
};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Field, Float64Type, Schema};
use perfql_base::columns::{Columns, LIST_POSITION, batch_of};
use perfql_base::units::{Unit, Units};
use perfql_base::{Result, fail};
use perfql_linux::events::column_name;

use super::settings::{SETTING, Settings};

const DESCRIPTIVE: [&str; 19] = [
    "name",
    "symbol",
    "call",
    "in_place",
    "exit_code",
    LIST_POSITION,
    "measurement_id",
    "measured_at",
    "cpu_model",
    "build_id",
    "inputs",
    "source",
    "harness",
    "running",
    "operations",
    "calls",
    "run",
    "sample",
    "time",
];
/// Other columns that are not events. In CSV, a host's or a file's name may read as a number.
const NOT_EVENTS: [&str; 17] = [
    "iterations",
    "samples",
    "rejected",
    "tid",
    "pid",
    "cpu",
    "address",
    "call_id",
    "parent_id",
    "depth",
    "start",
    "finish",
    "result",
    "stored",
    "line",
    "host",
    "file",
];
/// Events that are compared only when they are named.
const ON_REQUEST: [&str; 3] = ["user_time", "system_time", "max_rss"];
/// The structs of a measurement. CSV has a dotted column for each of their fields.
const STRUCTS: [&str; 11] = [
    "config",
    "data",
    "source",
    "harness",
    "running",
    "exclusive",
    "counters",
    "in_place",
    "uncertainty",
    "exclusive_uncertainty",
    "caller",
];

/// Whether a number of this name, in the rows of a measurement, is an event's.
pub fn is_event_column(name: &str) -> bool {
    !is_descriptive(name) && !NOT_EVENTS.contains(&name)
}

fn is_descriptive(name: &str) -> bool {
    SETTING.contains(&name) || DESCRIPTIVE.contains(&name) || struct_and_field(name).is_some()
}

fn struct_and_field(name: &str) -> Option<(&str, &str)> {
    name.split_once('.').filter(|(parent, _)| STRUCTS.contains(parent))
}

/// Whether `source` or `running` has a field for this column, which only events have.
fn is_listed_as_event(schema: &Schema, column: &str) -> bool {
    ["source", "running"].into_iter().any(|parent| match schema.field_with_name(parent).map(Field::data_type) {
        Ok(DataType::Struct(fields)) => fields.find(column).is_some(),
        _ => schema.index_of(&format!("{parent}.{column}")).is_ok(),
    })
}

/// An event that is summarized or compared.
#[derive(Clone)]
pub struct Event {
    pub column: String,
    pub unit: Option<Unit>,
}

/// The events that were named, or else all that the rows have. `units` are those that the rows' source declares.
pub fn events_of(schema: &Schema, named: Option<&[String]>, units: &Units) -> Result<Vec<Event>> {
    let mut numbers = Vec::new();
    for field in schema.fields() {
        let name = field.name();
        // In a text file, an event that was never counted has no type.
        let is_number =
            field.data_type().is_numeric() || field.data_type().is_null() && is_listed_as_event(schema, name);
        if is_number && (name == "exit_code" || !is_descriptive(name)) {
            numbers.push(name.as_str());
        }
    }
    let find = |event: &String| match numbers.iter().find(|name| *name == event || **name == column_name(event)) {
        Some(name) => Ok(*name),
        None => fail!("the rows have no event '{event}'. They have: {}", numbers.join(", ")),
    };
    let columns: Vec<&str> = match named {
        Some(events) => events.iter().map(find).collect::<Result<_>>()?,
        None => numbers.iter().copied().filter(|name| is_event_column(name) && !ON_REQUEST.contains(name)).collect(),
    };
    if columns.is_empty() {
        fail!("the rows have no event; give those of benchmark, counting, profile or runs, with their columns");
    }
    let event = |column: &str| {
        // A file declares no units, but a column that is an event's has the unit of that event.
        let undeclared = || match is_listed_as_event(schema, column) {
            true => Some(Unit::counted_by(column)),
            false => Unit::of_known_event(column),
        };
        Event { column: column.into(), unit: units.get(column).copied().or_else(undeclared) }
    };
    Ok(columns.into_iter().map(event).collect())
}

/// The positions of the columns that are needed for these events.
pub fn columns_read(schema: &Schema, events: &[Event]) -> Vec<usize> {
    let is_read = |name: &str| {
        let name = struct_and_field(name).map_or(name, |(parent, _)| parent);
        is_descriptive(name) || events.iter().any(|event| event.column == name)
    };
    (0..schema.fields().len()).filter(|position| is_read(schema.field(*position).name())).collect()
}

/// The rows with a struct in place of the dotted columns that CSV made of it. It is NULL where all of those are.
fn with_structs(batch: &RecordBatch) -> Result<RecordBatch> {
    let (mut fields, mut columns) = (batch.schema_ref().fields().to_vec(), batch.columns().to_vec());
    for parent in STRUCTS {
        let mut parts = Vec::new();
        for (column, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            if let Some((_, field)) = struct_and_field(column.name()).filter(|(own, _)| *own == parent) {
                parts.push((Arc::new(Field::new(field, values.data_type().clone(), true)), Arc::clone(values)));
            }
        }
        if parts.is_empty() {
            continue;
        }
        if let Some(whole) = batch.column_by_name(parent) {
            if !whole.data_type().is_null() {
                fail!("the rows have both {parent} and {parent}.{}; select one form of it", parts[0].0.name());
            }
            let position = fields.iter().position(|field| field.name() == parent).unwrap_or_default();
            fields.remove(position);
            columns.remove(position);
        }
        let nulls: Vec<_> = parts.iter().map(|(_, values)| values.logical_nulls()).collect();
        let has_value = |row| nulls.iter().any(|nulls| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)));
        let present = (0..batch.num_rows()).map(has_value).collect();
        let (own_fields, values): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        let whole = StructArray::try_new(own_fields.into(), values, Some(present))?;
        fields.push(Arc::new(Field::new(parent, whole.data_type().clone(), true)));
        columns.push(Arc::new(whole));
    }
    Ok(batch_of(Arc::new(Schema::new(fields)), columns, batch.num_rows())?)
}

/// A value for one operation, and the row that stands for it.
#[derive(Clone, Copy)]
pub struct Observation {
    pub row: usize,
    pub value: f64,
    pub operations: f64,
}

/// The cost of one operation over all of these, however many each stands for.
pub fn mean_of_operations<'a>(observed: impl IntoIterator<Item = &'a Observation>) -> Option<f64> {
    let add =
        |(total, operations), one: &Observation| (total + one.value * one.operations, operations + one.operations);
    let (total, operations) = observed.into_iter().fold((0.0, 0.0), add);
    (operations > 0.0).then(|| total / operations)
}

/// The rows of one name in one setting, in the order in which they came.
#[derive(Clone)]
pub struct Group {
    pub name: String,
    /// Which function of a suite it is.
    pub symbol: Option<String>,
    pub setting: String,
    /// The number of the call that its rows replay.
    pub call: Option<i64>,
    /// Whether its slow rows are its own doing, so that only the mean is its cost.
    pub is_stateful: bool,
    pub rows: Vec<usize>,
}

impl Group {
    /// Says so if any of its runs ended with an exit code other than 0.
    pub fn failure(&self, exit_codes: &Float64Array) -> Option<String> {
        let codes: Vec<f64> = self.rows.iter().filter_map(|row| number_at(exit_codes, *row)).collect();
        let failed: Vec<&f64> = codes.iter().filter(|code| **code != 0.0).collect();
        let share = if failed.len() == codes.len() { "every run" } else { "some runs" };
        failed.first().map(|code| format!("{share} of '{}' failed, with exit code {code}", self.name))
    }
}

pub struct Observations(RecordBatch);

impl Observations {
    pub fn of(batch: &RecordBatch) -> Result<Self> {
        with_structs(batch).map(Self)
    }

    /// A column, or the field of one: `harness.position`.
    pub fn array(&self, path: &str) -> Option<&ArrayRef> {
        self.0.column_by_name(path).or_else(|| {
            let (column, field) = path.split_once('.')?;
            self.0.column_by_name(column)?.as_struct_opt()?.column_by_name(field)
        })
    }

    fn cast(&self, path: &str, kind: &DataType) -> ArrayRef {
        self.array(path)
            .and_then(|array| cast(array, kind).ok())
            .unwrap_or_else(|| new_null_array(kind, self.0.num_rows()))
    }

    /// All NULL if there is no such column.
    pub fn numbers(&self, path: &str) -> Float64Array {
        self.cast(path, &DataType::Float64).as_primitive::<Float64Type>().clone()
    }

    pub fn texts(&self, path: &str) -> StringArray {
        self.cast(path, &DataType::Utf8).as_string().clone()
    }

    /// What an event's value must be divided by.
    fn operations(&self) -> Vec<f64> {
        let (operations, calls) = (self.numbers("operations"), self.numbers("calls"));
        operations.iter().zip(&calls).map(|(operations, calls)| operations.or(calls).unwrap_or(1.0)).collect()
    }

    /// In the order in which each first appears. `split` names a further column that tells names apart.
    pub fn groups(&self, split: Option<&str>) -> Result<Vec<Group>> {
        let settings = Settings::of(self)?;
        let (names, splits) = (self.texts("name"), self.texts(split.unwrap_or_default()));
        let symbols = self.texts("symbol");
        let stateful = self.numbers("harness.stateful");
        let (mut groups, mut positions) = (Vec::<Group>::new(), HashMap::new());
        for row in 0..self.0.num_rows() {
            let (name, setting) = (value_at(&names, row).unwrap_or_default(), settings.at(row));
            let symbol = value_at(&symbols, row);
            let position = *positions.entry((name, symbol, setting, value_at(&splits, row))).or_insert(groups.len());
            if position == groups.len() {
                let (name, setting, call) = (name.into(), setting.into(), settings.replayed_call(row));
                groups.push(Group {
                    name,
                    symbol: symbol.map(String::from),
                    setting,
                    call,
                    is_stateful: false,
                    rows: Vec::new(),
                });
            }
            groups[position].rows.push(row);
            groups[position].is_stateful |= number_at(&stateful, row) == Some(1.0);
        }
        Ok(groups)
    }

    /// The setting columns of some rows. One that the input lacks is NULL.
    pub fn add_setting<'r, Row>(
        &self,
        mut columns: Columns<'r, Row>,
        rows: impl Iterator<Item = usize>,
    ) -> Result<Columns<'r, Row>> {
        let indices: UInt64Array = rows.map(|row| row as u64).collect();
        for name in SETTING {
            let array = self.array(name).map(|array| take(array, &indices, None)).transpose()?;
            columns = columns.array(name, array.unwrap_or_else(|| new_null_array(&DataType::Utf8, indices.len())));
        }
        Ok(columns)
    }

    pub fn event(&self, name: &str) -> EventValues {
        let running = self.array("running");
        EventValues {
            values: self.numbers(name),
            sources: self.texts(&format!("source.{name}")),
            operations: self.operations(),
            is_part: (0..self.0.num_rows()).map(|row| running.is_some_and(|running| running.is_valid(row))).collect(),
            is_elapsed: name == "duration_time",
            is_peak: name == "max_rss",
            measurements: self.texts("measurement_id"),
            runs: self.numbers("run"),
            times: self.numbers("time"),
        }
    }
}

pub fn value_at(texts: &StringArray, row: usize) -> Option<&str> {
    texts.is_valid(row).then(|| texts.value(row))
}

pub fn number_at(numbers: &Float64Array, row: usize) -> Option<f64> {
    numbers.is_valid(row).then(|| numbers.value(row))
}

/// Which process a row came from: its measurement, and its run. A row that has neither stands alone.
pub type ProcessKey<'a> = (Option<&'a str>, Option<i64>, usize);

pub struct EventValues {
    values: Float64Array,
    pub sources: StringArray,
    operations: Vec<f64>,
    /// A row of `counting`, where intervals, threads and CPUs are parts of one run.
    is_part: Vec<bool>,
    is_elapsed: bool,
    /// Every part of a run repeats the value of the whole.
    is_peak: bool,
    measurements: StringArray,
    runs: Float64Array,
    times: Float64Array,
}

impl EventValues {
    pub fn process_of(&self, row: usize) -> ProcessKey<'_> {
        let (measurement, run) = (value_at(&self.measurements, row), number_at(&self.runs, row).map(|run| run as i64));
        (measurement, run, if measurement.is_none() && run.is_none() { row } else { 0 })
    }

    /// Those of these rows that have a value. The parts of a run are added up, and time that they share counts once.
    pub fn observe(&self, rows: &[usize]) -> Vec<Observation> {
        let mut observed: Vec<Observation> = Vec::new();
        let (mut wholes, mut intervals) = (HashMap::new(), std::collections::HashSet::new());
        for row in rows.iter().copied() {
            let value = number_at(&self.values, row).map(|total| total / self.operations[row]);
            let Some(value) = value.filter(|value| value.is_finite()) else { continue };
            let place = if self.is_part[row] {
                *wholes.entry(self.process_of(row)).or_insert(observed.len())
            } else {
                observed.len()
            };
            if self.is_part[row]
                && self.is_elapsed
                && !intervals.insert((place, number_at(&self.times, row).map(f64::to_bits)))
            {
                continue;
            }
            match observed.get_mut(place) {
                Some(whole) if self.is_peak => whole.value = whole.value.max(value),
                Some(whole) => whole.value += value,
                None => observed.push(Observation { row, value, operations: self.operations[row] }),
            }
        }
        observed
    }
}
