//! A chart as values along axes, before it has a size.

mod axis;
mod drawing;
mod roles;
mod sweep;
mod terminal;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use perfql_udf::robust::quantile;
use rustc_hash::FxHashMap;

use crate::canvas::{MOST_SERIES, Point};
use crate::columns::{Column, Table, loose};
use crate::options::{AxisOptions, Kind, Log};
use crate::units::Unit;
use crate::{Options, Result};
use axis::{Axis, extent, round_step};
use roles::Roles;

/// Bars or boxes past these are left out, with a note.
const MOST_ROWS: usize = 100;
/// A distribution whose largest value is this many times its smallest gets a log axis.
const WIDE_SPREAD: f64 = 50.0;

pub struct Chart {
    title: Option<String>,
    series: Vec<String>,
    body: Body,
    /// What was left out.
    notes: Vec<String>,
}

enum Body {
    /// The points of each series. Those of a histogram are its outline. `names` stand for 0, 1, 2... along x.
    Plot {
        kind: Kind,
        x: Axis,
        y: Axis,
        names: Vec<String>,
        points: Vec<Vec<Point>>,
    },
    Rows {
        axis: Axis,
        rows: Vec<Row>,
    },
}

struct Row {
    /// Empty after the first of its category.
    label: String,
    series: usize,
    mark: Mark,
}

enum Mark {
    /// The value is NaN if there is none to show.
    Bar { value: f64, interval: Option<(f64, f64)> },
    /// A whisker, the three quartiles and a whisker.
    Box { five: [f64; 5], outliers: Vec<f64>, count: usize },
}

/// One value of one row.
#[derive(Clone, Copy)]
struct Entry {
    row: usize,
    series: usize,
    value: f64,
}

/// Finds what is wrong whatever the rows will be.
pub fn check(table: &Table, options: &Options) -> Result<()> {
    let [x, y, _] = roles::named(table, options)?;
    if !x.iter().chain(&y).any(|column| column.is_number()) && table.candidates().is_empty() {
        fail!("the rows have no numbers to draw. Select a measurement, or a `stack` for a flame graph");
    }
    Ok(())
}

/// A list is drawn only if it is asked for, as a name.
pub fn may_read(column: &str, data_type: &DataType, options: &Options) -> bool {
    let is_named = |names: &Option<String>| names.as_ref().is_some_and(|names| loose(names).contains(&loose(column)));
    !matches!(data_type, DataType::List(_) | DataType::LargeList(_))
        || is_named(&options.x)
        || is_named(&options.series)
}

pub fn is_obvious(rows: &RecordBatch) -> bool {
    let options = Options::default();
    let Ok(table) = Table::new(rows) else { return false };
    let Ok(roles) = Roles::new(&table, &options) else { return false };
    let value = roles.values[0];
    let varies =
        |name| table.get(name).and_then(|column| column.labels(false).ok()).is_some_and(|own| own.names.len() > 1);
    // Rows of unlike events have no common axis, except for relative change.
    let is_comparable = value.unit() == Unit::Share || !["event", "unit", "metric"].into_iter().any(varies);
    let is_the_point = table.has_measurements()
        || table.get("ci_low").is_some()
        || value.is_value() && table.candidates().iter().filter(|column| column.is_value()).count() <= 4;
    let has_shape = match roles.kind {
        Kind::Bar if table.weights_for_mean(value).is_some() => (2..=MOST_ROWS).contains(&roles.categories.names.len()),
        Kind::Bar => (2..=MOST_ROWS).contains(&table.rows),
        Kind::Line => table.rows >= 3,
        Kind::Ecdf => table.rows >= 5 * roles.series.names.len(),
        _ => false,
    };
    is_comparable && is_the_point && has_shape && Chart::new(&table, &options).is_ok()
}

/// A column's numbers, for one operation where they are totals, and what to call them.
fn numbers(table: &Table, column: &Column) -> Result<(Vec<f64>, String)> {
    let totals = column.numbers()?;
    Ok(match table.get("operations").filter(|_| table.is_per_operation(column)) {
        Some(operations) => {
            let each = totals.iter().zip(operations.numbers()?).map(|(total, operations)| total / operations);
            (each.collect(), format!("{} per operation", column.name))
        }
        None => (totals, column.name.clone()),
    })
}

/// Sums of periods have the unit of their event, if the rows have only one.
fn unit_of(table: &Table, column: &Column) -> Unit {
    let events = table.get("event").filter(|_| column.is_periods()).and_then(|events| events.labels(false).ok());
    match events.as_ref().map(|events| &events.names[..]) {
        Some([event]) => Unit::of_event(event),
        _ => column.unit(),
    }
}

