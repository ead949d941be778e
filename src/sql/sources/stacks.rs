//! `functions`, `call_tree`, `callers` and `diff`. Each is an aggregate over the samples, whose state gives the table.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use datafusion::common::{Result, ScalarValue, plan_err};
use datafusion::functions_aggregate::expr_fn::min;
use datafusion::logical_expr::{AggregateUDF, Expr, LogicalPlan, LogicalPlanBuilder, ident, lit};
use perfql_base::Job;
use perfql_base::columns::{LIST_POSITION, LOCKSTEP};
use perfql_base::stacks::stack_columns;
use perfql_base::units::Unit;
use perfql_samples::FrameDetail;
use perfql_samples::summaries::{
    ARGUMENTS, CallerSummary, CostSummary, FunctionSummary, Summary, TreeSummary, diff_table,
};

use crate::arguments::{Argument, Arguments};
use crate::declaration::{Bound, Effect, Offer, Parameter, Source};
use crate::error::external;
use crate::functions::summary::aggregate;
use crate::provider::{DerivedTable, TwoPlans, with_frames_for_summary};

const ROWS: Parameter =
    Parameter::required("rows", "Samples: a table's name, a subquery, a source call or a path.").rows();
const INLINE: Parameter = Parameter::optional(
    "inline",
    "`true` makes inlined calls functions too. It needs `frames`, and debug information.",
)
.offering(Offer::Boolean);
const EVENT: (&str, &str) = ("event", "Each event is summarized by itself.");

pub static FUNCTIONS: Source = Source {
    name: "functions",
    description: "The cost of each function by itself and with its callees, heaviest first: the job of `perf report --children`.",
    parameters: &[&[ROWS, INLINE]],
    columns: &[&[
        EVENT,
        (
            "dso, symbol",
            "The function. Two of one name are two rows. A binary that is missing is one row, with a NULL `symbol`.",
        ),
        (
            "self",
            "The sum of the periods of the samples in the function. Without `inline`, calls inlined into it are included.",
        ),
        ("total", "The same for the samples that have it anywhere on their stack. Recursion counts once."),
        ("address", "The ELF address at which it starts. NULL if it is only inlined, or its builds differ in this."),
        ("source_file", "Where it is defined, from the debug information."),
    ]],
    units: |column| ["self", "total"].contains(&column).then_some(Unit::Periods),
    example: "FROM functions('perf.data') ORDER BY total DESC LIMIT 10",
    effect: Effect::Reads,
    bind: bind_functions,
};

pub static CALL_TREE: Source = Source {
    name: "call_tree",
    description: "One row for each distinct path of calls, depth first and heaviest first.",
    parameters: &[&[ROWS, INLINE]],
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
        let state = Input::of(arguments, "rows")?.summarized::<TreeSummary>(&CALL_TREE, FrameDetail::Functions)?;
        let schema = TreeSummary::default().table().map_err(external)?.schema();
        let totals = arguments.host.totals();
        let table = DerivedTable::computed(CALL_TREE.name, schema, state, &arguments.host, move |state, _| {
            let table = restored::<TreeSummary>(state, 0)?.table()?;
            totals.note(&table)?;
            Ok(table)
        });
        Ok(Bound::Table(Arc::new(table)))
    },
};

pub static CALLERS: Source = Source {
    name: "callers",
    description: "Who calls a function, costliest first. It fails if no sample has the function on its stack.",
    parameters: &[&[ROWS, Parameter::required("function", "Its name, as `caller_of` takes it."), INLINE]],
    columns: &[&[
        EVENT,
        ("caller", "The calling function; NULL where it has no name."),
        ("samples, cost", "How many samples were in calls from there, and the sum of their periods."),
    ]],
    units: |column| (column == "cost").then_some(Unit::Periods),
    example: "FROM callers('perf.data', 'fizz_buzz')",
    effect: Effect::Reads,
    bind: bind_callers,
};

pub static DIFF: Source = Source {
    name: "diff",
    description: "How each function's cost changed between two sets of samples, largest change first. \
                  Functions match by name, whatever their binaries are called.",
    parameters: &[&[Parameter { name: "before", ..ROWS }, Parameter { name: "after", ..ROWS }, INLINE]],
    columns: &[&[
        EVENT,
        ("symbol", "The function, with its clones, such as `f.constprop.0`. NULL for all that cannot be matched."),
        (
            "before, after",
            "The sum of its samples' periods: counts of the event, not shares. NULL where a side lacks the event.",
        ),
        ("delta", "`after - before`."),
        (
            "ci_low, ci_high",
            "The 95% interval of `delta` that sampling alone explains. It leaves out noise between runs. NULL where \
             `merged` is.",
        ),
        (
            "total_before, total_after, total_delta",
            "The same with its callees. A function that only calls others has a row where the query reads one of these.",
        ),
    ]],
    units: |column| (!["event", "symbol"].contains(&column)).then_some(Unit::Periods),
    example: "FROM diff('old.data', 'new.data') WHERE ci_low > 0 OR ci_high < 0",
    effect: Effect::Reads,
    bind: bind_diff,
};

