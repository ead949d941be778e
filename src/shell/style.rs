//! Colour where it is wanted, and text wrapped to a width.

use std::io::IsTerminal;

use perfql_pictures::{fitted, fitting};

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

/// Breaks at spaces where it can. The last of `most` lines is shortened.
pub fn wrapped(mut text: &str, width: usize, most: usize) -> Vec<String> {
    let (mut lines, width) = (Vec::new(), width.max(2));
    while lines.len() + 1 < most && fitting(text, width).len() < text.len() {
        let at_space = fitting(text, width + 1).rfind(' ').filter(|space| *space > width / 3);
        let (line, rest) = text.split_at(at_space.unwrap_or(fitting(text, width).len()));
        lines.push(line.into());
        text = rest.trim_start_matches(' ');
    }
    lines.push(fitted(text, width));
    lines
}
