//! Exact arithmetic on columns of signed and unsigned 64-bit integers, done in 128 bits.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array, Float64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type};

use crate::{Result, fail, failure};

/// The type that holds every integer that a query can have.
pub const WIDE: DataType = DataType::Decimal128(38, 0);
const WIDE_MAX: i128 = 10i128.pow(38) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// Towards zero.
    Divide,
    FloorDivide,
    CeilDivide,
    TruncateDivide,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
}

impl Operation {
    /// Whether it rounds a quotient, and so takes any numbers.
    pub fn rounds(self) -> bool {
        matches!(self, Self::FloorDivide | Self::CeilDivide | Self::TruncateDivide)
    }

    /// `None` for a division by zero.
    fn of_integers(self, left: i128, right: i128) -> Result<Option<i128>> {
        let is_division = self == Self::Divide || self.rounds();
        if is_division && right == 0 {
            return Ok(None);
        }
        let is_inexact = || left % right != 0;
        let is_negative = (left < 0) != (right < 0);
        Ok(Some(match self {
            Self::Divide | Self::TruncateDivide => left / right,
            Self::FloorDivide => left / right - i128::from(is_inexact() && is_negative),
            Self::CeilDivide => left / right + i128::from(is_inexact() && !is_negative),
            Self::And => left & right,
            Self::Or => left | right,
            Self::Xor => left ^ right,
            Self::ShiftLeft | Self::ShiftRight if right < 0 => fail!("cannot shift by {right} bits"),
            Self::ShiftRight => left >> right.min((i128::BITS - 1).into()),
            Self::ShiftLeft if left == 0 => 0,
            Self::ShiftLeft => {
                let factor = u32::try_from(right).ok().and_then(|bits| 2i128.checked_pow(bits));
                let shifted = factor.and_then(|factor| left.checked_mul(factor));
                shifted.ok_or_else(|| failure!("integer overflow in shifting {left} by {right} bits"))?
            }
        }))
    }

    fn of_doubles(self, left: f64, right: f64) -> Option<f64> {
        let round = match self {
            Self::FloorDivide => f64::floor,
            Self::CeilDivide => f64::ceil,
            _ => f64::trunc,
        };
        (right != 0.0).then(|| round(left / right))
    }
}

/// Both operands are integers, or both are doubles. It fails where `result` cannot hold a value exactly.
pub fn calculate(operation: Operation, left: &ArrayRef, right: &ArrayRef, result: &DataType) -> Result<ArrayRef> {
    if let (Some(left), Some(right)) = (left.as_primitive_opt::<Float64Type>(), right.as_primitive_opt::<Float64Type>())
    {
        let values = left.iter().zip(right).map(|(left, right)| operation.of_doubles(left?, right?));
        return Ok(Arc::new(values.collect::<Float64Array>()));
    }
    let fits = |value: i128| match result {
        DataType::Int64 => i64::try_from(value).is_ok(),
        DataType::UInt64 => u64::try_from(value).is_ok(),
        DataType::Float64 => value as f64 as i128 == value,
        _ => (-WIDE_MAX..=WIDE_MAX).contains(&value),
    };
    let (left, right) = (cast(left, &WIDE)?, cast(right, &WIDE)?);
    let calculate = |operands: (Option<i128>, Option<i128>)| {
        let (Some(left), Some(right)) = operands else { return Ok(None) };
        match operation.of_integers(left, right)? {
            Some(value) if !fits(value) && result.is_floating() => {
                fail!("a DOUBLE cannot hold {value} exactly; divide with //")
            }
            Some(value) if !fits(value) => {
                fail!("integer overflow: the result is {value}; cast the left side to DECIMAL(38, 0) first")
            }
            value => Ok(value),
        }
    };
    let pairs = left.as_primitive::<Decimal128Type>().iter().zip(right.as_primitive::<Decimal128Type>());
    Ok(cast(&pairs.map(calculate).collect::<Result<Decimal128Array>>()?.with_data_type(WIDE), result)?)
}
