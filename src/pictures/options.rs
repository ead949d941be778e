//! What a user can ask of a picture.

use std::ops::RangeInclusive;

use crate::Result;
use crate::units::{Unit, Units};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Ecdf,
    Histogram,
    Box,
    Bar,
    Line,
    Scatter,
    Flame,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct AxisOptions {
    pub label: Option<String>,
    pub unit: Option<Unit>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Log {
    X,
    Y,
    Both,
    None,
    /// Whichever axis has the values.
    Values,
}

/// Whatever is not set is chosen from the rows.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(crate) chart: Option<Kind>,
    pub(crate) x: Option<String>,
    pub(crate) y: Option<String>,
    pub(crate) series: Option<String>,
    pub(crate) event: Option<String>,
    /// The value of `series` against which a flame graph shows the change.
    pub(crate) baseline: Option<String>,
    pub(crate) inline: Option<bool>,
    pub(crate) log: Option<Log>,
    pub(crate) title: Option<String>,
    pub(crate) x_axis: AxisOptions,
    pub(crate) y_axis: AxisOptions,
    pub(crate) bins: Option<usize>,
    pub(crate) width: Option<usize>,
    pub(crate) height: Option<usize>,
    pub(crate) units: Units,
}

impl Options {
    pub const KEYS: &[&str] = &[
        "chart", "x", "y", "series", "log", "title", "event", "x_label", "y_label", "x_unit", "y_unit", "bins",
        "width", "height", "inline", "baseline",
    ];
    pub const CHARTS: &[&str] = &["ecdf", "histogram", "box", "bar", "line", "scatter", "flame"];

    /// The units of the columns, where they are known.
    pub fn set_units(&mut self, units: Units) {
        self.units = units;
    }

    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        use Kind::{Bar, Box, Ecdf, Flame, Histogram, Line, Scatter};
        let key = key.to_lowercase();
        let text = Some(value.to_owned());
        let unit = || {
            let units = [Unit::Nanoseconds, Unit::Bytes, Unit::Share, Unit::Plain];
            one_of(&key, value, &["ns", "bytes", "share", "none"], &units)
        };
        match key.as_str() {
            "chart" => {
                self.chart = one_of(&key, value, Self::CHARTS, &[Ecdf, Histogram, Box, Bar, Line, Scatter, Flame])?
            }
            "log" => {
                let meanings = [Log::X, Log::Y, Log::Both, Log::Both, Log::None, Log::Values, Log::None];
                self.log = one_of(&key, value, &["x", "y", "xy", "both", "none", "true", "false"], &meanings)?
            }
            "inline" => self.inline = one_of(&key, value, &["true", "false"], &[true, false])?,
            "x" => self.x = text,
            "y" => self.y = text,
            "series" => self.series = text,
            "baseline" => self.baseline = text,
            "title" => self.title = text,
            "event" => self.event = text,
            "x_label" => self.x_axis.label = text,
            "y_label" => self.y_axis.label = text,
            "x_unit" => self.x_axis.unit = unit()?,
            "y_unit" => self.y_axis.unit = unit()?,
            "bins" => self.bins = within(&key, value, 1..=1000)?,
            "width" => self.width = within(&key, value, 320..=4000)?,
            "height" => self.height = within(&key, value, 200..=4000)?,
            _ => fail!("a picture has no option '{key}'. There are: {}", Self::KEYS.join(", ")),
        }
        Ok(())
    }
}

fn one_of<T: Copy>(key: &str, value: &str, names: &[&str], meanings: &[T]) -> Result<Option<T>> {
    match names.iter().position(|name| name.eq_ignore_ascii_case(value.trim())) {
        Some(index) => Ok(Some(meanings[index])),
        None => fail!("{key} cannot be '{value}'. It is one of: {}", names.join(", ")),
    }
}

fn within(key: &str, value: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
    match value.trim().parse() {
        Ok(number) if range.contains(&number) => Ok(Some(number)),
        _ => fail!("{key} cannot be '{value}'. It is a whole number from {} to {}", range.start(), range.end()),
    }
}
