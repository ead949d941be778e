//! Refuses to order a CSV column of numbers that a stray cell has made text, since `max` would give 900 for 12000.

use std::collections::HashMap;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{BinaryExpr, DdlStatement, Expr, ExprSchemable, LogicalPlan, Operator};

use crate::error::refused;
use crate::provider::CsvTable;

/// The functions with which people clean such a column, and which leave it text.
const KEEP_TEXT: [&str; 6] = ["nullif", "coalesce", "nvl", "btrim", "replace", "regexp_replace"];

/// The names that such columns have had so far in a plan, each with its explanation.
type Spoilt = HashMap<String, String>;

/// Such columns of the tables that results were stored in, by the tables' names.
#[derive(Default)]
pub struct SpoiltTables(HashMap<String, Spoilt>);

impl SpoiltTables {
    /// It also notes what the statement does to tables.
    pub fn check_order(&mut self, plan: &LogicalPlan) -> Result<()> {
        let mut spoilt = Spoilt::new();
        // Only the visit that transforms goes from the tables upwards.
        plan.clone().transform_up_with_subqueries(|node| {
            if !spoilt.is_empty() {
                check_node(&node, &spoilt)?;
            }
            if let LogicalPlan::TableScan(scan) = &node {
                spoilt.extend(self.0.get(scan.table_name.table()).cloned().unwrap_or_default());
            }
            add_names(&node, &mut spoilt);
            Ok(Transformed::no(node))
        })?;
        match plan {
            LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(table)) if !table.if_not_exists => {
                self.0.insert(table.name.table().into(), spoilt);
            }
            LogicalPlan::Ddl(DdlStatement::DropTable(table)) => drop(self.0.remove(table.name.table())),
            _ => {}
        }
        Ok(())
    }
}

fn add_names(node: &LogicalPlan, spoilt: &mut Spoilt) {
    match node {
        LogicalPlan::TableScan(scan) => {
            if let Ok(provider) = source_as_provider(&scan.source)
                && let Some(CsvTable { table, .. }) = provider.downcast_ref()
            {
                spoilt.extend(table.spoilt.iter().map(|column| (column.name.clone(), column.explanation.clone())));
            }
        }
        LogicalPlan::Projection(projection) => {
            for (expr, field) in projection.expr.iter().zip(projection.schema.fields()) {
                if let Some(explanation) = column_of(expr).and_then(|column| spoilt.get(&column.name)) {
                    spoilt.insert(field.name().clone(), explanation.clone());
                }
            }
        }
        _ => {}
    }
}

fn column_of(expr: &Expr) -> Option<&Column> {
    match expr {
        Expr::Alias(alias) => column_of(&alias.expr),
        Expr::ScalarFunction(call) if KEEP_TEXT.contains(&call.name()) => column_of(call.args.first()?),
        other => other.try_as_col(),
    }
}

fn check_node(node: &LogicalPlan, spoilt: &Spoilt) -> Result<()> {
    let schema = merge_schema(&node.inputs());
    let check = |ordered: &Expr| match column_of(ordered).and_then(|column| spoilt.get(&column.name)) {
        Some(explanation) if ordered.get_type(&schema).is_ok_and(|kind| kind.is_string()) => {
            Err(refused(format!("cannot order by value: {explanation}. To order it as text, add || ''")))
        }
        _ => Ok(()),
    };
    if let LogicalPlan::Sort(sort) = node {
        sort.expr.iter().try_for_each(|key| check(&key.expr))?;
    }
    node.apply_expressions(|expr| {
        expr.apply(|part| ordered_operands(part).into_iter().try_for_each(check).map(|()| TreeNodeRecursion::Continue))
    })?;
    Ok(())
}

/// The operands whose order decides the result.
fn ordered_operands(expr: &Expr) -> Vec<&Expr> {
    use Operator::{Gt, GtEq, Lt, LtEq};
    let (function, arguments, keys) = match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Lt | LtEq | Gt | GtEq, right }) => return vec![left, right],
        Expr::Between(between) => return vec![&between.expr, &between.low, &between.high],
        Expr::ScalarFunction(call) => (call.name(), &call.args, &[][..]),
        Expr::AggregateFunction(call) => (call.func.name(), &call.params.args, &call.params.order_by[..]),
        Expr::WindowFunction(call) => (call.fun.name(), &call.params.args, &call.params.order_by[..]),
        _ => return Vec::new(),
    };
    let mut operands: Vec<&Expr> = keys.iter().map(|key| &key.expr).collect();
    if ["min", "max", "least", "greatest"].contains(&function) {
        operands.extend(arguments);
    }
    operands
}
