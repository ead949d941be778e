//! The keys and values of folders named `key=value`.

use crate::entry::Entry;

/// How Hive, Spark and DuckDB write NULL.
const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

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
    let escape = |c: char| match c {
        '/' | '%' | '*' | '?' | '[' | '\0'..'\x20' => format!("%{:02X}", c as u8),
        _ => c.into(),
    };
    format!("{key}={}", value.map_or(NULL.into(), |value| value.chars().map(escape).collect::<String>()))
}

fn unescaped(text: &str) -> String {
    let mut parts = text.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let digits = part.get(..2).filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
        match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([byte].into_iter().chain(part[2..].bytes())),
            None => bytes.extend(format!("%{part}").bytes()),
        }
    }
    String::from_utf8(bytes).unwrap_or_else(|_| text.into())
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
