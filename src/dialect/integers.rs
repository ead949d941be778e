//! Integer division and the bit operators, exact for any mix of signed and unsigned 64-bit values.
//!
//! DataFusion 55 has no `//`, casts an address to a signed integer before a bit operation, and lets a shift wrap.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{Result, exec_datafusion_err, plan_err};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};
pub use perfql_base::integers::Operation;
use perfql_base::integers::{WIDE, calculate};

/// Each with the name of its function, and how a statement writes it.
const OPERATIONS: [(Operation, &str, &str); 9] = [
    (Operation::Divide, "integer_divide", "//"),
    (Operation::FloorDivide, "floor_divide", "floor(a / b)"),
    (Operation::CeilDivide, "ceil_divide", "ceil(a / b)"),
    (Operation::TruncateDivide, "trunc_divide", "trunc(a / b)"),
    (Operation::And, "bitwise_and", "&"),
    (Operation::Or, "bitwise_or", "|"),
    (Operation::Xor, "bitwise_xor", "^"),
    (Operation::ShiftLeft, "shift_left", "<<"),
    (Operation::ShiftRight, "shift_right", ">>"),
];

fn spellings(operation: Operation) -> (&'static str, &'static str) {
    OPERATIONS.iter().find(|(own, ..)| *own == operation).map_or(("", ""), |(_, name, symbol)| (name, symbol))
}

pub fn name_of(operation: Operation) -> &'static str {
    spellings(operation).0
}

pub fn function(operation: Operation) -> Arc<ScalarUDF> {
    Arc::new(ScalarUDF::new_from_impl(Exact { operation, signature: Signature::user_defined(Volatility::Immutable) }))
}

pub fn functions() -> Vec<Arc<ScalarUDF>> {
    OPERATIONS.iter().map(|(operation, ..)| function(*operation)).collect()
}

/// DataFusion makes a DECIMAL of the sum of a signed and an unsigned integer.
pub fn is_whole(kind: &DataType) -> bool {
    kind.is_integer() || kind.is_null() || matches!(kind, DataType::Decimal128(_, 0))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Exact {
    operation: Operation,
    signature: Signature,
}

impl ScalarUDFImpl for Exact {
    fn name(&self) -> &str {
        name_of(self.operation)
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let widest = |kind: &DataType| match kind {
            DataType::UInt64 => DataType::UInt64,
            DataType::Decimal128(..) => WIDE,
            _ => DataType::Int64,
        };
        let is_number = |kind: &DataType| kind.is_numeric() || kind.is_null();
        match types {
            [left, right] if is_whole(left) && is_whole(right) => Ok(vec![widest(left), widest(right)]),
            [left, right] if self.operation.rounds() && is_number(left) && is_number(right) => {
                Ok(vec![DataType::Float64; 2])
            }
            _ if self.operation.rounds() => plan_err!("{} takes two numbers", spellings(self.operation).1),
            _ if self.operation == Operation::Divide => {
                plan_err!("// takes two integers; for others, write floor(a / b)")
            }
            _ => plan_err!("{} takes two integers", spellings(self.operation).1),
        }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        use DataType::{Float64, Int64, UInt64};
        Ok(match (self.operation, &types[0], &types[1]) {
            // As `floor` of any other number is.
            (operation, Int64 | Float64, _) if operation.rounds() => Float64,
            (operation, ..) if operation.rounds() => WIDE,
            (Operation::Divide | Operation::ShiftLeft | Operation::ShiftRight, left, _) => left.clone(),
            (_, left, right) if left == right => left.clone(),
            (Operation::And, UInt64, _) | (Operation::And, _, UInt64) => UInt64,
            _ => WIDE,
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [left, right] = [0, 1].map(|position| call.args[position].to_array(call.number_rows));
        let result = calculate(self.operation, &left?, &right?, call.return_type());
        let symbol = spellings(self.operation).1;
        result.map(ColumnarValue::Array).map_err(|error| exec_datafusion_err!("{symbol}: {error}"))
    }
}
