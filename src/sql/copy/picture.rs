//! A COPY to a picture or a profile.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::{Column, Result, plan_err};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::functions::math::expr_fn::random;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::logical_expr::dml::CopyTo;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident, when};
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::TryStreamExt;
use perfql_base::{expand_home, lock};
use perfql_pictures::{Format, Options, Picture};
use perfql_samples::FrameDetail;

use super::{create_output, failed, written_by};
use crate::error::lost_task;
use crate::host::Host;
use crate::provider::with_frame_detail;
use crate::sources::stacks::is_spare_stack_column;

#[derive(Clone)]
struct Export {
    path: PathBuf,
    format: Format,
    options: Options,
    /// The columns as the user selected them. The batches hold only those that are read.
    selected: SchemaRef,
    host: Arc<Host>,
}

pub fn plan(copy: &CopyTo, format: Format, host: &Arc<Host>) -> Result<LogicalPlan> {
    let path = expand_home(&copy.output_url);
    if !copy.partition_by.is_empty()
        || path.is_dir()
        || copy.output_url.ends_with('/')
        || copy.output_url.contains("://")
    {
        return plan_err!("a picture or a profile is one local file; give its path, without PARTITIONED BY");
    }
    let mut options = Options::default();
    for (key, value) in &copy.options {
        options.set(key.strip_prefix("format.").unwrap_or(key), value).map_err(|error| failed(&path, error))?;
    }
    let mut rows = LogicalPlan::clone(&copy.input);
    let has = |rows: &LogicalPlan, name| rows.schema().has_column_with_unqualified_name(name);
    if !has(&rows, "event") && (has(&rows, "stack") || has(&rows, "frames")) {
        rows = with_event(&rows).unwrap_or(rows);
    }
    let selected = Arc::clone(rows.schema().inner());
    options.set_units(lock(&host.units).of(&rows));
    let picture = Picture::new(format, &selected, &options).map_err(|error| failed(&path, error))?;
    let read = rows.schema().iter().filter(|(_, field)| picture.reads(field.name(), field.data_type()));
    let columns: Vec<Expr> =
        read.filter(|(_, field)| !is_spare_stack_column(&rows, field.name())).map(Expr::from).collect();
    if !picture.reads_debug_info() {
        rows = with_frame_detail(rows, FrameDetail::Functions)?;
    }
    let mut input = LogicalPlanBuilder::from(rows).project(columns)?.build()?;
    if host.cluster().is_some() && picture.only_sums_periods() {
        input = summed(input)?;
    }
    let export = Export { path, format, options, selected, host: Arc::clone(host) };
    written_by(copy, input, move |rows, context| export.clone().write(rows, context))
}

/// So that workers send each distinct stack, and not each sample. Rows without a period stay apart, to be counted.
fn summed(rows: LogicalPlan) -> Result<LogicalPlan> {
    let others: Vec<Expr> =
        rows.schema().iter().filter(|(_, field)| field.name() != "period").map(Expr::from).collect();
    let apart = when(ident("period").is_null(), random()).end()?;
    let sums = LogicalPlanBuilder::from(rows)
        .aggregate(others.iter().cloned().chain([apart.alias("apart")]), [sum(ident("period")).alias("period")])?;
    sums.project(others.into_iter().chain([ident("period")]))?.build()
}

/// The same rows with the `event` that their SELECT left out, so that `SELECT stack, period` never adds unlike events.
fn with_event(plan: &LogicalPlan) -> Option<LogicalPlan> {
    if plan.schema().has_column_with_unqualified_name("event") {
        return Some(plan.clone());
    }
    let inputs = plan.inputs().into_iter().map(with_event).collect::<Option<Vec<_>>>();
    match plan {
        LogicalPlan::Projection(projection) => {
            let input = inputs?.pop()?;
            let event = Column::from(input.schema().qualified_field_with_unqualified_name("event").ok()?);
            let columns = projection.expr.iter().cloned().chain([Expr::Column(event)]);
            LogicalPlanBuilder::from(input).project(columns).and_then(LogicalPlanBuilder::build).ok()
        }
        LogicalPlan::Aggregate(aggregate) => {
            let input = inputs?.pop()?;
            let event = Column::from(input.schema().qualified_field_with_unqualified_name("event").ok()?);
            let keys = aggregate.group_expr.iter().cloned().chain([Expr::Column(event)]);
            let grouped = LogicalPlanBuilder::from(input).aggregate(keys, aggregate.aggr_expr.clone());
            grouped.and_then(LogicalPlanBuilder::build).ok()
        }
        LogicalPlan::Union(_) => {
            let mut inputs = inputs?.into_iter();
            let first = LogicalPlanBuilder::from(inputs.next()?);
            inputs.try_fold(first, LogicalPlanBuilder::union).and_then(LogicalPlanBuilder::build).ok()
        }
        LogicalPlan::Filter(_) | LogicalPlan::Sort(_) | LogicalPlan::Limit(_) | LogicalPlan::SubqueryAlias(_) => {
            plan.with_new_exprs(plan.expressions(), inputs?).ok()
        }
        _ => None,
    }
}

impl Export {
    async fn write(self, rows: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<u64> {
        let Self { path, format, options, selected, host } = self;
        let output = create_output(&path).await?;
        let memory = MemoryConsumer::new("the picture").register(context.memory_pool());
        let mut picture = Picture::new(format, &selected, &options).map_err(|error| failed(&path, error))?;
        let (mut batches, mut count) = (execute_stream(rows, context)?, 0);
        while let Some(batch) = batches.try_next().await? {
            picture.add(&batch).map_err(|error| failed(&path, error))?;
            memory.try_resize(picture.size())?;
            count += batch.num_rows() as u64;
            tokio::task::yield_now().await;
        }
        picture.notes().into_iter().for_each(|note| host.job().notice(note));
        let is_gzipped = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"));
        let drawn = tokio::task::spawn_blocking(move || picture.finish(is_gzipped)).await;
        let bytes = drawn.map_err(lost_task)?.map_err(|error| failed(&path, error))?;
        let mut file = output.file().try_clone().map_err(|error| failed(&path, error))?;
        let written = tokio::task::spawn_blocking(move || file.write_all(&bytes)).await.map_err(lost_task)?;
        written.and_then(|()| output.commit()).map_err(|error| failed(&path, error))?;
        Ok(count)
    }
}
