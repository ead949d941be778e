//! Chooses the kind of chart, and the columns of its axes and series, where the user did not.

use arrow::array::AsArray;

use crate::columns::{Column, Labels, Table};
use crate::options::Kind;
use crate::{Options, Result};

/// What tells one series of measurements from another.
const SETTINGS: [&str; 7] = ["name", "mode", "config.", "data.", "inputs", "cpu_model", "build_id"];
const EVENTS: [&str; 7] =
    ["cycles", "duration_time", "instructions", "branches", "task_clock", "cpu_clock", "context_switches"];
const EVENT_ENDINGS: [&str; 6] = ["_misses", "_references", "_loads", "_stores", "_faults", "_cycles"];

pub struct Roles<'a> {
    pub kind: Kind,
    /// The numbers along the bottom of a line or scatter chart.
    pub x: Option<&'a Column>,
    /// With more than one, each is a series.
    pub values: Vec<&'a Column>,
    /// The names beside bars and boxes.
    pub categories: Labels,
    pub series: Labels,
    /// Whether `x` is an input or a setting that a benchmark swept.
    pub is_sweep: bool,
}

fn is_setting(name: &str) -> bool {
    SETTINGS.iter().any(|own| name == *own || own.ends_with('.') && name.starts_with(own))
}

fn is_among(column: &Column, others: &[&Column]) -> bool {
    others.iter().any(|other| std::ptr::eq(*other, column))
}

impl Table {
    /// Whether a column is an event's total over the row's `operations`.
    pub fn is_per_operation(&self, column: &Column) -> bool {
        let name = column.name.strip_suffix("_u").or(column.name.strip_suffix("_k")).unwrap_or(&column.name);
        let is_event = self.get(&format!("source.{}", column.name)).is_some()
            || EVENTS.contains(&name)
            || EVENT_ENDINGS.iter().any(|ending| name.ends_with(ending));
        let is_plain = !column.is_nested && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        is_event && is_plain && self.get("operations").is_some_and(Column::is_number)
    }

    /// For the rows of a target that keeps state, the operations in each. Only the mean over those is its cost.
    pub fn weights_for_mean(&self, column: &Column) -> Option<Vec<f64>> {
        let is_stateful = self.get("harness.stateful")?.array.as_boolean_opt()?.true_count() > 0;
        if is_stateful && self.is_per_operation(column) { self.get("operations")?.numbers().ok() } else { None }
    }

    /// Whether these are the rows of a source that measures, more or less as it gave them.
    pub fn has_measurements(&self) -> bool {
        let has = |name| self.get(name).is_some();
        has("measurement_id") || self.columns.iter().any(|column| self.is_per_operation(column))
    }

    /// The numbers that could be drawn, the likeliest first.
    pub fn candidates(&self) -> Vec<&Column> {
        let mut numbers: Vec<_> = self
            .columns
            .iter()
            .filter(|column| column.is_number() && !column.is_nested && !column.is_blank())
            .collect();
        let has_measurements = self.has_measurements();
        let rank = |column: &&Column| match column.name.as_str() {
            "change" | "delta" if self.get("ci_low").is_some() => 0,
            "cost" if self.get("p50").is_some() => 0,
            "p50" if self.get("cost").is_none() => 0,
            "cycles" if self.is_per_operation(column) => 1,
            "duration_time" if has_measurements => 2,
            _ if self.is_per_operation(column) => 3,
            _ if column.is_value() => 4,
            _ => 5,
        };
        numbers.sort_by_cached_key(rank);
        numbers
    }

    /// The columns that tell kinds of rows apart, apart from those that are `taken`.
    fn distinguishing(&self, taken: &[&Column], values: &[&Column]) -> Vec<&Column> {
        let has_measurements = self.has_measurements();
        let is_wanted = |column: &&Column| {
            let name = column.name.as_str();
            let is_source = values.iter().any(|value| name.strip_prefix("source.") == Some(&value.name));
            is_setting(name) && (column.is_text() || column.is_nested)
                || is_source
                || !has_measurements && column.is_text()
        };
        let is_free =
            |column: &&Column| !is_among(column, taken) && !is_among(column, values) && !self.is_repeated_input(column);
        self.columns.iter().filter(is_wanted).filter(is_free).collect()
    }

