//! Call stacks, added up into one tree for each event.

pub mod firefox;
pub mod flame;
pub mod folded;
pub mod pprof;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, StringViewArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef};
use rustc_hash::FxHashMap;

use crate::columns::{Table, is_value, texts};
use crate::units::Unit;
use crate::{Options, Result};

const UNKNOWN: &str = "[unknown]";

/// How much a format can show.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    Names,
    /// The binary, source file and line of each frame too.
    Lines,
    /// The time and thread of each sample too.
    Samples,
}

/// Texts are numbers in `Stacks::texts`, where 0 is the empty one.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Frame {
    pub name: u32,
    pub file: u32,
    pub source_file: u32,
    pub line: u32,
}

/// One path of calls. It comes after its parent.
pub struct Node {
    /// An event's root has none, and no frame.
    pub parent: Option<u32>,
    pub frame: Frame,
    pub event: u32,
    /// Of the rows whose stack ends here.
    pub weight: f64,
}

pub struct Event {
    /// `None` where the rows do not say.
    pub name: Option<String>,
    pub root: u32,
}

pub struct Sample {
    pub node: u32,
    pub weight: f64,
    pub time: Option<i64>,
    pub pid: u32,
    pub tid: u32,
    pub comm: u32,
}

pub struct Stacks {
    pub texts: Vec<Arc<str>>,
    pub nodes: Vec<Node>,
    /// Those with any weight, in the order in which they came.
    pub events: Vec<Event>,
    /// Only with `Detail::Samples`.
    pub samples: Vec<Sample>,
    detail: Detail,
    stack_column: &'static str,
    /// Without one, each row weighs 1.
    weight_column: Option<String>,
    weight_unit: Option<Unit>,
    /// Their values become the outermost frames.
    series_columns: Vec<String>,
    weightless: usize,
    text_numbers: FxHashMap<Arc<str>, u32>,
    children: FxHashMap<(u32, Frame), u32>,
}

fn holds_stacks(field: &Field) -> bool {
    let (DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _)) = field.data_type()
    else {
        return false;
    };
    match item.data_type() {
        DataType::Struct(fields) => fields.find("symbol").is_some(),
        other => !other.is_nested(),
    }
}

