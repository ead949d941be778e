//! The columns of a sample, and what a query asks of them.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};

use super::locations::Depth;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    Recording,
    Event,
    Time,
    Period,
    Pid,
    Tid,
    Comm,
    Cpu,
    Ip,
    File,
    Dso,
    BuildId,
    Address,
    Symbol,
    SourceFile,
    Line,
    Stack,
    Frames,
    StackComplete,
    BranchStack,
    DataAddress,
    Weight,
    Merged,
    State,
    Fields,
    Folded,
}

/// So many of the last columns are only in some tables of samples.
const OPTIONAL_COLUMNS: usize = 3;

/// In the order of the table, and of the enum.
const COLUMNS: [(Column, &str); 26] = [
    (Column::Recording, "recording"),
    (Column::Event, "event"),
    (Column::Time, "time"),
    (Column::Period, "period"),
    (Column::Pid, "pid"),
    (Column::Tid, "tid"),
    (Column::Comm, "comm"),
    (Column::Cpu, "cpu"),
    (Column::Ip, "ip"),
    (Column::File, "file"),
    (Column::Dso, "dso"),
    (Column::BuildId, "build_id"),
    (Column::Address, "address"),
    (Column::Symbol, "symbol"),
    (Column::SourceFile, "source_file"),
    (Column::Line, "line"),
    (Column::Stack, "stack"),
    (Column::Frames, "frames"),
    (Column::StackComplete, "stack_complete"),
    (Column::BranchStack, "branch_stack"),
    (Column::DataAddress, "data_address"),
    (Column::Weight, "weight"),
    (Column::Merged, "merged"),
    (Column::State, "state"),
    (Column::Fields, "fields"),
    (Column::Folded, FOLDED),
];

/// The hidden column of a folded table: how many rows of the plain table each row stands for.
pub const FOLDED: &str = "folded rows";
/// The columns that folding adds up.
pub const SUMMED_COLUMNS: [&str; 2] = ["period", "merged"];
/// The columns in which samples seldom agree, so that they are never folded.
pub const UNFOLDABLE_COLUMNS: [&str; 5] = ["time", "branch_stack", "data_address", "weight", "fields"];

const TEXT: DataType = DataType::Utf8View;

fn fields<const N: usize>(fields: [(&str, DataType); N]) -> Fields {
    fields.into_iter().map(|(name, data_type)| Field::new(name, data_type, true)).collect()
}

pub(super) fn item(data_type: DataType) -> FieldRef {
    Arc::new(Field::new_list_field(data_type, true))
}

pub(super) fn frame_fields() -> Fields {
    use DataType::{Boolean, Int64, UInt64};
    fields([
        ("file", TEXT),
        ("address", UInt64),
        ("symbol", TEXT),
        ("source_file", TEXT),
        ("line", Int64),
        ("inlined", Boolean),
        ("build_id", TEXT),
        ("function_address", UInt64),
        ("function_file", TEXT),
    ])
}

pub(super) fn branch_fields() -> Fields {
    use DataType::{Boolean, Int64, UInt64};
    fields([
        ("from_ip", UInt64),
        ("to_ip", UInt64),
        ("from_symbol", TEXT),
        ("to_symbol", TEXT),
        ("mispredicted", Boolean),
        ("cycles", Int64),
    ])
}

impl Column {
    pub fn name(self) -> &'static str {
        COLUMNS[self as usize].1
    }

    fn data_type(self, selection: &Selection) -> DataType {
        use Column::*;
        match self {
            Recording | Event | Comm | File | Dso | BuildId | Symbol | SourceFile | State => TEXT,
            Self::Fields => DataType::Struct(selection.trace_fields.clone()),
            Time | Period | Pid | Tid | Cpu | Line | Weight | Merged | Folded => DataType::Int64,
            Ip | Address | DataAddress => DataType::UInt64,
            StackComplete => DataType::Boolean,
            Stack => DataType::List(item(TEXT)),
            Frames if selection.has_frame_dictionary => {
                let frames = Box::new(DataType::Struct(frame_fields()));
                DataType::List(item(DataType::Dictionary(Box::new(DataType::UInt32), frames)))
            }
            Frames => DataType::List(item(DataType::Struct(frame_fields()))),
            BranchStack => DataType::List(item(DataType::Struct(branch_fields()))),
        }
    }
}

