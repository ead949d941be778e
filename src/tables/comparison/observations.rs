//! Reads rows of `benchmark`, `counting`, `profile` or a user's own table as values for one operation.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, RecordBatch, StringArray, UInt64Array, new_null_array};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Float64Type, Schema};
use arrow::row::{RowConverter, SortField};
use arrow::util::display::array_value_to_string;
use perfql_base::columns::Columns;
use perfql_base::{Result, fail};
use perfql_linux::events::column_name;

/// Two series match where these are the same.
pub const SETTING: [&str; 3] = ["mode", "config", "data"];
const DESCRIPTIVE: [&str; 14] = [
    "name",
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
/// Numbers that are not events, or that are compared only when asked for.
const NOT_EVENTS: [&str; 16] = [
    "iterations",
    "samples",
    "rejected",
    "tid",
    "pid",
    "cpu",
    "exit_code",
    "user_time",
    "system_time",
    "max_rss",
    "address",
    "call_id",
    "parent_id",
    "depth",
    "start",
    "line",
];

/// The columns of the events that were named, or else of all that the rows have.
pub fn event_columns(schema: &Schema, named: Option<&[String]>) -> Result<Vec<String>> {
    let is_other = |name: &&String| SETTING.contains(&name.as_str()) || DESCRIPTIVE.contains(&name.as_str());
    let numbers = || {
        schema
            .fields()
            .iter()
            .filter(|field| field.data_type().is_numeric())
            .map(|field| field.name())
            .filter(|name| !is_other(name))
    };
    let find = |event: &String| match numbers().find(|name| *name == event || **name == column_name(event)) {
        Some(name) => Ok(name.clone()),
        None => {
            fail!("the rows have no event '{event}'. They have: {}", numbers().cloned().collect::<Vec<_>>().join(", "))
        }
    };
    let events: Vec<String> = match named {
        Some(events) => events.iter().map(find).collect::<Result<_>>()?,
        None => numbers().filter(|name| !NOT_EVENTS.contains(&name.as_str())).cloned().collect(),
    };
    if events.is_empty() {
        fail!("the rows have no event; give those of benchmark, counting, profile or runs, with their columns");
    }
    Ok(events)
}

/// The positions of the columns that are needed for these events.
pub fn columns_read(schema: &Schema, events: &[String]) -> Vec<usize> {
    let names = SETTING.into_iter().chain(DESCRIPTIVE).chain(events.iter().map(String::as_str));
    names.filter_map(|name| schema.index_of(name).ok()).collect()
}

/// A value for one operation, and the row that stands for it.
#[derive(Clone, Copy)]
pub struct Observation {
    pub row: usize,
    pub value: f64,
}

/// The rows of one name in one setting, in the order in which they came.
pub struct Group {
    pub name: String,
    pub setting: String,
    pub rows: Vec<usize>,
}

pub struct Observations<'a>(pub &'a RecordBatch);

impl Observations<'_> {
    /// A column, or the field of one: `harness.position`.
    fn array(&self, path: &str) -> Option<&ArrayRef> {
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
    pub fn operations(&self) -> Vec<f64> {
        let (operations, calls) = (self.numbers("operations"), self.numbers("calls"));
        operations.iter().zip(&calls).map(|(operations, calls)| operations.or(calls).unwrap_or(1.0)).collect()
    }

    /// In the order in which each first appears. `split` names a further column that tells names apart.
    pub fn groups(&self, split: Option<&str>) -> Result<Vec<Group>> {
        let keys: Vec<ArrayRef> =
            SETTING.into_iter().chain(split).filter_map(|name| self.array(name).cloned()).collect();
        let names = self.texts("name");
        let keys = [keys, vec![Arc::new(names.clone())]].concat();
        let encoded = RowConverter::new(keys.iter().map(|key| SortField::new(key.data_type().clone())).collect())?
            .convert_columns(&keys)?;
        let (mut groups, mut by_encoding, mut by_meaning) = (Vec::<Group>::new(), HashMap::new(), HashMap::new());
        let splits = self.texts(split.unwrap_or_default());
        for (row, key) in encoded.iter().enumerate() {
            let group = *by_encoding.entry(key).or_insert_with(|| {
                let (name, setting) = (value_at(&names, row).unwrap_or_default().to_owned(), self.setting_at(row));
                *by_meaning.entry((name.clone(), setting.clone(), value_at(&splits, row))).or_insert_with(|| {
                    groups.push(Group { name, setting, rows: Vec::new() });
                    groups.len() - 1
                })
            });
            groups[group].rows.push(row);
        }
        Ok(groups)
    }

    /// As text, without what is NULL, and with an argument under its register's name only.
    fn setting_at(&self, row: usize) -> String {
        fn add(name: &str, array: &ArrayRef, row: usize, parts: &mut Vec<String>) {
            match array.as_struct_opt() {
                _ if array.is_null(row) || array.data_type().is_null() => {}
                Some(fields) => {
                    let is_repeat = |name: &str| {
                        fields.column_by_name("rdi").is_some() && (0..6).any(|n| name == format!("arg{n}"))
                    };
                    let all =
                        fields.fields().iter().zip(fields.columns()).filter(|(field, _)| !is_repeat(field.name()));
                    all.for_each(|(field, array)| add(field.name(), array, row, parts));
                }
                None => parts.push(format!("{name}={}", array_value_to_string(array, row).unwrap_or_default())),
            }
        }
        let mut parts = Vec::new();
        SETTING
            .into_iter()
            .filter_map(|name| Some((name, self.array(name)?)))
            .for_each(|(name, array)| add(name, array, row, &mut parts));
        parts.join(" ")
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
                None => observed.push(Observation { row, value }),
            }
        }
        observed
    }
}

pub fn unit_of(event: &str) -> &'static str {
    let has = |word: &str| event.split('_').any(|part| part == word);
    match () {
        () if has("time") || has("clock") => "ns",
        () if has("cycles") => "cycles",
        () if has("topdown") => "slots",
        () if event == "max_rss" => "bytes",
        () => "count",
    }
}
