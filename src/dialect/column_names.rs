//! Names columns as the statement wrote them, not after the plan that computes them.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::sql::parser::{CopyToSource, Statement};
use sqlparser::ast::{self, AccessExpr, Expr, Ident, Query, Select, SelectItem, SetExpr, VisitorMut};

use super::syntax::{normalized, relation_names};

pub fn name_columns(statement: &mut Statement) {
    struct EachSelect;

    impl VisitorMut for EachSelect {
        type Break = Infallible;

        fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Infallible> {
            name_later_operands(&mut query.body);
            ControlFlow::Continue(())
        }

        fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Infallible> {
            name_struct_fields(select);
            number_repeated_items(select);
            ControlFlow::Continue(())
        }
    }

    name_result(statement);
    let _ = crate::visit(statement, &mut EachSelect);
}

/// DataFusion refuses to select one thing twice without a name. In `SELECT a, a`, the second is `a:2`.
pub fn number_repeated_items(select: &mut Select) {
    let mut copies = HashMap::new();
    for item in &mut select.projection {
        let SelectItem::UnnamedExpr(expr) = item else { continue };
        let name = match &*expr {
            Expr::Identifier(name) => normalized(name),
            Expr::CompoundIdentifier(parts) => parts.iter().map(normalized).collect::<Vec<_>>().join("."),
            other => other.to_string(),
        };
        let copy = copies.entry(name.clone()).and_modify(|copy| *copy += 1).or_insert(1);
        if *copy > 1 {
            *item = SelectItem::ExprWithAlias {
                expr: expr.clone(),
                alias: Ident::with_quote('"', format!("{name}:{copy}")),
            };
        }
    }
}

/// In the statement's result, `p50(cycles / operations)` is named just that.
fn name_result(statement: &mut Statement) {
    let query: Option<&mut Query> = match statement {
        Statement::CopyTo(copy) => match &mut copy.source {
            CopyToSource::Query(query) => Some(query),
            CopyToSource::Relation(_) => None,
        },
        Statement::Statement(statement) => match &mut **statement {
            ast::Statement::Query(query) => Some(query),
            ast::Statement::CreateView(view) => Some(&mut view.query),
            ast::Statement::CreateTable(table) => table.query.as_deref_mut(),
            _ => None,
        },
        _ => None,
    };
    let Some(select) = query.and_then(|query| first_select(&mut query.body)) else { return };
    name_as_written(select);
}

/// DataFusion 55 gives a computed column on the right of a set operation the left one's name, which may be taken there.
fn name_later_operands(body: &mut SetExpr) {
    if let SetExpr::SetOperation { left, right, .. } = body {
        if let Some(select) = first_select(right) {
            name_as_written(select);
        }
        name_later_operands(left);
        name_later_operands(right);
    }
}

fn name_as_written(select: &mut Select) {
    name_struct_fields(select);
    name_items(select, |expr| match expr {
        Expr::Identifier(_) | Expr::CompoundIdentifier(_) => Vec::new(),
        Expr::Function(call) if call.name.to_string().eq_ignore_ascii_case("unnest") => Vec::new(),
        _ => (1..10).map(|copy| if copy == 1 { expr.to_string() } else { format!("{expr}:{copy}") }).collect(),
    });
}

/// In any SELECT, `config.dcache` is named `dcache`, or `config.dcache` where that name is taken.
fn name_struct_fields(select: &mut Select) {
    let relations = relation_names(select);
    name_items(select, |expr| {
        let field = match expr {
            Expr::CompoundIdentifier(parts)
                if parts.len() > 1 && !relations.contains(&normalized(&parts[parts.len() - 2])) =>
            {
                parts.last()
            }
            Expr::CompoundFieldAccess { access_chain, .. } => match access_chain.last() {
                Some(AccessExpr::Dot(Expr::Identifier(field))) => Some(field),
                _ => None,
            },
            _ => None,
        };
        field.map(|field| vec![normalized(field), expr.to_string()]).unwrap_or_default()
    });
}

fn first_select(body: &mut SetExpr) -> Option<&mut Select> {
    match body {
        SetExpr::Select(select) => Some(select),
        SetExpr::Query(query) => first_select(&mut query.body),
        SetExpr::SetOperation { left, .. } => first_select(left),
        _ => None,
    }
}

/// Gives each unnamed item the first of its candidate names that is free.
fn name_items(select: &mut Select, candidates: impl Fn(&Expr) -> Vec<String>) {
    let has_star = select
        .projection
        .iter()
        .any(|item| matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..)));
    let name_of = |item: &SelectItem| match item {
        SelectItem::ExprWithAlias { alias, .. } | SelectItem::UnnamedExpr(Expr::Identifier(alias)) => {
            Some(normalized(alias))
        }
        SelectItem::UnnamedExpr(expr @ Expr::CompoundIdentifier(parts)) if candidates(expr).is_empty() => {
            parts.last().map(normalized)
        }
        _ => None,
    };
    let mut taken: Vec<String> = select.projection.iter().filter_map(name_of).collect();
    for item in &mut select.projection {
        let SelectItem::UnnamedExpr(expr) = item else { continue };
        // A star may bring any plain name.
        let could_clash = |name: &String| has_star && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        if let Some(name) = candidates(expr).into_iter().find(|name| !taken.contains(name) && !could_clash(name)) {
            taken.push(name.clone());
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::with_quote('"', name) };
        }
    }
}
