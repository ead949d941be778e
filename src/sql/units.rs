//! The unit of each column of a result, traced through the plan. A name proves nothing: `x / 1e6 AS x` is common.

use std::collections::HashMap;

use datafusion::common::DFSchema;
use datafusion::logical_expr::{DdlStatement, Distinct, Expr, LogicalPlan, Operator};
use perfql_pictures::{KEEP_UNIT, Unit};

use crate::registry;

/// One for each column. `Plain` is a value that the query scaled, and `None` one of which nothing is known.
pub type Units = Vec<Option<Unit>>;

/// The units of the tables that results were stored in, by name.
#[derive(Default)]
pub struct StoredUnits(pub HashMap<String, Units>);

fn declared(function: &str, column: &str) -> Option<Unit> {
    match (function, column) {
        (
            "benchmark" | "counting" | "profile" | "runs",
            "duration_time" | "user_time" | "system_time" | "task_clock" | "cpu_clock",
        ) => Some(Unit::Nanoseconds),
        ("counting" | "runs", "max_rss") => Some(Unit::Bytes),
        ("cpus", _) if column.ends_with("_size") => Some(Unit::Bytes),
        ("compare", "change" | "ci_low" | "ci_high" | "drift") => Some(Unit::Share),
        _ => None,
    }
}

impl StoredUnits {
    /// The units of a statement's result. It also notes what the statement does to tables.
    pub fn follow(&mut self, plan: &LogicalPlan) -> Units {
        match plan {
            LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(table)) if !table.if_not_exists => {
                drop(self.0.insert(table.name.table().into(), self.of(&table.input)))
            }
            LogicalPlan::Ddl(DdlStatement::DropTable(table)) => drop(self.0.remove(table.name.table())),
            LogicalPlan::Ddl(DdlStatement::CreateExternalTable(table)) => drop(self.0.remove(table.name.table())),
            LogicalPlan::Dml(change) => drop(self.0.remove(change.table_name.table())),
            _ => {}
        }
        self.of(plan)
    }

    pub fn of(&self, plan: &LogicalPlan) -> Units {
        let over = |input: &LogicalPlan, exprs: &mut dyn Iterator<Item = &Expr>| -> Units {
            let units = self.of(input);
            exprs.map(|expr| of_expr(expr, input.schema(), &units)).collect()
        };
        let units = match plan {
            LogicalPlan::TableScan(scan) => match scan.table_name.table().split_once('#') {
                Some((function, _)) if registry::source(function).is_some() => {
                    plan.schema().fields().iter().map(|field| declared(function, field.name())).collect()
                }
                _ => self.0.get(scan.table_name.table()).cloned().unwrap_or_default(),
            },
            LogicalPlan::Projection(select) => over(&select.input, &mut select.expr.iter()),
            LogicalPlan::Aggregate(group) => over(&group.input, &mut group.group_expr.iter().chain(&group.aggr_expr)),
            LogicalPlan::Window(window) => [self.of(&window.input), vec![None; window.window_expr.len()]].concat(),
            LogicalPlan::Join(join) => [self.of(&join.left), self.of(&join.right)].concat(),
            LogicalPlan::Union(union) => {
                let common = |a: Units, b: Units| a.into_iter().zip(b).map(|(a, b)| a.filter(|_| a == b)).collect();
                union.inputs.iter().map(|input| self.of(input)).reduce(common).unwrap_or_default()
            }
            LogicalPlan::Filter(_)
            | LogicalPlan::Sort(_)
            | LogicalPlan::Limit(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Distinct(Distinct::All(_)) => self.of(plan.inputs()[0]),
            _ => Vec::new(),
        };
        let width = plan.schema().fields().len();
        if units.len() == width { units } else { vec![None; width] }
    }
}

fn of_expr(expr: &Expr, schema: &DFSchema, units: &Units) -> Option<Unit> {
    let of = |expr: &Expr| of_expr(expr, schema, units);
    match expr {
        Expr::Column(column) => units[schema.maybe_index_of_column(column)?],
        Expr::Alias(alias) => of(&alias.expr),
        Expr::AggregateFunction(call) if KEEP_UNIT.contains(&call.func.name()) => of(call.params.args.first()?),
        Expr::BinaryExpr(sum) if matches!(sum.op, Operator::Plus | Operator::Minus) => {
            of(&sum.left).filter(|unit| of(&sum.right) == Some(*unit))
        }
        Expr::ScalarFunction(call) => match (call.name(), call.args.as_slice()) {
            ("round" | "abs", [value, ..]) => of(value),
            ("divide", [value, Expr::Column(by)]) if ["operations", "calls"].contains(&by.name.as_str()) => of(value),
            ("divide", _) => Some(Unit::Plain),
            _ => None,
        },
        Expr::BinaryExpr(product) if product.op == Operator::Multiply => Some(Unit::Plain),
        Expr::Cast(cast) if cast.field.data_type().is_numeric() => of(&cast.expr),
        _ => None,
    }
}
