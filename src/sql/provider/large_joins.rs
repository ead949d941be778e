//! A hash join holds all of its left side in memory, so the listing of a large binary belongs on the right.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, Projection};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::{MeasuredTable, SampledListing};

#[derive(Debug)]
pub struct ProbeWithLargeListings;

impl OptimizerRule for ProbeWithLargeListings {
    fn name(&self) -> &str {
        "probe_with_large_listings"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Join(join) = &plan else { return Ok(Transformed::no(plan)) };
        if !is_large(&join.left) || is_large(&join.right) || join.on.is_empty() || join.null_aware {
            return Ok(Transformed::no(plan));
        }
        let swapped = Join::try_new(
            Arc::clone(&join.right),
            Arc::clone(&join.left),
            join.on.iter().map(|(left, right)| (right.clone(), left.clone())).collect(),
            join.filter.clone(),
            join.join_type.swap(),
            join.join_constraint,
            join.null_equality,
            join.null_aware,
        )?;
        let columns = join.schema.columns().into_iter().map(Expr::Column).collect();
        let in_order = Projection::try_new(columns, Arc::new(LogicalPlan::Join(swapped)))?;
        Ok(Transformed::yes(LogicalPlan::Projection(in_order)))
    }
}

/// Whether the plan has a row for each of a large listing's.
fn is_large(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::TableScan(scan) => source_as_provider(&scan.source).is_ok_and(|table| {
            let sampled = table.downcast_ref::<SampledListing>();
            let listing = sampled.map_or(&*table, |sampled| &*sampled.listing);
            listing.downcast_ref::<MeasuredTable>().is_some_and(MeasuredTable::is_large)
        }),
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) => is_large(plan.inputs()[0]),
        _ => false,
    }
}
