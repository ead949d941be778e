//! `$name`: one value, never SQL text.
//!
//! A value such as `3.10` or `0x10` may be meant as a number or as text, and `--set` cannot tell which. So each use
//! decides: where text is wanted it is the text as it was typed, and elsewhere it is the number.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, internal_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::{Expr as Planned, ExprSchemable, ScalarUDF};
use datafusion::sql::parser::Statement;
use sqlparser::ast::{
    BinaryOperator, CastKind, DataType as SqlType, ExactNumberInfo, Expr, Function, TableFactor, UnaryOperator, Value,
    VisitorMut,
};
use sqlparser::tokenizer::Span;

use crate::scalar::Scalar;
use crate::syntax::{self, arguments_of};
use crate::walk::change_expressions;
use crate::{IsSource, visit};

/// The text of each `$name`.
pub type Parameters = HashMap<String, String>;

/// Where the parameters were in a statement's text. The parser sees each as a quoted text.
pub(crate) type Places = HashSet<Span>;

/// Calls that hold both readings, text first, until more is known. No unquoted name has a space.
const OPERAND: &str = "compared parameter";
const ARGUMENT: &str = "parameter argument";

/// The most digits that a DECIMAL has.
const MAX_DIGITS: usize = 38;
/// Of a function with more arguments, the types are not tried in every combination.
const MAX_TRIED_ARGUMENTS: usize = 6;
/// Functions whose arguments are values of one kind, whatever that is.
const ALIKE: [&str; 9] =
    ["coalesce", "ifnull", "nvl", "nullif", "greatest", "least", "make_array", "if", "named_struct"];
/// Functions that look for their second argument in a list.
const SEARCHES: [&str; 6] =
    ["array_has", "array_position", "array_positions", "array_remove", "array_remove_n", "array_remove_all"];

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Text,
    Number,
    /// It is passed on, so it is a number that prints as it was typed.
    Value,
    /// It is compared with something whose type only the plan knows.
    Operand,
    /// The table function that it is given to decides.
    Argument,
}

/// The number or boolean that a text spells. `007`, `1.` and `1e3` spell none, and stay text.
fn typed(text: &str) -> Option<Expr> {
    let number = |digits: String| Expr::value(Value::Number(digits, false));
    if let Ok(boolean) = text.parse() {
        return Some(Expr::value(Value::Boolean(boolean)));
    }
    if let Some(digits) = text.strip_prefix("0x").filter(|digits| !digits.starts_with('+')) {
        return Some(number(u64::from_str_radix(digits, 16).ok()?.to_string()));
    }
    let magnitude = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = magnitude.split_once('.').unwrap_or((magnitude, "0"));
    let is_number = whole.parse::<u64>().is_ok_and(|parsed| parsed.to_string() == whole)
        && !fraction.is_empty()
        && fraction.bytes().all(|byte| byte.is_ascii_digit());
    if !is_number {
        None
    } else if magnitude == text {
        Some(number(text.into()))
    } else {
        let negative = Expr::UnaryOp { op: UnaryOperator::Minus, expr: Box::new(number(magnitude.into())) };
        Some(Expr::Nested(Box::new(negative)))
    }
}

/// A DOUBLE would print `3.10` as `3.1`, and a DECIMAL does not.
fn printing_as_typed(text: &str, typed: Expr) -> Expr {
    let digits = text.bytes().filter(u8::is_ascii_digit).count();
    let is_negative_zero = text.starts_with('-') && text.parse() == Ok(0.0);
    match text.split_once('.') {
        _ if is_negative_zero || digits > MAX_DIGITS => syntax::text(text),
        Some((_, fraction)) if text.parse().is_ok_and(|number: f64| format!("{number:?}") != text) => Expr::Cast {
            kind: CastKind::Cast,
            expr: Box::new(syntax::text(text)),
            data_type: SqlType::Decimal(ExactNumberInfo::PrecisionAndScale(digits as u64, fraction.len() as i64)),
            array: false,
            format: None,
        },
        _ => typed,
    }
}

