//! CSV files as a table.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use perfql_tables::text::csv;

use super::{OpenPartition, projected, scan_of, stream_of};

#[derive(Debug)]
pub struct CsvTable(pub Arc<csv::Table>);

#[async_trait]
impl TableProvider for CsvTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.0.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let table = Arc::clone(&self.0);
        let positions = projection.cloned().unwrap_or_else(|| (0..table.schema.fields().len()).collect());
        let open: OpenPartition = Box::new(move |_| {
            stream_of(table.read(positions.clone()).unwrap_or_else(|error| Box::new(std::iter::once(Err(error)))))
        });
        scan_of(projected(&self.0.schema, projection)?, vec![open], limit)
    }
}
