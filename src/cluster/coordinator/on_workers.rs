//! The node that runs its child on every worker, and gives all their rows.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion_distributed::{DistributedExec, NetworkBoundary, NetworkCoalesceExec, Stage};

use crate::{Plan, stage};

#[derive(Debug)]
pub struct OnWorkers {
    stage: Plan,
    workers: usize,
    properties: Arc<PlanProperties>,
}

impl OnWorkers {
    pub fn plan(stage: Plan, workers: usize) -> Result<Plan> {
        let properties = Arc::clone(query(&stage, workers)?.properties());
        Ok(Arc::new(Self { stage, workers, properties }))
    }
}

/// A worker takes each id only once, and a recursive query executes a plan many times.
fn query(stage: &Plan, workers: usize) -> Result<DistributedExec> {
    let boundary = NetworkCoalesceExec::try_new(Arc::clone(stage), workers, 1)?;
    let mut stage = boundary.input_stage().clone();
    if let Stage::Local(stage) = &mut stage {
        (stage.query_id, stage.num) = (uuid::Uuid::new_v4(), 1);
    }
    Ok(DistributedExec::new(stage::gathered(boundary.with_input_stage(stage)?, None)))
}

impl DisplayAs for OnWorkers {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "OnWorkers: count={}", self.workers)
    }
}

impl ExecutionPlan for OnWorkers {
    fn name(&self) -> &str {
        "OnWorkers"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.stage]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Self::plan(children.remove(0), self.workers)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        query(&self.stage, self.workers)?.execute(partition, context)
    }
}