/// Numbers past these would overflow an axis's span, or its steps.
fn is_drawable(value: f64) -> bool {
    value == 0.0 || (1e-100..1e100).contains(&value.abs())
}

impl Chart {
    pub fn new(table: &Table, options: &Options) -> Result<Self> {
        let roles = Roles::new(table, options)?;
        let (mut entries, mut series, mut labels) = (Vec::new(), Vec::new(), Vec::new());
        for column in &roles.values {
            let (values, label) = numbers(table, column)?;
            let entry = |(row, value)| Entry { row, series: series.len() + roles.series.of_row[row], value };
            entries.extend(values.into_iter().enumerate().map(entry));
            series.extend(roles.series.names.iter().map(|name| match name.as_str() {
                _ if roles.values.len() == 1 => name.clone(),
                "" => column.name.clone(),
                _ => format!("{name}, {}", column.name),
            }));
            labels.push(label);
        }
        if series.len() > MOST_SERIES {
            fail!(
                "the rows make {} series, and colours can tell only {MOST_SERIES} apart. Select fewer, name the \
                 column with the option series, or use chart 'box'",
                series.len()
            );
        }
        let unit = unit_of(table, roles.values[0]);
        let unit = if roles.values.iter().all(|column| unit_of(table, column) == unit) { unit } else { Unit::Plain };
        let mut builder = Builder {
            table,
            options,
            roles,
            entries,
            series: series.len(),
            label: labels.join(", "),
            unit,
            notes: Vec::new(),
        };
        let body = match builder.roles.kind {
            Kind::Ecdf | Kind::Histogram => builder.distribution()?,
            Kind::Line | Kind::Scatter => builder.points()?,
            Kind::Box => builder.boxes()?,
            Kind::Bar | Kind::Flame => builder.bars()?,
        };
        Ok(Self { title: options.title.clone(), series, body, notes: builder.notes })
    }

    /// The series, if they have names.
    fn legend(&self) -> &[String] {
        if self.series.iter().all(String::is_empty) { &[] } else { &self.series }
    }
}

struct Builder<'a> {
    table: &'a Table,
    options: &'a Options,
    roles: Roles<'a>,
    entries: Vec<Entry>,
    series: usize,
    /// Of the values.
    label: String,
    unit: Unit,
    notes: Vec<String>,
}

fn axis(asked: &AxisOptions, label: &str, unit: Unit, is_log: bool, values: impl Iterator<Item = f64> + Clone) -> Axis {
    Axis::new(asked.label.clone().unwrap_or_else(|| label.into()), asked.unit.unwrap_or(unit), is_log, values)
}

