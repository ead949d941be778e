//! Spellings from DuckDB's habits, rewritten to what DataFusion has.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{Array, AsArray, Int64Array};
use arrow::datatypes::{DataType, Int64Type};
use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};
use datafusion::sql::parser::Statement;
use sqlparser::ast::{
    AccessExpr, BinaryOperator, CeilFloorKind, DateTimeField, Expr, Function, FunctionArguments, GroupByExpr, Ident,
    LambdaFunction, Select, SelectItem, Subscript, UnaryOperator, Value, ValueWithSpan, VisitorMut,
};

use crate::integers::{self, Operation};
use crate::syntax::{self, any_expression, arguments_of, is_aggregation, normalized, template};
use crate::walk::change_expressions;
use crate::{Visited, stop_at_error, try_visit};

/// Other names of functions that exist.
const ALIASES: [(&str, &str); 11] = [
    ("regexp_matches", "regexp_like"),
    ("length", "len"),
    ("str_split", "string_split"),
    ("list", "array_agg"),
    ("list_value", "make_array"),
    ("list_min", "array_min"),
    ("list_apply", "array_transform"),
    ("max_by", "arg_max"),
    ("min_by", "arg_min"),
    ("argmax", "arg_max"),
    ("argmin", "arg_min"),
];
const REWRITTEN: [&str; 4] = ["arg_max", "arg_min", "count_if", "if"];
/// DataFusion makes these counts unsigned, and then `count + 1` is a DECIMAL, which no function takes as a position.
const COUNTS: [&str; 8] =
    ["array_position", "array_length", "array_ndims", "cardinality", "row_number", "rank", "dense_rank", "ntile"];
/// `arg_max` repeats its arguments, so without a limit each level of nesting would double the statement.
const MAX_REPEATED_BYTES: usize = 20_000;
/// No unquoted name has a space.
const SUBSCRIPT: &str = "list subscript";

/// The functions that statements can call, though no registry lists them.
pub fn shorthand_names() -> impl Iterator<Item = &'static str> {
    ALIASES.iter().map(|(alias, _)| *alias).chain(REWRITTEN)
}

/// The function that a name stands for.
pub fn meaning(name: &str) -> &str {
    ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, meaning)| meaning)
}

pub fn expand(statement: &mut Statement, state: &SessionState) -> Result<()> {
    try_visit(statement, &mut Expand { state })
}

struct Expand<'a> {
    state: &'a SessionState,
}

