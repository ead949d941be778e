//! Plans a call of a declared table function: matches its arguments to parameters, and evaluates them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, DataFusionError, Result, ScalarValue, TableReference, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::create_physical_expr;
use perfql_base::Value;
use perfql_base::columns::batch_of;
use perfql_dialect::{parameters, syntax, with_overflow_checks};
use perfql_tables::store::Saving;
use sqlparser::ast::{self, FunctionArg, FunctionArgExpr, FunctionArguments, TableFactor};

use crate::arguments::Arguments;
use crate::assist::did_you_mean;
use crate::declaration::{Bound, Effect, Parameter, Source};
use crate::error::{error_message, external, own_error, refused};
use crate::host::Host;
use crate::provider::MeasuredTable;
use crate::{paths, registry};

#[derive(Debug)]
pub struct CallPlanner {
    pub host: Arc<Host>,
}

impl RelationPlanner for CallPlanner {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let (name, args, alias) = match &relation {
            TableFactor::Table { name, args: Some(call), alias, .. } => (name, &call.args, alias),
            TableFactor::Function { name, args, alias, .. } => (name, args, alias),
            _ => return Ok(RelationPlanning::Original(Box::new(relation))),
        };
        let mut plan = match registry::source(&name.to_string()) {
            Some(source) => self.plan_call(source, args, context).map_err(|error| within(source, &error))?,
            None if matches!(relation, TableFactor::Function { .. })
                && args.iter().all(|arg| matches!(arg, FunctionArg::Unnamed(_))) =>
            {
                return Ok(RelationPlanning::Original(Box::new(relation)));
            }
            None => plan_other_call(&name.to_string(), args, context)?,
        };
        if alias.is_none() {
            plan =
                LogicalPlanBuilder::from(plan).alias(TableReference::bare(name.to_string().to_lowercase()))?.build()?;
        }
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, alias.clone()))))
    }
}

/// DataFusion's own table functions, and a caller's, need a name for each call just as much.
fn plan_other_call(name: &str, args: &[FunctionArg], context: &mut dyn RelationPlannerContext) -> Result<LogicalPlan> {
    let argument = |arg: &FunctionArg| match arg {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => {
            context.sql_expr_to_logical_expr(expr.clone(), &DFSchema::empty())
        }
        _ => plan_err!("{name}() takes no named arguments"),
    };
    let arguments = args.iter().map(argument).collect::<Result<_>>()?;
    let table = context.context_provider().get_table_function_source(name, arguments)?;
    LogicalPlanBuilder::scan(unique_scan_name(name), table, None)?.build()
}

fn within(source: &Source, error: &DataFusionError) -> DataFusionError {
    match own_error(error) {
        Some(own) => external(own.clone().within(source.name)),
        None => DataFusionError::Plan(format!("{}: {}", source.name, error_message(error))),
    }
}

impl CallPlanner {
    fn plan_call(
        &self,
        source: &'static Source,
        args: &[FunctionArg],
        context: &mut dyn RelationPlannerContext,
    ) -> Result<LogicalPlan> {
        let mut arguments = Arguments::new(Arc::clone(&self.host));
        for (parameter, expr) in match_parameters(source, args)? {
            if parameter.takes_rows {
                arguments.add_rows(parameter.name, context.plan(relation_of(parameter, expr, &self.host)?)?);
            } else {
                let (as_numbers, as_typed) = (parameters::as_numbers(expr), parameters::as_typed(expr));
                let value = constant(parameter, &as_numbers, context)?;
                let typed = if as_typed == as_numbers { None } else { constant(parameter, &as_typed, context).ok() };
                let typed = typed.map(|typed| literal_in_text(parameter, typed, context)).transpose()?;
                arguments.add(parameter.name, literal_in_text(parameter, value, context)?, typed);
            }
        }
        if let Some(missing) = source.parameters().find(|p| p.required && !arguments.has(p.name)) {
            return plan_err!("the argument {} is missing. Example: {}", missing.name, source.example);
        }
        if source.effect == Effect::Runs && !self.host.may_run {
            return Err(refused("it launches or attaches to a program, which --no-run forbids"));
        }
        let table = match (source.bind)(&arguments)? {
            Bound::Table(table) => table,
            Bound::Measurement(mut measurement) => {
                if let Some(folder) = arguments.save_folder(source)? {
                    measurement = Box::new(Saving { measurement, function: source.name, folder });
                }
                Arc::new(MeasuredTable::new(source, measurement, &arguments)?)
            }
        };
        LogicalPlanBuilder::scan(unique_scan_name(source.name), provider_as_source(table), None)?.build()
    }
}

/// DataFusion compares scans by name, and would take two calls for one.
pub fn unique_scan_name(function: &str) -> TableReference {
    static CALLS: AtomicU64 = AtomicU64::new(1);
    TableReference::bare(format!("{function}#{}", CALLS.fetch_add(1, Ordering::Relaxed)))
}

