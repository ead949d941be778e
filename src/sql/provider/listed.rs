//! Parquet or JSON files, which DataFusion reads and perfql lists.
//!
//! DataFusion 55 keeps a folder's listing for the whole session, matches a pattern against one level of folders only,
//! and counts a file again for each link to it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::json::JsonFormat;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl};
use datafusion::execution::SessionState;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use futures::TryStreamExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use perfql_tables::dataset::plain_files;
use perfql_tables::text::json;

use crate::error::external;

#[derive(Debug)]
pub struct ListedTable {
    /// It is listed again for each scan, so that a view sees the files that came later.
    pub pattern: String,
    format: Arc<dyn FileFormat>,
    schema: SchemaRef,
}

impl ListedTable {
    /// It has the columns of all of `files`.
    pub async fn parquet(pattern: &str, files: &[PathBuf], state: &SessionState) -> Result<Self> {
        let format = ParquetFormat::new().with_options(state.default_table_options().parquet);
        let (store, mut objects) = (state.runtime_env().object_store(ObjectStoreUrl::local_filesystem())?, Vec::new());
        for file in files {
            objects.extend(url_of(file)?.list_all_files(state, &*store, "").await?.try_collect::<Vec<_>>().await?);
        }
        let schema = format.infer_schema(state, &store, &objects).await?;
        Ok(Self { pattern: pattern.into(), format: Arc::new(format), schema })
    }

    pub fn json(pattern: &str, columns: json::Columns) -> Self {
        let format = JsonFormat::default().with_newline_delimited(!columns.is_array);
        Self { pattern: pattern.into(), format: Arc::new(format), schema: Arc::new(columns.schema) }
    }
}

/// As a URL, a path with `*`, `[` or a colon in it is taken as it stands.
fn url_of(file: &Path) -> Result<ListingTableUrl> {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'=');
    let absolute = file.canonicalize()?;
    ListingTableUrl::parse(format!("file://{}", percent_encode(absolute.as_os_str().as_encoded_bytes(), ESCAPED)))
}

#[async_trait]
impl TableProvider for ListedTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let urls =
            plain_files(&self.pattern).map_err(external)?.iter().map(|file| url_of(file)).collect::<Result<_>>()?;
        let options = ListingOptions::new(Arc::clone(&self.format)).with_file_extension("");
        let config = ListingTableConfig::new_with_multi_paths(urls).with_listing_options(options);
        ListingTable::try_new(config.with_schema(self.schema()))?.scan(session, projection, filters, limit).await
    }
}