    /// Joins the labels of those columns that tell more rows apart than `known` and the earlier ones do.
    fn telling(&self, columns: &[&Column], known: &Labels) -> Result<Labels> {
        let (mut labels, mut groups) = (Labels::none(self.rows), known.names.len());
        for column in columns {
            let next = labels.and(&column.legend()?);
            let more = known.and(&next).names.len();
            if more > groups {
                (labels, groups) = (next, more);
            }
        }
        // A lone series or bar still has a name.
        let naming = columns.iter().find(|column| column.name == "name").or(columns.first());
        match naming.filter(|column| groups == 1 && !column.is_nested && !column.is_blank()) {
            Some(column) => column.legend(),
            None => Ok(labels),
        }
    }

    fn joined(&self, columns: &[&Column], label: impl Fn(&Column) -> Result<Labels>) -> Result<Labels> {
        columns.iter().try_fold(Labels::none(self.rows), |labels, column| Ok(labels.and(&label(column)?)))
    }

    /// The numbers along the bottom, if these rows are best drawn as points. `numbers` counts all that could be drawn.
    fn default_x(&self, chart: Option<Kind>, taken: &[&Column], numbers: usize) -> Result<Option<&Column>> {
        let is_usable = |column: &&Column| !column.is_blank() && !is_among(column, taken);
        if self.has_measurements() {
            let mut orders = ["time", "start", "sample", "run"].into_iter().filter_map(|name| self.get(name));
            return Ok(orders.find(is_usable).filter(|_| chart.is_some()));
        }
        let mut usable = self.columns.iter().filter(is_usable).peekable();
        let leads = usable.peek().is_some_and(|column| column.is_number());
        // A table that starts with a name of each row's own is a list of things, and gets bars.
        let is_list = !leads && self.joined(&self.distinguishing(taken, &[]), Column::legend)?.are_unique();
        Ok(usable.find(|column| column.is_number()).filter(|_| numbers > 1 && (chart.is_some() || !is_list)))
    }

    /// The name of each row, from as few columns as will do.
    fn row_names(&self, columns: &[&Column], known: &Labels) -> Result<Labels> {
        let (events, others): (Vec<_>, Vec<_>) = columns.iter().partition(|column| column.name == "event");
        let events = Some(self.telling(&events, known)?).filter(|events| events.names.len() > 1);
        let known = known.and(events.as_ref().unwrap_or(&Labels::none(self.rows)));
        let mut names = self.telling(&others, &known)?;
        for column in others.iter().filter(|column| ["name", "symbol", "assembly"].contains(&column.name.as_str())) {
            let labels = column.legend()?;
            if known.and(&labels).are_unique() {
                names = labels;
                break;
            }
        }
        Ok(events.map(|events| names.and(&events)).unwrap_or(names))
    }
}

/// The columns that the options name: `x`, `y` and `series`.
pub fn named<'a>(table: &'a Table, options: &Options) -> Result<[Vec<&'a Column>; 3]> {
    let find = |names: &Option<String>| table.find_all(names.as_deref().unwrap_or_default());
    let (mut x, mut y) = (find(&options.x)?, find(&options.y)?);
    // Bars lie on their sides, so either may be taken for the other.
    if y.iter().any(|column| column.is_text()) && x.iter().all(|column| column.is_number()) {
        (x, y) = (y, x);
    }
    if let Some(column) = y.iter().find(|column| !column.is_number()) {
        fail!("the column '{}' does not hold numbers, so it cannot be y", column.name);
    }
    Ok([x, y, find(&options.series)?])
}

