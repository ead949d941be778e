//! Small pieces of syntax tree.

use sqlparser::ast::{
    AccessExpr, Expr, FunctionArg, Ident, ObjectName, Query, Select, Subscript, TableAlias, TableFactor,
    TableFunctionArgs, Value,
};
use sqlparser::parser::{Parser, ParserError};

pub fn query(text: &str) -> Result<Box<Query>, ParserError> {
    Parser::new(&super::DIALECT).try_with_sql(text)?.parse_query()
}

pub fn table(name: ObjectName, args: Option<Vec<FunctionArg>>) -> TableFactor {
    TableFactor::Table {
        name,
        alias: None,
        args: args.map(|args| TableFunctionArgs { args, settings: None }),
        with_hints: Vec::new(),
        version: None,
        with_ordinality: false,
        partitions: Vec::new(),
        json_path: None,
        sample: None,
        index_hints: Vec::new(),
    }
}

pub fn derived(subquery: Box<Query>) -> TableFactor {
    TableFactor::Derived { lateral: false, subquery, alias: None, sample: None }
}

pub fn text(text: &str) -> Expr {
    Expr::value(Value::SingleQuotedString(text.into()))
}

pub fn text_of(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Value(literal) => match &literal.value {
            Value::SingleQuotedString(text) => Some(text),
            _ => None,
        },
        _ => None,
    }
}

/// `['field']`.
pub fn field(name: &str) -> AccessExpr {
    AccessExpr::Subscript(Subscript::Index { index: text(name) })
}

/// A name as DataFusion reads it: in lower case, unless it is quoted.
pub fn normalized(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
}

/// The names by which a SELECT can qualify the columns of its FROM.
pub fn relation_names(select: &Select) -> Vec<String> {
    fn add(relation: &TableFactor, names: &mut Vec<String>) {
        let alias_name = |alias: &Option<TableAlias>| alias.as_ref().map(|alias| normalized(&alias.name));
        match relation {
            TableFactor::Table { name, alias, .. } | TableFactor::Function { name, alias, .. } => {
                names.extend(alias_name(alias).or_else(|| name.0.last()?.as_ident().map(normalized)));
            }
            TableFactor::Derived { alias, .. } | TableFactor::UNNEST { alias, .. } => names.extend(alias_name(alias)),
            TableFactor::NestedJoin { table_with_joins: nested, alias } => {
                names.extend(alias_name(alias));
                add(&nested.relation, names);
                nested.joins.iter().for_each(|join| add(&join.relation, names));
            }
            _ => {}
        }
    }
    let mut names = Vec::new();
    for from in &select.from {
        add(&from.relation, &mut names);
        from.joins.iter().for_each(|join| add(&join.relation, &mut names));
    }
    names
}
