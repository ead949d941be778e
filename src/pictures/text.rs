//! Names come from other people's binaries and recordings, and must stay text wherever they are shown.

use std::borrow::Cow;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Controls, the marks that reorder text, and what XML forbids.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// One line, in which a newline reads `\n` and an escape `\u{1b}`.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unprintable) {
        return text.into();
    }
    let mut shown = String::new();
    text.chars().for_each(|c| if is_unprintable(c) { shown.extend(c.escape_default()) } else { shown.push(c) });
    shown.into()
}

/// For the text of an element or of a quoted attribute, in HTML or SVG. Newlines and tabs stay as they are.
pub fn escape_html(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '"' => escaped.push_str("&quot;"),
            '\'' => escaped.push_str("&#39;"),
            _ if is_unprintable(c) && c != '\n' && c != '\t' => escaped.extend(c.escape_default()),
            _ => escaped.push(c),
        }
    }
    escaped
}

fn start_within(text: &str, room: f64, width: impl Fn(char) -> f64) -> &str {
    let mut used = 0.0;
    let overflows = |(_, c): &(usize, char)| {
        used += width(*c);
        used > room + 1e-6
    };
    text.char_indices().find(overflows).map_or(text, |(end, _)| &text[..end])
}

fn columns_of(c: char) -> f64 {
    c.width().unwrap_or(0) as f64
}

/// The longest start of `text` that takes at most so many of a terminal's columns.
pub fn fitting(text: &str, columns: usize) -> &str {
    start_within(text, columns as f64, columns_of)
}

/// Printable text, cut with an ellipsis where its characters' widths add up to more than `room`.
pub fn shortened(text: &str, room: f64, width: impl Fn(char) -> f64) -> String {
    let text = printable(text);
    match start_within(&text, room, &width) {
        whole if whole.len() == text.len() => whole.into(),
        _ if room < width('…') => String::new(),
        _ => start_within(&text, room - width('…'), &width).to_owned() + "…",
    }
}

/// A function's name for where the whole does not fit: its last two parts, without type arguments or parameters.
pub fn brief(name: &str) -> Cow<'_, str> {
    if !name.contains("::") || name.contains("operator") {
        return name.into();
    }
    // In Rust's `<Type as Trait>::method`, the type is part of the path.
    let (mut plain, mut depth) = (String::new(), 0usize);
    for c in name.strip_prefix('<').unwrap_or(name).chars() {
        match c {
            '<' | '(' => depth += 1,
            '>' | ')' => depth = depth.saturating_sub(1),
            _ if depth == 0 => plain.push(c),
            _ => {}
        }
    }
    let (owner, method) = plain.rsplit_once("::").unwrap_or(("", &plain));
    let owner = owner.split(" as ").next().and_then(|path| path.rsplit("::").find(|part| !part.is_empty()));
    owner.map_or_else(|| name.into(), |owner| format!("{owner}::{method}").into())
}

/// `shortened`, in a terminal's columns.
pub fn fitted(text: &str, columns: usize) -> String {
    shortened(text, columns as f64, columns_of)
}

/// Exactly this many columns of a name.
pub fn padded_name(name: &str, columns: usize) -> String {
    padded(&if name.width() > columns { brief(name) } else { name.into() }, columns)
}

/// Exactly this many columns.
pub fn padded(text: &str, columns: usize) -> String {
    let text = fitted(text, columns);
    let padding = " ".repeat(columns.saturating_sub(text.width()));
    text + &padding
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_brief_name_keeps_the_type_and_the_function() {
        let cpp = "std::vector<std::pair<int, a::b>>::push_back(a::b const&)";
        let names = [cpp, "<a::b::Table<T> as c::Trait>::entry", "a::b::<u8>::f", "a::operator<", "main"];
        assert_eq!(names.map(super::brief), ["vector::push_back", "Table::entry", "b::f", "a::operator<", "main"]);
    }
}
