//! Tells a query that it reads the periods of unlike events from samples that a table holds.

use std::sync::Arc;

use datafusion::catalog::{MemTable, TableProvider};
use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{LogicalPlan, TableScan};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use perfql_base::Observer;
use perfql_base::stacks::texts;
use perfql_samples::MixedEvents;

use crate::host::Host;

/// It changes no plan, and must run after unread columns have been dropped. Recordings give the notice as they are read.
#[derive(Debug)]
pub struct NoticeMixedEvents(pub Arc<Host>);

impl OptimizerRule for NoticeMixedEvents {
    fn name(&self) -> &str {
        "notice_mixed_events"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        if let LogicalPlan::TableScan(scan) = &plan
            && let Some(notice) = mixed_events(scan).and_then(|events| events.notice())
        {
            self.0.notice(&notice);
        }
        Ok(Transformed::no(plan))
    }
}

/// The events in a table, if the scan reads their periods and nothing that tells them apart.
fn mixed_events(scan: &TableScan) -> Option<MixedEvents> {
    let reads = |column| scan.projected_schema.has_column_with_unqualified_name(column);
    if !reads("period") || reads("event") || reads("fields") {
        return None;
    }
    let provider = source_as_provider(&scan.source).ok()?;
    let table = provider.downcast_ref::<MemTable>()?;
    let (position, events) = (table.schema().index_of("event").ok()?, MixedEvents::default());
    for partition in &table.batches {
        for batch in partition.try_read().ok()?.iter() {
            let names = texts(batch.column(position)).ok()?;
            let mut last = None;
            events.add(names.iter().flatten().filter(|name| last.replace(*name) != Some(*name)));
        }
    }
    Some(events)
}
