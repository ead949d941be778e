//! A selected name that is also a column of FROM, as in `sum(period) AS period`.
//!
//! DataFusion 55 lets it hide the column in ORDER BY, HAVING and QUALIFY. So it is renamed while the SELECT is planned,
//! together with those uses that do mean it.

use std::collections::HashSet;
use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{self, LogicalPlan, LogicalPlanBuilder};
use sqlparser::ast::{Distinct, Expr, GroupByExpr, Ident, OrderBy, OrderByKind, Query, Select, SelectItem, VisitorMut};

use crate::syntax::{self, add_names, any_expression, is_aggregation, is_generated, normalized};
use crate::walk::walk;

/// Ends a column's name while that must not be taken for a column of FROM.
const SET_ASIDE: &str = " (selected)";

pub fn may_hide_a_column(select: &Select, order: Option<&OrderBy>) -> bool {
    let (mut alone, mut in_expressions) = (HashSet::new(), HashSet::new());
    add_names(&select.having, &mut in_expressions);
    add_names(&select.qualify, &mut in_expressions);
    add_names(&select.distinct, &mut in_expressions);
    if let Some(OrderBy { kind: OrderByKind::Expressions(keys), .. }) = order {
        for key in keys {
            add_names(key, if matches!(key.expr, Expr::Identifier(_)) { &mut alone } else { &mut in_expressions });
        }
    }
    let mut aliases = select.projection.iter().filter_map(alias_of);
    aliases
        .any(|alias| in_expressions.contains(&normalized(alias)) || is_generated(alias) && alone.contains(&alias.value))
}

fn alias_of(item: &SelectItem) -> Option<&Ident> {
    if let SelectItem::ExprWithAlias { alias, .. } = item { Some(alias) } else { None }
}

/// A name that the dialect made up, such as `cycles` for `s.cycles`, never hides a column. One that the statement wrote
/// does so where it is a whole key to order by, and where the column is out of reach because the rows are grouped.
pub fn set_aside(
    select: &mut Select,
    order: Option<&mut OrderBy>,
    input: &DFSchema,
    is_aggregate: &dyn Fn(&str) -> bool,
) {
    let mut written = HashSet::new();
    for item in &mut select.projection {
        if let SelectItem::ExprWithAlias { alias, .. } = item
            && input.has_column_with_unqualified_name(&normalized(alias))
        {
            if !is_generated(alias) {
                written.insert(normalized(alias));
            }
            *alias = syntax::quoted(&(normalized(alias) + SET_ASIDE));
        }
    }
    let mut keys: Vec<&mut Expr> = Vec::new();
    let mut uses =
        Uses { names: out_of_reach(select, &written, is_aggregate), kept: kept_parts(select), is_aggregate, depth: 0 };
    if let Some(OrderBy { kind: OrderByKind::Expressions(own), .. }) = order {
        keys.extend(own.iter_mut().map(|key| &mut key.expr));
    }
    if let Some(Distinct::On(own)) = &mut select.distinct {
        keys.extend(own);
    }
    for key in keys {
        while let Expr::Nested(inner) = key {
            *key = Expr::clone(inner);
        }
        rename(key, &written);
        let _ = walk(key, &mut uses);
    }
    let _ = walk(&mut select.having, &mut uses);
    let _ = walk(&mut select.qualify, &mut uses);
}

/// Those of `names` whose columns cannot be used outside an aggregate.
fn out_of_reach(select: &Select, names: &HashSet<String>, is_aggregate: &dyn Fn(&str) -> bool) -> HashSet<String> {
    let keys = match &select.group_by {
        GroupByExpr::Expressions(keys, _) if !keys.is_empty() => &keys[..],
        GroupByExpr::All(_) => &[],
        _ if any_expression(&select.projection, |expr| is_aggregation(expr, is_aggregate)) => &[],
        _ => return HashSet::new(),
    };
    let mut grouped = HashSet::new();
    for key in keys.iter().filter(|key| matches!(key, Expr::Identifier(_) | Expr::CompoundIdentifier(_))) {
        add_names(key, &mut grouped);
    }
    names.difference(&grouped).cloned().collect()
}

/// The expressions that are selected or grouped by. Where one is repeated, it means what it did.
fn kept_parts(select: &Select) -> Vec<Expr> {
    let mut parts = match &select.group_by {
        GroupByExpr::Expressions(keys, _) => keys.clone(),
        GroupByExpr::All(_) => Vec::new(),
    };
    for item in &select.projection {
        if let SelectItem::ExprWithAlias { expr, .. } | SelectItem::UnnamedExpr(expr) = item {
            parts.push(expr.clone());
        }
    }
    parts
}

fn rename(expr: &mut Expr, names: &HashSet<String>) {
    if let Expr::Identifier(name) = expr
        && names.contains(&normalized(name))
    {
        *name = syntax::quoted(&(normalized(name) + SET_ASIDE));
    }
}

/// Renames the uses of `names`.
struct Uses<'a> {
    names: HashSet<String>,
    kept: Vec<Expr>,
    is_aggregate: &'a dyn Fn(&str) -> bool,
    /// How far the visit is inside an aggregate, a subquery, a lambda or one of `kept`.
    depth: usize,
}

impl VisitorMut for Uses<'_> {
    type Break = Infallible;

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<Infallible> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Infallible> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
        let is_kept =
            matches!(expr, Expr::Lambda(_)) || is_aggregation(expr, self.is_aggregate) || self.kept.contains(expr);
        if self.depth > 0 || is_kept {
            self.depth += 1;
        } else {
            rename(expr, &self.names);
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, _: &mut Expr) -> ControlFlow<Infallible> {
        self.depth = self.depth.saturating_sub(1);
        ControlFlow::Continue(())
    }
}

/// Gives the columns of the planned SELECT their own names again.
pub fn restore(plan: LogicalPlan) -> Result<LogicalPlan> {
    let schema = plan.schema().clone();
    if !schema.fields().iter().any(|field| field.name().ends_with(SET_ASIDE)) {
        return Ok(plan);
    }
    let restored = schema.columns().into_iter().map(|column| match column.name.clone().strip_suffix(SET_ASIDE) {
        // Beside `t.k`, a bare `k` is not allowed.
        Some(name) if schema.has_column_with_unqualified_name(name) => {
            logical_expr::Expr::Column(column).alias_qualified(Some("selected"), name)
        }
        Some(name) => logical_expr::Expr::Column(column).alias(name),
        None => logical_expr::Expr::Column(column),
    });
    LogicalPlanBuilder::from(plan).project(restored)?.build()
}
