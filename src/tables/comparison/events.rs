//! Which columns of a measurement's rows are events, and which only describe them.

use arrow::datatypes::{DataType, Field, Schema};
use perfql_base::columns::LIST_POSITION;
use perfql_base::units::{Unit, Units};
use perfql_base::{Result, fail};
use perfql_linux::events::{column_name, names_in};

use super::settings::SETTING;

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
pub(super) const STRUCTS: [&str; 11] = [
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

pub(super) fn struct_and_field(name: &str) -> Option<(&str, &str)> {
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
    let column_of = |event: &str| numbers.iter().find(|name| **name == event || **name == column_name(event)).copied();
    let split = |list: &String| if column_of(list).is_some() { vec![list.clone()] } else { names_in(list) };
    let find = |event: String| match column_of(&event) {
        Some(name) => Ok(name),
        None => fail!("the rows have no event '{event}'. They have: {}", numbers.join(", ")),
    };
    let columns: Vec<&str> = match named {
        Some(events) => events.iter().flat_map(split).map(find).collect::<Result<_>>()?,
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
