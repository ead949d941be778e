//! Small pieces of syntax tree.

use std::collections::HashSet;

use sqlparser::ast::{
    AccessExpr, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentList, FunctionArguments, Ident,
    ObjectName, ObjectNamePart, Query, Select, SetExpr, Subscript, TableAlias, TableFactor, TableFunctionArgs,
    TableWithJoins, Value, Visit,
};
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Span;

use crate::grammar::Grammar;
pub use crate::walk::any_expression;
use crate::walk::{any_table, change_expressions};

pub fn query(text: &str) -> Result<Box<Query>, ParserError> {
    Parser::new(&Grammar).try_with_sql(text)?.parse_query()
}

/// `SELECT * FROM from`.
pub fn select_all(from: TableWithJoins) -> Result<Box<Query>, ParserError> {
    let mut query = query("SELECT *")?;
    if let SetExpr::Select(select) = &mut *query.body {
        select.from = vec![from];
    }
    Ok(query)
}

/// The expression of `text`, with `parts` in the places of `$1`, `$2` and so on.
pub fn template(text: &str, parts: &[&Expr]) -> datafusion::common::Result<Expr> {
    let mut whole = Parser::new(&Grammar).try_with_sql(text)?.parse_expr()?;
    change_expressions(&mut whole, |expr| {
        if let Expr::Value(literal) = expr
            && let Value::Placeholder(name) = &literal.value
            && let Some(part) = name[1..].parse().ok().and_then(|number: usize| parts.get(number - 1))
        {
            *expr = Expr::clone(part);
        }
    });
    Ok(whole)
}

pub fn call(name: &str, arguments: Vec<Expr>) -> Expr {
    let args = arguments.into_iter().map(|argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))).collect();
    Expr::Function(Function {
        name: vec![quoted(name)].into(),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList { duplicate_treatment: None, args, clauses: Vec::new() }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

pub fn function_name(call: &Function) -> String {
    match &call.name.0[..] {
        [ObjectNamePart::Identifier(name)] => normalized(name),
        _ => call.name.to_string(),
    }
}

pub fn expr_of(argument: &mut FunctionArg) -> Option<&mut Expr> {
    let (FunctionArg::Unnamed(arg) | FunctionArg::Named { arg, .. } | FunctionArg::ExprNamed { arg, .. }) = argument;
    if let FunctionArgExpr::Expr(expr) = arg { Some(expr) } else { None }
}

pub fn arguments_of(call: &mut Function) -> Vec<&mut Expr> {
    match &mut call.args {
        FunctionArguments::List(list) => list.args.iter_mut().filter_map(expr_of).collect(),
        _ => Vec::new(),
    }
}

pub fn integer(value: i64) -> Expr {
    Expr::value(Value::Number(value.to_string(), false))
}

pub fn quoted(name: &str) -> Ident {
    Ident::with_quote('"', name)
}

/// Whether the dialect made up this name. One that the statement wrote has a place in its text.
pub fn is_generated(name: &Ident) -> bool {
    name.span == Span::empty()
}

/// `whole['a']['b']`.
pub fn fields_of(whole: Expr, path: &[Ident]) -> Expr {
    let access_chain = path.iter().map(|name| field(&normalized(name))).collect();
    Expr::CompoundFieldAccess { root: Box::new(Expr::Nested(Box::new(whole))), access_chain }
}

/// The last part of each name in it.
pub fn add_names(tree: &impl Visit, names: &mut HashSet<String>) {
    any_expression(tree, |expr| {
        match expr {
            Expr::Identifier(name) => drop(names.insert(normalized(name))),
            Expr::CompoundIdentifier(parts) => names.extend(parts.last().map(normalized)),
            _ => {}
        }
        false
    });
}

/// Whether it is a call that makes one value of a group's rows. `is_aggregate` tells the names of such functions.
pub fn is_aggregation(expr: &Expr, is_aggregate: &dyn Fn(&str) -> bool) -> bool {
    matches!(expr, Expr::Function(call) if call.over.is_none() && is_aggregate(&function_name(call)))
}

pub fn mentions_table(tree: &impl Visit, table: &str) -> bool {
    let is_it = |name: &ObjectName| {
        name.0.last().and_then(|last| last.as_ident()).is_some_and(|last| normalized(last) == table)
    };
    any_table(tree, is_it)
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
            // Its alias names its column as well, which may be a struct.
            TableFactor::UNNEST { alias: Some(alias), .. } if alias.columns.is_empty() => {}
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
