//! Arithmetic that means what it says: `/` is true division, dividing by zero is NULL, and integers stay exact.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::functions::core::expr_fn::nullif;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{Expr, ExprSchemable, ScalarUDF, cast, lit};
use sqlparser::ast::BinaryOperator;

use crate::integers::{self, Operation};
use crate::scalar::{Scalar, doubles};

#[derive(Debug)]
pub struct Arithmetic;

pub fn division() -> Arc<ScalarUDF> {
    let coerce = |types: &[DataType]| doubles(types, 2);
    Arc::new(
        Scalar { name: "divide", takes: "two numbers", coerce, returns: DataType::Float64, evaluate: divide }.build(),
    )
}

fn divide(operands: &[ArrayRef]) -> Result<ArrayRef> {
    Ok(perfql_base::ratios::divide(operands[0].as_primitive(), 1.0, operands[1].as_primitive()))
}

impl ExprPlanner for Arithmetic {
    fn plan_binary_op(&self, expr: RawBinaryExpr, schema: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        let kind = |operand: &Expr| operand.get_type(schema).ok();
        // An alias has no type yet.
        let is_number = |operand: &Expr| kind(operand).is_none_or(|kind| kind.is_numeric() || kind.is_null());
        let is_unsigned = |operand: &Expr| kind(operand).is_some_and(|kind| kind.is_unsigned_integer());
        let RawBinaryExpr { op, left, right } = expr;
        if let Some(operation) = integer_operation(&op) {
            return Ok(PlannerResult::Planned(integers::function(operation).call(vec![left, right])));
        }
        Ok(PlannerResult::Planned(match op {
            BinaryOperator::Divide if is_number(&left) && is_number(&right) => division().call(vec![left, right]),
            BinaryOperator::Modulo
                if is_number(&right) && !matches!(&right, Expr::Literal(value, _) if value.to_string() != "0") =>
            {
                left % nullif(right, lit(0))
            }
            BinaryOperator::Minus if is_unsigned(&left) && is_unsigned(&right) => {
                let exact = |operand| cast(operand, DataType::Decimal128(20, 0));
                exact(left) - exact(right)
            }
            _ => return Ok(PlannerResult::Original(RawBinaryExpr { op, left, right })),
        }))
    }
}

fn integer_operation(operator: &BinaryOperator) -> Option<Operation> {
    Some(match operator {
        BinaryOperator::DuckIntegerDivide => Operation::Divide,
        BinaryOperator::BitwiseAnd => Operation::And,
        BinaryOperator::BitwiseOr => Operation::Or,
        BinaryOperator::BitwiseXor | BinaryOperator::PGBitwiseXor | BinaryOperator::Xor => Operation::Xor,
        BinaryOperator::PGBitwiseShiftLeft => Operation::ShiftLeft,
        BinaryOperator::PGBitwiseShiftRight => Operation::ShiftRight,
        _ => return None,
    })
}