impl VisitorMut for Expand<'_> {
    type Break = Box<DataFusionError>;

    fn post_visit_select(&mut self, select: &mut Select) -> Visited {
        self.group_by_no_constant(select);
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> Visited {
        stop_at_error(keep_wide_integer(expr))
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> Visited {
        stop_at_error(self.rewrite(expr))
    }
}

/// DataFusion reads an integer that does not fit in 64 bits as a DOUBLE.
fn keep_wide_integer(expr: &mut Expr) -> Result<()> {
    let integer = |expr: &Expr| match expr {
        Expr::Value(ValueWithSpan { value: Value::Number(digits, _), .. }) => digits.parse::<i128>().ok(),
        _ => None,
    };
    let value = match &*expr {
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => integer(expr).map(|magnitude| -magnitude),
        other => integer(other),
    };
    if let Some(value) = value
        && !(i128::from(i64::MIN)..=i128::from(u64::MAX)).contains(&value)
        && value.abs() < 10i128.pow(38)
    {
        *expr = template("CAST($1 AS DECIMAL(38, 0))", &[&syntax::text(&value.to_string())])?;
    }
    Ok(())
}

impl Expand<'_> {
    /// In `SELECT 'all', count(*) ... GROUP BY ALL`, DataFusion 55 groups by the constant, and so gives no row for none.
    fn group_by_no_constant(&self, select: &mut Select) {
        let is_aggregate = |name: &str| self.state.aggregate_functions().contains_key(name);
        let is_subquery =
            |expr: &Expr| matches!(expr, Expr::Subquery(_) | Expr::InSubquery { .. } | Expr::Exists { .. });
        let aggregates = |item: &SelectItem| {
            any_expression(item, |expr| is_aggregation(expr, &is_aggregate)) && !any_expression(item, is_subquery)
        };
        let varies = |expr: &Expr| match expr {
            Expr::Function(call) => {
                let function = self.state.scalar_functions().get(&syntax::function_name(call));
                function.is_none_or(|function| function.signature().volatility == Volatility::Volatile)
            }
            other => matches!(other, Expr::Identifier(_) | Expr::CompoundIdentifier(_)),
        };
        let is_constant = |item: &SelectItem| {
            matches!(item, SelectItem::UnnamedExpr(_) | SelectItem::ExprWithAlias { .. })
                && !any_expression(item, varies)
        };
        let items = || select.projection.iter();
        if matches!(select.group_by, GroupByExpr::All(_))
            && items().any(aggregates)
            && items().all(|item| aggregates(item) || is_constant(item))
        {
            select.group_by = GroupByExpr::Expressions(Vec::new(), Vec::new());
        }
    }

    fn rewrite(&self, expr: &mut Expr) -> Result<()> {
        const WHOLE: CeilFloorKind = CeilFloorKind::DateTimeField(DateTimeField::NoDateTime);
        let rewritten = match expr {
            Expr::Function(call) => self.call(call)?,
            Expr::Floor { expr, field } if *field == WHOLE => rounded_quotient(Operation::FloorDivide, expr),
            Expr::Ceil { expr, field } if *field == WHOLE => rounded_quotient(Operation::CeilDivide, expr),
            Expr::CompoundFieldAccess { root, access_chain } => {
                rewrite_accesses(root, access_chain);
                None
            }
            Expr::Lambda(lambda) => {
                reach_fields_of_parameters(lambda);
                None
            }
            _ => None,
        };
        if let Some(rewritten) = rewritten {
            *expr = rewritten;
        }
        Ok(())
    }

    fn call(&self, call: &mut Function) -> Result<Option<Expr>> {
        let written = syntax::function_name(call);
        let scalar = self.state.scalar_functions().get(&written).map(|function| function.name());
        // An embedding program's own function of the same name comes first.
        let is_registered = scalar.is_some_and(|name| name != "character_length")
            || self.state.aggregate_functions().contains_key(&written);
        let name = if is_registered { scalar.unwrap_or(&written) } else { meaning(&written) };
        if !is_registered && name != written {
            call.name = vec![Ident::new(name)].into();
        }
        let arguments: Vec<Expr> = match name {
            "arg_max" | "arg_min" | "count_if" | "if" if is_registered => return Ok(None),
            "arg_max" | "arg_min" | "count_if" | "if" | "trunc" => {
                arguments_of(call).into_iter().map(|argument| argument.clone()).collect()
            }
            _ if COUNTS.contains(&name) => {
                return template("CAST($1 AS BIGINT)", &[&Expr::Function(call.clone())]).map(Some);
            }
            _ => return Ok(None),
        };
        Ok(match (name, &arguments[..]) {
            ("trunc", [quotient]) => rounded_quotient(Operation::TruncateDivide, quotient),
            ("trunc", _) => None,
            ("if", [test, yes, no]) => Some(template("CASE WHEN $1 THEN $2 ELSE $3 END", &[test, yes, no])?),
            ("if", _) => return plan_err!("if takes a condition and two values"),
            ("count_if", [test]) => {
                call.name = vec![Ident::new("sum")].into();
                *arguments_of(call)[0] = template("CAST(CAST($1 AS BOOLEAN) AS BIGINT)", &[test])?;
                None
            }
            ("count_if", _) => return plan_err!("count_if takes a condition"),
            _ => Some(at_extreme(name, call, &arguments)?),
        })
    }
}

/// `arg_max(value, key)` and `arg_min`: the value in the row with the extreme key, or a list of the first `n`.
fn at_extreme(name: &str, call: &Function, arguments: &[Expr]) -> Result<Expr> {
    let order = if name == "arg_max" { "DESC" } else { "ASC" };
    let is_plain = matches!(&call.args, FunctionArguments::List(list) if list.clauses.is_empty() && list.duplicate_treatment.is_none());
    if call.over.is_some() {
        return plan_err!(
            "{name} takes no OVER; write first_value(value) OVER (PARTITION BY ... ORDER BY key {order})"
        );
    } else if !is_plain {
        return plan_err!("{name} takes no DISTINCT or ORDER BY");
    } else if call.to_string().len() > MAX_REPEATED_BYTES {
        return plan_err!("the arguments of {name} are too long; name them in a subquery");
    }
    let always = Expr::value(Value::Boolean(true));
    let condition = call.filter.as_deref().unwrap_or(&always);
    let rows = format!("($1 ORDER BY $2 {order}) FILTER (WHERE $1 IS NOT NULL AND $2 IS NOT NULL AND $3)");
    match arguments {
        [value, key] => template(&format!("first_value{rows}"), &[value, key, condition]),
        [value, key, count] => {
            template(&format!("array_slice(array_agg{rows}, 1, $4)"), &[value, key, condition, count])
        }
        _ => plan_err!("{name} takes a value, the key to order by, and optionally how many values to give"),
    }
}

