//! What a query lets a scan of files skip: files by their folders, samples before they are named, and DWARF.

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator};
use datafusion::physical_expr::create_physical_expr;
use perfql_base::entry::Entry;
use perfql_samples::{Filter, FrameDetail};
use perfql_tables::dataset::Layout;
use perfql_tables::format::Samples;

use super::FilesTable;
use crate::error::external;

pub fn is_about_folders(condition: &Expr, layout: &Layout) -> bool {
    let (columns, folders) = (condition.column_refs(), layout.folder_schema());
    !columns.is_empty()
        && columns.iter().all(|column| folders.index_of(&column.name).is_ok())
        && !condition.is_volatile()
}

/// The files whose folders meet the conditions. One that cannot be worked out here drops none.
pub fn prune(files: Vec<Entry>, layout: &Layout, conditions: &[Expr]) -> Result<Vec<Entry>> {
    let folders = layout.folder_values(&files).map_err(external)?;
    let conditions = conditions.iter().filter(|condition| is_about_folders(condition, layout));
    let verdicts: Vec<_> = conditions.filter_map(|condition| holds(condition, &folders).ok()).collect();
    let is_kept =
        |(at, file): &(usize, Entry)| verdicts.iter().all(|holds| holds[*at]) || !layout.is_told_by_folders(file);
    Ok(files.into_iter().enumerate().filter(is_kept).map(|(_, file)| file).collect())
}

fn holds(condition: &Expr, rows: &RecordBatch) -> Result<Vec<bool>> {
    let (condition, schema) = (unnormalize_col(condition.clone()), DFSchema::try_from(rows.schema())?);
    let condition =
        create_physical_expr(&condition, &schema, &ExecutionProps::new(), &PhysicalPlanningContext::default())?;
    let values = arrow::compute::cast(&condition.evaluate(rows)?.into_array(rows.num_rows())?, &DataType::Boolean)?;
    Ok(values.as_boolean().iter().map(|value| value == Some(true)).collect())
}

pub fn is_for_decoder(condition: &Expr) -> bool {
    narrow(&mut Filter::default(), condition).is_some()
}

pub fn for_decoder(conditions: &[Expr]) -> Filter {
    let mut filter = Filter::default();
    for condition in conditions.iter().flat_map(split_conjunction) {
        narrow(&mut filter, condition);
    }
    filter
}

/// Adds a condition to the filter, if it is of a kind that the decoder can test.
fn narrow(filter: &mut Filter, condition: &Expr) -> Option<()> {
    if let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition
        && left.try_as_col().is_some_and(|column| column.name == "time")
        && let Some(time) = right.as_literal().and_then(integer)
    {
        let (first, last) = filter.times.clone().map_or((i64::MIN, i64::MAX), |times| times.into_inner());
        filter.times = Some(match op {
            Operator::Gt | Operator::GtEq => first.max(time)..=last,
            Operator::Lt | Operator::LtEq => first..=last.min(time),
            Operator::Eq => time..=time,
            _ => return None,
        });
        return Some(());
    }
    let (column, values) = alternatives(condition)?;
    let texts = || values.iter().map(|value| Some(value.try_as_str()??.to_owned())).collect::<Option<Vec<_>>>();
    let integers = || values.iter().copied().map(integer).collect::<Option<Vec<_>>>();
    match column {
        "event" => filter.events = Some(texts()?),
        "comm" => filter.comms = Some(texts()?),
        "pid" => filter.pids = Some(integers()?),
        "tid" => filter.tids = Some(integers()?),
        "cpu" => filter.cpus = Some(integers()?),
        _ => return None,
    }
    Some(())
}

fn integer(value: &ScalarValue) -> Option<i64> {
    i64::try_from(value.clone()).ok().filter(|_| value.data_type() == DataType::Int64)
}

/// The column and values of `column = a`, `column IN (a, b)` or `column = a OR column = b`.
fn alternatives(condition: &Expr) -> Option<(&str, Vec<&ScalarValue>)> {
    match condition {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => {
            Some((&left.try_as_col()?.name, vec![right.as_literal()?]))
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            let ((column, values), (other_column, more)) = (alternatives(left)?, alternatives(right)?);
            (column == other_column).then(|| (column, [values, more].concat()))
        }
        Expr::InList(list) if !list.negated => {
            Some((&list.expr.try_as_col()?.name, list.list.iter().map(Expr::as_literal).collect::<Option<_>>()?))
        }
        _ => None,
    }
}

/// For a reader that takes only a part of `frames`. Wherever the plan merely passes that column up from a recording,
/// it spares reading DWARF.
pub fn with_frame_detail(plan: LogicalPlan, detail: FrameDetail) -> Result<LogicalPlan> {
    with_frames(plan, detail, false)
}

/// The same for a summary, which can also take the frames as a dictionary, and then names each distinct one only once.
pub fn with_frames_for_summary(plan: LogicalPlan, detail: FrameDetail) -> Result<LogicalPlan> {
    with_frames(plan, detail, true)
}

fn with_frames(plan: LogicalPlan, frames: FrameDetail, has_frame_dictionary: bool) -> Result<LogicalPlan> {
    let looks_into_frames =
        |expr: &Expr| expr.try_as_col().is_none() && expr.column_refs().iter().any(|column| column.name == "frames");
    let has_frame_dictionary = match &plan {
        LogicalPlan::TableScan(scan) => {
            let Some((table, samples)) = FilesTable::of_samples(scan) else { return Ok(plan) };
            let table = table.read_as(Samples { frames, has_frame_dictionary, ..samples });
            return table.scan_like(scan, scan.projection.clone());
        }
        _ if plan.expressions().iter().any(looks_into_frames) => return Ok(plan),
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Limit(_) => has_frame_dictionary,
        // The few rows that a filter leaves of many batches would keep all their dictionaries in memory.
        LogicalPlan::Filter(filter) => {
            has_frame_dictionary && split_conjunction(&filter.predicate).into_iter().all(is_for_decoder)
        }
        _ => return Ok(plan),
    };
    let changed = plan.map_children(|input| with_frames(input, frames, has_frame_dictionary).map(Transformed::yes))?;
    changed.data.recompute_schema()
}
