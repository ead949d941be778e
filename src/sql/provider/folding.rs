//! Pushes grouping into the scan of recordings, which then adds up equal samples before it names them.
//!
//! The query still groups, but far fewer rows. That is right only if it reads `period` and `merged` by their sums alone,
//! and takes each count from the hidden column that says how many rows were folded into one.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, Result};
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Aggregate, Expr, Filter, LogicalPlan, Projection, SubqueryAlias, TableScan, ident, lit, when,
};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use perfql_base::integers::WIDE;
use perfql_samples::summaries::ARGUMENTS;
use perfql_samples::{FOLDED, SUMMED_COLUMNS, UNFOLDABLE_COLUMNS};
use perfql_tables::format::Samples;

use super::FilesTable;

/// The aggregates whose result does not change if a row is repeated.
const IGNORE_REPEATS: [&str; 5] = ["min", "max", "bool_and", "bool_or", "grouping"];
/// The summaries of stacks that only add up periods.
const ADD_PERIODS: [&str; 2] = ["functions", "call_tree"];

/// It must run after unread columns have been dropped.
#[derive(Debug)]
pub struct FoldSamples;

impl OptimizerRule for FoldSamples {
    fn name(&self) -> &str {
        "fold_samples"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Aggregate(aggregate) = &plan else { return Ok(Transformed::no(plan)) };
        let folded = match Folded::of(&aggregate.input)? {
            Some(rows) => rows.aggregated_as(aggregate)?,
            None => None,
        };
        Ok(folded.map_or(Transformed::no(plan), Transformed::yes))
    }
}

/// A plan whose rows are folded. It has one more column than the plain one.
struct Folded {
    plan: Arc<LogicalPlan>,
    /// The names of its columns that hold sums.
    sums: Vec<String>,
}

impl Folded {
    /// `None` unless the plan is a scan of recordings, under steps that treat a folded row as they would its samples.
    fn of(plan: &LogicalPlan) -> Result<Option<Self>> {
        let input = match plan {
            LogicalPlan::TableScan(scan) => return Self::of_scan(scan),
            LogicalPlan::Projection(Projection { input, .. })
            | LogicalPlan::Filter(Filter { input, .. })
            | LogicalPlan::SubqueryAlias(SubqueryAlias { input, .. }) => input,
            _ => return Ok(None),
        };
        let Some(input) = Self::of(input)? else { return Ok(None) };
        let plan = match plan {
            LogicalPlan::Projection(projection) => return input.projected_as(projection),
            LogicalPlan::Filter(Filter { predicate, .. }) if input.is_alike(predicate) => {
                LogicalPlan::Filter(Filter::try_new(predicate.clone(), input.plan)?)
            }
            LogicalPlan::SubqueryAlias(SubqueryAlias { alias, .. }) => {
                LogicalPlan::SubqueryAlias(SubqueryAlias::try_new(input.plan, alias.clone())?)
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { plan: Arc::new(plan), sums: input.sums }))
    }

    fn of_scan(scan: &TableScan) -> Result<Option<Self>> {
        let Some((table, samples)) = FilesTable::of_samples(scan) else { return Ok(None) };
        let read: Vec<&str> = scan.projected_schema.fields().iter().map(|field| field.name().as_str()).collect();
        if samples.is_folded || scan.fetch.is_some() || read.iter().any(|name| UNFOLDABLE_COLUMNS.contains(name)) {
            return Ok(None);
        }
        let table = table.read_as(Samples { is_folded: true, ..samples });
        let schema = table.schema();
        let projection = read.iter().chain([&FOLDED]).map(|name| schema.index_of(name)).collect::<Result<_, _>>()?;
        let plan = Arc::new(table.scan_like(scan, Some(projection))?);
        Ok(Some(Self { plan, sums: SUMMED_COLUMNS.map(String::from).into() }))
    }

    /// Whether an expression has the same value for a folded row as for each of its samples.
    fn is_alike(&self, expr: &Expr) -> bool {
        !expr.is_volatile() && expr.column_refs().iter().all(|column| !self.sums.contains(&column.name))
    }

