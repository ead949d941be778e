//! One SELECT, given the rows of its FROM: its stars and its keys.

use std::collections::HashSet;

use arrow::datatypes::DataType;
use datafusion::common::{Result, TableReference, internal_err, plan_err};
use datafusion::logical_expr::{ExprSchemable, LogicalPlan, LogicalPlanBuilder};
use sqlparser::ast::{
    ExcludeSelectItem, Expr, ObjectName, OrderBy, OrderByKind, Query, Select, SelectItem,
    SelectItemQualifiedWildcardKind as Qualifier, SetExpr, TableFactor, TableWithJoins, WildcardAdditionalOptions,
};

use super::joins::{Rows, from_needs_resolving};
use super::keys::{Joined, key_named, replace_keys};
use super::{Resolver, aliases, unnest};
use crate::syntax::{self, add_names, is_generated, normalized, relation_names};

pub fn needs_resolving(select: &Select, order: Option<&OrderBy>) -> bool {
    let tables = relation_names(select);
    let is_struct_star = |item: &SelectItem| match item {
        SelectItem::QualifiedWildcard(Qualifier::ObjectName(name), _) => {
            !name.0.last().and_then(|last| last.as_ident()).is_some_and(|last| tables.contains(&normalized(last)))
        }
        SelectItem::QualifiedWildcard(Qualifier::Expr(_), _) => true,
        _ => false,
    };
    select.from.iter().any(from_needs_resolving)
        || select.projection.iter().any(is_struct_star)
        || aliases::may_hide_a_column(select, order)
}

impl Resolver<'_> {
    pub(super) fn select(&mut self, mut query: Box<Query>) -> Result<LogicalPlan> {
        let Query { body, order_by, .. } = &mut *query;
        let SetExpr::Select(select) = &mut **body else { return internal_err!("a SELECT was expected") };
        name_items_as_used(select);
        let rows = match self.from(std::mem::take(&mut select.from))? {
            Some(rows) => rows,
            None => Rows::of(LogicalPlanBuilder::empty(true).build()?),
        };
        let items = std::mem::take(&mut select.projection);
        replace_keys(&mut **select, &rows.columns);
        for item in &items {
            let expanded = self.expanded(item.clone(), &items, &rows)?;
            select.projection.extend(expanded);
        }
        crate::column_names::number_repeated_items(select);
        let is_aggregate = |name: &str| self.context.context_provider().get_aggregate_meta(name).is_some();
        aliases::set_aside(select, order_by.as_mut(), rows.plan.schema(), &is_aggregate);
        if let Some(order) = order_by {
            resolve_order(order, &select.projection, &rows.columns);
        }
        select.from = vec![TableWithJoins { relation: self.table_for(rows.plan), joins: Vec::new() }];
        aliases::restore(self.context.plan(syntax::derived(query))?)
    }

    fn expanded(&mut self, mut item: SelectItem, all: &[SelectItem], rows: &Rows) -> Result<Vec<SelectItem>> {
        let is_table = |name: &ObjectName| {
            let table = name.0.last().and_then(|last| last.as_ident()).map(normalized);
            let own = rows.plan.schema().iter().filter(|(own, _)| own.map(TableReference::table) == table.as_deref());
            // `unnest(frames) AS frame` is a table of one struct, and its star means the fields of that.
            let own: Vec<_> = own.map(|(_, field)| field).collect();
            let is_struct = |field: &&arrow::datatypes::FieldRef| {
                Some(field.name()) == table.as_ref() && matches!(field.data_type(), DataType::Struct(_))
            };
            let is_unnested =
                rows.columns.iter().any(|column| column.is_unnested && Some(&column.name) == table.as_ref());
            !(own.is_empty() || is_unnested && own.iter().any(is_struct))
        };
        match item {
            SelectItem::Wildcard(options) => expand_star(&options, &rows.columns),
            SelectItem::QualifiedWildcard(Qualifier::ObjectName(name), options) if !is_table(&name) => {
                let whole = match &name.0.iter().filter_map(|part| part.as_ident().cloned()).collect::<Vec<_>>()[..] {
                    [only] => Expr::Identifier(only.clone()),
                    parts => Expr::CompoundIdentifier(parts.to_vec()),
                };
                self.expand_struct(whole, &options, all, rows)
            }
            SelectItem::QualifiedWildcard(Qualifier::Expr(whole), options) => {
                self.expand_struct(whole, &options, all, rows)
            }
            SelectItem::UnnamedExpr(Expr::Identifier(ref name)) => {
                Ok(vec![key_named(name, &rows.columns).map_or(item, Joined::item)])
            }
            _ => {
                replace_keys(&mut item, &rows.columns);
                Ok(vec![item])
            }
        }
    }

    /// `data.*`: a column for each field of a struct.
    fn expand_struct(
        &mut self,
        mut whole: Expr,
        options: &WildcardAdditionalOptions,
        all: &[SelectItem],
        rows: &Rows,
    ) -> Result<Vec<SelectItem>> {
        let written = whole.to_string();
        if *options != WildcardAdditionalOptions::default() {
            return plan_err!("{written}.* takes no EXCLUDE or REPLACE; name the fields instead");
        }
        replace_keys(&mut whole, &rows.columns);
        let schema = rows.plan.schema();
        let DataType::Struct(fields) = self.context.sql_to_expr(whole.clone(), schema)?.get_type(schema)? else {
            return plan_err!("{written}.* needs a table or a struct, and {written} is neither");
        };
        let is_taken = |name: &str| {
            all.iter().any(|item| match item {
                SelectItem::ExprWithAlias { alias, .. } | SelectItem::UnnamedExpr(Expr::Identifier(alias)) => {
                    normalized(alias) == name
                }
                other => matches!(other, SelectItem::Wildcard(_)),
            })
        };
        let item = |name: &String| SelectItem::ExprWithAlias {
            expr: syntax::fields_of(whole.clone(), &[syntax::quoted(name)]),
            alias: syntax::quoted(&if is_taken(name) { format!("{written}.{name}") } else { name.clone() }),
        };
        Ok(fields.iter().map(|field| item(field.name())).collect())
    }
}

