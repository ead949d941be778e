//! Refuses what DataFusion 55 parses and then ignores, or reports with a dump of its syntax tree.

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::logical_expr::{JoinConstraint, JoinType, LogicalPlan};
use datafusion::sql::parser::Statement;
use sqlparser::ast::{
    BinaryOperator, Expr, GroupByExpr, JoinOperator, Query, Select, SelectItem, SetExpr, TableFactor, VisitorMut,
};

use crate::syntax::{mentions_table, normalized};
use crate::{Visited, stop_at_error, try_visit};

pub const PIVOT: &str = "PIVOT is not supported; write a column for each value, as in sum(x) FILTER (WHERE k = 'a')";
pub const UNPIVOT: &str = "UNPIVOT is not supported; write a SELECT for each column, joined by UNION ALL";
pub const SAMPLE: &str = "sampling a table is not supported; write WHERE random() < 0.1, or ORDER BY random() LIMIT 10";
pub const ASOF: &str = "ASOF JOIN is not supported; join on the inequality, and keep the nearest row with arg_max";
pub const CORRELATED_UNNEST: &str = "a subquery cannot unnest a column of the query around it; write FROM t, \
                                     unnest(list), or use list_filter or list_transform";

pub fn check_statement(statement: &mut Statement) -> Result<()> {
    try_visit(statement, &mut Check)
}

struct Check;

impl VisitorMut for Check {
    type Break = Box<DataFusionError>;