    /// Whether its value for a folded row is the sum of those for the samples.
    fn is_sum(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Column(column) => self.sums.contains(&column.name),
            Expr::Alias(alias) => self.is_sum(&alias.expr),
            Expr::Cast(cast) => *cast.field.data_type() == WIDE && self.is_sum(&cast.expr),
            _ => false,
        }
    }

    /// Whether the arguments of a summary are sums where it adds them up, and alike elsewhere.
    fn adds_periods(&self, arguments: &[Expr]) -> bool {
        ARGUMENTS.iter().zip(arguments).all(|(name, argument)| match *name {
            "period" => self.is_sum(argument),
            "merged" => true,
            _ => self.is_alike(argument),
        })
    }

    fn projected_as(self, projection: &Projection) -> Result<Option<Self>> {
        let (mut sums, mut others) = (Vec::new(), Vec::new());
        for (expr, field) in projection.expr.iter().zip(projection.schema.fields()) {
            if self.is_sum(expr) {
                sums.push(field.name().clone());
            } else if self.is_alike(expr) {
                others.push(field.name());
            } else {
                return Ok(None);
            }
        }
        if others.iter().any(|name| sums.contains(name) || *name == FOLDED) {
            return Ok(None);
        }
        let columns = projection.expr.iter().cloned().chain([ident(FOLDED)]).collect();
        Ok(Some(Self { plan: Arc::new(LogicalPlan::Projection(Projection::try_new(columns, self.plan)?)), sums }))
    }

    /// `None` if that would give another result over these rows.
    fn aggregated_as(self, plain: &Aggregate) -> Result<Option<LogicalPlan>> {
        if !plain.group_expr.iter().all(|key| self.is_alike(key)) {
            return Ok(None);
        }
        let (mut calls, mut columns) =
            (Vec::new(), Vec::from_iter(plain.schema.columns().into_iter().map(Expr::Column)));
        let first_call = columns.len() - plain.aggr_expr.len();
        for (position, call) in (first_call..).zip(&plain.aggr_expr) {
            let Expr::AggregateFunction(AggregateFunction { func, params }) = call.clone().unalias_nested().data else {
                return Ok(None);
            };
            if !params.order_by.is_empty() || !params.filter.iter().all(|condition| self.is_alike(condition)) {
                return Ok(None);
            }
            let are_alike = params.args.iter().all(|argument| self.is_alike(argument));
            match func.name() {
                "sum" if !params.distinct && params.args.iter().all(|argument| self.is_sum(argument)) => {
                    calls.push(call.clone());
                }
                name if ADD_PERIODS.contains(&name) && self.adds_periods(&params.args) => calls.push(call.clone()),
                name if are_alike && (params.distinct || IGNORE_REPEATS.contains(&name)) => calls.push(call.clone()),
                "count" if are_alike => {
                    let has_values = params.args.into_iter().filter(|argument| !is_constant_value(argument));
                    let filter = conjunction(has_values.map(Expr::is_not_null).chain(params.filter.map(|own| *own)));
                    let rows = vec![ident(FOLDED)];
                    let sum = AggregateFunction::new_udf(sum_udaf(), rows, false, filter.map(Box::new), vec![], None);
                    let own_name = format!("{FOLDED} {position}");
                    calls.push(Expr::AggregateFunction(sum).alias(&own_name));
                    // A sum of no rows is NULL, where their count is 0.
                    let count = when(ident(&own_name).is_not_null(), ident(&own_name)).otherwise(lit(0_i64))?;
                    let Column { relation, name, .. } = Column::from(plain.schema.qualified_field(position));
                    columns[position] = count.alias_qualified(relation, name);
                }
                _ => return Ok(None),
            }
        }
        let grouped = LogicalPlan::Aggregate(Aggregate::try_new(self.plan, plain.group_expr.clone(), calls)?);
        Ok(Some(LogicalPlan::Projection(Projection::try_new(columns, Arc::new(grouped))?)))
    }
}

fn is_constant_value(expr: &Expr) -> bool {
    expr.as_literal().is_some_and(|value| !value.is_null())
}
