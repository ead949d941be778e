//! Functions of text: `hex`, `demangle`, `syscall_name`, `len`, `string_split` and `regexp_extract`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use arrow::compute::cast;
use arrow::compute::kernels::length::length;
use arrow::datatypes::{DataType, Int64Type};
use perfql_base::texts;

use super::scalar::Scalar;
use crate::declaration::{Function, Implementation};
use crate::error::external;

pub static HEX: Function = Function {
    usage: "hex(value)",
    description: "An integer as `0x` and hex digits, a negative one in 64-bit two's complement. Bytes give their digits.",
    example: "SELECT hex(0x401000 + 16)",
    implementation: Implementation::Scalar(|name| {
        let coerce = |types: &[DataType]| match types {
            [DataType::Binary | DataType::LargeBinary | DataType::BinaryView] => Some(vec![DataType::Binary]),
            [DataType::Decimal128(_, 0) | DataType::Null] => Some(vec![DataType::Decimal128(38, 0)]),
            [kind] if kind.is_unsigned_integer() => Some(vec![DataType::UInt64]),
            [kind] if kind.is_integer() => Some(vec![DataType::Int64]),
            _ => None,
        };
        let evaluate = |arguments: &[ArrayRef]| Ok(texts::hex(&arguments[0]));
        Scalar { name, takes: "an integer or bytes", coerce, returns: DataType::Utf8, evaluate }.build()
    }),
};

pub static DEMANGLE: Function = Function {
    usage: "demangle(name)",
    description: "The readable form of a C++ or Rust symbol. Any other name is unchanged.",
    example: "SELECT demangle('_ZN2ns3addEii')",
    implementation: Implementation::Scalar(|name| {
        Scalar {
            name,
            takes: "text",
            coerce: |types| {
                matches!(types, [kind] if kind.is_string() || kind.is_null()).then(|| vec![DataType::Utf8View])
            },
            returns: DataType::Utf8,
            evaluate: |arguments| Ok(texts::demangled(arguments[0].as_string_view())),
        }
        .build()
    }),
};

pub static SYSCALL_NAME: Function = Function {
    usage: "syscall_name(number)",
    description: "The name of a system call on this machine's architecture, as for `fields.id` of `raw_syscalls`. NULL if there is none.",
    example: "SELECT syscall_name(1)",
    implementation: Implementation::Scalar(|name| {
        Scalar {
            name,
            takes: "an integer",
            coerce: |types| {
                matches!(types, [kind] if kind.is_integer() || kind.is_null()).then(|| vec![DataType::Int64])
            },
            returns: DataType::Utf8,
            evaluate: |arguments| {
                let numbers = arguments[0].as_primitive::<Int64Type>().iter();
                Ok(Arc::new(numbers.map(|number| perfql_linux::system_calls::name(number?)).collect::<StringArray>()))
            },
        }
        .build()
    }),
};

fn is_text(kind: &DataType) -> bool {
    kind.is_string() || kind.is_null() || matches!(kind, DataType::Dictionary(_, values) if values.is_string())
}

pub static LEN: Function = Function {
    usage: "len(value)",
    description: "The number of items in a list, of characters in a text, or of bytes. `length` is the same.",
    example: "SELECT len(['parse', 'main']), length('main')",
    implementation: Implementation::Scalar(|name| {
        let coerce = |types: &[DataType]| match types {
            [list @ (DataType::List(_) | DataType::LargeList(_) | DataType::FixedSizeList(..))] => {
                Some(vec![list.clone()])
            }
            [bytes] if bytes.is_binary() => Some(vec![bytes.clone()]),
            [other] if !other.is_nested() => Some(vec![DataType::Utf8View]),
            _ => None,
        };
        let evaluate = |arguments: &[ArrayRef]| match arguments[0].as_string_view_opt() {
            Some(texts) => Ok(texts::character_counts(texts)),
            None => Ok(cast(&length(&arguments[0])?, &DataType::Int64)?),
        };
        Scalar { name, takes: "a list, a text or bytes", coerce, returns: DataType::Int64, evaluate }.build()
    }),
};

pub static STRING_SPLIT: Function = Function {
    usage: "string_split(text, separator)",
    description: "The parts of a text, as a list. An empty separator gives its characters.",
    example: "SELECT string_split('main;parse', ';')",
    implementation: Implementation::Scalar(|name| {
        Scalar {
            name,
            takes: "a text and a separator",
            coerce: |types| (types.len() == 2 && types.iter().all(is_text)).then(|| vec![DataType::Utf8View; 2]),
            returns: DataType::new_list(DataType::Utf8, true),
            evaluate: |arguments| Ok(texts::split(arguments[0].as_string_view(), arguments[1].as_string_view())),
        }
        .build()
    }),
};

pub static REGEXP_EXTRACT: Function = Function {
    usage: "regexp_extract(text, pattern [, group])",
    description: "The first match of a regular expression, or one of its groups. It is empty where nothing matches.",
    example: r"SELECT regexp_extract('std::sort', '^(\w+)::', 1)",
    implementation: Implementation::Scalar(|name| {
        let coerce = |types: &[DataType]| {
            let (texts, group) = types.split_at_checked(2)?;
            let fits = texts.iter().all(is_text) && group.len() <= 1 && group.iter().all(DataType::is_integer);
            fits.then(|| [DataType::Utf8View, DataType::Utf8View, DataType::Int64][..types.len()].to_vec())
        };
        let evaluate = |arguments: &[ArrayRef]| {
            let whole_match = || Int64Array::from_value(0, arguments[0].len());
            let groups = arguments.get(2).map_or_else(whole_match, |groups| groups.as_primitive().clone());
            let parts = texts::extract(arguments[0].as_string_view(), arguments[1].as_string_view(), &groups);
            parts.map_err(|error| external(error.within("regexp_extract")))
        };
        Scalar { name, takes: "a text, a pattern and a group's number", coerce, returns: DataType::Utf8, evaluate }
            .build()
    }),
};
