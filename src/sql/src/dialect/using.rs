//! `JOIN ... USING` as the standard has it: the key is one column, from whichever side has the row.
//!
//! DataFusion takes the key from one side even where that side is NULL, and finds it ambiguous after a second join. Such
//! joins are spelled out here with ON.

use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::common::{Column, Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use sqlparser::ast::{
    BinaryOperator, ExcludeSelectItem, Expr, Ident, Join, JoinConstraint, JoinOperator, OrderBy, Query, Select,
    SelectItem, SetExpr, TableAlias, TableFactor, TableWithJoins, VisitMut, VisitorMut, WildcardAdditionalOptions,
};
use sqlparser::parser::Parser;

use super::build::{self, normalized, relation_names};
use super::probe::{self, Scopes};
use super::{DIALECT, struct_stars, visit};

pub async fn spell_out(statement: &mut Statement, state: &SessionState) -> Result<()> {
    // Innermost first. Those that are passed over stay for DataFusion, which says what is wrong with them.
    let mut passed = 0;
    'joins: loop {
        let probes = |scopes: &Scopes, select: &mut Select, _: Option<&mut OrderBy>| probes(scopes, select);
        let Some(probes) = with_next(statement, passed, probes) else { return Ok(()) };
        let mut relations = Vec::new();
        for mut probe in probes? {
            struct_stars::expand(&mut probe, state).await?;
            // A lateral relation cannot be planned alone.
            let Ok(schema) = probe::columns(probe, state).await else {
                passed += 1;
                continue 'joins;
            };
            relations.push(schema.columns());
        }
        with_next(statement, passed, |_, select, order| rewrite(select, order, &relations)).transpose()?;
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Inner,
    Left,
    Right,
    Full,
}

fn parts(join: &mut Join) -> Option<(Side, &mut JoinConstraint)> {
    match &mut join.join_operator {
        JoinOperator::Join(on) | JoinOperator::Inner(on) | JoinOperator::CrossJoin(on) => Some((Side::Inner, on)),
        JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => Some((Side::Left, on)),
        JoinOperator::Right(on) | JoinOperator::RightOuter(on) => Some((Side::Right, on)),
        JoinOperator::FullOuter(on) => Some((Side::Full, on)),
        _ => None,
    }
}

fn is_misread(select: &mut Select) -> bool {
    let [from] = &mut select.from[..] else { return false };
    let Some(joins) = from.joins.iter_mut().map(parts).collect::<Option<Vec<_>>>() else { return false };
    let by_name = joins.iter().filter(|(_, on)| matches!(on, JoinConstraint::Using(_) | JoinConstraint::Natural));
    match by_name.map(|(side, _)| *side).collect::<Vec<_>>()[..] {
        [] | [Side::Inner] => false,
        [Side::Left] => select.projection.iter().any(|item| matches!(item, SelectItem::Wildcard(_))),
        _ => true,
    }
}

/// Acts on the first misread SELECT after those that were passed over, with the ORDER BY that is its alone.
fn with_next<T>(
    statement: &mut Statement,
    passed: usize,
    act: impl FnMut(&Scopes, &mut Select, Option<&mut OrderBy>) -> T,
) -> Option<T> {
    struct Next<F>(Scopes, usize, F);

    impl<T, F: FnMut(&Scopes, &mut Select, Option<&mut OrderBy>) -> T> Next<F> {
        fn search(&mut self, body: &mut SetExpr, order: Option<&mut OrderBy>) -> ControlFlow<T> {
            match body {
                SetExpr::SetOperation { left, right, .. } => {
                    self.search(left, None)?;
                    self.search(right, None)?;
                }
                SetExpr::Select(select) => match (is_misread(select), self.1) {
                    (true, 0) => return ControlFlow::Break(self.2(&self.0, select, order)),
                    (true, _) => self.1 -= 1,
                    _ => {}
                },
                _ => {}
            }
            ControlFlow::Continue(())
        }
    }

    impl<T, F: FnMut(&Scopes, &mut Select, Option<&mut OrderBy>) -> T> VisitorMut for Next<F> {
        type Break = T;

        fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<T> {
            self.0.enter(query);
            ControlFlow::Continue(())
        }

        fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<T> {
            self.search(&mut query.body, query.order_by.as_mut())?;
            self.0.leave();
            ControlFlow::Continue(())
        }
    }

    visit(statement, &mut Next(Scopes::default(), passed, act)).break_value()
}

/// `SELECT *` from each relation. A subquery gets a name, by which its columns can be told from the others'.
fn probes(scopes: &Scopes, select: &mut Select) -> Result<Vec<Statement>> {
    let from = &mut select.from[0];
    let relations = [&mut from.relation].into_iter().chain(from.joins.iter_mut().map(|join| &mut join.relation));
    let probe = |(index, relation): (usize, &mut TableFactor)| {
        if let TableFactor::Derived { alias: alias @ None, .. } = relation {
            let name = Ident::with_quote('"', format!("subquery {}", index + 1));
            *alias = Some(TableAlias { explicit: true, name, columns: Vec::new(), at: None });
        }
        let from = vec![TableWithJoins { relation: relation.clone(), joins: Vec::new() }];
        scopes.probe(SelectItem::Wildcard(WildcardAdditionalOptions::default()), from)
    };
    relations.enumerate().map(probe).collect()
}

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

fn rewrite(select: &mut Select, order: Option<&mut OrderBy>, relations: &[Vec<Column>]) -> Result<()> {
    let tables = relation_names(select);
    let mut columns: Vec<Joined> = relations[0].iter().map(joined).collect();
    let mut from = std::mem::take(&mut select.from);
    for ((side, on), right) in from[0].joins.iter_mut().filter_map(parts).zip(&relations[1..]) {
        let mut right: Vec<Joined> = right.iter().map(joined).collect();
        let keys: Vec<String> = match on {
            JoinConstraint::Using(names) => {
                names.iter().filter_map(|name| name.0.last()?.as_ident()).map(normalized).collect()
            }
            JoinConstraint::Natural => {
                let is_shared = |name: &String| columns.iter().any(|column| column.name == *name);
                right.iter().map(|column| column.name.clone()).filter(is_shared).collect()
            }
            _ => {
                columns.append(&mut right);
                let _ = on.visit(&mut Keys { columns: &columns, tables: &tables, depth: 0 });
                continue;
            }
        };
        let mut conditions = Vec::new();
        for key in keys {
            let position = |columns: &[Joined], side: &str| match (0..columns.len())
                .filter(|index| columns[*index].name == key)
                .collect::<Vec<_>>()[..]
            {
                [only] => Ok(only),
                ref found => plan_err!("USING ({key}) needs one such column on its {side}, and finds {}", found.len()),
            };
            let (left, right) = (position(&columns, "left")?, right.remove(position(&right, "right")?).value);
            let left = &mut columns[left];
            conditions.push(binary(left.value.clone(), BinaryOperator::Eq, right.clone()));
            left.is_key = true;
            match side {
                Side::Inner | Side::Left => {}
                Side::Right => left.value = right,
                Side::Full => {
                    let either = format!("coalesce({}, {right})", left.value);
                    left.value = Parser::new(&DIALECT).try_with_sql(&either)?.parse_expr()?;
                }
            }
        }
        let all = conditions.into_iter().reduce(|all, next| binary(all, BinaryOperator::And, next));
        *on = JoinConstraint::On(all.unwrap_or_else(|| Expr::value(sqlparser::ast::Value::Boolean(true))));
        columns.append(&mut right);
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
