//! Integer arithmetic that overflows is an error.
//!
//! In DataFusion 55, `+`, `-`, `*` and `sum` wrap around (apache/datafusion#17539).

use std::sync::Arc;

use arrow::array::{ArrayRef, Datum};
use arrow::compute::kernels::numeric;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, DataFusionError, Result, ScalarValue, exec_datafusion_err};
use datafusion::logical_expr::expr::WindowFunctionDefinition;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, ColumnarValue, Expr, ExprSchemable, LogicalPlan, Operator, Projection, ReturnFieldArgs,
    ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, Window, cast, lit,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::physical_expr_common::datum::apply;
use perfql_base::integers::WIDE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Step {
    Add,
    Subtract,
    Multiply,
    /// From a wide sum to the type of the second argument.
    Narrow,
}

pub fn functions() -> Vec<Arc<ScalarUDF>> {
    [Step::Add, Step::Subtract, Step::Multiply, Step::Narrow].map(function).into()
}

fn function(step: Step) -> Arc<ScalarUDF> {
    Arc::new(ScalarUDF::new_from_impl(Checked { step, signature: Signature::any(2, Volatility::Immutable) }))
}

/// It runs after type coercion, when both operands have one type.
#[derive(Debug)]
pub struct CheckOverflow;

impl AnalyzerRule for CheckOverflow {
    fn name(&self) -> &str {
        "check_overflow"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        Ok(plan.transform_up_with_subqueries(|node| check_operators(node)?.transform_data(widen_sums))?.data)
    }
}

fn check_operators(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let (schema, names) = (merge_schema(&node.inputs()), NamePreserver::new(&node));
    node.map_expressions(|expr| {
        let name = names.save(&expr);
        Ok(expr.transform_up(|part| checked(part, &schema))?.update_data(|expr| name.restore(expr)))
    })
}

/// The same checks for a constant that is worked out apart from any plan. Its types must have been coerced.
pub fn with_overflow_checks(constant: Expr) -> Result<Expr> {
    Ok(constant.transform_up(|part| checked(part, &DFSchema::empty()))?.data)
}

fn checked(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let integer_type = |operand: &Expr| operand.get_type(schema).ok().filter(DataType::is_integer);
    Ok(match expr {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: op @ (Operator::Plus | Operator::Minus | Operator::Multiply),
            right,
        }) if integer_type(&right).is_some_and(|kind| integer_type(&left) == Some(kind)) => {
            let step = match op {
                Operator::Plus => Step::Add,
                Operator::Minus => Step::Subtract,
                _ => Step::Multiply,
            };
            Transformed::yes(function(step).call(vec![*left, *right]))
        }
        Expr::Negative(operand) if integer_type(&operand).is_some() => {
            let zero = lit(ScalarValue::new_zero(&operand.get_type(schema)?)?);
            Transformed::yes(function(Step::Subtract).call(vec![zero, *operand]))
        }
        other => Transformed::no(other),
    })
}

/// Adds integers up in 128 bits, and narrows each sum afterwards.
fn widen_sums(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let (input, mut calls) = match &node {
        LogicalPlan::Aggregate(aggregate) => (&aggregate.input, aggregate.aggr_expr.clone()),
        LogicalPlan::Window(window) => (&window.input, window.window_expr.clone()),
        _ => return Ok(Transformed::no(node)),
    };
    let mut has_sums = false;
    for call in &mut calls {
        let name = call.schema_name().to_string();
        if let Some(summed) = summed_value(call)
            && summed.get_type(input.schema())?.is_integer()
        {
            *summed = cast(summed.clone(), WIDE);
            *call = call.clone().unalias().alias(name);
            has_sums = true;
        }
    }
    let wide = match &node {
        LogicalPlan::Aggregate(aggregate) if has_sums => {
            LogicalPlan::Aggregate(Aggregate::try_new(Arc::clone(input), aggregate.group_expr.clone(), calls)?)
        }
        LogicalPlan::Window(_) if has_sums => LogicalPlan::Window(Window::try_new(calls, Arc::clone(input))?),
        _ => return Ok(Transformed::no(node)),
    };
    let mut columns = Vec::new();
    for ((qualifier, field), expected) in wide.schema().iter().zip(node.schema().fields()) {
        let column = Expr::from((qualifier, field));
        columns.push(if *field.data_type() == WIDE && expected.data_type().is_integer() {
            let like = lit(ScalarValue::new_zero(expected.data_type())?);
            function(Step::Narrow).call(vec![column, like]).alias_qualified(qualifier.cloned(), field.name())
        } else {
            column
        });
    }
    Ok(Transformed::yes(LogicalPlan::Projection(Projection::try_new(columns, Arc::new(wide))?)))
}

fn summed_value(call: &mut Expr) -> Option<&mut Expr> {
    match call {
        Expr::Alias(alias) => summed_value(&mut alias.expr),
        Expr::AggregateFunction(call) if call.func.name() == "sum" => call.params.args.first_mut(),
        Expr::WindowFunction(call) => match &call.fun {
            WindowFunctionDefinition::AggregateUDF(function) if function.name() == "sum" => {
                call.params.args.first_mut()
            }
            _ => None,
        },
        _ => None,
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Checked {
    step: Step,
    signature: Signature,
}

fn overflow(what: &str) -> DataFusionError {
    exec_datafusion_err!("integer overflow in {what}; cast a value to DECIMAL(38, 0) or DOUBLE first")
}

impl ScalarUDFImpl for Checked {
    fn name(&self) -> &str {
        match self.step {
            Step::Add => "checked_add",
            Step::Subtract => "checked_subtract",
            Step::Multiply => "checked_multiply",
            Step::Narrow => "checked_sum",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[1].clone())
    }

    /// The plan around it already knows whether the operator could give NULL.
    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        let is_nullable = call.arg_fields.iter().any(|field| field.is_nullable());
        Ok(Arc::new(Field::new(self.name(), call.arg_fields[1].data_type().clone(), is_nullable)))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let kernel: fn(&dyn Datum, &dyn Datum) -> Result<ArrayRef, ArrowError> = match self.step {
            Step::Add => numeric::add,
            Step::Subtract => numeric::sub,
            Step::Multiply => numeric::mul,
            Step::Narrow => {
                let strictly = CastOptions { safe: false, ..CastOptions::default() };
                let sums = cast_with_options(&call.args[0].to_array(call.number_rows)?, call.return_type(), &strictly);
                return sums.map(ColumnarValue::Array).map_err(|_| overflow("sum"));
            }
        };
        apply(&call.args[0], &call.args[1], kernel).map_err(|error| {
            if let DataFusionError::ArrowError(cause, _) = error.find_root()
                && let ArrowError::ArithmeticOverflow(detail) = &**cause
            {
                return overflow(detail.rsplit(": ").next().unwrap_or_default());
            }
            error
        })
    }
}