/// Turns each parameter that has two readings into a placeholder, which prints as it was typed in a column's name.
pub(crate) fn mark(statement: &mut Statement, places: &Places) {
    struct Mark<'a>(&'a Places);

    impl VisitorMut for Mark<'_> {
        type Break = Infallible;

        fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
            if let Expr::Value(literal) = expr
                && self.0.contains(&literal.span)
                && let Value::SingleQuotedString(text) = &literal.value
                && typed(text).is_some()
            {
                literal.value = Value::Placeholder(text.clone());
            }
            ControlFlow::Continue(())
        }
    }

    let _ = visit(statement, &mut Mark(places));
}

/// Gives each marked parameter the reading that its use calls for.
pub(crate) fn bind(statement: &mut Statement, places: &Places, is_source: IsSource, state: &SessionState) {
    if !places.is_empty() {
        let _ = visit(statement, &mut Bind { places, is_source, state });
    }
}

struct Bind<'a> {
    places: &'a Places,
    is_source: IsSource,
    state: &'a SessionState,
}

impl VisitorMut for Bind<'_> {
    type Break = Infallible;

    fn pre_visit_table_factor(&mut self, relation: &mut TableFactor) -> ControlFlow<Infallible> {
        let (name, args) = match relation {
            TableFactor::Table { name, args: Some(call), .. } => (name, &mut call.args),
            TableFactor::Function { name, args, .. } => (name, args),
            _ => return ControlFlow::Continue(()),
        };
        let used = if (self.is_source)(&name.to_string()) { Use::Argument } else { Use::Value };
        args.iter_mut().filter_map(syntax::expr_of).for_each(|argument| self.bind(argument, used));
        ControlFlow::Continue(())
    }

    /// An expression is visited before its parts, so a parameter that is reached here has no use that decides.
    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
        use BinaryOperator::*;
        match expr {
            Expr::BinaryOp { left, op: Eq | NotEq | Lt | LtEq | Gt | GtEq | Spaceship, right }
            | Expr::IsDistinctFrom(left, right)
            | Expr::IsNotDistinctFrom(left, right) => self.bind_alike(vec![left, right], Use::Operand),
            Expr::Between { expr, low, high, .. } => self.bind_alike(vec![expr, low, high], Use::Operand),
            Expr::InList { expr, list, .. } => {
                self.bind_alike(list.iter_mut().chain([&mut **expr]).collect(), Use::Operand)
            }
            Expr::InSubquery { expr, .. } | Expr::AnyOp { left: expr, compare_op: Eq, .. } => {
                self.bind(expr, Use::Operand)
            }
            Expr::BinaryOp {
                left,
                op: StringConcat | PGRegexMatch | PGRegexIMatch | PGRegexNotMatch | PGRegexNotIMatch,
                right,
            }
            | Expr::Like { expr: left, pattern: right, .. }
            | Expr::ILike { expr: left, pattern: right, .. }
            | Expr::SimilarTo { expr: left, pattern: right, .. }
            | Expr::Position { expr: left, r#in: right } => {
                self.bind(left, Use::Text);
                self.bind(right, Use::Text);
            }
            Expr::BinaryOp { left, right, .. } => {
                self.bind(left, Use::Number);
                self.bind(right, Use::Number);
            }
            Expr::UnaryOp { expr, .. } | Expr::Floor { expr, .. } | Expr::Ceil { expr, .. } => {
                self.bind(expr, Use::Number)
            }
            Expr::Substring { expr, .. } => self.bind(expr, Use::Text),
            Expr::Trim { expr, trim_what, trim_characters, .. } => {
                let characters = trim_characters.iter_mut().flatten().chain(trim_what.as_deref_mut());
                characters.chain([&mut **expr]).for_each(|text| self.bind(text, Use::Text));
            }
            Expr::Interval(interval) => self.bind(&mut interval.value, Use::Text),
            Expr::Cast { expr, data_type, .. } => {
                let is_text =
                    matches!(data_type, SqlType::Text | SqlType::Varchar(_) | SqlType::Char(_) | SqlType::String(_));
                self.bind(expr, if is_text { Use::Text } else { Use::Number });
            }
            Expr::Function(call) if !ALIKE.contains(&syntax::function_name(call).as_str()) => self.bind_call(call),
            _ => self.bind(expr, Use::Value),
        }
        ControlFlow::Continue(())
    }
}

