//! Columns as pictures read them: by dotted name, as numbers or as labels.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Float64Type, TimeUnit};
use arrow::util::display::{ArrayFormatter, FormatOptions};
pub use perfql_base::columns::flat_columns;
use perfql_base::stacks::{dso_name, texts};
use rustc_hash::FxHashMap;

use crate::units::Unit;
use crate::{Options, Result};

/// Numbers that say which thing was measured, or how, and are not its result.
const IDENTIFIERS: [&str; 28] = [
    "call",
    "total_operations",
    "pid",
    "tid",
    "cpu",
    "id",
    "parent_id",
    "call_id",
    "depth",
    "index",
    "line",
    "address",
    "ip",
    "data_address",
    "run",
    "sample",
    "time",
    "start",
    "finish",
    "result",
    "stored",
    "iterations",
    "operations",
    "rejected",
    "exit_code",
    "block",
    "path",
    "merged",
];

/// Whether it is a number that could be a result.
pub fn is_value(field: &Field) -> bool {
    let is_number = field.data_type().is_numeric() || matches!(field.data_type(), DataType::Duration(_));
    is_number && !IDENTIFIERS.contains(&field.name().as_str())
}

/// A column's name without what a user need not get right: case and spaces.
pub fn loose(name: &str) -> String {
    name.to_lowercase().replace(' ', "")
}

/// The label of a function that has no name, in a binary that may be unknown too.
pub fn unknown_in(file: Option<&str>) -> String {
    format!("[{}]", dso_name(file.unwrap_or("unknown")).trim_matches(['[', ']']))
}

pub struct Column {
    pub name: String,
    pub array: ArrayRef,
    /// Whether it is a field of a struct.
    pub is_nested: bool,
    traced_unit: Option<Unit>,
}

/// A column's distinct values in the order in which they came, and which of them each row has.
pub struct Labels {
    pub names: Vec<String>,
    pub of_row: Vec<usize>,
}

impl Labels {
    /// All rows alike, and nameless.
    pub fn none(rows: usize) -> Self {
        Self { names: vec![String::new()], of_row: vec![0; rows] }
    }

    /// Tells apart the rows that differ in either.
    pub fn and(&self, other: &Self) -> Self {
        let (mut seen, mut names) = (FxHashMap::default(), Vec::new());
        let number = |(&left, &right): (&usize, &usize)| {
            *seen.entry((left, right)).or_insert_with(|| {
                let parts = [self.names[left].as_str(), other.names[right].as_str()];
                names.push(parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", "));
                names.len() - 1
            })
        };
        let of_row = self.of_row.iter().zip(&other.of_row).map(number).collect();
        Self { names, of_row }
    }

    pub fn are_unique(&self) -> bool {
        self.names.len() == self.of_row.len()
    }
}

impl Column {
    pub fn is_number(&self) -> bool {
        self.array.data_type().is_numeric() || matches!(self.array.data_type(), DataType::Duration(_)) || self.is_date()
    }

    fn is_date(&self) -> bool {
        self.unit() == Unit::Date
    }

    pub fn is_value(&self) -> bool {
        is_value(&Field::new(&self.name, self.array.data_type().clone(), true))
    }

    pub fn is_text(&self) -> bool {
        !self.is_number() && !self.array.data_type().is_nested()
    }

    /// Whether it has rows, and all are NULL.
    pub fn is_blank(&self) -> bool {
        !self.array.is_empty() && self.array.logical_null_count() == self.array.len()
    }

    pub fn unit(&self) -> Unit {
        match self.array.data_type() {
            DataType::Timestamp(..) | DataType::Date32 | DataType::Date64 => Unit::Date,
            DataType::Duration(_) => Unit::Nanoseconds,
            _ => Unit::spelled_in(&self.name).or(self.traced_unit).map_or(Unit::Plain, Unit::as_drawn),
        }
    }

    pub fn is_periods(&self) -> bool {
        self.traced_unit == Some(Unit::Periods)
    }

    /// NaN stands for NULL.
    pub fn numbers(&self) -> Result<Vec<f64>> {
        let in_nanoseconds = |kind: DataType| cast(&cast(&self.array, &kind)?, &DataType::Int64);
        let array = match self.array.data_type() {
            DataType::Duration(_) => in_nanoseconds(DataType::Duration(TimeUnit::Nanosecond))?,
            _ if self.is_date() => in_nanoseconds(DataType::Timestamp(TimeUnit::Nanosecond, None))?,
            kind if kind.is_numeric() || kind.is_null() => Arc::clone(&self.array),
            _ => fail!("the column '{}' does not hold numbers", self.name),
        };
        let numbers = cast(&array, &DataType::Float64)?;
        Ok(numbers.as_primitive::<Float64Type>().iter().map(|number| number.unwrap_or(f64::NAN)).collect())
    }

