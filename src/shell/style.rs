//! Text that is safe on a terminal, and colour where it is wanted.

use std::borrow::Cow;
use std::io::IsTerminal;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

#[derive(Clone, Copy)]
pub enum Color {
    Bold = 1,
    Faint = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Blue = 34,
    Magenta = 35,
    Cyan = 36,
}

/// Whether to colour what goes to one stream.
#[derive(Clone, Copy, Default)]
pub struct Palette(pub bool);

impl Palette {
    pub fn of(stream: &impl IsTerminal) -> Self {
        Self(moves_cursor(stream) && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()))
    }

    pub fn paint(self, color: Color, text: &str) -> String {
        if self.0 && !text.is_empty() { format!("\x1b[{}m{text}\x1b[0m", color as u8) } else { text.into() }
    }
}

pub fn moves_cursor(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// A character that a terminal would obey, or that reverses the text after it.
pub fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{2028}' | '\u{2029}')
}

/// Text that cannot move the cursor or change the terminal's state.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// The longest start of `text` that is at most `width` wide.
fn fitting(text: &str, width: usize) -> &str {
    let mut used = 0;
    let overflows = |(_, c): &(usize, char)| {
        used += c.width().unwrap_or(0);
        used > width
    };
    text.char_indices().find(overflows).map_or(text, |(end, _)| &text[..end])
}

pub fn shortened(text: &str, width: usize) -> String {
    if text.width() <= width { text.into() } else { format!("{}…", fitting(text, width.saturating_sub(1))) }
}

/// Breaks at spaces where it can. The last of `most` lines is shortened.
pub fn wrapped(mut text: &str, width: usize, most: usize) -> Vec<String> {
    let (mut lines, width) = (Vec::new(), width.max(2));
    while lines.len() + 1 < most && fitting(text, width).len() < text.len() {
        let at_space = fitting(text, width + 1).rfind(' ').filter(|space| *space > width / 3);
        let (line, rest) = text.split_at(at_space.unwrap_or(fitting(text, width).len()));
        lines.push(line.into());
        text = rest.trim_start_matches(' ');
    }
    lines.push(shortened(text, width));
    lines
}
