//! Functions over columns of text. They are here, and not with their declarations, to be optimized for speed.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, ListBuilder, StringArray, StringBuilder, StringViewArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{Decimal128Type, Int64Type, UInt64Type};
use perfql_binary::{build_id_text, demangle};
use regex::Regex;
use rustc_hash::FxHashMap;

use crate::{Result, fail, failure};

pub fn character_counts(texts: &StringViewArray) -> ArrayRef {
    Arc::new(texts.iter().map(|text| Some(text?.chars().count() as i64)).collect::<Int64Array>())
}

/// `0x` and the hex digits of integers, or the digits of bytes. A negative integer is in two's complement.
pub fn hex(values: &ArrayRef) -> ArrayRef {
    let texts = if let Some(numbers) = values.as_primitive_opt::<UInt64Type>() {
        hex_of_words(numbers.values().iter().copied(), numbers.nulls())
    } else if let Some(numbers) = values.as_primitive_opt::<Int64Type>() {
        hex_of_words(numbers.values().iter().map(|number| number.cast_unsigned()), numbers.nulls())
    } else if let Some(numbers) = values.as_primitive_opt::<Decimal128Type>() {
        let text = |wide: i128| i64::try_from(wide).map_or_else(|_| format!("{wide:#x}"), |n| format!("{n:#x}"));
        numbers.iter().map(|number| number.map(text)).collect()
    } else {
        values.as_binary::<i32>().iter().map(|bytes| bytes.map(build_id_text)).collect()
    };
    Arc::new(texts)
}

fn hex_of_words(words: impl Iterator<Item = u64> + Clone, nulls: Option<&NullBuffer>) -> StringArray {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    let length = |word: u64| "0x".len() + word.checked_ilog2().map_or(1, |bit| bit as usize / 4 + 1);
    let offsets = OffsetBuffer::<i32>::from_lengths(words.clone().map(length));
    let mut bytes = vec![b'0'; offsets[offsets.len() - 1] as usize];
    for (mut word, bounds) in words.zip(offsets.windows(2)) {
        let text = &mut bytes[bounds[0] as usize..bounds[1] as usize];
        text[1] = b'x';
        for digit in text[2..].iter_mut().rev() {
            *digit = DIGITS[word as usize % DIGITS.len()];
            word >>= 4;
        }
    }
    StringArray::new(offsets, bytes.into(), nulls.cloned())
}

/// Each distinct name of a batch is demangled once.
pub fn demangled(names: &StringViewArray) -> ArrayRef {
    let (mut known, mut texts) = (FxHashMap::default(), StringBuilder::new());
    for name in names {
        texts.append_option(name.map(|name| known.entry(name).or_insert_with(|| demangle(name))));
    }
    Arc::new(texts.finish())
}

/// The parts between separators. An empty separator gives the characters, and a NULL one the whole text.
pub fn split(texts: &StringViewArray, separators: &StringViewArray) -> ArrayRef {
    let mut lists = ListBuilder::new(StringBuilder::new());
    for (text, separator) in texts.iter().zip(separators) {
        match (text, separator) {
            (None, _) => lists.append_null(),
            (Some(text), None) => lists.append_value([Some(text)]),
            (Some(text), Some("")) => lists.append_value(text.split_inclusive(|_| true).map(Some)),
            (Some(text), Some(separator)) => lists.append_value(text.split(separator).map(Some)),
        }
    }
    Arc::new(lists.finish())
}

/// A group of the first match, where group 0 is all of it. It is empty where nothing matches.
pub fn extract(texts: &StringViewArray, patterns: &StringViewArray, groups: &Int64Array) -> Result<ArrayRef> {
    let mut compiled: Option<Regex> = None;
    let mut parts = Vec::with_capacity(groups.len());
    for ((text, pattern), group) in texts.iter().zip(patterns).zip(groups) {
        let (Some(text), Some(pattern), Some(group)) = (text, pattern, group) else {
            parts.push(None);
            continue;
        };
        let regex = match compiled.take() {
            Some(regex) if regex.as_str() == pattern => regex,
            _ => Regex::new(pattern).map_err(|error| failure!("{error}"))?,
        };
        let Some(group) = usize::try_from(group).ok().filter(|group| *group < regex.captures_len()) else {
            fail!("'{pattern}' has no group {group}")
        };
        parts.push(Some(regex.captures(text).and_then(|found| found.get(group)).map_or("", |part| part.as_str())));
        compiled = Some(regex);
    }
    Ok(Arc::new(StringArray::from(parts)))
}