impl Bind<'_> {
    fn text_of<'e>(&self, expr: &'e Expr) -> Option<&'e str> {
        match expr {
            Expr::Value(literal) if self.places.contains(&literal.span) => match &literal.value {
                Value::Placeholder(text) => Some(text),
                _ => None,
            },
            _ => None,
        }
    }

    /// Binds a parameter, or those that an expression merely passes on.
    fn bind(&self, expr: &mut Expr, used: Use) {
        if let Some(text) = self.text_of(expr)
            && let Some(typed) = typed(text)
        {
            *expr = match used {
                Use::Text => syntax::text(text),
                Use::Number => typed,
                Use::Value => printing_as_typed(text, typed),
                Use::Operand => syntax::call(OPERAND, vec![syntax::text(text), typed]),
                Use::Argument => syntax::call(ARGUMENT, vec![syntax::text(text), typed]),
            };
            return;
        }
        // Only a direct operand can take its type from the plan.
        let passed_on = if used == Use::Operand { Use::Value } else { used };
        match expr {
            Expr::Nested(inner) => self.bind(inner, used),
            Expr::Array(list) if used == Use::Argument => list.elem.iter_mut().for_each(|item| self.bind(item, used)),
            Expr::Array(list) => self.bind_alike(list.elem.iter_mut().collect(), passed_on),
            Expr::Dictionary(fields) => fields.iter_mut().for_each(|field| self.bind(&mut field.value, passed_on)),
            Expr::Case { operand, conditions, else_result, .. } => {
                let (tests, results): (Vec<_>, Vec<_>) =
                    conditions.iter_mut().map(|when| (&mut when.condition, &mut when.result)).unzip();
                if let Some(operand) = operand {
                    self.bind_alike(tests.into_iter().chain([&mut **operand]).collect(), Use::Operand);
                }
                self.bind_alike(results.into_iter().chain(else_result.as_deref_mut()).collect(), passed_on);
            }
            Expr::Function(call) => match syntax::function_name(call).as_str() {
                "named_struct" => arguments_of(call).into_iter().for_each(|field| self.bind(field, passed_on)),
                "if" => self.bind_alike(arguments_of(call).into_iter().skip(1).collect(), passed_on),
                name if ALIKE.contains(&name) => self.bind_alike(arguments_of(call), passed_on),
                _ => {}
            },
            _ => {}
        }
    }

    /// Binds values that must be of one kind. A literal among them tells which.
    fn bind_alike(&self, values: Vec<&mut Expr>, otherwise: Use) {
        let kind = |value: &&mut Expr| match &**value {
            Expr::Value(literal) => match literal.value {
                Value::SingleQuotedString(_) => Some(Use::Text),
                Value::Number(..) if otherwise != Use::Argument => Some(Use::Number),
                _ => None,
            },
            _ => None,
        };
        let used = if otherwise == Use::Text { Use::Text } else { values.iter().find_map(kind).unwrap_or(otherwise) };
        values.into_iter().for_each(|value| self.bind(value, used));
    }

    fn bind_call(&self, call: &mut Function) {
        let name = syntax::function_name(call);
        let function = self.state.scalar_functions().get(crate::shorthands::meaning(&name));
        let arguments = arguments_of(call);
        let count = arguments.len();
        for (position, argument) in arguments.into_iter().enumerate() {
            let used = match function {
                None if (self.is_source)(&name) => Use::Argument,
                None if name == "string_agg" => Use::Text,
                None => Use::Number,
                Some(function) if position == 1 && SEARCHES.contains(&function.name()) => Use::Operand,
                Some(_) if !syntax::any_expression(&*argument, |part| self.text_of(part).is_some()) => continue,
                Some(function) => use_of_argument(function, position, count),
            };
            self.bind(argument, used);
        }
    }
}

