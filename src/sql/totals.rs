//! What a summary's costs are shares of. A `LIMIT` or a `WHERE` hides that from whoever shows its rows.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use arrow::error::ArrowError;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use perfql_base::lock;
use perfql_base::stacks::{integers, texts};

/// The sum of the periods of each event, for a query that reads nothing but one call of `functions` or `call_tree`.
///
/// It is filled in by the time that the query gives its first row. For any other query it stays empty.
#[derive(Clone, Debug, Default)]
pub struct EventTotals(Arc<Mutex<HashMap<String, i64>>>);

impl EventTotals {
    pub fn of(&self, event: &str) -> Option<i64> {
        lock(&self.0).get(event).copied()
    }

    /// The event, if the samples have only one.
    pub fn only_event(&self) -> Option<String> {
        let totals = lock(&self.0);
        if totals.len() == 1 { totals.keys().next().cloned() } else { None }
    }

    /// `summary` has the columns `event` and `self`.
    pub(crate) fn note(&self, summary: &RecordBatch) -> Result<(), ArrowError> {
        let column = |name| Ok::<_, ArrowError>(summary.column(summary.schema_ref().index_of(name)?));
        let mut totals = HashMap::<String, i64>::new();
        for (event, cost) in texts(column("event")?)?.iter().zip(&integers(column("self")?)?) {
            let total = totals.entry(event.unwrap_or_default().into()).or_default();
            *total = total.saturating_add(cost.unwrap_or(0));
        }
        *lock(&self.0) = totals;
        Ok(())
    }
}

/// Whether all of a plan's numbers come from one summary.
pub fn reads_one_summary(plan: &LogicalPlan) -> Result<bool> {
    let mut sources = Vec::new();
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            sources.push(scan.table_name.table().to_owned());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(matches!(&sources[..], [only] if only.starts_with("functions#") || only.starts_with("call_tree#")))
}