impl Builder<'_> {
    /// Keeps the entries that pass, and says how many did not.
    fn keep(&mut self, passes: impl Fn(&Entry) -> bool, others: &str) -> Result<()> {
        let before = self.entries.len();
        self.entries.retain(passes);
        match self.entries.len() {
            0 => fail!("there is nothing to draw: all the values of {} are {others}", self.label),
            after if after < before => {
                self.notes.push(format!("Not shown: {} of {before} values, which are {others}.", before - after))
            }
            _ => {}
        }
        Ok(())
    }

    fn keep_drawable(&mut self) -> Result<()> {
        self.keep(|entry| is_drawable(entry.value), "NULL or out of range")
    }

    fn keep_positive(&mut self, is_log: bool) -> Result<()> {
        self.keep(|entry| !is_log || entry.value > 0.0, "zero or negative, on a log axis")
    }

    fn values(&self) -> impl Iterator<Item = f64> + Clone {
        self.entries.iter().map(|entry| entry.value)
    }

    fn is_widely_spread(&self) -> bool {
        let (least, most) = extent(self.values());
        least > 0.0 && most / least > WIDE_SPREAD
    }

    /// The values of each group, sorted.
    fn sorted_by(&self, groups: usize, group: impl Fn(&Entry) -> usize) -> Vec<Vec<f64>> {
        let mut sorted = vec![Vec::new(); groups];
        self.entries.iter().for_each(|entry| sorted[group(entry)].push(entry.value));
        sorted.iter_mut().for_each(|values| values.sort_unstable_by(f64::total_cmp));
        sorted
    }

    fn distribution(&mut self) -> Result<Body> {
        self.keep_drawable()?;
        let (options, kind) = (self.options, self.roles.kind);
        let log_x =
            options.log.map_or_else(|| self.is_widely_spread(), |log| matches!(log, Log::X | Log::Both | Log::Values));
        let log_y = matches!(options.log, Some(Log::Y | Log::Both));
        // What a log axis cannot show still counts towards the share at or below each value.
        let sorted = self.sorted_by(self.series, |entry| entry.series);
        self.keep_positive(log_x)?;
        let is_shown = |value: &f64| !log_x || *value > 0.0;
        let (points, label, unit): (Vec<Vec<Point>>, _, _) = if kind == Kind::Ecdf {
            let steps = |values: &Vec<f64>| {
                let (mut points, mut below) = (Vec::new(), 0);
                for equal in values.chunk_by(|a, b| a == b) {
                    let shares = [below, below + equal.len()].map(|count| count as f64 / values.len() as f64);
                    points.extend(shares.map(|share| (equal[0], share)).into_iter().filter(|(x, _)| is_shown(x)));
                    below += equal.len();
                }
                points
            };
            (sorted.iter().map(steps).collect(), "share of rows at or below", Unit::Share)
        } else {
            let edges = self.bin_edges(log_x);
            let outline = |values: &Vec<f64>| {
                let mut counts = vec![0.0; edges.len() - 1];
                for value in values.iter().filter(|value| is_shown(value)) {
                    counts[edges[1..edges.len() - 1].partition_point(|edge| edge <= value)] += 1.0;
                }
                let tops = edges.windows(2).zip(counts).flat_map(|(ends, count)| [(ends[0], count), (ends[1], count)]);
                [(edges[0], 0.0)].into_iter().chain(tops).chain([(edges[edges.len() - 1], 0.0)]).collect()
            };
            (sorted.iter().map(outline).collect(), "rows", Unit::Plain)
        };
        let all = points.iter().flatten();
        let x = axis(&options.x_axis, &self.label, self.unit, log_x, all.clone().map(|point| point.0));
        // On a log axis, the lowest step needs room below it to be seen.
        let heights = all
            .map(|point| point.1)
            .filter(|y| !log_y || *y > 0.0)
            .flat_map(|y| [y, if log_y { y / 2.0 } else { 0.0 }]);
        let y = axis(&options.y_axis, label, unit, log_y, heights);
        Ok(Body::Plot { kind, x, y, names: Vec::new(), points })
    }

    fn bin_edges(&self, is_log: bool) -> Vec<f64> {
        let (least, most) = extent(self.values());
        let each = self.entries.len() as f64 / self.series as f64;
        let bins = self.options.bins.unwrap_or((each.sqrt() * 5.0).clamp(10.0, 80.0) as usize);
        let share = |index: usize| index as f64 / bins as f64;
        let is_whole = self.values().all(|value| value.fract() == 0.0);
        match self.options.bins {
            _ if least == most && is_log => vec![least / 1.1, least * 1.1],
            _ if is_log => {
                (0..=bins).map(|index| (least.ln() + (most.ln() - least.ln()) * share(index)).exp()).collect()
            }
            Some(_) if least < most => (0..=bins).map(|index| least + (most - least) * share(index)).collect(),
            // Round edges. Whole numbers get whole bins, or some bins would catch more of them than others.
            _ => {
                let span = if least < most { most - least } else { least.abs().max(1e-9) };
                let step = round_step(if is_whole { (span / bins as f64).max(1.0) } else { span / bins as f64 });
                let first = (least / step).floor() * step - if is_whole && step == 1.0 { 0.5 } else { 0.0 };
                (0..=((most - first) / step) as usize + 1).map(|index| first + step * index as f64).collect()
            }
        }
    }

    fn merge_sweep(&mut self, xs: &[f64]) {
        let weights = self.table.weights_for_mean(self.roles.values[0]);
        let merged = sweep::merged(&self.entries, xs, weights.as_deref());
        if merged.len() < self.entries.len() {
            let figure = if weights.is_some() { "mean of all its calls" } else { "median of its samples" };
            self.notes.push(format!("Each point is the {figure}."));
        }
        self.entries = merged;
    }

    fn points(&mut self) -> Result<Body> {
        let (options, kind) = (self.options, self.roles.kind);
        let categories = &self.roles.categories;
        let ((xs, mut label), unit, names) = match self.roles.x {
            Some(column) => (numbers(self.table, column)?, column.unit(), Vec::new()),
            None if categories.names.len() > 1 => {
                let places = categories.of_row.iter().map(|index| *index as f64).collect();
                ((places, options.x.clone().unwrap_or_default()), Unit::Plain, categories.names.clone())
            }
            None => (((1..=self.table.rows).map(|row| row as f64).collect(), "row".into()), Unit::Plain, Vec::new()),
        };
        self.keep_drawable()?;
        let mut log_x = matches!(options.log, Some(Log::X | Log::Both)) && self.roles.x.is_some();
        let mut log_y = matches!(options.log, Some(Log::Y | Log::Both | Log::Values));
        if self.roles.is_sweep {
            label = label.split_once('.').map_or(&*label, |(_, name)| name).to_owned();
            self.merge_sweep(&xs);
            if options.log.is_none() {
                // With both axes logarithmic, a cost that is proportional to the input is still a straight line.
                let (least, most) = extent(xs.iter().copied());
                log_x = least > 0.0 && most / least > WIDE_SPREAD && sweep::is_geometric(&xs);
                log_y = log_x && self.values().all(|value| value > 0.0) && self.is_widely_spread();
            }
        }
        self.keep_positive(log_y)?;
        self.keep(|entry| is_drawable(xs[entry.row]), &format!("in rows without {label}"))?;
        self.keep(
            |entry| !log_x || xs[entry.row] > 0.0,
            &format!("in rows whose {label} is not positive, on a log axis"),
        )?;
        let mut points = vec![Vec::new(); self.series];
        self.entries.iter().for_each(|entry| points[entry.series].push((xs[entry.row], entry.value)));
        points.iter_mut().for_each(|points: &mut Vec<Point>| points.sort_by(|a, b| a.0.total_cmp(&b.0)));
        let ends = [-0.3, names.len() as f64 - 0.7].into_iter().filter(|_| !names.is_empty());
        let x = axis(&options.x_axis, &label, unit, log_x, self.entries.iter().map(|entry| xs[entry.row]).chain(ends));
        let y = axis(&options.y_axis, &self.label, self.unit, log_y, self.values());
        Ok(Body::Plot { kind, x, y, names, points })
    }

    /// Puts marks in the order of their categories. Each comes with its category and series.
    fn rows(&mut self, mut marks: Vec<(usize, usize, Mark)>, is_log: bool) -> Result<Body> {
        if self.series > 1 {
            marks.sort_by_key(|(category, series, _)| (*category, *series));
        }
        if marks.len() > MOST_ROWS {
            self.notes.push(format!("Only the first {MOST_ROWS} of {} are shown.", marks.len()));
            marks.truncate(MOST_ROWS);
        }
        let mut previous = None;
        let row = |(category, series, mark): (usize, usize, Mark)| {
            let is_first = previous.replace(category) != Some(category) || self.series == 1;
            let label = if is_first { self.roles.categories.names[category].clone() } else { String::new() };
            Row { label, series, mark }
        };
        let rows: Vec<Row> = marks.into_iter().map(row).collect();
        let reach = |row: &Row| match &row.mark {
            Mark::Bar { value, interval } => {
                let (low, high) = interval.unwrap_or((*value, *value));
                vec![*value, low, high, if is_log { value / 2.0 } else { 0.0 }]
            }
            Mark::Box { five, outliers, .. } => [&five[..], outliers].concat(),
        };
        let mut values: Vec<f64> = rows.iter().flat_map(reach).collect();
        values.retain(|value| is_drawable(*value) && (!is_log || *value > 0.0));
        if values.is_empty() {
            fail!("there is nothing to draw: the first {MOST_ROWS} rows have no {}", self.label);
        }
        // The values are y by convention, though they run across.
        let (x, y) = (&self.options.x_axis, &self.options.y_axis);
        let asked = AxisOptions { label: y.label.clone().or(x.label.clone()), unit: y.unit.or(x.unit) };
        Ok(Body::Rows { axis: axis(&asked, &self.label, self.unit, is_log, values.into_iter()), rows })
    }

    /// Leaves one entry for each category and series: the mean over all the operations of its rows.
    fn merge_by_mean(&mut self, operations: &[f64]) {
        let (mut merged, mut positions) = (Vec::<(Entry, f64)>::new(), FxHashMap::default());
        for entry in self.entries.iter().filter(|entry| entry.value.is_finite()) {
            let key = (self.roles.categories.of_row[entry.row], entry.series);
            let position = *positions.entry(key).or_insert(merged.len());
            if position == merged.len() {
                merged.push((Entry { value: 0.0, ..*entry }, 0.0));
            }
            merged[position].0.value += entry.value * operations[entry.row];
            merged[position].1 += operations[entry.row];
        }
        self.entries = merged.into_iter().map(|(total, count)| Entry { value: total.value / count, ..total }).collect();
        self.notes.push("Each bar is the mean of all its calls.".into());
    }

    fn bars(&mut self) -> Result<Body> {
        if let Some(operations) = self.table.weights_for_mean(self.roles.values[0]) {
            self.merge_by_mean(&operations);
        }
        let is_log = self.options.log.is_some_and(|log| log != Log::None);
        let bounds = |name| self.table.get(name).and_then(|column| column.numbers().ok());
        let is_estimate = |column: &Column| ["change", "delta", "effect"].contains(&column.name.as_str());
        let either_way = || {
            let pairs = bounds("effect")?.into_iter().zip(bounds("uncertainty")?);
            Some(pairs.map(|(effect, uncertainty)| (effect - uncertainty, effect + uncertainty)).unzip())
        };
        let (bounds, whiskers) = match bounds("ci_low").zip(bounds("ci_high")) {
            None => (either_way(), "Whiskers show the uncertainty."),
            interval => (interval, "Whiskers run from ci_low to ci_high."),
        };
        let bounds = bounds.filter(|_| self.roles.values.iter().all(|column| is_estimate(column)));
        let bar = |&Entry { row, series, value }: &Entry| {
            let interval = bounds.as_ref().map(|(low, high)| (low[row], high[row]));
            let interval = interval.filter(|(low, high)| is_drawable(*low) && is_drawable(*high));
            let value = if is_drawable(value) { value } else { f64::NAN };
            (self.roles.categories.of_row[row], series, Mark::Bar { value, interval })
        };
        let marks = self.entries.iter().map(bar).collect();
        if bounds.is_some() {
            self.notes.push(whiskers.into());
        }
        if !self.values().any(|value| is_drawable(value) && (!is_log || value > 0.0)) {
            self.keep_drawable().and_then(|()| self.keep_positive(is_log))?;
        }
        self.rows(marks, is_log)
    }

    fn boxes(&mut self) -> Result<Body> {
        self.keep_drawable()?;
        let is_log = self.options.log.map_or_else(|| self.is_widely_spread(), |log| log != Log::None);
        if is_log && self.values().any(|value| value <= 0.0) {
            fail!("some values of {} are zero or negative, so its boxes cannot be on a log axis", self.label);
        }
        let categories = &self.roles.categories;
        let group = |entry: &Entry| categories.of_row[entry.row] * self.series + entry.series;
        let groups = self.sorted_by(categories.names.len() * self.series, group).into_iter().enumerate();
        let marks = groups.filter(|(_, values)| !values.is_empty());
        let marks = marks.map(|(group, values)| (group / self.series, group % self.series, box_of(&values))).collect();
        self.notes
            .push("Boxes span the quartiles, with the median marked; whiskers reach up to 1.5 boxes further.".into());
        self.rows(marks, is_log)
    }
}

