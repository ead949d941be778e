//! The keys and values of folders named `key=value`.

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::entry::Entry;

/// How Hive, Spark and DuckDB write NULL.
const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// What a folder's name cannot hold, or a pattern would take for a wildcard.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'/').add(b'%').add(b'*').add(b'?').add(b'[');

pub fn is_folder_key(key: &str) -> bool {
    key.starts_with(char::is_alphabetic) && key.chars().all(|c| c.is_alphanumeric() || c == '_')
}

/// The key, in lower case, and the value of a folder's name.
pub fn parse(folder: &str) -> Option<(String, Option<String>)> {
    let (key, value) = folder.split_once('=')?;
    is_folder_key(key).then(|| (key.to_lowercase(), (value != NULL).then(|| unescaped(value))))
}

/// The name from which `parse` gives this key and value back.
pub fn folder_name(key: &str, value: Option<&str>) -> String {
    let Some(value) = value else { return format!("{key}={NULL}") };
    let mut name = format!("{key}=");
    for character in value.chars() {
        // Letters beyond ASCII stay readable, and take a third of the room that they would escaped.
        if character.is_ascii() {
            name.extend(utf8_percent_encode(character.encode_utf8(&mut [0]), ESCAPED));
        } else {
            name.push(character);
        }
    }
    name
}

fn unescaped(text: &str) -> String {
    percent_decode_str(text).decode_utf8().map_or_else(|_| text.into(), String::from)
}

impl Entry {
    /// Outermost first.
    pub fn folders(&self) -> impl Iterator<Item = (String, Option<String>)> {
        self.name.rsplit_once('/').unwrap_or_default().0.split('/').filter_map(parse)
    }

    /// `None` if it is in no such folder. Where it is in two, the inner one counts.
    pub fn folder(&self, key: &str) -> Option<Option<String>> {
        self.folders().filter(|(own, _)| own == key).last().map(|(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_value_survives_as_a_folders_name() {
        for value in [Some("a/b %41 é\n*"), Some(""), Some("x=y"), None] {
            assert_eq!(parse(&folder_name("day", value)), Some(("day".into(), value.map(String::from))));
        }
        assert_eq!(parse("Load=100%"), Some(("load".into(), Some("100%".into()))));
        assert_eq!([parse("plain"), parse("=a"), parse("a b=c")], [None, None, None]);
    }
}
