//! A table for people. On a terminal, numbers are rounded and long results are cut; a file or pipe gets everything.

use std::io::{self, Write};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Float64Type, SchemaRef, UInt64Type};
use arrow::error::ArrowError;
use arrow::util::display::array_value_to_string;
use unicode_width::UnicodeWidthStr;

use super::cells::{flat_columns, flat_names};
use super::{ResultWriter, printable};

const TERMINAL_ROWS: usize = 1000;

pub struct Table {
    columns: Vec<Column>,
    rows: usize,
    on_terminal: bool,
}

struct Column {
    name: String,
    /// A struct's field is hidden until it has a value.
    visible: bool,
    is_number: bool,
    cells: Vec<String>,
}

impl Table {
    pub fn new(schema: &SchemaRef, on_terminal: bool) -> Self {
        let column =
            |(name, is_field): (String, bool)| Column { name, visible: !is_field, is_number: false, cells: Vec::new() };
        Self { columns: flat_names(schema).into_iter().map(column).collect(), rows: 0, on_terminal }
    }
}

/// Unsigned columns are addresses, except for what DataFusion's counting functions return.
fn holds_addresses(name: &str) -> bool {
    let mut words = name.split(|c: char| !c.is_alphanumeric());
    !name.contains("length(") && words.any(|word| ["address", "addresses", "addr", "ip"].contains(&word))
}

fn cell(array: &ArrayRef, row: usize, name: &str, rounded: bool) -> Result<String, ArrowError> {
    Ok(match array.data_type() {
        kind if kind.is_null() || array.is_null(row) => "NULL".into(),
        DataType::UInt64 if holds_addresses(name) => format!("{:#x}", array.as_primitive::<UInt64Type>().value(row)),
        DataType::Float64 if rounded => round(array.as_primitive::<Float64Type>().value(row)),
        DataType::List(_) => {
            let items = array.as_list::<i32>().value(row);
            let cells: Result<Vec<_>, _> = (0..items.len()).map(|item| cell(&items, item, name, rounded)).collect();
            format!("[{}]", cells?.join(", "))
        }
        DataType::Struct(fields) => {
            let present = fields.iter().zip(array.as_struct().columns()).filter(|(_, column)| column.is_valid(row));
            let field = |(field, column): (&arrow::datatypes::FieldRef, _)| {
                Ok(format!("{}: {}", field.name(), cell(column, row, field.name(), rounded)?))
            };
            format!("{{{}}}", present.map(field).collect::<Result<Vec<_>, ArrowError>>()?.join(", "))
        }
        _ => array_value_to_string(array, row)?,
    })
}

/// Four significant digits, and every digit before the point.
fn round(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        size if !(1e-4..1e15).contains(&size) => format!("{value:.3e}"),
        size => format!("{value:.*}", (3 - size.log10().floor() as i32).max(0) as usize),
    }
}

impl ResultWriter for Table {
    fn write(&mut self, batch: &RecordBatch, _: &mut dyn Write) -> io::Result<()> {
        let room = if self.on_terminal { TERMINAL_ROWS.saturating_sub(self.rows) } else { usize::MAX };
        for (column, array) in self.columns.iter_mut().zip(flat_columns(batch)?) {
            column.visible |= array.logical_null_count() < array.len();
            column.is_number = array.data_type().is_numeric();
            for row in 0..array.len().min(room) {
                column.cells.push(cell(&array, row, &column.name, self.on_terminal).map_err(io::Error::other)?);
            }
        }
        self.rows += batch.num_rows();
        Ok(())
    }

    fn finish(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let show_all = self.rows == 0 || self.columns.iter().all(|column| !column.visible);
        let columns: Vec<&Column> = self.columns.iter().filter(|column| column.visible || show_all).collect();
        let width = |column: &&Column| {
            column
                .cells
                .iter()
                .chain([&column.name])
                .flat_map(|cell| cell.lines())
                .map(|line| printable(line).width())
                .max()
        };
        let widths: Vec<usize> = columns.iter().map(|column| width(column).unwrap_or(0)).collect();
        let rule = |[left, middle, right]: [&str; 3]| {
            format!(
                "{left}{}{right}\n",
                widths.iter().map(|width| "─".repeat(width + 2)).collect::<Vec<_>>().join(middle)
            )
        };
        // A cell of several lines, such as a plan, makes its row as tall.
        let row = |cells: Vec<&String>| {
            let mut text = String::new();
            for line in 0..cells.iter().map(|cell| cell.lines().count()).max().unwrap_or(0).max(1) {
                for ((cell, column), width) in cells.iter().zip(&columns).zip(&widths) {
                    let part = printable(cell.lines().nth(line).unwrap_or_default());
                    let padding = " ".repeat(width - part.width());
                    text += &if column.is_number {
                        format!("│ {padding}{part} ")
                    } else {
                        format!("│ {part}{padding} ")
                    };
                }
                text += "│\n";
            }
            text
        };
        let header = row(columns.iter().map(|column| &column.name).collect());
        write!(out, "{}{header}{}", rule(["┌", "┬", "┐"]), rule(["├", "┼", "┤"]))?;
        let shown = columns.first().map_or(0, |column| column.cells.len());
        for index in 0..shown {
            out.write_all(row(columns.iter().map(|column| &column.cells[index]).collect()).as_bytes())?;
        }
        out.write_all(rule(["└", "┴", "┘"]).as_bytes())?;
        if shown < self.rows {
            writeln!(out, "The first {shown} of {} rows. `.mode csv` or a pipe gives them all.", self.rows)?;
        }
        Ok(())
    }
}
