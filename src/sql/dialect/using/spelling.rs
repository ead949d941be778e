//! Rewrites one SELECT, given the columns of its relations: USING becomes ON, and each key its value.

use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::common::{Column, Result, plan_err};
use sqlparser::ast::{
    BinaryOperator, ExcludeSelectItem, Expr, Ident, JoinConstraint, OrderBy, Query, Select, SelectItem, TableFactor,
    TableWithJoins, VisitMut, VisitorMut, WildcardAdditionalOptions,
};
use sqlparser::parser::Parser;

use super::{Side, parts};
use crate::dialect::DIALECT;
use crate::dialect::build::{self, normalized, relation_names};

/// A column of the joined rows.
struct Joined {
    name: String,
    value: Expr,
    is_key: bool,
}

fn quoted(name: &str) -> Ident {
    Ident::with_quote('"', name)
}

fn joined(column: &Column) -> Joined {
    let value = match &column.relation {
        Some(relation) => Expr::CompoundIdentifier(vec![quoted(relation.table()), quoted(&column.name)]),
        None => Expr::Identifier(quoted(&column.name)),
    };
    Joined { name: column.name.clone(), value, is_key: false }
}

fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) }
}

/// Goes through FROM in the order of `super::relations`.
struct Walk<'a> {
    relations: std::slice::Iter<'a, Vec<Column>>,
    tables: &'a [String],
}

impl Walk<'_> {
    fn relation(&mut self, relation: &mut TableFactor) -> Result<Vec<Joined>> {
        match relation {
            TableFactor::NestedJoin { table_with_joins, alias: None } => self.joins(table_with_joins),
            _ => Ok(self.relations.next().into_iter().flatten().map(joined).collect()),
        }
    }

    fn joins(&mut self, from: &mut TableWithJoins) -> Result<Vec<Joined>> {
        let mut columns = self.relation(&mut from.relation)?;
        for join in &mut from.joins {
            let mut right = self.relation(&mut join.relation)?;
            let Some((side, on)) = parts(&mut join.join_operator) else { continue };
            let is_by_name = match_keys(side, on, &mut columns, &mut right)?;
            let on_the_left = columns.len();
            columns.append(&mut right);
            if !is_by_name {
                let _ = on.visit(&mut Keys { columns: &columns, tables: self.tables, depth: 0 });
            }
            match side {
                Side::OnlyLeft => columns.truncate(on_the_left),
                Side::OnlyRight => columns = columns.split_off(on_the_left),
                _ => {}
            }
        }
        Ok(columns)
    }
}

/// Turns USING or NATURAL into ON, and leaves one column for each key. It says whether the join was such a one.
fn match_keys(side: Side, on: &mut JoinConstraint, left: &mut [Joined], right: &mut Vec<Joined>) -> Result<bool> {
    let keys: Vec<String> = match on {
        JoinConstraint::Using(names) => {
            names.iter().filter_map(|name| name.0.last()?.as_ident()).map(normalized).collect()
        }
        JoinConstraint::Natural => {
            let is_shared = |name: &String| left.iter().any(|column| column.name == *name);
            right.iter().map(|column| column.name.clone()).filter(is_shared).collect()
        }
        _ => return Ok(false),
    };
    let mut conditions = Vec::new();
    for key in keys {
        let position = |columns: &[Joined], side: &str| {
            let found: Vec<usize> = (0..columns.len()).filter(|index| columns[*index].name == key).collect();
            match found[..] {
                [only] => Ok(only),
                _ => plan_err!("USING ({key}) needs one such column on its {side}, and finds {}", found.len()),
            }
        };
        let (kept, in_right) = (&mut left[position(left, "left")?], position(right, "right")?);
        let other = if side == Side::OnlyRight { right[in_right].value.clone() } else { right.remove(in_right).value };
        conditions.push(binary(kept.value.clone(), BinaryOperator::Eq, other.clone()));
        kept.is_key = true;
        match side {
            Side::Right => kept.value = other,
            Side::Full => {
                let either = format!("coalesce({}, {other})", kept.value);
                kept.value = Parser::new(&DIALECT).try_with_sql(&either)?.parse_expr()?;
            }
            _ => {}
        }
    }
    let all = conditions.into_iter().reduce(|all, next| binary(all, BinaryOperator::And, next));
    *on = JoinConstraint::On(all.unwrap_or_else(|| Expr::value(sqlparser::ast::Value::Boolean(true))));
    Ok(true)
}

