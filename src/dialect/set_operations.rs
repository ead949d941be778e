//! INTERSECT ALL and EXCEPT ALL, which count duplicates.
//!
//! DataFusion 55 plans them as joins that do not (apache/datafusion#12955 and #12956).

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{NullEquality, Result};
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::{
    Distinct, Expr, ExprFunctionExt, Join, JoinType, LogicalPlan, LogicalPlanBuilder, ident,
};

/// Numbers the copies of each row on both sides. The rows are then distinct, and the same join is right.
pub fn count_duplicates(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|node| {
        let LogicalPlan::Join(join) = &node else { return Ok(Transformed::no(node)) };
        if !is_set_operation_with_all(join) {
            return Ok(Transformed::no(node));
        }
        let (left, right) = (numbered(&join.left, "left copy")?, numbered(&join.right, "right copy")?);
        let keys = (left.schema().columns(), right.schema().columns());
        // DISTINCT changes no row here. It marks the join as done, for a view that is planned again.
        let joined = left.distinct()?.join_detailed(right.build()?, join.join_type, keys, None, join.null_equality)?;
        Ok(Transformed::yes(joined.project(join.schema.columns().into_iter().map(Expr::Column))?.build()?))
    });
    Ok(rewritten?.data)
}

/// Before optimization, only set operations take NULL as equal to NULL. Those without ALL have DISTINCT on the left.
fn is_set_operation_with_all(join: &Join) -> bool {
    matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti)
        && join.null_equality == NullEquality::NullEqualsNull
        && join.filter.is_none()
        && join.on.len() == join.left.schema().fields().len()
        && !matches!(*join.left, LogicalPlan::Distinct(Distinct::All(_)))
}

fn numbered(rows: &Arc<LogicalPlan>, name: &str) -> Result<LogicalPlanBuilder> {
    let columns: Vec<Expr> = rows.schema().columns().into_iter().map(Expr::Column).collect();
    let copy = row_number().partition_by(columns.clone()).build()?;
    let copy_name = copy.schema_name().to_string();
    LogicalPlanBuilder::from(Arc::clone(rows))
        .window([copy])?
        .project(columns.into_iter().chain([ident(copy_name).alias(name)]))
}
