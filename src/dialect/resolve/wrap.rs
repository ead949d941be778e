//! Finds the queries that need resolving, and wraps each in the call that gets it done.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result};
use datafusion::sql::parser::Statement;
use sqlparser::ast::{
    Expr, OrderBy, OrderByExpr, OrderByKind, PipeOperator, Query, Select, SelectItem, SetExpr, SetOperator,
    TableWithJoins, VisitorMut,
};

use super::{QUERY, call, joins, select};
use crate::{Visited, stop_at_error, syntax, try_visit};

pub fn wrap_queries(statement: &mut Statement) -> Result<()> {
    try_visit(statement, &mut Wrap::default())
}

#[derive(Default)]
struct Wrap {
    /// The queries of a WITH RECURSIVE, whose UNION DataFusion must see.
    recursive: HashSet<*const Query>,
}

impl VisitorMut for Wrap {
    type Break = Box<DataFusionError>;

    fn pre_visit_query(&mut self, query: &mut Query) -> Visited {
        for cte in query.with.iter().filter(|with| with.recursive).flat_map(|with| &with.cte_tables) {
            if syntax::mentions_table(&*cte.query, &syntax::normalized(&cte.alias.name)) {
                self.recursive.insert(&raw const *cte.query);
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> Visited {
        let is_recursive = self.recursive.remove(&(&raw const *query));
        stop_at_error(unpipe_joins(query).and_then(|()| wrap(query, is_recursive)))
    }
}

/// `query |> JOIN t USING (k)` becomes `FROM (query) JOIN t USING (k)`, which is then resolved like any other.
fn unpipe_joins(query: &mut Query) -> Result<()> {
    let is_resolved = |step: &PipeOperator| matches!(step, PipeOperator::Join(join) if joins::needs_resolving(join));
    while let Some(position) = query.pipe_operators.iter().position(is_resolved) {
        let mut later = query.pipe_operators.split_off(position);
        let PipeOperator::Join(join) = later.remove(0) else { break };
        let mut head = std::mem::replace(query, *syntax::query("SELECT 1")?);
        let with = head.with.take();
        wrap(&mut head, false)?;
        *query = *syntax::select_all(TableWithJoins { relation: syntax::derived(Box::new(head)), joins: vec![join] })?;
        (query.with, query.pipe_operators) = (with, later);
    }
    Ok(())
}

fn wrap(query: &mut Query, is_recursive: bool) -> Result<()> {
    read_order_by_all(query);
    let has_order_by_all = matches!(query.order_by, Some(OrderBy { kind: OrderByKind::All(_), .. }));
    let takes_order = match &mut *query.body {
        SetExpr::Select(own) if has_order_by_all || select::needs_resolving(own, query.order_by.as_ref()) => true,
        SetExpr::Select(_) => return Ok(()),
        body => {
            wrap_operands(body)?;
            let is_union = matches!(body, SetExpr::SetOperation { op: SetOperator::Union, .. });
            if is_recursive || !is_union && !has_order_by_all {
                return Ok(());
            }
            has_order_by_all
        }
    };
    let order = if takes_order { query.order_by.take() } else { None };
    wrap_body(&mut query.body, order)
}

fn wrap_operands(body: &mut SetExpr) -> Result<()> {
    match body {
        SetExpr::SetOperation { left, right, .. } => wrap_operands(left).and_then(|()| wrap_operands(right)),
        SetExpr::Select(own) if select::needs_resolving(own, None) => wrap_body(body, None),
        _ => Ok(()),
    }
}

fn wrap_body(body: &mut SetExpr, order: Option<OrderBy>) -> Result<()> {
    let mut inner = syntax::query("SELECT 1")?;
    std::mem::swap(body, &mut inner.body);
    inner.order_by = order;
    let into = if let SetExpr::Select(select) = &mut *inner.body { select.into.take() } else { None };
    *body =
        *syntax::select_all(TableWithJoins { relation: call(QUERY, Expr::Subquery(inner)), joins: Vec::new() })?.body;
    if let SetExpr::Select(select) = body {
        select.into = into;
    }
    Ok(())
}

/// The parser takes ALL for a column. Where a SELECT lists its columns, their positions say the same.
fn read_order_by_all(query: &mut Query) {
    let Some(OrderBy { kind, .. }) = &mut query.order_by else { return };
    let OrderByKind::Expressions(keys) = kind else { return };
    let [key @ OrderByExpr { expr: Expr::Identifier(name), .. }] = &keys[..] else { return };
    if name.quote_style.is_some() || !name.value.eq_ignore_ascii_case("all") {
        return;
    }
    let by_position = |position: usize| OrderByExpr { expr: syntax::integer(position as i64), ..key.clone() };
    *kind = match &*query.body {
        SetExpr::Select(select) if lists_its_columns(select) => {
            OrderByKind::Expressions((1..=select.projection.len()).map(by_position).collect())
        }
        _ => OrderByKind::All(key.options),
    };
}

fn lists_its_columns(select: &Select) -> bool {
    select.projection.iter().all(|item| match item {
        // Of a struct, it gives a column for each field.
        SelectItem::UnnamedExpr(Expr::Function(call)) => syntax::function_name(call) != "unnest",
        SelectItem::UnnamedExpr(_) | SelectItem::ExprWithAlias { .. } => true,
        _ => false,
    })
}
