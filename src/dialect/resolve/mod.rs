//! What can be settled only once the columns of a table are known.
//!
//! DataFusion lets a planner take over a table, but not a query. So a query that needs this is wrapped as
//! `SELECT * FROM "resolve query"((QUERY))`. The planner of that call has every WITH and outer column in sight.

mod aliases;
mod joins;
mod keys;
mod select;
mod unions;
mod unnest;
mod wrap;

use std::sync::{Arc, Mutex};

use datafusion::common::{Result, internal_datafusion_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::parser::Statement;
use perfql_base::lock;
use sqlparser::ast::{self, FunctionArg, FunctionArgExpr, OrderBy, OrderByKind, Query, SetExpr, TableFactor};

use crate::syntax;

/// The names of calls that only this module's planner knows. No statement can spell them without quotes.
const QUERY: &str = "resolve query";
const PLANNED: &str = "planned table";

pub fn prepare(statement: &mut Statement, state: &mut SessionState) -> Result<()> {
    wrap::wrap_queries(statement)?;
    // Otherwise a wrapped query would lose its ORDER BY, as any subquery does.
    state.config_mut().options_mut().sql_parser.enable_subquery_sort_elimination = false;
    state.register_relation_planner(Arc::new(Planner::default()))
}

fn call(name: &str, argument: ast::Expr) -> TableFactor {
    let arguments = vec![FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))];
    syntax::table(vec![ast::Ident::new(name)].into(), Some(arguments))
}

#[derive(Debug, Default)]
struct Planner {
    /// The tables behind `PLANNED(position)`. Each is planned once, and then stands for itself in what is around it.
    planned: Mutex<Vec<LogicalPlan>>,
}

impl RelationPlanner for Planner {
    fn plan_relation(
        &self,
        mut relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let TableFactor::Table { name, args: Some(call), .. } = &mut relation else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let plan = match (name.to_string().as_str(), call.args.first_mut().and_then(syntax::expr_of)) {
            (QUERY, Some(ast::Expr::Subquery(query))) => Resolver { context, planned: &self.planned }
                .query(std::mem::replace(query, syntax::query("SELECT 1")?))?,
            (PLANNED, Some(position)) => {
                let plan = position.to_string().parse().ok().and_then(|at: usize| lock(&self.planned).get(at).cloned());
                plan.ok_or_else(|| internal_datafusion_err!("a planned table is missing"))?
            }
            _ => return Ok(RelationPlanning::Original(Box::new(relation))),
        };
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, None))))
    }
}

struct Resolver<'a> {
    context: &'a mut dyn RelationPlannerContext,
    planned: &'a Mutex<Vec<LogicalPlan>>,
}

impl Resolver<'_> {
    /// A table of the syntax tree that stands for this plan.
    fn table_for(&self, plan: LogicalPlan) -> TableFactor {
        let mut planned = lock(self.planned);
        planned.push(plan);
        call(PLANNED, syntax::integer(planned.len() as i64 - 1))
    }

    /// A name that no other table of the statement has.
    fn unique_name(&self, kind: &str, plan: &LogicalPlan) -> String {
        let mut planned = lock(self.planned);
        planned.push(plan.clone());
        format!("{kind} {}", planned.len())
    }

    fn query(&mut self, mut query: Box<Query>) -> Result<LogicalPlan> {
        // DataFusion 55 drops ORDER BY ALL after anything but a plain SELECT (apache/datafusion#25243).
        let by_all = query.order_by.take_if(|order| matches!(order.kind, OrderByKind::All(_)));
        let plan = match &*query.body {
            SetExpr::Select(select) if by_all.is_some() && matches!(select.distinct, Some(ast::Distinct::On(_))) => {
                return plan_err!("DISTINCT ON with * takes no ORDER BY ALL; name the columns to order by");
            }
            SetExpr::Select(_) => self.select(query)?,
            _ => unions::widen(self.context.plan(syntax::derived(query))?)?.data,
        };
        let Some(OrderBy { kind: OrderByKind::All(options), .. }) = by_all else { return Ok(plan) };
        let is_rising = options.asc.unwrap_or(true);
        let nulls_first = options.nulls_first.unwrap_or(!is_rising);
        let keys = plan.schema().columns().into_iter().map(|column| Expr::Column(column).sort(is_rising, nulls_first));
        LogicalPlanBuilder::from(plan).sort(keys)?.build()
    }
}