/// Tukey's box, with quartiles interpolated as SQL's `percentile_cont` does.
fn box_of(sorted: &[f64]) -> Mark {
    let mut reordered = sorted.to_vec();
    let [first, median, third] = [0.25, 0.5, 0.75].map(|share| quantile(&mut reordered, share).unwrap_or(f64::NAN));
    let fences = first - 1.5 * (third - first)..=third + 1.5 * (third - first);
    let (inside, mut outliers): (Vec<f64>, Vec<f64>) = sorted.iter().partition(|value| fences.contains(value));
    outliers.dedup();
    let (low, high) = extent(inside.into_iter().chain([first, third]));
    Mark::Box { five: [low, first, median, third, high], outliers, count: sorted.len() }
}

impl Mark {
    /// The number that stands for it.
    fn headline(&self, unit: Unit) -> String {
        match self {
            Self::Bar { value, .. } if value.is_nan() => "NULL".into(),
            Self::Bar { value, .. } | Self::Box { five: [_, _, value, ..], .. } => unit.write(*value),
        }
    }
}

/// The marks along the bottom of a plot: round values, or as many of the names as fit.
fn ticks_along(x: &Axis, names: &[String], length: f64, room: impl Fn(&str) -> f64) -> Vec<(f64, String)> {
    if names.is_empty() {
        return x.ticks_across(length, room);
    }
    let names: Vec<String> = names.iter().map(|name| crate::text::fitted(name, 20)).collect();
    let widest = names.iter().map(|name| room(name)).fold(0.0, f64::max);
    let stride = (widest / ((x.place(1.0) - x.place(0.0)) * length)).ceil().max(1.0) as usize;
    names.into_iter().enumerate().step_by(stride).map(|(index, name)| (x.place(index as f64), name)).collect()
}
