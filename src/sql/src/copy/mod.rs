//! `COPY ... TO`: pictures and profile files, and CSV that is safe to open.

mod csv;
mod partitioned;
mod picture;

use std::path::Path;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, plan_err};
use datafusion::dataframe::DataFrame;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::parser::{CopyToStatement, Statement};
use perfql_measure::expand_home;
use perfql_pictures::Format;
use sqlparser::ast::Value;

pub use csv::{guard_formula, json_texts};

use crate::dialect::file_url;
use crate::host::Host;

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

/// DataFusion would deal sorted batches out to threads for the last projection, and write them as they come back.
pub fn in_order(frame: DataFrame) -> DataFrame {
    let (mut state, plan) = frame.into_parts();
    state.config_mut().options_mut().optimizer.enable_round_robin_repartition = false;
    DataFrame::new(state, plan)
}
