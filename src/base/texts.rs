//! Functions over columns of text. They are here, and not with their declarations, to be compiled with optimization.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, ListBuilder, StringArray, StringBuilder, StringViewArray};
use regex::Regex;

use crate::{Result, fail, failure};

pub fn character_counts(texts: &StringViewArray) -> ArrayRef {
    Arc::new(texts.iter().map(|text| Some(text?.chars().count() as i64)).collect::<Int64Array>())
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