/// The parameter that each argument is for.
pub fn match_parameters<'a>(
    source: &Source,
    args: &'a [FunctionArg],
) -> Result<Vec<(&'static Parameter, &'a ast::Expr)>> {
    let names = || source.parameters().map(|parameter| parameter.name);
    let valid = || match names().collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => "It takes no arguments".into(),
        all => format!("Its arguments are: {all}"),
    };
    let mut matched: Vec<(&Parameter, &ast::Expr)> = Vec::new();
    for (position, arg) in args.iter().enumerate() {
        let (parameter, expr) = match arg {
            FunctionArg::Named { name, arg: FunctionArgExpr::Expr(expr), .. } => {
                let Some(parameter) = source.parameters().find(|p| p.name.eq_ignore_ascii_case(&name.value)) else {
                    let hint = did_you_mean(&name.value, names());
                    return plan_err!("unknown argument '{}'{hint}. {}", name.value, valid());
                };
                (parameter, expr)
            }
            FunctionArg::Unnamed(FunctionArgExpr::Expr(ast::Expr::BinaryOp {
                left,
                op: ast::BinaryOperator::Eq,
                right,
            })) => {
                return plan_err!("write a named argument with an arrow: {left} => {right}");
            }
            FunctionArg::Unnamed(_) if args[..position].iter().any(|arg| !matches!(arg, FunctionArg::Unnamed(_))) => {
                return plan_err!("the argument {arg} follows a named one, so it needs a name. {}", valid());
            }
            FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => match source.parameters().nth(position) {
                Some(parameter) => (parameter, expr),
                None => return plan_err!("too many arguments. {}", valid()),
            },
            _ => return plan_err!("{arg} cannot be an argument. {}", valid()),
        };
        if matched.iter().any(|(earlier, _)| earlier.name == parameter.name) {
            return plan_err!("the argument {} is given twice", parameter.name);
        }
        matched.push((parameter, expr));
    }
    Ok(matched)
}

/// What a `rows` argument would be after FROM.
fn relation_of(parameter: &Parameter, expr: &ast::Expr, host: &Host) -> Result<TableFactor> {
    let is_path = |expr: &ast::Expr| syntax::text_of(expr).is_some();
    Ok(match expr {
        ast::Expr::Nested(inner) => relation_of(parameter, inner, host)?,
        ast::Expr::Subquery(query) => syntax::derived(query.clone()),
        ast::Expr::Identifier(name) => syntax::table(vec![name.clone()].into(), None),
        ast::Expr::Function(ast::Function { name, args: FunctionArguments::List(list), .. }) => {
            syntax::table(name.clone(), Some(list.args.clone()))
        }
        ast::Expr::Array(list) if !list.elem.is_empty() && list.elem.iter().all(is_path) => {
            paths::rows_at(&list.elem[0], expr, host)?
        }
        _ if is_path(expr) => paths::rows_at(expr, expr, host)?,
        _ => {
            return plan_err!(
                "{} must be a table's name, a subquery, a source call or a path, not {expr}",
                parameter.name
            );
        }
    })
}

/// The struct or list that a text spells, for a parameter that takes one so. Any other value stays as it is.
fn literal_in_text(parameter: &Parameter, value: Value, context: &mut dyn RelationPlannerContext) -> Result<Value> {
    match &value {
        Value::Text(text) if parameter.takes_literal_as_text && text.trim_start().starts_with(['{', '[']) => {
            match perfql_dialect::parse_expression(text) {
                Ok(literal) => constant(parameter, &literal, context),
                Err(error) => plan_err!("{} cannot be read from {text}: {}", parameter.name, error_message(&error)),
            }
        }
        _ => Ok(value),
    }
}

