//! The bare name of a USING key, replaced by the expression that gives its value.

use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::common::Column;
use sqlparser::ast::{AccessExpr, Expr, Ident, Query, SelectItem, VisitMut, VisitorMut};

use crate::syntax::{self, normalized};
use crate::walk::walk;

/// A column of joined rows.
#[derive(Clone)]
pub struct Joined {
    pub name: String,
    pub value: Expr,
    pub is_key: bool,
    pub is_unnested: bool,
}

impl Joined {
    pub fn of(column: &Column) -> Self {
        let value = match &column.relation {
            Some(table) => Expr::CompoundIdentifier(vec![syntax::quoted(table.table()), syntax::quoted(&column.name)]),
            None => Expr::Identifier(syntax::quoted(&column.name)),
        };
        Self { name: column.name.clone(), value, is_key: false, is_unnested: false }
    }

    pub fn item(&self) -> SelectItem {
        match self.value.clone() {
            expr @ Expr::Function(_) => SelectItem::ExprWithAlias { expr, alias: syntax::quoted(&self.name) },
            expr => SelectItem::UnnamedExpr(expr),
        }
    }

    pub fn table(&self) -> Option<&str> {
        if let Expr::CompoundIdentifier(parts) = &self.value { Some(&parts[0].value) } else { None }
    }
}

/// The key that a bare name means. If another column has that name too, it is left for DataFusion to call ambiguous.
pub fn key_named<'a>(name: &Ident, columns: &'a [Joined]) -> Option<&'a Joined> {
    let name = normalized(name);
    let mut namesakes = columns.iter().filter(|column| column.name == name);
    namesakes.next().filter(|column| column.is_key && namesakes.next().is_none())
}

/// A subquery may have a column of the same name, so there the name stays. If it has none, that is an error.
pub fn replace_keys(tree: &mut impl VisitMut, columns: &[Joined]) {
    if columns.iter().any(|column| column.is_key) {
        let _ = walk(tree, &mut Keys { columns, subqueries: 0, lambda_parameters: Vec::new() });
    }
}

struct Keys<'a> {
    columns: &'a [Joined],
    subqueries: usize,
    lambda_parameters: Vec<String>,
}

impl Keys<'_> {
    fn value_of(&self, name: &Ident) -> Option<Expr> {
        if self.subqueries > 0 || self.lambda_parameters.contains(&normalized(name)) {
            return None;
        }
        key_named(name, self.columns).map(|key| key.value.clone())
    }

    fn is_table(&self, name: &Ident) -> bool {
        self.columns.iter().any(|column| column.table() == Some(&normalized(name)))
    }
}

impl VisitorMut for Keys<'_> {
    type Break = Infallible;

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<Infallible> {
        self.subqueries += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Infallible> {
        self.subqueries -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
        match expr {
            Expr::Lambda(lambda) => {
                self.lambda_parameters.extend(lambda.params.iter().map(|parameter| normalized(&parameter.name)));
            }
            // In `table.key[1]` the names after the first are not columns, so they must not be visited as such.
            Expr::CompoundFieldAccess { root, access_chain } => {
                let Expr::Identifier(first) = &**root else { return ControlFlow::Continue(()) };
                let mut parts = vec![first.clone()];
                while let Some(AccessExpr::Dot(Expr::Identifier(part))) = access_chain.first() {
                    parts.push(part.clone());
                    access_chain.remove(0);
                }
                if parts.len() > 1 {
                    **root = Expr::Nested(Box::new(Expr::CompoundIdentifier(parts)));
                }
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
        let replacement = match &*expr {
            Expr::Lambda(lambda) => {
                self.lambda_parameters.truncate(self.lambda_parameters.len() - lambda.params.len());
                None
            }
            Expr::Identifier(name) => self.value_of(name),
            Expr::CompoundIdentifier(parts) if !self.is_table(&parts[0]) => {
                self.value_of(&parts[0]).map(|value| syntax::fields_of(value, &parts[1..]))
            }
            _ => None,
        };
        if let Some(replacement) = replacement {
            *expr = replacement;
        }
        ControlFlow::Continue(())
    }
}
