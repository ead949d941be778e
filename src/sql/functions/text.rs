//! `hex` and `demangle`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::datatypes::{DataType, Decimal128Type};
use datafusion::common::Result;
use perfql_base::demangle;

use super::scalar::Scalar;
use crate::declaration::{Function, Implementation};

pub static HEX: Function = Function {
    usage: "hex(value)",
    description: "An integer as `0x` and hex digits, a negative one in 64-bit two's complement. Bytes give their digits.",
    example: "SELECT hex(0x401000 + 16)",
    implementation: Implementation::Scalar(|name| {
        let coerce = |types: &[DataType]| match types {
            [DataType::Binary | DataType::LargeBinary | DataType::BinaryView] => Some(vec![DataType::Binary]),
            [DataType::Decimal128(_, 0) | DataType::Null] => Some(vec![DataType::Decimal128(38, 0)]),
            [kind] if kind.is_integer() => Some(vec![DataType::Decimal128(38, 0)]),
            _ => None,
        };
        Scalar { name, takes: "an integer or bytes", coerce, returns: DataType::Utf8, evaluate: hex }.build()
    }),
};

fn hex(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let of_bytes = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let of_number = |number: i128| i64::try_from(number).map_or_else(|_| format!("{number:#x}"), |n| format!("{n:#x}"));
    Ok(Arc::new(match arguments[0].as_binary_opt::<i32>() {
        Some(bytes) => bytes.iter().map(|bytes| bytes.map(of_bytes)).collect::<StringArray>(),
        None => arguments[0].as_primitive::<Decimal128Type>().iter().map(|number| number.map(of_number)).collect(),
    }))
}

pub static DEMANGLE: Function = Function {
    usage: "demangle(name)",
    description: "The readable form of a C++ or Rust symbol. Any other name is unchanged.",
    example: "SELECT demangle('_ZN2ns3addEii')",
    implementation: Implementation::Scalar(|name| {
        Scalar {
            name,
            takes: "text",
            coerce: |types| matches!(types, [kind] if kind.is_string() || kind.is_null()).then(|| vec![DataType::Utf8]),
            returns: DataType::Utf8,
            evaluate: |arguments| {
                let names = arguments[0].as_string::<i32>().iter();
                Ok(Arc::new(names.map(|name| name.map(demangle)).collect::<StringArray>()))
            },
        }
        .build()
    }),
};
