//! One value as text for people: exactly, or rounded and with its unit.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Float32Type, Float64Type, UInt64Type};
use arrow::error::ArrowError;
use arrow::util::display::array_value_to_string;
use perfql_base::units::Unit;

pub const NULL: &str = "NULL";

/// Unsigned columns are addresses, except for what DataFusion's counting functions return.
fn holds_addresses(name: &str) -> bool {
    let mut words = name.split(|c: char| !c.is_alphanumeric());
    !name.contains("length(") && words.any(|word| ["address", "addresses", "addr", "ip"].contains(&word))
}

fn cell(array: &ArrayRef, row: usize, name: &str, rounded: bool) -> Result<String, ArrowError> {
    Ok(match array.data_type() {
        kind if kind.is_null() || array.is_null(row) => NULL.into(),
        DataType::UInt64 if holds_addresses(name) => format!("{:#x}", array.as_primitive::<UInt64Type>().value(row)),
        DataType::Float64 if rounded => round(array.as_primitive::<Float64Type>().value(row)),
        DataType::Float32 if rounded => round(array.as_primitive::<Float32Type>().value(row).into()),
        DataType::List(_) => {
            let items = array.as_list::<i32>().value(row);
            let cells: Result<Vec<_>, _> = (0..items.len()).map(|item| cell(&items, item, name, rounded)).collect();
            format!("[{}]", cells?.join(", "))
        }
        DataType::Struct(fields) => {
            let present = fields.iter().zip(array.as_struct().columns()).filter(|(_, column)| column.is_valid(row));
            let field = |(field, column): (&FieldRef, _)| {
                Ok(format!("{}: {}", field.name(), cell(column, row, field.name(), rounded)?))
            };
            format!("{{{}}}", present.map(field).collect::<Result<Vec<_>, ArrowError>>()?.join(", "))
        }
        _ => array_value_to_string(array, row)?,
    })
}

/// Four significant digits, and every digit before the point. A number that needs fewer gets no zeros.
pub fn round(value: f64) -> String {
    let (text, shortest) = match value.abs() {
        0.0 => return "0".into(),
        size if !(1e-4..1e15).contains(&size) => (format!("{value:.3e}"), format!("{value:e}")),
        size => (format!("{value:.*}", (3 - size.log10().floor() as i32).max(0) as usize), value.to_string()),
    };
    if shortest.len() < text.len() { shortest } else { text }
}

pub fn exact(chunks: &[ArrayRef], name: &str) -> Result<Vec<String>, ArrowError> {
    each(chunks, |array, row| cell(array, row, name, false))
}

/// All of a column is in one unit, which suits its median, so that its rows compare at a glance.
pub fn readable(chunks: &[ArrayRef], name: &str, unit: Option<Unit>) -> Result<Vec<String>, ArrowError> {
    let Some(unit) = unit.filter(|unit| matches!(unit, Unit::Nanoseconds | Unit::Bytes | Unit::Share)) else {
        return each(chunks, |array, row| cell(array, row, name, true));
    };
    let chunks = chunks.iter().map(|array| cast(array, &DataType::Float64)).collect::<Result<Vec<_>, _>>()?;
    let values: Vec<Option<f64>> = chunks.iter().flat_map(|array| array.as_primitive::<Float64Type>()).collect();
    let mut sizes: Vec<f64> = values.iter().flatten().map(|value| value.abs()).filter(|size| *size > 0.0).collect();
    sizes.sort_by(f64::total_cmp);
    let scales = unit.multiples();
    let usual = sizes.get(sizes.len() / 2).copied().unwrap_or(0.0);
    let (scale, suffix) = scales.iter().rfind(|(scale, _)| *scale <= usual).unwrap_or(&scales[0]);
    let text = |value: f64| match unit {
        Unit::Share => format!("{:+.2}{suffix}", value / scale),
        _ => round(value / scale) + suffix,
    };
    Ok(values.into_iter().map(|value| value.map_or(NULL.into(), text)).collect())
}

fn each(
    chunks: &[ArrayRef],
    text: impl Fn(&ArrayRef, usize) -> Result<String, ArrowError>,
) -> Result<Vec<String>, ArrowError> {
    chunks.iter().flat_map(|array| (0..array.len()).map(|row| text(array, row))).collect()
}
