//! The tables that calls stand for.

mod csv;
mod derived;
mod files;
mod folding;
mod large_joins;
mod listed;
mod machine;
mod measured;
mod pushdown;
mod run;
mod sampled_listing;
mod stored_events;
mod two_plans;

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
pub use csv::CsvTable;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
pub use derived::DerivedTable;
pub use files::{FileScan, FilesTable};
pub use folding::FoldSamples;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
pub use large_joins::ProbeWithLargeListings;
pub use listed::ListedTable;
pub use machine::ScansYield;
pub use measured::MeasuredTable;
use perfql_base::columns::batch_of;
pub use pushdown::{with_frame_detail, with_frames_for_summary};
pub use sampled_listing::SampledListing;
pub use stored_events::NoticeMixedEvents;
pub use two_plans::TwoPlans;

use crate::error::external;

/// Opens the rows of one partition. Nothing may start until the stream is polled.
pub type OpenPartition = Box<dyn Fn(Arc<TaskContext>) -> BoxStream<'static, Result<RecordBatch>> + Send + Sync>;

/// The part of a table's schema that a scan asks for.
pub fn projected(schema: &SchemaRef, projection: Option<&Vec<usize>>) -> Result<SchemaRef> {
    datafusion::common::project_schema(schema, projection)
}

/// Otherwise DataFusion deals batches out to threads, even sorted ones, and takes them as they come back.
fn keep_order(mut state: SessionState) -> SessionState {
    state.config_mut().options_mut().optimizer.enable_round_robin_repartition = false;
    state
}

/// A plan over these partitions. Their batches need only hold the columns of `schema`, by name.
pub fn scan_of(
    schema: SchemaRef,
    partitions: Vec<OpenPartition>,
    limit: Option<usize>,
) -> Result<Arc<dyn ExecutionPlan>> {
    let partitions = partitions.into_iter().map(|open| Arc::new(Partition { schema: Arc::clone(&schema), open }) as _);
    Ok(Arc::new(StreamingTableExec::try_new(Arc::clone(&schema), partitions.collect(), None, [], false, limit)?))
}

/// Decodes on the thread that polls, so that the query takes each batch while it is still in that core's cache.
fn stream_of(
    batches: impl Iterator<Item = perfql_base::Result<RecordBatch>> + Send + 'static,
) -> BoxStream<'static, Result<RecordBatch>> {
    let after_yielding = |batch: perfql_base::Result<RecordBatch>| async move {
        // Otherwise busy threads would not hear that the query has been dropped.
        tokio::task::yield_now().await;
        batch.map_err(external)
    };
    let has_rows = |batch: &RecordBatch| std::future::ready(batch.num_rows() > 0);
    machine::between_measurements(futures::stream::iter(batches)).then(after_yielding).try_filter(has_rows).boxed()
}

struct Partition {
    schema: SchemaRef,
    open: OpenPartition,
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let schema = Arc::clone(&self.schema);
        let batches = (self.open)(context).map(move |batch| select_columns(&batch?, &schema));
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), batches))
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Partition")
    }
}

fn select_columns(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let column =
        |name: &String| batch.column_by_name(name).cloned().ok_or_else(|| internal_datafusion_err!("no column {name}"));
    let columns = schema.fields().iter().map(|field| column(field.name())).collect::<Result<_>>()?;
    Ok(batch_of(Arc::clone(schema), columns, batch.num_rows())?)
}