/// Lists and structs are taken apart here, because DataFusion would force the items of a list into one type.
fn constant(parameter: &Parameter, expr: &ast::Expr, context: &mut dyn RelationPlannerContext) -> Result<Value> {
    let not_constant = || {
        plan_err!(
            "{} must be a constant, not {expr}. Columns and subqueries cannot be arguments; write text in single \
             quotes, sweep with a list, or bind a $name with --set",
            parameter.name
        )
    };
    match expr {
        ast::Expr::Array(list) => {
            Ok(Value::List(list.elem.iter().map(|item| constant(parameter, item, context)).collect::<Result<_>>()?))
        }
        ast::Expr::Dictionary(fields) => {
            let field = |field: &ast::DictionaryField| {
                Ok((field.key.value.clone(), constant(parameter, &field.value, context)?))
            };
            Ok(Value::Struct(fields.iter().map(field).collect::<Result<_>>()?))
        }
        ast::Expr::Identifier(_) | ast::Expr::CompoundIdentifier(_) | ast::Expr::Subquery(_) => not_constant(),
        _ => {
            let schema = DFSchema::empty();
            let planned = match context.sql_to_expr(expr.clone(), &schema) {
                Err(error) if matches!(error.find_root(), DataFusionError::SchemaError(..)) => return not_constant(),
                planned => planned?,
            };
            if let Expr::Literal(value, _) = &planned {
                return value_of(value);
            }
            let is_open = |e: &Expr| {
                Ok(matches!(
                    e,
                    Expr::Column(_) | Expr::OuterReferenceColumn(..) | Expr::ScalarSubquery(_) | Expr::Placeholder(_)
                ))
            };
            if planned.exists(is_open)? {
                return not_constant();
            }
            let simplifier = ExprSimplifier::new(SimplifyContext::default());
            let simplify = |expr: Expr| simplifier.simplify(with_overflow_checks(simplifier.coerce(expr, &schema)?)?);
            check_ranges(parameter, &planned, simplify)?;
            match simplify(planned)?.unalias() {
                Expr::Literal(value, _) => value_of(&value),
                // DataFusion leaves a constant as it is if working it out fails.
                other if !other.is_volatile() => {
                    let props = (ExecutionProps::new(), PhysicalPlanningContext::default());
                    let one_row = batch_of(Arc::clone(schema.inner()), Vec::new(), 1)?;
                    create_physical_expr(&other, &schema, &props.0, &props.1)?.evaluate(&one_row)?;
                    not_constant()
                }
                _ => not_constant(),
            }
        }
    }
}

/// A slip of a digit in `range(1, 1000000000)` would fill the memory before any source could count its items.
fn check_ranges(parameter: &Parameter, expr: &Expr, simplify: impl Fn(Expr) -> Result<Expr>) -> Result<()> {
    const MAX_ITEMS: f64 = 1e6;
    let number = |expr: &Expr| match simplify(expr.clone()).ok()?.as_literal()?.cast_to(&DataType::Float64) {
        Ok(ScalarValue::Float64(number)) => number,
        _ => None,
    };
    let is_too_long = |expr: &Expr| {
        let Expr::ScalarFunction(call) = expr else { return Ok(false) };
        let bounds = || call.args.iter().map(number).collect::<Option<Vec<_>>>();
        Ok(match ["range", "generate_series"].contains(&call.name()).then(bounds).flatten().as_deref() {
            Some([stop]) => *stop > MAX_ITEMS,
            Some([start, stop]) => stop - start > MAX_ITEMS,
            Some([start, stop, step]) => *step != 0.0 && (stop - start) / step > MAX_ITEMS,
            _ => false,
        })
    };
    match expr.exists(is_too_long)? {
        true => plan_err!(
            "{} has a range of over {MAX_ITEMS} items, which is the limit; take a larger step",
            parameter.name
        ),
        false => Ok(()),
    }
}

fn value_of(scalar: &ScalarValue) -> Result<Value> {
    let item = |array: &dyn Array, index| value_of(&ScalarValue::try_from_array(array, index)?);
    let list =
        |items: &dyn Array| Ok(Value::List((0..items.len()).map(|index| item(items, index)).collect::<Result<_>>()?));
    let kind = scalar.data_type();
    let is_whole = kind.is_integer() || matches!(kind, DataType::Decimal128(_, 0));
    match scalar {
        _ if scalar.is_null() => Ok(Value::Null),
        ScalarValue::Boolean(Some(value)) => Ok(Value::Boolean(*value)),
        ScalarValue::Float32(Some(value)) => Ok(Value::Float(*value)),
        ScalarValue::Float64(Some(value)) => Ok(Value::Double(*value)),
        ScalarValue::Decimal128(Some(value), _, 0) => Ok(Value::Integer(*value)),
        _ if is_whole => value_of(&scalar.cast_to(&DataType::Decimal128(38, 0))?),
        _ if kind.is_numeric() => value_of(&scalar.cast_to(&DataType::Float64)?),
        ScalarValue::Binary(Some(bytes))
        | ScalarValue::LargeBinary(Some(bytes))
        | ScalarValue::BinaryView(Some(bytes)) => Ok(Value::Bytes(bytes.clone())),
        ScalarValue::List(lists) => list(&lists.value(0)),
        ScalarValue::LargeList(lists) => list(&lists.value(0)),
        ScalarValue::Struct(_) => {
            let array = scalar.to_array()?;
            let fields = array.as_struct().fields().iter().zip(array.as_struct().columns());
            Ok(Value::Struct(
                fields.map(|(f, column)| Ok((f.name().clone(), item(column, 0)?))).collect::<Result<_>>()?,
            ))
        }
        _ => match scalar.try_as_str().flatten() {
            Some(text) => Ok(Value::Text(text.to_owned())),
            None => plan_err!("an argument cannot be of type {kind}; durations are text, such as '100ms'"),
        },
    }
}