impl<'a> Roles<'a> {
    pub fn new(table: &'a Table, options: &Options) -> Result<Self> {
        let [x, y, series] = named(table, options)?;
        let taken = [&x[..], &y, &series].concat();
        let is_free = |column: &&Column| !is_among(column, &taken);
        let free: Vec<_> = table.candidates().into_iter().filter(is_free).collect();
        let x_is_numbers = !x.is_empty() && x.iter().all(|column| column.is_number());
        let is_distribution = matches!(options.chart, Some(Kind::Ecdf | Kind::Histogram))
            || options.chart.is_none() && x_is_numbers && y.is_empty() && (free.is_empty() || table.has_measurements());

        let is_benchmark = table.has_measurements() || table.get("cost").is_some() && table.get("p50").is_some();
        let may_sweep = is_benchmark && matches!(options.chart, None | Some(Kind::Line));
        let swept = match &x[..] {
            [] if may_sweep => table.swept_number()?.filter(|column| !is_among(column, &taken)),
            [column] if may_sweep && column.is_nested && column.is_number() && is_setting(&column.name) => {
                Some(*column)
            }
            _ => None,
        };
        let is_distribution = is_distribution && swept.is_none();

        let along = match &x[..] {
            _ if swept.is_some() => swept,
            _ if is_distribution || matches!(options.chart, Some(Kind::Bar | Kind::Box)) => None,
            [column] if column.is_number() => Some(*column),
            [] => table.default_x(options.chart, &taken, free.len() + y.len())?,
            _ => None,
        };
        let (x, mut values) = if is_distribution && x_is_numbers && y.is_empty() { (Vec::new(), x) } else { (x, y) };
        if values.is_empty() {
            values.extend(free.iter().find(|column| !is_among(column, along.as_slice())));
        }
        if values.is_empty() {
            fail!(
                "the rows have no numbers to draw, or only NULLs. Select a measurement, or a `stack` for a flame graph"
            );
        }

        let others = table.distinguishing(&[&taken[..], swept.as_slice()].concat(), &values);
        let asked = table.joined(&series, Column::legend)?;
        let x_names = if along.is_some() { Vec::new() } else { x };
        let categories = match &x_names[..] {
            [] if along.is_some() => Labels::none(table.rows),
            [] => table.row_names(&others, &asked)?,
            columns => table.joined(columns, |column| column.labels(columns.len() > 1 && column.is_number()))?,
        };
        let mut series = match options.series {
            Some(_) => asked,
            None if x_names.is_empty() && along.is_none() => Labels::none(table.rows),
            None => table.telling(&others, &categories)?,
        };
        // Single calls have a distribution of their own, but stretches of calls only show the mean.
        let has_stretches =
            table.weights_for_mean(values[0]).is_some_and(|weights| weights.iter().any(|calls| *calls > 1.0));
        let kind = match (options.chart, along) {
            (Some(kind), _) => kind,
            _ if swept.is_some() => Kind::Line,
            (None, Some(along)) if series.and(&along.labels(false)?).are_unique() && !series.are_unique() => Kind::Line,
            (None, Some(_)) => Kind::Scatter,
            _ if is_distribution => Kind::Ecdf,
            _ if has_stretches || categories.and(&series).are_unique() => Kind::Bar,
            _ if x_names.is_empty() && categories.names.len() <= 10 => Kind::Ecdf,
            _ => Kind::Box,
        };
        let has_named_points = options.series.is_none() && along.is_some() && series.are_unique();
        match kind {
            Kind::Ecdf | Kind::Histogram if options.series.is_none() || !x_names.is_empty() => {
                series = categories.and(&series)
            }
            // With a name for each point, the names are not series.
            Kind::Line if has_named_points => series = Labels::none(table.rows),
            Kind::Scatter if has_named_points && table.rows > 10 => series = Labels::none(table.rows),
            _ => {}
        }
        Ok(Self { kind, x: along, values, categories, series, is_sweep: swept.is_some() })
    }
}