fn first_of(schema: &Schema, names: [&'static str; 2]) -> Option<&'static str> {
    names.into_iter().find(|name| schema.field_with_name(name).is_ok_and(holds_stacks))
}

/// The column that holds the stacks, if there is one.
pub fn column_of(schema: &Schema) -> Option<&'static str> {
    first_of(schema, ["stack", "frames"])
}

fn integers(column: Option<&ArrayRef>) -> Result<Option<Int64Array>> {
    column.map(|column| Ok(cast(column, &DataType::Int64)?.as_primitive::<Int64Type>().clone())).transpose()
}

fn integer_at(column: &Option<Int64Array>, row: usize) -> Option<i64> {
    column.as_ref().filter(|column| column.is_valid(row)).map(|column| column.value(row))
}

fn text_at(column: &Option<StringViewArray>, row: usize) -> Option<&str> {
    column.as_ref().filter(|column| column.is_valid(row)).map(|column| column.value(row))
}

impl Stacks {
    pub fn new(schema: &SchemaRef, options: &Options, detail: Detail) -> Result<Self> {
        let found = if detail == Detail::Lines { first_of(schema, ["frames", "stack"]) } else { column_of(schema) };
        let Some(stack_column) = found else {
            fail!(
                "flame graphs and profile files need a column 'stack', a list of function names with the leaf first, \
                 as in SELECT stack, period FROM 'perf.data'"
            );
        };
        let table = Table::new(&RecordBatch::new_empty(Arc::clone(schema)))?.with_units(options);
        let series = table.find_all(options.series.as_deref().unwrap_or_default())?;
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
            texts: vec!["".into()],
            nodes: Vec::new(),
            events: Vec::new(),
            samples: Vec::new(),
            detail,
            stack_column,
            weight_column: weight.map(|column| column.name.clone()),
            weight_unit: options.y_axis.unit.or(own_unit),
            series_columns,
            weightless: 0,
            text_numbers: [("".into(), 0)].into_iter().collect(),
            children: FxHashMap::default(),
        })
    }

    pub fn reads(&self, column: &str) -> bool {
        let is_or_holds =
            |name: &String| name.strip_prefix(column).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        [self.stack_column, "event"].contains(&column)
            || self.weight_column.iter().chain(&self.series_columns).any(is_or_holds)
            || self.detail == Detail::Samples && ["time", "pid", "tid", "comm"].contains(&column)
    }

    /// Whether rows that differ only in `period` could come as one.
    pub fn only_sums_periods(&self) -> bool {
        self.detail == Detail::Names && self.weight_name() == "period" && self.series_columns.is_empty()
    }

    pub fn size(&self) -> usize {
        self.nodes.len() * 80 + self.texts.len() * 128 + self.samples.len() * size_of::<Sample>()
    }

    pub fn text(&self, number: u32) -> &str {
        &self.texts[number as usize]
    }

    fn number(&mut self, text: &str) -> u32 {
        self.text_numbers.get(text).copied().unwrap_or_else(|| {
            let (text, number) = (Arc::<str>::from(text), self.texts.len() as u32);
            self.texts.push(Arc::clone(&text));
            self.text_numbers.insert(text, number);
            number
        })
    }

    fn named(&mut self, name: &str) -> Frame {
        Frame { name: self.number(if name.is_empty() { UNKNOWN } else { name }), ..Frame::default() }
    }

    fn root(&mut self, event: Option<&str>) -> u32 {
        self.events.iter().find(|known| known.name.as_deref() == event).map(|known| known.root).unwrap_or_else(|| {
            let root = self.nodes.len() as u32;
            self.nodes.push(Node {
                parent: None,
                frame: Frame::default(),
                event: self.events.len() as u32,
                weight: 0.0,
            });
            self.events.push(Event { name: event.map(str::to_owned), root });
            root
        })
    }

    fn child(&mut self, parent: u32, frame: Frame) -> u32 {
        *self.children.entry((parent, frame)).or_insert_with(|| {
            let event = self.nodes[parent as usize].event;
            self.nodes.push(Node { parent: Some(parent), frame, event, weight: 0.0 });
            self.nodes.len() as u32 - 1
        })
    }

    /// The frame for each entry of the lists.
    fn frames(&mut self, entries: &ArrayRef) -> Result<Vec<Frame>> {
        let field = |name: &str| entries.as_struct_opt().and_then(|frames| frames.column_by_name(name));
        let text_field = |name: &str| field(name).map(texts).transpose();
        let names = Some(texts(field("symbol").unwrap_or(entries))?);
        let (files, source_files, lines) = (text_field("file")?, text_field("source_file")?, integers(field("line"))?);
        let frame = |entry: usize| {
            let file = text_at(&files, entry);
            let mut frame = match (text_at(&names, entry), file.and_then(|file| file.rsplit('/').next())) {
                (None, Some(binary)) => self.named(&format!("[{}]", binary.trim_matches(['[', ']']))),
                (name, _) => self.named(name.unwrap_or_default()),
            };
            if self.detail == Detail::Lines {
                frame.file = self.number(file.unwrap_or_default());
                frame.source_file = self.number(text_at(&source_files, entry).unwrap_or_default());
                frame.line = integer_at(&lines, entry).and_then(|line| line.try_into().ok()).unwrap_or(0);
            }
            frame
        };
        Ok((0..entries.len()).map(frame).collect())
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let table = Table::new(batch)?;
        let weights = self.weight_column.as_ref().map(|name| table.find(name)?.numbers()).transpose()?;
        let series = self.series_columns.iter().map(|name| table.find(name)?.legend()).collect::<Result<Vec<_>>>()?;
        let events = batch.column_by_name("event").map(texts).transpose()?;
        let of_samples = |name: &str| batch.column_by_name(name).filter(|_| self.detail == Detail::Samples);
        let (times, pids, tids) =
            (integers(of_samples("time"))?, integers(of_samples("pid"))?, integers(of_samples("tid"))?);
        let comms = of_samples("comm").map(texts).transpose()?;

        let stacks = &table.find(self.stack_column)?.array;
        let lists = match stacks.data_type() {
            DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
                cast(stacks, &DataType::List(Arc::clone(item)))?
            }
            _ => Arc::clone(stacks),
        };
        let lists = lists.as_list::<i32>();
        // A slice of a list column still holds the entries of all the rows.
        let offsets = lists.value_offsets();
        let first = offsets[0] as usize;
        let frames = self.frames(&lists.values().slice(first, offsets[lists.len()] as usize - first))?;
        let unknown = [self.named(UNKNOWN)];

        for row in 0..batch.num_rows() {
            let weight = weights.as_ref().map_or(1.0, |weights| weights[row]);
            if !weight.is_nan() && !(0.0..=1e30).contains(&weight) {
                fail!("a stack cannot weigh {weight}; {} must be finite, and not negative", self.weight_name());
            } else if weight.is_nan() || weight == 0.0 {
                self.weightless += usize::from(weight.is_nan());
                continue;
            }
            let mut node = self.root(text_at(&events, row));
            for labels in &series {
                let frame = self.named(&labels.names[labels.of_row[row]]);
                node = self.child(node, frame);
            }
            let stack = &frames[offsets[row] as usize - first..offsets[row + 1] as usize - first];
            for frame in (if stack.is_empty() || lists.is_null(row) { &unknown } else { stack }).iter().rev() {
                node = self.child(node, *frame);
            }
            self.nodes[node as usize].weight += weight;
            if self.detail == Detail::Samples {
                let [pid, tid] = [&pids, &tids].map(|ids| integer_at(ids, row).map(|id| id as u32));
                let (pid, tid) = (pid.unwrap_or(0), tid.or(pid).unwrap_or(0));
                let comm = self.number(text_at(&comms, row).unwrap_or_default());
                self.samples.push(Sample { node, weight, time: integer_at(&times, row), pid, tid, comm });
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

    /// From a node up to the outermost frame.
    pub fn path<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = Frame> + 'a {
        let nodes = std::iter::successors(Some(node), |node| Some(&self.nodes[node.parent? as usize]));
        nodes.filter(|node| node.parent.is_some()).map(|node| node.frame)
    }

    /// The nodes at which some stack ends.
    pub fn leaves(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.weight > 0.0)
    }
}
