//! `COPY ... TO`: pictures and profile files, and CSV that is safe to open.

mod csv;
mod partitioned;
mod picture;

use std::path::Path;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt64Array};
pub use csv::{guard_formula, is_text, json_texts};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::dataframe::DataFrame;
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::dml::CopyTo;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::sql::parser::{CopyToStatement, Statement};
use perfql_base::{expand_home, failure};
use perfql_pictures::Format;
use sqlparser::ast::Value;

use crate::binding::unique_scan_name;
use crate::dialect::file_url;
use crate::error::external;
use crate::host::Host;
use crate::provider::{DerivedTable, keep_order};

fn copy_in(statement: &mut Statement) -> Option<&mut CopyToStatement> {
    match statement {
        Statement::CopyTo(copy) => Some(copy),
        Statement::Explain(explain) => copy_in(&mut explain.statement),
        _ => None,
    }
}

/// Names a format that DataFusion can plan. If the true one is a picture's, that is returned, for `complete`.
pub fn prepare(statement: &mut Statement, state: &SessionState) -> Result<Option<Format>> {
    let Some(copy) = copy_in(statement) else { return Ok(None) };
    let picture = copy.stored_as.as_deref().map_or_else(|| Format::of_file(&copy.target), Format::named);
    let extension = || Some(Path::new(&copy.target).extension()?.to_string_lossy().into_owned());
    let format = copy.stored_as.clone().or_else(extension).unwrap_or_default().to_lowercase();
    let planned_as = match format.as_str() {
        _ if picture.is_some() => "csv",
        "tsv" => {
            copy.options.insert(0, ("delimiter".into(), Value::SingleQuotedString("\t".into())));
            "csv"
        }
        "jsonl" | "ndjson" => "json",
        known if state.get_file_format_factory(known).is_some() => known,
        _ if copy.stored_as.is_none() && !copy.partitioned_by.is_empty() => "parquet",
        _ => {
            return plan_err!(
                "cannot tell what to write to {}. End its name in one of these, or name one after STORED AS: csv, tsv, \
                 json, jsonl, parquet, arrow, svg, png, html, folded, pprof; or firefox, for a name in .json.gz",
                copy.target
            );
        }
    };
    copy.stored_as = Some(planned_as.to_owned());
    Ok(picture)
}

/// Gives a planned COPY its meaning here.
pub fn complete(plan: LogicalPlan, picture: Option<Format>, host: &Arc<Host>) -> Result<LogicalPlan> {
    if !matches!(plan, LogicalPlan::Copy(_) | LogicalPlan::Explain(_) | LogicalPlan::Analyze(_)) {
        return Ok(plan);
    }
    let completed = plan.transform_up(|node| {
        let LogicalPlan::Copy(mut copy) = node else { return Ok(Transformed::no(node)) };
        if let Some(format) = picture {
            return picture::plan(&copy, format, host).map(Transformed::yes);
        }
        if partitioned::is_meant(&copy) {
            return partitioned::plan(&copy, host).map(Transformed::yes);
        }
        if copy.file_type.get_ext() == "csv" {
            csv::flatten_and_guard(&mut copy)?;
        }
        if !copy.output_url.contains("://") {
            copy.output_url = file_url(&expand_home(&copy.output_url), copy.output_url.ends_with('/'))?;
        }
        Ok(Transformed::yes(LogicalPlan::Copy(copy)))
    });
    Ok(completed?.data)
}

pub fn in_order(frame: DataFrame) -> DataFrame {
    let (state, plan) = frame.into_parts();
    DataFrame::new(keep_order(state), plan)
}

/// A COPY that we carry out ourselves: a table whose scan runs `write`, and gives the number of rows that it wrote.
fn written_by<F: Future<Output = Result<u64>> + Send + 'static>(
    copy: &CopyTo,
    input: LogicalPlan,
    write: impl Fn(Arc<dyn ExecutionPlan>, Arc<TaskContext>) -> F + Send + Sync + 'static,
) -> Result<LogicalPlan> {
    let schema = Arc::clone(copy.output_schema.inner());
    let table = DerivedTable::new(Arc::clone(&schema), input, move |rows, context| {
        let (schema, count) = (Arc::clone(&schema), write(rows, context));
        async move { Ok(RecordBatch::try_new(schema, vec![Arc::new(UInt64Array::from(vec![count.await?]))])?) }
    });
    LogicalPlanBuilder::scan(unique_scan_name("copy"), provider_as_source(Arc::new(table)), None)?.build()
}

fn failed(path: &Path, cause: impl std::fmt::Display) -> DataFusionError {
    external(failure!("cannot write {}: {cause}", path.display()))
}
