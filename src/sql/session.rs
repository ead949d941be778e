//! Adds perfql to a DataFusion context, and plans statements in its dialect.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::dataframe::DataFrame;
use datafusion::execution::{FunctionRegistry, SendableRecordBatchStream, SessionState, SessionStateBuilder};
use datafusion::logical_expr::{LogicalPlan, Statement};
use datafusion::prelude::SessionContext;
use futures::future::BoxFuture;
use perfql_base::lock;
use perfql_base::units::Units;
use perfql_dialect::Parameters;

use crate::binding::CallPlanner;
use crate::declaration::Implementation;
use crate::error::refused;
use crate::host::Host;
use crate::provider::{FoldSamples, NoticeMixedEvents, ProbeWithLargeListings, ScansYield};
use crate::registry::FUNCTIONS;
use crate::totals::{EventTotals, reads_one_summary};
use crate::{calls, copy, file_uses, paths, registry};

pub fn register(context: &SessionContext, host: Arc<Host>) -> Result<()> {
    let state = context.state_ref();
    let mut state = state.write();
    *state = SessionStateBuilder::new_from_existing(state.clone())
        .with_session_id(state.session_id().into())
        .with_optimizer_rule(Arc::new(FoldSamples))
        .with_optimizer_rule(Arc::new(NoticeMixedEvents(Arc::clone(&host))))
        .with_optimizer_rule(Arc::new(ProbeWithLargeListings))
        .with_optimizer_rule(Arc::new(perfql_dialect::FillEmptyWindows))
        .with_physical_optimizer_rule(Arc::new(ScansYield))
        .build();
    register_functions(&mut state)?;
    state.register_relation_planner(Arc::new(CallPlanner { host: Arc::clone(&host) }))?;
    state.config_mut().set_extension(host);
    Ok(())
}

pub(crate) fn register_functions(state: &mut SessionState) -> Result<()> {
    for function in FUNCTIONS {
        match function.implementation {
            Implementation::Scalar(build) => drop(state.register_udf(Arc::new(build(function.name())))?),
            Implementation::Aggregate(build) => drop(state.register_udaf(Arc::new(build(function.name())))?),
        }
    }
    perfql_dialect::register(state)
}

pub struct Planned {
    pub frame: DataFrame,
    /// False for statements such as CREATE and COPY.
    pub has_result: bool,
    pub units: Units,
    pub totals: EventTotals,
}

/// Plans one statement. As in DataFusion, a definition takes effect at once, and a query runs when it is read.
///
/// The futures are boxed so that DataFusion's are compiled here, without optimization, and not in the caller's crate.
pub fn plan<'a>(
    context: &'a SessionContext,
    text: &'a str,
    parameters: &'a Parameters,
) -> BoxFuture<'a, Result<Planned>> {
    Box::pin(plan_statement(context, text, parameters))
}

impl Planned {
    pub fn execute(self) -> BoxFuture<'static, Result<SendableRecordBatchStream>> {
        Box::pin(self.frame.execute_stream())
    }
}

async fn plan_statement(context: &SessionContext, text: &str, parameters: &Parameters) -> Result<Planned> {
    let mut state = context.state();
    let host = state.config().get_extension::<Host>();
    let host = host.ok_or_else(|| plan_datafusion_err!("perfql is not registered in this context"))?;
    host.begin_statement();
    let mut statement = perfql_dialect::parse(text, parameters, |name| registry::source(name).is_some(), &state)?;
    calls::prepare(&mut statement, &state)?;
    paths::open_quoted_paths(&mut statement, &mut state).await?;
    let picture = copy::prepare(&mut statement, &state)?;
    let plan = perfql_dialect::plan(statement, state.clone()).await?;
    lock(&host.spoilt).check_order(&plan)?;
    let writes = |plan: &LogicalPlan| matches!(plan, LogicalPlan::Copy(_) | LogicalPlan::Dml(_));
    if !host.may_run {
        if let LogicalPlan::Statement(Statement::SetVariable(setting)) = &plan
            && setting.variable.ends_with("temp_directory")
        {
            return Err(refused("the setting makes a folder, which --no-run forbids"));
        }
        plan.apply_with_subqueries(|node| match writes(node) {
            true => Err(refused("the statement writes data, which --no-run forbids")),
            false => Ok(TreeNodeRecursion::Continue),
        })?;
    }
    let units = lock(&host.units).follow(&plan);
    let totals = if reads_one_summary(&plan)? { host.totals() } else { EventTotals::default() };
    let only_writes = writes(&plan);
    file_uses::check_statement(&plan)?;
    let frame = context.execute_logical_plan(copy::complete(plan, picture, &state, &host)?).await?;
    Ok(Planned { has_result: !only_writes && !frame.schema().fields().is_empty(), frame, units, totals })
}
