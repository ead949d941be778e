//! Call stacks, added up into one tree for each event.

mod difference;
pub mod firefox;
pub mod flame;
pub mod folded;
pub mod pprof;

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, Int64Array, RecordBatch, StringViewArray};
use arrow::datatypes::SchemaRef;
use perfql_base::stacks::{
    Detail, FunctionId, Functions, StackColumns, StackReader, TextId, integers, stack_columns, texts,
};
use perfql_udf::stacks::{CallTree, Node};

use crate::columns::{Table, is_value, unknown_in};
use crate::units::Unit;
use crate::{Options, Result};

/// Beyond this, sums of weights could overflow an axis.
const MAX_WEIGHT: f64 = 1e30;

/// How much a format can show.
#[derive(Clone, Copy, PartialEq)]
pub enum Shows {
    Names,
    /// The binary, source file and line of each frame too.
    Lines,
    /// The time and thread of each sample too.
    Samples,
}

pub struct Event {
    /// `None` where the rows do not say.
    pub name: Option<String>,
    pub tree: CallTree<f64>,
}

impl Event {
    /// The nodes at which some stack ends.
    pub fn leaves(&self) -> impl Iterator<Item = &Node<f64>> {
        self.tree.nodes().iter().filter(|node| node.cost.own > 0.0)
    }
}

pub struct Sample {
    /// Its position in `Stacks::events`, and the node of that event's tree.
    pub event: usize,
    pub node: u32,
    pub weight: f64,
    pub time: Option<i64>,
    pub pid: u32,
    pub tid: u32,
    pub comm: Option<TextId>,
}

pub struct Stacks {
    /// Those with any weight, in the order in which they came.
    pub events: Vec<Event>,
    /// Only with `Shows::Samples`.
    pub samples: Vec<Sample>,
    reader: StackReader,
    shows: Shows,
    inline: bool,
    stack_columns: Vec<&'static str>,
    /// Without one, each row weighs 1.
    weight_column: Option<String>,
    weight_unit: Option<Unit>,
    /// Their values become the outermost frames.
    series_columns: Vec<String>,
    weightless: usize,
}

fn integer_at(column: &Option<Int64Array>, row: usize) -> Option<i64> {
    column.as_ref().filter(|column| column.is_valid(row)).map(|column| column.value(row))
}

fn text_at(column: &Option<StringViewArray>, row: usize) -> Option<&str> {
    column.as_ref().filter(|column| column.is_valid(row)).map(|column| column.value(row))
}

impl Stacks {
    pub fn new(schema: &SchemaRef, options: &Options, shows: Shows) -> Result<Self> {
        let stack_columns = stack_columns(schema);
        if stack_columns.is_empty() {
            fail!(
                "flame graphs and profile files need a column 'stack', a list of function names with the leaf first, \
                 as in SELECT stack, period FROM 'perf.data'"
            );
        }
        let has_frames = stack_columns.contains(&"frames");
        if options.inline == Some(true) && !has_frames {
            fail!("the option inline needs the column 'frames', since 'stack' has no inlined calls");
        }
        // Someone who selects `frames` alone wants what it adds, and pprof has its own switch to hide inlined calls.
        let inline = options.inline.unwrap_or(stack_columns == ["frames"] || shows == Shows::Lines && has_frames);
        let table = Table::new(&RecordBatch::new_empty(Arc::clone(schema)))?.with_units(options);
        let usual_series = if options.baseline.is_some() { "name" } else { "" };
        let series = table.find_all(options.series.as_deref().unwrap_or(usual_series))?;
        if options.baseline.is_some() && series.len() != 1 {
            fail!("the option baseline is a value of one column, which the option series names");
        }
        let series_columns: Vec<String> = series.iter().map(|column| column.name.clone()).collect();
        let values = schema.fields().iter().filter(|field| is_value(field) && !series_columns.contains(field.name()));
        let values: Vec<&str> = values.map(|field| field.name().as_str()).collect();
        let weight = match (&options.y, &values[..]) {
            (Some(name), _) => Some(table.find(name)?),
            _ if values.contains(&"period") => table.get("period"),
            (_, [] | [_]) => values.first().and_then(|name| table.get(name)),
            _ => fail!("any of {} could weigh the stacks; name one with the option y", values.join(", ")),
        };
        weight.map(|column| column.numbers()).transpose()?;
        let own_unit =
            weight.map(|column| column.unit()).filter(|unit| matches!(unit, Unit::Nanoseconds | Unit::Bytes));
        Ok(Self {
            events: Vec::new(),
            samples: Vec::new(),
            reader: StackReader::default(),
            shows,
            inline,
            stack_columns,
            weight_column: weight.map(|column| column.name.clone()),
            weight_unit: options.y_axis.unit.or(own_unit),
            series_columns,
            weightless: 0,
        })
    }

    pub fn reads(&self, column: &str) -> bool {
        let is_or_holds =
            |name: &String| name.strip_prefix(column).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        column == "event"
            || self.stack_columns.contains(&column)
            || self.weight_column.iter().chain(&self.series_columns).any(is_or_holds)
            || self.shows == Shows::Samples && ["time", "pid", "tid", "comm"].contains(&column)
    }

