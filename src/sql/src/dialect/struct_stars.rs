//! `data.*`: a column for each field of a struct. The fields are learnt by planning `SELECT data` over the same FROM.

use std::ops::ControlFlow;

use arrow::datatypes::{DataType, Fields};
use datafusion::common::{Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use sqlparser::ast::{
    self, Cte, Expr, Ident, Query, Select, SelectItem, SelectItemQualifiedWildcardKind as Qualifier, SetExpr,
    VisitorMut, WildcardAdditionalOptions, With,
};

use super::build::{self, normalized, relation_names};
use super::visit;

pub async fn expand(statement: &mut Statement, state: &SessionState) -> Result<()> {
    // Innermost first, so that whatever a star's FROM refers to is already expanded.
    while let ControlFlow::Break(probe) = visit(statement, &mut FindStar::default()) {
        let (probe, column) = probe?;
        let plan = state.statement_to_plan(Statement::Statement(Box::new(ast::Statement::Query(probe)))).await?;
        let DataType::Struct(fields) = plan.schema().field(0).data_type() else {
            return plan_err!("{column}.* needs a table or a struct, and {column} is neither");
        };
        if let ControlFlow::Break(result) = visit(statement, &mut ReplaceStar { fields }) {
            result?;
        }
    }
    Ok(())
}

/// The position and column of the first star that is not a table's.
fn struct_star(select: &Select) -> Option<(usize, Expr)> {
    select.projection.iter().enumerate().find_map(|(position, item)| {
        let SelectItem::QualifiedWildcard(Qualifier::ObjectName(name), _) = item else { return None };
        let parts: Vec<Ident> = name.0.iter().filter_map(|part| part.as_ident().cloned()).collect();
        let column = match &parts[..] {
            [.., last] if relation_names(select).contains(&normalized(last)) => return None,
            [only] => Expr::Identifier(only.clone()),
            _ => Expr::CompoundIdentifier(parts),
        };
        Some((position, column))
    })
}

#[derive(Default)]
struct FindStar {
    /// For each enclosing query, its WITH, and how many of its subqueries have been visited. Its CTEs come first.
    scopes: Vec<(Option<With>, usize)>,
}

impl FindStar {
    fn probe(&self, select: &Select, column: Expr) -> Result<(Box<Query>, Expr)> {
        let mut probe = build::query("SELECT 1")?;
        if let SetExpr::Select(probe) = &mut *probe.body {
            probe.projection = vec![SelectItem::UnnamedExpr(column.clone())];
            probe.from.clone_from(&select.from);
        }
        for (with, visited) in &self.scopes {
            let Some(with) = with.as_ref().filter(|_| *visited > 0) else { continue };
            let visible: Vec<Cte> = with.cte_tables.iter().take(*visited).cloned().collect();
            let all = probe.with.get_or_insert_with(|| With { cte_tables: Vec::new(), ..with.clone() });
            all.recursive |= with.recursive;
            all.cte_tables.extend(visible);
        }
        Ok((probe, column))
    }
}

impl VisitorMut for FindStar {
    type Break = Result<(Box<Query>, Expr)>;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Self::Break> {
        self.scopes.push((query.with.clone(), 0));
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Self::Break> {
        self.scopes.pop();
        self.scopes.last_mut().into_iter().for_each(|(_, visited)| *visited += 1);
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        struct_star(select)
            .map_or(ControlFlow::Continue(()), |(_, column)| ControlFlow::Break(self.probe(select, column)))
    }
}

struct ReplaceStar<'a> {
    fields: &'a Fields,
}

impl VisitorMut for ReplaceStar<'_> {
    type Break = Result<()>;

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        let Some((position, column)) = struct_star(select) else { return ControlFlow::Continue(()) };
        if matches!(&select.projection[position], SelectItem::QualifiedWildcard(_, options) if *options != WildcardAdditionalOptions::default())
        {
            return ControlFlow::Break(plan_err!("{column}.* takes no EXCLUDE or REPLACE; name the fields instead"));
        }
        let is_taken = |name: &str| {
            select.projection.iter().any(|item| match item {
                SelectItem::ExprWithAlias { alias, .. } | SelectItem::UnnamedExpr(Expr::Identifier(alias)) => {
                    normalized(alias) == name
                }
                other => matches!(other, SelectItem::Wildcard(_)),
            })
        };
        let item = |name: &String| SelectItem::ExprWithAlias {
            expr: Expr::CompoundFieldAccess { root: Box::new(column.clone()), access_chain: vec![build::field(name)] },
            alias: Ident::with_quote('"', if is_taken(name) { format!("{column}.{name}") } else { name.clone() }),
        };
        let items: Vec<SelectItem> = self.fields.iter().map(|field| item(field.name())).collect();
        select.projection.splice(position..=position, items);
        ControlFlow::Break(Ok(()))
    }
}