/// Asks a function's signature, with each mix of types for its other arguments, what it makes of this one.
fn use_of_argument(function: &ScalarUDF, position: usize, count: usize) -> Use {
    let others = [DataType::Utf8, DataType::Int64, DataType::new_list(DataType::Utf8, true)];
    let stays = |own: DataType, is_same_kind: fn(&DataType) -> bool| {
        let mixes = if count <= MAX_TRIED_ARGUMENTS { others.len().pow(count as u32) } else { 1 };
        (0..mixes).any(|mut mix| {
            let mut fields = Vec::new();
            for at in 0..count {
                let kind = if at == position { &own } else { &others[mix % others.len()] };
                fields.push(Arc::new(Field::new("", kind.clone(), true)));
                mix /= others.len();
            }
            fields_with_udf(&fields, function).is_ok_and(|coerced| is_same_kind(coerced[position].data_type()))
        })
    };
    match (stays(DataType::Int64, DataType::is_numeric), stays(DataType::Utf8, DataType::is_string)) {
        (false, true) => Use::Text,
        (true, false) => Use::Number,
        _ => Use::Value,
    }
}

/// Whether an argument of a table function is just a parameter that has two readings.
pub fn is_argument(argument: &Expr) -> bool {
    matches!(argument, Expr::Function(call) if syntax::function_name(call) == ARGUMENT)
}

/// An argument of a table function, with the parameters in it as numbers.
pub fn as_numbers(argument: &Expr) -> Expr {
    with_readings(argument, false)
}

/// The same with those parameters as the text that was typed.
pub fn as_typed(argument: &Expr) -> Expr {
    with_readings(argument, true)
}

fn with_readings(argument: &Expr, wants_text: bool) -> Expr {
    let mut argument = argument.clone();
    change_expressions(&mut argument, |expr| {
        if let Expr::Function(call) = expr
            && let name @ (ARGUMENT | OPERAND) = syntax::function_name(call).as_str()
            && let [text, typed] = &arguments_of(call)[..]
        {
            *expr = Expr::clone(if wants_text && name == ARGUMENT { text } else { typed });
        }
    });
    argument
}

/// The function behind `OPERAND`. Like NULL, it fits wherever it stands until `MatchOperands` replaces it.
pub(crate) fn functions() -> Vec<Arc<ScalarUDF>> {
    let operand = Scalar {
        name: OPERAND,
        takes: "two readings",
        coerce: |types| Some(types.to_vec()),
        returns: DataType::Null,
        evaluate: |_| internal_err!("a parameter was not bound"),
    };
    vec![Arc::new(operand.build())]
}

/// Makes a parameter text where it is compared with text, and otherwise a number.
#[derive(Debug)]
pub(crate) struct MatchOperands;

impl FunctionRewrite for MatchOperands {
    fn name(&self) -> &str {
        "match_operands"
    }

    fn rewrite(&self, expr: Planned, schema: &DFSchema, _: &ConfigOptions) -> Result<Transformed<Planned>> {
        let is_parameter =
            |operand: &Planned| matches!(operand, Planned::ScalarFunction(call) if call.name() == OPERAND);
        let mut operands = Vec::new();
        expr.apply_children(|operand| {
            operands.push(operand);
            Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
        })?;
        if !operands.iter().any(|operand| is_parameter(operand)) {
            return Ok(Transformed::no(expr));
        }
        if let Planned::Case(case) = &expr {
            operands = case.when_then_expr.iter().map(|(when, _)| &**when).chain(case.expr.as_deref()).collect();
        }
        let mut types: Vec<DataType> = operands.iter().filter_map(|operand| operand.get_type(schema).ok()).collect();
        if let Planned::InSubquery(search) = &expr {
            types.extend(search.subquery.subquery.schema().fields().iter().map(|field| field.data_type().clone()));
        }
        let reading = if types.iter().any(holds_text) { 0 } else { 1 };
        expr.map_children(|operand| match operand {
            Planned::ScalarFunction(mut call) if call.name() == OPERAND => {
                Ok(Transformed::yes(call.args.remove(reading)))
            }
            other => Ok(Transformed::no(other)),
        })
    }
}

fn holds_text(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(item) | DataType::LargeList(item) => holds_text(item.data_type()),
        DataType::Dictionary(_, values) => holds_text(values),
        other => other.is_string(),
    }
}