/// The column of `unnest(list) AS t` is `t`. DuckDB also calls it `t.unnest`, so a SELECT that says that gets that.
fn name_items_as_used(select: &mut Select) {
    let mut used = HashSet::new();
    add_names(select, &mut used);
    if !used.contains(unnest::ITEM) {
        return;
    }
    for from in &mut select.from {
        for relation in [&mut from.relation].into_iter().chain(from.joins.iter_mut().map(|join| &mut join.relation)) {
            if let TableFactor::UNNEST { alias: Some(alias), .. } = relation
                && alias.columns.is_empty()
            {
                alias.columns.push(sqlparser::ast::TableAliasColumnDef::from_name(unnest::ITEM));
            }
        }
    }
}

/// `*`, with its EXCLUDE, EXCEPT and REPLACE.
fn expand_star(options: &WildcardAdditionalOptions, columns: &[Joined]) -> Result<Vec<SelectItem>> {
    let excluded = match &options.opt_exclude {
        Some(ExcludeSelectItem::Single(name)) => std::slice::from_ref(name),
        Some(ExcludeSelectItem::Multiple(names)) => names,
        None => &[],
    };
    let mut left_out: Vec<Vec<String>> = excluded
        .iter()
        .map(|name| name.0.iter().filter_map(|part| part.as_ident()).map(normalized).collect())
        .collect();
    for except in options.opt_except.iter() {
        let names = [&except.first_element].into_iter().chain(&except.additional_elements);
        left_out.extend(names.map(|name| vec![normalized(name)]));
    }
    let is_named = |column: &Joined, name: &[String]| match name {
        [table, name] => column.table() == Some(table) && column.name == *name,
        other => other == [column.name.clone()],
    };
    let replacements = || options.opt_replace.iter().flat_map(|replace| &replace.items);
    let replaced: Vec<_> = replacements().map(|item| vec![normalized(&item.column_name)]).collect();
    if let Some(name) = left_out.iter().chain(&replaced).find(|name| !columns.iter().any(|own| is_named(own, name))) {
        return plan_err!("there is no column {} to leave out or replace", name.join("."));
    }
    let item = |column: &Joined| match replacements().find(|item| normalized(&item.column_name) == column.name) {
        Some(replacement) => {
            let mut expr = replacement.expr.clone();
            replace_keys(&mut expr, columns);
            SelectItem::ExprWithAlias { expr, alias: replacement.column_name.clone() }
        }
        None => column.item(),
    };
    let kept: Vec<_> =
        columns.iter().filter(|column| !left_out.iter().any(|name| is_named(column, name))).map(item).collect();
    if kept.is_empty() { plan_err!("* stands for no column here") } else { Ok(kept) }
}

fn resolve_order(order: &mut OrderBy, items: &[SelectItem], columns: &[Joined]) {
    let named = || {
        items.iter().filter_map(|item| match item {
            SelectItem::ExprWithAlias { expr, alias } => Some((expr, alias)),
            _ => None,
        })
    };
    replace_keys(order, columns);
    // After DISTINCT, DataFusion sorts only by what it finds selected, and it looks for that by name.
    if let OrderByKind::Expressions(keys) = &mut order.kind {
        for key in keys.iter_mut().filter(|key| matches!(key.expr, Expr::Function(_))) {
            if let Some((_, alias)) = named().find(|(expr, alias)| **expr == key.expr && is_generated(alias)) {
                key.expr = Expr::Identifier(alias.clone());
            }
        }
    }
}