pub fn rewrite(select: &mut Select, order: Option<&mut OrderBy>, relations: &[Vec<Column>]) -> Result<()> {
    let tables = relation_names(select);
    let mut from = std::mem::take(&mut select.from);
    let (mut walk, mut columns) = (Walk { relations: relations.iter(), tables: &tables }, Vec::new());
    for joins in &mut from {
        columns.extend(walk.joins(joins)?);
    }

    let mut keys = Keys { columns: &columns, tables: &tables, depth: 0 };
    let mut items = Vec::new();
    for mut item in std::mem::take(&mut select.projection) {
        match &item {
            SelectItem::Wildcard(options) => items.extend(expanded(options, &mut keys)?),
            SelectItem::UnnamedExpr(Expr::Identifier(name)) if keys.key(name).is_some() => {
                items.extend(keys.key(name).map(Joined::item))
            }
            _ => {
                let _ = item.visit(&mut keys);
                items.push(item);
            }
        }
    }
    let _ = select.visit(&mut keys);
    // In ORDER BY, a name of the result comes first.
    let is_named = |name: &str| {
        items.iter().any(|item| matches!(item, SelectItem::ExprWithAlias { alias, .. } if normalized(alias) == name))
    };
    columns.retain(|column| !is_named(&column.name));
    let _ = order.map(|order| order.visit(&mut Keys { columns: &columns, tables: &tables, depth: 0 }));
    (select.projection, select.from) = (items, from);
    Ok(())
}

impl Joined {
    fn item(&self) -> SelectItem {
        match self.value.clone() {
            expr @ Expr::Function(_) => SelectItem::ExprWithAlias { expr, alias: quoted(&self.name) },
            expr => SelectItem::UnnamedExpr(expr),
        }
    }
}

/// `*`, with its EXCLUDE, EXCEPT and REPLACE.
fn expanded(options: &WildcardAdditionalOptions, keys: &mut Keys) -> Result<Vec<SelectItem>> {
    let excluded = match &options.opt_exclude {
        Some(ExcludeSelectItem::Single(name)) => std::slice::from_ref(name),
        Some(ExcludeSelectItem::Multiple(names)) => names,
        None => &[],
    };
    let excepted = options
        .opt_except
        .iter()
        .flat_map(|except| [&except.first_element].into_iter().chain(&except.additional_elements));
    let left_out: Vec<String> =
        excluded.iter().filter_map(|name| name.0.last()?.as_ident()).chain(excepted).map(normalized).collect();
    let columns = keys.columns;
    if let Some(name) = left_out.iter().find(|name| !columns.iter().any(|column| column.name == **name)) {
        return plan_err!("there is no column {name} to leave out");
    } else if options.opt_rename.is_some() || options.opt_ilike.is_some() {
        return plan_err!("* takes no RENAME or ILIKE; name the columns instead");
    }
    let replacements = || options.opt_replace.iter().flat_map(|replace| &replace.items);
    let item = |column: &Joined| match replacements().find(|item| normalized(&item.column_name) == column.name) {
        Some(replacement) => {
            let mut expr = replacement.expr.clone();
            let _ = expr.visit(keys);
            SelectItem::ExprWithAlias { expr, alias: quoted(&column.name) }
        }
        None => column.item(),
    };
    Ok(columns.iter().filter(|column| !left_out.contains(&column.name)).map(item).collect())
}

/// Replaces the bare name of each key with its value, except in subqueries.
struct Keys<'a> {
    columns: &'a [Joined],
    tables: &'a [String],
    depth: usize,
}

impl Keys<'_> {
    fn key(&self, name: &Ident) -> Option<&Joined> {
        self.columns.iter().find(|column| self.depth == 0 && column.is_key && column.name == normalized(name))
    }
}

impl VisitorMut for Keys<'_> {
    type Break = Infallible;

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<Infallible> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Infallible> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
        let (name, fields) = match &*expr {
            Expr::Identifier(name) => (name, &[][..]),
            Expr::CompoundIdentifier(parts) if !self.tables.contains(&normalized(&parts[0])) => {
                (&parts[0], &parts[1..])
            }
            _ => return ControlFlow::Continue(()),
        };
        if let Some(value) = self.key(name).map(|key| key.value.clone()) {
            let access_chain: Vec<_> = fields.iter().map(|field| build::field(&normalized(field))).collect();
            *expr = if fields.is_empty() {
                value
            } else {
                Expr::CompoundFieldAccess { root: Box::new(value), access_chain }
            };
        }
        ControlFlow::Continue(())
    }
}
