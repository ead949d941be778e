//! A window function over rows of which no column is read, such as `row_number() OVER (ORDER BY random())`.
//!
//! DataFusion 55 drops the unread columns, and its window operator then fails on a batch that has none.

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

/// Gives such a window a constant column. It must be the last rule, or that column is dropped too.
#[derive(Debug)]
pub struct FillEmptyWindows;

impl OptimizerRule for FillEmptyWindows {
    fn name(&self) -> &str {
        "fill_empty_windows"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Window(window) = &plan else { return Ok(Transformed::no(plan)) };
        if !window.input.schema().fields().is_empty() {
            return Ok(Transformed::no(plan));
        }
        let filled = LogicalPlanBuilder::from(window.input.clone())
            .project([lit(true).alias("window filler")])?
            .window(window.window_expr.clone())?
            .project(window.schema.columns().into_iter().map(Expr::Column))?;
        filled.build().map(Transformed::yes)
    }
}
