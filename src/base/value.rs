//! A constant, as a call spelled it.

use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Boolean(bool),
    /// Wide enough for signed and unsigned 64-bit values.
    Integer(i128),
    Double(f64),
    Float(f32),
    Text(String),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Struct(Vec<(String, Value)>),
}

impl Value {
    /// The items of a list. Any other value stands for a list of one.
    pub fn items(&self) -> &[Value] {
        match self {
            Self::List(items) => items,
            one => std::slice::from_ref(one),
        }
    }

    /// The bytes of text or of a binary value, without a copy. Anything else has none.
    pub fn contents(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Bytes(bytes) => bytes,
            _ => &[],
        }
    }

    /// A number, text or bytes as it lies in memory; text ends in a NUL. Anything else has none.
    pub fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Integer(number) => (*number as i64).to_le_bytes().into(),
            Self::Double(number) => number.to_le_bytes().into(),
            Self::Float(number) => number.to_le_bytes().into(),
            Self::Text(text) => [text.as_bytes(), &[0]].concat(),
            Self::Bytes(bytes) => bytes.clone(),
            _ => Vec::new(),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("NULL"),
            Self::Boolean(value) => value.fmt(f),
            Self::Integer(value) => value.fmt(f),
            Self::Double(value) => write!(f, "{value:?}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Text(text) => write!(f, "'{}'", text.replace('\'', "''")),
            Self::Bytes(bytes) => write!(f, "X'{}'", bytes.iter().map(|b| format!("{b:02x}")).collect::<String>()),
            Self::List(items) => write!(f, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(", ")),
            Self::Struct(fields) => {
                let fields: Vec<_> = fields.iter().map(|(name, value)| format!("{name}: {value}")).collect();
                write!(f, "{{{}}}", fields.join(", "))
            }
        }
    }
}
