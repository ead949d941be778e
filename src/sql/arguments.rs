//! The arguments of one call, read as the types that a request needs. A NULL counts as not given.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::logical_expr::LogicalPlan;
use perfql_base::{Value, expand_home};

use crate::declaration::Source;
use crate::host::Host;
use crate::sources::common::SAVE;

pub struct Arguments {
    pub host: Arc<Host>,
    /// Each with the same value as it was typed, if it has a `$parameter` that could be a number or a text.
    values: Vec<(&'static str, Value, Option<Value>)>,
    rows: Vec<(&'static str, LogicalPlan)>,
}

/// One value, and the name by which errors call it.
#[derive(Clone)]
pub struct Argument<'a> {
    pub name: String,
    pub value: &'a Value,
    /// The same, but with `$parameters` as the text that was typed: `3.10`, and not 3.1.
    as_typed: &'a Value,
}

impl Arguments {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, values: Vec::new(), rows: Vec::new() }
    }

    pub fn add(&mut self, name: &'static str, value: Value, as_typed: Option<Value>) {
        if value != Value::Null {
            self.values.push((name, value, as_typed));
        }
    }

    pub fn add_rows(&mut self, name: &'static str, plan: LogicalPlan) {
        self.rows.push((name, plan));
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some() || self.rows(name).is_ok()
    }

    pub fn get(&self, name: &str) -> Option<Argument<'_>> {
        let (_, value, as_typed) = self.values.iter().find(|(given, ..)| *given == name)?;
        Some(Argument { name: name.into(), value, as_typed: as_typed.as_ref().unwrap_or(value) })
    }

    pub fn required(&self, name: &str) -> Result<Argument<'_>> {
        self.get(name).ok_or_else(|| plan_datafusion_err!("the argument {name} is missing"))
    }

    /// Reads an optional argument: `arguments.read("runs", |runs| runs.count(1..=1000))`.
    pub fn read<'a, T>(&'a self, name: &str, read: impl FnOnce(&Argument<'a>) -> Result<T>) -> Result<Option<T>> {
        self.get(name).as_ref().map(read).transpose()
    }

    pub fn rows(&self, name: &str) -> Result<&LogicalPlan> {
        let found = self.rows.iter().find(|(given, _)| *given == name).map(|(_, plan)| plan);
        found.ok_or_else(|| plan_datafusion_err!("the argument {name} is missing"))
    }

    /// The folder for saved runs, if the function takes the common `save` parameter and the call gave it.
    pub fn save_folder(&self, source: &Source) -> Result<Option<PathBuf>> {
        let saves_runs = source.parameters().any(|parameter| parameter.description == SAVE.description);
        if saves_runs { self.read(SAVE.name, Argument::path) } else { Ok(None) }
    }
}

impl<'a> Argument<'a> {
    pub fn must_be<T>(&self, what: &str) -> Result<T> {
        plan_err!("{} must be {what}, not {}", self.name, self.value)
    }

    /// A number serves as text too.
    pub fn text(&self) -> Result<String> {
        match self.as_typed {
            Value::Text(text) => Ok(text.clone()),
            Value::Integer(_) | Value::Double(_) | Value::Boolean(_) => Ok(self.as_typed.to_string()),
            _ => self.must_be("text"),
        }
    }

    pub fn path(&self) -> Result<PathBuf> {
        match self.text()? {
            text if text.is_empty() => self.must_be("a path"),
            text => Ok(expand_home(&text)),
        }
    }

    pub fn boolean(&self) -> Result<bool> {
        match self.value {
            Value::Boolean(value) => Ok(*value),
            _ => self.must_be("true or false"),
        }
    }

    pub fn number(&self) -> Result<f64> {
        match *self.value {
            Value::Integer(value) => Ok(value as f64),
            Value::Double(value) if value.is_finite() => Ok(value),
            Value::Float(value) if value.is_finite() => Ok(value.into()),
            _ => self.must_be("a number"),
        }
    }

    pub fn integer(&self, range: RangeInclusive<i64>) -> Result<i64> {
        let value = match *self.value {
            Value::Integer(value) => i64::try_from(value).ok(),
            // As `1e6` and `10 / 2` are.
            Value::Double(value) if value.fract() == 0.0 && value.abs() < 9e15 => Some(value as i64),
            _ => None,
        };
        match value.filter(|value| range.contains(value)) {
            Some(value) => Ok(value),
            None => self.must_be(&format!("a whole number from {} to {}", range.start(), range.end())),
        }
    }

    pub fn count(&self, range: RangeInclusive<u64>) -> Result<u64> {
        Ok(self.integer(*range.start() as i64..=i64::try_from(*range.end()).unwrap_or(i64::MAX))? as u64)
    }

    pub fn duration(&self) -> Result<Duration> {
        let duration = self.text().ok().and_then(|text| parse_duration(&text));
        duration.map_or_else(|| self.must_be("a duration with its unit, such as '100ms' or '2s'"), Ok)
    }

    /// One of the named values, in any case.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let is_given = |name: &str| matches!(self.value, Value::Text(text) if text.trim().eq_ignore_ascii_case(name));
        match choices.iter().find(|(name, _)| is_given(name)) {
            Some((_, choice)) => Ok(*choice),
            None => {
                let names: Vec<String> = choices.iter().map(|(name, _)| format!("'{name}'")).collect();
                self.must_be(&format!("one of {}", names.join(", ")))
            }
        }
    }

    /// Each item of a list, which may be empty. One value stands for a list of one.
    pub fn any_list<T>(&self, read: impl Fn(&Self) -> Result<T>) -> Result<Vec<T>> {
        let item = |(position, value)| {
            let as_typed = self.as_typed.items().get(position).unwrap_or(value);
            read(&Self { name: self.name.clone(), value, as_typed })
        };
        self.value.items().iter().enumerate().map(item).collect()
    }

    /// Each item of a list that must not be empty.
    pub fn list<T>(&self, read: impl Fn(&Self) -> Result<T>) -> Result<Vec<T>> {
        if self.value.items().is_empty() { self.must_be("a value or a list of some") } else { self.any_list(read) }
    }

    pub fn texts(&self) -> Result<Vec<String>> {
        self.list(Self::text)
    }

    /// The fields of a struct, by key.
    pub fn fields(&self) -> Result<Vec<(&'a str, Self)>> {
        let Value::Struct(fields) = self.value else { return self.must_be("a struct, such as {key: value}") };
        let mut all: Vec<(&str, Self)> = Vec::new();
        let typed_fields = if let Value::Struct(typed) = self.as_typed { typed } else { fields };
        for ((key, value), (_, as_typed)) in fields.iter().zip(typed_fields) {
            if all.iter().any(|(earlier, _)| earlier == key) {
                return plan_err!("{} has the key {key} twice", self.name);
            }
            all.push((key, Self { name: format!("{}.{key}", self.name), value, as_typed }));
        }
        Ok(all)
    }
}

/// A positive time with its unit, such as `100ms`.
pub fn parse_duration(text: &str) -> Option<Duration> {
    const UNITS: [(&str, f64); 8] =
        [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("min", 60.0), ("m", 60.0), ("h", 3600.0)];
    let text = text.trim().to_lowercase();
    let seconds = |(unit, scale): &(&str, f64)| Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale);
    Duration::try_from_secs_f64(UNITS.iter().find_map(seconds)?).ok().filter(|duration| !duration.is_zero())
}
