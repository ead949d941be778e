//! Rewrites that need only the syntax tree.

use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::execution::SessionState;
use sqlparser::ast::{
    AccessExpr, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, ObjectName, OrderBy, OrderByExpr, OrderByKind,
    Query, Select, SelectItem, TableFactor, Value, VisitorMut,
};

use super::{build, column_names};
use crate::assist::did_you_mean;
use crate::binding::match_parameters;
use crate::registry::{self, SOURCES};

pub struct Rewrite<'a> {
    pub state: &'a SessionState,
}

impl VisitorMut for Rewrite<'_> {
    type Break = DataFusionError;

    /// `ORDER BY ALL` sorts by every column, from the left.
    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Self::Break> {
        if let Some(OrderBy { kind, .. }) = &mut query.order_by
            && let OrderByKind::Expressions(keys) = kind
            && let [key @ OrderByExpr { expr: Expr::Identifier(name), .. }] = &keys[..]
            && name.quote_style.is_none()
            && name.value.eq_ignore_ascii_case("all")
        {
            let is_plain =
                |item: &SelectItem| matches!(item, SelectItem::UnnamedExpr(_) | SelectItem::ExprWithAlias { .. });
            let items = column_names::first_select(&mut query.body).map(|select| &select.projection);
            let by_position = |position: usize| OrderByExpr {
                expr: Expr::value(Value::Number(position.to_string(), false)),
                ..key.clone()
            };
            *kind = match items.filter(|items| items.iter().all(is_plain)) {
                Some(items) => OrderByKind::Expressions((1..=items.len()).map(by_position).collect()),
                None => OrderByKind::All(key.options),
            };
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        if select.projection.is_empty() {
            return ControlFlow::Break(DataFusionError::Plan("SELECT names no column; write SELECT *".into()));
        }
        column_names::name_struct_fields(select);
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, relation: &mut TableFactor) -> ControlFlow<Self::Break> {
        let result = match relation {
            TableFactor::Table { name, args: Some(call), .. } => self.rewrite_call(name, &mut call.args),
            TableFactor::Function { name, args, .. } => self.rewrite_call(name, args),
            _ => Ok(()),
        };
        result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    /// `f(x).field` becomes `f(x)['field']`. The dots that lead `table.column.field` stay.
    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Self::Break> {
        if let Expr::CompoundFieldAccess { root, access_chain } = expr {
            let is_name = matches!(**root, Expr::Identifier(_));
            for access in access_chain.iter_mut().skip_while(|access| is_name && matches!(access, AccessExpr::Dot(_))) {
                if let AccessExpr::Dot(Expr::Identifier(name)) = access {
                    *access = build::field(&build::normalized(name));
                }
            }
        }
        ControlFlow::Continue(())
    }
}

impl Rewrite<'_> {
    /// DataFusion looks up only the tables that it sees after FROM, so a name given as `rows` becomes a subquery.
    fn rewrite_call(&self, function: &ObjectName, args: &mut [FunctionArg]) -> Result<()> {
        let name = function.to_string();
        let Some(source) = registry::source(&name) else {
            if self.state.table_functions().contains_key(&name) || name.eq_ignore_ascii_case("unnest") {
                return Ok(());
            }
            let names = || SOURCES.iter().map(|source| source.name);
            let hint = did_you_mean(&name, names());
            return plan_err!(
                "unknown table function '{name}'{hint}. There are: {}",
                names().collect::<Vec<_>>().join(", ")
            );
        };
        // The planner reports arguments that do not match.
        let Ok(matched) = match_parameters(source, args) else { return Ok(()) };
        let takes_rows: Vec<bool> = matched.iter().map(|(parameter, _)| parameter.takes_rows).collect();
        for (arg, _) in args.iter_mut().zip(takes_rows).filter(|(_, takes_rows)| *takes_rows) {
            if let FunctionArg::Unnamed(FunctionArgExpr::Expr(expr))
            | FunctionArg::Named { arg: FunctionArgExpr::Expr(expr), .. } = arg
            {
                match expr {
                    Expr::Identifier(_) | Expr::CompoundIdentifier(_) => {
                        *expr = Expr::Subquery(build::query(&format!("SELECT * FROM {expr}"))?)
                    }
                    Expr::Function(call) => {
                        if let FunctionArguments::List(list) = &mut call.args {
                            self.rewrite_call(&call.name, &mut list.args)?;
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }
}
