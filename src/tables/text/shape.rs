//! The narrowest type that holds some values exactly.

use std::fmt;

use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use perfql_base::integers::WIDE;
use serde::de::{Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Shape {
    /// No value has been seen.
    #[default]
    Null,
    Boolean,
    Integer {
        min: i128,
        max: i128,
    },
    Float,
    Date,
    Timestamp,
    Text,
    List(Box<Shape>),
    /// In the order in which the fields first appear.
    Struct(Vec<(String, Shape)>),
    /// Values that have no type in common.
    Mixed,
}

impl Shape {
    pub fn integer(value: i128) -> Self {
        Self::Integer { min: value, max: value }
    }

    pub fn is_number(&self) -> bool {
        matches!(self, Self::Integer { .. } | Self::Float)
    }

    /// Whether it, or any part of it, is mixed.
    pub fn is_mixed(&self) -> bool {
        match self {
            Self::List(item) => item.is_mixed(),
            Self::Struct(fields) => fields.iter().any(|(_, field)| field.is_mixed()),
            other => *other == Self::Mixed,
        }
    }

    /// The keys that lead to its first part that is mixed.
    pub fn mixed_key(&self) -> Option<String> {
        match self {
            Self::List(item) => item.mixed_key(),
            Self::Struct(fields) => {
                let (name, field) = fields.iter().find(|(_, field)| field.is_mixed())?;
                Some(field.mixed_key().map_or(name.clone(), |inner| format!("{name}.{inner}")))
            }
            _ => None,
        }
    }

    /// Makes it hold the values of `other` too.
    pub fn widen(&mut self, other: Self) {
        match (&mut *self, other) {
            (_, Self::Null) | (Self::Float, Self::Integer { .. }) | (Self::Timestamp, Self::Date) => {}
            (Self::Null, wider)
            | (Self::Integer { .. }, wider @ Self::Float)
            | (Self::Date, wider @ Self::Timestamp) => *self = wider,
            (Self::Integer { min, max }, Self::Integer { min: other_min, max: other_max }) => {
                (*min, *max) = (other_min.min(*min), other_max.max(*max));
            }
            (Self::List(item), Self::List(other_item)) => item.widen(*other_item),
            (Self::Struct(fields), Self::Struct(other_fields)) => {
                for (position, (name, shape)) in other_fields.into_iter().enumerate() {
                    field_named(fields, name, position).widen(shape);
                }
            }
            (own, other) if *own == other => {}
            _ => *self = Self::Mixed,
        }
    }

    pub fn data_type(&self) -> DataType {
        match self {
            Self::Null => DataType::Null,
            Self::Boolean => DataType::Boolean,
            Self::Integer { min, max } if i64::try_from(*min).is_ok() && i64::try_from(*max).is_ok() => DataType::Int64,
            Self::Integer { min, max } if *min >= 0 && u64::try_from(*max).is_ok() => DataType::UInt64,
            Self::Integer { .. } => WIDE,
            Self::Float => DataType::Float64,
            Self::Date => DataType::Date32,
            Self::Timestamp => DataType::Timestamp(TimeUnit::Nanosecond, None),
            Self::Text | Self::Mixed => DataType::Utf8,
            Self::List(item) => DataType::new_list(item.data_type(), true),
            Self::Struct(fields) => DataType::Struct(
                fields.iter().map(|(name, shape)| Field::new(name, shape.data_type(), true)).collect::<Fields>(),
            ),
        }
    }
}

/// It is added if it is new. Rows mostly have their keys in one order, so `likely_position` is tried first.
fn field_named(fields: &mut Vec<(String, Shape)>, name: String, likely_position: usize) -> &mut Shape {
    let found = match fields.get(likely_position) {
        Some((own, _)) if *own == name => Some(likely_position),
        _ => fields.iter().position(|(own, _)| *own == name),
    };
    let position = found.unwrap_or_else(|| {
        fields.push((name, Shape::Null));
        fields.len() - 1
    });
    &mut fields[position].1
}

/// The shape of one JSON value.
impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        let mut shape = Self::Null;
        Widen(&mut shape).deserialize(value)?;
        Ok(shape)
    }
}

/// Widens a shape by a JSON value as that is parsed, so that an array of any length takes no memory.
struct Widen<'a>(&'a mut Shape);

impl Widen<'_> {
    fn by<E>(self, shape: Shape) -> Result<(), E> {
        self.0.widen(shape);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Widen<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<(), D::Error> {
        value.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Widen<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        self.by(Shape::Boolean)
    }

    fn visit_i64<E>(self, value: i64) -> Result<(), E> {
        self.by(Shape::integer(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<(), E> {
        self.by(Shape::integer(value.into()))
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        self.by(Shape::Float)
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        self.by(Shape::Text)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let mut item = Shape::Null;
        while items.next_element_seed(Widen(&mut item))?.is_some() {}
        self.by(Shape::List(Box::new(item)))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.0.widen(Shape::Struct(Vec::new()));
        let mut unused = Vec::new();
        let fields = if let Shape::Struct(fields) = self.0 { fields } else { &mut unused };
        let mut position = 0;
        while let Some(name) = entries.next_key()? {
            entries.next_value_seed(Widen(field_named(fields, name, position)))?;
            position += 1;
        }
        Ok(())
    }
}