    /// With `is_named`, each reads `column=value`.
    pub fn labels(&self, is_named: bool) -> Result<Labels> {
        let formatter = ArrayFormatter::try_new(&self.array, &FormatOptions::new().with_null("NULL"))?;
        let addresses = self.array.as_primitive_opt::<arrow::datatypes::UInt64Type>();
        let addresses = addresses.filter(|_| self.unit() == Unit::Address);
        let (mut seen, mut names, mut of_row) = (FxHashMap::default(), Vec::new(), Vec::new());
        let mut text = String::new();
        for row in 0..self.array.len() {
            text.clear();
            match addresses.filter(|addresses| addresses.is_valid(row)) {
                Some(addresses) => text = format!("{:#x}", addresses.value(row)),
                None => formatter.value(row).write(&mut text)?,
            }
            of_row.push(seen.get(&text).copied().unwrap_or_else(|| {
                let short_name = self.name.rsplit('.').next().unwrap_or_default();
                names.push(if is_named { format!("{short_name}={text}") } else { text.clone() });
                seen.insert(text.clone(), names.len() - 1);
                names.len() - 1
            }));
        }
        Ok(Labels { names, of_row })
    }

    /// As a legend shows them: a bare number or `true` would not say what it is.
    pub fn legend(&self) -> Result<Labels> {
        self.labels(self.is_number() || self.is_nested || *self.array.data_type() == DataType::Boolean)
    }
}

pub struct Table {
    pub columns: Vec<Column>,
    pub rows: usize,
}

impl Table {
    pub fn new(batch: &RecordBatch) -> Result<Self> {
        let column = |(name, array): (String, ArrayRef)| {
            let is_nested = batch.column_by_name(&name).is_none();
            Column { name, array, is_nested, traced_unit: None }
        };
        let mut table =
            Self { columns: flat_columns(batch)?.into_iter().map(column).collect(), rows: batch.num_rows() };
        table.name_unknown_functions()?;
        Ok(table)
    }

    /// Calls a function without a name after its binary, as a flame graph does, so that no bars are just NULL.
    fn name_unknown_functions(&mut self) -> Result<()> {
        let Some(dsos) = self.get("dso").filter(|column| column.is_text()).map(|column| texts(&column.array)) else {
            return Ok(());
        };
        let is_symbols = |column: &&mut Column| column.name == "symbol" && column.array.data_type().is_string();
        if let Some(column) = self.columns.iter_mut().find(is_symbols) {
            let label =
                |(symbol, dso): (Option<&str>, Option<&str>)| symbol.map_or_else(|| unknown_in(dso), String::from);
            let labels = texts(&column.array)?.iter().zip(&dsos?).map(label).collect::<Vec<_>>();
            column.array = Arc::new(StringArray::from(labels));
        }
        Ok(())
    }

    /// What the query did to a value counts for more than the name that it was then given.
    pub fn with_units(mut self, options: &Options) -> Self {
        for column in self.columns.iter_mut().filter(|column| column.array.data_type().is_numeric()) {
            column.traced_unit = options.units.get(&column.name).copied();
        }
        self
    }

    pub fn get(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The column that a user means: case and spaces may differ, and a field needs no struct's name.
    pub fn find(&self, name: &str) -> Result<&Column> {
        let (whole, field) = (loose(name), format!(".{}", loose(name)));
        let by = |test: &dyn Fn(String) -> bool| self.columns.iter().find(|column| test(loose(&column.name)));
        match self.get(name).or_else(|| by(&|name| name == whole)).or_else(|| by(&|name| name.ends_with(&field))) {
            Some(column) => Ok(column),
            None => {
                let names: Vec<_> = self.columns.iter().map(|column| column.name.as_str()).collect();
                fail!("the rows have no column '{name}'. They have: {}", names.join(", "))
            }
        }
    }

    /// One name, or several with commas between them.
    pub fn find_all(&self, names: &str) -> Result<Vec<&Column>> {
        let each = || names.split(',').map(str::trim).filter(|name| !name.is_empty()).map(|name| self.find(name));
        self.find(names).map(|column| vec![column]).or_else(|_| each().collect())
    }
}
