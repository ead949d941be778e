//! Floating-point arithmetic on bit patterns, as x86 does it with the usual rounding and with subnormals.

use crate::term::{mask, signed};

/// Those with one operand take it twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FloatOp {
    Add,
    Sub,
    Mul,
    Div,
    Sqrt,
    /// Its second operand holds the other factor, and above that the addend. Each flag negates a side of the sum.
    MultiplyAdd {
        minus_product: bool,
        minus_addend: bool,
    },
    /// To the other precision.
    Convert,
    FromInteger,
    /// To an integer, towards zero.
    Truncate,
}

pub fn decode(bits: u128, width: u32) -> f64 {
    if width == 32 { f32::from_bits(bits as u32).into() } else { f64::from_bits(bits as u64) }
}

pub fn encode(value: f64, width: u32) -> u128 {
    if width == 32 { (value as f32).to_bits().into() } else { value.to_bits().into() }
}

pub fn infinity(width: u32) -> u128 {
    encode(f64::INFINITY, width)
}

impl FloatOp {
    /// Takes operands of `from` bits to a result of `to` bits. Rounding a double's result gives the float's, unless it is fused.
    pub fn apply(self, a: u128, b: u128, from: u32, to: u32) -> u128 {
        let (b, c) = (b & mask(from), b >> from);
        let [x, y, z] = [a, b, c].map(|bits| decode(bits, from));
        let (sign, quiet) = (1u128 << (to - 1), 1u128 << if to == 32 { 22 } else { 51 });
        let result = match self {
            Self::FromInteger if to == 32 => return (signed(a, from) as f32).to_bits().into(),
            Self::FromInteger => signed(a, from) as f64,
            Self::Truncate => return if x.abs() < sign as f64 { x as i128 as u128 & mask(to) } else { sign },
            Self::Convert => return encode(x, to),
            // Rust leaves open which NaN comes out.
            _ if x.is_nan() => return a | quiet,
            _ if y.is_nan() => return b | quiet,
            _ if z.is_nan() => return c | quiet,
            Self::MultiplyAdd { minus_product, minus_addend } => {
                let (x, z) = (if minus_product { -x } else { x }, if minus_addend { -z } else { z });
                if to == 32 { (x as f32).mul_add(y as f32, z as f32).into() } else { x.mul_add(y, z) }
            }
            Self::Add => x + y,
            Self::Sub => x - y,
            Self::Mul => x * y,
            Self::Div => x / y,
            Self::Sqrt => x.sqrt(),
        };
        if result.is_nan() { sign | infinity(to) | quiet } else { encode(result, to) }
    }
}
