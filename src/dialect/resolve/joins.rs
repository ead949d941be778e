//! FROM, planned from the left, with `JOIN ... USING` as the standard has it: one key, from whichever side has the row.
//!
//! DataFusion 55 takes the key from one side even where that side is NULL (apache/datafusion#22881), and in `*` it
//! keeps the key of the table that comes first in the alphabet. So it is given only joins with ON.

use datafusion::common::{Result, TableReference, plan_err};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use sqlparser::ast::{
    BinaryOperator, Expr, Join, JoinConstraint, JoinOperator, SetExpr, TableAlias, TableFactor, TableWithJoins, Value,
};

use super::keys::{Joined, replace_keys};
use super::{Resolver, unnest};
use crate::syntax::{self, normalized, template};

/// The rows of a part of FROM.
pub struct Rows {
    /// It has the keys of both sides, each under its table's name.
    pub plan: LogicalPlan,
    /// What `*` and bare names stand for.
    pub columns: Vec<Joined>,
}

impl Rows {
    pub fn of(plan: LogicalPlan) -> Self {
        Self { columns: plan.schema().columns().iter().map(Joined::of).collect(), plan }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Inner,
    Left,
    Right,
    Full,
    /// A semi or anti join.
    OnlyLeft,
    OnlyRight,
}

/// `None` for a join that DataFusion does not have.
fn parts(operator: &mut JoinOperator) -> Option<(Side, &mut JoinConstraint)> {
    use JoinOperator::*;
    match operator {
        Join(on) | Inner(on) | CrossJoin(on) => Some((Side::Inner, on)),
        Left(on) | LeftOuter(on) => Some((Side::Left, on)),
        Right(on) | RightOuter(on) => Some((Side::Right, on)),
        FullOuter(on) => Some((Side::Full, on)),
        LeftSemi(on) | LeftAnti(on) => Some((Side::OnlyLeft, on)),
        RightSemi(on) | RightAnti(on) => Some((Side::OnlyRight, on)),
        _ => None,
    }
}

/// The parser gives SEMI JOIN and ANTI JOIN kinds of their own, which DataFusion knows only with LEFT.
fn with_side(operator: JoinOperator) -> JoinOperator {
    match operator {
        JoinOperator::Semi(on) => JoinOperator::LeftSemi(on),
        JoinOperator::Anti(on) => JoinOperator::LeftAnti(on),
        other => other,
    }
}

fn is_by_name(operator: &JoinOperator) -> bool {
    matches!(parts(&mut operator.clone()), Some((_, JoinConstraint::Using(_) | JoinConstraint::Natural)))
}

pub fn needs_resolving(join: &Join) -> bool {
    matches!(join.join_operator, JoinOperator::Semi(_) | JoinOperator::Anti(_))
        || is_by_name(&join.join_operator)
        || relation_needs_resolving(&join.relation)
}

pub fn from_needs_resolving(from: &TableWithJoins) -> bool {
    relation_needs_resolving(&from.relation) || from.joins.iter().any(needs_resolving)
}

fn relation_needs_resolving(relation: &TableFactor) -> bool {
    match relation {
        TableFactor::NestedJoin { table_with_joins, .. } => from_needs_resolving(table_with_joins),
        other => unnest::Call::of(other).is_some(),
    }
}

/// Whether it may refer to the tables before it.
fn is_lateral(relation: &TableFactor) -> bool {
    matches!(relation, TableFactor::Derived { lateral: true, .. } | TableFactor::Function { lateral: true, .. })
        || unnest::Call::of(relation).is_some_and(|call| call.has_names())
}

fn cross_join(relation: TableFactor) -> Join {
    Join { relation, global: false, join_operator: JoinOperator::CrossJoin(JoinConstraint::None) }
}

impl Resolver<'_> {
    /// `None` without FROM.
    pub(super) fn from(&mut self, items: Vec<TableWithJoins>) -> Result<Option<Rows>> {
        let mut all: Option<Rows> = None;
        for mut item in items {
            let looks_back = is_lateral(&item.relation) || item.joins.iter().any(|join| is_lateral(&join.relation));
            // A comma binds more loosely than JOIN, which shows only if a later join keeps its right side's rows.
            let keeps_right = |join: &mut Join| {
                matches!(parts(&mut join.join_operator), Some((Side::Right | Side::Full | Side::OnlyRight, _)))
            };
            let has_right_join = item.joins.iter_mut().any(keeps_right);
            all = Some(match all {
                None => self.joined(item)?,
                Some(earlier) if looks_back && !has_right_join => {
                    let mut joins = [cross_join(item.relation)].into_iter().chain(item.joins);
                    joins.try_fold(earlier, |left, join| self.join(left, join))?
                }
                Some(_) if is_lateral(&item.relation) => {
                    return plan_err!(
                        "a RIGHT or FULL JOIN cannot follow a comma and a table that refers back; write CROSS JOIN for \
                         the comma"
                    );
                }
                Some(earlier) => {
                    let right = self.joined(item)?;
                    self.join_rows(earlier, right, None, JoinOperator::CrossJoin(JoinConstraint::None))?
                }
            });
        }
        Ok(all)
    }

    fn joined(&mut self, item: TableWithJoins) -> Result<Rows> {
        let first = self.relation(item.relation)?;
        item.joins.into_iter().try_fold(first, |left, join| self.join(left, join))
    }