/// Conditions that spare the work of naming samples which the query would drop. `None` admits every value.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub events: Option<Vec<String>>,
    pub comms: Option<Vec<String>>,
    pub pids: Option<Vec<i64>>,
    pub tids: Option<Vec<i64>>,
    pub cpus: Option<Vec<i64>>,
    pub times: Option<RangeInclusive<i64>>,
}

/// How much the reader of `frames` looks at. What it does not is left NULL, or out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FrameDetail {
    /// Which function each frame is of, without inlined ones. It needs no debug information.
    Functions,
    /// `function_file` too.
    FunctionsAndSources,
    #[default]
    Everything,
}

/// What a query wants of the samples.
#[derive(Clone, Debug)]
pub struct Selection {
    pub columns: Vec<Column>,
    pub filter: Filter,
    pub frames: FrameDetail,
    /// Whether the items of `frames` are keys into each batch's distinct frames. Not with [`FrameDetail::Everything`].
    pub has_frame_dictionary: bool,
    /// Whether samples that agree in all columns but the [`SUMMED_COLUMNS`] may be one row.
    pub is_folded: bool,
    /// Whether the rows are all of each thread's life.
    pub is_wall_clock: bool,
    /// The members of `fields`.
    pub trace_fields: Fields,
}

impl Selection {
    pub fn everything() -> Self {
        Self::everything_of(false, Fields::empty())
    }

    /// With `state` and `fields`, where they can have values.
    pub fn everything_of(is_wall_clock: bool, trace_fields: Fields) -> Self {
        let mut columns: Vec<Column> =
            COLUMNS[..COLUMNS.len() - OPTIONAL_COLUMNS].iter().map(|(column, _)| *column).collect();
        columns.extend(is_wall_clock.then_some(Column::State));
        columns.extend((!trace_fields.is_empty()).then_some(Column::Fields));
        let (filter, frames) = (Filter::default(), FrameDetail::Everything);
        Self { columns, filter, frames, has_frame_dictionary: false, is_folded: false, is_wall_clock, trace_fields }
    }

    /// The same with its rows folded, and with the column [`FOLDED`].
    pub fn folded(mut self) -> Self {
        self.columns.push(Column::Folded);
        Self { is_folded: true, ..self }
    }

    pub fn schema(&self) -> SchemaRef {
        let field = |column: &Column| Field::new(column.name(), column.data_type(self), true);
        Arc::new(Schema::new(self.columns.iter().map(field).collect::<Fields>()))
    }

    pub(super) fn has(&self, columns: &[Column]) -> bool {
        columns.iter().any(|column| self.columns.contains(column))
    }

    /// Whether the query, if there are several events, can only be adding them together. Counting samples is fine,
    /// and a tracepoint's fields tell which it is.
    pub fn mixes_events(&self) -> bool {
        self.columns.iter().any(|column| *column != Column::Folded) && !self.has(&[Column::Event, Column::Fields])
    }

    pub fn reads_binaries(&self) -> bool {
        self.depth() >= Depth::Address
    }

    pub(super) fn depth(&self) -> Depth {
        self.columns.iter().map(|&column| self.depth_of(column)).max().unwrap_or(Depth::Nothing)
    }

    /// A query can want lines without functions.
    pub(super) fn wants_symbols(&self) -> bool {
        self.columns.iter().any(|&column| matches!(self.depth_of(column), Depth::Symbol | Depth::Inlining))
    }

    pub(super) fn wants_debug_info(&self) -> bool {
        self.depth() >= Depth::Line || self.has(&[Column::Frames]) && self.frames == FrameDetail::FunctionsAndSources
    }

    fn depth_of(&self, column: Column) -> Depth {
        use Column::*;
        match column {
            File | Dso => Depth::Mapping,
            BuildId | Address => Depth::Address,
            Frames if self.frames == FrameDetail::Everything => Depth::Inlining,
            Symbol | Stack | Frames | StackComplete | BranchStack => Depth::Symbol,
            SourceFile | Line => Depth::Line,
            _ => Depth::Nothing,
        }
    }
}
