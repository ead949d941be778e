//! A table some of whose columns take far more work, which is done only for a query that reads them.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;

use super::DerivedTable;

#[derive(Debug)]
pub struct TwoPlans {
    pub full: DerivedTable,
    pub lean: DerivedTable,
    pub costly_columns: &'static [&'static str],
}

#[async_trait]
impl TableProvider for TwoPlans {
    fn schema(&self) -> SchemaRef {
        self.full.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let schema = self.schema();
        let is_costly = |column: &usize| self.costly_columns.contains(&schema.field(*column).name().as_str());
        let table =
            if projection.is_none_or(|columns| columns.iter().any(is_costly)) { &self.full } else { &self.lean };
        table.scan(session, projection, filters, limit).await
    }
}