    /// A table that refers to none beside it.
    fn relation(&mut self, relation: TableFactor) -> Result<Rows> {
        if let Some(call) = unnest::Call::of(&relation) {
            let one_row = Rows::of(LogicalPlanBuilder::empty(true).build()?);
            return self.unnest(one_row, call, Side::Inner, &mut JoinConstraint::None);
        }
        match relation {
            TableFactor::NestedJoin { table_with_joins, alias: None } => self.joined(*table_with_joins),
            TableFactor::NestedJoin { table_with_joins, alias } => {
                let Rows { plan, columns } = self.joined(*table_with_joins)?;
                let mut subquery =
                    syntax::select_all(TableWithJoins { relation: self.table_for(plan), joins: vec![] })?;
                if let SetExpr::Select(select) = &mut *subquery.body {
                    select.projection = columns.iter().map(Joined::item).collect();
                }
                let named = TableFactor::Derived { lateral: false, subquery, alias, sample: None };
                self.context.plan(named).map(Rows::of)
            }
            other => self.context.plan(other).map(Rows::of),
        }
    }

    fn join(&mut self, mut left: Rows, join: Join) -> Result<Rows> {
        let Join { mut relation, join_operator, .. } = join;
        let mut operator = with_side(join_operator);
        if !is_lateral(&relation) {
            let mut right = self.relation(relation)?;
            if is_by_name(&operator) {
                left = self.with_named_columns(left)?;
                right = self.with_named_columns(right)?;
            }
            return self.join_rows(left, right, None, operator);
        }
        if let Some(call) = unnest::Call::of(&relation) {
            let Some((side, on)) = parts(&mut operator) else {
                return plan_err!("unnest cannot be joined in this way");
            };
            return self.unnest(left, call, side, on);
        }
        if let TableFactor::Derived { alias: alias @ None, .. } = &mut relation {
            let name = syntax::quoted(&self.unique_name("subquery", &left.plan));
            *alias = Some(TableAlias { explicit: true, name, columns: Vec::new(), at: None });
        }
        // A lateral subquery can be planned only beside the left side, which shows its columns.
        let both = self.plan_join(&left.plan, cross_join(relation.clone()))?;
        let columns = both.schema().columns().split_off(left.plan.schema().fields().len());
        let right = Rows { columns: columns.iter().map(Joined::of).collect(), plan: both };
        self.join_rows(left, right, Some(relation), operator)
    }

    /// A subquery without an alias gets one, by which its keys can be told from the other side's.
    fn with_named_columns(&self, rows: Rows) -> Result<Rows> {
        let is_one_table = rows.columns.len() == rows.plan.schema().fields().len()
            && !matches!(rows.plan, LogicalPlan::Join(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::TableScan(_));
        if !is_one_table || rows.columns.iter().any(|column| column.is_unnested) {
            return Ok(rows);
        }
        let name = TableReference::bare(self.unique_name("subquery", &rows.plan));
        LogicalPlanBuilder::from(rows.plan).alias(name)?.build().map(Rows::of)
    }

    /// `lateral` takes the place of the right side's plan.
    fn join_rows(
        &mut self,
        left: Rows,
        right: Rows,
        lateral: Option<TableFactor>,
        mut operator: JoinOperator,
    ) -> Result<Rows> {
        let Some((side, on)) = parts(&mut operator) else { return plan_err!("this kind of join is not supported") };
        let columns = joined_columns(side, on, left.columns, right.columns)?;
        let relation = lateral.unwrap_or_else(|| self.table_for(right.plan));
        Ok(Rows {
            plan: self.plan_join(&left.plan, Join { relation, global: false, join_operator: operator })?,
            columns,
        })
    }

    fn plan_join(&mut self, left: &LogicalPlan, join: Join) -> Result<LogicalPlan> {
        let table_with_joins = Box::new(TableWithJoins { relation: self.table_for(left.clone()), joins: vec![join] });
        self.context.plan(TableFactor::NestedJoin { table_with_joins, alias: None })
    }
}

/// The columns of a join, with one for each key. It turns USING or NATURAL into ON.
pub fn joined_columns(
    side: Side,
    on: &mut JoinConstraint,
    mut left: Vec<Joined>,
    mut right: Vec<Joined>,
) -> Result<Vec<Joined>> {
    match on {
        JoinConstraint::Using(names) => {
            let mut keys = Vec::new();
            for name in names.iter() {
                let [part] = &name.0[..] else { return plan_err!("USING takes bare names, not {name}") };
                keys.extend(part.as_ident().map(normalized));
            }
            *on = match_keys(side, &keys, &mut left, &mut right)?;
        }
        JoinConstraint::Natural => {
            let is_shared = |name: &String| left.iter().any(|column| column.name == *name);
            let keys: Vec<String> = right.iter().map(|column| column.name.clone()).filter(is_shared).collect();
            *on = match_keys(side, &keys, &mut left, &mut right)?;
        }
        JoinConstraint::On(condition) => replace_keys(condition, &[&left[..], &right[..]].concat()),
        JoinConstraint::None => {}
    }
    Ok(match side {
        Side::OnlyLeft => left,
        Side::OnlyRight => right,
        _ => [left, right].concat(),
    })
}

fn match_keys(side: Side, keys: &[String], left: &mut [Joined], right: &mut Vec<Joined>) -> Result<JoinConstraint> {
    let binary = |left, op, right| Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) };
    let mut conditions = Vec::new();
    for key in keys {
        let position = |columns: &[Joined], side: &str| {
            let found: Vec<usize> = (0..columns.len()).filter(|index| columns[*index].name == *key).collect();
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
            Side::Full => kept.value = template("coalesce($1, $2)", &[&kept.value, &other])?,
            _ => {}
        }
    }
    let all = conditions.into_iter().reduce(|all, next| binary(all, BinaryOperator::And, next));
    Ok(JoinConstraint::On(all.unwrap_or_else(|| Expr::value(Value::Boolean(true)))))
}
