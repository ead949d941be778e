//! `functions`, `call_tree` and `diff`. Each is one aggregate over the samples, whose result is the whole table.

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Fields, Schema};
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::logical_expr::{AggregateUDF, Expr, LogicalPlan, LogicalPlanBuilder, cast, ident, lit};
use perfql_base::Job;
use perfql_base::units::Unit;
use perfql_samples::summaries::{DiffSummary, FunctionSummary, Summary, TreeSummary};

use crate::arguments::Arguments;
use crate::declaration::{Bound, Effect, Parameter, Source};
use crate::functions::summary::aggregate;
use crate::provider::{DerivedTable, with_names_only};

const ROWS: Parameter =
    Parameter::required("rows", "Samples: a table's name, a subquery, a source call or a path.").rows();
const EVENT: (&str, &str) = ("event", "Each event is summarized by itself.");

pub static FUNCTIONS: Source = Source {
    name: "functions",
    description: "The cost of each function by itself and with its callees, heaviest first: the job of `perf report --children`.",
    parameters: &[&[ROWS]],
    columns: &[&[
        EVENT,
        ("dso, symbol", "The function. What has no name is one row for each binary, with a NULL `symbol`."),
        ("self", "The sum of the periods of the samples in the function, calls inlined into it included."),
        ("total", "The same for the samples that have it anywhere on their stack. Recursion counts once."),
    ]],
    units: |column| ["self", "total"].contains(&column).then_some(Unit::Periods),
    example: "FROM functions('perf.data') ORDER BY total DESC LIMIT 10",
    effect: Effect::Reads,
    bind: |arguments| {
        let rows = with_names_only(arguments.rows("rows")?.clone())?;
        let mut columns = sample_columns(&rows, &["frames", "stack", "symbol"])?;
        if columns[2] == ident("symbol") {
            columns.extend(column_of(&rows, &["dso", "file"]).ok());
        }
        summarize::<FunctionSummary>(&FUNCTIONS, arguments, rows, columns, |_, _| {})
    },
};

pub static CALL_TREE: Source = Source {
    name: "call_tree",
    description: "One row for each distinct path of calls, depth first and heaviest first.",
    parameters: &[&[ROWS]],
    columns: &[&[
        EVENT,
        ("id, parent_id", "The row's position in that order, and its caller's. An outermost frame has no parent."),
        ("depth", "0 for an outermost frame."),
        ("symbol", "The function."),
        (
            "self, total",
            "The sum of the periods of the samples whose stack is this path, and of those that begin with it.",
        ),
    ]],
    units: |column| ["self", "total"].contains(&column).then_some(Unit::Periods),
    example: "SELECT repeat('  ', depth) || symbol AS calls, total FROM call_tree('perf.data') WHERE depth < 5 ORDER BY id",
    effect: Effect::Reads,
    bind: |arguments| {
        let rows = arguments.rows("rows")?.clone();
        let columns = sample_columns(&rows, &["stack", "frames", "symbol"])?;
        summarize::<TreeSummary>(&CALL_TREE, arguments, rows, columns, |_, _| {})
    },
};

pub static DIFF: Source = Source {
    name: "diff",
    description: "How each function's own cost changed between two sets of samples, largest change first. \
                  Functions match by name, whatever their binaries are called.",
    parameters: &[&[Parameter { name: "before", ..ROWS }, Parameter { name: "after", ..ROWS }]],
    columns: &[&[
        EVENT,
        ("symbol", "The function."),
        (
            "before, after",
            "The sum of its samples' periods: counts of the event, not shares. NULL where a side lacks the event.",
        ),
        ("delta", "`after - before`."),
        (
            "ci_low, ci_high",
            "The 95% interval of `delta` that sampling alone explains. It leaves out noise between runs.",
        ),
    ]],
    units: |column| ["before", "after", "delta", "ci_low", "ci_high"].contains(&column).then_some(Unit::Periods),
    example: "FROM diff('old.data', 'new.data') WHERE ci_low > 0 OR ci_high < 0",
    effect: Effect::Reads,
    bind: bind_diff,
};

fn bind_diff(arguments: &Arguments) -> Result<Bound> {
    const NAMES: [&str; 4] = ["event", "period", "symbol", "is_after"];
    let side = |name: &str| {
        let rows = arguments.rows(name)?;
        let columns = sample_columns(rows, &["symbol"])?.into_iter().zip([
            DataType::Utf8View,
            DataType::Int64,
            DataType::Utf8View,
        ]);
        let columns = columns.map(|(column, data_type)| cast(column, data_type)).chain([lit(name == "after")]);
        LogicalPlanBuilder::from(rows.clone()).project(columns.zip(NAMES).map(|(column, name)| column.alias(name)))
    };
    let both = side("before")?.union(side("after")?.build()?)?.build()?;
    summarize::<DiffSummary>(&DIFF, arguments, both, NAMES.map(ident).into(), |table, job| {
        let (events, deltas) = (table.column(0).as_string::<i32>(), table.column(4));
        for event in (0..table.num_rows()).filter(|&row| deltas.is_null(row)).map(|row| events.value(row)) {
            job.notice(format!(
                "diff: only one side has samples of {event}, so it has no delta; record both with the same events"
            ));
        }
    })
}

/// The first of these columns that the rows have.
fn column_of(rows: &LogicalPlan, names: &[&str]) -> Result<Expr> {
    let name = names.iter().find(|name| rows.schema().has_column_with_unqualified_name(name));
    name.map(|name| ident(*name)).ok_or_else(|| {
        plan_datafusion_err!(
            "the rows have no column {}; give it samples, as from samples('perf.data')",
            names.join(" or ")
        )
    })
}

fn sample_columns(rows: &LogicalPlan, functions: &[&str]) -> Result<Vec<Expr>> {
    [&["event"], &["period"], functions].into_iter().map(|names| column_of(rows, names)).collect()
}

/// For a worker, which finds them by name.
pub fn aggregates() -> [AggregateUDF; 3] {
    [
        aggregate::<FunctionSummary>(FUNCTIONS.name),
        aggregate::<TreeSummary>(CALL_TREE.name),
        aggregate::<DiffSummary>(DIFF.name),
    ]
}

fn summarize<S: Summary + Default + 'static>(
    source: &'static Source,
    arguments: &Arguments,
    rows: LogicalPlan,
    columns: Vec<Expr>,
    comment: fn(&RecordBatch, &Job),
) -> Result<Bound> {
    let (fields, aggregate) = (S::default().table().as_struct().fields().clone(), aggregate::<S>(source.name));
    let summary = LogicalPlanBuilder::from(rows).aggregate(Vec::<Expr>::new(), [aggregate.call(columns)])?.build()?;
    let is_declared =
        |name: &str| source.columns[0].iter().any(|(names, _)| names.split(", ").any(|declared| declared == name));
    let schema = Schema::new(fields.iter().filter(|field| is_declared(field.name())).cloned().collect::<Fields>());
    let table = DerivedTable::computed(source.name, Arc::new(schema), summary, &arguments.host, move |rows, job| {
        let table = RecordBatch::from(rows.column(0).as_list::<i32>().value(0).as_struct());
        comment(&table, job);
        Ok(table)
    });
    Ok(Bound::Table(Arc::new(table)))
}
