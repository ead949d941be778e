//! The table of `analyze` with a recording. Only the sampled addresses are held; the listing streams past them.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{Expr, LogicalPlan, TableType};
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{ExecutionPlan, collect, execute_stream};
use futures::{StreamExt, TryFutureExt};
use perfql_code::analysis::Tallies;

use super::{OpenPartition, projected, scan_of};
use crate::error::external;

#[derive(Debug)]
pub struct SampledListing {
    pub listing: Box<dyn TableProvider>,
    /// The rows that [`Tallies`] takes.
    pub totals: LogicalPlan,
}

#[async_trait]
impl TableProvider for SampledListing {
    fn schema(&self) -> SchemaRef {
        let totals = self.totals.schema().fields().iter().skip(Tallies::KEYS);
        let totals = totals.map(|total| Arc::new(Field::new(total.name(), DataType::Int64, false)));
        Arc::new(Schema::new(self.listing.schema().fields().iter().cloned().chain(totals).collect::<Fields>()))
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (wanted, own) = (projected(&self.schema(), projection)?, self.listing.schema());
        let is_read = |name: &str| wanted.index_of(name).is_ok() || Tallies::LISTING_COLUMNS.contains(&name);
        let read = (0..own.fields().len()).filter(|position| is_read(own.field(*position).name())).collect();
        let listing = self.listing.scan(session, Some(&read), &[], None).await?;
        let totals = session.create_physical_plan(&self.totals).await?;
        let open: OpenPartition = Box::new(move |context: Arc<TaskContext>| {
            let (listing, totals) = (Arc::clone(&listing), Arc::clone(&totals));
            let rows = async move {
                let batches = collect(reset_plan_states(Arc::clone(&totals))?, Arc::clone(&context)).await?;
                let tallies = Tallies::new(&totals.schema(), &batches).map_err(external)?;
                Ok(execute_stream(listing, context)?.map(move |rows| tallies.add_to(&rows?).map_err(external)))
            };
            rows.try_flatten_stream().boxed()
        });
        scan_of(wanted, vec![open], limit)
    }
}