    fn pre_visit_query(&mut self, query: &mut Query) -> Visited {
        stop_at_error(check_query(query))
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> Visited {
        stop_at_error(check_select(select))
    }

    fn pre_visit_table_factor(&mut self, relation: &mut TableFactor) -> Visited {
        stop_at_error(check_relation(relation))
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> Visited {
        stop_at_error(match expr {
            // DataFusion searches for a regular expression, DuckDB matches one whole, and the standard has `%`.
            Expr::SimilarTo { .. } => plan_err!("SIMILAR TO is not supported; write LIKE, or regexp_matches"),
            other => check_bit_operators(other),
        })
    }
}

fn check_query(query: &Query) -> Result<()> {
    if query.fetch.is_some() {
        return plan_err!("FETCH is not supported; write LIMIT");
    }
    if query.settings.is_some() || query.format_clause.is_some() || query.for_clause.is_some() {
        return plan_err!("SETTINGS, FORMAT and FOR are not supported after a query; choose a format with --format");
    }
    let recursive = query.with.iter().filter(|with| with.recursive).flat_map(|with| &with.cte_tables);
    for cte in recursive {
        let inner = &cte.query;
        let has_clauses = inner.order_by.is_some() || inner.limit_clause.is_some() || !inner.pipe_operators.is_empty();
        if has_clauses
            && let SetExpr::SetOperation { right, .. } = &*inner.body
            && mentions_table(&**right, &normalized(&cte.alias.name))
        {
            return plan_err!(
                "a recursive query takes no ORDER BY or LIMIT; put them where {} is used",
                cte.alias.name
            );
        }
    }
    Ok(())
}

fn check_select(select: &Select) -> Result<()> {
    if select.projection.is_empty() {
        return plan_err!("SELECT names no column; write SELECT *");
    }
    if select.prewhere.is_some() {
        return plan_err!("PREWHERE is not supported; write WHERE");
    }
    if !select.connect_by.is_empty() {
        return plan_err!("CONNECT BY is not supported; write WITH RECURSIVE");
    }
    let (GroupByExpr::All(modifiers) | GroupByExpr::Expressions(_, modifiers)) = &select.group_by;
    if let Some(modifier) = modifiers.first() {
        return plan_err!("{modifier} is not supported after the keys; write GROUP BY ROLLUP (a, b) or CUBE (a, b)");
    }
    for item in &select.projection {
        if let SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options) = item
            && (options.opt_rename.is_some() || options.opt_ilike.is_some())
        {
            return plan_err!("* takes no RENAME or ILIKE; name the columns instead");
        }
    }
    for join in select.from.iter().flat_map(|from| &from.joins) {
        match join.join_operator {
            JoinOperator::AsOf { .. } => return plan_err!("{ASOF}"),
            JoinOperator::CrossApply | JoinOperator::OuterApply => {
                return plan_err!("APPLY is not supported; write JOIN LATERAL");
            }
            _ => {}
        }
    }
    Ok(())
}

fn check_relation(relation: &TableFactor) -> Result<()> {
    match relation {
        TableFactor::Pivot { .. } => plan_err!("{PIVOT}"),
        TableFactor::Unpivot { .. } => plan_err!("{UNPIVOT}"),
        TableFactor::Table { sample: Some(_), .. } | TableFactor::Derived { sample: Some(_), .. } => {
            plan_err!("{SAMPLE}")
        }
        // The parser takes the word before JOIN for the table's alias, which would leave an ordinary join.
        TableFactor::Table { alias: Some(alias), .. } | TableFactor::Derived { alias: Some(alias), .. }
            if !alias.explicit && normalized(&alias.name) == "positional" =>
        {
            plan_err!("POSITIONAL JOIN is not supported; number each side with row_number(), and join on that")
        }
        TableFactor::Table { with_ordinality: true, name, .. }
        | TableFactor::Function { with_ordinality: true, name, .. }
            if !name.to_string().eq_ignore_ascii_case("unnest") =>
        {
            plan_err!("only unnest takes WITH ORDINALITY; number other rows with row_number() OVER ()")
        }
        TableFactor::UNNEST { with_offset: true, .. } => {
            plan_err!("WITH OFFSET is not supported; write WITH ORDINALITY, which counts from 1")
        }
        TableFactor::Table { version, partitions, with_hints, .. }
            if version.is_some() || !partitions.is_empty() || !with_hints.is_empty() =>
        {
            plan_err!("a table takes no version, partition or hint; choose its rows with WHERE")
        }
        TableFactor::Table { .. }
        | TableFactor::Derived { .. }
        | TableFactor::Function { .. }
        | TableFactor::UNNEST { .. }
        | TableFactor::NestedJoin { .. } => Ok(()),
        other => plan_err!("this is not supported after FROM: {other}"),
    }
}

/// SQL applies the bit operators from left to right, and C by precedence. Where the two differ, neither is guessed.
fn check_bit_operators(expr: &Expr) -> Result<()> {
    let precedence_in_c = |operator: &BinaryOperator| match operator {
        BinaryOperator::BitwiseOr => Some(1),
        BinaryOperator::BitwiseXor | BinaryOperator::PGBitwiseXor => Some(2),
        BinaryOperator::BitwiseAnd => Some(3),
        BinaryOperator::PGBitwiseShiftLeft | BinaryOperator::PGBitwiseShiftRight => Some(4),
        _ => None,
    };
    if let Expr::BinaryOp { left, op: second, right: c } = expr
        && let Expr::BinaryOp { left: a, op: first, right: b } = &**left
        && let (Some(earlier), Some(later)) = (precedence_in_c(first), precedence_in_c(second))
        && earlier < later
    {
        return plan_err!(
            "SQL and C group {first} and {second} differently; write {a} {first} ({b} {second} {c}), or \
             ({a} {first} {b}) {second} {c}"
        );
    }
    Ok(())
}

/// The last guard, for what has reached DataFusion by a way that `resolve` does not see.
pub fn check_plan(plan: &LogicalPlan) -> Result<()> {
    plan.apply_with_subqueries(|node| match node {
        LogicalPlan::Join(join)
            if join.join_constraint == JoinConstraint::Using
                && matches!(join.join_type, JoinType::Right | JoinType::Full) =>
        {
            plan_err!("a RIGHT or FULL JOIN cannot have USING here; write ON")
        }
        LogicalPlan::Unnest(unnest) if matches!(&*unnest.input, LogicalPlan::Projection(lists) if lists.expr.iter().any(|list| list.contains_outer())) => {
            plan_err!("{CORRELATED_UNNEST}")
        }
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    Ok(())
}
