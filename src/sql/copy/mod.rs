//! `COPY ... TO`: rows, pictures and profile files, all written through `OutputFile` or `StagingFolder`.

mod encoding;
mod picture;
mod rows;

use std::path::Path;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt64Array};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::dml::CopyTo;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::sql::parser::{CopyToStatement, Statement};
use perfql_base::{Cancel, failure};
use perfql_linux::files::OutputFile;
use perfql_pictures::Format;
use sqlparser::ast::Value;

use crate::binding::unique_scan_name;
use crate::error::{external, lost_task};
use crate::host::Host;
use crate::provider::DerivedTable;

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
pub fn complete(
    plan: LogicalPlan,
    picture: Option<Format>,
    state: &SessionState,
    host: &Arc<Host>,
) -> Result<LogicalPlan> {
    if !matches!(plan, LogicalPlan::Copy(_) | LogicalPlan::Explain(_) | LogicalPlan::Analyze(_)) {
        return Ok(plan);
    }
    let completed = plan.transform_up(|node| {
        let LogicalPlan::Copy(copy) = &node else { return Ok(Transformed::no(node)) };
        let ours = match picture {
            Some(format) => Some(picture::plan(copy, format, host)?),
            None => rows::plan(copy, state, host)?,
        };
        Ok(ours.map_or(Transformed::no(node), Transformed::yes))
    });
    Ok(completed?.data)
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

/// Opens the output on another thread, since a named pipe waits for its reader. Dropping the future ends the wait.
async fn create_output(path: &Path) -> Result<OutputFile> {
    struct CancelOnDrop(Cancel);

    impl Drop for CancelOnDrop {
        fn drop(&mut self) {
            self.0.request();
        }
    }

    let waiting = CancelOnDrop(Cancel::default());
    let (own_path, cancel) = (path.to_owned(), waiting.0.clone());
    let created = tokio::task::spawn_blocking(move || OutputFile::create(&own_path, &cancel)).await;
    created.map_err(lost_task)?.map_err(|error| failed(path, error))
}

fn failed(path: &Path, cause: impl std::fmt::Display) -> DataFusionError {
    external(failure!("cannot write {}: {cause}", path.display()))
}