/// For a worker, which finds them by name.
pub fn aggregates() -> [AggregateUDF; 4] {
    [
        aggregate::<FunctionSummary>(FUNCTIONS.name),
        aggregate::<TreeSummary>(CALL_TREE.name),
        aggregate::<CallerSummary>(CALLERS.name),
        aggregate::<CostSummary>(DIFF.name),
    ]
}

fn bind_functions(arguments: &Arguments) -> Result<Bound> {
    let (input, schema) =
        (Input::of(arguments, "rows")?, FunctionSummary::default().table().map_err(external)?.schema());
    let table = |detail| -> Result<DerivedTable> {
        let state = input.summarized::<FunctionSummary>(&FUNCTIONS, detail)?;
        let totals = arguments.host.totals();
        Ok(DerivedTable::computed(FUNCTIONS.name, Arc::clone(&schema), state, &arguments.host, move |state, _| {
            let table = restored::<FunctionSummary>(state, 0)?.table()?;
            totals.note(&table)?;
            Ok(table)
        }))
    };
    let (full, lean) = (table(FrameDetail::FunctionsAndSources)?, table(FrameDetail::Functions)?);
    Ok(Bound::Table(Arc::new(TwoPlans { full, lean, costly_columns: &["source_file"] })))
}

fn bind_callers(arguments: &Arguments) -> Result<Bound> {
    let name = arguments.required("function")?.text()?;
    let input = Input { function: Some(name.clone()), ..Input::of(arguments, "rows")? };
    let state = input.summarized::<CallerSummary>(&CALLERS, FrameDetail::Functions)?;
    let (schema, inline) = (CallerSummary::default().table().map_err(external)?.schema(), input.inline);
    let table = DerivedTable::computed(CALLERS.name, schema, state, &arguments.host, move |state, _| {
        let summary = restored::<CallerSummary>(state, 0)?;
        summary.check(&name, inline)?;
        summary.table()
    });
    Ok(Bound::Table(Arc::new(table)))
}

fn bind_diff(arguments: &Arguments) -> Result<Bound> {
    let (full, lean) = (diff(arguments, true)?, diff(arguments, false)?);
    Ok(Bound::Table(Arc::new(TwoPlans { full, lean, costly_columns: &["total_before", "total_after", "total_delta"] })))
}

fn diff(arguments: &Arguments, with_totals: bool) -> Result<DerivedTable> {
    let side = |name: &str| {
        let mut input = Input::of(arguments, name)?;
        // Only the sampled function counts then, so stacks need not be unwound.
        if !with_totals && !input.inline && input.has("symbol") {
            input.stack_columns.clear();
        }
        let state = input.summarized::<CostSummary>(&DIFF, FrameDetail::Functions)?;
        LogicalPlanBuilder::from(state).project([ident("state"), lit(name == "after").alias("is_after")])
    };
    let states = side("before")?.union(side("after")?.build()?)?.build()?;
    let nothing = CostSummary::default();
    let schema = diff_table(&nothing, &nothing, &Job::default()).map_err(external)?.schema();
    Ok(DerivedTable::computed(DIFF.name, schema, states, &arguments.host, |states, job| {
        let row_of_before = usize::from(states.column(1).as_boolean().value(0));
        diff_table(&restored(states, row_of_before)?, &restored(states, 1 - row_of_before)?, job)
    }))
}

/// Whether some rows are samples, and not those of a measurement.
pub fn are_samples(rows: &LogicalPlan) -> bool {
    ["event", "period"].iter().all(|column| rows.schema().has_column_with_unqualified_name(column))
}

/// For `compare`: a row for each run of each name, with the `state` of its costs, in the order of measuring.
pub fn costs_by_run(arguments: &Arguments) -> Result<LogicalPlan> {
    let input = Input { wants_paths: true, ..Input::of(arguments, "rows")? };
    if !input.has("name") {
        return plan_err!(
            "the samples have no column name, which tells the sides apart. Sample a list, as in sampling([a, b], runs => \
             20, lockstep => true); for two recordings, use diff"
        );
    }
    let present = |columns: &'static [&str]| columns.iter().copied().filter(|column| input.has(column));
    let keys =
        present(&["name", "measurement_id", "run", "recording", LIST_POSITION, LOCKSTEP, "exit_code"]).map(ident);
    let start = present(&["time"]).map(|time| min(ident(time)).alias(time));
    let state = input.state::<CostSummary>(&DIFF);
    LogicalPlanBuilder::from(with_frames_for_summary(input.rows.clone(), FrameDetail::Functions)?)
        .aggregate(keys, start.chain([state]))?
        .sort(present(&["time", "name"]).map(|column| ident(column).sort(true, false)))?
        .build()
}

