//! A tracepoint's own fields: where its format text says that they are, and their values in a sample's payload.

use rustc_hash::FxHashMap;

use crate::cursor::Cursor;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceField {
    pub name: String,
    pub kind: FieldKind,
    pub offset: usize,
    pub size: usize,
    storage: Storage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldKind {
    Integer(IntegerType),
    Text,
    /// Anything else that is no integer is an array of bytes.
    Array(IntegerType),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IntegerType {
    pub size: usize,
    pub is_signed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Storage {
    InPlace,
    /// The field is two halves: where the value is in the payload, and its length.
    Dynamic,
    /// The same, counted from the end of the field.
    Relative,
}

const BYTE: IntegerType = IntegerType { size: 1, is_signed: false };

impl IntegerType {
    fn of_size(size: usize, is_signed: bool) -> Option<Self> {
        [1, 2, 4, 8].contains(&size).then_some(Self { size, is_signed })
    }

    /// The items of a dynamic array have only their type's name to tell their size.
    fn named(name: &str, is_signed: bool) -> Option<Self> {
        let size = match name.trim_start_matches('_').rsplit(' ').next()? {
            "u16" | "s16" | "uint16_t" | "int16_t" | "short" => 2,
            "u32" | "s32" | "uint32_t" | "int32_t" | "int" | "unsigned" | "pid_t" => 4,
            "u64" | "s64" | "uint64_t" | "int64_t" | "long" | "size_t" => 8,
            _ => return None,
        };
        Some(Self { size, is_signed })
    }

    /// The little-endian values in some bytes.
    pub fn values(self, bytes: &[u8]) -> impl Iterator<Item = i128> {
        bytes.chunks_exact(self.size).map(move |bytes| {
            let is_negative = self.is_signed && bytes[self.size - 1] >= 0x80;
            let mut wide = [if is_negative { 0xff } else { 0 }; 16];
            wide[..self.size].copy_from_slice(bytes);
            i128::from_le_bytes(wide)
        })
    }
}

impl TraceField {
    /// From a line such as `field:char comm[16]; offset:8; size:16; signed:0;`.
    fn parse(line: &str) -> Option<Self> {
        let part = |key: &str| line.split(';').find_map(|part| part.trim().strip_prefix(key));
        let (offset, size) = (part("offset:")?.parse().ok()?, part("size:")?.parse().ok()?);
        let is_signed = part("signed:") == Some("1");
        let declaration = part("field:")?.trim();
        let (declaration, length) = match declaration.strip_suffix(']').and_then(|rest| rest.rsplit_once('[')) {
            Some((declaration, length)) => (declaration, Some(length)),
            None => (declaration, None),
        };
        let (type_name, name) = declaration.rsplit_once([' ', '*'])?;
        let (storage, type_name) = match type_name.split_once(' ') {
            Some(("__data_loc", rest)) => (Storage::Dynamic, rest),
            Some(("__rel_loc", rest)) => (Storage::Relative, rest),
            _ => (Storage::InPlace, type_name),
        };
        let type_name = type_name.trim_end_matches("[]").trim_start_matches("const ").trim();
        let kind = if length.is_none() && storage == Storage::InPlace && size > 0 {
            IntegerType::of_size(size, is_signed).map_or(FieldKind::Array(BYTE), FieldKind::Integer)
        } else if type_name == "char" {
            FieldKind::Text
        } else {
            let by_length =
                length.and_then(|length| IntegerType::of_size(size.checked_div(length.parse().ok()?)?, is_signed));
            FieldKind::Array(by_length.or_else(|| IntegerType::named(type_name, is_signed)).unwrap_or(BYTE))
        };
        Some(Self { name: name.into(), kind, offset, size, storage })
    }

    /// Its bytes, unless the payload is too short. Those of a text end before its NUL.
    pub fn bytes<'a>(&self, payload: &'a [u8]) -> Option<&'a [u8]> {
        let rest = payload.get(self.offset..)?;
        let bytes = match self.storage {
            Storage::InPlace if self.size == 0 => rest,
            Storage::InPlace => rest.get(..self.size)?,
            Storage::Dynamic | Storage::Relative => {
                let place = Cursor(rest).u32()? as usize;
                let base = if self.storage == Storage::Relative { self.offset + size_of::<u32>() } else { 0 };
                payload.get(base + (place & 0xffff)..)?.get(..place >> 16)?
            }
        };
        if self.kind == FieldKind::Text { bytes.split(|byte| *byte == 0).next() } else { Some(bytes) }
    }
}

/// The fields in a `format` file of tracefs, without those that every tracepoint has.
pub fn fields_in_format(format: &[u8]) -> Vec<TraceField> {
    let text = String::from_utf8_lossy(format);
    let lines = text.lines().filter(|line| line.trim_start().starts_with("field:"));
    lines.filter_map(TraceField::parse).filter(|field| !field.name.starts_with("common_")).collect()
}

/// Adds the fields of each tracepoint in a recording's tracing data, by its id, up to any damage.
pub(crate) fn read_tracing_data(bytes: &[u8], by_id: &mut FxHashMap<u64, Vec<TraceField>>) -> Option<()> {
    fn skip_text(cursor: &mut Cursor) -> Option<()> {
        cursor.bytes(cursor.0.iter().position(|byte| *byte == 0)? as u64 + 1).map(drop)
    }
    fn file<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
        let size = cursor.u64()?;
        cursor.bytes(size)
    }
    let mut add_formats = |cursor: &mut Cursor| {
        for _ in 0..cursor.u32()? {
            let format = file(cursor)?;
            let id = String::from_utf8_lossy(format).lines().find_map(|line| line.strip_prefix("ID: ")?.parse().ok());
            by_id.extend(id.map(|id| (id, fields_in_format(format))));
        }
        Some(())
    };
    // The magic and version; then the byte order, the size of a long, and the size of a page.
    let cursor = &mut Cursor(bytes);
    skip_text(cursor)?;
    cursor.bytes(1 + 1 + 4)?;
    for _header in ["header_page", "header_event"] {
        skip_text(cursor)?;
        file(cursor)?;
    }
    // ftrace's own events, and then those of each system.
    add_formats(cursor)?;
    for _ in 0..cursor.u32()? {
        skip_text(cursor)?;
        add_formats(cursor)?;
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_field_is_found_and_a_short_payload_gives_none() {
        let fields = fields_in_format(
            b"\tfield:int common_pid;\toffset:0;\tsize:4;\tsigned:1;
              \tfield:short delta;\toffset:0;\tsize:2;\tsigned:1;
              \tfield:const char *pointer;\toffset:0;\tsize:2;\tsigned:0;
              \tfield:char comm[4];\toffset:2;\tsize:4;\tsigned:0;
              \tfield:__data_loc char[] path;\toffset:6;\tsize:4;\tsigned:0;
              \tfield:__rel_loc u16[] ports;\toffset:10;\tsize:4;\tsigned:0;
              \tfield:__u8 address[sizeof(struct pair)];\toffset:0;\tsize:2;\tsigned:0;",
        );
        let payload = b"\xfe\xffab\0x\x0e\0\x03\0\x03\0\x04\0/a\0\x01\0\x02\x01";
        let shown = |field: &TraceField| match (field.kind, field.bytes(payload).unwrap()) {
            (FieldKind::Text, bytes) => format!("{} {}", field.name, String::from_utf8_lossy(bytes)),
            (FieldKind::Integer(kind) | FieldKind::Array(kind), bytes) => {
                format!("{} {:?}", field.name, Vec::from_iter(kind.values(bytes)))
            }
        };
        assert_eq!(
            Vec::from_iter(fields.iter().map(shown)),
            ["delta [-2]", "pointer [65534]", "comm ab", "path /a", "ports [1, 258]", "address [254, 255]"]
        );
        assert!(fields[3..5].iter().all(|field| field.bytes(&payload[..15]).is_none()));
    }
}
