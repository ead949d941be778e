//! The column `fields`: the fields of several tracepoints as one struct, united by name.

use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, ListArray, StringViewArray, StructArray};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields};
use arrow::error::ArrowError;
use perfql_base::integers::WIDE;
use perfql_linux::system_calls::COMPAT_BASE;
use perfql_perfdata::{Event, Events, FieldKind, IntegerType, Sample, TraceField};

use super::schema::item;

fn type_of(kind: FieldKind) -> DataType {
    let of_integer = |IntegerType { size, is_signed }| match size == size_of::<u64>() && !is_signed {
        true => DataType::UInt64,
        false => DataType::Int64,
    };
    match kind {
        FieldKind::Integer(integer) => of_integer(integer),
        FieldKind::Array(integer) => DataType::List(item(of_integer(integer))),
        FieldKind::Text => DataType::Utf8View,
    }
}

/// Numbers stay exact, and a name that is of several kinds becomes text.
fn united(first: &DataType, second: &DataType) -> DataType {
    match (first, second) {
        _ if first == second => first.clone(),
        (DataType::List(first), DataType::List(second)) => {
            DataType::List(item(united(first.data_type(), second.data_type())))
        }
        _ if first.is_numeric() && second.is_numeric() => WIDE,
        _ => DataType::Utf8View,
    }
}

/// The members of the struct, in the order in which they first appear.
pub fn united_fields(all: impl IntoIterator<Item = TraceField>) -> Fields {
    let mut members: Vec<(String, DataType)> = Vec::new();
    for TraceField { name, kind, .. } in all {
        match members.iter_mut().find(|(known, _)| *known == name) {
            Some((_, data_type)) => *data_type = united(data_type, &type_of(kind)),
            None => members.push((name, type_of(kind))),
        }
    }
    members.into_iter().map(|(name, data_type)| Field::new(name, data_type, true)).collect()
}

/// Where the members of the struct are in each event's payload.
pub(super) struct FieldSources {
    /// For each member, and then for each event, the field that gives it.
    members: Vec<Vec<Option<TraceField>>>,
    /// For each event.
    has_any: Vec<bool>,
    /// For each event of `raw_syscalls`, the offset of the call's number.
    call_numbers: Vec<Option<usize>>,
}

/// The payloads of the rows of a batch.
#[derive(Default)]
pub(super) struct Payloads {
    /// For each row, its event if that has fields, and where its bytes end.
    rows: Vec<(Option<usize>, usize)>,
    bytes: Vec<u8>,
}

impl Payloads {
    pub fn push(&mut self, sources: &FieldSources, sample: &Sample, is_32_bit: impl FnOnce() -> bool) {
        let (event, start) = (sample.event, self.bytes.len());
        let payload = sources.has_any[event].then(|| sample.details().payload).flatten();
        self.bytes.extend(payload.unwrap_or_default());
        self.rows.push((payload.map(|_| event), self.bytes.len()));
        if let Some(offset) = sources.call_numbers[event]
            && let Some(number) = self.bytes[start..].get_mut(offset..).and_then(<[u8]>::first_chunk_mut)
            && (0..COMPAT_BASE).contains(&i64::from_le_bytes(*number))
            && is_32_bit()
        {
            *number = (i64::from_le_bytes(*number) + COMPAT_BASE).to_le_bytes();
        }
    }

    pub fn clear(&mut self) {
        self.rows.clear();
        self.bytes.clear();
    }

    fn iter(&self) -> impl Iterator<Item = Option<(usize, &[u8])>> {
        let starts = [0].into_iter().chain(self.rows.iter().map(|(_, end)| *end));
        self.rows.iter().zip(starts).map(|(&(event, end), start)| Some((event?, &self.bytes[start..end])))
    }
}

impl FieldSources {
    pub fn new(members: &Fields, events: &Events) -> Self {
        let sources = |member: &Arc<Field>| {
            let named = |fields: &[TraceField]| fields.iter().find(|field| field.name == *member.name()).cloned();
            events.list().iter().map(|event| named(&event.fields)).collect()
        };
        let members: Vec<Vec<_>> = members.iter().map(sources).collect();
        let has_any = |event: usize| members.iter().any(|by_event| by_event[event].is_some());
        let call_number = |event: &Event| {
            let number = event.fields.iter().find(|field| field.name == "id" && field.size == size_of::<i64>())?;
            event.name.starts_with("raw_syscalls:").then_some(number.offset)
        };
        Self {
            has_any: (0..events.list().len()).map(has_any).collect(),
            call_numbers: events.list().iter().map(call_number).collect(),
            members,
        }
    }

    pub fn column(&self, members: &Fields, payloads: &Payloads) -> Result<ArrayRef, ArrowError> {
        let mut columns = Vec::new();
        for (member, by_event) in members.iter().zip(&self.members) {
            let values = payloads.iter().map(|row| {
                let (event, payload) = row?;
                let field = by_event[event].as_ref()?;
                Some((field.kind, field.bytes(payload)?))
            });
            columns.push(member_column(member.data_type(), values)?);
        }
        let present = payloads.iter().map(|row| row.is_some()).collect();
        Ok(Arc::new(StructArray::try_new(members.clone(), columns, Some(present))?))
    }
}

fn numbers(values: impl Iterator<Item = Option<i128>>, data_type: &DataType) -> Result<ArrayRef, ArrowError> {
    cast(&values.collect::<Decimal128Array>().with_data_type(WIDE), data_type)
}

fn member_column<'a>(
    data_type: &DataType,
    values: impl Iterator<Item = Option<(FieldKind, &'a [u8])>>,
) -> Result<ArrayRef, ArrowError> {
    if let DataType::List(item) = data_type {
        let items_of = |(kind, bytes)| {
            if let FieldKind::Array(integer) = kind { Some(integer.values(bytes).collect()) } else { None }
        };
        let lists: Vec<Option<Vec<i128>>> = values.map(|value| items_of(value?)).collect();
        let ends = OffsetBuffer::from_lengths(lists.iter().map(|list| list.as_ref().map_or(0, Vec::len)));
        let items = numbers(lists.iter().flatten().flatten().map(|item| Some(*item)), item.data_type())?;
        let present = lists.iter().map(Option::is_some).collect();
        return Ok(Arc::new(ListArray::try_new(Arc::clone(item), ends, items, Some(present))?));
    } else if data_type.is_numeric() {
        let number =
            |(kind, bytes)| if let FieldKind::Integer(integer) = kind { integer.values(bytes).next() } else { None };
        return numbers(values.map(|value| number(value?)), data_type);
    }
    let text = |(kind, bytes): (FieldKind, &'a [u8])| match kind {
        FieldKind::Text => Some(String::from_utf8_lossy(bytes)),
        FieldKind::Integer(integer) => Some(integer.values(bytes).next()?.to_string().into()),
        FieldKind::Array(integer) => Some(format!("{:?}", Vec::from_iter(integer.values(bytes))).into()),
    };
    cast(&values.map(|value| text(value?)).collect::<StringViewArray>(), data_type)
}
