//! Cuts a plan above each part that can move to the workers.
//!
//! The engine's own planner assumes that any worker can read any file, and may give a scan to only some of them. Here
//! each has files of its own, so each gets one task of every scan.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::TaskContext;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};

use super::on_workers::OnWorkers;
use crate::codec::Codec;
use crate::{Plan, stage};

#[derive(Debug)]
pub struct Distribute {
    pub workers: usize,
    /// It has the functions that a worker has.
    pub like_a_worker: Arc<TaskContext>,
}

impl Distribute {
    fn cut(&self, plan: Plan, fetch: Option<usize>) -> Result<Plan> {
        if stage::is_movable(&plan) {
            let stage = stage::for_worker(&plan, fetch)?;
            match self.try_sending(&stage) {
                Ok(()) => return OnWorkers::plan(stage, self.workers),
                Err(error) if plan.children().is_empty() => return Err(error),
                // This node stays here, and those below it may still go.
                Err(_) => {}
            }
        }
        let only_gathers = plan.is::<CoalescePartitionsExec>() || plan.is::<SortPreservingMergeExec>();
        let fetch = plan.fetch().filter(|_| only_gathers);
        Ok(plan.map_children(|child| self.cut(child, fetch).map(Transformed::yes))?.data)
    }

    fn try_sending(&self, stage: &Plan) -> Result<()> {
        let codec = Codec::of_coordinator();
        let bytes = physical_plan_to_bytes_with_extension_codec(Arc::clone(stage), &codec)?;
        physical_plan_from_bytes_with_extension_codec(&bytes, &self.like_a_worker, &codec).map(drop)
    }
}

impl PhysicalOptimizerRule for Distribute {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        self.cut(plan, None)
    }

    fn name(&self) -> &str {
        "Distribute"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
