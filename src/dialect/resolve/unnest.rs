//! `FROM t, unnest(list)`: a row for each item, beside the row that the list is from.
//!
//! DataFusion 55 has the operator, but plans it only for a SELECT's own columns (apache/datafusion#10048).

use arrow::datatypes::DataType;
use datafusion::common::{Column, NullHandling, Result, TableReference, UnnestOptions, plan_err};
use datafusion::functions::core::expr_fn::greatest;
use datafusion::functions_nested::expr_fn::{array_length, gen_series};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlanBuilder, cast, ident, lit};
use sqlparser::ast::{self, JoinConstraint, SelectItem, SetExpr, TableAlias, TableFactor, Value};

use super::Resolver;
use super::joins::{Rows, Side, joined_columns};
use super::keys::{Joined, replace_keys};
use crate::syntax::{self, normalized};
use crate::unsupported::CORRELATED_UNNEST;

/// The column of the items, where nothing names it.
pub const ITEM: &str = "unnest";
const POSITION: &str = "ordinality";

pub struct Call {
    lists: Vec<ast::Expr>,
    with_ordinality: bool,
    table: Option<String>,
    /// The names that were given to the first columns.
    columns: Vec<String>,
}

impl Call {
    /// `unnest(...)`, `LATERAL unnest(...)`, or `LATERAL (SELECT unnest(...) AS name)`.
    pub fn of(relation: &TableFactor) -> Option<Self> {
        let call = |lists, with_ordinality, alias: &Option<TableAlias>| Self {
            lists,
            with_ordinality,
            table: alias.as_ref().map(|alias| normalized(&alias.name)),
            columns: alias.iter().flat_map(|alias| &alias.columns).map(|column| normalized(&column.name)).collect(),
        };
        match relation {
            TableFactor::UNNEST { array_exprs, with_ordinality, alias, .. } => {
                Some(call(array_exprs.clone(), *with_ordinality, alias))
            }
            TableFactor::Function { name, args, with_ordinality, alias, .. }
                if name.to_string().eq_ignore_ascii_case("unnest") =>
            {
                let lists =
                    args.clone().iter_mut().map(|argument| syntax::expr_of(argument).cloned()).collect::<Option<_>>();
                Some(call(lists?, *with_ordinality, alias))
            }
            TableFactor::Derived { lateral: true, subquery, alias, .. } => {
                let SetExpr::Select(select) = &*subquery.body else { return None };
                let (mut function, name) = match &select.projection[..] {
                    [SelectItem::UnnamedExpr(ast::Expr::Function(function))] => (function.clone(), ITEM.into()),
                    [SelectItem::ExprWithAlias { expr: ast::Expr::Function(function), alias }] => {
                        (function.clone(), normalized(alias))
                    }
                    _ => return None,
                };
                let has_other_clauses = subquery.to_string() != format!("SELECT {}", select.projection[0]);
                if syntax::function_name(&function) != "unnest" || has_other_clauses {
                    return None;
                }
                let mut own = call(
                    syntax::arguments_of(&mut function).into_iter().map(|list| list.clone()).collect(),
                    false,
                    alias,
                );
                if own.columns.is_empty() {
                    own.columns.push(name);
                }
                Some(own)
            }
            _ => None,
        }
    }

    /// Whether its lists could be columns of other tables.
    pub fn has_names(&self) -> bool {
        syntax::any_expression(&self.lists, |expr| {
            matches!(expr, ast::Expr::Identifier(_) | ast::Expr::CompoundIdentifier(_))
        })
    }

    fn column_names(&self) -> Result<Vec<String>> {
        let first = self.table.clone().filter(|_| self.lists.len() == 1).unwrap_or_else(|| ITEM.into());
        let mut names: Vec<String> =
            [first].into_iter().chain((2..=self.lists.len()).map(|n| format!("{ITEM}:{n}"))).collect();
        if self.with_ordinality {
            names.push(POSITION.into());
        }
        if self.columns.len() > names.len() {
            return plan_err!("unnest gives {} columns here, and {} are named", names.len(), self.columns.len());
        }
        names.splice(..self.columns.len(), self.columns.iter().cloned());
        Ok(names)
    }
}

impl Resolver<'_> {
    pub(super) fn unnest(&mut self, left: Rows, call: Call, side: Side, on: &mut JoinConstraint) -> Result<Rows> {
        let is_unconditional = match &*on {
            JoinConstraint::On(ast::Expr::Value(literal)) => literal.value == Value::Boolean(true),
            other => *other == JoinConstraint::None,
        };
        let null_handling = match side {
            Side::Inner => NullHandling::Drop,
            Side::Left if is_unconditional => NullHandling::PreserveAndExpandEmpty,
            _ => return plan_err!("unnest of a column takes an inner join, or LEFT JOIN ... ON true with list_filter"),
        };
        let names = call.column_names()?;
        let table = TableReference::bare(call.table.unwrap_or_else(|| self.unique_name(ITEM, &left.plan)));
        let mut lists = Vec::new();
        for list in call.lists {
            lists.push(self.list(list, &left)?);
        }
        if lists.is_empty() {
            return plan_err!("unnest takes a list");
        } else if call.with_ordinality {
            let lengths = lists.iter().map(|list| cast(array_length(list.clone()), DataType::Int64)).collect();
            lists.push(gen_series(lit(1i64), greatest(lengths), lit(1i64)));
        }

        // The operator drops the qualifiers of its columns, so they get their own names only afterwards.
        let own: Vec<Expr> = left.plan.schema().columns().into_iter().map(Expr::Column).collect();
        let temporary: Vec<String> = names.iter().map(|name| format!("{table} {name}")).collect();
        let named_lists = lists.into_iter().zip(&temporary).map(|(list, name)| list.alias(name));
        let items = temporary.iter().zip(&names).map(|(from, to)| ident(from).alias_qualified(Some(table.clone()), to));
        let mut plan = LogicalPlanBuilder::from(left.plan)
            .project(own.iter().cloned().chain(named_lists))?
            .unnest_columns_with_options(
                temporary.iter().map(Column::from_name).collect(),
                UnnestOptions::new().with_null_handling(null_handling),
            )?
            .project(own.iter().cloned().chain(items))?;

        let item = |name: &String| Joined { is_unnested: true, ..Joined::of(&Column::new(Some(table.clone()), name)) };
        let columns = joined_columns(side, on, left.columns, names.iter().map(item).collect())?;
        if let JoinConstraint::On(condition) = on
            && !is_unconditional
        {
            let condition = self.context.sql_to_expr(condition.clone(), plan.schema())?;
            plan = plan.filter(condition)?;
        }
        Ok(Rows { plan: plan.build()?, columns })
    }

    fn list(&mut self, mut list: ast::Expr, rows: &Rows) -> Result<Expr> {
        let written = list.to_string();
        replace_keys(&mut list, &rows.columns);
        let list = self.context.sql_to_expr(list, rows.plan.schema())?;
        if list.contains_outer() {
            return plan_err!("{CORRELATED_UNNEST}");
        }
        match list.get_type(rows.plan.schema())? {
            DataType::List(_) | DataType::LargeList(_) | DataType::FixedSizeList(..) => Ok(list),
            DataType::Null => Ok(cast(list, DataType::new_list(DataType::Null, true))),
            DataType::Struct(_) => plan_err!("unnest takes a list after FROM; for a struct, select {written}.*"),
            _ => plan_err!("unnest takes a list, and {written} is not one"),
        }
    }
}
