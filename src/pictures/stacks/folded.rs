//! Folded stacks: `main;parse;read 250000` on each line.

use super::Stacks;
use crate::Result;
use crate::text::printable;

pub fn write(stacks: &Stacks) -> Result<String> {
    if stacks.events.len() > 1 {
        let names: Vec<_> = stacks.events.iter().map(|event| event.name.as_deref().unwrap_or("NULL")).collect();
        fail!(
            "folded stacks hold one event, and the rows have {}. Choose one with WHERE, or OPTIONS (event '{}')",
            names.join(", "),
            names[0]
        );
    }
    // The format has no escapes, and a semicolon would split `[u8; 4]` into two frames.
    let names: Vec<String> = stacks.texts.iter().map(|text| printable(text).replace(';', ":")).collect();
    let line = |node| {
        let mut path: Vec<&str> = stacks.path(node).map(|frame| names[frame.name as usize].as_str()).collect();
        path.reverse();
        format!("{} {}\n", path.join(";"), node.weight)
    };
    let mut lines: Vec<String> = stacks.leaves().map(line).collect();
    lines.sort_unstable();
    Ok(lines.concat())
}