/// `floor(a / b)` and its kin. A DOUBLE cannot hold the quotient of an address, so both steps are taken at once.
fn rounded_quotient(rounding: Operation, argument: &Expr) -> Option<Expr> {
    match argument {
        Expr::Nested(inner) => rounded_quotient(rounding, inner),
        Expr::BinaryOp { left, op: BinaryOperator::Divide, right } => {
            Some(syntax::call(integers::name_of(rounding), vec![Expr::clone(left), Expr::clone(right)]))
        }
        _ => None,
    }
}

fn rewrite_accesses(root: &Expr, accesses: &mut [AccessExpr]) {
    // The dots that lead `table.column.field` stay.
    let is_name = matches!(root, Expr::Identifier(_));
    for access in accesses.iter_mut().skip_while(|access| is_name && matches!(access, AccessExpr::Dot(_))) {
        match access {
            // DataFusion takes `f(x).field` only as `f(x)['field']`.
            AccessExpr::Dot(Expr::Identifier(name)) => *access = syntax::field(&normalized(name)),
            AccessExpr::Dot(_) => {}
            AccessExpr::Subscript(Subscript::Index { index }) => make_position(index),
            AccessExpr::Subscript(Subscript::Slice { lower_bound, upper_bound, stride }) => {
                let is_backwards = matches!(stride, Some(Expr::UnaryOp { op: UnaryOperator::Minus, .. }));
                let (first, last) = if is_backwards { (-1, 1) } else { (1, -1) };
                make_position(lower_bound.get_or_insert_with(|| syntax::integer(first)));
                make_position(upper_bound.get_or_insert_with(|| syntax::integer(last)));
            }
        }
    }
}

fn make_position(index: &mut Expr) {
    let is_literal = match &*index {
        Expr::UnaryOp { expr, .. } => matches!(**expr, Expr::Value(_)),
        other => matches!(other, Expr::Value(_)),
    };
    if !is_literal {
        *index = syntax::call(SUBSCRIPT, vec![index.clone()]);
    }
}

/// In `frame -> frame.symbol`, DataFusion would look for a table called `frame`.
fn reach_fields_of_parameters(lambda: &mut LambdaFunction) {
    let names: Vec<String> = lambda.params.iter().map(|parameter| normalized(&parameter.name)).collect();
    change_expressions(&mut lambda.body, |expr| match expr {
        Expr::CompoundIdentifier(parts) if names.contains(&normalized(&parts[0])) => {
            *expr = syntax::fields_of(Expr::Identifier(parts[0].clone()), &parts[1..]);
        }
        Expr::CompoundFieldAccess { root, access_chain } if matches!(&**root, Expr::Identifier(name) if names.contains(&normalized(name))) => {
            for access in access_chain {
                if let AccessExpr::Dot(Expr::Identifier(name)) = access {
                    *access = syntax::field(&normalized(name));
                }
            }
        }
        _ => {}
    });
}

pub fn functions() -> Vec<Arc<ScalarUDF>> {
    let subscript = ScalarUDF::new_from_impl(Position(Signature::user_defined(Volatility::Immutable)));
    let quotients = [Operation::FloorDivide, Operation::CeilDivide, Operation::TruncateDivide].map(integers::function);
    quotients.into_iter().chain([Arc::new(subscript)]).collect()
}

/// A computed subscript as a BIGINT, whatever kind of whole number it is. A map's key passes unchanged.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Position(Signature);

impl ScalarUDFImpl for Position {
    fn name(&self) -> &str {
        SUBSCRIPT
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        match types {
            [kind] if integers::is_whole(kind) => Ok(vec![DataType::Int64]),
            [kind] if kind.is_floating() => plan_err!("a subscript is a whole number; divide with //, not with /"),
            other => Ok(other.to_vec()),
        }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    /// DataFusion 55 reads the number that lies under a NULL position. So that is made 0, at which no list has an item.
    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let positions = call.args.remove(0);
        if let ColumnarValue::Array(column) = &positions
            && let Some(numbers) = column.as_primitive_opt::<Int64Type>()
        {
            let zeroed = numbers.iter().map(Option::unwrap_or_default).collect();
            return Ok(ColumnarValue::Array(Arc::new(Int64Array::new(zeroed, numbers.nulls().cloned()))));
        }
        Ok(positions)
    }
}
