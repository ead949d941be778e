//! A quoted path as a table.

use std::collections::HashMap;
use std::io::Read;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::parser::Statement;
use perfql_base::{Job, failure};
use perfql_dialect::visit;
use perfql_tables::dataset::plain_files;
use perfql_tables::text::{csv, json};
use sqlparser::ast::{Ident, TableAlias, TableFactor, VisitorMut};

use crate::binding::unique_scan_name;
use crate::error::{error_message, external};
use crate::host::Host;
use crate::provider::{CsvTable, ListedTable};

/// Reading a pipe would use it up, so only regular files are looked at.
fn first_bytes(file: &Path, count: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    if file.is_file() {
        let _ = std::fs::File::open(file).and_then(|file| file.take(count).read_to_end(&mut bytes));
    }
    bytes
}

fn quoted_path(relation: &TableFactor) -> Option<(&str, &Option<TableAlias>)> {
    let TableFactor::Table { name, args: None, alias, .. } = relation else { return None };
    let [part] = &name.0[..] else { return None };
    part.as_ident().filter(|name| name.quote_style == Some('\'')).map(|name| (name.value.as_str(), alias))
}

/// Turns recordings and partitioned folders into source calls, and opens other files ahead of planning, which cannot wait for them.
pub async fn open_quoted_paths(statement: &mut Statement, state: &mut SessionState) -> Result<()> {
    let mut found = FindPaths { host: state.config().get_extension(), paths: Vec::new() };
    visit(statement, &mut found).break_value().map_or(Ok(()), Err)?;
    let mut tables = HashMap::new();
    let job = state.config().get_extension::<Host>().map(|host| host.job()).unwrap_or_default();
    for path in found.paths {
        let files = plain_files(&path).map_err(external)?;
        let plan = open(&path, &files, state, &job).await;
        job.check_cancelled().map_err(external)?;
        let plan = plan.map_err(|error| external(failure!("cannot read {path}: {}", error_message(&error))))?;
        tables.insert(path, plan);
    }
    state.register_relation_planner(Arc::new(OpenedFiles(tables)))
}

struct FindPaths {
    host: Option<Arc<Host>>,
    paths: Vec<String>,
}

impl VisitorMut for FindPaths {
    type Break = DataFusionError;

    fn pre_visit_table_factor(&mut self, relation: &mut TableFactor) -> ControlFlow<DataFusionError> {
        if let Some((path, alias)) = quoted_path(relation) {
            let call = super::source_for(path, self.host.as_deref());
            if let Some(mut call) = call.map_or_else(ControlFlow::Break, ControlFlow::Continue)? {
                let kept = alias.clone();
                if let TableFactor::Table { alias, .. } = &mut call {
                    *alias = kept;
                }
                *relation = call;
            } else {
                self.paths.push(path.to_owned());
            }
        }
        ControlFlow::Continue(())
    }
}

async fn open(path: &str, files: &[PathBuf], state: &SessionState, job: &Job) -> Result<LogicalPlan> {
    let first = &files[0];
    let extension_of = |file: &Path| file.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_json = |file: &Path| ["json", "jsonl", "ndjson"].contains(&extension_of(file).as_str());
    if let Some(other) = files.iter().find(|file| is_json(file) != is_json(first)) {
        return plan_err!("{} and {} are of different formats; read each by itself", first.display(), other.display());
    }
    let extension = extension_of(first);
    let table: Arc<dyn TableProvider> = match extension.as_str() {
        _ if first_bytes(first, 4) == b"PAR1" => Arc::new(ListedTable::parquet(path, files, state).await?),
        "csv" | "tsv" | "json" | "jsonl" | "ndjson" if !files.iter().all(|file| file.is_file()) => {
            return plan_err!("it is not a regular file, and CSV and JSON are read twice; copy it to one");
        }
        "csv" | "tsv" => Arc::new(CsvTable {
            pattern: path.into(),
            table: Arc::new(csv::Table::open(files, job).map_err(external)?),
        }),
        "json" | "jsonl" | "ndjson" => {
            if first_bytes(first, 3) == "\u{feff}".as_bytes() {
                return plan_err!("it starts with a byte-order mark, which JSON does not allow; save it without");
            }
            Arc::new(ListedTable::json(path, json::columns(files, job).map_err(external)?))
        }
        _ => {
            return plan_err!(
                "it is not a perf.data recording or another profile, nor a Parquet, .csv, .tsv, .json or .jsonl file"
            );
        }
    };
    if table.schema().fields().is_empty() {
        return plan_err!("it has no columns");
    }
    // Under a name of its own, so that two files are never taken for one.
    LogicalPlanBuilder::scan(unique_scan_name("file"), provider_as_source(table), None)?.build()
}

#[derive(Debug)]
struct OpenedFiles(HashMap<String, LogicalPlan>);

impl RelationPlanner for OpenedFiles {
    fn plan_relation(&self, relation: TableFactor, _: &mut dyn RelationPlannerContext) -> Result<RelationPlanning> {
        let opened =
            quoted_path(&relation).and_then(|(path, alias)| Some((self.0.get(path)?.clone(), path, alias.clone())));
        let Some((plan, path, alias)) = opened else { return Ok(RelationPlanning::Original(Box::new(relation))) };
        let stem = Path::new(path).file_stem().unwrap_or_default().to_string_lossy();
        let by_stem =
            || TableAlias { explicit: true, name: Ident::with_quote('"', stem), columns: Vec::new(), at: None };
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, Some(alias.unwrap_or_else(by_stem))))))
    }
}
