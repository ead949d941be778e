//! CSV files as a table.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use perfql_base::{Job, fail};
use perfql_tables::dataset::plain_files;
use perfql_tables::text::csv;

use super::{OpenPartition, projected, scan_of, stream_of};
use crate::error::external;

#[derive(Debug)]
pub struct CsvTable {
    pub pattern: String,
    /// The files that matched when the statement or view was planned.
    pub table: Arc<csv::Table>,
}

impl CsvTable {
    /// The files that match now. A view's pattern may have gained or lost some.
    fn current(&self) -> perfql_base::Result<Arc<csv::Table>> {
        let files = plain_files(&self.pattern)?;
        if self.table.paths().eq(&files) {
            return Ok(Arc::clone(&self.table));
        }
        let table = csv::Table::open(&files, &Job::default())?;
        if table.schema != self.table.schema {
            fail!("the files of {} now have other columns or types; define the view again", self.pattern);
        }
        Ok(Arc::new(table))
    }
}

#[async_trait]
impl TableProvider for CsvTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.table.schema)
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
        let table = self.current().map_err(external)?;
        let positions = projection.cloned().unwrap_or_else(|| (0..table.schema.fields().len()).collect());
        let open: OpenPartition = Box::new(move |_| {
            stream_of(table.read(positions.clone()).unwrap_or_else(|error| Box::new(std::iter::once(Err(error)))))
        });
        scan_of(projected(&self.table.schema, projection)?, vec![open], limit)
    }
}
