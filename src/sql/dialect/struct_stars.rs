//! `data.*`: a column for each field of a struct. The fields are learnt by planning `SELECT data` over the same FROM.

use std::ops::ControlFlow;

use arrow::datatypes::{DataType, Fields};
use datafusion::common::{Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use sqlparser::ast::{
    Expr, Ident, Query, Select, SelectItem, SelectItemQualifiedWildcardKind as Qualifier, VisitorMut,
    WildcardAdditionalOptions,
};

use super::build::{self, normalized, relation_names};
use super::probe::{self, Scopes};
use super::visit;

pub async fn expand(statement: &mut Statement, state: &SessionState) -> Result<()> {
    // Innermost first, so that whatever a star's FROM refers to is already expanded.
    while let ControlFlow::Break(found) = visit(statement, &mut FindStar::default()) {
        let (probe, column) = *found;
        let columns = probe::columns(probe?, state).await?;
        let DataType::Struct(fields) = columns.field(0).data_type() else {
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
struct FindStar(Scopes);

impl VisitorMut for FindStar {
    /// Boxed, since each frame of the visit has room for hundreds of these.
    type Break = Box<(Result<Statement>, Expr)>;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Self::Break> {
        self.0.enter(query);
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Self::Break> {
        self.0.leave();
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        let Some((_, column)) = struct_star(select) else { return ControlFlow::Continue(()) };
        let probe = self.0.probe(SelectItem::UnnamedExpr(column.clone()), select.from.clone());
        ControlFlow::Break(Box::new((probe, column)))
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
