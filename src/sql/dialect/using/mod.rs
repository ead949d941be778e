//! `JOIN ... USING` as the standard has it: the key is one column, from whichever side has the row.
//!
//! DataFusion takes the key from one side even where that side is NULL, and finds it ambiguous after a second join. Such
//! joins are spelled out here with ON.

mod spelling;

use std::ops::ControlFlow;

use datafusion::common::Result;
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use sqlparser::ast::{
    Ident, JoinConstraint, JoinOperator, ObjectName, OrderBy, Query, Select, SelectItem,
    SelectItemQualifiedWildcardKind, SetExpr, TableAlias, TableFactor, TableWithJoins, VisitorMut,
};

use super::probe::{self, Scopes};
use super::{build, struct_stars, visit};

pub async fn spell_out(statement: &mut Statement, state: &SessionState) -> Result<()> {
    let _ = visit(statement, &mut NamedJoins);
    // Innermost first. Those that are passed over stay for DataFusion, which says what is wrong with them.
    let mut passed = 0;
    'joins: loop {
        let probes = |scopes: &Scopes, select: &mut Select, _: Option<&mut OrderBy>| probes(scopes, select);
        let Some(probes) = with_next(statement, passed, probes) else { return Ok(()) };
        let mut relations = Vec::new();
        for mut probe in probes? {
            struct_stars::expand(&mut probe, state).await?;
            let Ok(schema) = probe::columns(probe, state).await else {
                passed += 1;
                continue 'joins;
            };
            relations.push(schema.columns());
        }
        with_next(statement, passed, |_, select, order| spelling::rewrite(select, order, &relations)).transpose()?;
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Inner,
    Left,
    Right,
    Full,
    /// A semi or anti join.
    OnlyLeft,
    OnlyRight,
}

fn parts(operator: &mut JoinOperator) -> Option<(Side, &mut JoinConstraint)> {
    match operator {
        JoinOperator::Join(on) | JoinOperator::Inner(on) | JoinOperator::CrossJoin(on) => Some((Side::Inner, on)),
        JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => Some((Side::Left, on)),
        JoinOperator::Right(on) | JoinOperator::RightOuter(on) => Some((Side::Right, on)),
        JoinOperator::FullOuter(on) => Some((Side::Full, on)),
        JoinOperator::LeftSemi(on) | JoinOperator::LeftAnti(on) => Some((Side::OnlyLeft, on)),
        JoinOperator::RightSemi(on) | JoinOperator::RightAnti(on) => Some((Side::OnlyRight, on)),
        _ => None,
    }
}

/// The side of each join that matches by name. `None` if there is a join that DataFusion does not have.
fn sides_by_name(from: &mut TableWithJoins) -> Option<Vec<Side>> {
    let within = |relation: &mut TableFactor| match relation {
        TableFactor::NestedJoin { table_with_joins, alias: None } => sides_by_name(table_with_joins),
        _ => Some(Vec::new()),
    };
    let mut sides = within(&mut from.relation)?;
    for join in &mut from.joins {
        sides.extend(within(&mut join.relation)?);
        if let (side, JoinConstraint::Using(_) | JoinConstraint::Natural) = parts(&mut join.join_operator)? {
            sides.push(side);
        }
    }
    Some(sides)
}

fn is_misread(select: &mut Select) -> bool {
    let Some(sides) = select.from.iter_mut().map(sides_by_name).collect::<Option<Vec<_>>>() else { return false };
    match sides.concat()[..] {
        [] | [Side::Inner | Side::OnlyLeft | Side::OnlyRight] => false,
        [Side::Left] => select.projection.iter().any(|item| matches!(item, SelectItem::Wildcard(_))),
        _ => true,
    }
}

/// Makes `(a FULL JOIN b USING (k)) t` a subquery, whose SELECT is then mended like any other.
struct NamedJoins;

impl VisitorMut for NamedJoins {
    type Break = ();

    fn post_visit_table_factor(&mut self, relation: &mut TableFactor) -> ControlFlow<()> {
        if let TableFactor::NestedJoin { table_with_joins, alias: alias @ Some(_) } = relation
            && let Ok(mut subquery) = build::query("SELECT *")
            && let SetExpr::Select(select) = &mut *subquery.body
        {
            select.from = vec![(**table_with_joins).clone()];
            if is_misread(select) {
                *relation = TableFactor::Derived { lateral: false, subquery, alias: alias.take(), sample: None };
            }
        }
        ControlFlow::Continue(())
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

/// What is joined, from the left, through parentheses.
fn relations(from: &mut TableWithJoins) -> Vec<&mut TableFactor> {
    let mut all = Vec::new();
    for relation in [&mut from.relation].into_iter().chain(from.joins.iter_mut().map(|join| &mut join.relation)) {
        match relation {
            TableFactor::NestedJoin { table_with_joins, alias: None } => all.extend(relations(table_with_joins)),
            _ => all.push(relation),
        }
    }
    all
}

/// `SELECT *` from each relation. A subquery gets a name, by which its columns can be told from the others'.
fn probes(scopes: &Scopes, select: &mut Select) -> Result<Vec<Statement>> {
    let mut so_far = Vec::new();
    let probe = |relation: &mut TableFactor| {
        if let TableFactor::Derived { alias: alias @ None, .. } = relation {
            let name = Ident::with_quote('"', format!("subquery {}", so_far.len() + 1));
            *alias = Some(TableAlias { explicit: true, name, columns: Vec::new(), at: None });
        }
        let alone = TableWithJoins { relation: relation.clone(), joins: Vec::new() };
        so_far.push(alone.clone());
        match relation {
            TableFactor::Derived { lateral: true, alias: Some(alias), .. } => {
                let name = SelectItemQualifiedWildcardKind::ObjectName(ObjectName::from(vec![alias.name.clone()]));
                scopes.probe(SelectItem::QualifiedWildcard(name, Default::default()), so_far.clone())
            }
            _ => scopes.probe(SelectItem::Wildcard(Default::default()), vec![alone]),
        }
    };
    select.from.iter_mut().flat_map(relations).map(probe).collect()
}
