//! The part of a plan that workers run: all that needs only one machine's rows, gathered into one stream.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::streaming::StreamingTableExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

use crate::Plan;
use crate::codec::RemoteScan;

fn is_aggregate(node: &Plan, mode: AggregateMode) -> bool {
    node.downcast_ref::<AggregateExec>().is_some_and(|aggregate| *aggregate.mode() == mode)
}

/// Whether a node is right however its rows are dealt out, and needs no disk.
fn works_on_any_share(node: &Plan) -> bool {
    let keeps_the_top = |sort: &SortExec| sort.fetch().is_some() && sort.preserve_partitioning();
    node.is::<FilterExec>()
        || node.is::<ProjectionExec>()
        || node.is::<UnnestExec>()
        || node.is::<UnionExec>()
        || node.is::<LocalLimitExec>()
        || node.is::<CooperativeExec>()
        || node.downcast_ref().is_some_and(keeps_the_top)
        || is_aggregate(node, AggregateMode::Partial)
}

/// Whether the whole of a plan can move to the workers.
pub fn is_movable(plan: &Plan) -> bool {
    plan.is::<RemoteScan>() || works_on_any_share(plan) && plan.children().into_iter().all(is_movable)
}

/// A node that `for_worker` never gives, such as one that reads other files, writes, or calls another machine.
pub fn forbidden_node(stage: &Plan) -> Result<Option<String>> {
    let mut name = None;
    stage.exists(|node| {
        let is_allowed = works_on_any_share(node)
            || node.is::<StreamingTableExec>()
            || node.is::<CoalescePartitionsExec>()
            || node.is::<SortPreservingMergeExec>()
            || is_aggregate(node, AggregateMode::PartialReduce);
        name = (!is_allowed).then(|| node.name().to_owned());
        Ok(!is_allowed)
    })?;
    Ok(name)
}

/// One partition with the rows of all, in order if those are.
pub fn gathered(plan: Plan, fetch: Option<usize>) -> Plan {
    match plan.output_ordering().cloned() {
        Some(order) => Arc::new(SortPreservingMergeExec::new(order, plan).with_fetch(fetch)),
        None => Arc::new(CoalescePartitionsExec::new(plan).with_fetch(fetch)),
    }
}

/// A movable plan, made to give one partition. `fetch` is how many rows its reader wants.
pub fn for_worker(plan: &Plan, fetch: Option<usize>) -> Result<Plan> {
    let rows = gathered(Arc::clone(plan), fetch);
    let is_plain = |partial: &&AggregateExec| {
        partial.limit_options().is_none() && partial.aggr_expr().iter().all(|call| call.order_bys().is_empty())
    };
    let Some(partial) = plan.downcast_ref::<AggregateExec>().filter(is_plain) else { return Ok(rows) };
    // A worker sends each group once, not once for each of its cores.
    let (groups, calls) = (partial.group_expr().as_final(), partial.aggr_expr().to_vec());
    let (mode, unfiltered) = (AggregateMode::PartialReduce, vec![None; calls.len()]);
    let merged = AggregateExec::try_new(mode, groups, calls, unfiltered, Arc::clone(&rows), partial.input_schema())?;
    Ok(if merged.schema() == plan.schema() { Arc::new(merged) } else { rows })
}

/// What a stage runs in. It has no table function, so nothing in it can launch a program.
pub fn session(builder: SessionStateBuilder) -> Result<SessionState> {
    let mut state = builder.build();
    perfql_sql::cluster::register_functions(&mut state)?;
    Ok(state)
}
