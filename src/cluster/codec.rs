//! A scan of the workers' files: a node of the coordinator's plan, and the bytes in which it travels.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use datafusion_proto::bytes::Serializeable;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use perfql_base::access::Access;
use perfql_sql::cluster::FileScan;
use prost::Message;

use crate::Plan;
use crate::protocol::{DatasetMessage, LayoutMessage};

/// It never runs. Each worker puts a scan of its own files in its place, with a partition for each of its cores.
#[derive(Debug)]
pub struct RemoteScan {
    scan: FileScan,
    properties: Arc<PlanProperties>,
}

impl RemoteScan {
    /// With one partition, the optimizer would not split aggregates and sorts into a part for each.
    pub fn plan(scan: FileScan, threads: usize) -> Result<Plan> {
        let (columns, partitions) = (EquivalenceProperties::new(scan.schema()?), threads.max(2));
        let partitioning = Partitioning::UnknownPartitioning(partitions);
        let properties = PlanProperties::new(columns, partitioning, EmissionType::Incremental, Boundedness::Bounded);
        Ok(Arc::new(Self { scan, properties: Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative)) }))
    }
}

impl DisplayAs for RemoteScan {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "RemoteScan: {}({})", self.scan.dataset.format.function(), self.scan.dataset.patterns.join(", "))
    }
}

impl ExecutionPlan for RemoteScan {
    fn name(&self) -> &str {
        "RemoteScan"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        internal_err!("a scan of the workers' files was not sent to them")
    }
}

#[derive(Clone, PartialEq, Message)]
struct ScanMessage {
    #[prost(message, required, tag = 1)]
    dataset: DatasetMessage,
    #[prost(message, required, tag = 2)]
    layout: LayoutMessage,
    #[prost(uint32, repeated, tag = 3)]
    projection: Vec<u32>,
    #[prost(bytes, repeated, tag = 4)]
    filters: Vec<Vec<u8>>,
    #[prost(uint64, optional, tag = 5)]
    limit: Option<u64>,
}

pub struct Codec {
    pub access: Access,
    /// What a scan becomes when it arrives.
    pub plan: Box<dyn Fn(FileScan) -> Result<Plan> + Send + Sync>,
}

impl Codec {
    pub fn of_coordinator() -> Self {
        Self { access: Access::default(), plan: Box::new(|scan| RemoteScan::plan(scan, 0)) }
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_encode(&self, node: Plan, bytes: &mut Vec<u8>, _: &dyn PhysicalProtoConverterExtension) -> Result<()> {
        let Some(RemoteScan { scan, .. }) = node.downcast_ref() else {
            return internal_err!("{} cannot be sent to a worker", node.name());
        };
        let message = ScanMessage {
            dataset: DatasetMessage::new(&scan.dataset),
            layout: LayoutMessage::new(&scan.layout)?,
            projection: scan.projection.iter().map(|&column| column as u32).collect(),
            // A filter only spares work, so one that cannot travel is left out.
            filters: scan.filters.iter().filter_map(|filter| Some(filter.to_bytes().ok()?.into())).collect(),
            limit: scan.limit.map(|limit| limit as u64),
        };
        bytes.extend(message.encode_to_vec());
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[Plan],
        context: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        let message = ScanMessage::decode(bytes).map_err(|error| internal_datafusion_err!("{error}"))?;
        (self.plan)(FileScan {
            dataset: message.dataset.within(&self.access)?,
            layout: message.layout.layout()?,
            projection: message.projection.into_iter().map(|column| column as usize).collect(),
            filters: message
                .filters
                .iter()
                .filter_map(|bytes| Expr::from_bytes_with_ctx(bytes, context).ok())
                .collect(),
            limit: message.limit.map(|limit| limit as usize),
        })
    }
}

impl fmt::Debug for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Codec")
    }
}
