//! The table of `samples`: it hands a scan's columns and simple filters to the decoder, and reads it in parallel.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DataFusionError, Result, ScalarValue};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use futures::StreamExt;
use futures::stream::BoxStream;
use perfql_measure::samples::{Filter, Partition, Scan, Selection};
use perfql_measure::{Error, failure};

use super::{OpenPartition, scan_of};
use crate::error::external;
use crate::host::{Host, lock};

#[derive(Clone, Debug)]
pub struct SamplesTable {
    pub patterns: Vec<String>,
    pub symfs: Option<PathBuf>,
    pub names_only: bool,
    pub host: Arc<Host>,
}

fn failed(error: Error) -> DataFusionError {
    external(match error {
        Error::Failed(cause) => failure!("samples: {cause}"),
        Error::Cancelled => Error::Cancelled,
    })
}

impl SamplesTable {
    fn start(&self, selection: &Selection) -> Result<Arc<Scan>> {
        Scan::new(&self.patterns, self.symfs.clone(), selection.clone(), self.host.job()).map(Arc::new).map_err(failed)
    }
}

#[async_trait]
impl TableProvider for SamplesTable {
    fn schema(&self) -> SchemaRef {
        Selection::everything().schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| match narrow(&mut Filter::default(), filter) {
            Some(()) => TableProviderFilterPushDown::Inexact,
            None => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut selection = Selection { names_only: self.names_only, ..Selection::everything() };
        if let Some(projection) = projection {
            selection.columns = projection.iter().map(|&index| selection.columns[index]).collect();
        }
        for filter in filters.iter().flat_map(split_conjunction) {
            narrow(&mut selection.filter, filter);
        }
        let scan = self.start(&selection)?;
        // A plain LIMIT wants the first rows of the file.
        let count = if limit.is_some() { 1 } else { scan.useful_partitions(session.config().target_partitions()) };
        let execution = Arc::new(Mutex::new((scan, vec![false; count])));
        let partition = |number: usize| -> OpenPartition {
            let (table, selection, execution) = (self.clone(), selection.clone(), Arc::clone(&execution));
            Box::new(move |_| {
                let (scan, opened) = &mut *lock(&execution);
                // The plan is being executed again, as in a recursive query.
                if opened[number] {
                    match table.start(&selection) {
                        Ok(again) => *scan = again,
                        Err(error) => return futures::stream::iter([Err(error)]).boxed(),
                    }
                    opened.fill(false);
                }
                opened[number] = true;
                read(scan.partition())
            })
        };
        scan_of(selection.schema(), (0..count).map(partition).collect(), limit)
    }
}

/// Decodes on the thread that polls, so that the query takes each batch while it is still in that core's cache.
fn read(partition: Partition) -> BoxStream<'static, Result<RecordBatch>> {
    let after_yielding = async |batch: Result<RecordBatch, Error>| {
        // Otherwise busy workers would not hear Ctrl-C.
        tokio::task::yield_now().await;
        batch.map_err(failed)
    };
    futures::stream::iter(partition).then(after_yielding).boxed()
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

/// For a reader that takes only files and symbols from `frames`. Wherever the plan merely passes that column up from a
/// recording, it spares reading DWARF.
pub fn with_names_only(plan: LogicalPlan) -> Result<LogicalPlan> {
    let looks_into_frames =
        |expr: &Expr| expr.try_as_col().is_none() && expr.column_refs().iter().any(|column| column.name == "frames");
    match plan {
        LogicalPlan::TableScan(mut scan) => {
            let provider = source_as_provider(&scan.source).ok();
            if let Some(table) = provider.as_ref().and_then(|provider| provider.downcast_ref::<SamplesTable>()) {
                scan.source = provider_as_source(Arc::new(SamplesTable { names_only: true, ..table.clone() }));
            }
            Ok(LogicalPlan::TableScan(scan))
        }
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Limit(_)
            if !plan.expressions().iter().any(looks_into_frames) =>
        {
            Ok(plan.map_children(|input| with_names_only(input).map(Transformed::yes))?.data)
        }
        _ => Ok(plan),
    }
}