/// The summary whose state is in the first column of a row.
fn restored<S: Summary + Default>(states: &RecordBatch, row: usize) -> perfql_base::Result<S> {
    let mut summary = S::default();
    summary.merge(states.column(0).as_list::<i32>().value(row).as_struct())?;
    Ok(summary)
}

/// The samples that a summary reads.
struct Input<'a> {
    rows: &'a LogicalPlan,
    /// Without any, it reads `symbol`.
    stack_columns: Vec<&'static str>,
    inline: bool,
    function: Option<String>,
    /// Otherwise the names of the binaries will do.
    wants_paths: bool,
}

impl<'a> Input<'a> {
    fn of(arguments: &'a Arguments, name: &str) -> Result<Self> {
        let rows = arguments.rows(name)?;
        let inline = arguments.read(INLINE.name, Argument::boolean)?.unwrap_or(false);
        let input =
            Self { rows, stack_columns: stack_columns_to_read(rows), inline, function: None, wants_paths: false };
        let missing = match ["event", "period"].into_iter().find(|name| !input.has(name)) {
            None if input.stack_columns.is_empty() && !input.has("symbol") => Some("frames, stack or symbol"),
            missing => missing,
        };
        if let Some(missing) = missing {
            return plan_err!("the rows have no column {missing}; give it samples, as from samples('perf.data')");
        }
        if inline && !input.stack_columns.contains(&"frames") {
            return plan_err!("inline needs the column frames, since stack and symbol have no inlined calls");
        }
        Ok(input)
    }

    fn has(&self, column: &str) -> bool {
        self.rows.schema().has_column_with_unqualified_name(column)
    }

    fn argument(&self, name: &str) -> Expr {
        let reads_symbol = self.stack_columns.is_empty();
        match name {
            "inline" => lit(self.inline),
            "function" => self.function.clone().map_or(lit(ScalarValue::Null), lit),
            "frames" | "stack" if self.stack_columns.contains(&name) => ident(name),
            "file" if reads_symbol && self.has("dso") && !(self.wants_paths && self.has("file")) => ident("dso"),
            "symbol" | "file" | "build_id" if reads_symbol && self.has(name) => ident(name),
            "event" | "period" | "merged" if self.has(name) => ident(name),
            _ => lit(ScalarValue::Null),
        }
    }

    /// A plan of one row, whose column `state` is that of the summary. `detail` is what it needs without `inline`.
    fn summarized<S: Summary + Default + 'static>(&self, source: &Source, detail: FrameDetail) -> Result<LogicalPlan> {
        let rows = if self.inline { self.rows.clone() } else { with_frames_for_summary(self.rows.clone(), detail)? };
        LogicalPlanBuilder::from(rows).aggregate(Vec::<Expr>::new(), [self.state::<S>(source)])?.build()
    }

    fn state<S: Summary + Default + 'static>(&self, source: &Source) -> Expr {
        aggregate::<S>(source.name).call(ARGUMENTS.map(|name| self.argument(name)).into()).alias("state")
    }
}

/// Where a column of some rows comes from.
#[derive(PartialEq)]
enum Origin {
    /// Unchanged from `samples` or `sampling`.
    Samples,
    /// From an expression of the query.
    Computed,
    Unknown,
}

fn origin_of(plan: &LogicalPlan, name: &str) -> Origin {
    match plan {
        LogicalPlan::TableScan(scan) => match scan.table_name.table().split_once('#') {
            Some(("samples" | "sampling", _)) => Origin::Samples,
            _ => Origin::Unknown,
        },
        LogicalPlan::Projection(projection) => {
            let mut columns = projection.schema.fields().iter().zip(&projection.expr);
            match columns.find(|(field, _)| field.name() == name).map(|(_, expr)| expr.clone().unalias()) {
                Some(Expr::Column(column)) if column.name == name => origin_of(&projection.input, name),
                _ => Origin::Computed,
            }
        }
        LogicalPlan::Filter(_) | LogicalPlan::Sort(_) | LogicalPlan::Limit(_) | LogicalPlan::SubqueryAlias(_) => {
            origin_of(plan.inputs()[0], name)
        }
        _ => Origin::Unknown,
    }
}

/// Which of `frames` and `stack` to give the reader of stacks. If the query edited one, that is what it means. The
/// reader gets both, to compare them, only where the plan does not tell.
fn stack_columns_to_read(rows: &LogicalPlan) -> Vec<&'static str> {
    let columns = stack_columns(rows.schema().as_arrow());
    if columns.len() < 2 {
        return columns;
    }
    match (origin_of(rows, "frames"), origin_of(rows, "stack")) {
        (Origin::Computed, Origin::Computed) | (Origin::Unknown, Origin::Unknown) => columns,
        (_, Origin::Computed) => vec!["stack"],
        _ => vec!["frames"],
    }
}

/// Whether a column holds stacks that the reader will take from another.
pub fn is_spare_stack_column(rows: &LogicalPlan, name: &str) -> bool {
    stack_columns(rows.schema().as_arrow()).contains(&name) && !stack_columns_to_read(rows).contains(&name)
}