    /// Whether it takes anything from `frames` that only debug information has.
    pub fn reads_debug_info(&self) -> bool {
        self.inline || self.shows == Shows::Lines
    }

    /// Whether rows that differ only in `period` could come as one.
    pub fn only_sums_periods(&self) -> bool {
        self.shows == Shows::Names && self.weight_name() == "period" && self.series_columns.is_empty()
    }

    pub fn size(&self) -> usize {
        let nodes: usize = self.events.iter().map(|event| event.tree.nodes().len()).sum();
        self.reader.size() + nodes * 64 + self.samples.len() * size_of::<Sample>()
    }

    pub fn functions(&self) -> &Functions {
        &self.reader.functions
    }

    /// Each function's name, by number. One without is called after its binary.
    pub fn labels(&self) -> Vec<Cow<'_, str>> {
        let functions = self.functions();
        let label = |id: FunctionId| match functions.symbol(id) {
            Some(symbol) if !symbol.is_empty() => symbol.into(),
            _ => unknown_in(functions.file(id)).into(),
        };
        functions.ids().map(label).collect()
    }

    fn position_of(&mut self, event: Option<&str>) -> usize {
        self.events.iter().position(|known| known.name.as_deref() == event).unwrap_or_else(|| {
            self.events.push(Event { name: event.map(str::to_owned), tree: CallTree::default() });
            self.events.len() - 1
        })
    }

    /// For each column of `series`, from the innermost, the frame that each row gets.
    fn series_frames(&mut self, table: &Table) -> Result<Vec<Vec<FunctionId>>> {
        let mut series = Vec::new();
        for name in self.series_columns.iter().rev() {
            let labels = table.find(name)?.legend()?;
            let frames: Vec<_> = labels.names.iter().map(|name| self.reader.functions.named(name)).collect();
            series.push(labels.of_row.iter().map(|&label| frames[label]).collect());
        }
        Ok(series)
    }

    /// The batch may lack one of `frames` and `stack`.
    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let table = Table::new(batch)?;
        let weights = self.weight_column.as_ref().map(|name| table.find(name)?.numbers()).transpose()?;
        let series = self.series_frames(&table)?;
        let events = batch.column_by_name("event").map(texts).transpose()?;
        let of_samples = |name: &str| if self.shows == Shows::Samples { batch.column_by_name(name) } else { None };
        let [times, pids, tids] = ["time", "pid", "tid"].map(|name| of_samples(name).map(integers).transpose());
        let (times, pids, tids, comms) = (times?, pids?, tids?, of_samples("comm").map(texts).transpose()?);

        let stack_column = |name| if self.stack_columns.contains(&name) { batch.column_by_name(name) } else { None };
        let columns =
            StackColumns { frames: stack_column("frames"), stack: stack_column("stack"), ..Default::default() };
        let lines = self.shows == Shows::Lines;
        let stacks = self.reader.read(columns, Detail { inline: self.inline, lines, paths: lines })?;

        let mut stack = Vec::new();
        for row in 0..batch.num_rows() {
            let weight = weights.as_ref().map_or(1.0, |weights| weights[row]);
            if weight.is_nan() {
                self.weightless += 1;
                continue;
            } else if !(0.0..=MAX_WEIGHT).contains(&weight) {
                fail!("a stack cannot weigh {weight}; {} must be finite, and not negative", self.weight_name());
            } else if weight == 0.0 {
                continue;
            }
            stack.clear();
            stack.extend(stacks.get(row));
            stack.extend(series.iter().map(|frames| frames[row]));
            let event = self.position_of(text_at(&events, row));
            let node = self.events[event].tree.add(&stack, weight);
            if let (Shows::Samples, Some(node)) = (self.shows, node) {
                let [pid, tid] = [&pids, &tids].map(|ids| integer_at(ids, row).map(|id| id as u32));
                let (pid, tid) = (pid.unwrap_or(0), tid.or(pid).unwrap_or(0));
                let comm = self.reader.functions.text_id(text_at(&comms, row));
                self.samples.push(Sample { event, node, weight, time: integer_at(&times, row), pid, tid, comm });
            }
        }
        Ok(())
    }

    pub fn notes(&self) -> Vec<String> {
        let note = || format!("Left out: {} rows whose {} is NULL.", self.weightless, self.weight_name());
        (self.weightless > 0).then(note).into_iter().collect()
    }

    fn weight_name(&self) -> &str {
        self.weight_column.as_deref().unwrap_or("samples")
    }

    fn weighs_periods(&self) -> bool {
        matches!(self.weight_name(), "period" | "sum(period)")
    }

    pub fn is_cpu_time(&self, event: &Event) -> bool {
        self.weighs_periods() && event.name.as_deref().map(Unit::of_event) == Some(Unit::Nanoseconds)
    }

    /// What an event's weights count, and in which unit.
    pub fn measure(&self, event: &Event) -> (String, Unit) {
        let (name, unit) = match &event.name {
            Some(name) if self.weighs_periods() => (name.clone(), Unit::of_event(name)),
            Some(name) => (format!("{} of {name}", self.weight_name()), Unit::Plain),
            None => (self.weight_name().to_owned(), Unit::Plain),
        };
        (name, self.weight_unit.unwrap_or(unit))
    }
}
